//! Where the store's files are, and small helpers for writing them.

use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use nix::errno::Errno;

use crate::error::Context;
use crate::{Digest, PAGE_SIZE, Result, durable};

/// How much is read or written with one call when streaming.
pub(crate) const BATCH_BYTES: usize = 1 << 20;
pub(crate) const BATCH_PAGES: usize = BATCH_BYTES / PAGE_SIZE;

/// The modification time of every finished file. Any later write changes it, however coarse the clock is.
const SEALED_AT: Duration = Duration::from_secs(1_000_000_000);

#[derive(Clone)]
pub(crate) struct Layout {
    pub root: PathBuf,
    /// Layers and disks share a folder, so that one fsync makes both names durable.
    pub data: PathBuf,
    pub blobs: PathBuf,
    pub flat: PathBuf,
    pub tmp: PathBuf,
}

impl Layout {
    pub fn new(root: &Path) -> Self {
        let [data, blobs, flat, tmp] = ["data", "blobs", "flat", "tmp"].map(|name| root.join(name));
        Self { root: root.into(), data, blobs, flat, tmp }
    }

    pub fn catalog(&self) -> PathBuf {
        self.root.join("catalog.db")
    }

    pub fn layer(&self, number: u64) -> PathBuf {
        self.data.join(format!("{number}.layer"))
    }

    pub fn disk(&self, number: u64) -> PathBuf {
        self.data.join(format!("{number}.disk"))
    }

    pub fn blob(&self, digest: &Digest) -> PathBuf {
        self.blobs.join(digest.hex())
    }

    pub fn temp_file(&self) -> Result<TempFile> {
        TempFile::create(self.tmp.join(format!("{:032x}", rand::random::<u128>())))
    }
}

/// A file that is removed when dropped, under whatever name it has by then, unless it is kept.
pub(crate) struct TempFile {
    pub file: File,
    pub path: PathBuf,
    kept: bool,
}

impl TempFile {
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
        Ok(Self { file: file.at("create", &path)?, path, kept: false })
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).at("write", &self.path)
    }

    /// Writes to a part of the file that is still a hole, leaving out each aligned `grain` of zeros.
    pub fn write_sparse(&self, bytes: &[u8], offset: u64, grain: usize) -> Result<()> {
        let mut start = 0;
        for (i, chunk) in bytes.chunks(grain).enumerate() {
            if is_zero(chunk) {
                self.write_at(&bytes[start..i * grain], offset + start as u64)?;
                start = i * grain + chunk.len();
            }
        }
        self.write_at(&bytes[start..], offset + start as u64)
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).at("resize", &self.path)
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        self.file.set_permissions(Permissions::from_mode(mode)).at("set the mode of", &self.path)
    }

    /// Marks the content as final.
    pub fn seal(&self) -> Result<()> {
        self.file.set_modified(UNIX_EPOCH + SEALED_AT).at("set the time of", &self.path)
    }

    pub fn sync(&self) -> Result<()> {
        durable::sync(&self.file, &self.path)
    }

    pub fn rename(&mut self, to: PathBuf) -> Result<()> {
        durable::rename(&self.path, &to)?;
        self.path = to;
        Ok(())
    }

    pub fn keep(mut self) {
        self.kept = true;
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        if !self.kept
            && let Err(error) = durable::remove(&self.path)
        {
            tracing::warn!(?error, "a half-made file stays until the next start");
        }
    }
}

pub(crate) fn is_sealed(metadata: &Metadata) -> bool {
    metadata.modified().is_ok_and(|time| time == UNIX_EPOCH + SEALED_AT)
}

/// Changes when a file is written or replaced, but not when it is linked into a jail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileVersion {
    inode: u64,
    pub len: u64,
    modified: (i64, i64),
}

impl FileVersion {
    pub fn of(file: &File) -> Result<Self> {
        let found = file.metadata().doing("look at a stored file")?;
        Ok(Self { inode: found.ino(), len: found.len(), modified: (found.mtime(), found.mtime_nsec()) })
    }

    pub fn is_sealed(&self) -> bool {
        self.modified == (SEALED_AT.as_secs().cast_signed(), 0)
    }
}

/// Opens a file that the catalog names.
pub(crate) fn open_stored(path: &Path) -> Result<File> {
    File::open(path).at("open", path).map_err(crate::Error::in_stored_file)
}

pub(crate) fn read_stored(file: &File, buffer: &mut [u8], offset: u64, path: &Path) -> Result<()> {
    file.read_exact_at(buffer, offset).at("read", path).map_err(crate::Error::in_stored_file)
}

/// Makes `to` share all of `from`'s blocks. False if the file system has no reflinks, or the files are on two.
pub(crate) fn reflink(from: &File, to: &TempFile) -> Result<bool> {
    use rustix::io::Errno;
    match rustix::fs::ioctl_ficlone(&to.file, from) {
        Err(Errno::OPNOTSUPP | Errno::XDEV | Errno::NOTTY | Errno::INVAL) => Ok(false),
        result => result.at("clone a disk to", &to.path).map(|()| true),
    }
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    bytes.chunks(PAGE_SIZE).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// Removes the files in `folder` whose names `wanted` turns down.
pub(crate) fn remove_files_unless(folder: &Path, mut wanted: impl FnMut(&str) -> Result<bool>) -> Result<()> {
    for entry in fs::read_dir(folder).at("list", folder)? {
        let entry = entry.at("list", folder)?;
        if !wanted(&entry.file_name().to_string_lossy())? {
            durable::remove(&entry.path())?;
        }
    }
    Ok(())
}

/// Bytes that can still be written to the file system that holds `file`.
pub(crate) fn free_bytes(file: &File) -> Result<u64> {
    let stats = nix::sys::statvfs::fstatvfs(file).doing("measure the free space")?;
    Ok(stats.blocks_available().saturating_mul(stats.fragment_size()))
}

pub(crate) fn total_bytes(file: &File) -> Result<u64> {
    let stats = nix::sys::statvfs::fstatvfs(file).doing("measure the file system")?;
    Ok(stats.blocks().saturating_mul(stats.fragment_size()))
}

/// The kernel's `xfs_fs_eofblocks`. With all filters zero, it applies to every file.
#[repr(C)]
struct XfsTrimRequest {
    version: u32,
    filters: [u32; 31],
}

nix::ioctl_read!(xfs_free_eofblocks, b'X', 58, XfsTrimRequest);

/// XFS frees removed files in the background. This waits for that, and also gives back what XFS has allocated ahead
/// of writes. On other file systems, and without root, it does nothing.
pub(crate) fn wait_for_freed_space(file: &File) -> Result<()> {
    let mut request = XfsTrimRequest { version: 1, filters: [0; 31] };
    // SAFETY: `request` has the kernel's layout and outlives the call.
    match unsafe { xfs_free_eofblocks(file.as_raw_fd(), &raw mut request) } {
        Err(Errno::ENOTTY | Errno::EOPNOTSUPP | Errno::EPERM) => Ok(()),
        result => result.doing("wait for freed space").map(drop),
    }
}
