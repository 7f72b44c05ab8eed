//! The control channel: a line of JSON each way, over a socket in the home and then a virtio serial port.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{home::Home, restarts::Restarts};

pub const SOCKET: &str = "control.sock";
/// The names of the virtio serial ports.
pub const CONTROL_PORT: &str = "sandtree.control";
pub const LOG_PORT: &str = "sandtree.log";

/// It is passed as one argument, and Linux takes 128 KiB.
const MAX_SCRIPT_BYTES: usize = 100 << 10;
pub const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// Room for both outputs, with every byte escaped.
const MAX_LINE_BYTES: u64 = 13 * MAX_OUTPUT_BYTES;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Ping,
    PowerOff,
    Shell { script: String, deadline: Duration },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Pong(Restarts),
    PoweringOff,
    Ran(ShellOutput),
    Failed(String),
}

/// What a script did. Bytes that are not UTF-8 are replaced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShellOutput {
    /// 128 plus the signal, if one ended it.
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// All callers share the serial port, so there each message has a number.
pub type Numbered<T> = (u64, T);

pub fn send(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    out.write_all(&line)
}

pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    if input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&line)?)
}

pub fn call(home: &Home, request: Request, deadline: Duration) -> Result<Reply> {
    if let Request::Shell { script, .. } = &request {
        ensure!(script.len() <= MAX_SCRIPT_BYTES, "the script is longer than {} KiB", MAX_SCRIPT_BYTES >> 10);
    }
    let stream = home.socket(SOCKET).and_then(|(path, _open)| UnixStream::connect(path));
    let stream = stream.with_context(|| format!("no emulated host is running in {}", home.root().display()))?;
    stream.set_read_timeout(Some(deadline))?;
    stream.set_write_timeout(Some(deadline))?;
    match send(&stream, &request).and_then(|()| receive(&mut BufReader::new(&stream))) {
        Ok(Reply::Failed(reason)) => bail!("{reason}"),
        Ok(reply) => Ok(reply),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            bail!("the emulated host has not answered for {} s, and may be frozen", deadline.as_secs())
        }
        Err(error) => Err(error).context("the emulated host stopped before it answered"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::emulated::shell;

    #[test]
    fn a_script_that_is_too_long_is_not_sent() {
        let folder = tempfile::tempdir().unwrap();
        let error = |bytes| shell(&Home::at(folder.path()).unwrap(), &"#".repeat(bytes)).unwrap_err().to_string();
        assert!(error(MAX_SCRIPT_BYTES).contains("no emulated host"));
        assert!(error(MAX_SCRIPT_BYTES + 1).contains("longer than 100 KiB"));
    }
}
