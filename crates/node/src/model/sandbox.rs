//! What is stored about a sandbox.

use std::time::{Duration, SystemTime};

use sandtree_backend::{CrashCause, InstanceId, InstanceRecord, SandboxLimits};
use sandtree_common::StringMap;
use sandtree_net::Policy;
use sandtree_store::SnapshotId;
use serde::{Deserialize, Serialize};

use super::Profile;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running(InstanceRecord),
    Paused,
    Failed(String),
}

/// What a failed sandbox's VM left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Crash {
    pub cause: CrashCause,
    /// The VM whose disk has the sandbox's files. Without one, only its last snapshot has any.
    pub disk: Option<InstanceId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expiry {
    Pause,
    Delete,
    /// Pause, and delete a day later.
    PauseThenDelete,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lifecycle {
    pub lifetime: Option<(Duration, Expiry)>,
    pub idle_time: Option<(Duration, Expiry)>,
    pub no_wake: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointMode {
    None,
    BeforeCommand,
    AfterSuccess,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct CheckpointPolicy {
    pub mode: CheckpointMode,
    pub keep: usize,
}

impl Default for CheckpointPolicy {
    fn default() -> Self {
        Self { mode: CheckpointMode::None, keep: 10 }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxMeta {
    pub profile: Profile,
    pub labels: StringMap,
    pub epoch: u64,
    pub created: SystemTime,
    pub state: SandboxState,
    /// It has a meaning only while the sandbox has failed.
    #[serde(default)]
    pub crash: Crash,
    /// The last epoch that began with a resume after a crash, or 0.
    #[serde(default)]
    pub recovery_epoch: u64,
    /// The host paused it, and not its owner.
    #[serde(default)]
    pub paused_for_memory: bool,
    pub lifecycle: Lifecycle,
    pub expires: Option<SystemTime>,
    pub checkpoints: CheckpointPolicy,
    /// The implicit snapshots that it holds, oldest first.
    pub kept_checkpoints: Vec<SnapshotId>,
    pub kept_temporaries: Vec<SnapshotId>,
    #[serde(default)]
    pub kept_undone: Vec<SnapshotId>,
    /// The number of the last command that is in its head's history.
    pub commands_counted: u64,
    pub network: Policy,
    #[serde(rename = "caps")]
    pub limits: SandboxLimits,
}

impl SandboxMeta {
    /// Of a sandbox that has no VM yet, no policy and no limits.
    pub fn new(profile: Profile, labels: StringMap) -> Self {
        Self {
            profile,
            labels,
            epoch: 1,
            created: SystemTime::now(),
            state: SandboxState::Paused,
            crash: Crash::default(),
            recovery_epoch: 0,
            paused_for_memory: false,
            lifecycle: Lifecycle::default(),
            expires: None,
            checkpoints: CheckpointPolicy::default(),
            kept_checkpoints: Vec::new(),
            kept_temporaries: Vec::new(),
            kept_undone: Vec::new(),
            commands_counted: 0,
            network: Policy::default(),
            limits: SandboxLimits::default(),
        }
    }

    /// Why it has failed and what is left of it, if it has.
    pub fn failure(&self) -> Option<(String, Crash)> {
        if let SandboxState::Failed(why) = &self.state { Some((why.clone(), self.crash)) } else { None }
    }

    pub fn crashed_disk(&self) -> Option<InstanceId> {
        self.failure()?.1.disk
    }

    /// Whether a call wakes the paused sandbox. `no_wake` is for pauses that its owner chose.
    pub fn wakes_on_use(&self) -> bool {
        !self.lifecycle.no_wake || self.paused_for_memory
    }

    /// As [`Self::new`], with this sandbox's policies and limits.
    pub fn for_fork(&self) -> Self {
        let Self { lifecycle, checkpoints, limits, .. } = *self;
        let network = self.network.clone();
        Self { lifecycle, checkpoints, network, limits, ..Self::new(self.profile.clone(), self.labels.clone()) }
    }
}
