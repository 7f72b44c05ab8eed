//! Just enough of netlink to write a few fixed requests. The kernel answers before `send` returns, so nothing waits.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_REQUEST, NetlinkBuffer};
use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType},
};

pub const HEADER_BYTES: usize = 16;

/// Our own requests are all far below the limit.
fn length(bytes: usize) -> u16 {
    u16::try_from(bytes).unwrap_or(u16::MAX)
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&length(4 + value.len()).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

/// Netfilter's numbers are big-endian.
pub fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

pub fn message(kind: u16, flags: u16, fixed: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    let attributes = attributes.concat();
    let total = u32::from(length(HEADER_BYTES + fixed.len() + attributes.len()));
    [&total.to_ne_bytes()[..], &kind.to_ne_bytes(), &(NLM_F_REQUEST | flags).to_ne_bytes(), &[0; 8], fixed, &attributes]
        .concat()
}

/// It belongs to the namespace of the thread that made it.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    pub fn new(protocol: SockProtocol) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok(Self(socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?))
    }

    pub fn send(&self, messages: &[u8]) -> io::Result<()> {
        Ok(socket::send(self.as_raw_fd(), messages, MsgFlags::empty()).map(drop)?)
    }

    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let count = socket::recv(self.as_raw_fd(), buffer, MsgFlags::empty())?;
        Ok(&buffer[..count])
    }

    /// Sends requests, and fails if the first answer is an error. Any other answer is left to be received.
    pub fn request(&self, messages: &[Vec<u8>]) -> io::Result<()> {
        self.send(&messages.concat())?;
        // An error quotes the message that caused it.
        let mut buffer = [0; 4096];
        let length = match socket::recv(self.as_raw_fd(), &mut buffer, MsgFlags::MSG_PEEK) {
            Err(Errno::EAGAIN) => return Ok(()),
            received => received?,
        };
        let answer = NetlinkBuffer::new(&buffer[..length]).map_err(io::Error::other)?;
        match answer.payload().first_chunk() {
            Some(code) if i32::from(answer.message_type()) == libc::NLMSG_ERROR => {
                Err(io::Error::from_raw_os_error(-i32::from_ne_bytes(*code)))
            }
            _ => Ok(()),
        }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
