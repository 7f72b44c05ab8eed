//! Replacing or removing a file that another program may be writing. `sandtree sync` does it this way on both sides.
//!
//! A check before a rename misses the writes that come between the two, and those of a program that holds the file
//! open. So the old file first gets a temporary name, in the same step that puts the new one in place. Only then is it
//! checked, and unless it is as the caller expects, it is kept as `NAME.conflict-N`.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags, RenameFlags},
    io::Errno,
};
use sha2::{Digest, Sha256};

/// Watches leave out names that start so.
pub const TEMPORARY_PREFIX: &str = ".sandtree-tmp-";
/// The key of a tar entry's PAX record that lists the hashes of what the entry may replace.
pub const EXPECTED_KEY: &str = "SANDTREE.expected_sha256";
/// Ends the temporary names that are made here.
pub const SUFFIX: &str = ".swap";
/// Leaves room for `.conflict-N` in a name of 255 bytes.
const LONGEST_STEM: usize = 230;
/// How often a name may come or go during one swap.
const TRIES: usize = 8;
const F_SETSIG: libc::c_int = 10;
/// NFS, CIFS and SMB2 refuse a lease whether or not the file is open.
const NETWORK_FILE_SYSTEMS: [libc::c_long; 3] = [libc::NFS_SUPER_MAGIC, 0xff53_4d42, 0xfe53_4d42];

/// What had `name` until just now.
#[must_use]
pub struct Displaced<'a> {
    folder: &'a OwnedFd,
    name: &'a OsStr,
    pub temporary: OsString,
}

pub fn temporary_name() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}", RandomState::new().hash_one(()))
}

/// A name that sync and watches pass over.
pub fn spare_name() -> OsString {
    (temporary_name() + SUFFIX).into()
}

pub fn conflict_name(name: &str, number: u64) -> String {
    format!("{}.conflict-{number}", &name[..name.floor_char_boundary(LONGEST_STEM)])
}

/// Frees `name`.
pub fn take_out<'a>(folder: &'a OwnedFd, name: &'a OsStr) -> io::Result<Displaced<'a>> {
    let temporary = spare_name();
    rustix::fs::renameat(folder, name, folder, &temporary)?;
    Ok(Displaced { folder, name, temporary })
}

/// Gives `name` to the file or link called `new`. If that fails, `new` is removed.
pub fn swap_in<'a>(folder: &'a OwnedFd, new: &OsStr, name: &'a OsStr) -> io::Result<Option<Displaced<'a>>> {
    let swap = || {
        for _ in 0..TRIES {
            // `name` comes first, so that the last event that a watcher gets for it is its arrival.
            match rustix::fs::renameat_with(folder, name, folder, new, RenameFlags::EXCHANGE) {
                Ok(()) => return Ok(Some(Displaced { folder, name, temporary: new.into() })),
                Err(Errno::NOENT) => {}
                // The file system can't exchange names, so for a moment this one is missing.
                Err(Errno::INVAL) => {
                    let old = take_out(folder, name)?;
                    return match rename_to_free_name(folder, new, name) {
                        Ok(()) => Ok(Some(old)),
                        Err(errno) => old.keep().and(Err(errno.into())),
                    };
                }
                Err(errno) => return Err(errno.into()),
            }
            match rename_to_free_name(folder, new, name) {
                Err(Errno::EXIST) => {}
                renamed => return Ok(renamed.map(|()| None)?),
            }
        }
        Err(io::Error::from(Errno::BUSY))
    };
    swap().inspect_err(|_| {
        let _ = rustix::fs::unlinkat(folder, new, AtFlags::empty());
    })
}

impl Displaced<'_> {
    /// Whether no program has it open for writing, and its content, or a link's target, has one of these SHA-256
    /// hashes. They are in hex, with spaces between them.
    pub fn is_as_expected(&self, hashes: &str) -> bool {
        self.final_hash().is_ok_and(|hash| hashes.split(' ').any(|expected| expected.eq_ignore_ascii_case(&hash)))
    }

    fn final_hash(&self) -> io::Result<String> {
        let stat = rustix::fs::statat(self.folder, &self.temporary, AtFlags::SYMLINK_NOFOLLOW)?;
        let mut hasher = Sha256::new();
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => {
                hasher.update(rustix::fs::readlinkat(self.folder, &self.temporary, Vec::new())?.as_bytes());
            }
            FileType::RegularFile => {
                let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(self.folder, &self.temporary, flags, Mode::empty())?);
                require_no_writer(&file)?;
                io::copy(&mut (&file).take(file.metadata()?.len()), &mut hasher)?;
                // Again, for a program that had found the file under its old name but not yet opened it.
                require_no_writer(&file)?;
            }
            _ => return Err(Errno::INVAL.into()),
        }
        Ok(format!("{:x}", hasher.finalize()))
    }

    pub fn discard(self) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(self.folder, &self.temporary, AtFlags::empty())?)
    }

    /// Gives it the first free conflict name. A program that has it open goes on writing there.
    pub fn keep(self) -> io::Result<String> {
        let mut number = 0;
        loop {
            number += 1;
            let name = conflict_name(&String::from_utf8_lossy(self.name.as_bytes()), number);
            match rename_to_free_name(self.folder, &self.temporary, name.as_ref()) {
                Err(Errno::EXIST) => {}
                renamed => return Ok(renamed.map(|()| name)?),
            }
        }
    }
}

fn rename_to_free_name(folder: &OwnedFd, from: &OsStr, to: &OsStr) -> rustix::io::Result<()> {
    match rustix::fs::renameat_with(folder, from, folder, to, RenameFlags::NOREPLACE) {
        // The file system doesn't know the flag.
        Err(Errno::INVAL) => match rustix::fs::statat(folder, to, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(_) => Err(Errno::EXIST),
            Err(_) => rustix::fs::renameat(folder, from, folder, to),
        },
        renamed => renamed,
    }
}

/// The kernel refuses a read lease on a file that is open for writing. The lease ends when `file` is closed.
fn require_no_writer(file: &File) -> io::Result<()> {
    // SAFETY: these take no pointer. A program that opens the file makes the kernel send us a signal: SIGIO would end
    // this process, and SIGURG is ignored.
    let lease = || unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    let attempt = || (!lease()).then(io::Error::last_os_error);
    let Some(mut error) = attempt() else { return Ok(()) };
    // In a container, root gets a lease only as the file's owner.
    if error.kind() == io::ErrorKind::PermissionDenied {
        let owner = rustix::fs::fstat(file)?.st_uid;
        // SAFETY: it takes only a number, changes only this thread, and does nothing without the privilege.
        let set_fsuid = |uid| unsafe { libc::setfsuid(uid) }.cast_unsigned();
        let (before, again) = (set_fsuid(owner), attempt());
        set_fsuid(before);
        let Some(again) = again else { return Ok(()) };
        error = again;
    }
    let refused = error.kind() == io::ErrorKind::WouldBlock;
    if refused && !NETWORK_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(file)?.f_type) { Err(error) } else { Ok(()) }
}
