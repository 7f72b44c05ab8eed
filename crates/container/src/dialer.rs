//! Connects to a container's guest agent, which listens on an abstract Unix socket in the container's network.

use std::{io, os::unix::net::UnixStream, sync::Weak, time::Duration};

use async_trait::async_trait;
use nix::sched::CloneFlags;
use rustix::{
    io::Errno,
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with},
};
use sandtree_backend::{Dialer, Stream};
use sandtree_proto::guest::v1::container::SOCKET;

use crate::init::Init;

const RETRY: Duration = Duration::from_millis(1);

pub struct ContainerDialer(pub Weak<Init>);

#[async_trait]
impl Dialer for ContainerDialer {
    async fn dial(&self) -> io::Result<Box<dyn Stream>> {
        let init = self.0.upgrade().ok_or(io::ErrorKind::NotConnected)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = move || Ok(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
        let socket = tokio::task::spawn_blocking(move || init.within(CloneFlags::CLONE_NEWNET, open)).await??;
        let address = SocketAddrUnix::new_abstract_name(SOCKET)?;
        loop {
            match connect(&socket, &address) {
                // A new guest agent does not listen yet, or the workload has filled its queue.
                Err(Errno::CONNREFUSED | Errno::AGAIN) => tokio::time::sleep(RETRY).await,
                connected => break connected?,
            }
        }
        Ok(Box::new(tokio::net::UnixStream::from_std(UnixStream::from(socket))?))
    }

    fn is_always_ready(&self) -> bool {
        true
    }

    async fn reconnect_requested(&self) {
        std::future::pending().await
    }

    fn close_dropped(&self) {}
}
