//! The public protocol. Each handler decodes a request, calls the node, and encodes the answer. [`methods`] lists them.

mod audit;
mod builds;
mod code;
mod commands;
mod daemon;
mod desktop;
mod diffs;
mod files;
mod gate;
mod handler;
mod methods;
mod metrics;
mod network;
mod operations;
mod paging;
mod policies;
mod ports;
mod sandboxes;
mod secrets;
mod server;
mod snapshots;
mod status;
mod templates;
mod tenants;
mod tokens;
mod upload;
mod wire;

use std::sync::Arc;

use sandtree_node::{Node, RequestContext};
pub use server::serve;

use crate::{auth::Access, builds::Builds, previews::Previews};

/// What the handlers share.
pub struct Api {
    node: Arc<Node>,
    access: Arc<Access>,
    builds: Builds,
    previews: Previews,
    /// Health checks and reflection.
    standard: tonic::service::Routes,
}

/// One call that has passed the gate.
#[derive(Clone)]
pub struct Call {
    api: Arc<Api>,
    context: RequestContext,
}
