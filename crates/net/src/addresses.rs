//! The names and addresses that are the same in every VM's namespace.

use std::net::Ipv4Addr;

/// The tap's name in every namespace. A restored VM opens it by this name.
pub const TAP_NAME: &str = "tap0";
/// The MAC address of every guest's network card.
pub const GUEST_MAC: &str = "06:00:00:00:00:02";
pub const GUEST_MAC_BYTES: [u8; 6] = [6, 0, 0, 0, 0, 2];
/// A restored guest still has this in its ARP cache, and stalls if the tap has another.
pub const TAP_MAC: [u8; 6] = [6, 0, 0, 0, 0, 1];
/// Snapshots hold these two addresses, so they can never change.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 2);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
