//! Files as block devices, so that the host can mount them.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

/// Each loses only to another process that has taken the same free device.
const ATTEMPTS: usize = 1000;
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

/// A device detaches itself when its last user goes, so hold this until it is mounted. Until then the device keeps the
/// open file that it was given, and so any lock on that.
#[derive(Debug)]
pub struct LoopDevice {
    pub path: PathBuf,
    _open: File,
}

impl LoopDevice {
    /// It is read-only if the file is. With `direct_block_bytes` it has blocks of that size, and bypasses the file's
    /// page cache where it can.
    pub fn attach(file: &File, direct_block_bytes: Option<u32>) -> io::Result<Self> {
        let control = File::open("/dev/loop-control").map_err(|error| {
            io::Error::new(error.kind(), format!("/dev/loop-control needs root and the loop module: {error}"))
        })?;
        let flags = LO_FLAGS_AUTOCLEAR | direct_block_bytes.map_or(0, |_| LO_FLAGS_DIRECT_IO);
        let (fd, info) = (file.as_raw_fd().cast_unsigned(), LoopInfo { flags, ..LoopInfo::default() });
        let mut config = LoopConfig { fd, block_size: direct_block_bytes.unwrap_or(0), info, reserved: [0; 8] };
        for _ in 0..ATTEMPTS {
            // SAFETY: this request takes no argument.
            let path = PathBuf::from(format!("/dev/loop{}", unsafe { loop_get_free(control.as_raw_fd()) }?));
            let device = match File::options().read(true).write(true).open(&path) {
                // It is still being detached.
                Err(error) if error.raw_os_error() == Some(libc::ENXIO) => continue,
                device => device?,
            };
            // SAFETY: `config` has the kernel's layout and outlives the call.
            match unsafe { loop_configure(device.as_raw_fd(), &raw const config) } {
                Err(Errno::EBUSY) => std::thread::sleep(std::time::Duration::from_millis(1)),
                // Some kernels refuse direct I/O where the file system lacks it, and others drop the flag themselves.
                Err(Errno::EINVAL) if config.info.flags != LO_FLAGS_AUTOCLEAR => config.info.flags = LO_FLAGS_AUTOCLEAR,
                result => return Ok(result.map(|_| Self { path, _open: device })?),
            }
        }
        Err(Errno::EBUSY.into())
    }

    /// The device that a file is attached to.
    pub fn of(file: &File) -> io::Result<Option<Self>> {
        let wanted = file.metadata()?;
        for entry in fs::read_dir("/sys/block")?.flatten().filter(|entry| entry.path().join("loop").exists()) {
            let path = Path::new("/dev").join(entry.file_name());
            let Ok(device) = File::open(&path) else { continue };
            let mut info = LoopInfo::default();
            // SAFETY: `info` has the kernel's layout and outlives the call.
            let attached = unsafe { loop_get_status(device.as_raw_fd(), &raw mut info) }.is_ok();
            if attached && (info.device, info.inode) == (wanted.dev(), wanted.ino()) {
                return Ok(Some(Self { path, _open: device }));
            }
        }
        Ok(None)
    }
}
