//! A tunnel as a byte stream, for HTTP.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use sandtree_common::Result;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::StreamReader;

use super::{Sender, Tunnel, tunnel::PIECE_BYTES};

/// Each `io::Error` holds one of ours.
pub fn byte_stream(Tunnel { sender, receiver }: Tunnel) -> impl AsyncRead + AsyncWrite + Unpin + Send {
    let pieces = stream::try_unfold(receiver, |mut receiver| async move {
        receiver.next().await.map(|piece| piece.map(|piece| (piece, receiver)))
    });
    let reader = StreamReader::new(pieces.map_err(io::Error::other).fuse().boxed());
    tokio::io::join(reader, Writer { sender, sending: None, closed: false })
}

struct Writer {
    sender: Sender,
    sending: Option<BoxFuture<'static, Result<()>>>,
    closed: bool,
}

impl AsyncWrite for Writer {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(context))?;
        let piece = &data[..data.len().min(PIECE_BYTES)];
        self.sending = Some(self.sender.queue(Bytes::copy_from_slice(piece), false));
        Poll::Ready(Ok(piece.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let sent = ready!(sending.poll_unpin(context));
        self.sending = None;
        Poll::Ready(sent.map_err(io::Error::other))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.closed {
            ready!(self.as_mut().poll_flush(context))?;
            self.closed = true;
            self.sending = Some(self.sender.queue(Bytes::new(), true));
        }
        self.poll_flush(context)
    }
}
