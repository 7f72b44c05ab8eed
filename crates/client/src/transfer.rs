//! Streams of bytes to the daemon.

use std::{path::Path, pin::pin};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::{io::AsyncRead, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;
use tonic::{Response, Status};

use crate::{Error, Raw, Result, connection::Connection};

pub(crate) const CHUNK_BYTES: usize = 256 << 10;

/// How an upload's messages are made. The daemon keeps nothing unless `last`, which gets the total, arrives.
pub(crate) struct Parts<M, L> {
    pub first: Option<M>,
    pub data: fn(Bytes) -> M,
    pub last: L,
}

pub(crate) fn chunks(reader: impl AsyncRead, name: &Path) -> impl Stream<Item = Result<Bytes>> {
    ReaderStream::with_capacity(reader, CHUNK_BYTES).map_err(move |error| Error::local("read", name)(error))
}

/// Sends `chunks` in one call. If they fail, the last part is never sent.
pub(crate) async fn upload<M, A, F>(
    connection: &Connection,
    parts: Parts<M, impl FnOnce(u64) -> M>,
    chunks: impl Stream<Item = Result<Bytes>>,
    send: impl FnOnce(Raw, ReceiverStream<M>) -> F,
) -> Result<A>
where
    F: Future<Output = Result<Response<A>, Status>>,
{
    let (sender, receiver) = mpsc::channel(4);
    // A send fails only when the call is over, and then the call's result says why.
    let feed = async move {
        let (mut chunks, mut total) = (pin!(chunks), 0);
        if let Some(first) = parts.first {
            let _ = sender.send(first).await;
        }
        while let Some(mut chunk) = chunks.try_next().await? {
            total += chunk.len() as u64;
            while !chunk.is_empty() {
                if sender.send((parts.data)(chunk.split_to(chunk.len().min(CHUNK_BYTES)))).await.is_err() {
                    return Ok(());
                }
            }
        }
        let _ = sender.send((parts.last)(total)).await;
        Ok::<_, Error>(())
    };
    let mut call = pin!(send(connection.raw(), ReceiverStream::new(receiver)));
    let response = tokio::select! {
        response = &mut call => response,
        fed = feed => {
            fed?;
            call.await
        }
    };
    connection.check(response).map(Response::into_inner)
}
