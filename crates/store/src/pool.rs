//! Finds the store a file system with reflinks: the data folder's own, or an XFS pool in a file.
//!
//! XFS shuts down if its device refuses a write, so all of the pool's space is reserved in the file system below it.

use std::fs::{self, DirBuilder, File, TryLockError};

use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MsFlags, mount, umount};

use crate::error::Context;
use crate::files::{self, TempFile};
use crate::loop_device::LoopDevice;
use crate::{Error, PAGE_SIZE, Result, durable};

pub const POOL_FILE: &str = "pool.xfs";
const UNFINISHED_FILE: &str = "pool.new";
const MOUNT_POINT: &str = "pool";
const MAX_GIB: u64 = 1 << 20;
/// In XFS's superblock.
const SECTOR_SIZE_AT: u64 = 102;
/// How long to wait for another caller, or for a loop device that is coming or going.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the folder to open the store in. A data folder keeps the choice that was made first, and a pool its size.
///
/// A pool needs root and `mkfs.xfs`, and takes `pool_gib` from the data folder's file system at once; if that is not
/// free, the error is [`Error::NoSpace`]. It stays mounted until [`release`].
pub fn prepare(data_dir: &Path, pool_gib: u64) -> Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(data_dir).at("create", data_dir)?;
    let data_dir = &fs::canonicalize(data_dir).at("find", data_dir)?;
    let folder = lock(data_dir)?;
    let (pool, target) = (data_dir.join(POOL_FILE), data_dir.join(MOUNT_POINT));
    if !pool.try_exists().at("look for", &pool)? {
        if has_reflinks(data_dir)? {
            return Ok(data_dir.clone());
        }
        check_new_pool(data_dir, &folder, pool_gib)?;
        format(&folder, &pool, pool_gib)?;
    }
    if has_shut_down(&target) {
        tracing::warn!(pool = %pool.display(), "the pool has shut down after an I/O error; mounting it again");
        release(data_dir)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&target).at("create", &target)?;
    if !is_mounted(data_dir, &target)? {
        let device = wait_for(&pool, || attach(&pool))?;
        // Jails hold device nodes and programs, so neither `nodev` nor `noexec` will do.
        let flags = MsFlags::MS_NOATIME | MsFlags::MS_NOSUID;
        mount(Some(&device.path), &target, Some("xfs"), flags, None::<&str>).at("mount the pool on", &target)?;
    }
    Ok(target)
}

/// Fails as [`prepare`] would for lack of space, and changes nothing. Returns whether the store is or will be in a pool.
pub fn check(data_dir: &Path, pool_gib: u64) -> Result<bool> {
    if data_dir.join(POOL_FILE).exists() {
        return Ok(true);
    }
    let existing = data_dir.ancestors().find(|folder| folder.exists()).unwrap_or(data_dir);
    if has_reflinks(existing)? {
        return Ok(false);
    }
    check_new_pool(data_dir, &File::open(existing).at("open", existing)?, pool_gib).map(|()| true)
}

/// `folder` is any on the data folder's file system.
fn check_new_pool(data_dir: &Path, folder: &File, pool_gib: u64) -> Result<()> {
    if files::Layout::new(data_dir).catalog().exists() {
        return Err(Error::Invalid(format!(
            "{} holds a store, but its file system has no reflinks; move it to XFS or Btrfs",
            data_dir.display()
        )));
    }
    if !(1..=MAX_GIB).contains(&pool_gib) {
        return Err(Error::Invalid(format!("a pool has 1 to {MAX_GIB} GiB, not {pool_gib}")));
    }
    // What an interrupted attempt took is given back before the next.
    let unfinished = fs::metadata(data_dir.join(UNFINISHED_FILE)).map_or(0, |file| file.blocks() * 512);
    let free_gib = (files::free_bytes(folder)? + unfinished) >> 30;
    if free_gib < pool_gib {
        return Err(Error::NoSpace(format!(
            "the storage pool in {} takes {pool_gib} GiB, and {free_gib} GiB are free; make room, or set \
             `pool_gib = {}` under [daemon] in config.toml",
            data_dir.display(),
            (free_gib * 3 / 4).max(1)
        )));
    }
    Ok(())
}

/// Unmounts the pool, if there is one. Fails with [`Error::InUse`] while the store is open or a VM runs in it.
pub fn release(data_dir: &Path) -> Result<()> {
    let target = data_dir.join(MOUNT_POINT);
    let mounted = has_shut_down(&target) || target.exists() && is_mounted(data_dir, &target)?;
    if !mounted || !data_dir.join(POOL_FILE).exists() {
        return Ok(());
    }
    match umount(&target) {
        Err(Errno::EBUSY) => Err(Error::InUse(target)),
        result => result.at("unmount", &target),
    }
}

/// Whether files in `folder` can share blocks.
pub fn has_reflinks(folder: &Path) -> Result<bool> {
    let probe = || TempFile::create(folder.join(format!(".probe-{:016x}", rand::random::<u64>())));
    let from = probe()?;
    from.write_at(&[1; PAGE_SIZE], 0)?;
    files::reflink(&from.file, &probe()?)
}

fn wait_for<T>(path: &Path, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        match attempt()? {
            Some(value) => return Ok(value),
            None if Instant::now() > deadline => return Err(Error::InUse(path.into())),
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

fn try_lock(file: &File, path: &Path) -> Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).at("lock", path),
    }
}

fn lock(data_dir: &Path) -> Result<File> {
    let folder = File::open(data_dir).at("open", data_dir)?;
    wait_for(data_dir, || Ok(try_lock(&folder, data_dir)?.then_some(())))?;
    Ok(folder)
}

/// XFS then answers nothing until it is mounted again and has replayed its journal.
fn has_shut_down(target: &Path) -> bool {
    fs::metadata(target).is_err_and(|error| error.raw_os_error() == Some(libc::EIO))
}

fn is_mounted(data_dir: &Path, target: &Path) -> Result<bool> {
    Ok(fs::metadata(target).at("look at", target)?.dev() != fs::metadata(data_dir).at("look at", data_dir)?.dev())
}

/// The pool gets its name only when it is whole, so a crash leaves nothing that would be mounted.
fn format(folder: &File, pool: &Path, pool_gib: u64) -> Result<()> {
    let unfinished = pool.with_file_name(UNFINISHED_FILE);
    durable::remove(&unfinished)?;
    let mut file = TempFile::create(unfinished)?;
    file.set_len(pool_gib << 30)?;
    // Sectors of 4 KiB let the loop device use direct I/O on any disk.
    let output = Command::new("mkfs.xfs")
        .args(["-q", "-K", "-m", "reflink=1", "-s", "size=4096", "-L", "sandtree"])
        .arg(&file.path)
        .stdin(Stdio::null())
        .output()
        .doing("run mkfs.xfs, which the package xfsprogs has")?;
    if !output.status.success() {
        let message = format!("mkfs.xfs: {}", String::from_utf8_lossy(&output.stderr).trim());
        return Err(std::io::Error::other(message)).at("format", pool);
    }
    reserve(&file.file, pool)?;
    file.sync()?;
    file.rename(pool.into())?;
    file.keep();
    durable::sync(folder, pool)
}

fn reserve(file: &File, pool: &Path) -> Result<()> {
    let len = file.metadata().at("look at", pool)?.len();
    match fallocate(file, FallocateFlags::empty(), 0, len.cast_signed()) {
        Err(Errno::EOPNOTSUPP) => {
            tracing::warn!(pool = %pool.display(), "can't reserve the pool's space; don't let its file system fill up");
            Ok(())
        }
        result => result.at("reserve the space of", pool),
    }
}

/// The pool's loop device, or `None` after losing a race.
fn attach(pool: &Path) -> Result<Option<LoopDevice>> {
    let file = File::options().read(true).write(true).open(pool).at("open", pool)?;
    // Two devices on one file would wreck it, and VMs in other mount namespaces can keep the old one alive. A device
    // keeps the open file that it was given, and so this lock, for as long as it is attached.
    if !try_lock(&file, pool)? {
        return LoopDevice::of(&file).doing("list the block devices");
    }
    // A copy, or a trim of the pool, may have made holes.
    reserve(&file, pool)?;
    // A pool that was an emulated host's disk has smaller sectors than a new one.
    let mut sector_bytes = [0; 2];
    file.read_exact_at(&mut sector_bytes, SECTOR_SIZE_AT).at("read", pool)?;
    let block_bytes = if u16::from_be_bytes(sector_bytes) == 512 { 512 } else { 4096 };
    LoopDevice::attach(&file, Some(block_bytes)).at("attach a loop device to", pool).map(Some)
}
