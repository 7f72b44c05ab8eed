//! A stream of any length in a file of bounded size: its first bytes, and a ring of its last.
//!
//! The file starts with the [`Extent`], so a log outlives the daemon. It is made at the first write and open only
//! during a call, because a host holds far more logs than descriptors.

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use sandtree_common::{Result, blocking};
use tokio::sync::watch;

const HEADER_BYTES: u64 = 24;
const MAX_READ_BYTES: u64 = 256 << 10;

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub head_bytes: u64,
    pub tail_bytes: u64,
}

/// The log holds `0..head_end` and `tail_start..end`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Extent {
    head_end: u64,
    tail_start: u64,
    pub end: u64,
}

#[derive(Debug, PartialEq)]
pub struct Chunk {
    /// Past the offset that was asked for, where the bytes between are gone.
    pub offset: u64,
    pub data: Bytes,
}

#[derive(Debug)]
pub struct Log {
    path: PathBuf,
    capacity: Capacity,
    extent: watch::Sender<Extent>,
    /// Keeps a write from wrapping over the bytes that a read is copying.
    access: Mutex<()>,
}

impl Capacity {
    /// Where `offset` is in the file, and how many bytes follow it there in one run.
    fn place(self, offset: u64) -> (u64, u64) {
        match offset.checked_sub(self.head_bytes).map(|past| past % self.tail_bytes) {
            None => (HEADER_BYTES + offset, self.head_bytes - offset),
            Some(within) => (HEADER_BYTES + self.head_bytes + within, self.tail_bytes - within),
        }
    }
}

impl Extent {
    fn read(path: &Path) -> Option<Self> {
        let mut header = [[0; 8]; 3];
        File::open(path).ok()?.read_exact_at(header.as_flattened_mut(), 0).ok()?;
        let [head_end, tail_start, end] = header.map(u64::from_le_bytes);
        (head_end <= end && tail_start <= end).then_some(Self { head_end, tail_start, end })
    }

    fn write(self, file: &File) -> io::Result<()> {
        file.write_all_at([self.head_end, self.tail_start, self.end].map(u64::to_le_bytes).as_flattened(), 0)
    }
}

impl Log {
    pub fn new(path: PathBuf, capacity: Capacity) -> Arc<Self> {
        Arc::new(Self { path, capacity, extent: watch::Sender::default(), access: Mutex::default() })
    }

    /// Keeps nothing.
    pub fn discarding() -> Arc<Self> {
        Self::new("/dev/null".into(), Capacity { head_bytes: 0, tail_bytes: u64::from(u32::MAX) })
    }

    /// Continues what an earlier daemon wrote, if anything. Blocks.
    pub fn reopen(path: PathBuf, capacity: Capacity) -> Arc<Self> {
        let log = Self::new(path, capacity);
        log.extent.send_replace(Extent::read(&log.path).unwrap_or_default());
        log
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn end(&self) -> u64 {
        self.extent.borrow().end
    }

    pub fn stored_bytes(&self) -> u64 {
        let Extent { head_end, tail_start, end } = *self.extent.borrow();
        head_end + end - tail_start.max(head_end)
    }

    /// Gives back the room of all but its first and its last `bytes`. Later output is kept as usual. Nothing may append
    /// meanwhile.
    pub async fn shrink(self: &Arc<Self>, bytes: u64) {
        let (log, tail) = (self.clone(), self.tail(bytes).await);
        let shrunk = blocking(move || {
            let (_access, file) = (log.access.lock(), OpenOptions::new().write(true).open(&log.path)?);
            let Extent { head_end, end, .. } = *log.extent.borrow();
            let tail_start = end - tail.len() as u64;
            let head = Extent { head_end: head_end.min(bytes).min(tail_start), tail_start: end, end };
            log.extent.send_replace(head);
            head.write(&file).and_then(|()| file.set_len(HEADER_BYTES + head.head_end))?;
            log.commit(&file, &tail, Extent { tail_start, ..head })
        });
        if let Err(error) = shrunk.await {
            tracing::warn!(path = ?self.path, %error, "could not shrink a log");
        }
    }

    pub fn watch(&self) -> watch::Receiver<Extent> {
        self.extent.subscribe()
    }

    /// Counts everything before `offset` that hasn't been appended as dropped.
    pub fn skip_to(&self, offset: u64) {
        self.extent.send_if_modified(|extent| {
            let skips = offset > extent.end;
            if skips {
                (extent.tail_start, extent.end) = (offset, offset);
            }
            skips
        });
    }

    /// What can't be written, as on a full disk, counts as dropped.
    pub async fn append(self: &Arc<Self>, data: Bytes) {
        if data.is_empty() {
            return;
        }
        let log = self.clone();
        let appended = blocking(move || {
            let _access = log.access.lock();
            let end = log.end() + data.len() as u64;
            log.write(&data).inspect_err(|_| log.skip_to(end))
        });
        if let Err(error) = appended.await {
            tracing::warn!(path = ?self.path, %error, "dropped output that could not be stored");
        }
    }

    fn write(&self, data: &[u8]) -> io::Result<()> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(&self.path)?;
        let before = *self.extent.borrow();
        let end = before.end + data.len() as u64;
        let head_end = if before.head_end == before.end { end.min(self.capacity.head_bytes) } else { before.head_end };
        let tail_start = before.tail_start.max(end.saturating_sub(self.capacity.tail_bytes));
        if tail_start > before.tail_start.max(self.capacity.head_bytes) {
            // Give up the oldest bytes before overwriting them, in case the daemon dies in between.
            Extent { tail_start: tail_start.min(before.end), ..before }.write(&file)?;
        }
        self.commit(&file, data, Extent { head_end, tail_start, end })
    }

    /// Writes the bytes that `after` ends with, and then `after`.
    fn commit(&self, file: &File, mut data: &[u8], after: Extent) -> io::Result<()> {
        while !data.is_empty() {
            let (position, room) = self.capacity.place(after.end - data.len() as u64);
            let (now, later) = data.split_at(data.len().min(usize::try_from(room).unwrap_or(usize::MAX)));
            file.write_all_at(now, position)?;
            data = later;
        }
        after.write(file)?;
        self.extent.send_replace(after);
        Ok(())
    }

    /// The next bytes that are still held at or after `offset`.
    pub async fn read(self: &Arc<Self>, offset: u64) -> Result<Chunk> {
        let log = self.clone();
        blocking(move || log.read_now(offset)).await
    }

    /// Its last `bytes`, or fewer: none from before a gap.
    async fn tail(self: &Arc<Self>, bytes: u64) -> Vec<u8> {
        let Extent { tail_start, end, .. } = *self.extent.borrow();
        let (start, mut tail) = (end.saturating_sub(bytes).max(tail_start), Vec::new());
        while start + (tail.len() as u64) < end {
            match self.read(start + tail.len() as u64).await {
                Ok(chunk) if !chunk.data.is_empty() => tail.extend(chunk.data),
                _ => return Vec::new(),
            }
        }
        tail
    }

    /// About the last `bytes` bytes, as text.
    pub async fn last_text(self: &Arc<Self>, bytes: u64) -> String {
        String::from_utf8_lossy(&self.tail(bytes).await).into_owned()
    }

    fn read_now(&self, offset: u64) -> io::Result<Chunk> {
        let _access = self.access.lock();
        let Extent { head_end, tail_start, end } = *self.extent.borrow();
        let (offset, limit) = if offset < head_end { (offset, head_end) } else { (offset.max(tail_start), end) };
        let (position, run) = self.capacity.place(offset);
        let length = limit.saturating_sub(offset).min(run).min(MAX_READ_BYTES);
        let mut data = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        if length > 0 {
            File::open(&self.path)?.read_exact_at(&mut data, position)?;
        }
        Ok(Chunk { offset, data: data.into() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const CAPACITY: Capacity = Capacity { head_bytes: 20, tail_bytes: 30 };

    fn byte_at(offset: u64) -> u8 {
        (offset % 251) as u8
    }

    fn held_offsets(log: &Log) -> Vec<u64> {
        let (mut held, mut offset) = (Vec::new(), 0);
        while offset < log.end() {
            let chunk = log.read_now(offset).unwrap();
            offset = chunk.offset;
            for byte in chunk.data {
                assert_eq!(byte, byte_at(offset));
                held.push(offset);
                offset += 1;
            }
        }
        held
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_log_keeps_its_start_and_its_end_across_restarts(lengths in prop::collection::vec(1..70u64, 1..8)) {
            let temp = tempfile::tempdir().unwrap();
            let mut end = 0;
            for length in lengths {
                let log = Log::reopen(temp.path().join("log"), CAPACITY);
                log.write(&(end..end + length).map(byte_at).collect::<Vec<_>>()).unwrap();
                end += length;
                let expected: Vec<_> = (0..end).filter(|&offset| offset < 20 || offset + 30 >= end).collect();
                prop_assert_eq!(held_offsets(&log), expected);
                prop_assert!(log.path().metadata().unwrap().len() <= HEADER_BYTES + 50);
            }
        }
    }

    #[tokio::test]
    async fn a_shrunk_log_keeps_both_ends_wherever_its_ring_stands() {
        for end in 11..100 {
            let temp = tempfile::tempdir().unwrap();
            let log = Log::new(temp.path().join("log"), CAPACITY);
            log.append((0..end).map(byte_at).collect()).await;
            log.shrink(5).await;
            log.append((end..end + 3).map(byte_at).collect()).await;
            let expected: Vec<_> = (0..5).chain(end - 5..end + 3).collect();
            assert_eq!(held_offsets(&Log::reopen(log.path().into(), CAPACITY)), expected);
            assert_eq!(log.stored_bytes(), 13);
        }
    }

    #[tokio::test]
    async fn what_cannot_be_written_is_reported_as_dropped() {
        let temp = tempfile::tempdir().unwrap();
        let log = Log::new(temp.path().join("later/log"), CAPACITY);
        log.append((0..5).map(byte_at).collect()).await;
        assert_eq!(log.read(0).await.unwrap(), Chunk { offset: 5, data: Bytes::new() });
        std::fs::create_dir(temp.path().join("later")).unwrap();
        log.append((5..8).map(byte_at).collect()).await;
        assert_eq!(held_offsets(&log), [5, 6, 7]);
    }
}
