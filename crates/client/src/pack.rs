//! A local folder as a stream of tar.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    mem,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures::{Stream, stream};
use tar::{Builder, EntryType, Header};
use tokio::sync::mpsc;

use crate::{Error, Result, transfer::CHUNK_BYTES};

/// The archive's bytes. If anything can't be read, they stop short and an error follows.
pub(crate) fn folder(root: PathBuf) -> impl Stream<Item = Result<Bytes>> {
    let (sender, receiver) = mpsc::channel(4);
    let packer = tokio::task::spawn_blocking(move || {
        let mut builder = Builder::new(Chunks { buffer: Vec::new(), sender: Some(sender) });
        let result = append_all(&mut builder, &root).and_then(|()| {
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
    let measure = move || {
        let (mut folders, mut bytes) = (vec![root], 0u64);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                match entry.metadata() {
                    Ok(found) if found.is_dir() => folders.push(entry.path()),
                    Ok(found) if found.is_file() => bytes = bytes.saturating_add(found.len()),
                    _ => {}
                }
            }
        }
        bytes
    };
    tokio::task::spawn_blocking(measure).await.unwrap_or(0)
}

fn append_all(builder: &mut Builder<Chunks>, root: &Path) -> Result<()> {
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let path = root.join(&folder);
        let mut names = fs::read_dir(&path)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>())
            .map_err(Error::local("list", &path))?;
        names.sort();
        for name in names {
            let (path, name) = (path.join(&name), folder.join(&name));
            if append(builder, &path, &name).map_err(Error::local("read", &path))? {
                folders.push(name);
            }
        }
    }
    Ok(())
}

/// Says whether the entry is a folder.
fn append(builder: &mut Builder<Chunks>, path: &Path, name: &Path) -> io::Result<bool> {
    let metadata = fs::symlink_metadata(path)?;
    let mut header = Header::new_gnu();
    header.set_mode(metadata.mode() & 0o777);
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    if metadata.is_dir() {
        header.set_entry_type(EntryType::Directory);
        builder.append_data(&mut header, name, io::empty())?;
    } else if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        let target = fs::read_link(path)?;
        // `append_link` tidies a short target, and a link must say exactly what it said.
        match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
            Ok(()) => builder.append_data(&mut header, name, io::empty())?,
            Err(_) => builder.append_link(&mut header, name, target)?,
        }
    } else if metadata.is_file() {
        header.set_entry_type(EntryType::Regular);
        header.set_size(metadata.len());
        builder.append_data(&mut header, name, Exact(File::open(path)?.take(metadata.len())))?;
    }
    Ok(metadata.is_dir())
}

/// Gives as many bytes as the header promised, or fails.
struct Exact(io::Take<File>);

impl Read for Exact {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => Err(io::Error::other("it shrank while it was being read")),
            count => Ok(count),
        }
    }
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
