//! Streams of bytes to and from the daemon.

use std::{
    io,
    path::{Path, PathBuf},
    pin::pin,
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use tokio::{
    io::{AsyncRead, AsyncWriteExt},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;
use tonic::{Response, Status};

use crate::{Error, LocalFolder, Raw, Result, connection::Connection};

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

pub(crate) fn limited(chunks: crate::Stream<Bytes>, limit: u64) -> crate::Stream<Bytes> {
    Box::pin(stream::try_unfold((chunks, limit), move |(mut chunks, left)| async move {
        let Some(chunk) = chunks.try_next().await? else { return Ok(None) };
        let left = left.checked_sub(chunk.len() as u64);
        Ok(Some((chunk, (chunks, left.ok_or_else(|| Error::Refused(format!("more than {limit} bytes")))?))))
    }))
}

/// A local file that a download may replace.
pub(crate) struct Destination<'a> {
    path: &'a Path,
    folder: &'a Path,
    name: &'a Path,
}

impl<'a> Destination<'a> {
    pub async fn check(path: &'a Path) -> Result<Self> {
        let name = path.file_name().ok_or_else(|| Error::Invalid(format!("{} names no file", path.display())))?;
        let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        // Landing is a rename, which would put a file in the place of `/dev/null`.
        if tokio::fs::symlink_metadata(path).await.is_ok_and(|found| !found.is_file() && !found.is_symlink()) {
            return Err(Error::Invalid(format!("{} is not a regular file, so it isn't replaced", path.display())));
        }
        Ok(Self { path, folder, name: name.as_ref() })
    }

    /// Writes all of `chunks`, or leaves the destination as it was.
    pub async fn land(&self, mut chunks: crate::Stream<Bytes>, mode: u32) -> Result<()> {
        let failed = || Error::local::<io::Error>("write", self.path);
        let (folder, name) = (PathBuf::from(self.folder), PathBuf::from(self.name));
        let pending = blocking(move || LocalFolder::open(&folder)?.begin_file(&name)).await.map_err(failed())?;
        let mut file = tokio::fs::File::from(pending.file().try_clone().map_err(failed())?);
        while let Some(chunk) = chunks.try_next().await? {
            file.write_all(&chunk).await.map_err(failed())?;
        }
        file.flush().await.map_err(failed())?;
        blocking(move || pending.file().sync_data().and_then(|()| pending.land(mode))).await.map_err(failed())
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
