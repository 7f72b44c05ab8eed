//! What all builds share: the builder's folder, locks, and the limit on conversions of layers.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use anyhow::{Context, Result, ensure};
use sandtree_client::ErrorReason;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{Mutex, Semaphore};

use crate::error::BuildError;

/// Each takes up to 256 MiB of memory, and as much disk as its layer.
const CONVERSIONS: usize = 4;
const RECORDS: &str = "records";

pub struct SharedState {
    /// Say which parts each layer became. Those of images, which hold their settings, are in a folder for each tenant.
    records: PathBuf,
    pub scratch: PathBuf,
    locks: parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>,
    pub conversions: Semaphore,
}

/// Removes what the builder's `folder` holds of the tenants that `is_deleted` accepts, given as `NAME#GENERATION`.
pub fn erase_tenants(folder: &Path, is_deleted: impl Fn(&str) -> bool) -> io::Result<()> {
    let mut all = fs::read_dir(folder.join(RECORDS))?.flatten().filter(|entry| entry.path().is_dir());
    all.try_for_each(|entry| match is_deleted(&entry.file_name().to_string_lossy()) {
        true => fs::remove_dir_all(entry.path()),
        false => Ok(()),
    })
}

impl SharedState {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        let (records, scratch) = (folder.join(RECORDS), folder.join("scratch"));
        if scratch.exists() {
            fs::remove_dir_all(&scratch)?;
        }
        [&records, &scratch].into_iter().try_for_each(fs::create_dir_all)?;
        // Release 0.1 kept all tenants' records of images together.
        for entry in fs::read_dir(&records)?.flatten() {
            if entry.path().is_file() && entry.file_name().to_string_lossy().starts_with("image-") {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self { records, scratch, locks: Default::default(), conversions: Semaphore::new(CONVERSIONS) })
    }

    /// A record that a crash has cut is no JSON, and counts as none.
    pub fn load_record<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.records.join(key)).ok()?).ok()
    }

    pub fn save_record(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let (path, bytes) = (self.records.join(key), serde_json::to_vec(value)?);
        let written = fs::create_dir_all(path.parent().unwrap_or(&self.records)).and_then(|()| fs::write(&path, bytes));
        written.context("the builder can't write to its folder")
    }

    /// The same for all who hold one with this key.
    pub fn mutex(&self, key: String) -> Arc<Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key, Arc::downgrade(&lock));
        lock
    }

    pub fn check_room(&self, reserve: u64) -> Result<()> {
        let disk = nix::sys::statvfs::statvfs(&self.scratch)?;
        let message = || format!("the disk of the daemon's home has under {} GiB free", reserve >> 30);
        ensure!(
            disk.blocks_available() * disk.fragment_size() >= reserve,
            BuildError(ErrorReason::HostFull, message())
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_stops_short_of_filling_the_disk() {
        let folder = tempfile::tempdir().unwrap();
        let shared = SharedState::open(folder.path().into()).unwrap();
        shared.check_room(1).unwrap();
        assert_eq!(crate::error::reason(&shared.check_room(1 << 60).unwrap_err()), ErrorReason::HostFull);
    }
}
