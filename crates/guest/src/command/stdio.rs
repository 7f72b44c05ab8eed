//! The agent's ends of a command's pipes or terminal, and the moving of bytes between them and the task.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
};

use tokio::io::{Interest, unix::AsyncFd};

use super::terminal;
use crate::{
    sys::{register, set_nonblocking},
    task::{STDERR, STDOUT, Task},
    users::User,
};

/// More than a terminal can hold. Unlike a pipe, it can't say how much is waiting.
const TERMINAL_BYTES: u64 = 128 << 10;

type AsyncEnd = AsyncFd<OwnedFd>;

pub struct Stdio {
    /// A pipe, or a copy of the terminal's master.
    pub input: Option<AsyncEnd>,
    pub outputs: Outputs,
}

pub enum Outputs {
    Pipes([AsyncEnd; 2]),
    Terminal(AsyncEnd),
}

/// The command's ends.
pub struct ChildEnds {
    pub stdio: [RawFd; 3],
    _owned: Vec<OwnedFd>,
}

impl Stdio {
    /// The ends belong to `user`, who could not otherwise open `/dev/stdout`.
    pub fn open(task: &Task, user: &User, null: &OwnedFd) -> io::Result<(Self, ChildEnds)> {
        let (size, no_input) = task.read(|s| (s.terminal, s.input.is_closed() && s.input.held().is_empty()));
        if let Some(size) = size {
            let (master, slave) = terminal::open(size)?;
            std::os::unix::fs::fchown(&slave, Some(user.uid), None)?;
            let input = Some(register(master.try_clone()?, Interest::WRITABLE)?);
            let outputs = Outputs::Terminal(register(master, Interest::READABLE)?);
            return Ok((Self { input, outputs }, ChildEnds { stdio: [slave.as_raw_fd(); 3], _owned: vec![slave] }));
        }
        let mut owned = Vec::new();
        let mut pipe = |interest: Interest| -> io::Result<(AsyncEnd, RawFd)> {
            let (reader, writer) = io::pipe()?;
            let (reader, writer) = (OwnedFd::from(reader), OwnedFd::from(writer));
            let (ours, theirs) = if interest.is_readable() { (reader, writer) } else { (writer, reader) };
            if user.uid != 0 {
                std::os::unix::fs::fchown(&theirs, Some(user.uid), Some(user.gid))?;
            }
            set_nonblocking(&ours)?;
            let fd = theirs.as_raw_fd();
            owned.push(theirs);
            Ok((register(ours, interest)?, fd))
        };
        let (input, stdin) = if no_input { None } else { Some(pipe(Interest::WRITABLE)?) }.unzip();
        let (stdout, stderr) = (pipe(Interest::READABLE)?, pipe(Interest::READABLE)?);
        let stdio = [stdin.unwrap_or(null.as_raw_fd()), stdout.1, stderr.1];
        Ok((Self { input, outputs: Outputs::Pipes([stdout.0, stderr.0]) }, ChildEnds { stdio, _owned: owned }))
    }
}

impl Outputs {
    pub fn terminal(&self) -> Option<&OwnedFd> {
        match self {
            Self::Terminal(master) => Some(master.get_ref()),
            Self::Pipes(_) => None,
        }
    }

    fn ends(&self) -> &[AsyncEnd] {
        match self {
            Self::Pipes(pipes) => pipes,
            Self::Terminal(master) => std::slice::from_ref(master),
        }
    }

    /// Moves output to the task while that has capacity. Safe to cancel.
    pub async fn pump(&self, task: &Task) {
        let pump = async |stream: usize| {
            let Some(end) = self.ends().get(stream) else { return };
            loop {
                task.until(|state| state.outputs[stream].has_capacity()).await;
                let read = end.async_io(Interest::READABLE, |fd| task.update(|s| s.outputs[stream].read_from(fd)));
                if !matches!(read.await, Ok(1..)) {
                    return;
                }
            }
        };
        tokio::join!(pump(STDOUT), pump(STDERR));
    }

    /// Takes what is waiting now, even past the capacity. A child that keeps printing can't prolong this.
    pub fn drain(&self, task: &Task) {
        for (stream, end) in self.ends().iter().enumerate() {
            let mut left = match self {
                Self::Pipes(_) => rustix::io::ioctl_fionread(end).unwrap_or(0),
                Self::Terminal(_) => TERMINAL_BYTES,
            };
            while left > 0
                && let Ok(count @ 1..) = task.update(|state| state.outputs[stream].read_from(end))
            {
                left = left.saturating_sub(count as u64);
            }
        }
    }

    /// Reads to the end, so that what a command left in the background neither blocks nor gets SIGPIPE.
    pub async fn discard(&self) {
        let discard = async |stream: usize| {
            let Some(end) = self.ends().get(stream) else { return };
            let read = |fd: &OwnedFd| {
                let mut bin = Vec::<u8>::with_capacity(16 << 10);
                Ok(rustix::io::read(fd, rustix::buffer::spare_capacity(&mut bin))?)
            };
            while let Ok(1..) = end.async_io(Interest::READABLE, read).await {
                tokio::task::yield_now().await;
            }
        };
        tokio::join!(discard(STDOUT), discard(STDERR));
    }
}

/// Moves the task's input to the command, then closes it. Fails if the command has closed its end.
pub async fn feed(end: AsyncEnd, task: &Task, is_terminal: bool) -> io::Result<()> {
    let mut mid_line = false;
    loop {
        task.until(|state| !state.input.held().is_empty() || state.input.is_closed()).await;
        if task.read(|state| state.input.held().is_empty()) {
            break;
        }
        let write = |fd: &OwnedFd| {
            task.update(|state| {
                let count = rustix::io::write(fd, state.input.held())?;
                mid_line = !matches!(state.input.held()[..count].last(), Some(b'\n' | b'\r'));
                state.input.consume(count);
                Ok(())
            })
        };
        end.async_io(Interest::WRITABLE, write).await?;
    }
    if is_terminal {
        for key in terminal::end_of_file(end.get_ref(), mid_line)? {
            end.async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd.as_fd(), &[key])?)).await?;
        }
    }
    Ok(())
}
