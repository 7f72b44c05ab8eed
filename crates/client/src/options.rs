//! What calls can be told. Every type here starts from a default and can gain options without breaking callers.

mod work;

use std::{collections::BTreeMap, time::Duration};

pub use work::{CommandOptions, OutputOptions, ReadOptions, WriteOptions};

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

    /// A [`Network`](crate::Network). By default it is none, whatever the snapshot's sandbox had.
    pub fn network(mut self, policy: impl Into<proto::NetworkPolicy>) -> Self {
        self.0.network = Some(policy.into());
        self
    }

    /// The most processes and threads of all its commands together. Zero is no limit.
    pub fn processes(mut self, count: u32) -> Self {
        self.0.limits.get_or_insert_default().processes = count;
        self
    }

    /// Reads and writes of its writable disk together. Zero is no limit.
    pub fn disk_bytes_per_second(mut self, rate: u64) -> Self {
        self.0.limits.get_or_insert_default().disk_bytes_per_second = rate;
        self
    }

    /// In each direction. Zero is no limit.
    pub fn network_bytes_per_second(mut self, rate: u64) -> Self {
        self.0.limits.get_or_insert_default().network_bytes_per_second = rate;
        self
    }

    /// On a full host, waits its turn for this long, up to an hour. Zero fails at once. By default, the daemon's
    /// settings say how long.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.0.max_wait = wire_duration(wait);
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

/// For [`Sandbox::fork_with`](crate::Sandbox::fork_with).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ForkOptions(pub(crate) proto::ForkSandboxRequest);

impl ForkOptions {
    /// Adds to the labels that the forks inherit.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(key.into(), value.into());
        self
    }

    /// On a full host, waits its turn for this long, up to an hour. Zero fails at once. By default, the daemon's
    /// settings say how long.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.0.max_wait = wire_duration(wait);
        self
    }

    /// In place of a random one, for a caller that may itself restart and ask again.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = id.into();
        self
    }
}

/// For [`Sandbox::update`](crate::Sandbox::update). Each policy that is given is replaced whole.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UpdateOptions(pub(crate) proto::UpdateSandboxRequest);

impl UpdateOptions {
    /// It also starts the lifetime again.
    pub fn lifecycle(mut self, lifecycle: proto::Lifecycle) -> Self {
        self.0.lifecycle = Some(lifecycle);
        self
    }

    pub fn checkpoints(mut self, policy: proto::CheckpointPolicy) -> Self {
        self.0.checkpoints = Some(policy);
        self
    }

    pub fn network(mut self, policy: impl Into<proto::NetworkPolicy>) -> Self {
        self.0.network = Some(policy.into());
        (self.0.keep_network_rules, self.0.keep_network_secrets) = (false, false);
        self
    }

    /// Takes only the mode and the rules of `policy`, and leaves the secrets alone.
    pub fn network_rules(mut self, policy: impl Into<proto::NetworkPolicy>) -> Self {
        self.0.keep_network_secrets |= self.0.network.is_none();
        self.0.keep_network_rules = false;
        let secrets = self.0.network.take().unwrap_or_default().secrets;
        self.0.network = Some(proto::NetworkPolicy { secrets, ..policy.into() });
        self
    }

    /// Replaces the secrets of the network policy, and leaves its mode and rules alone.
    pub fn secrets(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.keep_network_rules |= self.0.network.is_none();
        self.0.keep_network_secrets = false;
        self.0.network.get_or_insert_default().secrets = names.into_iter().map(Into::into).collect();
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

    /// Leaves the processes out, for when one can't be saved. They run on.
    pub fn files_only(mut self) -> Self {
        self.0.files_only = true;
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
