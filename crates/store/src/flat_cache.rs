//! Flat memory files: a cache that Firecracker can map, so that its children share the page cache.
//!
//! They are never synced. Each name holds the host's boot id instead, so that none outlives the page cache.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::catalog::{Catalog, Sql, int};
use crate::error::Context;
use crate::files::{self, Layout};
use crate::pin_table::PinTable;
use crate::{Result, durable};

/// Beyond this many, the least recently used go, except those of pinned snapshots.
pub(crate) const MAX_FLAT_FILES: usize = 16;

pub(crate) struct FlatCache {
    folder: PathBuf,
    boot_id: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By snapshot: when it was last asked for, and a lock for building it.
    files: HashMap<u64, (u64, Arc<Mutex<()>>)>,
    clock: u64,
}

impl FlatCache {
    pub fn open(layout: &Layout, catalog: &Catalog) -> Result<Self> {
        let source = Path::new("/proc/sys/kernel/random/boot_id");
        let boot_id = fs::read_to_string(source).at("read", source)?.trim().to_owned();
        let mut state = State::default();
        files::remove_files_unless(&layout.flat, |name| {
            let seq = name.split_once('.').filter(|(_, boot)| *boot == boot_id).and_then(|(seq, _)| seq.parse().ok());
            let Some(seq) = seq else { return Ok(false) };
            let wanted = catalog.read(|db| db.exists("SELECT 1 FROM snapshots WHERE seq = ?", [int(seq)]))?;
            state.files.extend(wanted.then(|| (seq, Default::default())));
            Ok(wanted)
        })?;
        Ok(Self { folder: layout.flat.clone(), boot_id, state: Mutex::new(state) })
    }

    pub fn path(&self, seq: u64) -> PathBuf {
        self.folder.join(format!("{seq}.{}", self.boot_id))
    }

    /// For a snapshot that can't be pinned any more.
    pub fn remove(&self, seq: u64) -> Result<()> {
        let was_cached = self.state.lock().files.remove(&seq).is_some();
        if was_cached { durable::remove(&self.path(seq)) } else { Ok(()) }
    }

    /// Returns the lock under which its file is built.
    pub fn touch(&self, seq: u64) -> Arc<Mutex<()>> {
        let state = &mut *self.state.lock();
        state.clock += 1;
        let (used, building) = state.files.entry(seq).or_default();
        *used = state.clock;
        building.clone()
    }

    /// The snapshots whose files were last asked for.
    pub fn recent(&self) -> Vec<u64> {
        let mut files: Vec<_> = self.state.lock().files.iter().map(|(seq, (used, _))| (*used, *seq)).collect();
        files.sort_unstable();
        files.into_iter().rev().take(MAX_FLAT_FILES).map(|(_, seq)| seq).collect()
    }

    /// Removes under the lock, so that whoever pins a snapshot and then asks for its file gets one that stays.
    pub fn trim(&self, pins: &PinTable, kept: usize) -> Result<()> {
        let mut state = self.state.lock();
        while state.files.len() > kept {
            let unpinned = state.files.iter().filter(|(seq, _)| !pins.is_pinned(**seq));
            let Some((&seq, _)) = unpinned.min_by_key(|(_, (used, _))| *used) else { break };
            durable::remove(&self.path(seq))?;
            state.files.remove(&seq);
        }
        Ok(())
    }
}
