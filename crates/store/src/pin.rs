//! Pins keep a snapshot readable, deleted or not, and are the only way to read one.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::catalog::snapshots::{self, Record};
use crate::catalog::{Sql, count};
use crate::error::Context;
use crate::files::{self, Stamp};
use crate::{Error, PAGE_SIZE, Result, Snapshot, SnapshotId, Store, disk};

/// Which snapshots are pinned, and which collection has claimed. None is both.
#[derive(Default)]
pub(crate) struct Holds(Mutex<HoldsState>);

#[derive(Default)]
struct HoldsState {
    pins: HashMap<u64, usize>,
    claimed: HashSet<u64>,
}

impl Holds {
    pub fn is_pinned(&self, seq: u64) -> bool {
        self.0.lock().pins.contains_key(&seq)
    }

    pub fn is_claimed(&self, seq: u64) -> bool {
        self.0.lock().claimed.contains(&seq)
    }

    /// Keeps new pins off a snapshot, unless it has one.
    pub fn claim(&self, seq: u64) -> Option<Claim<'_>> {
        let mut state = self.0.lock();
        (!state.pins.contains_key(&seq) && state.claimed.insert(seq)).then(|| Claim(self, seq))
    }
}

pub(crate) struct Claim<'a>(&'a Holds, u64);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.lock().claimed.remove(&self.1);
    }
}

/// One count in [`Holds`].
pub(crate) struct Hold {
    store: Store,
    seq: u64,
    is_first: bool,
}

impl Hold {
    pub fn take(store: &Store, seq: u64) -> Option<Self> {
        let mut state = store.0.holds.0.lock();
        if state.claimed.contains(&seq) {
            return None;
        }
        let pins = state.pins.entry(seq).or_default();
        *pins += 1;
        Some(Self { store: store.clone(), seq, is_first: *pins == 1 })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.store.0.holds.0.lock();
        match state.pins.get_mut(&self.seq) {
            Some(pins) if *pins > 1 => *pins -= 1,
            _ => drop(state.pins.remove(&self.seq)),
        }
    }
}

/// Keeps a snapshot's memory, state, disk and blobs from collection. Cloning and dropping one do no I/O.
#[derive(Clone)]
pub struct Pin(Arc<(Hold, Record)>);

impl Store {
    /// Also finds a deleted snapshot, while a sandbox or another pin holds it.
    pub fn pin(&self, id: &SnapshotId) -> Result<Pin> {
        let seq =
            self.0.catalog.read(|db| db.one("SELECT seq FROM snapshots WHERE id = ?", [id], |row| count(row, 0)))?;
        let pin = seq.map(|seq| self.pin_number(seq)).transpose()?;
        pin.flatten().ok_or_else(|| Error::not_found("snapshot", id))
    }

    pub(crate) fn pin_number(&self, seq: u64) -> Result<Option<Pin>> {
        let Some(hold) = Hold::take(self, seq) else { return Ok(None) };
        // Only a row that is read after taking the hold is sure to stay.
        let record = self.0.catalog.read(|db| match snapshots::load(db, hold.seq) {
            Ok(record) if record.deleted && hold.is_first && !snapshots::is_held(db, hold.seq)? => Ok(None),
            Err(Error::NotFound { .. }) => Ok(None),
            other => other.map(Some),
        })?;
        Ok(record.map(|record| Pin::new(hold, record)))
    }
}

impl Pin {
    pub(crate) fn new(hold: Hold, record: Record) -> Self {
        Self(Arc::new((hold, record)))
    }

    pub(crate) fn store(&self) -> &Store {
        &self.0.0.store
    }

    pub(crate) fn record(&self) -> &Record {
        &self.0.1
    }

    pub(crate) fn seq(&self) -> u64 {
        self.0.0.seq
    }

    pub fn id(&self) -> &SnapshotId {
        &self.snapshot().id
    }

    /// The snapshot as it was when it was pinned.
    pub fn snapshot(&self) -> &Snapshot {
        &self.record().snapshot
    }

    /// The VM state, verified. Empty if the snapshot holds only files.
    pub fn state(&self) -> Result<Vec<u8>> {
        self.store().0.layers.layer(self.seq())?.state()
    }

    /// The size of the memory in bytes. 0 if the snapshot holds only files.
    pub fn memory_len(&self) -> u64 {
        self.record().memory.bytes
    }

    pub fn disk_len(&self) -> u64 {
        self.record().disk.bytes
    }

    /// The disk's length without its holes.
    pub fn disk_data_bytes(&self) -> Result<u64> {
        let path = self.disk_path();
        Ok(files::open_stored(&path)?.metadata().at("look at", &path)?.blocks() * 512)
    }

    /// Fills `buffer`, a whole number of pages, with verified memory from `first_page` on.
    pub fn read_pages(&self, first_page: u64, buffer: &mut [u8]) -> Result<()> {
        let (index, layers) = (&self.record().memory, &self.store().0.layers);
        let end = first_page.saturating_add((buffer.len() / PAGE_SIZE) as u64);
        if !buffer.len().is_multiple_of(PAGE_SIZE) || end > index.pages() {
            return Err(Error::Invalid(format!(
                "{} bytes from page {first_page} are not whole pages within the {} of {}",
                buffer.len(),
                index.pages(),
                self.id()
            )));
        }
        layers.read(&index.entries(layers, first_page..end)?, buffer)
    }

    /// Verifies the disk as [`Self::verify_disk`] does, and clones it as [`clone_disk`](crate::clone_disk) does.
    pub fn clone_disk_to(&self, path: &Path) -> Result<File> {
        disk::clone_quickly(&self.store().0.spares, &self.verified_disk()?, path)
    }

    /// Reads all of the disk's data, unless this process has written or verified it and the file is unchanged.
    pub fn verify_disk(&self) -> Result<()> {
        self.verified_disk().map(drop)
    }

    pub(crate) fn disk_path(&self) -> PathBuf {
        self.store().0.layout.disk(self.seq())
    }

    fn verified_disk(&self) -> Result<File> {
        let (store, path) = (&self.store().0, self.disk_path());
        let file = files::open_stored(&path)?;
        let stamp = Stamp::of(&file)?;
        if store.verified_disks.lock().get(self.seq()) != Some(stamp) {
            disk::verify(&store.layers, &file, &path, self.record().disk, None)?;
            store.verified_disks.lock().insert(self.seq(), stamp);
        }
        Ok(file)
    }
}

impl std::fmt::Debug for Pin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pin").field(self.id()).finish()
    }
}
