//! A container's first process, the guest agent. It is not our child, and is held by a pidfd so that its number can't be
//! reused under us.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::{FileTypeExt, OpenOptionsExt},
    },
    path::PathBuf,
    time::Duration,
};

use nix::{
    sched::{CloneFlags, setns},
    time::{ClockId, clock_gettime},
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sandtree_common::on_own_thread;
use tokio::io::{Interest, unix::AsyncFd};

use crate::cgroups::Cgroups;

/// The numbers on a line of `/proc/PID/status`.
pub fn status_numbers(status: &str, name: &str) -> Vec<i32> {
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default();
    line.split_whitespace().filter_map(|number| number.parse().ok()).collect()
}

pub fn status(pid: i32) -> String {
    // A process chooses its name, which need not be text.
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).unwrap_or_default()).into_owned()
}

/// The id that a process has in its container. None for a process of the host.
pub fn inner_pid(pid: i32) -> Option<i32> {
    status_numbers(&status(pid), "NSpid").get(1).copied()
}

/// How long the host has been up.
pub fn host_uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default()
}

#[derive(Debug)]
pub struct Init {
    pub pid: i32,
    fd: OwnedFd,
}

impl Init {
    pub fn open(pid: i32) -> io::Result<Self> {
        let fd = pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?, PidfdFlags::empty())?;
        Ok(Self { pid, fd })
    }

    pub fn find(cgroups: &Cgroups) -> Option<Self> {
        Self::open(cgroups.pids().into_iter().find(|&pid| inner_pid(pid) == Some(1))?).ok()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// Does `work` on a thread that has entered one of its namespaces, and that ends with the work.
    pub fn within<T: Send>(&self, kind: CloneFlags, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        on_own_thread(|| setns(self.fd.as_fd(), kind).map_err(io::Error::from).and_then(|()| work()))
    }

    /// What the container's clock of time since boot says.
    pub fn uptime(&self) -> io::Result<Duration> {
        let offsets = fs::read_to_string(self.path("timens_offsets"))?;
        let line = offsets.lines().find_map(|line| line.strip_prefix("boottime")).unwrap_or_default();
        let [seconds, nanos] = line.split_whitespace().filter_map(|it| it.parse::<i64>().ok()).collect::<Vec<_>>()[..]
        else {
            return Err(io::Error::other("the kernel lists no offset of its clock"));
        };
        let ahead = host_uptime() + Duration::from_nanos(nanos.unsigned_abs());
        let offset = Duration::from_secs(seconds.unsigned_abs());
        Ok(if seconds < 0 { ahead.saturating_sub(offset) } else { ahead + offset })
    }

    /// The other end of its standard error, or nothing if the container has put something else there.
    pub fn reopen_console(&self) -> Option<File> {
        let found = File::options().read(true).custom_flags(libc::O_PATH).open(self.path("fd/2")).ok()?;
        found.metadata().ok().filter(|it| it.file_type().is_fifo())?;
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(format!("/proc/self/fd/{}", found.as_raw_fd()))
            .ok()
    }

    /// Safe to cancel.
    pub async fn ended(&self) {
        let watch = |fd: OwnedFd| {
            // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
            Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
        };
        loop {
            if let Ok(process) = self.fd.try_clone().and_then(watch)
                && process.readable().await.is_ok()
            {
                return;
            }
            // The host is out of descriptors.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
