//! Making folders, removing, and setting modes and owners.

use std::{
    ffi::CString,
    fs::{self, Permissions},
    io,
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, Dir, Mode, OFlags},
    io::Errno,
};

use super::{
    context::FileContext,
    error::{PathContext, errno},
    staged::open_folder,
    swap::{self, Displaced},
};
use crate::failure::{Result, invalid};

/// Each level holds a descriptor.
const MAX_DEPTH: usize = 1024;

/// A folder that exists keeps its mode.
pub fn make_folder(path: &Path, mode: Option<u32>) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path)?;
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))
}

pub fn set_attributes(context: &FileContext, path: &Path, mode: Option<u32>, owner: &str) -> Result<()> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let uid = (!user.is_empty()).then(|| context.users.user(user)).transpose()?.map(|user| user.uid);
    let gid = (!group.is_empty()).then(|| context.users.gid(group)).transpose()?;
    // First, because a change of owner clears the set-id bits.
    if uid.is_some() || gid.is_some() {
        std::os::unix::fs::chown(path, uid, gid).at("change the owner of", path)?;
    }
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode))).at("change the mode of", path)
}

pub fn remove(context: &FileContext, path: &Path, recursive: bool) -> Result<()> {
    // With a slash at its end, the name of a link would stand for the link's target.
    let path: PathBuf = path.components().collect();
    if path.file_name().is_none() {
        return Err(invalid(format!("won't remove {path:?}: name the folder itself, and not the root")));
    }
    match unlink(CWD, &path) {
        Err(Errno::NOTEMPTY) if recursive => remove_tree(&path, || context.check_stopped()),
        removed => removed.map_err(Into::into),
    }
    .at("remove", &path)
}

pub fn remove_expecting(context: &FileContext, path: &Path, hash: &str) -> io::Result<()> {
    let (Some(parent), Some(name), false) = (path.parent(), path.file_name(), fs::symlink_metadata(path)?.is_dir())
    else {
        return Err(errno(libc::EISDIR));
    };
    discard_if_expected(context, swap::take_out(&open_folder(parent)?, name)?, hash)
}

pub fn discard_if_expected(context: &FileContext, old: Displaced, hashes: &str) -> io::Result<()> {
    // As root, since only a file's owner can learn whether it is open.
    if context.as_root(|| Ok(old.is_as_expected(hashes)))? { old.discard() } else { old.keep().map(drop) }
}

fn unlink(folder: impl AsFd, name: impl rustix::path::Arg + Copy) -> rustix::io::Result<()> {
    match rustix::fs::unlinkat(&folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => rustix::fs::unlinkat(&folder, name, AtFlags::REMOVEDIR),
        removed => removed,
    }
}

/// Goes by descriptors, so that swapping a folder for a link can't lead it elsewhere.
pub fn remove_tree(path: &Path, check_stopped: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut open = vec![(Dir::new(rustix::fs::open(path, flags, Mode::empty())?)?, CString::default())];
    while let Some((folder, _)) = open.last_mut() {
        check_stopped()?;
        let Some(entry) = folder.read().transpose()? else {
            if let (Some((_, name)), Some((parent, _))) = (open.pop(), open.last()) {
                rustix::fs::unlinkat(parent.fd()?, &name, AtFlags::REMOVEDIR)?;
            }
            continue;
        };
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlink(folder.fd()?, name) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::NOTEMPTY) => {
                let child = Dir::new(rustix::fs::openat(folder.fd()?, name, flags, Mode::empty())?)?;
                open.push((child, name.into()));
            }
            Err(errno) => return Err(errno.into()),
        }
        if open.len() > MAX_DEPTH {
            return Err(errno(libc::ENAMETOOLONG));
        }
    }
    fs::remove_dir(path)
}
