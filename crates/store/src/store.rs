//! Opens a store, and holds what its calls share.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use crate::catalog::{Catalog, Sql, count};
use crate::disk::Spares;
use crate::drives::Drives;
use crate::error::Context;
use crate::files::{self, FileVersion, Layout};
use crate::flat_cache::FlatCache;
use crate::layer_reader::LayerReader;
use crate::pin_table::PinTable;
use crate::{Digest, Error, Result, charges, durable};

const VERIFIED_DISKS: usize = 16_384;

/// A handle to an open store. It closes when the last handle, pin and draft are dropped.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub layout: Layout,
    pub catalog: Catalog,
    pub layers: LayerReader,
    pub pins: PinTable,
    pub blobs: BlobState,
    pub drives: Drives,
    pub flat: FlatCache,
    pub spares: Spares,
    /// Disks whose checksums were right when they looked like this.
    pub verified_disks: Cache<u64, FileVersion>,
    /// One collection runs at a time.
    pub collecting: Mutex<()>,
    /// Kept open to sync it.
    pub data_folder: File,
    next_seq: AtomicU64,
    /// Last, so that the catalog is closed before another process can open it.
    _lock: Lock,
}

#[derive(Default)]
pub(crate) struct BlobState {
    /// Held to add or remove a blob's file and row together.
    pub changing: Mutex<()>,
    pub pins: Mutex<HashMap<Digest, usize>>,
    /// Blobs whose content was right when they looked like this.
    pub verified: Mutex<HashMap<Digest, FileVersion>>,
}

struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned still shares the descriptor.
        let _ = self.0.unlock();
    }
}

impl Store {
    /// Opens the store in `root`, or creates it, and removes what a crash left half made. Whatever else is in `root` is
    /// left alone.
    pub fn open(root: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(root).at("create", root)?;
        let layout = Layout::new(&std::path::absolute(root).at("find", root)?);
        let lock = lock(&layout.root)?;
        // An empty catalog would have every file removed as a leftover.
        let has_catalog = fs::metadata(layout.catalog()).is_ok_and(|found| found.len() > 0);
        if !has_catalog && fs::read_dir(&layout.data).is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Error::Damaged(format!("{} holds snapshots but no catalog", root.display())));
        }
        let catalog = Catalog::open(&layout.catalog(), |db| charges::recount(db, &layout))?;
        // Blobs and flat files are readable by all, and only this keeps other users from them.
        fs::set_permissions(root, Permissions::from_mode(0o700)).at("set the mode of", root)?;
        for folder in [&layout.data, &layout.blobs, &layout.flat, &layout.tmp] {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).at("create", folder)?;
        }
        durable::sync_folder(&layout.root)?;
        if !has_catalog && let Some(above) = layout.root.parent() {
            durable::sync_folder(above)?;
        }
        // A killed process may have left removals of rows unsynced, and their files are about to go.
        catalog.sync()?;
        catalog.shrink(true)?;
        remove_leftovers(&layout, &catalog)?;
        let last_seq = catalog
            .read(|db| db.one("SELECT seq FROM sqlite_sequence WHERE name = 'snapshots'", [], |row| count(row, 0)))?;
        Ok(Self(Arc::new(Inner {
            layers: LayerReader::new(layout.clone()),
            pins: PinTable::default(),
            spares: Default::default(),
            blobs: BlobState::default(),
            drives: Default::default(),
            flat: FlatCache::open(&layout, &catalog)?,
            verified_disks: Cache::new(VERIFIED_DISKS),
            collecting: Mutex::new(()),
            data_folder: File::open(&layout.data).at("open", &layout.data)?,
            next_seq: AtomicU64::new(last_seq.unwrap_or(0) + 1),
            catalog,
            layout,
            _lock: lock,
        })))
    }

    pub fn root(&self) -> &Path {
        &self.0.layout.root
    }

    /// Bytes that can still be written to the store's file system.
    pub fn free_bytes(&self) -> Result<u64> {
        files::free_bytes(&self.0.data_folder)
    }

    /// Fails with [`Error::NoSpace`] if less than `reserve_bytes` is free.
    pub fn check_space(&self, reserve_bytes: u64) -> Result<()> {
        let free = self.free_bytes()?;
        if free < reserve_bytes {
            return Err(Error::NoSpace(format!(
                "{} has {} MiB free, and {} MiB are kept for running sandboxes",
                self.root().display(),
                free >> 20,
                reserve_bytes >> 20
            )));
        }
        Ok(())
    }

    pub(crate) fn next_seq(&self) -> u64 {
        self.0.next_seq.fetch_add(1, Ordering::Relaxed)
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.root()).finish()
    }
}

fn lock(root: &Path) -> Result<Lock> {
    let path = root.join("store.lock");
    let file = File::options().append(true).create(true).open(&path).at("open", &path)?;
    match file.try_lock() {
        Ok(()) => Ok(Lock(file)),
        Err(TryLockError::WouldBlock) => Err(Error::InUse(root.into())),
        Err(TryLockError::Error(error)) => Err(error).at("lock", &path),
    }
}

fn remove_leftovers(layout: &Layout, catalog: &Catalog) -> Result<()> {
    files::remove_files_unless(&layout.tmp, |_| Ok(false))?;
    catalog.read(|db| {
        files::remove_files_unless(&layout.blobs, |name| {
            db.exists("SELECT 1 FROM blobs WHERE digest = 'sha256:' || ?", [name])
        })?;
        files::remove_files_unless(&layout.data, |name| {
            match name.split_once('.').map(|(seq, kind)| (seq.parse::<i64>(), kind)) {
                Some((Ok(seq), "layer")) => db.exists("SELECT 1 FROM layers WHERE seq = ?", [seq]),
                Some((Ok(seq), "disk")) => db.exists("SELECT 1 FROM snapshots WHERE seq = ?", [seq]),
                _ => Ok(true),
            }
        })
    })
}
