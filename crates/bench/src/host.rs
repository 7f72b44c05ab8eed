//! Where the daemon's things are on its host, and the baselines' own folder beside them.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
};
use sandtree_home::{Home, emulated};
use serde::{Deserialize, Serialize};

use crate::{meter::memory_mib, report::say};

#[derive(Serialize, Deserialize)]
pub struct DaemonHost {
    pub data_dir: PathBuf,
    pub runtime_dir: PathBuf,
    pub socket: PathBuf,
    pub token: String,
    pub emulated: bool,
}

impl DaemonHost {
    pub fn native(home: &Home, socket: PathBuf) -> Result<Self> {
        let (data_dir, runtime_dir) = (home.data_dir(), home.root().join("runtime"));
        Ok(Self { data_dir, runtime_dir, socket, token: home.token()?, emulated: false })
    }

    pub fn emulated(home: &Home) -> Result<Self> {
        let [data_dir, runtime_dir, socket] =
            [emulated::DATA_DIR, emulated::RUNTIME_DIR, emulated::SOCKET].map(PathBuf::from);
        Ok(Self { data_dir, runtime_dir, socket, token: home.token()?, emulated: true })
    }

    pub fn store(&self) -> PathBuf {
        let pool = self.data_dir.join("pool");
        if pool.exists() { pool } else { self.data_dir.clone() }
    }
}

pub fn free_mib(folder: &Path) -> Result<f64> {
    let stats = nix::sys::statvfs::statvfs(folder)?;
    Ok((stats.blocks_available() * stats.fragment_size()) as f64 / f64::from(1 << 20))
}

pub fn check_room(host: &DaemonHost, memory_gib: u32, disk_gib: u32) -> Result<()> {
    let check = || {
        let free_gib = memory_mib("MemAvailable")? / 1024.0;
        ensure!(free_gib >= memory_gib.into(), "it needs {memory_gib} GiB of memory, and {free_gib:.1} are free");
        check_disk(&host.store(), disk_gib)
    };
    check().context("the daemon's host is too small for the benchmark")
}

pub fn check_disk(folder: &Path, needed_gib: u32) -> Result<()> {
    let free_gib = free_mib(folder)? / 1024.0;
    ensure!(
        free_gib >= needed_gib.into(),
        "it needs {needed_gib} GiB in {}, and {free_gib:.1} are free",
        folder.display()
    );
    Ok(())
}

/// A folder on the store's file system, with a tmpfs in it. Only one exists at a time.
pub struct Scratch {
    folder: PathBuf,
    _lock: File,
}

impl Scratch {
    /// Relative to the folder, which keeps the paths of sockets short.
    pub const TMPFS: &str = "tmpfs";

    /// Gives the calling thread a mount namespace of its own, and moves it into the folder.
    pub fn enter(host: &DaemonHost) -> Result<Self> {
        let lock = File::open(&host.runtime_dir)?;
        lock.try_lock().ok().context("another benchmark is running on this host")?;
        let folder = host.store().join("bench");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(folder.join(Self::TMPFS))?;
        let scratch = Self { folder, _lock: lock };
        // So the tmpfs goes however this process ends.
        unshare(CloneFlags::CLONE_NEWNS).context("can't make a mount namespace")?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
        env::set_current_dir(&scratch.folder)?;
        mount(Some("tmpfs"), Self::TMPFS, Some("tmpfs"), MsFlags::empty(), Some("mode=0700,size=90%"))?;
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // It may never have been mounted.
        let _ = umount2(&self.folder.join(Self::TMPFS), MntFlags::MNT_DETACH);
        if let Err(error) = fs::remove_dir_all(&self.folder) {
            say(format_args!("can't remove {}: {error}", self.folder.display()));
        }
    }
}
