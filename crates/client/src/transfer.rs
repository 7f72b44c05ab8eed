//! Streams of bytes to and from the daemon.

use std::{
    fs::{File, Metadata},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    pin::pin,
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use tokio::{io::AsyncRead, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;
use tonic::{Response, Status};

use crate::{Error, LocalFolder, Raw, Result, connection::Connection};

pub(crate) const CHUNK_BYTES: usize = 256 << 10;
const QUEUED_CHUNKS: usize = 4;

/// How an upload's messages are made. The daemon keeps nothing unless `last`, which gets the total, arrives.
pub(crate) struct UploadMessages<M, L> {
    pub first: Option<M>,
    pub data: fn(Bytes) -> M,
    pub last: L,
}

pub(crate) fn chunks(reader: impl AsyncRead, name: &Path) -> impl Stream<Item = Result<Bytes>> {
    ReaderStream::with_capacity(reader, CHUNK_BYTES).map_err(move |error| Error::local("read", name)(error))
}

/// As [`chunks`], without the copy that tokio's own file makes, and with a quarter of its trips to another thread.
pub(crate) fn file_chunks(file: File, name: &Path) -> impl Stream<Item = Result<Bytes>> {
    const READ_BYTES: usize = 4 * CHUNK_BYTES;
    let reads = stream::try_unfold(Some(file), |file| async move {
        let Some(file) = file else { return Ok(None) };
        blocking(move || {
            let mut data = Vec::with_capacity(READ_BYTES);
            let full = (&file).take(READ_BYTES as u64).read_to_end(&mut data)? == READ_BYTES;
            Ok(Some((data.into(), full.then_some(file))))
        })
        .await
    });
    reads.map_err(move |error| Error::local("read", name)(error))
}

/// Opens a local file for [`file_chunks`].
pub(crate) async fn open(path: &Path) -> Result<(File, Metadata)> {
    let owned = path.to_owned();
    let opened = blocking(move || File::open(owned).and_then(|file| file.metadata().map(|metadata| (file, metadata))));
    opened.await.map_err(Error::local("open", path))
}

/// Sends `chunks` in one call. If they fail, the last part is never sent.
pub(crate) async fn upload<M, A, F>(
    connection: &Connection,
    parts: UploadMessages<M, impl FnOnce(u64) -> M>,
    chunks: impl Stream<Item = Result<Bytes>>,
    send: impl FnOnce(Raw, ReceiverStream<M>) -> F,
) -> Result<A>
where
    F: Future<Output = Result<Response<A>, Status>>,
{
    let (sender, receiver) = mpsc::channel(QUEUED_CHUNKS);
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
        // The rename at the end would put a file in the place of `/dev/null`.
        if tokio::fs::symlink_metadata(path).await.is_ok_and(|found| !found.is_file() && !found.is_symlink()) {
            return Err(Error::Invalid(format!("{} is not a regular file, so it isn't replaced", path.display())));
        }
        Ok(Self { path, folder, name: name.as_ref() })
    }

    /// Writes all of `chunks`, or leaves the destination as it was.
    pub async fn persist(&self, mut chunks: crate::Stream<Bytes>, mode: u32) -> Result<()> {
        let (folder, name) = (PathBuf::from(self.folder), PathBuf::from(self.name));
        let (sender, mut receiver) = mpsc::channel::<Option<Bytes>>(QUEUED_CHUNKS);
        // One thread does all the writing, from the buffers as they arrived. `None` is the end: if the sender goes
        // without it, the partial file is removed.
        let write = tokio::task::spawn_blocking(move || {
            let pending = LocalFolder::open(&folder)?.begin_file(&name)?;
            while let Some(chunk) = receiver.blocking_recv() {
                match chunk {
                    Some(chunk) => pending.file().write_all(&chunk)?,
                    None => return pending.file().sync_data().and_then(|()| pending.persist(mode)),
                }
            }
            Ok(())
        });
        // If the writer stops early, its own result says why.
        let feed = async move {
            loop {
                let chunk = tokio::select! {
                    chunk = chunks.try_next() => chunk?,
                    () = sender.closed() => return Ok(()),
                };
                let last = chunk.is_none();
                if sender.send(chunk).await.is_err() || last {
                    return Ok(());
                }
            }
        };
        let (fed, written) = (feed.await, write.await);
        fed.and(written.unwrap_or_else(|error| Err(error.into())).map_err(Error::local("write", self.path)))
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
