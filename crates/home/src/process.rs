//! Finds a process again from a file, without ever mistaking another for it.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

use crate::files::write_private;

/// A process that was alive when it was looked up.
pub struct Process(OwnedFd);

/// Pids are reused, but never within one clock tick of one boot.
fn identity(pid: u32) -> Option<String> {
    let start_time = procfs::process::Process::new(pid.try_into().ok()?).ok()?.stat().ok()?.starttime;
    Some(format!("{pid} {start_time} {}\n", procfs::sys::kernel::random::boot_id().ok()?.trim()))
}

impl Process {
    pub(crate) fn record(file: &Path, pid: u32) -> Result<()> {
        write_private(file, identity(pid).with_context(|| format!("process {pid} is not in /proc"))?.as_bytes())
    }

    pub(crate) fn recorded(file: &Path) -> Option<Self> {
        let record = fs::read_to_string(file).ok()?;
        let pid: u32 = record.split(' ').next()?.parse().ok()?;
        let process = Self(pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?);
        // Compared after opening, so that the descriptor is known to be of this very process.
        (identity(pid)? == record && !process.ends_within(Duration::ZERO)).then_some(process)
    }

    /// A process that has ended meanwhile is no error.
    fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.0, signal) {
            Err(Errno::SRCH) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Sends SIGTERM, and does not wait.
    pub fn terminate(&self) -> io::Result<()> {
        self.signal(Signal::TERM)
    }

    pub fn ends_within(&self, deadline: Duration) -> bool {
        let timeout = PollTimeout::try_from(deadline).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }

    pub fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL)?;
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

    #[test]
    fn a_pid_file_in_the_released_format_is_understood() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let script = r#"echo $0 $(cut -d' ' -f22 /proc/$0/stat) $(cat /proc/sys/kernel/random/boot_id)"#;
        let record = std::process::Command::new("sh").args(["-c", script, &std::process::id().to_string()]).output();
        fs::write(&file, record.unwrap().stdout).unwrap();
        assert!(Process::recorded(file.path()).is_some());
    }
}
