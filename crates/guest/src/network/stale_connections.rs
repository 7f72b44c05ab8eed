//! Ends the outside connections that a snapshot held. Their other ends belonged to another instance, and a program that
//! only waits to read would never learn it.

use std::{
    fs::File,
    io::{self, Read, Write},
    ops::Range,
};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const DONE: u16 = 3;
const ERROR: u16 = 2;
const REQUEST: u16 = 0x1;
const DUMP: u16 = 0x300;
const ACKNOWLEDGE: u16 = 0x4;
const HEADER_BYTES: usize = 16;
/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT. One that is still connecting just tries again.
const STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8;
/// Where `struct inet_diag_msg` has its `struct inet_diag_sockid`.
const ID: Range<usize> = 4..52;
const GUEST_ADDRESS: [u8; 4] = super::ADDRESS.octets();

/// Aborts the TCP connections to the outside in this thread's network namespace.
pub fn abort_stale_connections() -> io::Result<()> {
    let netlink = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag)?;
    let netlink = File::from(netlink);
    // An IPv6 socket can hold an IPv4 connection.
    for (family, address_at) in [(2, 0), (10, 12)] {
        for found in request(&netlink, SOCK_DIAG_BY_FAMILY, DUMP, family, &[0; 48])? {
            let Some(id) = found.get(ID) else { continue };
            let (local, remote) = (&id[4 + address_at..][..4], &id[20 + address_at..][..4]);
            if local == GUEST_ADDRESS && remote != GUEST_ADDRESS && remote[0] != 127 {
                match request(&netlink, SOCK_DESTROY, ACKNOWLEDGE, family, id) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ => {}
                }
            }
        }
    }
    Ok(())
}

/// Sends a `struct inet_diag_req_v2` for TCP, and gives the bodies of the replies.
fn request(mut netlink: &File, kind: u16, flags: u16, family: u8, id: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let header = [&72u32.to_ne_bytes()[..], &kind.to_ne_bytes(), &(REQUEST | flags).to_ne_bytes(), &[0; 8]].concat();
    netlink.write_all(&[&header, &[family, 6, 0, 0][..], &STATES.to_ne_bytes(), id].concat())?;
    let (mut bodies, mut buffer) = (Vec::new(), vec![0; 8192]);
    loop {
        let count = netlink.read(&mut buffer)?;
        let mut rest = &buffer[..count];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
            if let DONE | ERROR = u16::from_ne_bytes([e, f]) {
                return match body.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
                    0 => Ok(bodies),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            bodies.push(body.to_vec());
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
