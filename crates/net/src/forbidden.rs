//! The addresses that no policy opens.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use nix::sys::socket::SockProtocol;

use crate::netlink::{HEADER_BYTES, Socket, attribute, message};

const fn v4(address: [u8; 4], bits: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_bits(u32::from_be_bytes(address)), bits)
}

const fn v6(first: u16, second: u16, bits: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), bits)
}

const FORBIDDEN: [(Ipv4Net, &str); 12] = [
    (v4([0, 0, 0, 0], 8), "a reserved address"),
    (v4([10, 0, 0, 0], 8), "a private address"),
    (v4([100, 64, 0, 0], 10), "a carrier's private address"),
    (v4([127, 0, 0, 0], 8), "a loopback address"),
    (v4([168, 63, 129, 16], 32), "Azure's metadata address"),
    (v4([169, 254, 0, 0], 16), "a link-local or metadata address"),
    (v4([172, 16, 0, 0], 12), "a private address"),
    (v4([192, 0, 0, 0], 24), "a reserved address"),
    (v4([192, 168, 0, 0], 16), "a private address"),
    (v4([198, 18, 0, 0], 15), "a reserved address"),
    (v4([224, 0, 0, 0], 4), "a multicast address"),
    (v4([240, 0, 0, 0], 4), "a reserved address"),
];
const GLOBAL: Ipv6Net = v6(0x2000, 0, 3);
/// Teredo and other protocols' own ranges.
const SPECIAL: Ipv6Net = v6(0x2001, 0, 23);
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);
const SIX_TO_FOUR: Ipv6Net = v6(0x2002, 0, 16);

/// The operator's changes to what is forbidden.
#[derive(Debug, Clone, Default)]
pub struct Ranges {
    /// An address of the host itself opens only where it is listed singly.
    pub allow: Vec<IpNet>,
    /// These win over `allow`.
    pub deny: Vec<IpNet>,
}

impl Ranges {
    /// Says what the address is, if it is forbidden. It sends nothing.
    pub fn check(&self, address: IpAddr) -> Result<(), &'static str> {
        self.check_with(address, &is_local)
    }

    pub(crate) fn check_with(
        &self,
        address: IpAddr,
        is_local: &dyn Fn(IpAddr) -> io::Result<bool>,
    ) -> Result<(), &'static str> {
        if self.deny.iter().any(|range| range.contains(&address)) {
            return Err("an address that the daemon's settings deny");
        }
        if self.allow.contains(&address.into()) {
            return Ok(());
        }
        match (address, embedded(address)) {
            (_, Some(inner)) => self.check_with(inner.into(), is_local)?,
            _ if self.allow.iter().any(|range| range.contains(&address)) => {}
            (IpAddr::V4(address), _) => {
                FORBIDDEN.iter().find(|(range, _)| range.contains(&address)).map_or(Ok(()), |&(_, what)| Err(what))?;
            }
            (IpAddr::V6(address), _) if GLOBAL.contains(&address) && !SPECIAL.contains(&address) => {}
            (IpAddr::V6(_), _) => return Err("an IPv6 address that is not public"),
        }
        match is_local(address) {
            Ok(false) => Ok(()),
            Ok(true) => Err("an address of the host"),
            Err(_) => Err("an address that could not be told from the host's"),
        }
    }
}

/// The IPv4 address at which a packet to this one would end.
fn embedded(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(address) = address else { return None };
    match address.octets() {
        [.., a, b, c, d] if NAT64.contains(&address) => Some([a, b, c, d].into()),
        [_, _, a, b, c, d, ..] if SIX_TO_FOUR.contains(&address) => Some([a, b, c, d].into()),
        _ => address.to_ipv4_mapped(),
    }
}

/// Asks the routing table, which is never out of date, and knows of local ranges that no interface lists.
fn is_local(address: IpAddr) -> io::Result<bool> {
    const ROUTE_TYPE: usize = HEADER_BYTES + 7;
    let (family, bits, octets) = match address {
        IpAddr::V4(address) => (2, 32, address.octets().to_vec()),
        IpAddr::V6(address) => (10, 128, address.octets().to_vec()),
    };
    let fixed = [family, bits, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let kernel = Socket::new(SockProtocol::NetlinkRoute)?;
    match kernel.request(&[message(libc::RTM_GETROUTE, 0, &fixed, &[attribute(libc::RTA_DST, &octets)])]) {
        Ok(()) => Ok(kernel.receive(&mut [0; 256])?.get(ROUTE_TYPE) != Some(&libc::RTN_UNICAST)),
        // There is no route, or no IPv6. An upstream proxy may still get there.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EOPNOTSUPP)) =>
        {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}
