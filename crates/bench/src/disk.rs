//! The baselines' disks, which are files in the working folder.

use std::{
    fs::File,
    path::{self, Path},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempPath};

use crate::workload;

pub struct Disk(TempPath);

impl Disk {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn reflink(&self) -> Result<Self> {
        let path = path::absolute(format!("disk-{:016x}", rand::random::<u64>()))?;
        sandtree_store::clone_disk(&File::open(&self.0)?, &path)?;
        Ok(Self(TempPath::try_from_path(path)?))
    }

    /// As the daemon makes it.
    pub fn format() -> Result<Self> {
        let file = NamedTempFile::new_in(path::absolute(".")?)?;
        file.as_file().set_len(u64::from(workload::DISK_MIB) << 20)?;
        let mut mkfs = Command::new("mkfs.ext4");
        mkfs.args("-q -F -m 0 -b 4096 -I 256 -i 8192 -E lazy_journal_init=1".split(' ')).arg(file.path());
        let output = mkfs.output().context("can't run mkfs.ext4")?;
        ensure!(output.status.success(), "mkfs.ext4 failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(Self(file.into_temp_path()))
    }
}
