//! The mount namespace in which crun and CRIU run. A container's root is put together there, so the host's mount table
//! doesn't grow by it, and nothing needs unmounting: the namespace ends with the program.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command},
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::stat::{Mode, umask},
    unistd::setsid,
};
use sandtree_common::{Result, Step, on_own_thread};

use crate::{
    host::Host,
    programs::{self, Programs},
};

/// A new tmpfs for each program. Unlike the store, a container's root user can reach it.
const STAGE: &str = "/run/stage";
const NONE: Option<&str> = None;

/// Proof that this thread is in such a namespace.
pub struct Stage(());

pub fn path(name: &str) -> PathBuf {
    Path::new(STAGE).join(name)
}

pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)?)
}

pub fn bind_read_only(source: &Path, target: &Path) -> io::Result<()> {
    bind(source, target)?;
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    Ok(mount(NONE, target, NONE, flags, NONE)?)
}

impl Stage {
    /// Runs `work` on a thread of its own, in a new namespace.
    pub fn enter<T: Send>(host: &Host, programs: &Programs, work: impl FnOnce(Self) -> Result<T> + Send) -> Result<T> {
        let set_up = || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            umask(Mode::from_bits_truncate(0o022));
            mount(NONE, "/", NONE, MsFlags::MS_PRIVATE | MsFlags::MS_REC, NONE)?;
            bind(&host.shared(), Path::new("/run"))?;
            mount(
                Some("tmpfs"),
                STAGE,
                Some("tmpfs"),
                MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
                Some("mode=755,size=16m,nr_inodes=4096"),
            )?;
            bind_read_only(&programs.tools.folder, &path("tools"))
        };
        on_own_thread(|| set_up().step("make a mount namespace").and_then(|()| work(Self(()))))
    }

    /// `program` is `crun` or `criu`.
    pub fn command(&self, program: &str) -> Command {
        let mut command = programs::command(&path("tools"), program);
        // CRIU looks for programs of the host, none of which it needs here.
        command.env("PATH", STAGE).current_dir(STAGE);
        command
    }

    /// The program has `inherited` as its descriptors from 3 on, and joins the cgroups of `entrances`.
    pub fn spawn(
        self,
        mut command: Command,
        inherited: &[BorrowedFd<'_>],
        mut entrances: Vec<File>,
    ) -> io::Result<Child> {
        // Both programs make folders there. Last, since the store may be below it.
        fs::create_dir(path("tmp")).and_then(|()| bind(&path("tmp"), Path::new("/tmp")))?;
        // Above the numbers that they are to get.
        let copy = |fd: &BorrowedFd<'_>| rustix::io::fcntl_dupfd_cloexec(fd.as_fd(), 64);
        let copies: Vec<OwnedFd> = inherited.iter().map(copy).collect::<Result<_, _>>()?;
        let prepare = move || {
            setsid()?;
            entrances.iter_mut().try_for_each(|entrance| entrance.write_all(b"0"))?;
            for (number, fd) in (3..).zip(&copies) {
                // SAFETY: it takes only numbers, and what it replaces would be closed by the exec.
                nix::errno::Errno::result(unsafe { libc::dup2(fd.as_raw_fd(), number) })?;
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls, on values that were allocated before the fork.
        unsafe { command.pre_exec(prepare) }.spawn()
    }
}
