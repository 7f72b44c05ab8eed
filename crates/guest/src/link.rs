//! The connection to the daemon: frames in, frames out, and the bell.

use std::{io, os::fd::OwnedFd, rc::Rc, task::Poll, time::Duration};

use bytes::{Buf, BufMut, BytesMut};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use prost::Message;
use sandtree_proto::guest::v1::{MAX_FRAME_BYTES, Request, Response, response::Body};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixStream,
};

use crate::{agent::Agent, failure::log, sys::register};

/// Answers are made only while less than this waits to be sent, so a slow daemon costs no memory.
const SEND_AHEAD_BYTES: usize = 64 << 10;
/// Linux spreads a vsock packet of about 32 KiB or more over several descriptors. If the daemon's socket fills up between
/// two of them, Firecracker 1.12 sends the first again, and so corrupts the stream (firecracker-microvm/firecracker#5475).
const MAX_WRITE_BYTES: usize = 28 << 10;
const RING_DEADLINE: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How the daemon is reached. Every socket is a non-blocking stream socket, closed on exec.
pub trait Transport {
    fn listen(&self) -> io::Result<OwnedFd>;
    /// The next waiting connection, or `None` if it came from a stranger.
    fn accept(&self, listener: &OwnedFd) -> io::Result<Option<OwnedFd>>;
    /// Starts to connect to the bell.
    fn ring(&self) -> io::Result<OwnedFd>;
}

/// Serves the newest connection, for ever.
pub async fn serve(agent: Rc<Agent>, transport: impl Transport) -> io::Result<std::convert::Infallible> {
    let listener = register(transport.listen()?, Interest::READABLE)?;
    let mut waiting = None;
    loop {
        let socket = match waiting.take() {
            Some(socket) => socket,
            None => {
                ring(&transport);
                accept(&transport, &listener).await
            }
        };
        let mut connection = tokio::task::spawn_local(converse(agent.clone(), socket));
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
                // Ringing for a daemon that has already dialled would only make it dial again.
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

/// Rings once, in the background. If that is lost, the daemon dials by itself.
fn ring(transport: &impl Transport) {
    if let Ok(socket) = transport.ring().and_then(|socket| register(socket, Interest::WRITABLE)) {
        tokio::task::spawn_local(async move {
            let _ = tokio::time::timeout(RING_DEADLINE, socket.ready(Interest::WRITABLE | Interest::ERROR)).await;
        });
    }
}

async fn converse(agent: Rc<Agent>, socket: OwnedFd) -> io::Result<()> {
    // Only read and write are used, which are the same for every kind of stream socket.
    let socket = UnixStream::from_std(socket.into())?;
    let (mut incoming, mut outgoing) = (BytesMut::new(), BytesMut::new());
    let mut answers = FuturesUnordered::new();
    loop {
        // vsock reports a snapshot's reset as an error alone: the socket does not become readable.
        let mut interest = Interest::READABLE | Interest::ERROR;
        if !outgoing.is_empty() {
            interest |= Interest::WRITABLE;
        }
        let ready = tokio::select! {
            biased;
            Some(response) = answers.next(), if outgoing.len() < SEND_AHEAD_BYTES => {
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
        while let Some(Request { id, body }) = take_frame(&mut incoming)? {
            let respond = move |body: Result<_, _>| Response { id, body: Some(body.unwrap_or_else(Body::Failure)) };
            answers.push(agent.handle(body).map(respond));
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

/// Appends a message, which its maker has kept under the frame limit.
pub fn put_frame<M: Message>(buffer: &mut BytesMut, message: &M) {
    let length = message.encoded_len();
    buffer.reserve(4 + length);
    buffer.put_u32(u32::try_from(length).unwrap_or(u32::MAX));
    message.encode_raw(buffer);
}

/// Takes the first message if all of it is there, and otherwise makes room for it.
pub fn take_frame<M: Message + Default>(buffer: &mut BytesMut) -> io::Result<Option<M>> {
    let Some(&header) = buffer.first_chunk() else {
        buffer.reserve(1024);
        return Ok(None);
    };
    let length = u32::from_be_bytes(header) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {length} bytes is too long")));
    }
    if buffer.len() < 4 + length {
        buffer.reserve(4 + length - buffer.len());
        return Ok(None);
    }
    buffer.advance(4);
    let message = M::decode(buffer.split_to(length).freeze());
    message.map(Some).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
