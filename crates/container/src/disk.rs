//! A container's disk: an ext4 file system in a sparse file, which the host mounts.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
    process::Command,
    time::Duration,
};

use nix::{errno::Errno, mount::MsFlags};
use sandtree_backend::run_program;
use sandtree_common::{Error, Reason, Result, Step, TimeScale};
use sandtree_store::loop_device::LoopDevice;

const GROW_LIMIT: Duration = Duration::from_secs(300);

nix::ioctl_readwrite!(freeze_file_system, b'X', 119, libc::c_int);
nix::ioctl_readwrite!(thaw_file_system, b'X', 120, libc::c_int);

pub fn mount(disk: &Path, target: &Path) -> Result<()> {
    let file = File::options().read(true).write(true).open(disk).step("open the disk")?;
    let device = LoopDevice::attach(&file, Some(4096)).step("attach the disk to a loop device")?;
    fs::create_dir_all(target).step("make the disk's mount point")?;
    // The file is sparse: zeroing its inode tables would only fill it.
    let (flags, options) = (MsFlags::MS_NOATIME | MsFlags::MS_NODEV, "noinit_itable");
    nix::mount::mount(Some(&device.path), target, Some("ext4"), flags, Some(options)).step("mount the disk")?;
// A VM's root user can change these, and a link would give the overlay a folder of the host.
let is_odd = |name: &&str| fs::symlink_metadata(target.join(name)).is_ok_and(|found| !found.is_dir());
match ["upper", "work"].into_iter().find(is_odd) {
Some(name) => Err(Error::new(Reason::Damaged, format!("the disk's {name:?} is not a folder"))),
None => Ok(()),
}
}

/// Grows a disk that is not mounted, and its file system. Growing a mounted one would take `CAP_SYS_RESOURCE`, which
/// the root of a CI runner can lack.
pub fn grow(disk: &Path, bytes: u64, time_scale: TimeScale) -> Result<()> {
    let file = File::options().write(true).open(disk).step("open the disk")?;
    if file.metadata()?.len() >= bytes {
        return Ok(());
    }
    file.set_len(bytes).step("grow the disk")?;
    let limit = time_scale.scale(GROW_LIMIT);
    // Exit code 1 says that it has replayed the journal.
    run_program(Command::new("e2fsck").args(["-p", "-E", "journal_only"]).arg(disk), 1, limit)?;
    run_program(Command::new("resize2fs").arg("-f").arg(disk), 0, limit)
}

/// The root of the disk that is mounted here. Never the file system below, which freezing would stop for all.
fn mounted(target: &Path) -> io::Result<File> {
    let root = File::open(target)?;
    if root.metadata()?.dev() == fs::metadata(target.join(".."))?.dev() {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(root)
}

/// The major and the minor number of the device that is mounted here.
pub fn device(target: &Path) -> io::Result<(u32, u32)> {
    let device = mounted(target)?.metadata()?.dev();
    Ok((rustix::fs::major(device), rustix::fs::minor(device)))
}

pub fn sync(target: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(mounted(target)?)?)
}

/// Runs `work` while the disk's file holds all that was written, with an empty journal, and does not change.
pub fn while_frozen<T>(target: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the descriptor is open, and the kernel ignores the argument.
    let frozen = mounted(target).and_then(|root| Ok(unsafe { freeze_file_system(root.as_raw_fd(), &mut 0) }?));
    frozen.step("write the disk out")?;
    let done = work();
    thaw(target).step("thaw the disk").and(done)
}

pub fn thaw(target: &Path) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the kernel ignores the argument.
    match unsafe { thaw_file_system(mounted(target)?.as_raw_fd(), &mut 0) } {
        // It was not frozen.
        Ok(_) | Err(Errno::EINVAL) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
