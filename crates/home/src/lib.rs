//! A `SANDTREE_HOME`: its files, the processes that they name, and the control channel to its emulated host.
//!
//! This crate finds a host that is running, and starts none. It links no server, so clients, tests and the benchmark
//! can use it. It knows nothing of `config.toml`'s contents, of sandboxes or of the daemon's protocol.

pub mod emulated;
pub mod files;
mod home;
pub mod log;
mod process;
mod restarts;
mod service;

pub use home::{DEFAULT_PORT, Engine, Home, HostProcess, SUPERVISOR_LOG};
pub use process::Process;
pub use restarts::Restarts;
pub use service::Service;
