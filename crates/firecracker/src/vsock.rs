//! The host's end of a VM's vsock device, which Firecracker maps to Unix sockets.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use sandtree_backend::{Dialer, Stream};
use sandtree_proto::guest::v1::{AGENT_PORT, BELL_PORT};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::UnixListener,
};

use crate::jail::IoFolder;

pub const SOCKET: &str = "vsock";
/// `OK `, a 32-bit port and a newline.
const MAX_GREETING_BYTES: usize = 14;
const ACCEPT_RETRY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct VsockDialer {
    io: Arc<IoFolder>,
    /// The guest agent connects to this when it has lost its connection.
    requests: UnixListener,
    /// A request may be stale. Closing a connection that the agent still has would make it ask again, and so on for
    /// ever, so the last few stay open until the agent has replaced them.
    recent: Mutex<VecDeque<OwnedFd>>,
}

impl VsockDialer {
    /// Must come before the VM runs, or its first request is lost.
    pub fn new(io: Arc<IoFolder>) -> io::Result<Self> {
        let requests = UnixListener::from_std(io.listen(&format!("{SOCKET}_{BELL_PORT}"))?)?;
        Ok(Self { io, requests, recent: Mutex::default() })
    }
}

#[async_trait]
impl Dialer for VsockDialer {
    async fn dial(&self) -> io::Result<Box<dyn Stream>> {
        let mut stream = self.io.connect(SOCKET).await?;
        self.recent.lock().truncate(2);
        self.recent.lock().push_front(stream.as_fd().try_clone_to_owned()?);
        handshake(&mut stream).await?;
        Ok(Box::new(stream))
    }

    async fn reconnect_requested(&self) {
        if self.requests.accept().await.is_err() {
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }

    fn close_dropped(&self) {
        self.recent.lock().clear();
    }
}

/// Has Firecracker connect `stream` to the guest agent.
pub async fn handshake(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    stream.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
    // A byte at a time, since what follows the newline is the guest's.
    let mut greeting = Vec::new();
    while greeting.last() != Some(&b'\n') && greeting.len() < MAX_GREETING_BYTES {
        greeting.push(stream.read_u8().await?);
    }
    if greeting.starts_with(b"OK ") && greeting.ends_with(b"\n") {
        Ok(())
    } else {
        Err(io::Error::other("Firecracker did not accept the vsock connection"))
    }
}
