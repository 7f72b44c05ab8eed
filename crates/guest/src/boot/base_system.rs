//! What programs expect of any Linux, whatever the image brings. Runs inside the new root.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use nix::{
    mount::MsFlags,
    sys::resource::{RLIM_INFINITY, Resource, setrlimit},
};
use rustix::fs::OFlags;

use super::mount;
use crate::{
    failure::log,
    sys::{self, Context},
};

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub fn set_up() -> io::Result<()> {
    let data = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    let kernel = data | MsFlags::MS_NOEXEC;
    mount("proc", "/proc", "proc", kernel, "")?;
    mount("sysfs", "/sys", "sysfs", kernel, "")?;
    // `favordynmods` saves an RCU grace period each time a process changes cgroup. Linux 6.0 brought it.
    mount("cgroup2", CGROUP_ROOT, "cgroup2", kernel, "favordynmods")
        .or_else(|_| mount("cgroup2", CGROUP_ROOT, "cgroup2", kernel, ""))?;
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "mode=755")?;
    mount("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", data, "mode=1777")?;
    log_failure(mount("mqueue", "/dev/mqueue", "mqueue", kernel, ""));
    set_up_devices()?;

    // Otherwise /run is a folder like any other, as it is under Docker.
    let fstab =
        sys::open_regular(Path::new("/etc/fstab"), OFlags::RDONLY).and_then(|it| sys::read_start(&it, 64 << 10));
    let is_for_run = |line: &str| line.split_whitespace().take(3).eq(["tmpfs", "/run", "tmpfs"]);
    if String::from_utf8_lossy(&fstab.unwrap_or_default()).lines().any(is_for_run) {
        // Packages make their folders in /run when they are installed, and nothing here would make them again.
        let mut folders = Vec::new();
        find_folders(Path::new("/run"), 3, &mut folders);
        mount("tmpfs", "/run", "tmpfs", data, "mode=755,size=20%")?;
        for (path, metadata) in folders {
            log_failure(ensure_folder(&path, metadata.mode()));
            log_failure(std::os::unix::fs::chown(&path, Some(metadata.uid()), Some(metadata.gid())));
        }
    }
    // These can fail on a used disk that is full, which must still boot.
    for (path, mode) in [("/run", 0o755), ("/run/lock", 0o1777), ("/tmp", 0o1777), ("/etc", 0o755), ("/root", 0o700)] {
        log_failure(ensure_folder(Path::new(path), mode));
    }

    // Commands inherit these. Cgroups limit processes, so one command's fork bomb doesn't stop its user's others.
    setrlimit(Resource::RLIMIT_NOFILE, 8192, 524_288).context("raise the limit on open files")?;
    setrlimit(Resource::RLIMIT_NPROC, RLIM_INFINITY, RLIM_INFINITY).context("raise the limit on processes")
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

fn ensure_folder(path: &Path, mode: u32) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))).context(path.display()),
    }
}

/// Parents come before their children.
fn find_folders(folder: &Path, depth: u32, found: &mut Vec<(PathBuf, fs::Metadata)>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if let Ok(metadata) = entry.metadata()
            && metadata.is_dir()
        {
            found.push((entry.path(), metadata));
            if depth > 1 {
                find_folders(&entry.path(), depth - 1, found);
            }
        }
    }
}
