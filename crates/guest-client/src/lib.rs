//! The daemon's side of the guest protocol, which `proto/sandtree/guest/v1/agent.proto` specifies.
//!
//! Snapshots cut connections, and only this crate knows of that. Callers put requests on a [`Link`], which lasts an
//! epoch. A [`Connection`] carries the link to one instance, and repeats what was not answered. Commands, file calls,
//! code cells, diffs and tunnels are all tasks on a link.
//!
//! All that comes back is hostile: it has a size limit, and a deadline or a heartbeat.

pub mod code;
pub mod commands;
mod connection;
pub mod diff;
mod errors;
mod exec;
mod files;
mod frames;
pub mod history;
#[cfg(test)]
mod hostile;
pub mod http_proxy;
mod link;
mod log;
pub mod ports;
#[doc(hidden)]
pub mod scripted;
mod task;

pub use connection::{Connection, Handshake, converse};
pub use errors::unexpected;
pub use exec::{ExecOutput, exec_internal};
pub use files::FileCall;
pub use frames::WatchEvents;
pub use link::Link;
pub use log::{Capacity, Log};
pub use sandtree_proto::guest::v1 as wire;
pub use task::Task;
