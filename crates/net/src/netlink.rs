//! Just enough of netlink to write a few fixed requests. The kernel answers before `send` returns, so nothing waits.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType},
};

pub const HEADER_BYTES: usize = 16;
pub const REPLACE: u16 = 0x100;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
const REQUEST: u16 = 1;
const ERROR: u16 = 2;
const NESTED: u16 = 0x8000;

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
    attribute(kind | NESTED, &attributes.concat())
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
    [&total.to_ne_bytes()[..], &kind.to_ne_bytes(), &(REQUEST | flags).to_ne_bytes(), &[0; 8], fixed, &attributes]
        .concat()
}

pub fn kind(message: &[u8]) -> Option<u16> {
    Some(u16::from_ne_bytes(*message.get(4..)?.first_chunk()?))
}

/// The value of the first attribute of this kind.
pub fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & !NESTED == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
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
        let mut answer = [0; HEADER_BYTES + 4];
        match socket::recv(self.as_raw_fd(), &mut answer, MsgFlags::MSG_PEEK) {
            Ok(_) if kind(&answer) == Some(ERROR) => {
                let [.., a, b, c, d] = answer;
                Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])))
            }
            Ok(_) | Err(Errno::EAGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
