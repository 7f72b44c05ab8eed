//! A local folder that can be written under names which a guest chose.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, Permissions},
    io,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::{Component, Path},
    time::SystemTime,
};

use nix::{
    errno::Errno,
    fcntl::{self, AtFlags, OFlag},
    sys::stat::{self, Mode},
    unistd::{self, UnlinkatFlags},
};

const FOLDER: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

/// A folder that no path leads out of. Paths are relative, have no `..`, and are walked one name at a time from an
/// open descriptor without following any link. Files are replaced, never opened for writing, so a hard link to a file
/// outside is harmless too. Modes lose their setuid, setgid and sticky bits. Every method blocks.
#[derive(Debug)]
pub struct LocalFolder(OwnedFd);

/// A file under a temporary name. Dropping it removes it.
#[derive(Debug)]
pub struct PendingFile {
    file: File,
    name: Temporary,
}

#[derive(Debug)]
struct Temporary {
    folder: OwnedFd,
    name: String,
    destination: OsString,
    persisted: bool,
}

impl LocalFolder {
    /// How the names of files that are still being written start.
    pub const TEMPORARY_PREFIX: &str = ".sandtree-part-";

    /// The caller chose `path`, so links in it are followed.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fcntl::open(path, FOLDER, Mode::empty())?))
    }

    /// Makes a folder and its parents. One that exists is no error, but a link to one is.
    pub fn make_folder(&self, path: &Path) -> io::Result<()> {
        self.walk(&names(path)?, true).map(drop)
    }

    pub fn set_folder_attributes(&self, path: &Path, mode: u32, modified: Option<SystemTime>) -> io::Result<()> {
        let folder = File::from(self.walk(&names(path)?, false)?);
        modified.map_or(Ok(()), |time| folder.set_modified(time))?;
        folder.set_permissions(Permissions::from_mode(mode & 0o777))
    }

    /// Starts a file that will replace whatever file or link is at `path`. Makes parent folders.
    pub fn begin_file(&self, path: &Path) -> io::Result<PendingFile> {
        let name = self.temporary(path)?;
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let file = fcntl::openat(&name.folder, name.name.as_str(), flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into();
        Ok(PendingFile { file, name })
    }

    /// Opens a regular file for reading.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let (folder, name) = self.parent(path, false)?;
        let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        let file = File::from(fcntl::openat(&folder, name, flags, Mode::empty())?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
    }

    /// Makes a symbolic link in place of whatever file or link is at `path`. It may point anywhere.
    pub fn symlink(&self, target: &Path, path: &Path) -> io::Result<()> {
        let link = self.temporary(path)?;
        unistd::symlinkat(target, &link.folder, link.name.as_str())?;
        link.persist()
    }

    pub(crate) fn hard_link(&self, existing: &Path, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(existing, false)?;
        let link = self.temporary(path)?;
        unistd::linkat(&folder, name, &link.folder, OsStr::new(&link.name), AtFlags::empty())?;
        // Renaming onto another name of the same file leaves both names, so the drop still has to remove ours.
        link.rename()
    }

    /// Replaces a file or link at `to`.
    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let ((from_folder, from), (to_folder, to)) = (self.parent(from, false)?, self.parent(to, false)?);
        Ok(fcntl::renameat(&from_folder, from, &to_folder, to)?)
    }

    /// Removes a file or link.
    pub fn remove_file(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(path, false)?;
        Ok(unistd::unlinkat(&folder, name, UnlinkatFlags::NoRemoveDir)?)
    }

    /// Removes an empty folder.
    pub fn remove_folder(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(path, false)?;
        Ok(unistd::unlinkat(&folder, name, UnlinkatFlags::RemoveDir)?)
    }

    fn temporary(&self, path: &Path) -> io::Result<Temporary> {
        let (folder, destination) = self.parent(path, true)?;
        let name = format!("{}{:016x}", Self::TEMPORARY_PREFIX, rand::random::<u64>());
        Ok(Temporary { folder, name, destination: destination.into(), persisted: false })
    }

    /// Opens the folder that holds `path`, or makes it, and gives the last name.
    pub fn parent<'a>(&self, path: &'a Path, make: bool) -> io::Result<(OwnedFd, &'a OsStr)> {
        let names = names(path)?;
        let (name, folders) = names.split_last().ok_or_else(|| invalid("the path is empty"))?;
        Ok((self.walk(folders, make)?, name))
    }

    fn walk(&self, names: &[&OsStr], make: bool) -> io::Result<OwnedFd> {
        let mut folder = self.0.try_clone()?;
        for &name in names {
            let open = || fcntl::openat(&folder, name, FOLDER | OFlag::O_NOFOLLOW, Mode::empty());
            let opened = match open() {
                Err(Errno::ENOENT) if make => match stat::mkdirat(&folder, name, Mode::from_bits_truncate(0o777)) {
                    Ok(()) | Err(Errno::EEXIST) => open(),
                    Err(error) => Err(error),
                },
                opened => opened,
            };
            folder = opened.map_err(|error| match error {
                Errno::ENOTDIR | Errno::ELOOP => io::Error::new(
                    io::ErrorKind::NotADirectory,
                    format!("{} is a file or a link, not a folder", name.display()),
                ),
                error => error.into(),
            })?;
        }
        Ok(folder)
    }
}

impl PendingFile {
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Gives the file its mode and its name.
    pub fn persist(self, mode: u32) -> io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        self.name.persist()
    }
}

impl Temporary {
    fn rename(&self) -> io::Result<()> {
        Ok(fcntl::renameat(&self.folder, self.name.as_str(), &self.folder, self.destination.as_os_str())?)
    }

    fn persist(mut self) -> io::Result<()> {
        self.rename()?;
        self.persisted = true;
        Ok(())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if !self.persisted {
            let _ = unistd::unlinkat(&self.folder, self.name.as_str(), UnlinkatFlags::NoRemoveDir);
        }
    }
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

/// The names along a path that stays inside.
pub(crate) fn names(path: &Path) -> io::Result<Vec<&OsStr>> {
    path.components()
        .filter(|component| *component != Component::CurDir)
        .map(|component| match component {
            Component::Normal(name) => Ok(name),
            _ => Err(invalid("the path leads outside the folder")),
        })
        .collect()
}
