//! Copies a disk's files to an empty disk, which so gets nothing that was deleted or overwritten: no free block,
//! no old inode and no journal entry.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Seek},
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, SeekFrom, Timespec, Timestamps, XattrFlags},
    io::Errno,
};
use walkdir::WalkDir;

use crate::attributes;

/// `upper` is read below the overlay, so its marks for deleted and renamed files of the image are copied too. Nothing
/// may change it meanwhile. `disk` is the empty disk's mount point. An error of `go_on` ends the copy.
pub fn copy_disk(upper: &Path, disk: &Path, go_on: impl Fn() -> io::Result<()>) -> io::Result<()> {
    // It holds each file that has several names, since memory might not hold a list.
    let links = disk.join("links");
    fs::create_dir(&links)?;
    let walk = |visit: &dyn Fn(&Path, &Path, &Metadata) -> io::Result<()>| {
        WalkDir::new(upper).into_iter().try_for_each(|entry| {
            let entry = entry?;
            let name = entry.path().strip_prefix(upper).map_err(io::Error::other)?;
            let copied = go_on().and_then(|()| visit(entry.path(), &disk.join("upper").join(name), &entry.metadata()?));
            copied.map_err(|error| io::Error::new(error.kind(), format!("/{}: {error}", name.display())))
        })
    };
    walk(&|source, target, metadata| {
        if metadata.is_dir() {
            return fs::create_dir(target);
        }
        if metadata.nlink() == 1 {
            return copy_file(source, target, metadata);
        }
        let shared = links.join(metadata.ino().to_string());
        if fs::symlink_metadata(&shared).is_err() {
            copy_file(source, &shared, metadata)?;
        }
        match fs::hard_link(&shared, target) {
            // The last name of a file that has as many as it can.
            Err(error) if error.kind() == io::ErrorKind::TooManyLinks => fs::rename(shared, target),
            linked => linked,
        }
    })?;
    fs::remove_dir_all(&links)?;
    // Last, since a new file would change its folder's time and inherit that folder's access list.
    walk(&|source, target, metadata| if metadata.is_dir() { copy_metadata(source, target, metadata) } else { Ok(()) })?;
    // Unmounting would not report a failed write.
    Ok(rustix::fs::syncfs(File::open(disk)?)?)
}

/// Any kind but a folder.
fn copy_file(source: &Path, target: &Path, metadata: &Metadata) -> io::Result<()> {
    match FileType::from_raw_mode(metadata.mode()) {
        FileType::RegularFile => copy_content(&File::open(source)?, &File::create_new(target)?, metadata.len())?,
        FileType::Symlink => symlink(fs::read_link(source)?, target)?,
        kind => rustix::fs::mknodat(CWD, target, kind, Mode::empty(), metadata.rdev())?,
    }
    copy_metadata(source, target, metadata)
}

/// Holes stay holes.
pub fn copy_content(mut source: &File, mut target: &File, length: u64) -> io::Result<()> {
    let mut end = 0;
    while end < length {
        let start = match rustix::fs::seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return target.set_len(length),
            start => start?,
        };
        end = rustix::fs::seek(source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut target)?;
    }
    Ok(())
}

fn copy_metadata(source: &Path, target: &Path, metadata: &Metadata) -> io::Result<()> {
    // First, since it clears capabilities and the set-id bits.
    lchown(target, Some(metadata.uid()), Some(metadata.gid()))?;
    if !metadata.is_symlink() {
        fs::set_permissions(target, metadata.permissions())?;
    }
    for (name, value) in attributes::of_path(source)? {
        rustix::fs::lsetxattr(target, name, &value, XattrFlags::empty())?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
    };
    Ok(rustix::fs::utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
