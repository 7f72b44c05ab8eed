//! The implicit snapshots that a sandbox keeps.

use sandtree_common::Result;
use sandtree_store::{Durability, SnapshotId};
use tokio::sync::oneshot;

use super::{SandboxActor, SnapshotOptions};
use crate::model::{CheckpointMode, SandboxMeta, SnapshotKind, SnapshotMeta};

/// A sandbox keeps the states that this many of its last undos left.
const KEPT_UNDONE: usize = 10;

impl SandboxMeta {
    pub fn trim_checkpoints(&mut self) {
        self.kept_checkpoints.drain(..self.kept_checkpoints.len().saturating_sub(self.checkpoints.keep));
        self.kept_undone.drain(..self.kept_undone.len().saturating_sub(KEPT_UNDONE));
    }

    /// With checkpoints only after commands, the first command of an epoch is undone to where the epoch began.
    pub fn begin_epoch_at(&mut self, snapshot: &SnapshotId, caught: &SnapshotMeta) {
        self.commands_counted = caught.running.iter().map(|record| record.number).max().unwrap_or(0);
        if self.checkpoints.mode == CheckpointMode::AfterSuccess && !self.kept_checkpoints.contains(snapshot) {
            self.kept_checkpoints.push(snapshot.clone());
            self.trim_checkpoints();
        }
    }

    pub fn kept(&self) -> Vec<SnapshotId> {
        self.kept_checkpoints.iter().chain(&self.kept_temporaries).chain(&self.kept_undone).cloned().collect()
    }
}

impl SandboxActor {
    /// Takes the checkpoint that commands which have just succeeded are waiting for.
    pub(super) async fn checkpoint_for(&mut self, first: oneshot::Sender<()>) {
        let waiting: Vec<_> =
            [first].into_iter().chain(std::iter::from_fn(|| self.successes.try_recv().ok())).collect();
        // Those of an epoch that has ended wait no more, and a paused sandbox's snapshot has it all.
        if waiting.iter().any(|command| !command.is_closed())
            && self.guest.is_some()
            && let Err(error) = self.snapshot(SnapshotOptions::new(SnapshotKind::Automatic)).await
        {
            self.sandbox.log_event(format!("an automatic snapshot failed: {error}"));
        }
    }

    pub(super) async fn release(&mut self, snapshot: &SnapshotId) -> Result<()> {
        let mut meta = self.meta.clone();
        meta.kept_checkpoints.retain(|kept| kept != snapshot);
        meta.kept_temporaries.retain(|kept| kept != snapshot);
        meta.kept_undone.retain(|kept| kept != snapshot);
        self.save(meta, Durability::Lazy).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model;

    #[test]
    fn only_the_last_undone_states_are_kept_and_they_push_out_no_checkpoint() {
        let stored = include_str!("../../fixtures/1/sandboxes.json");
        let mut meta = model::decode::<Vec<SandboxMeta>>(stored).unwrap().remove(0);
        meta.trim_checkpoints();
        let (before, undone) = (meta.kept(), (0..11).map(|_| SnapshotId::random()).collect::<Vec<_>>());
        meta.kept_undone = undone.clone();
        meta.trim_checkpoints();
        assert_eq!(meta.kept(), [&before[..], &undone[1..]].concat());
    }
}
