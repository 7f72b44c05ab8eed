//! The connection to the daemon: requests in, responses out, and asking for a new one when it is lost.

use std::{io, os::fd::OwnedFd, rc::Rc, task::Poll, time::Duration};

use bytes::{Buf, BytesMut};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use sandtree_proto::guest::v1::{Request, Response, response::Body};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixStream,
};

use crate::{
    agent::GuestAgent,
    failure::log,
    frame::{put_frame, take_frame},
    sys::register,
};

/// Answers are made only while less than this waits to be sent, so a slow daemon costs no memory.
const SEND_AHEAD_BYTES: usize = 64 << 10;
/// Linux spreads a vsock packet of about 32 KiB or more over several descriptors. If the daemon's socket fills up
/// between two of them, Firecracker 1.12 sends the first again, and so corrupts the stream
/// (firecracker-microvm/firecracker#5475).
const MAX_WRITE_BYTES: usize = 28 << 10;
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How the daemon is reached. Every socket is a non-blocking stream socket, closed on exec.
pub trait Transport {
    fn listen(&self) -> io::Result<OwnedFd>;
    /// The next waiting connection, or `None` if it did not come from the host.
    fn accept(&self, listener: &OwnedFd) -> io::Result<Option<OwnedFd>>;
    /// Starts to connect to the daemon's `BELL_PORT`, which makes the daemon dial again.
    fn notify_daemon(&self) -> io::Result<OwnedFd>;
}

/// Serves the newest connection, for ever.
pub async fn serve(agent: Rc<GuestAgent>, transport: impl Transport) -> io::Result<std::convert::Infallible> {
    let listener = register(transport.listen()?, Interest::READABLE)?;
    let mut waiting = None;
    loop {
        let socket = match waiting.take() {
            Some(socket) => socket,
            None => {
                notify_daemon(&transport);
                accept(&transport, &listener).await
            }
        };
        let mut connection = tokio::task::spawn_local(serve_connection(agent.clone(), socket));
        tokio::select! {
            biased;
            newer = accept(&transport, &listener) => {
                // No request of the old connection may take effect after the new one's Hello.
                connection.abort();
                waiting = Some(newer);
            }
            ended = &mut connection => {
                if let Ok(Err(error)) = ended && error.kind() == io::ErrorKind::InvalidData {
                    log(format_args!("dropped the daemon's connection: {error}"));
                }
                // Notifying a daemon that has already dialled would only make it dial again.
                waiting = transport.accept(listener.get_ref()).ok().flatten();
            }
        }
    }
}

async fn accept(transport: &impl Transport, listener: &AsyncFd<OwnedFd>) -> OwnedFd {
    loop {
        match listener.async_io(Interest::READABLE, |listener| transport.accept(listener)).await {
            Ok(Some(socket)) => return socket,
            Ok(None) => {}
            // Out of memory or descriptors. The connection stays queued.
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

/// Tries once, in the background. If that is lost, the daemon dials by itself.
fn notify_daemon(transport: &impl Transport) {
    if let Ok(socket) = transport.notify_daemon().and_then(|socket| register(socket, Interest::WRITABLE)) {
        tokio::task::spawn_local(async move {
            let _ = tokio::time::timeout(NOTIFY_TIMEOUT, socket.ready(Interest::WRITABLE | Interest::ERROR)).await;
        });
    }
}

async fn serve_connection(agent: Rc<GuestAgent>, socket: OwnedFd) -> io::Result<()> {
    // Only read and write are used, which are the same for every kind of stream socket.
    let socket = UnixStream::from_std(socket.into())?;
    let (mut incoming, mut outgoing) = (BytesMut::new(), BytesMut::new());
    let mut responses = FuturesUnordered::new();
    agent.is_idle.set(false);
    loop {
        // vsock reports a snapshot's reset as an error alone: the socket does not become readable.
        let mut interest = Interest::READABLE | Interest::ERROR;
        if !outgoing.is_empty() {
            interest |= Interest::WRITABLE;
        }
        let ready = tokio::select! {
            biased;
            Some(response) = responses.next(), if outgoing.len() < SEND_AHEAD_BYTES => {
                put_frame::<Response>(&mut outgoing, &response);
                continue;
            }
            ready = socket.ready(interest) => ready?,
        };
        if ready.is_error() {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        if !outgoing.is_empty() {
            let sent = unless_blocked(socket.try_write(&outgoing[..outgoing.len().min(MAX_WRITE_BYTES)]))?;
            outgoing.advance(sent.unwrap_or(0));
        }
        if unless_blocked(socket.try_read_buf(&mut incoming))? == Some(0) {
            return Ok(());
        }
        while !agent.is_idle.get()
            && let Some(Request { id, body }) = take_frame(&mut incoming)?
        {
            let respond = move |body: Result<_, _>| Response { id, body: Some(body.unwrap_or_else(Body::Failure)) };
            responses.push(agent.handle(body).map(respond));
            let_woken_tasks_run().await;
        }
        tokio::task::coop::consume_budget().await;
    }
}

/// Lets a command act on one request before the next is read: a resize must not be overtaken by input.
/// Unlike `yield_now`, this costs no system call.
async fn let_woken_tasks_run() {
    let mut waited = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
