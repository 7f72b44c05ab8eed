//! TCP into and out of guests: tunnels and reverse ports.
//!
//! Each connection is a task in the guest, on the same link as commands. So it needs no network, outlives snapshots
//! and pauses, and ends with its epoch.

mod byte_stream;
mod listing;
mod reverse;
mod tunnel;

pub use byte_stream::byte_stream;
pub use listing::list;
pub use reverse::{ReversePort, ReversePorts};
use sandtree_common::{Error, Result};
pub use tunnel::{Receiver, Sender, Tunnel, TunnelOwner};

pub type Port = std::num::NonZeroU16;

pub fn port(number: u32) -> Result<Port> {
    let port = u16::try_from(number).ok().and_then(Port::new);
    port.ok_or_else(|| Error::invalid(format!("a port is from 1 to 65535, and {number} is not")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_port_is_from_1_to_65535() {
        assert_eq!([0, 1, 65535, 65536].map(|number| super::port(number).is_ok()), [false, true, true, false]);
    }
}
