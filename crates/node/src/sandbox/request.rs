//! What a sandbox's actor can be asked to do, and what it answers.

use std::time::SystemTime;

use sandtree_backend::Verification;
use sandtree_common::StringMap;
use sandtree_store::{Name, Pin, SnapshotId};
use tokio_util::sync::CancellationToken;

use super::{RollbackReport, SandboxUpdate, SandboxView};
use crate::{
    model::{Crash, SandboxMeta, SandboxState, SnapshotKind, SnapshotMeta},
    visibility::{SnapshotHandle, Visibility},
};

#[derive(Debug, Clone)]
pub struct SnapshotOptions {
    pub kind: SnapshotKind,
    pub name: Option<Name>,
    pub labels: StringMap,
    pub expires: Option<SystemTime>,
    pub files_only: bool,
    /// The key under which the snapshot's id is recorded, for a repeat of the call.
    pub(crate) key: Option<String>,
    pub(crate) verify: bool,
    /// A pause that the host needs, and that the owner did not ask for.
    pub(crate) for_memory: bool,
}

impl SnapshotOptions {
    pub fn new(kind: SnapshotKind) -> Self {
        let (name, labels, expires, files_only, key, verify, for_memory) = Default::default();
        Self { kind, name, labels, expires, files_only, key, verify, for_memory }
    }
}

#[derive(Debug)]
pub enum Request {
    Snapshot(SnapshotOptions),
    /// A snapshot of the present for forks, which a paused sandbox has already.
    ForkPoint,
    /// With `keep`, that snapshot is taken first. The [`RollbackReport`] is recorded under `key`.
    Rollback {
        to: SnapshotHandle,
        keep: Option<SnapshotOptions>,
        key: Option<String>,
    },
    /// Keeps the state that it leaves, and goes back only to a snapshot that its caller sees.
    Undo {
        visibility: Visibility,
        key: Option<String>,
    },
    Update(SandboxUpdate),
    /// Stop holding a snapshot that has been deleted.
    Release(SnapshotId),
    Pause,
    /// The host is short of memory.
    PauseForMemory,
    /// Keeps the guest from running until this is cancelled.
    Freeze(CancellationToken),
    Resume,
    /// Resumes a paused sandbox, but not a failed one: its caller would not learn that the processes are gone.
    Wake,
    /// Undoes [`Request::PauseForMemory`], unless the owner has asked for a pause since.
    WakeAfterShortage,
    Delete,
}

impl Request {
    /// The memory that it would take, if it would give a guest to a sandbox that has none.
    pub(super) fn memory_mib(&self, meta: &SandboxMeta) -> Option<u64> {
        let starts = match (&meta.state, self) {
            (SandboxState::Running(_), _) => false,
            (_, Self::Resume | Self::Undo { .. }) => true,
            (_, Self::Rollback { to, .. }) => {
                return SnapshotMeta::of(to.pin()).ok().map(|it| it.profile.size.memory_mib.into());
            }
            (SandboxState::Paused, Self::Wake | Self::WakeAfterShortage | Self::Snapshot(_)) => meta.wakes_on_use(),
            _ => false,
        };
        starts.then_some(meta.profile.size.memory_mib.into())
    }
}

#[derive(Debug)]
pub struct Reply {
    pub view: SandboxView,
    pub head: Pin,
    pub verification: Option<Verification>,
    pub report: RollbackReport,
    /// Why the sandbox had failed, for a resume of a failed one.
    pub recovered_from: Option<(String, Crash)>,
}
