//! A network namespace for each guest, and the proxy that is its only way out.
//!
//! ```text
//! guest ─tap─▶ its namespace ─sockets─▶ attachment ─▶ egress (policy) ─▶ connector (forbidden ranges) ─▶ server
//! ```
//!
//! A namespace has one link, a VM's tap or a container's veth, so no packet can leave it. The daemon holds sockets in it, and makes
//! each allowed connection anew from its own namespace. Forks keep their parent's addresses, so every namespace is
//! alike. They have no names, and so no mounts: one ends with the last process or descriptor that is in it.
//!
//! This crate knows nothing of VMs, tenants or the store.

mod addresses;
mod attachment;
mod authority;
mod ceiling;
mod concurrency;
mod connection;
mod connection_log;
mod connector;
mod dns;
mod egress;
mod error;
mod first_message;
mod forbidden;
#[doc(hidden)]
pub mod fuzzing;
pub mod limits;
mod names;
mod namespace;
mod netlink;
mod packet;
mod policy;
mod relay;
mod resolver;
mod rule;
mod secret;
mod stream;
#[cfg(test)]
mod tests;
mod upstream;

pub use addresses::{GUEST_MAC, TAP_NAME};
pub use attachment::Attachment;
pub use authority::{Authority, AuthorityKeys};
pub use ceiling::Ceiling;
pub use concurrency::ConcurrencyLimits;
pub use connection_log::{SideEffect, SideEffects};
pub use connector::Connector;
pub use egress::{Action, Egress, Outcome, Owner, Tracked};
pub use error::{Error, Invalid};
pub use forbidden::Ranges;
pub use namespace::{Namespace, Veth};
pub use policy::{Mode, Policy, PolicyChange};
pub use rule::Rule;
pub use secret::Secret;
pub use upstream::UpstreamProxy;
