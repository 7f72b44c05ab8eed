//! Rust client for Sandtree.
//!
//! This crate owns finding the daemon, retrying, resuming streams, and writing what a guest sends to the local disk
//! safely. It knows only the public protocol, and nothing of how the daemon works.
//!
//! ```no_run
//! use sandtree_client::{Client, CommandOptions, CreateOptions, SnapshotOptions};
//!
//! # async fn example() -> sandtree_client::Result<()> {
//! let sandbox = Client::from_env()?.create(CreateOptions::template("base")).await?;
//! sandbox.files().write("app.py", "print(6 * 7)").await?;
//! let before = sandbox.snapshot(SnapshotOptions::default()).await?;
//! if !sandbox.run(CommandOptions::new(["python3", "app.py"])).await?.success() {
//!     sandbox.rollback(&before.id).await?;
//! }
//! sandbox.delete().await
//! # }
//! ```
//!
//! A call that is safe to repeat is retried while the daemon restarts, for [`Config::retry_for`]. If the daemon has
//! never answered this client, the call fails at once. A call that is over the tenant's request rate waits its turn,
//! for as long. Dropping a handle or a stream ends nothing in the sandbox.

// The scripted server is written for users of this crate.
#[cfg(test)]
extern crate self as sandtree_client;

mod builds;
mod capture;
mod client;
mod code;
mod command;
mod config;
mod connection;
mod crash;
mod credentials;
mod desktop;
mod downloads;
mod error;
mod files;
#[cfg_attr(test, path = "limits/small.rs")]
mod limits;
mod local;
mod network;
mod operations;
mod options;
mod output;
mod pack;
mod ports;
mod raw;
mod retry;
mod rollback;
mod sandbox;
mod snapshots;
mod source;
mod tenants;
mod tls;
mod tokens;
mod transfer;
mod transport;
mod tunnel;
mod unpack;

pub use builds::BuildOptions;
pub use bytes::Bytes;
pub use capture::{Captured, RunResult};
pub use client::Client;
pub use code::{Cell, CellEvent, CodeOptions, Execution};
pub use command::Command;
pub use config::{Config, SYSTEM_HOME, home};
pub use crash::describe_recovery;
pub use credentials::Transport;
pub use desktop::Desktop;
pub use downloads::guard_downloads;
pub use error::{Error, Fault, Result};
pub use files::Files;
pub use local::{LocalFolder, PendingFile};
pub use network::Network;
pub use operations::{AuditFilter, EventFilter, StatsFilter, UsageFilter};
pub use options::{
    CommandOptions, CreateOptions, ForkOptions, ImportOptions, OutputOptions, ReadOptions, SandboxFilter,
    SnapshotFilter, SnapshotOptions, UpdateOptions, WriteOptions,
};
pub use output::{Event, Events};
pub use ports::{PreviewOptions, ReversePort};
pub use raw::Raw;
pub use rollback::RolledBack;
pub use sandbox::Sandbox;
/// The protocol's messages. They gain fields over time, so build them with `..Default::default()`.
pub use sandtree_proto::v1 as proto;
pub use sandtree_proto::v1::{
    AuditKind, AuditOutcome, CellStatus, CheckpointMode, ErrorReason, EventKind, ExpiryAction, Role,
};
pub use tokens::{NewToken, TokenFilter, TokenOptions};
pub use tonic::Code;
pub use tunnel::Tunnel;

/// A stream of a call's results. It ends after its first error.
pub type Stream<T> = futures::stream::BoxStream<'static, Result<T>>;
