//! The link's transport in a guest.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr},
};
use sandtree_proto::guest::v1::{AGENT_PORT, BELL_PORT};

use crate::{link::Transport, sys::Context};

const FLAGS: SockFlag = SockFlag::SOCK_NONBLOCK.union(SockFlag::SOCK_CLOEXEC);

pub struct Vsock;

fn open() -> io::Result<OwnedFd> {
    socket::socket(AddressFamily::Vsock, SockType::Stream, FLAGS, None).context("open a vsock socket")
}

impl Transport for Vsock {
    fn listen(&self) -> io::Result<OwnedFd> {
        let listener = open()?;
        let address = VsockAddr::new(libc::VMADDR_CID_ANY, AGENT_PORT);
        socket::bind(listener.as_raw_fd(), &address).context("bind the agent's vsock port")?;
        socket::listen(&listener, Backlog::new(64)?).context("listen on vsock")?;
        Ok(listener)
    }

    fn accept(&self, listener: &OwnedFd) -> io::Result<Option<OwnedFd>> {
        let connection = socket::accept4(listener, FLAGS)?;
        let from_host = socket::getpeername::<VsockAddr>(connection.as_raw_fd())
            .is_ok_and(|peer| peer.cid() == libc::VMADDR_CID_HOST);
        Ok(from_host.then_some(connection))
    }

    fn notify_daemon(&self) -> io::Result<OwnedFd> {
        let stream = open()?;
        match socket::connect(stream.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_HOST, BELL_PORT)) {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(stream),
            Err(errno) => Err(errno.into()),
        }
    }
}
