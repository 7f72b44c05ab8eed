//! Refuses an upload that can't fit, before it has filled the disk.

use std::{
    fs,
    io::{self, ErrorKind},
    os::fd::{AsFd, OwnedFd},
};

use super::staged::fd_path;

/// For a file or a new folder that is about to be written. What it replaces keeps its own space until the end.
pub fn check_file(staged: impl AsFd, bytes: u64) -> io::Result<()> {
    check(staged, bytes, false)
}

/// For all the files of an archive. Each that replaces another frees that one's space, so a folder that has files is
/// refused only what is larger than its whole file system.
pub fn check_folder(folder: &OwnedFd, bytes: u64) -> io::Result<()> {
    let is_empty = fs::read_dir(fd_path(folder)).is_ok_and(|mut entries| entries.next().is_none());
    check(folder, bytes, !is_empty)
}

fn check(place: impl AsFd, bytes: u64, may_reuse_space: bool) -> io::Result<()> {
    // Some file systems, such as ramfs, state no size.
    let Some(disk) = rustix::fs::fstatvfs(place).ok().filter(|disk| disk.f_blocks > 0) else { return Ok(()) };
    let (free, size) = (disk.f_bfree.saturating_mul(disk.f_frsize), disk.f_blocks.saturating_mul(disk.f_frsize));
    if bytes > if may_reuse_space { size } else { free } {
        let [needed, free, size] = [bytes.div_ceil(1 << 20), free >> 20, size >> 20];
        let message = format!("it needs {needed} MiB, and the disk has {free} of its {size} MiB free");
        return Err(io::Error::new(ErrorKind::StorageFull, message));
    }
    Ok(())
}
