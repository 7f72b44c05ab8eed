//! Our standard input, on its way to a command.

use std::{
    fmt,
    future::pending,
    io::{self, Read},
    os::fd::AsFd,
    thread,
};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sandtree_client::{Command, ErrorReason, proto::MAX_CHUNK_BYTES};
use tokio::sync::{mpsc, oneshot};

const READ_BYTES: usize = 64 << 10;
/// Reads that wait for the call before them to end. They then go together, since each call has its price.
const QUEUED_READS: usize = MAX_CHUNK_BYTES / READ_BYTES;
/// A terminal's reads are single keys, and `~.` must be seen even if the guest takes none of them.
const QUEUED_KEYS: usize = 4096;

/// Marks an error after which the command still runs, with part of its input missing.
#[derive(Debug)]
pub struct SendFailed;

impl fmt::Display for SendFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("can't send standard input to the command")
    }
}

/// Sends all of the input, then closes it. Returns only on an error or, if `from_keyboard`, when the user types `~.`.
pub async fn forward(command: &Command, from_keyboard: bool) -> Result<()> {
    let (sender, receiver) = mpsc::channel(if from_keyboard { QUEUED_KEYS } else { QUEUED_READS });
    let (escape, escaped) = oneshot::channel();
    // A plain thread, because a read can't be cancelled and must not keep the process alive.
    thread::Builder::new().spawn(move || {
        if read(&sender, from_keyboard.then(Escape::default)) {
            let _ = escape.send(());
            // Hanging up would close the command's input, and `~.` may be only a detach.
            std::mem::forget(sender);
        }
    })?;
    let send = async {
        if let Err(error) = send(command, receiver).await {
            // A command that closed its input, ended or was rolled back has more to say on its output.
            let refused = failure_is_refusal(&error) || command.info().await.is_ok_and(|info| info.result.is_some());
            if !refused {
                return Err(error).context(SendFailed);
            }
        }
        pending().await
    };
    tokio::select! {
        Ok(()) = escaped => Ok(()),
        failed = send => failed,
    }
}

fn failure_is_refusal(error: &anyhow::Error) -> bool {
    use ErrorReason::{EpochEnded, InputClosed, SandboxFailed, SandboxNotFound};
    matches!(crate::failure::reason(error), InputClosed | EpochEnded | SandboxFailed | SandboxNotFound)
}

async fn send(command: &Command, mut receiver: mpsc::Receiver<io::Result<Vec<u8>>>) -> Result<()> {
    let mut reads = Vec::new();
    while receiver.recv_many(&mut reads, QUEUED_KEYS).await > 0 {
        command.write_input(reads.drain(..).collect::<io::Result<Vec<_>>>()?.concat()).await?;
    }
    Ok(command.close_input().await?)
}

/// Says whether it stopped at the escape sequence.
fn read(sender: &mpsc::Sender<io::Result<Vec<u8>>>, mut escape: Option<Escape>) -> bool {
    let (mut stdin, mut buffer) = (io::stdin(), vec![0; READ_BYTES]);
    loop {
        let data = match (stdin.read(&mut buffer), &mut escape) {
            (Ok(0), _) => return false,
            (Ok(count), None) => Ok(buffer[..count].to_vec()),
            (Ok(count), Some(escape)) => match escape.filter(&buffer[..count]) {
                Some(keys) => Ok(keys),
                None => return true,
            },
            (Err(error), _) if error.kind() == io::ErrorKind::Interrupted => continue,
            (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                continue;
            }
            (Err(error), _) => Err(error),
        };
        let failed = data.is_err();
        if sender.blocking_send(data).is_err() || failed {
            return false;
        }
    }
}

/// Watches for `~.` at the start of a line, as ssh does. `~~` sends one `~`.
#[derive(Clone, Copy, Default)]
enum Escape {
    #[default]
    LineStart,
    Tilde,
    MidLine,
}

impl Escape {
    /// The keys to send, or `None` at the sequence.
    fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut keys = Vec::with_capacity(typed.len());
        for &key in typed {
            match (*self, key) {
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, b'.') => return None,
                (Self::Tilde, key) if key != b'~' => keys.extend([b'~', key]),
                _ => keys.push(key),
            }
            *self = if matches!(key, b'\r' | b'\n') { Self::LineStart } else { Self::MidLine };
        }
        Some(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn type_slowly(text: &str) -> Option<String> {
        let mut escape = Escape::default();
        text.bytes().map(|key| escape.filter(&[key]).map(|keys| String::from_utf8(keys).unwrap())).collect()
    }

    #[test]
    fn only_a_tilde_and_a_dot_at_the_start_of_a_line_escape() {
        assert_eq!(type_slowly("ls\r~."), None);
        assert_eq!(type_slowly("cd ~.\r~/bin\r~~.").unwrap(), "cd ~.\r~/bin\r~.");
    }
}
