//! Options for work inside a sandbox: commands and files.

use std::time::Duration;

use bytes::Bytes;

use super::wire_duration;
use crate::proto;

/// A command to run. The user, folder and time-out default to the sandbox's.
#[derive(Clone, Debug)]
#[must_use]
pub struct CommandOptions {
    pub(crate) spec: proto::CommandSpec,
    pub(crate) stdin: Bytes,
    pub(crate) lossless: bool,
    pub(crate) allow_cut: bool,
    pub(crate) request_id: String,
}

impl From<proto::CommandSpec> for CommandOptions {
    fn from(spec: proto::CommandSpec) -> Self {
        Self { spec, stdin: Bytes::new(), lossless: false, allow_cut: false, request_id: String::new() }
    }
}

impl CommandOptions {
    /// Runs a program directly, with no shell.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        proto::CommandSpec { argv: argv.into_iter().map(Into::into).collect(), ..Default::default() }.into()
    }

    /// Runs a script with `/bin/sh`.
    pub fn shell(script: impl Into<String>) -> Self {
        Self::new(["/bin/sh".into(), "-c".into(), script.into()])
    }

    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.spec.env.insert(name.into(), value.into());
        self
    }

    pub fn cwd(mut self, folder: impl Into<String>) -> Self {
        self.spec.cwd = folder.into();
        self
    }

    /// `NAME`, `UID`, `NAME:GROUP` or `UID:GID`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.spec.user = user.into();
        self
    }

    /// Zero is none.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = wire_duration(timeout);
        self
    }

    /// Input that the program reads first. Only `Sandbox::run` takes more than 1 MiB.
    pub fn stdin(mut self, data: impl Into<Bytes>) -> Self {
        self.stdin = data.into();
        self
    }

    /// Keeps input open for [`Command::write_input`](crate::Command::write_input).
    pub fn open_stdin(mut self) -> Self {
        self.spec.open_stdin = true;
        self
    }

    pub fn terminal(mut self, rows: u32, columns: u32) -> Self {
        self.spec.terminal = Some(proto::TerminalSize { rows, columns });
        self
    }

    /// A background command has no time-out unless it is given one.
    pub fn background(mut self) -> Self {
        self.spec.background = true;
        self
    }

    /// Makes it a service: a named background command that restarts when it dies.
    pub fn service(mut self, name: impl Into<String>) -> Self {
        self.spec.service = name.into();
        self.background()
    }

    /// For `Sandbox::stream`: the command waits for the reader, as it would for a pipe, and nothing is dropped.
    pub fn lossless(mut self) -> Self {
        self.lossless = true;
        self
    }

    /// For `Sandbox::run`: standard output past 16 MiB loses its middle, and that is no error.
    pub fn allow_cut(mut self) -> Self {
        self.allow_cut = true;
        self
    }

    /// In place of a random one, for a caller that may itself restart and ask again.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.request_id = id.into();
        self
    }
}

/// For [`Command::output`](crate::Command::output). The default reads from the first byte to the command's end.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OutputOptions(pub(crate) proto::ReadOutputRequest);

impl OutputOptions {
    pub fn offsets(mut self, stdout: u64, stderr: u64) -> Self {
        (self.0.stdout_offset, self.0.stderr_offset) = (stdout, stderr);
        self
    }

    /// The command waits for this reader, as it would for a pipe, and nothing more is dropped.
    pub fn lossless(mut self) -> Self {
        self.0.lossless = true;
        self
    }

    /// Reads what is there now, without waiting for the end.
    pub fn no_wait(mut self) -> Self {
        self.0.no_wait = true;
        self
    }
}

/// For [`Files::read_stream`](crate::Files::read_stream). The default is the whole file.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ReadOptions {
    pub(crate) offset: u64,
    pub(crate) length: Option<u64>,
}

impl ReadOptions {
    pub fn offset(mut self, offset: u64) -> Self {
        self.offset = offset;
        self
    }

    pub fn length(mut self, length: u64) -> Self {
        self.length = Some(length);
        self
    }
}

/// For writing a file. By default an existing file keeps its mode, and a new one gets 0644.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WriteOptions {
    pub(crate) mode: Option<u32>,
}

impl WriteOptions {
    pub fn mode(mut self, mode: u32) -> Self {
        self.mode = Some(mode);
        self
    }
}
