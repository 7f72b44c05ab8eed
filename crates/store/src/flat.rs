//! Flat memory files: a cache that Firecracker can map, so that its children share the page cache.
//!
//! They are never synced. Each name holds the host's boot id instead, so that none outlives the page cache.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::catalog::{Catalog, Sql, int};
use crate::error::Context;
use crate::files::{self, BATCH_BYTES, BATCH_PAGES, Layout};
use crate::index::{Entry, Index};
use crate::pin::Holds;
use crate::{Error, PAGE, PAGE_SIZE, Pin, Result, disk, durable};

/// Beyond this many, the least recently used go, except those of pinned snapshots.
const KEPT: usize = 16;

pub(crate) struct FlatFiles {
    folder: PathBuf,
    boot_id: String,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// By snapshot: when it was last asked for, and a lock for building it.
    files: HashMap<u64, (u64, Arc<Mutex<()>>)>,
    clock: u64,
}

impl FlatFiles {
    pub fn open(layout: &Layout, catalog: &Catalog) -> Result<Self> {
        let source = Path::new("/proc/sys/kernel/random/boot_id");
        let boot_id = fs::read_to_string(source).at("read", source)?.trim().to_owned();
        let mut known = Known::default();
        files::sweep(&layout.flat, |name| {
            let seq = name.split_once('.').filter(|(_, boot)| *boot == boot_id).and_then(|(seq, _)| seq.parse().ok());
            let Some(seq) = seq else { return Ok(false) };
            let wanted = catalog.read(|db| db.exists("SELECT 1 FROM snapshots WHERE seq = ?", [int(seq)]))?;
            known.files.extend(wanted.then(|| (seq, Default::default())));
            Ok(wanted)
        })?;
        Ok(Self { folder: layout.flat.clone(), boot_id, known: Mutex::new(known) })
    }

    pub fn path(&self, seq: u64) -> PathBuf {
        self.folder.join(format!("{seq}.{}", self.boot_id))
    }

    /// For a snapshot that can't be pinned any more.
    pub fn remove(&self, seq: u64) -> Result<()> {
        let was_known = self.known.lock().files.remove(&seq).is_some();
        if was_known { durable::remove(&self.path(seq)) } else { Ok(()) }
    }

    fn touch(&self, seq: u64) -> Arc<Mutex<()>> {
        let known = &mut *self.known.lock();
        known.clock += 1;
        let (used, building) = known.files.entry(seq).or_default();
        *used = known.clock;
        building.clone()
    }

    /// The snapshots whose files were last asked for.
    fn recent(&self) -> Vec<u64> {
        let mut files: Vec<_> = self.known.lock().files.iter().map(|(seq, (used, _))| (*used, *seq)).collect();
        files.sort_unstable();
        files.into_iter().rev().take(KEPT).map(|(_, seq)| seq).collect()
    }

    /// Removes under the lock, so that whoever pins a snapshot and then asks for its file gets one that stays.
    pub fn trim(&self, holds: &Holds) -> Result<()> {
        let mut known = self.known.lock();
        while known.files.len() > KEPT {
            let unpinned = known.files.iter().filter(|(seq, _)| !holds.is_pinned(**seq));
            let Some((&seq, _)) = unpinned.min_by_key(|(_, (used, _))| *used) else { break };
            durable::remove(&self.path(seq))?;
            known.files.remove(&seq);
        }
        Ok(())
    }
}

impl Pin {
    pub fn has_flat_file(&self) -> bool {
        let found = fs::metadata(self.store().0.flat.path(self.seq()));
        found.is_ok_and(|found| files::is_sealed(&found) && found.len() == self.memory_len())
    }

    /// The memory as one sparse file that all may read, built if need be from verified pages, over a clone of a near
    /// relative's file. It stays while the snapshot is pinned. Hard-link it; never change its mode or owner.
    pub fn flat_file(&self) -> Result<PathBuf> {
        if self.memory_len() == 0 {
            return Err(Error::Invalid(format!("{} holds only files, and no memory", self.id())));
        }
        let store = &self.store().0;
        let path = store.flat.path(self.seq());
        let building = store.flat.touch(self.seq());
        let _building = building.lock();
        if !self.has_flat_file() {
            store.flat.trim(&store.holds)?;
            let mut file = store.layout.temp_file()?;
            file.set_len(self.memory_len())?;
            let nearest = self.nearest_flat_file()?;
            let base = match &nearest {
                Some((relative, theirs)) if disk::reflink(theirs, &file)? => relative.record().memory,
                _ => Index::zeros(self.memory_len()),
            };
            let mut buffer = vec![0; BATCH_BYTES];
            self.record().memory.for_each_run_unlike(&base, &store.layers, BATCH_PAGES, |first, entries| {
                let pages = &mut buffer[..entries.len() * PAGE_SIZE];
                store.layers.read(entries, pages)?;
                file.write_at(pages, first * PAGE)
            })?;
            file.set_mode(0o444)?;
            file.seal()?;
            file.rename(path.clone())?;
            file.keep();
        }
        Ok(path)
    }

    /// The relative whose flat file is cheapest to clone and correct, unless writing all of ours is about as cheap.
    fn nearest_flat_file(&self) -> Result<Option<(Pin, File)>> {
        let (store, memory) = (&self.store().0, self.record().memory);
        let pages_unlike = |other: &Index| {
            let mut pages = 0;
            let count = |_, run: &[Entry]| {
                pages += run.len();
                Ok(())
            };
            memory.for_each_run_unlike(other, &store.layers, BATCH_PAGES, count).map(|()| pages)
        };
        let open = |seq| {
            let relative = self.store().pin_number(seq).ok()??;
            let alike = relative.snapshot().tree == self.snapshot().tree && relative.memory_len() == self.memory_len();
            let file = (alike && relative.has_flat_file()).then(|| File::open(store.flat.path(seq)))?.ok()?;
            // A relative's damage need not be ours.
            Some((pages_unlike(&relative.record().memory).ok()?, relative, file))
        };
        let nearest = store.flat.recent().into_iter().filter_map(open).min_by_key(|(pages, ..)| *pages);
        let Some((pages, relative, file)) = nearest else { return Ok(None) };
        // A clone starts with no page cache, so its first readers wait for the disk.
        Ok((4 * pages < pages_unlike(&Index::zeros(memory.bytes))?).then_some((relative, file)))
    }
}
