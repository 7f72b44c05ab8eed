//! A local folder as a stream of tar.

use std::{
    io::{self, Write},
    mem,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures::{Stream, stream};
use sandtree_files::archive::{self, ReadError};
use tar::Builder;
use tokio::sync::mpsc;

use crate::{Error, Result, transfer::CHUNK_BYTES};

/// The archive's bytes. If anything can't be read, they stop short and an error follows.
pub(crate) fn folder(root: PathBuf) -> impl Stream<Item = Result<Bytes>> {
    let (sender, receiver) = mpsc::channel(4);
    let packer = tokio::task::spawn_blocking(move || {
        let mut builder = Builder::new(Chunks { buffer: Vec::new(), sender: Some(sender) });
        let packed = archive::append_folder(&mut builder, &root, |_, _| Ok(true));
        let result = packed.map_err(|ReadError { path, source }| Error::local("read", &path)(source)).and_then(|()| {
            builder.finish().and_then(|()| builder.get_mut().flush()).map_err(Error::local("send", &root))
        });
        // A dropped builder writes zeros to end the archive, and they could pass for the rest of a short file.
        builder.get_mut().sender = None;
        result
    });
    stream::try_unfold((receiver, packer), |(mut receiver, packer)| async move {
        match receiver.recv().await {
            Some(chunk) => Ok(Some((chunk, (receiver, packer)))),
            None => packer.await.map_err(Error::local("pack", Path::new("the folder")))?.map(|()| None),
        }
    })
}

/// The bytes of all the folder's files. What can't be read is left out, and [`folder`] reports it.
pub(crate) async fn size(root: PathBuf) -> u64 {
    tokio::task::spawn_blocking(move || archive::folder_bytes(&root)).await.unwrap_or(0)
}

struct Chunks {
    buffer: Vec<u8>,
    sender: Option<mpsc::Sender<Bytes>>,
}

impl Write for Chunks {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.buffer.extend_from_slice(data);
        if self.buffer.len() >= CHUNK_BYTES {
            self.flush()?;
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let chunk = mem::take(&mut self.buffer).into();
        let sent = self.sender.as_ref().and_then(|sender| sender.blocking_send(chunk).ok());
        sent.ok_or_else(|| io::ErrorKind::BrokenPipe.into())
    }
}
