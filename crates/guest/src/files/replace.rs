//! Writing a file, whole or not at all.
//!
//! The user needs the rights that a plain `open` for writing would need, and no more. The content is staged and then
//! renamed into place. Where a rename would be wrong (other hard links) or impossible (a mount point), the staged
//! content is copied in, once there is space for all of it. The kernel's own files take one `write`.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata, Permissions},
    io::{self, Read, Seek, Write},
    os::{
        fd::OwnedFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, PermissionsExt},
        },
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, AtFlags, CWD, FallocateFlags, Mode, OFlags, XattrFlags},
    io::Errno,
};

use super::{
    context::{FileContext, copy},
    error::{errno, require_regular},
    free_space, read,
    staged::{Staged, fd_path, open_folder},
};

const MAX_LINKS: usize = 40;
const MAX_SETTING_BYTES: u64 = 1 << 20;
const MAX_XATTR_BYTES: usize = 64 << 10;
const SET_ID_BITS: u32 = 0o6000;
const KERNEL_FILE_SYSTEMS: [libc::c_long; 7] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::CGROUP_SUPER_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
    libc::DEBUGFS_MAGIC,
    libc::TRACEFS_MAGIC,
    libc::SECURITYFS_MAGIC,
];

pub fn replace(context: &FileContext, path: &Path, mode: Option<u32>, expected_bytes: u64) -> io::Result<Metadata> {
    // The kernel's own walk comes first, since it knows which links may be followed.
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        metadata => require_regular(&metadata?)?,
    }
    let path = follow_links(path)?;
    let names_a_folder = [&b"/"[..], b"/."].iter().any(|end| path.as_os_str().as_bytes().ends_with(end));
    let (Some(parent), Some(name), false) = (path.parent(), path.file_name(), names_a_folder) else {
        return Err(errno(libc::EISDIR));
    };
    let found = open_folder(parent).and_then(|folder| {
        let old = rustix::fs::openat(&folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        Ok((folder, File::from(old)))
    });
    match found {
        Ok((folder, old)) => overwrite(context, &folder, name, &old, mode, expected_bytes),
        Err(error) if error.kind() == io::ErrorKind::NotFound => create(context, parent, name, mode, expected_bytes),
        Err(error) => Err(error),
    }
}

/// Where the last part of `path` leads, which need not exist.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(errno(libc::ELOOP))
}

fn create(
    context: &FileContext,
    parent: &Path,
    name: &OsStr,
    mode: Option<u32>,
    expected_bytes: u64,
) -> io::Result<Metadata> {
    // The parents are made last, so that an abandoned write leaves none.
    let nearest = parent.ancestors().find(|folder| folder.exists()).unwrap_or(parent);
    let mut staged = Staged::new(context, &open_folder(nearest)?)?;
    free_space::check_file(&staged.file, expected_bytes)?;
    context.receive(&staged.file)?;
    staged.file.set_permissions(Permissions::from_mode(mode.unwrap_or(0o644)))?;
    context.check_stopped()?;
    fs::create_dir_all(parent)?;
    staged.persist(&open_folder(parent)?, name)?;
    staged.file.metadata()
}

fn overwrite(
    context: &FileContext,
    folder: &OwnedFd,
    name: &OsStr,
    old: &File,
    mode: Option<u32>,
    expected_bytes: u64,
) -> io::Result<Metadata> {
    let old_path = PathBuf::from(fd_path(old));
    let before = old.metadata()?;
    require_regular(&before)?;
    // Opening it to find out would copy an image's file up, and fail for a running program.
    rustix::fs::accessat(CWD, &old_path, Access::WRITE_OK, AtFlags::EACCESS)?;
    let owns = context.user.uid == 0 || context.user.uid == before.uid();
    let new_mode = mode.filter(|&mode| mode != before.mode() & 0o7777);
    if new_mode.is_some() && !owns {
        return Err(errno(libc::EPERM));
    }
    if KERNEL_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(old)?.f_type) {
        write_setting(context, &old_path)?;
        return old.metadata();
    }

    // As root, because the right to write a file doesn't depend on its folder.
    let mut staged = context.as_root(|| Staged::new(context, folder))?;
    free_space::check_file(&staged.file, expected_bytes)?;
    context.receive(&staged.file)?;
    context.check_stopped()?;
    // Its mode or owner may have changed during a long upload.
    let before = old.metadata()?;
    if before.nlink() <= 1 {
        // As with any write, nobody gets to put their code under another's set-id bits.
        let in_group = context.user.uid == 0 || context.user.groups.contains(&before.gid());
        let dropped = if !owns {
            SET_ID_BITS
        } else if in_group {
            0
        } else {
            libc::S_ISGID
        };
        let mode = mode.unwrap_or(before.mode()) & 0o7777 & !dropped;
        let renamed = context.as_root(|| {
            std::os::unix::fs::fchown(&staged.file, Some(before.uid()), Some(before.gid()))?;
            copy_xattrs(&old_path, &staged.file)?;
            staged.file.set_permissions(Permissions::from_mode(mode))?;
            staged.persist(folder, name)
        });
        match renamed {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            renamed => return renamed.and_then(|()| staged.file.metadata()),
        }
    }
    let target = read::open(&old_path, OFlags::WRONLY)?;
    copy_in_place(&staged.file, &target)?;
    if let Some(mode) = new_mode {
        target.set_permissions(Permissions::from_mode(mode))?;
    }
    target.metadata()
}

fn write_setting(context: &FileContext, path: &Path) -> io::Result<()> {
    let mut value = Vec::new();
    if context.take(MAX_SETTING_BYTES + 1).read_to_end(&mut value)? as u64 > MAX_SETTING_BYTES {
        return Err(errno(libc::EFBIG));
    }
    read::open(path, OFlags::WRONLY)?.write_all(&value)
}

/// Doesn't stop for a Release, which would leave half of each version.
fn copy_in_place(mut staged: &File, target: &File) -> io::Result<()> {
    let length = staged.metadata()?.len();
    if length > 0 {
        match rustix::fs::fallocate(target, FallocateFlags::KEEP_SIZE, 0, length) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    staged.rewind()?;
    copy(staged, target)?;
    target.set_len(length)
}

/// File capabilities are left out, since any write removes them.
pub fn copy_xattrs(from: &Path, to: &File) -> io::Result<()> {
    let length = match rustix::fs::listxattr_query(from) {
        Ok(0) | Err(Errno::OPNOTSUPP) => return Ok(()),
        length => length?,
    };
    let (mut names, mut value) = (vec![0u8; length], vec![0u8; MAX_XATTR_BYTES]);
    let length = rustix::fs::listxattr(from, &mut names[..])?;
    for name in names[..length].split(|&byte| byte == 0) {
        if !name.is_empty() && name != b"security.capability" {
            let length = rustix::fs::getxattr(from, name, &mut value[..])?;
            match rustix::fs::fsetxattr(to, name, &value[..length], XattrFlags::empty()) {
                Ok(()) | Err(Errno::OPNOTSUPP) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
    Ok(())
}
