//! What calls can be told. Every type here starts from a default and can gain options without breaking callers.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;

use crate::proto::{self, CheckpointMode, ExpiryAction, create_sandbox_request::Source};

pub(crate) fn wire_duration(duration: Duration) -> Option<prost_types::Duration> {
    /// The most that a protobuf duration holds: ten thousand years.
    const LONGEST: Duration = Duration::from_secs(315_576_000_000);
    duration.min(LONGEST).try_into().ok()
}

/// For [`Client::create`](crate::Client::create). The default is the template `base` at its own size.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CreateOptions(pub(crate) proto::CreateSandboxRequest);

impl CreateOptions {
    pub fn template(name: impl Into<String>) -> Self {
        Self(proto::CreateSandboxRequest { source: Some(Source::Template(name.into())), ..Default::default() })
    }

    /// Restores a snapshot, by id or name.
    pub fn snapshot(snapshot: impl Into<String>) -> Self {
        Self(proto::CreateSandboxRequest { source: Some(Source::Snapshot(snapshot.into())), ..Default::default() })
    }

    pub fn cpus(mut self, cpus: f64) -> Self {
        self.0.size.get_or_insert_default().cpus = cpus;
        self
    }

    pub fn memory_mib(mut self, mib: u32) -> Self {
        self.0.size.get_or_insert_default().memory_mib = mib;
        self
    }

    pub fn disk_mib(mut self, mib: u32) -> Self {
        self.0.size.get_or_insert_default().disk_mib = mib;
        self
    }

    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(key.into(), value.into());
        self
    }

    pub fn network(mut self, policy: proto::NetworkPolicy) -> Self {
        self.0.network = Some(policy);
        self
    }

    /// Boots the snapshot's files with none of its processes, at any size.
    pub fn cold(mut self) -> Self {
        self.0.cold = true;
        self
    }

    /// Acts this long after the creation or the last [renewal](crate::Sandbox::renew). Zero is never.
    pub fn lifetime(mut self, lifetime: Duration, then: ExpiryAction) -> Self {
        let lifecycle = self.0.lifecycle.get_or_insert_default();
        (lifecycle.lifetime, lifecycle.after_lifetime) = (wire_duration(lifetime), then.into());
        self
    }

    /// Acts once no call has used the sandbox for this long. Zero is never.
    pub fn idle_time(mut self, idle_time: Duration, then: ExpiryAction) -> Self {
        let lifecycle = self.0.lifecycle.get_or_insert_default();
        (lifecycle.idle_time, lifecycle.after_idle_time) = (wire_duration(idle_time), then.into());
        self
    }

    /// While the sandbox is paused, calls that need it fail instead of waking it.
    pub fn no_wake(mut self) -> Self {
        self.0.lifecycle.get_or_insert_default().no_wake = true;
        self
    }

    /// Takes snapshots by itself, and keeps the latest `keep` of them. Zero keeps 10.
    pub fn checkpoints(mut self, mode: CheckpointMode, keep: u32) -> Self {
        self.0.checkpoints = Some(proto::CheckpointPolicy { mode: mode.into(), keep });
        self
    }

    /// In place of a random one, for a caller that may itself restart and ask again.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = id.into();
        self
    }
}

/// For [`Sandbox::snapshot`](crate::Sandbox::snapshot).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SnapshotOptions(pub(crate) proto::CreateSnapshotRequest);

impl SnapshotOptions {
    pub fn named(name: impl Into<String>) -> Self {
        Self(proto::CreateSnapshotRequest { name: name.into(), ..Default::default() })
    }

    /// The snapshot is deleted after this long. Zero is never.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.0.lifetime = wire_duration(lifetime);
        self
    }

    /// The snapshot goes when its sandbox does, unless another stands on it.
    pub fn temporary(mut self) -> Self {
        self.0.temporary = true;
        self
    }

    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(key.into(), value.into());
        self
    }

    /// In place of a random one, for a caller that may itself restart and ask again.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = id.into();
        self
    }
}

/// Which sandboxes to list. The default is all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SandboxFilter {
    pub(crate) labels: BTreeMap<String, String>,
}

impl SandboxFilter {
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }
}

/// Which snapshots to list. The default is all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SnapshotFilter(pub(crate) proto::ListSnapshotsRequest);

impl SnapshotFilter {
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(key.into(), value.into());
        self
    }

    /// Only those that this sandbox took.
    pub fn sandbox(mut self, id: impl Into<String>) -> Self {
        self.0.sandbox_id = id.into();
        self
    }

    /// Only those with this `tree_id`.
    pub fn tree(mut self, id: impl Into<String>) -> Self {
        self.0.tree_id = id.into();
        self
    }

    /// Only those whose git commit starts with these 4 to 64 hex digits.
    pub fn git_commit(mut self, prefix: impl Into<String>) -> Self {
        self.0.git_commit = prefix.into();
        self
    }
}

/// For [`Client::import_snapshot`](crate::Client::import_snapshot). Build it with `..Default::default()`.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// In place of the exported name, which is otherwise kept unless it is taken.
    pub name: Option<String>,
    /// Leaves out the memory and the VM state. Firecracker trusts VM state, so set this for an export that you don't.
    pub files_only: bool,
}

/// A command to run. The user, folder and time-out default to the sandbox's.
#[derive(Clone, Debug)]
#[must_use]
pub struct CommandOptions {
    pub(crate) spec: proto::CommandSpec,
    pub(crate) stdin: Bytes,
    pub(crate) lossless: bool,
    pub(crate) request_id: String,
}

impl From<proto::CommandSpec> for CommandOptions {
    fn from(spec: proto::CommandSpec) -> Self {
        Self { spec, stdin: Bytes::new(), lossless: false, request_id: String::new() }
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
