//! The backend that runs each instance in a jailed Firecracker microVM.
//!
//! ```text
//! start (Backend) ─▶ instance (Instance) ─▶ vm (one process: its API, pager and vsock) ─▶ jails (folders and cgroups)
//! ```
//!
//! A `Vm` owns its process, cgroup and folders, and releases them when it is destroyed or dropped. All that a later
//! daemon needs to adopt it is in those folders. Firecracker is not trusted: its files and sockets are opened without
//! following links.

mod api;
mod capture;
mod cgroup;
mod console;
mod instance;
mod jail;
mod jails;
mod pager;
mod process;
mod rates;
mod readahead;
mod release;
mod runtime;
mod snapshot;
mod start;
mod timeout;
mod uffd;

mod vm;
mod vsock;

pub use release::Release;
pub use start::{Firecracker, FirecrackerConfig};

pub use vsock::handshake;
