//! Where a guest's packet says that it is from, and where it is going.

use std::net::{Ipv4Addr, SocketAddrV4};

const TCP: u8 = 6;
const UDP: u8 = 17;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    /// It has no ports.
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Packet {
    pub protocol: Protocol,
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
}

impl Packet {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let header: &[u8; 20] = bytes.first_chunk()?;
        let rest = bytes.get(usize::from(header[0] & 0xf) * 4..)?;
        let (protocol, ports) = match header[9] {
            TCP => (Protocol::Tcp, *rest.first_chunk()?),
            UDP => (Protocol::Udp, *rest.first_chunk()?),
            _ => (Protocol::Other, [0; 4]),
        };
        let end = |address: usize, port: usize| {
            let address = Ipv4Addr::from(*header[address..].first_chunk::<4>()?);
            Some(SocketAddrV4::new(address, u16::from_be_bytes([ports[port], ports[port + 1]])))
        };
        Some(Self { protocol, from: end(12, 0)?, to: end(16, 2)? })
    }
}
