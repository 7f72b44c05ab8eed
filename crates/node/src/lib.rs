//! One host's sandboxes, snapshots, templates and tenants, over any [`sandtree_backend::Backend`].
//!
//! ```text
//! requests ─▶ node ─▶ templates, snapshots ─▶ manager ─▶ sandbox (an actor each) ─▶ guest ─▶ backend, guest client
//!                                                └─▶ pool       all of them use ─▶ host: store, quota, observe, network
//! ```
//!
//! Every use case is a method of [`RequestContext`], which stands for one caller in one tenant. It gives out handles
//! to only what that caller may see. The ways around that check all end in `_unchecked`.
//!
//! A node knows nothing of gRPC, tokens or VMs. It never builds an image, and never mounts or parses a file system
//! that a guest wrote.

mod caller;
pub mod database;
mod guest;
mod host;
mod keyed_lock;
mod manager;
pub mod model;
mod network;
mod node;
pub mod observe;
mod pool;
mod quota;
mod requests;
mod sandbox;
mod snapshots;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;
mod visibility;

pub use caller::{Caller, Role};
pub use host::{NodeConfig, host_memory};
pub use network::{NetworkSettings, StoredSecret};
pub use node::Node;
pub use quota::{AdmissionSettings, Deadline, Quota, QuotaSettings, Reservation, Resource};
pub use requests::*;
pub use sandbox::{RollbackReport, SandboxUpdate, SandboxView, SnapshotOptions};
pub use snapshots::ImportRequest;
pub use tenants::TenantInfo;
