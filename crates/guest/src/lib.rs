//! PID 1 of a Sandtree guest, and the agent that serves `proto/sandtree/guest/v1/agent.proto`, in a VM or in
//! a container.
//!
//! This crate owns everything inside a guest: the root overlay, cgroups, commands, file calls and ports. It knows
//! nothing of sandboxes, snapshots or clients; a snapshot is only a freeze and a lost connection.
//!
//! ```text
//! link ─▶ agent ─┬─▶ command, ports ─▶ task     (futures on the one event loop)
//!                ├─▶ files ──────────▶ task     (a thread for each task)
//! boot ──────────┴─▶ system ─▶ cgroup, hostname, network, overlay, trust_store
//! ```
//!
//! Three rules shape the code. The image can't be relied on: after boot nothing is loaded or run from it. An idle
//! agent has no timer, since every wake-up of every guest costs the host. And each page touched after a restore is a
//! slow fault and then part of the next snapshot, so buffers are made on demand and the agent never forks.

mod agent;
mod boot;
mod cgroup;
mod command;
mod dumpable;
mod failure;
mod files;
mod frame;
mod git;
mod hostname;
mod link;
mod network;
mod overlay;
mod ports;
mod stream;
mod sys;
mod system;
mod task;
#[cfg(test)]
mod tests;
mod trust_store;
mod unix;
mod users;
mod vsock;

use std::{convert::Infallible, io, path::PathBuf, process::ExitCode, rc::Rc, time::Duration};

use sandtree_proto::guest::v1::container;

// A container may not change its own network, so its host calls this.
pub use crate::network::abort_stale_connections;
use crate::{agent::GuestAgent, failure::log, link::Transport, system::GuestSystem};

/// A VM's `/init`, or a container's first process. It returns only if it can't serve.
pub fn main() -> ExitCode {
    let mode = std::env::args().nth(1).filter(|mode| [container::BOOT, container::RESUME].contains(&mode.as_str()));
    // The first process of somebody else's container is PID 1 too.
    if std::process::id() != 1 || mode.is_none() && !boot::in_initramfs() {
        log("this program runs only as PID 1 of a Sandtree guest");
        return ExitCode::FAILURE;
    }
    keep_freed_buffers();
    let run = || match &mode {
        Some(mode) => {
            serve("/etc".into(), Some(boot::container::start(mode == container::BOOT)?), unix::AbstractSocket)
        }
        None => serve("/etc".into(), Some(boot::boot()?), vsock::Vsock),
    };
    match std::panic::catch_unwind(run) {
        Ok(Err(error)) => log(format_args!("can't boot: {error}")),
        Err(_) => log("the agent panicked"),
    }
    if mode.is_none() {
        boot::halt();
    }
    ExitCode::FAILURE
}

/// glibc would give each chunk's buffer back to the kernel, and the next chunk would fault all its pages in again.
fn keep_freed_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: takes no pointer, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        // Or the thread of each transfer would keep as much again.
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

fn serve(etc: PathBuf, system: Option<GuestSystem>, transport: impl Transport) -> io::Result<Infallible> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // The one thread that syncs the disk stays, or its ending would wake an idle guest.
        .max_blocking_threads(1)
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .build()?;
    let tasks = tokio::task::LocalSet::new();
    tasks.block_on(&runtime, async { link::serve(Rc::new(GuestAgent::new(etc, system)?), transport).await })
}
