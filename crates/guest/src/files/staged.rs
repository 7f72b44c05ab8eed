//! A file that is written under no name or a temporary one, and then given its name in one step.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path, sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags},
    io::Errno,
};
pub use sandtree_files::swap::{TEMPORARY_PREFIX, temporary_name};

use super::context::FileContext;

static NEEDS_NAME: AtomicBool = AtomicBool::new(false);

/// For a container: once CRIU has restored a file that has no name, it can't be given one.
pub fn always_use_temporary_names() {
    NEEDS_NAME.store(true, Ordering::Relaxed);
}

pub fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// A path for an open descriptor, for the calls that take no other kind.
pub fn fd_path(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Leaves nothing behind if it is dropped before [`Staged::persist`].
pub struct Staged<'a> {
    pub file: File,
    context: &'a FileContext,
    /// Its folder and name. Where the file system allows, it has none until the last moment.
    temporary: Option<(OwnedFd, String)>,
}

impl<'a> Staged<'a> {
    pub fn new(context: &'a FileContext, folder: &OwnedFd) -> io::Result<Self> {
        let (flags, mode) = (OFlags::RDWR | OFlags::CLOEXEC, Mode::from_raw_mode(0o600));
        let nameless = match NEEDS_NAME.load(Ordering::Relaxed) {
true => Err(Errno::OPNOTSUPP),
false => rustix::fs::openat(folder, ".", flags | OFlags::TMPFILE, mode),
};
match nameless {
            Err(Errno::OPNOTSUPP) => {
                let (folder, name) = (folder.try_clone()?, temporary_name());
                let file = rustix::fs::openat(&folder, &name, flags | OFlags::CREATE | OFlags::EXCL, mode)?.into();
                Ok(Self { file, context, temporary: Some((folder, name)) })
            }
            file => Ok(Self { file: file?.into(), context, temporary: None }),
        }
    }

    /// Takes the place of whatever has that name, unless that is a folder. A link is replaced, not followed.
    pub fn persist(&mut self, folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let link = |name| rustix::fs::linkat(CWD, fd_path(&self.file), folder, name, AtFlags::SYMLINK_FOLLOW);
// A watch tells a new file from a replaced one by this link.
match link(name) {
Ok(()) => {
self.remove_temporary_name();
return Ok(());
}
Err(errno) if errno != Errno::EXIST && self.temporary.is_none() => return Err(errno.into()),
Err(_) => {}
}
if self.temporary.is_none() {
let temporary = (folder.try_clone()?, temporary_name());
            link(temporary.1.as_ref())?;
            self.temporary = Some(temporary);
        }
        if let Some((from, temporary)) = &self.temporary {
            rustix::fs::renameat(from, temporary, folder, name)?;
        }
        self.temporary = None;
Ok(())
}

fn remove_temporary_name(&mut self) {
if let Some((folder, name)) = self.temporary.take() {
let _ = self.context.as_root(|| Ok(rustix::fs::unlinkat(&folder, &name, AtFlags::empty())?));
}
}
}

impl Drop for Staged<'_> {
fn drop(&mut self) {
self.remove_temporary_name();
}
}
