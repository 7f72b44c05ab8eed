//! Sandtree's daemon, the only privileged part: the lifecycle of sandboxes, templates, and the gRPC services.
//!
//! ```text
//! grpc ─▶ sandboxes ─▶ sandbox (a driver task each) ─▶ engine ─▶ store, vm, net
//!   │     templates ─────────────────────────────────────┘
//!   └───▶ commands, files ─▶ guest (the link to an agent)
//! ```
//!
//! It never builds an image, and never mounts or parses a file system that a guest wrote.

mod access;
mod admission;
mod builders;
mod code;
mod commands;
mod config;
mod diff;
mod engine;
mod error;
mod files;
#[doc(hidden)]
pub mod fuzzing;
pub mod gitignore;
mod grpc;
mod guest;
mod history;
#[cfg(test)]
mod hostile;
mod inspectors;
mod keyed_lock;
mod limits;
mod log;
mod model;
mod network;
mod ops;
mod ports;
mod recipes;
mod redact;
mod sandbox;
mod sandboxes;
mod templates;
mod transfer;

pub use access::{builder_token, tls::acceptor as tls_acceptor};
use anyhow::Context;
pub use config::{Config, Settings};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
pub use tokio_rustls::TlsAcceptor;

use crate::{engine::Engine, sandboxes::Sandboxes};

/// Serves until SIGTERM or SIGINT. VMs run on, and the next daemon adopts them.
pub fn serve(config: Config) -> anyhow::Result<()> {
    keep_freed_buffers();
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(run(config));
    // A blocking call to a stalled VM must not keep the daemon from ending.
    runtime.shutdown_background();
    result
}

/// glibc would give each chunk of a transfer or a snapshot back to the kernel, and fault its pages in again for the next.
fn keep_freed_buffers() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(nix::libc::M_MMAP_THRESHOLD, 8 << 20), (nix::libc::M_TRIM_THRESHOLD, 16 << 20)] {
        // SAFETY: the call takes only numbers.
        unsafe { nix::libc::mallopt(parameter, bytes) };
    }
}

async fn run(config: Config) -> anyhow::Result<()> {
    anyhow::ensure!(!config.token.is_empty(), "the token is empty");
    // Each sandbox takes about ten descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let engine =
        Engine::open(&config).await.with_context(|| format!("could not start in {}", config.data_dir.display()))?;
    // However this function ends, dropping the sandboxes must not end their VMs.
    let _leave = Leave(&engine);
    let sandboxes = Sandboxes::recover(engine.clone(), admission::Admission::open(&config)?).await?;
    engine.host.take_charge();
    // Dropping it writes the last of the audit log, so it lives until all else has stopped.
    let mut recording = std::pin::pin!(engine.ops.run());
    let stopped = tokio::select! {
        result = grpc::serve(&config, engine.clone(), sandboxes.clone()) => result,
        () = sandboxes.watch_memory() => Ok(()),
        () = engine.collect_garbage() => Ok(()),
        () = engine.watch_space() => Ok(()),
        () = engine.prepare_clones() => Ok(()),
        () = engine.keep_spares() => Ok(()),
        () = &mut recording => Err(anyhow::anyhow!("the audit log can't be written")),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    tracing::info!("stopping; running sandboxes wait for the next daemon");
    engine.stand_down().await;
    stopped
}

struct Leave<'a>(&'a Engine);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        self.0.host.leave();
    }
}
