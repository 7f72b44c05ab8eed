//! Unpacking a tar archive that a guest wrote. [`LocalFolder`] keeps every write inside the target; this file
//! decides which entries are allowed, and bounds the memory that they can take.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashSet},
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use tar::{Archive, Entry, EntryType};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{
    Error, LocalFolder, Result, Stream,
    limits::{MAX_ENTRIES, MAX_NAMES_BYTES},
    local,
};

const MAX_PATH_BYTES: usize = 4096;
/// Of one entry's headers. The tar crate reads long names and extensions into memory whole.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub(crate) async fn stream(mut chunks: Stream<Bytes>, target: &Path) -> Result<()> {
    // A call that fails at once must not leave an empty target behind.
    let mut chunk = chunks.try_next().await?;
    let (sender, receiver) = mpsc::channel::<Bytes>(4);
    let reader = SyncIoBridge::new(StreamReader::new(ReceiverStream::new(receiver).map(io::Result::Ok)));
    let folder = target.to_owned();
    let unpacker = tokio::task::spawn_blocking(move || unpack(reader, &folder));
    let feed = async move {
        while let Some(data) = chunk {
            if sender.send(data).await.is_err() {
                break;
            }
            chunk = chunks.try_next().await?;
        }
        Ok::<_, Error>(())
    };
    // The unpacker is awaited even after a failure, so that nothing is written once this has returned.
    let fed = feed.await;
    let unpacked = unpacker.await.map_err(Error::local("unpack into", target))?;
    fed.and(unpacked)
}

fn unpack(reader: impl Read, target: &Path) -> Result<()> {
    fs::create_dir_all(target).map_err(Error::local("make", target))?;
    let root = LocalFolder::open(target).map_err(Error::local("open", target))?;
    let mut unpacker = Unpacker { root, target, files: HashSet::new(), folders: BTreeMap::new(), names_bytes: 0 };
    let budget = Cell::new(0);
    let mut archive = Archive::new(LimitedReader { reader, budget: &budget });
    let mut entries = archive.entries().map_err(malformed)?;
    for count in 0.. {
        budget.set(MAX_HEADER_BYTES);
        let Some(entry) = entries.next() else { break };
        if count == MAX_ENTRIES {
            return Err(Error::Refused(format!("more than {MAX_ENTRIES} files")));
        }
        budget.set(u64::MAX);
        unpacker.add(entry.map_err(malformed)?)?;
    }
    // Reading to the end lets the call's own error, if it has one, be seen.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(malformed)?;
    unpacker.finish()
}

fn malformed(error: io::Error) -> Error {
    Error::Refused(format!("a malformed archive ({error})"))
}

struct Unpacker<'a> {
    root: LocalFolder,
    target: &'a Path,
    /// What a hard link may name. A file that was there before may have other names outside the target.
    files: HashSet<PathBuf>,
    /// Set last, since a read-only folder takes no files and each new file changes its folder's time.
    folders: BTreeMap<PathBuf, (u32, Option<SystemTime>)>,
    names_bytes: usize,
}

impl Unpacker<'_> {
    fn add(&mut self, mut entry: Entry<'_, impl Read>) -> Result<()> {
        let kind = entry.header().entry_type();
        if matches!(kind, EntryType::Char | EntryType::Block | EntryType::Fifo | EntryType::XGlobalHeader) {
            return Ok(());
        }
        let name = self.inside(&entry.path().map_err(malformed)?)?;
        let mode = entry.header().mode().map_err(malformed)?;
        let seconds = entry.header().mtime().ok();
        let modified = seconds.and_then(|seconds| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
        let link = entry.link_name().map_err(malformed)?.unwrap_or_default().into_owned();
        let shown = self.target.join(&name);
        let written = match kind {
            // The target's own mode is the caller's business.
            EntryType::Directory if name.as_os_str().is_empty() => Ok(()),
            EntryType::Directory => {
                self.folders.insert(name.clone(), (mode, modified));
                self.root.make_folder(&name)
            }
            EntryType::Regular | EntryType::Continuous => {
                let pending = self.root.begin_file(&name).map_err(Error::local("write", &shown))?;
                if io::copy(&mut entry, &mut pending.file()).map_err(Error::local("write", &shown))? != entry.size() {
                    return Err(Error::Refused(format!("an archive that stops inside {}", name.display())));
                }
                self.files.insert(name);
                modified.map_or(Ok(()), |time| pending.file().set_modified(time)).and_then(|()| pending.persist(mode))
            }
            EntryType::Symlink => {
                self.files.remove(&name);
                self.root.symlink(&link, &name)
            }
            EntryType::Link => {
                let existing = self.inside(&link)?;
                if !self.files.contains(&existing) {
                    return Err(Error::Refused(format!("a hard link to {}, which it didn't send", link.display())));
                }
                self.files.insert(name.clone());
                self.root.hard_link(&existing, &name)
            }
            _ => return Err(Error::Refused(format!("{}, an entry of the kind {kind:?}", name.display()))),
        };
        written.map_err(Error::local("write", &shown))
    }

    fn inside(&mut self, path: &Path) -> Result<PathBuf> {
        let length = path.as_os_str().len();
        self.names_bytes += length;
        if length > MAX_PATH_BYTES || self.names_bytes > MAX_NAMES_BYTES {
            return Err(Error::Refused("names that are too long".into()));
        }
        match local::names(path) {
            Ok(names) => Ok(names.into_iter().collect()),
            Err(_) => Err(Error::Refused(format!("the path {}, which leads outside the folder", path.display()))),
        }
    }

    fn finish(self) -> Result<()> {
        // Children first, while their parents can still be entered.
        for (name, &(mode, modified)) in self.folders.iter().rev() {
            let result = self.root.set_folder_attributes(name, mode, modified);
            result.map_err(Error::local("set the mode of", &self.target.join(name)))?;
        }
        Ok(())
    }
}

struct LimitedReader<'a, R> {
    reader: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let left = self.budget.get().checked_sub(count as u64);
        self.budget.set(left.ok_or_else(|| io::Error::other("more than 1 MiB of headers or padding"))?);
        Ok(count)
    }
}

#[cfg(test)]
mod tests;
