//! Rust client for Sandtree.
//!
//! This crate owns finding the daemon, retrying, resuming streams, and landing what a guest sends on the local disk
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
//! never answered this client, the call fails at once. Dropping a handle or a stream ends nothing in the sandbox.

mod capture;
mod client;
mod command;
mod config;
mod connection;
mod error;
mod files;
mod local;
mod options;
mod output;
mod pack;
mod sandbox;
mod snapshots;
mod transfer;
mod unpack;

pub use bytes::Bytes;
pub use capture::{Captured, RunResult};
pub use client::Client;
pub use command::Command;
pub use config::{Config, home};
pub use connection::{Raw, Transport};
pub use error::{Error, Fault, Result};
pub use files::Files;
pub use local::{LocalFolder, PendingFile};
pub use options::{
    CommandOptions, CreateOptions, ImportOptions, OutputOptions, ReadOptions, SandboxFilter, SnapshotFilter,
    SnapshotOptions, WriteOptions,
};
pub use output::{Event, Events};
pub use sandbox::Sandbox;
/// The protocol's messages. They gain fields over time, so build them with `..Default::default()`.
pub use sandtree_proto::v1 as proto;
pub use sandtree_proto::v1::{CheckpointMode, ErrorReason, ExpiryAction};
pub use tonic::Code;

/// A stream of a call's results. It ends after its first error.
pub type Stream<T> = futures::stream::BoxStream<'static, Result<T>>;
