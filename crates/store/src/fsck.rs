//! Reads everything in the store, and names what is damaged.

use std::collections::{BTreeMap, HashSet};

use sha2::{Digest as _, Sha256};

use crate::catalog::{Sql, count, int};
use crate::files::{self, BATCH_BYTES, BATCH_PAGES};
use crate::layer_reader::LayerReader;
use crate::pin::PinGuard;
use crate::records::snapshots;
use crate::{Digest, Error, Name, PAGE_SIZE, Pin, Result, SnapshotId, Store, disk};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FsckReport {
    pub checked_snapshots: u64,
    pub checked_blobs: u64,
    /// Oldest first.
    pub snapshots: Vec<DamagedSnapshot>,
    /// With what is wrong with each.
    pub blobs: BTreeMap<Digest, String>,
    /// Those that name a damaged blob.
    pub templates: Vec<Name>,
    pub catalog: Vec<String>,
    /// Damaged flat files are removed, and built again when needed.
    pub removed_flat_files: u64,
}

impl FsckReport {
    pub fn is_clean(&self) -> bool {
        self.snapshots.is_empty() && self.blobs.is_empty() && self.catalog.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedSnapshot {
    pub id: SnapshotId,
    pub name: Option<Name>,
    /// It matters only to the sandboxes that still stand on it.
    pub deleted: bool,
    /// The first fault found in each of its state, memory, disk and blobs.
    pub problems: Vec<String>,
}

/// Separates damage from a failure to look.
fn problem(result: Result<()>) -> Result<Option<String>> {
    match result {
        Ok(()) => Ok(None),
        Err(Error::Damaged(problem)) => Ok(Some(problem)),
        Err(error @ Error::NewerFormat { .. }) => Ok(Some(error.to_string())),
        Err(error) => Err(error),
    }
}

impl Store {
    /// Safe beside every other call. What a snapshot shares with an intact parent is read only once.
    pub fn fsck(&self) -> Result<FsckReport> {
        let mut check = Checker {
            store: self,
            // What is in the store's own caches says nothing about the files.
            layers: LayerReader::new(self.0.layout.clone()),
            intact_memory: HashSet::new(),
            intact_disks: HashSet::new(),
            buffer: vec![0; BATCH_BYTES],
            report: FsckReport { catalog: self.0.catalog.check()?, ..FsckReport::default() },
        };
        check.blobs()?;
        let sql = "SELECT seq, coalesce(stored_on, 0) FROM snapshots WHERE seq > ? ORDER BY seq LIMIT 1";
        let next =
            |after| self.0.catalog.read(|db| db.one(sql, [int(after)], |row| Ok((count(row, 0)?, count(row, 1)?))));
        let mut last = 0;
        while let Some((seq, parent)) = next(last)? {
            last = seq;
            let Some(guard) = PinGuard::take(self, seq) else { continue };
            match self.0.catalog.read(|db| snapshots::load(db, seq)) {
                Err(Error::NotFound { .. }) => {}
                record => check.snapshot(&Pin::new(guard, record?), parent)?,
            }
        }
        Ok(check.report)
    }
}

struct Checker<'a> {
    store: &'a Store,
    layers: LayerReader,
    intact_memory: HashSet<u64>,
    intact_disks: HashSet<u64>,
    buffer: Vec<u8>,
    report: FsckReport,
}

impl Checker<'_> {
    fn blobs(&mut self) -> Result<()> {
        let catalog = &self.store.0.catalog;
        for digest in catalog.read(|db| db.column::<Digest>("SELECT digest FROM blobs", []))? {
            let _pin = match self.store.pin_blob(&digest) {
                Err(Error::NotFound { .. }) => continue,
                pin => pin?,
            };
            self.report.checked_blobs += 1;
            let mut sha256 = Sha256::new();
            let read = self.store.read_blob(&digest, |bytes| {
                sha256.update(bytes);
                Ok(())
            });
            let wrong =
                (Digest(sha256.finalize().into()) != digest).then(|| format!("blob {digest} has another digest"));
            if let Some(problem) = problem(read)?.or(wrong) {
                self.report.blobs.insert(digest, problem);
                let sql = "SELECT name FROM templates JOIN template_blobs ON template = revision WHERE digest = ?";
                self.report.templates.extend(catalog.read(|db| db.column::<Name>(sql, [digest]))?);
            }
        }
        self.report.templates.sort();
        self.report.templates.dedup();
        Ok(())
    }

    fn snapshot(&mut self, pin: &Pin, parent: u64) -> Result<()> {
        let state = problem(self.layers.layer(pin.seq()).and_then(|layer| layer.artifacts().map(drop)))?;
        let memory = problem(self.memory(pin, parent))?;
        let disk = problem(self.disk(pin, parent))?;
        let blob = pin.snapshot().blobs.iter().find_map(|digest| self.report.blobs.get(digest)).cloned();
        if memory.is_none() {
            self.intact_memory.insert(pin.seq());
            self.flat_file(pin)?;
        }
        if disk.is_none() {
            self.intact_disks.insert(pin.seq());
        } else {
            self.store.0.verified_disks.remove(&pin.seq());
        }
        self.report.checked_snapshots += 1;
        let mut problems: Vec<_> = [state, memory, disk, blob].into_iter().flatten().collect();
        problems.dedup();
        if !problems.is_empty() {
            let (id, name) = (pin.id().clone(), pin.snapshot().name.clone());
            self.report.snapshots.push(DamagedSnapshot { id, name, deleted: pin.record().deleted, problems });
        }
        Ok(())
    }

    fn memory(&mut self, pin: &Pin, parent: u64) -> Result<()> {
        let intact_up_to = if self.intact_memory.contains(&parent) { parent } else { 0 };
        pin.record().memory.for_each_run_after(intact_up_to, &self.layers, BATCH_PAGES, |_, entries| {
            self.layers.read(entries, &mut self.buffer[..entries.len() * PAGE_SIZE])
        })
    }

    fn disk(&self, pin: &Pin, parent: u64) -> Result<()> {
        let path = pin.disk_path();
        let theirs =
            self.intact_disks.get(&parent).and_then(|_| files::open_stored(&self.store.0.layout.disk(parent)).ok());
        let intact = theirs.as_ref().map(|file| (file, parent));
        disk::verify(&self.layers, &files::open_stored(&path)?, &path, pin.record().disk, intact)
    }

    fn flat_file(&mut self, pin: &Pin) -> Result<()> {
        let path = self.store.0.flat.path(pin.seq());
        if let Ok(file) = files::open_stored(&path)
            && problem(disk::verify(&self.layers, &file, &path, pin.record().memory, None))?.is_some()
        {
            crate::durable::remove(&path)?;
            self.report.removed_flat_files += 1;
        }
        Ok(())
    }
}
