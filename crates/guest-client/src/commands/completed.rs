//! The ids of commands whose records are gone, so that a late retry of their request doesn't run them again.

use std::{
    collections::VecDeque,
    fs::{self, OpenOptions},
    io::{self, Write},
    path::PathBuf,
};

use parking_lot::Mutex;

use super::CommandId;

/// How many a sandbox remembers, at least.
const KEPT: usize = 10_000;

#[derive(Debug)]
pub struct CompletedIds {
    path: PathBuf,
    /// Each id with its epoch, oldest first.
    entries: Mutex<VecDeque<(u64, u64)>>,
    file: Mutex<()>,
}

fn encode<'a>(entries: impl IntoIterator<Item = &'a (u64, u64)>) -> Vec<u8> {
    entries.into_iter().flat_map(|(id, epoch)| [id.to_le_bytes(), epoch.to_le_bytes()]).flatten().collect()
}

impl CompletedIds {
    /// Blocks.
    pub fn open(path: PathBuf) -> Self {
        let bytes = fs::read(&path).unwrap_or_default();
        let pairs = bytes.as_chunks::<8>().0.as_chunks::<2>().0;
        let entries = pairs.iter().map(|&[id, epoch]| (u64::from_le_bytes(id), u64::from_le_bytes(epoch))).collect();
        Self { path, entries: Mutex::new(entries), file: Mutex::default() }
    }

    /// The epoch in which `id` ran.
    pub fn find(&self, id: CommandId) -> Option<u64> {
        self.entries.lock().iter().find(|entry| entry.0 == id.0).map(|entry| entry.1)
    }

    /// Blocks.
    pub fn add(&self, ids: impl IntoIterator<Item = CommandId>, epoch: u64) -> io::Result<()> {
        let added: Vec<_> = ids.into_iter().map(|id| (id.0, epoch)).collect();
        if added.is_empty() {
            return Ok(());
        }
        let _file = self.file.lock();
        let mut entries = self.entries.lock();
        entries.extend(&added);
        if entries.len() < 2 * KEPT {
            drop(entries);
            return OpenOptions::new().append(true).create(true).open(&self.path)?.write_all(&encode(&added));
        }
        let surplus = entries.len() - KEPT;
        entries.drain(..surplus);
        let bytes = encode(&*entries);
        drop(entries);
        let temporary = self.path.with_extension("new");
        fs::write(&temporary, bytes)?;
        fs::rename(temporary, &self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_ids_are_remembered_across_restarts_in_bounded_space() {
        let temp = tempfile::tempdir().unwrap();
        let path = temp.path().join("spent");
        for epoch in 0..25 {
            CompletedIds::open(path.clone()).add((epoch * 1000..(epoch + 1) * 1000).map(CommandId), epoch).unwrap();
        }
        let completed = CompletedIds::open(path.clone());
        assert_eq!([0, 15_000, 24_999].map(|id| completed.find(CommandId(id))), [None, Some(15), Some(24)]);
        assert!(path.metadata().unwrap().len() < 20_000 * 16);
    }
}
