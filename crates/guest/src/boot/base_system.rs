//! What programs expect of any Linux, whatever the image brings. Runs inside the new root.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use nix::{
    mount::MsFlags,
    sys::resource::{RLIM_INFINITY, Resource, setrlimit},
};
use sandtree_rootfs::{Folder, ensure_folder, folders_for_run};

use super::mount;
use crate::{cgroup, failure::log, sys::Context};

/// The soft limit and the hard one.
pub const OPEN_FILES: (u64, u64) = (8192, 524_288);

pub fn set_up() -> io::Result<()> {
    let data = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    let kernel = data | MsFlags::MS_NOEXEC;
    mount("proc", "/proc", "proc", kernel, "")?;
    mount("sysfs", "/sys", "sysfs", kernel, "")?;
    // `favordynmods` saves an RCU grace period each time a process changes cgroup. Linux 6.0 brought it.
    mount("cgroup2", cgroup::ROOT, "cgroup2", kernel, "favordynmods")
        .or_else(|_| mount("cgroup2", cgroup::ROOT, "cgroup2", kernel, ""))?;
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "mode=755")?;
    mount("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", data, "mode=1777")?;
    log_failure(mount("mqueue", "/dev/mqueue", "mqueue", kernel, ""));
    set_up_devices()?;

    if let Some(folders) = folders_for_run() {
        mount("tmpfs", "/run", "tmpfs", data, "mode=755,size=20%")?;
        for Folder { path, mode, uid, gid } in folders {
            let made = ensure_folder(&path, mode).and_then(|()| std::os::unix::fs::chown(&path, Some(uid), Some(gid)));
            log_failure(made.context(path.display()));
        }
    }
    make_folders();

    // Commands inherit these. Cgroups limit processes, so one command's fork bomb doesn't stop its user's others.
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.0, OPEN_FILES.1).context("raise the limit on open files")?;
    setrlimit(Resource::RLIMIT_NPROC, RLIM_INFINITY, RLIM_INFINITY).context("raise the limit on processes")
}

pub fn make_folders() {
    // These can fail on a used disk that is full, which must still boot.
    for (path, mode) in [("/run", 0o755), ("/run/lock", 0o1777), ("/tmp", 0o1777), ("/etc", 0o755), ("/root", 0o700)] {
        log_failure(ensure_folder(Path::new(path), mode).context(path));
    }
}

fn log_failure(result: io::Result<()>) {
    if let Err(error) = result {
        log(error);
    }
}

fn set_up_devices() -> io::Result<()> {
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).context(format_args!("link /dev/{name}"))?;
    }
    for name in ["null", "zero", "full", "random", "urandom", "tty", "ptmx", "fuse", "net/tun"] {
        // Not every kernel has the last two.
        let _ = fs::set_permissions(format!("/dev/{name}"), Permissions::from_mode(0o666));
    }
    Ok(())
}
