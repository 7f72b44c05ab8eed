//! Pins keep a snapshot readable, deleted or not, and are the only way to read one.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::blocks::allocated_bytes;
use crate::catalog::{Sql, count};
use crate::files::{self, FileVersion};
use crate::records::snapshots::{self, Record};
use crate::{Artifacts, Error, PAGE_SIZE, Result, Snapshot, SnapshotId, Store, disk};

/// One count in the table of pins.
pub(crate) struct PinGuard {
    store: Store,
    seq: u64,
    is_first: bool,
}

impl PinGuard {
    pub fn take(store: &Store, seq: u64) -> Option<Self> {
        store.0.pins.pin(seq).map(|pins| Self { store: store.clone(), seq, is_first: pins == 1 })
    }
}

impl Drop for PinGuard {
    fn drop(&mut self) {
        self.store.0.pins.unpin(self.seq);
    }
}

/// Keeps a snapshot's memory, artifacts, disk and blobs from collection. Cloning and dropping one do no I/O.
#[derive(Clone)]
pub struct Pin(Arc<(PinGuard, Record)>);

impl Store {
    /// Also finds a deleted snapshot, while a sandbox or another pin holds it.
    pub fn pin(&self, id: &SnapshotId) -> Result<Pin> {
        let seq =
            self.0.catalog.read(|db| db.one("SELECT seq FROM snapshots WHERE id = ?", [id], |row| count(row, 0)))?;
        let pin = seq.map(|seq| self.pin_number(seq)).transpose()?;
        pin.flatten().ok_or_else(|| Error::not_found("snapshot", id))
    }

    pub(crate) fn pin_number(&self, seq: u64) -> Result<Option<Pin>> {
        let Some(guard) = PinGuard::take(self, seq) else { return Ok(None) };
        // Only a row that is read after pinning is sure to stay.
        let record = self.0.catalog.read(|db| match snapshots::load(db, guard.seq) {
            Ok(record) if record.deleted && guard.is_first && !snapshots::is_held(db, guard.seq)? => Ok(None),
            Err(Error::NotFound { .. }) => Ok(None),
            other => other.map(Some),
        })?;
        Ok(record.map(|record| Pin::new(guard, record)))
    }
}

impl Pin {
    pub(crate) fn new(guard: PinGuard, record: Record) -> Self {
        Self(Arc::new((guard, record)))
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

    /// Verified. There are none if the snapshot holds only files.
    pub fn artifacts(&self) -> Result<Artifacts> {
        self.store().0.layers.layer(self.seq())?.artifacts()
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
        allocated_bytes(&files::open_stored(&self.disk_path())?)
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
        disk::clone_from_spare(&self.store().0.spares, &self.verified_disk()?, path)
    }

    /// If the disk is fragmented, does the slow part of the next clone of it or of a near relative: a sandbox's next
    /// snapshot or rollback. Call it after each of those, when nobody is waiting.
    pub fn prepare_clone(&self) -> Result<()> {
        self.store().0.spares.prepare(&self.store().0.layout, self.seq(), self.disk_len())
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
        let version = FileVersion::of(&file)?;
        if store.verified_disks.get(&self.seq()) != Some(version) {
            disk::verify(&store.layers, &file, &path, self.record().disk, None)?;
            store.verified_disks.insert(self.seq(), version);
        }
        Ok(file)
    }
}

impl std::fmt::Debug for Pin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pin").field(self.id()).finish()
    }
}
