//! Copies the disk's files to an empty disk, which so gets nothing that was deleted or overwritten: no free block,
//! no old inode and no journal entry.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Seek},
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::Path,
};

use nix::mount::MsFlags;
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, SeekFrom, Timespec, Timestamps, XattrFlags},
    io::Errno,
};

use super::{attributes, context::FileContext, error::PathContext, staged::fd_path, walk::walk};
use crate::{failure::Result, overlay::Overlay};

const EMPTY_DISK: &str = "/dev/vdc";
/// In memory, so it is not among the files.
const MOUNT_POINT: &str = "/dev/.sandtree/copy";

pub fn copy_disk(context: &FileContext, overlay: &Overlay) -> Result<()> {
    let (disk, top) = (Path::new(EMPTY_DISK), Path::new(MOUNT_POINT));
    fs::create_dir_all(top).at("make", top)?;
    nix::mount::mount(Some(disk), top, Some("ext4"), MsFlags::MS_NOATIME, Some("noinit_itable")).at("mount", disk)?;
    // The layer is read below the overlay, so its marks for deleted and renamed files of the image are copied too.
    copy_tree(context, &Path::new(&fd_path(&overlay.upper)).join("."), &top.join("upper"), &top.join("links"))?;
    // Unmounting would not report a failed write.
    File::open(top).and_then(|top| Ok(rustix::fs::syncfs(top)?)).at("write to", disk)?;
    nix::mount::umount(top).at("unmount", disk)
}

/// `links` is a spare folder beside `to`. It holds each file that has several names, since memory might not hold a
/// list.
fn copy_tree(context: &FileContext, from: &Path, to: &Path, links: &Path) -> Result<()> {
    [to, links].into_iter().try_for_each(|folder| fs::create_dir(folder).at("make", folder))?;
    walk(context, from, "copy", |name, metadata| {
        let (source, target) = (from.join(name), to.join(name));
        if metadata.is_dir() {
            return fs::create_dir(target);
        }
        if metadata.nlink() == 1 {
            return copy_file(&source, &target, metadata);
        }
        let shared = links.join(metadata.ino().to_string());
        if fs::symlink_metadata(&shared).is_err() {
            copy_file(&source, &shared, metadata)?;
        }
        match fs::hard_link(&shared, &target) {
            // The last name of a file that has as many as it can.
            Err(error) if error.kind() == io::ErrorKind::TooManyLinks => fs::rename(shared, target),
            linked => linked,
        }
    })?;
    fs::remove_dir_all(links).at("remove", links)?;
    // Last, since a new file would change its folder's time and inherit that folder's access list.
    walk(context, from, "copy", |name, metadata| match metadata.is_dir() {
        true => copy_metadata(&from.join(name), &to.join(name), metadata),
        false => Ok(()),
    })?;
    fs::metadata(from).and_then(|metadata| copy_metadata(from, to, &metadata)).at("copy", from)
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
fn copy_content(mut source: &File, mut target: &File, length: u64) -> io::Result<()> {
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
