//! Where one VM's files are.
//!
//! ```text
//! jails/firecracker/ID/root/   the chroot, on the store's file system so that files can be linked and cloned in
//! run/ID/                      on a tmpfs: the console's FIFO, and the pager's regions
//! run/ID/io/                   the sockets and snapshot files; only the VM sees it mounted, as /io
//! ```

use sandtree_common::ignore_missing;
use std::{
    fs::{self, File, OpenOptions},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            fs::{OpenOptionsExt, lchown},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
};

use tokio::net::UnixStream;

// A snapshot reopens its drives at their saved paths, so these never change.
pub const IMAGE: &str = "image";
pub const DISK: &str = "disk";
pub const MEMORY: &str = "memory";
/// In the `io` folder: the pages that have changed since the last stored snapshot.
pub const DIFF: &str = "memory.diff";

/// The path of a file in the `io` folder, as Firecracker sees it.
pub fn inside(name: &str) -> PathBuf {
    Path::new("/io").join(name)
}

/// The `io` folder, which Firecracker can write to.
#[derive(Debug)]
pub struct IoFolder {
    folder: File,
    uid: u32,
}

impl IoFolder {
    pub fn open(path: &Path, uid: u32) -> io::Result<Self> {
        Ok(Self { folder: File::open(path)?, uid })
    }

    /// A path that fits a socket address, however long the data folder's is.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.folder.as_raw_fd()).into()
    }

    pub fn create(&self, name: &str) -> io::Result<File> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.path(name))?;
        std::os::unix::fs::fchown(&file, Some(self.uid), Some(self.uid))?;
        Ok(file)
    }

    pub fn listen(&self, name: &str) -> io::Result<UnixListener> {
        let path = self.path(name);
        ignore_missing(fs::remove_file(&path))?;
        let listener = UnixListener::bind(&path)?;
        lchown(&path, Some(self.uid), Some(self.uid))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        // Connecting through a descriptor of the name itself fails if Firecracker made it a link.
        let socket =
            OpenOptions::new().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(self.path(name))?;
        if socket.metadata()?.is_symlink() {
            return Err(io::Error::other(format!("{name} is a link")));
        }
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }
}

/// Opens a file that Firecracker could have replaced with a link, a FIFO or a device.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let file =
        OpenOptions::new().read(true).write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[tokio::test]
    async fn sockets_work_under_a_long_path_and_links_to_them_do_not() {
        let temp = tempfile::tempdir().unwrap();
        let long = temp.path().join("x".repeat(200));
        fs::create_dir(&long).unwrap();
        let io = IoFolder::open(&long, nix::unistd::getuid().as_raw()).unwrap();
        let _listener = UnixListener::bind(io.path("real")).unwrap();
        symlink("real", long.join("link")).unwrap();
        assert!(io.connect("real").await.is_ok());
        assert!(io.connect("link").await.is_err());
    }

    #[test]
    fn only_regular_files_open() {
        let temp = tempfile::tempdir().unwrap();
        let path = |name: &str| temp.path().join(name);
        fs::write(path("file"), "").unwrap();
        symlink("file", path("link")).unwrap();
        nix::unistd::mkfifo(&path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(open_regular(&path("file")).is_ok());
        assert!(open_regular(&path("link")).is_err());
        assert!(open_regular(&path("fifo")).is_err());
    }
}
