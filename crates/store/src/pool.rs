//! Finds the store a file system with reflinks: the data folder's own, or an XFS pool in a file.
//!
//! XFS shuts down if its device refuses a write, so all of the pool's space is reserved in the file system below it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MsFlags, mount, umount};

use crate::error::Context;
use crate::files::{self, TempFile};
use crate::{Error, PAGE_SIZE, Result, durable};

const POOL_FILE: &str = "pool.xfs";
const UNFINISHED_FILE: &str = "pool.new";
const MOUNT_POINT: &str = "pool";
const MAX_GIB: u64 = 1 << 20;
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
        // The device detaches itself when its last user goes, so it is held open until it is mounted.
        let (device, _open) = wait_for(&pool, || attach(&pool))?;
        // Jails hold device nodes and programs, so neither `nodev` nor `noexec` will do.
        let flags = MsFlags::MS_NOATIME | MsFlags::MS_NOSUID;
        mount(Some(&device), &target, Some("xfs"), flags, None::<&str>).at("mount the pool on", &target)?;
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

const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;

/// The kernel's `loop_info64`.
#[repr(C)]
#[derive(Default)]
struct LoopInfo {
    device: u64,
    inode: u64,
    unused: [u32; 9],
    flags: u32,
    names: [u64; 22],
}

/// The kernel's `loop_config`.
#[repr(C)]
#[derive(Default)]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    info: LoopInfo,
    reserved: [u64; 8],
}

const _: () = assert!(size_of::<LoopInfo>() == 232 && size_of::<LoopConfig>() == 304);

nix::ioctl_none_bad!(loop_get_free, 0x4c82);
nix::ioctl_read_bad!(loop_get_status, 0x4c05, LoopInfo);
nix::ioctl_write_ptr_bad!(loop_configure, 0x4c0a, LoopConfig);

/// The pool's loop device, or `None` after losing a race.
fn attach(pool: &Path) -> Result<Option<(PathBuf, File)>> {
    let file = File::options().read(true).write(true).open(pool).at("open", pool)?;
    // Two devices on one file would wreck it, and VMs in other mount namespaces can keep the old one alive. A device
    // keeps the open file that it was given, and so this lock, for as long as it is attached.
    if !try_lock(&file, pool)? {
        return find_device(&file, pool);
    }
    // A copy, or a trim of the pool, may have made holes.
    reserve(&file, pool)?;
    let control =
        File::open("/dev/loop-control").doing("open /dev/loop-control, which needs root and the loop module")?;
    // SAFETY: this request takes no argument.
    let number = unsafe { loop_get_free(control.as_raw_fd()) }.doing("find a free loop device")?;
    let path = PathBuf::from(format!("/dev/loop{number}"));
    let device = File::options().read(true).write(true).open(&path).at("open", &path)?;
    let info = LoopInfo { flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO, ..LoopInfo::default() };
    let mut config = LoopConfig { fd: file.as_raw_fd().cast_unsigned(), block_size: 4096, info, reserved: [0; 8] };
    loop {
        // SAFETY: `config` has the kernel's layout and outlives the call.
        match unsafe { loop_configure(device.as_raw_fd(), &raw const config) } {
            Err(Errno::EBUSY) => return Ok(None),
            // Some kernels refuse direct I/O where the file system lacks it, and others drop the flag themselves.
            Err(Errno::EINVAL) if config.info.flags & LO_FLAGS_DIRECT_IO != 0 => config.info.flags = LO_FLAGS_AUTOCLEAR,
            result => return result.at("attach the pool to", &path).map(|_| Some((path, device))),
        }
    }
}

fn find_device(file: &File, pool: &Path) -> Result<Option<(PathBuf, File)>> {
    let wanted = file.metadata().at("look at", pool)?;
    for entry in fs::read_dir("/sys/block").doing("list the block devices")?.flatten() {
        if !entry.path().join("loop").exists() {
            continue;
        }
        let path = Path::new("/dev").join(entry.file_name());
        let Ok(device) = File::open(&path) else { continue };
        let mut info = LoopInfo::default();
        // SAFETY: `info` has the kernel's layout and outlives the call.
        let attached = unsafe { loop_get_status(device.as_raw_fd(), &raw mut info) }.is_ok();
        if attached && (info.device, info.inode) == (wanted.dev(), wanted.ino()) {
            return Ok(Some((path, device)));
        }
    }
    Ok(None)
}
