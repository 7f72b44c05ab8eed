//! A Firecracker process, held by a pidfd so that its number can't be reused under us.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd},
    sync::OnceLock,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::wait::{Id, WaitPidFlag, WaitStatus, waitid},
    unistd::Pid,
};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal};
use tokio::io::{Interest, unix::AsyncFd};

/// How a Firecracker process ended.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Ending {
    #[error("the guest panicked or rebooted")]
    GuestReset,
    /// Firecracker failed, or was killed.
    #[error("{0}")]
    Host(String),
    /// An adopted process is not our child, so its exit status went elsewhere.
    #[error("the guest panicked or rebooted, or Firecracker was killed")]
    Unknown,
}

#[derive(Debug)]
pub struct Process {
    pub pid: Pid,
    fd: AsyncFd<OwnedFd>,
    ending: OnceLock<Ending>,
}

impl Process {
    pub fn open(pid: Pid) -> io::Result<Self> {
        let fd = pidfd_open(
            rustix::process::Pid::from_raw(pid.as_raw()).ok_or(io::ErrorKind::InvalidInput)?,
            PidfdFlags::empty(),
        )?;
        // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE)? };
        Ok(Self { pid, fd, ending: OnceLock::new() })
    }

    /// Duplicates one of the process's descriptors.
    pub fn take_descriptor(&self, number: RawFd) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(self, number, PidfdGetfdFlags::empty())?)
    }

    /// Kills the process. `why` is what [`Self::ended`] says, unless it had ended before.
    pub fn kill(&self, why: String) {
        self.ending.get_or_init(|| Ending::Host(why));
        // This fails only for a process that has ended already.
        let _ = pidfd_send_signal(self, Signal::KILL);
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// Waits for the end, and says how it came.
    pub async fn ended(&self) -> Ending {
        // This fails only when the runtime is shutting down, and the process is then no longer ours to watch.
        if self.fd.readable().await.is_err() {
            std::future::pending::<()>().await;
        }
        let how = match self.reap() {
            Ok(WaitStatus::Exited(_, 0)) => Ending::GuestReset,
            Ok(WaitStatus::Exited(_, code)) => Ending::Host(format!("Firecracker exited with status {code}")),
            Ok(WaitStatus::Signaled(_, signal, _)) => Ending::Host(format!("Firecracker was killed by {signal}")),
            _ => Ending::Unknown,
        };
        self.ending.get_or_init(|| how).clone()
    }

    fn reap(&self) -> nix::Result<WaitStatus> {
        waitid(Id::PIDFd(self.as_fd()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG)
    }
}

impl AsFd for Process {
    /// Readable once the process has ended.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.get_ref().as_fd()
    }
}
