//! The folders that programs expect of any Linux. The caller's root must be the sandbox's.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags};
use walkdir::WalkDir;

#[derive(Debug)]
pub struct Folder {
    pub path: PathBuf,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// Makes a folder, unless something has that name.
pub fn ensure_folder(path: &Path, mode: u32) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))),
    }
}

/// If `/etc/fstab` puts `/run` in memory, the folders to make there, parents first. Packages make theirs when they are
/// installed, and nothing would make them again. Otherwise `/run` is a folder like any other, as it is under Docker.
pub fn folders_for_run() -> Option<Vec<Folder>> {
    // The workload may have made it a pipe or a terminal.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let (file, mut fstab) = (File::from(rustix::fs::open("/etc/fstab", flags, Mode::empty()).ok()?), Vec::new());
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    file.take(64 << 10).read_to_end(&mut fstab).ok()?;
    let is_for_run = |line: &str| line.split_whitespace().take(3).eq(["tmpfs", "/run", "tmpfs"]);
    String::from_utf8_lossy(&fstab).lines().find(|line| is_for_run(line))?;
    let describe = |entry: walkdir::DirEntry| {
        let found = entry.metadata().ok().filter(fs::Metadata::is_dir)?;
        Some(Folder { path: entry.into_path(), mode: found.mode(), uid: found.uid(), gid: found.gid() })
    };
    Some(WalkDir::new("/run").min_depth(1).max_depth(3).into_iter().flatten().filter_map(describe).collect())
}
