//! Moving a file or folder, across file systems too.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps};

use super::{
    change,
    context::{FileContext, copy},
    error::{PathContext, errno},
    read,
    replace::copy_xattrs,
    staged::temporary_name,
    walk::walk,
};
use crate::failure::Result;

/// How much is copied between looks at whether the task was abandoned.
const COPY_CHUNK_BYTES: u64 = 1 << 20;

pub fn rename(context: &FileContext, from: &Path, to: &Path) -> Result<()> {
    let verb = format!("move {from:?} to");
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        renamed => return renamed.at(&verb, to),
    }
    let from: PathBuf = from.components().collect();
    let metadata = check_movable(&from, to).at(&verb, to)?;
    // The copy appears whole, and the source goes only after that.
    let temporary = to.with_file_name(temporary_name());
    let copied = copy_tree(context, &from, &temporary, &metadata, &verb, to)
        .and_then(|()| fs::rename(&temporary, to).at(&verb, to));
    if copied.is_err() {
        // As root, since the copy may hold read-only folders.
        let _ = context.as_root(|| fs::remove_file(&temporary).or_else(|_| change::remove_tree(&temporary, || Ok(()))));
    }
    copied.and_then(|()| change::remove(context, &from, true))
}

/// Finds before the copy what would otherwise fail after it.
fn check_movable(from: &Path, to: &Path) -> io::Result<Metadata> {
    let metadata = fs::symlink_metadata(from)?;
    let (Some(parent), Some(_), Some(_)) = (from.parent(), from.file_name(), to.file_name()) else {
        return Err(errno(libc::EBUSY));
    };
    if metadata.is_dir() {
        // A mount point can't be removed, and a copy into the source would never end.
        if fs::metadata(parent)?.dev() != metadata.dev() {
            return Err(errno(libc::EBUSY));
        }
        if to.parent().unwrap_or(to).canonicalize()?.starts_with(from.canonicalize()?) {
            return Err(errno(libc::EINVAL));
        }
    }
    rustix::fs::accessat(CWD, parent, Access::WRITE_OK, AtFlags::EACCESS)?;
    Ok(metadata)
}

fn copy_tree(
    context: &FileContext,
    from: &Path,
    copy: &Path,
    metadata: &Metadata,
    verb: &str,
    to: &Path,
) -> Result<()> {
    copy_one(context, from, copy, metadata).at(verb, to)?;
    if !metadata.is_dir() {
        return Ok(());
    }
    // A folder gets its mode and time last, when nothing more will be put in it.
    let mut folders = vec![(copy.to_owned(), metadata.clone())];
    walk(context, from, "move", |name, metadata| {
        if metadata.is_dir() {
            folders.push((copy.join(name), metadata.clone()));
        }
        copy_one(context, &from.join(name), &copy.join(name), metadata)
    })?;
    folders.iter().rev().try_for_each(|(path, metadata)| copy_attributes(path, metadata)).at(verb, to)
}

fn copy_one(context: &FileContext, from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.is_dir() {
        return fs::DirBuilder::new().mode(0o700).create(to);
    } else if metadata.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if metadata.is_file() {
        let source = read::open(from, OFlags::RDONLY | OFlags::NOFOLLOW)?;
        let target = File::options().write(true).create_new(true).mode(0o600).open(to)?;
        while copy((&source).take(COPY_CHUNK_BYTES), &target)? > 0 {
            context.check_stopped()?;
        }
        // As with `mv`, what the user or the file system can't keep doesn't stop the move.
        let _ = copy_xattrs(from, &target);
    } else {
        rustix::fs::mknodat(CWD, to, FileType::from_raw_mode(metadata.mode()), Mode::empty(), metadata.rdev())?;
    }
    copy_attributes(to, metadata)
}

fn copy_attributes(path: &Path, metadata: &Metadata) -> io::Result<()> {
    // Set-id bits must not pass to another owner.
    let kept_bits = if lchown(path, Some(metadata.uid()), Some(metadata.gid())).is_ok() { 0o7777 } else { 0o1777 };
    if !metadata.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(metadata.mode() & kept_bits))?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
    };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
