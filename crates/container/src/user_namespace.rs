//! A container's users: 65,536 ids of the host that nothing else has.

use std::{
    ffi::CStr,
    fs::{self, File},
    io,
    time::Duration,
};

use nix::{
    sched::{CloneFlags, clone, setns, unshare},
    sys::wait::{WaitStatus, waitpid},
    time::{ClockId, clock_gettime},
    unistd::Pid,
};
use rustix::fs::{Mode, OFlags};

use crate::init::Init;

pub const IDS: u32 = 1 << 16;

/// Runs `work` in a process that shares our memory, while this thread waits. A thread can't change its user namespace.
/// It may only make system calls. `look` gets the process after it has ended.
fn in_child<T>(
    flags: CloneFlags,
    mut work: impl FnMut() -> io::Result<()>,
    look: impl FnOnce(Pid) -> io::Result<T>,
) -> io::Result<T> {
    let (mut stack, flags) =
        (vec![0; 64 << 10], flags | CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK | CloneFlags::CLONE_FILES);
    let run = Box::new(move || work().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0) as isize);
    // SAFETY: this thread is stopped until the child has ended, and the child's few calls fit its stack.
    let pid = unsafe { clone(run, &mut stack, flags, Some(libc::SIGCHLD)) }?;
    let found = look(pid);
    match waitpid(pid, None)? {
        WaitStatus::Exited(_, 0) => found,
        WaitStatus::Exited(_, errno) => Err(io::Error::from_raw_os_error(errno)),
        other => Err(io::Error::other(format!("a helper process ended as {other:?}"))),
    }
}

fn map_ids(pid: Pid, map: &str) -> io::Result<File> {
    ["uid_map", "gid_map"].into_iter().try_for_each(|file| fs::write(format!("/proc/{pid}/{file}"), map))?;
    File::open(format!("/proc/{pid}/ns/user"))
}

fn write(file: &CStr, value: &str) -> io::Result<()> {
    Ok(rustix::io::write(rustix::fs::open(file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, value.as_bytes())
        .map(drop)?)
}

/// A namespace for id-mapped mounts, through which the ids on an image or a disk are the container's.
pub fn for_mounts(root: u32) -> io::Result<File> {
    // The overlay works on its layers as the host's root, who so needs an id there too.
    in_child(CloneFlags::CLONE_NEWUSER, || Ok(()), |pid| map_ids(pid, &format!("0 {root} {IDS}\n{IDS} 0 1\n")))
}

/// For crun to join. It can't set the clocks of a time namespace that it makes in a user namespace.
#[derive(Debug)]
pub struct Namespaces {
    pub user: File,
    pub time: File,
}

impl Namespaces {
    /// Its clocks of time since boot start from `uptime`.
    pub fn new(root: u32, uptime: Duration) -> io::Result<Self> {
        let offset = |name, clock| {
            let nanos =
                uptime.as_nanos().cast_signed() - Duration::from(clock_gettime(clock)?).as_nanos().cast_signed();
            io::Result::Ok(format!("{name} {} {}\n", nanos.div_euclid(1_000_000_000), nanos.rem_euclid(1_000_000_000)))
        };
        let offsets = offset("monotonic", ClockId::CLOCK_MONOTONIC)? + &offset("boottime", ClockId::CLOCK_BOOTTIME)?;
        let mut time = None;
        let make_time = || {
            unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME))?;
            write(c"/proc/self/timens_offsets", &offsets)?;
            time = Some(rustix::fs::open(c"/proc/self/ns/time_for_children", OFlags::CLOEXEC, Mode::empty())?);
            Ok(())
        };
        let user = in_child(CloneFlags::CLONE_NEWUSER, make_time, |pid| map_ids(pid, &format!("0 {root} {IDS}\n")))?;
        Ok(Self { user, time: time.ok_or(io::ErrorKind::NotFound)?.into() })
    }
}

/// Sets limits that only the host can raise again.
pub fn restrict(init: &Init) -> io::Result<()> {
    // All containers draw on the allowance of the host's root, and one must not use it up.
    let half_of_hosts = |file: &'static CStr| {
        let most: u64 =
            fs::read_to_string(file.to_string_lossy().as_ref())?.trim().parse().map_err(io::Error::other)?;
        io::Result::Ok((file, (most / 2).to_string()))
    };
    let limits = [
        // In a user namespace of its own, a process would have every capability, and reach much more of the kernel.
        (c"/proc/sys/user/max_user_namespaces", "0".into()),
        half_of_hosts(c"/proc/sys/user/max_inotify_instances")?,
        half_of_hosts(c"/proc/sys/user/max_inotify_watches")?,
    ];
    let namespace = File::open(init.path("ns/user"))?;
    let write_all = || {
        setns(&namespace, CloneFlags::CLONE_NEWUSER)?;
        limits.iter().try_for_each(|(file, value)| write(file, value))
    };
    in_child(CloneFlags::empty(), write_all, |_| Ok(()))
}
