//! The mounts that the baselines make. All are in the benchmark's own mount namespace.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use nix::{
    NixPath,
    errno::Errno,
    libc,
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
};

nix::ioctl_readwrite!(freeze, b'X', 119, libc::c_int);
nix::ioctl_readwrite!(thaw, b'X', 120, libc::c_int);

/// It is unmounted when it is dropped.
pub struct Mount(pub PathBuf);

impl Mount {
    /// Makes `target` if need be.
    pub fn new(kind: &str, source: &Path, target: &Path, flags: MsFlags, options: &str) -> Result<Self> {
        fs::create_dir_all(target)?;
        mount(Some(source), target, Some(kind), flags, Some(options))
            .with_context(|| format!("can't mount {} on {}", source.display(), target.display()))?;
        Ok(Self(target.into()))
    }

    pub fn tmpfs(target: &Path, mode: &str) -> Result<Self> {
        Self::new("tmpfs", "tmpfs".as_ref(), target, MsFlags::empty(), &format!("mode={mode}"))
    }

    pub fn bind(source: &Path, target: &Path) -> Result<Self> {
        Self::new("", source, target, MsFlags::MS_BIND, "")
    }

    /// A copy whose files have the ids of the user namespace `ids`.
    pub fn mapped(&self, ids: &File, target: &Path) -> Result<Self> {
        fs::create_dir(target)?;
        let flags = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC;
        // SAFETY: the path is a C string.
        let open =
            |path: &std::ffi::CStr| unsafe { libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, path.as_ptr(), flags) };
        let fd = Errno::result(self.0.with_nix_path(open)?)?.try_into()?;
        // SAFETY: nothing else owns the new descriptor.
        let _copy = unsafe { OwnedFd::from_raw_fd(fd) };
        let userns_fd = ids.as_raw_fd().try_into()?;
        let idmap = libc::mount_attr { attr_set: libc::MOUNT_ATTR_IDMAP, attr_clr: 0, propagation: 0, userns_fd };
        let (empty, size) = (c"".as_ptr(), size_of_val(&idmap));
        // SAFETY: the pointers are to a C string and a whole `mount_attr`.
        let set =
            unsafe { libc::syscall(libc::SYS_mount_setattr, fd, empty, libc::AT_EMPTY_PATH, &raw const idmap, size) };
        Errno::result(set).context("can't map a mount's ids")?;
        // SAFETY: both paths are C strings.
        Errno::result(target.with_nix_path(|path| unsafe {
            libc::syscall(libc::SYS_move_mount, fd, empty, libc::AT_FDCWD, path.as_ptr(), libc::MOVE_MOUNT_F_EMPTY_PATH)
        })?)?;
        Ok(Self(target.into()))
    }

    pub fn while_frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let root = File::open(&self.0)?;
        // SAFETY: the descriptor is open, and the kernel ignores the argument.
        unsafe { freeze(root.as_raw_fd(), &mut 0) }?;
        let done = work();
        // SAFETY: as above.
        unsafe { thaw(root.as_raw_fd(), &mut 0) }?;
        done
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // At worst it goes with the namespace.
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

/// `map` is as in `/proc/PID/uid_map`.
pub fn user_namespace(map: &str) -> Result<File> {
    let mut holder = Command::new("cat");
    // SAFETY: the closure makes one system call.
    unsafe { holder.pre_exec(|| unshare(CloneFlags::CLONE_NEWUSER).map_err(io::Error::from)) };
    let mut holder = holder.stdin(Stdio::piped()).spawn().context("can't make a user namespace")?;
    let file = |name: &str| format!("/proc/{}/{name}", holder.id());
    let mapped = ["uid_map", "gid_map"].into_iter().try_for_each(|name| fs::write(file(name), map));
    let namespace = mapped.and_then(|()| File::open(file("ns/user")));
    // This closes its input.
    holder.wait()?;
    Ok(namespace?)
}
