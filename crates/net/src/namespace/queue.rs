//! The kernel holds the first packet of each connection until the daemon has given its verdict. So a guest's `connect` fails
//! where the policy or the server refuses, and succeeds only once the server has answered.

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
};

use netlink_packet_core::{NetlinkBuffer, NlasIterator};
use nix::sys::socket::SockProtocol;

use crate::{
    netlink::{Socket, attribute, message, number},
    packet::Packet,
};

/// The mark of a packet that may reach the listener.
pub const ADMITTED: u32 = 1;

// The numbers are those of linux/netfilter/nfnetlink_queue.h.
const PACKET: u16 = 0x300;
const VERDICT: u16 = 0x301;
const CONFIGURE: u16 = 0x302;
const QUEUE_ZERO: [u8; 4] = [0; 4];
const PACKET_HEADER: u16 = 1;
const PAYLOAD: u16 = 10;
/// The longest IP header, and the ports.
const COPIED_BYTES: u8 = 64;

#[derive(Debug, Clone, Copy)]
pub enum Verdict {
    Admit,
    /// Nothing listens at its address, so the kernel answers with a reset or an error.
    Refuse,
    Drop,
}

/// The socket is there until this is dropped.
#[derive(Debug)]
pub struct Queue(Option<Socket>);

impl Queue {
    /// Sets the rules too, because closing a socket of their own would wait for the kernel to finish with them.
    pub fn open(rules: &[Vec<u8>]) -> io::Result<Self> {
        let socket = Socket::new(SockProtocol::NetlinkNetFilter)?;
        socket.request(rules)?;
        let (bind, copy) = (attribute(1, &[1, 0, 0, 0]), attribute(2, &[0, 0, 0, COPIED_BYTES, 2]));
        socket.request(&[message(CONFIGURE, 0, &QUEUE_ZERO, &[bind, copy])])?;
        Ok(Self(Some(socket)))
    }

    fn socket(&self) -> io::Result<&Socket> {
        self.0.as_ref().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        self.socket()?.receive(buffer)
    }

    pub fn set_verdict(&self, id: u32, verdict: Verdict) {
        let (code, mark) = match verdict {
            Verdict::Admit => (libc::NF_REPEAT, ADMITTED),
            Verdict::Refuse => (libc::NF_ACCEPT, 0),
            Verdict::Drop => (libc::NF_DROP, 0),
        };
        let attributes = [attribute(2, &[code.to_be_bytes(), id.to_be_bytes()].concat()), number(3, mark)];
        if let Err(error) = self.socket().and_then(|socket| socket.send(&message(VERDICT, 0, &QUEUE_ZERO, &attributes)))
        {
            tracing::warn!(%error, "could not pass a verdict on a guest's packet");
        }
    }
}

/// The id of a queued packet, and what its first bytes say.
pub fn parse_queued(message: &[u8]) -> Option<(u32, Option<Packet>)> {
    let message = NetlinkBuffer::new(message).ok().filter(|message| message.message_type() == PACKET)?;
    let attributes = message.payload().get(QUEUE_ZERO.len()..)?;
    let find = |kind| NlasIterator::new(attributes).ok()?.find(|found| found.kind_bare() == kind);
    let id = u32::from_be_bytes(*find(PACKET_HEADER)?.value().first_chunk()?);
    Some((id, find(PAYLOAD).and_then(|payload| Packet::parse(payload.value()))))
}

impl AsRawFd for Queue {
    fn as_raw_fd(&self) -> RawFd {
        self.socket().map_or(-1, Socket::as_raw_fd)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Closing can wait for tens of milliseconds while any namespace's rules are being set.
        if let (Some(socket), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(move || drop(socket));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queued_packet_has_its_id_even_if_it_is_unreadable() {
        let tcp = [[0x45, 0, 0, 0], [0; 4], [0, 6, 0, 0], [169, 254, 0, 2], [192, 0, 2, 1], [0, 9, 0, 80]].concat();
        let header = attribute(PACKET_HEADER, &[0, 0, 0, 7, 8, 0, 0]);
        // The kernel doesn't pad the payload, which comes last.
        let queued = |kind, payload: &[u8]| {
            let last = attribute(PAYLOAD, payload)[..4 + payload.len()].to_vec();
            parse_queued(&message(kind, 0, &QUEUE_ZERO, &[header.clone(), last]))
        };
        for extra in 0..4 {
            let (id, packet) = queued(PACKET, &[&tcp[..], &vec![0; extra]].concat()).unwrap();
            assert_eq!((id, packet.unwrap().to.to_string()), (7, "192.0.2.1:80".into()));
        }
        assert_eq!(queued(PACKET, &tcp[..9]), Some((7, None)));
        assert_eq!(queued(VERDICT, &tcp), None);
    }
}
