//! Sandtree's daemon, the only privileged part: a node on one of the backends, and the API in front of it.
//!
//! ```text
//! api (decode, call, encode) ─▶ auth (connections, TLS, tokens, JWTs), builds, previews ─▶ sandtree_node
//! ```
//!
//! The use cases and the checks of ownership are the node's.

mod api;
mod auth;
mod builds;
mod config;
#[cfg(any(test, fuzzing))]
#[path = "tests/fuzzing/mod.rs"]
pub mod fuzzing;
mod previews;

use std::sync::Arc;

use anyhow::Context;
pub use auth::{BUILDER, ERASER, derived_token, tls::acceptor as tls_acceptor};
pub use config::{BackendKind, Config, Settings};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sandtree_backend::Backend;
use sandtree_container::Containers;
pub use sandtree_container::Hierarchies;
use sandtree_firecracker::Firecracker;
use sandtree_node::Node;
use sandtree_store::Store;
pub use sandtree_store::pool::POOL_FILE;
use tokio::signal::unix::{SignalKind, signal};
pub use tokio_rustls::TlsAcceptor;

/// Serves until SIGTERM or SIGINT. Sandboxes run on, and the next daemon adopts them.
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

    let failed = || format!("could not start in {}", config.data_dir.display());
    let open = || Store::open(&sandtree_store::pool::prepare(&config.data_dir, config.settings.pool_gib.into())?);
    let store = tokio::task::block_in_place(open).with_context(failed)?;
    let backend: Arc<dyn Backend> = match config.backend {
        BackendKind::Firecracker => {
            Arc::new(Firecracker::open(store.clone(), config.for_firecracker()).await.with_context(failed)?)
        }
        BackendKind::Container => {
            let open = || Containers::open(store.clone(), &config.for_containers());
            Arc::new(tokio::task::block_in_place(open).with_context(failed)?)
        }
    };
    // However this function ends, dropping the sandboxes must not end their instances.
    let _detach = Detach(&*backend);
    let node = Node::open(config.for_node()?, store.clone(), backend.clone()).await.with_context(failed)?;

    // Dropping it writes the last of the audit log, so it lives until all else has stopped.
    let observer = node.observer().clone();
    let mut recording = std::pin::pin!(observer.run());
    let stopped = tokio::select! {
        result = api::serve(&config, node.clone(), store.root()) => result,
        () = node.run() => Ok(()),
        () = &mut recording => Err(anyhow::anyhow!("the audit log can't be written")),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    tracing::info!("stopping; running sandboxes wait for the next daemon");
    node.stop().await;
    stopped
}

struct Detach<'a>(&'a dyn Backend);

impl Drop for Detach<'_> {
    fn drop(&mut self) {
        self.0.detach();
    }
}
