//! Reading a file.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    path::Path,
};

use rustix::fs::{Mode, OFlags};
use sandtree_proto::guest::v1::file_work;

use super::{context::FileContext, error::require_regular};

/// Opens a regular file. Merely opening a pipe or a device has effects, so this looks first.
pub fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    require_regular(&fs::metadata(path)?)?;
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    require_regular(&file.metadata()?)?;
    Ok(file)
}

/// Reads until the file says that it has ended, since sizes in `/proc` and `/sys` mean nothing.
pub fn read(context: &FileContext, path: &Path, range: &file_work::Read) -> io::Result<()> {
    let mut file = open(path, OFlags::RDONLY)?;
    if range.offset > 0 {
        match file.seek(io::SeekFrom::Start(range.offset)) {
            // Past the largest file that there can be, so past the end.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return Ok(()),
            sought => sought?,
        };
    }
    let length = range.length.unwrap_or(u64::MAX);
    let expected = file.metadata()?.len().saturating_sub(range.offset).min(length);
    match context.send(file.take(length), expected) {
        // A file such as `/proc/kmsg`, which has no more for now.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        sent => sent,
    }
}
