//! A network namespace for each VM, and the proxy that is its only way out.
//!
//! ```text
//! guest ─tap─▶ its namespace ─sockets─▶ attachment ─▶ egress (policy) ─▶ outside (forbidden ranges) ─▶ server
//! ```
//!
//! A namespace has its tap and no other link, so no packet can leave it. The daemon holds sockets in it, and makes
//! each allowed connection anew from its own namespace. Forks keep their parent's addresses, so every namespace is
//! alike. They have no names, and so no mounts: one ends with the last process or descriptor that is in it.
//!
//! This crate knows nothing of VMs, tenants or the store.

mod attachment;
mod authority;
mod ceiling;
mod connection;
mod dns;
mod egress;
mod forbidden;
#[doc(hidden)]
pub mod fuzzing;
mod ledger;
pub mod limits;
mod names;
mod namespace;
mod netlink;
mod opening;
mod outside;
mod packet;
mod policy;
mod relay;
mod resolver;
mod rule;
mod secret;
mod share;
mod stream;
#[cfg(test)]
mod tests;
mod upstream;

use std::{io, net::Ipv4Addr};

pub use attachment::Attachment;
pub use authority::{Authority, AuthorityKeys};
pub use ceiling::Ceiling;
pub use egress::{Action, Egress, Outcome, Owner, Tracked};
pub use forbidden::Ranges;
pub use ledger::{SideEffect, SideEffects};
pub use namespace::Namespace;
pub use outside::Outside;
pub use policy::{Mode, Policy, PolicyChange};
pub use rule::Rule;
pub use secret::Secret;
pub use share::Share;
pub use upstream::UpstreamProxy;

/// The tap's name in every namespace. A restored VM opens it by this name.
pub const TAP_NAME: &str = "tap0";
/// The MAC address of every guest's network card.
pub const GUEST_MAC: &str = "06:00:00:00:00:02";
const GUEST_MAC_BYTES: [u8; 6] = [6, 0, 0, 0, 0, 2];
/// A restored guest still has this in its ARP cache, and stalls if the tap has another.
const TAP_MAC: [u8; 6] = [6, 0, 0, 0, 0, 1];
/// Snapshots hold these two addresses, so they can never change.
const GUEST: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 2);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("could not enter a network namespace for a VM")]
    Namespace(#[source] io::Error),
    #[error("could not make a tap device")]
    Tap(#[source] io::Error),
    #[error("could not set up a VM's addresses and sockets")]
    Sockets(#[source] io::Error),
    #[error("could not steer a VM's packets, which needs the kernel's nft_tproxy, nft_queue and nfnetlink_queue")]
    Steering(#[source] io::Error),
    #[error("could not make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("could not set up TLS")]
    Tls(#[from] rustls::Error),
}

/// What is wrong with a rule, a policy, a secret or a setting.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);
