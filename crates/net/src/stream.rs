//! The two ends of a proxied connection.

use std::{
    io,
    os::fd::AsRawFd,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf, copy_bidirectional_with_sizes},
    net::TcpStream,
    time::{Instant, Sleep, sleep},
};

use crate::{Action, Egress, Outcome, connection_log::Entry, rule::Target};

const UP_BYTES: usize = 16 << 10;
const DOWN_BYTES: usize = 32 << 10;
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

nix::ioctl_read_bad!(unacknowledged_bytes, libc::TIOCOUTQ, libc::c_int);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub async fn splice(mut guest: impl Stream, mut server: impl Stream) {
    // An error is the guest's or the server's business, and reaches the guest as a reset.
    let _ = copy_bidirectional_with_sizes(&mut guest, &mut server, UP_BYTES, DOWN_BYTES).await;
}

/// Unless it is shut down, it ends in a reset, even if the daemon is killed. So a guest never takes a cut download
/// for a whole one.
#[derive(Debug)]
pub struct GuestStream {
    pub socket: TcpStream,
    /// Read already, to see what the guest speaks, and now to be read again.
    pub unread: Bytes,
    draining: Option<Pin<Box<Sleep>>>,
}

fn reset_on_close(socket: &TcpStream, reset: bool) -> io::Result<()> {
    SockRef::from(socket).set_linger(reset.then_some(Duration::ZERO))
}

impl GuestStream {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        reset_on_close(&socket, true)?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, unread: Bytes::new(), draining: None })
    }
}

impl AsyncRead for GuestStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.socket).poll_read(context, buffer);
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for GuestStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Waits until the guest has taken everything. A closed socket would keep its data, and count against no limit.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.draining.is_none() {
            ready!(Pin::new(&mut self.socket).poll_shutdown(context))?;
        }
        loop {
            if let Some(pause) = &mut self.draining {
                ready!(pause.as_mut().poll(context));
            }
            let mut bytes = 0;
            // SAFETY: the descriptor is open, and `bytes` outlives the call.
            unsafe { unacknowledged_bytes(self.socket.as_raw_fd(), &raw mut bytes) }?;
            // The end of the stream counts as one byte, and a socket that was reset has no peer.
            if bytes <= 1 || self.socket.peer_addr().is_err() {
                return Poll::Ready(reset_on_close(&self.socket, false));
            }
            self.draining = Some(Box::pin(sleep(DRAIN_POLL_INTERVAL)));
        }
    }
}

/// Keeps the sandbox's connection log and counts, and tells the audit log of its end. It too ends in a reset unless it is shut
/// down, so a server never takes a cut upload for a whole one, and what is still queued stays unsent.
#[derive(Debug)]
pub struct ServerStream {
    pub socket: TcpStream,
    pub target: Target,
    egress: Arc<Egress>,
    entry: Entry,
    opened: Instant,
    sent: u64,
    received: u64,
}

impl ServerStream {
    pub fn new(socket: TcpStream, target: Target, egress: Arc<Egress>) -> Self {
        // This fails only for a socket that has ended already.
        let _ = reset_on_close(&socket, true);
        let entry = egress.log.opened(&target.host.to_string(), target.port);
        Self { socket, target, egress, entry, opened: Instant::now(), sent: 0, received: 0 }
    }
}

impl AsyncRead for ServerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        let count = (buffer.filled().len() - before) as u64;
        self.received += count;
        self.egress.received.fetch_add(count, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ServerStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.socket).poll_write(context, bytes))?;
        self.egress.log.sent(&self.entry);
        self.sent += count as u64;
        self.egress.sent.fetch_add(count as u64, Relaxed);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        reset_on_close(&self.socket, false)?;
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

impl Drop for ServerStream {
    fn drop(&mut self) {
        let outcome = Outcome::Closed { sent: self.sent, received: self.received, took: self.opened.elapsed() };
        self.egress.record(Action::Close, &self.target, outcome);
    }
}
