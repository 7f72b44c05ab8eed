//! The link's transport in a container: an abstract Unix socket, which the workload can't remove.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use sandtree_proto::guest::v1::container::SOCKET;

use crate::{link::Transport, sys::Context};

const FLAGS: SockFlag = SockFlag::SOCK_NONBLOCK.union(SockFlag::SOCK_CLOEXEC);

pub struct AbstractSocket;

impl Transport for AbstractSocket {
    fn listen(&self) -> io::Result<OwnedFd> {
        let listener = socket::socket(AddressFamily::Unix, SockType::Stream, FLAGS, None)?;
        socket::bind(listener.as_raw_fd(), &UnixAddr::new_abstract(SOCKET)?).context("bind the agent's socket")?;
        socket::listen(&listener, Backlog::new(64)?).context("listen on the agent's socket")?;
        Ok(listener)
    }

    fn accept(&self, listener: &OwnedFd) -> io::Result<Option<OwnedFd>> {
        let connection = socket::accept4(listener, FLAGS)?;
        // Only a process outside the container has no id in it.
        let from_host = socket::getsockopt(&connection, sockopt::PeerCredentials).is_ok_and(|peer| peer.pid() == 0);
        Ok(from_host.then_some(connection))
    }

    /// The daemon sees for itself when a connection ends.
    fn notify_daemon(&self) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
