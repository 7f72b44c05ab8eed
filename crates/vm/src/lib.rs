//! One jailed Firecracker: its process, API, pager and vsock. This crate knows nothing of sandboxes or the store.
//!
//! ```text
//! Host::start ──▶ waiting ──boot or load──▶ running ──pause──▶ paused ──write_snapshot, resume──▶ running
//! Host::adopt ────────────────────────────▶ running
//! ```
//!
//! A [`Vm`] owns its process, cgroup and folders, and releases them when it is destroyed or dropped. All that a
//! later daemon needs to adopt it is in those folders. A failed `boot` or `load` leaves a VM that is good only for
//! destroying. Firecracker is not trusted either: its files and sockets are opened without following links.

mod api;
mod cgroup;
mod host;
mod jail;
mod pager;
mod process;
mod rates;
mod readahead;
mod release;
mod snapshot;
mod uffd;
mod vm;
mod vsock;
mod x86;

use std::{io, time::Duration};

pub use cgroup::Limits;
pub use host::{Host, Launch, Usage};
pub use jail::VmId;
pub use pager::PageSource;
pub use process::Ending;
pub use readahead::WorkingSet;
pub use release::Release;
pub use snapshot::SnapshotFiles;
pub use vm::{Boot, Memory, Vm};
pub use vsock::Vsock;
pub use x86::{MAX_VCPUS, PAGE_BYTES, cpu_kind};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("could not {step}")]
    Io { step: &'static str, source: io::Error },
    #[error("Firecracker refused {path}: {fault}")]
    Refused { path: String, fault: String },
    #[error("Firecracker did not {step} within {} s", .limit.as_secs())]
    TimedOut { step: String, limit: Duration },
    #[error("the jailer failed: {0}")]
    Jailer(String),
    #[error("{0}")]
    Unsupported(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Names the step that an error came from.
trait Step<T> {
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|source| Error::Io { step, source: source.into() })
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.step("finish a background task")?
}

fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// How slow this host is. Every deadline is written for hardware, and scaled here.
#[derive(Debug, Clone, Copy)]
pub enum Pace {
    Native,
    Emulated,
}

impl Pace {
    pub fn scale(self, on_hardware: Duration) -> Duration {
        match self {
            Self::Native => on_hardware,
            Self::Emulated => on_hardware * 10,
        }
    }
}
