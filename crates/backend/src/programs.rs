//! Runs the host's programs for a backend. Everything here blocks.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{MemfdFlags, memfd_create},
    process::{Pid, PidfdFlags, pidfd_open},
};
use sandtree_common::{Error, Result, TimeScale};

const FORMAT_LIMIT: Duration = Duration::from_secs(60);

/// Kills a child that has not ended in time.
pub fn wait_within(child: &mut Child, limit: Duration) -> io::Result<ExitStatus> {
    let (process, timeout) = (pidfd_open(Pid::from_child(child), PidfdFlags::empty())?, limit.try_into().ok());
    if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], timeout.as_ref()))? == 1 {
        return child.wait();
    }
    child.kill().and_then(|()| child.wait())?;
    Err(io::Error::new(io::ErrorKind::TimedOut, format!("it did not finish within {} s", limit.as_secs())))
}

/// Fails with what the program said, unless its exit code is at most `highest_code`.
pub fn run_program(command: &mut Command, highest_code: i32, limit: Duration) -> Result<()> {
    let name = command.get_program().display().to_string();
    let mut said = File::from(memfd_create("output", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    let child = command.stdin(Stdio::null()).stdout(said.try_clone()?).stderr(said.try_clone()?).spawn();
    let status = child.and_then(|mut child| wait_within(&mut child, limit));
    let status = status.map_err(|error| Error::from(error).context(format!("could not run {name}")))?;
    if status.code().is_some_and(|code| code <= highest_code) {
        return Ok(());
    }
    let mut text = Vec::new();
    said.rewind().and_then(|()| said.take(4096).read_to_end(&mut text))?;
    Err(Error::internal(format!("{name} failed: {}", String::from_utf8_lossy(&text).trim())))
}

/// Makes a sparse file that holds an empty ext4 file system.
pub fn format_disk(path: &Path, bytes: u64, time_scale: TimeScale) -> Result<()> {
    File::create(path)?.set_len(bytes)?;
    let mut mkfs = Command::new("mkfs.ext4");
    // The file is one hole, so nothing needs zeroing. Package folders need many inodes.
    mkfs.args(["-q", "-F", "-m", "0", "-b", "4096", "-I", "256", "-i", "8192", "-E", "lazy_journal_init=1"]);
    run_program(mkfs.arg(path), 0, time_scale.scale(FORMAT_LIMIT))
}
