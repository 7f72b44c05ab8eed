//! Finds a process again from a file, without ever mistaking another for it.

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::Signal,
};

use crate::home::write_private;

/// A process that was alive when it was looked up.
pub(crate) struct Process(OwnedFd);

/// Pids are reused, but never within one clock tick of one boot.
fn identity(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let start_time = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?;
    Some(format!("{pid} {start_time} {}", fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?))
}

impl Process {
    pub fn record(file: &Path, pid: u32) -> Result<()> {
        write_private(file, identity(pid).with_context(|| format!("process {pid} is not in /proc"))?.as_bytes())
    }

    pub fn recorded(file: &Path) -> Option<Self> {
        let record = fs::read_to_string(file).ok()?;
        let pid: u32 = record.split(' ').next()?.parse().ok()?;
        // SAFETY: pidfd_open takes no pointers.
        let fd = i32::try_from(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }).ok().filter(|fd| *fd >= 0)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let process = Self(unsafe { OwnedFd::from_raw_fd(fd) });
        // Compared after opening, so that the descriptor is known to be of this very process.
        (identity(pid)? == record && !process.ends_within(Duration::ZERO)).then_some(process)
    }

    /// A process that has ended meanwhile is no error.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the call accepts a null pointer.
        let result =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal as i32, no_info, 0) };
        let error = io::Error::last_os_error();
        if result == 0 || error.raw_os_error() == Some(libc::ESRCH) { Ok(()) } else { Err(error) }
    }

    pub fn ends_within(&self, deadline: Duration) -> bool {
        let timeout = PollTimeout::try_from(deadline).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }

    pub fn kill(&self) -> Result<()> {
        self.signal(Signal::SIGKILL)?;
        ensure!(self.ends_within(Duration::from_secs(120)), "a process is still there two minutes after SIGKILL");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_process_that_was_recorded_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let (file, stale) = (folder.path().join("pid"), folder.path().join("stale"));
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        Process::record(&file, child.id()).unwrap();

        // The same pid, with another start time.
        fs::write(&stale, fs::read_to_string(&file).unwrap().replacen(' ', " 1", 1)).unwrap();
        assert!(Process::recorded(&stale).is_none());

        Process::recorded(&file).unwrap().kill().unwrap();
        assert!(Process::recorded(&file).is_none(), "a zombie counts as gone");
        child.wait().unwrap();
    }
}
