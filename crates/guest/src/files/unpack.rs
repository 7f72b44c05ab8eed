//! Unpacks a tar archive. The kernel resolves each name beneath the folder, so no link can lead out of it.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::fs::{PermissionsExt, chown, fchown, lchown},
    },
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Timespec, Timestamps, XattrFlags},
    io::Errno,
};
use sandtree_proto::v1::ATTRIBUTE_RECORD;
use tar::{Archive, Entry, EntryType};

use super::{
    change::discard_if_expected,
    context::{FileContext, copy},
    error::PathContext,
    free_space,
    staged::{Staged, fd_path, open_folder, temporary_name},
    swap,
};
use crate::failure::Result;

/// The tar crate holds an entry's long names and extended headers in memory, however large they claim to be.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The kernel gives up on a `..` in a link whenever anything is renamed at the same moment.
const RESOLVE_TRIES: usize = 64;

pub fn unpack(context: &FileContext, path: &Path, keep_owners: bool, expected_bytes: u64) -> Result<()> {
    let root = match open_folder(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            // Before the folders are made, so that a refusal leaves none.
            let nearest = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
            let has_capacity = open_folder(nearest).and_then(|folder| free_space::check_file(folder, expected_bytes));
            has_capacity.and_then(|()| fs::create_dir_all(path)).and_then(|()| open_folder(path))
        }
        root => root.and_then(|root| free_space::check_folder(&root, expected_bytes).map(|()| root)),
    };
    // Nothing is outside the root, so there a link may be absolute.
    let resolve = if path == Path::new("/") { ResolveFlags::NO_MAGICLINKS } else { ResolveFlags::BENEATH };
    let mut target =
        Target { context, root: root.at("unpack into", path)?, resolve, keep_owners, folders: BTreeMap::new() };
    let unpacked = target.unpack_all(path);
    unpacked.and(target.finish_folders(path))?;
    // The archive's padding follows its last entry, and the sender must be able to send that too.
    copy(context, io::sink()).map(drop).at("unpack into", path)
}

struct Target<'a> {
    context: &'a FileContext,
    root: OwnedFd,
    resolve: ResolveFlags,
    keep_owners: bool,
    /// Folders get their modes and times last, when nothing more will be put in them.
    folders: BTreeMap<PathBuf, (u32, Timestamps)>,
}

impl Target<'_> {
    fn unpack_all(&mut self, path: &Path) -> Result<()> {
        let capacity = Cell::new(MAX_HEADER_BYTES);
        let mut archive = Archive::new(LimitedReader { input: self.context, capacity: &capacity });
        for entry in archive.entries().at("unpack into", path)? {
            let mut entry = entry.map_err(malformed).at("unpack into", path)?;
            let name = entry.path().at("unpack into", path)?.into_owned();
            capacity.set(u64::MAX);
            let unpacked = self.unpack_one(&mut entry, &name).and_then(|()| io::copy(&mut entry, &mut io::sink()));
            unpacked.map_err(malformed).at(&format!("unpack {name:?} into"), path)?;
            capacity.set(MAX_HEADER_BYTES);
        }
        Ok(())
    }

    fn unpack_one(&mut self, entry: &mut Entry<impl Read>, name: &Path) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let is_file = matches!(kind, EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse);
        if !is_file && !matches!(kind, EntryType::Directory | EntryType::Symlink | EntryType::Link) {
            return Ok(());
        }
        let path = relative(name)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            // The folder itself stays as it is.
            return if kind.is_dir() { Ok(()) } else { Err(io::Error::other("it has no name")) };
        };
        let mode = entry.header().mode()? & 0o7777;
        let time = Timespec { tv_sec: entry.header().mtime()?.cast_signed(), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        let id = |id: u64| u32::try_from(id).map(Some).map_err(|_| io::Error::other("its owner is no 32-bit number"));
        let header = entry.header();
        let owner = if self.keep_owners { Some((id(header.uid()?)?, id(header.gid()?)?)) } else { None };
        if kind.is_dir() {
            let folder = self.make_folder(&path)?;
            owner.map_or(Ok(()), |(uid, gid)| chown(fd_path(&folder), uid, gid))?;
            // It may be read-only from an earlier upload. If it is someone else's, the files in it will tell.
            let _ = fs::set_permissions(fd_path(&folder), Permissions::from_mode(mode | 0o700));
            self.folders.insert(path, (mode, times));
            return Ok(());
        }
        let folder = self.make_folder(parent)?;
        let Some(expected) = expected_hashes(entry)? else {
            return self.put(entry, &folder, name, owner, mode, &times);
        };
        let new = swap::spare_name();
        self.put(entry, &folder, &new, owner, mode, &times)?;
        swap::swap_in(&folder, &new, name)?.map_or(Ok(()), |old| discard_if_expected(self.context, old, &expected))
    }

    /// Makes a file or a link, in place of any with that name.
    fn put(
        &self,
        entry: &mut Entry<impl Read>,
        folder: &OwnedFd,
        name: &OsStr,
        owner: Option<(Option<u32>, Option<u32>)>,
        mode: u32,
        times: &Timestamps,
    ) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if !kind.is_symlink() && !kind.is_hard_link() {
            let mut staged = Staged::new(self.context, folder)?;
            free_space::check_file(&staged.file, entry.size())?;
            if copy(&mut *entry, &staged.file)? != entry.size() {
                return Err(io::Error::other("the archive ends in the middle of it"));
            }
            // First, since it clears capabilities and the set-id bits.
            owner.map_or(Ok(()), |(uid, gid)| fchown(&staged.file, uid, gid))?;
            set_attributes(entry, &staged.file)?;
            staged.file.set_permissions(Permissions::from_mode(mode))?;
            rustix::fs::futimens(&staged.file, times)?;
            return staged.persist(folder, name);
        }
        let target = entry.link_name()?.ok_or_else(|| io::Error::other("the link has no target"))?;
        if kind.is_symlink() {
            place(folder, name, |name| rustix::fs::symlinkat(&*target, folder, name))?;
            owner.map_or(Ok(()), |(uid, gid)| lchown(Path::new(&fd_path(folder)).join(name), uid, gid))?;
            return Ok(rustix::fs::utimensat(folder, name, times, AtFlags::SYMLINK_NOFOLLOW)?);
        }
        let target = relative(&target)?;
        let source = self.open(target.parent().unwrap_or(&target))?;
        let source_name = target.file_name().unwrap_or_default();
        place(folder, name, |name| rustix::fs::linkat(&source, source_name, folder, name, AtFlags::empty()))
    }

    fn open(&self, folder: &Path) -> io::Result<OwnedFd> {
        let (path, flags) = (Path::new(".").join(folder), OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
        let open = || rustix::fs::openat2(&self.root, &path, flags, Mode::empty(), self.resolve);
        let mut tries = std::iter::repeat_with(open).take(RESOLVE_TRIES);
        match tries.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN)) {
            Err(Errno::XDEV) => Err(outside()),
            opened => Ok(opened?),
        }
    }

    fn make_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        match self.open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => return opened,
        }
        let mut so_far = PathBuf::new();
        let mut folder = self.open(&so_far)?;
        for name in path {
            match rustix::fs::mkdirat(&folder, name, Mode::from_raw_mode(0o755)) {
                Ok(()) | Err(Errno::EXIST) => so_far.push(name),
                Err(errno) => return Err(errno.into()),
            }
            folder = self.open(&so_far)?;
        }
        Ok(folder)
    }

    fn finish_folders(&self, root: &Path) -> Result<()> {
        // Deepest first, while their parents can still be entered.
        for (path, (mode, times)) in self.folders.iter().rev() {
            let finished = self.open(path).and_then(|folder| {
                rustix::fs::utimensat(CWD, fd_path(&folder), times, AtFlags::empty())?;
                fs::set_permissions(fd_path(&folder), Permissions::from_mode(*mode))
            });
            match finished {
                // Someone else's folder, which the user may write in.
                Err(error) if error.raw_os_error() == Some(libc::EPERM) => {}
                finished => finished.at("set the mode of", &root.join(path))?,
            }
        }
        Ok(())
    }
}

fn expected_hashes(entry: &mut Entry<impl Read>) -> io::Result<Option<String>> {
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let found = records.find(|record| record.key_bytes() == swap::EXPECTED_KEY.as_bytes());
    Ok(found.map(|record| String::from_utf8_lossy(record.value_bytes()).into_owned()))
}

/// The values are in hex, since the tar crate would split a record at a line feed.
fn set_attributes(entry: &mut Entry<impl Read>, file: &File) -> io::Result<()> {
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if let Some(name) = record.key_bytes().strip_prefix(ATTRIBUTE_RECORD.as_bytes()) {
            let value =
                hex::decode(record.value_bytes()).map_err(|_| io::Error::other("an attribute is not in hex"))?;
            rustix::fs::fsetxattr(file, name, &value, XattrFlags::empty())?;
        }
    }
    Ok(())
}

/// Has `make` make a link, in place of any file with that name.
fn place(folder: &OwnedFd, name: &OsStr, make: impl Fn(&OsStr) -> rustix::io::Result<()>) -> io::Result<()> {
    match make(name) {
        Err(Errno::EXIST) => {}
        made => return Ok(made?),
    }
    let temporary = temporary_name();
    make(temporary.as_ref())?;
    let renamed = rustix::fs::renameat(folder, &temporary, folder, name);
    // Renaming one name of a file onto another succeeds, and leaves both.
    let _ = rustix::fs::unlinkat(folder, &temporary, AtFlags::empty());
    Ok(renamed?)
}

fn relative(name: &Path) -> io::Result<PathBuf> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| if matches!(part, Component::Normal(_)) { Ok(part) } else { Err(outside()) }).collect()
}

fn outside() -> io::Error {
    io::Error::other("it leads outside the folder")
}

/// An error that doesn't come from the kernel is the archive's fault.
fn malformed(error: io::Error) -> io::Error {
    let is_ours = error.raw_os_error().is_some() || error.kind() == io::ErrorKind::StorageFull;
    if is_ours { error } else { io::Error::new(io::ErrorKind::InvalidData, error) }
}

struct LimitedReader<'a> {
    input: &'a FileContext,
    capacity: &'a Cell<u64>,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let left = self.capacity.get().checked_sub(count as u64);
        self.capacity.set(left.ok_or_else(|| io::Error::other("an entry's headers are longer than 1 MiB"))?);
        Ok(count)
    }
}
