//! The implicit snapshots that a sandbox keeps, and taking back its last command.

use sandtree_store::{Pin, SnapshotId};
use tokio::sync::oneshot;

use super::{Driver, Outcome, Receipt, SnapshotWish};
use crate::{
    error::{Error, Reason, Result},
    history::{self, History},
    model::{self, CheckpointMode, SandboxMeta, SnapshotKind, SnapshotMeta},
};

impl SandboxMeta {
    pub fn trim_checkpoints(&mut self) {
        self.kept_checkpoints.drain(..self.kept_checkpoints.len().saturating_sub(self.checkpoints.keep));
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
        self.kept_checkpoints.iter().chain(&self.kept_temporaries).cloned().collect()
    }
}

impl Driver {
    /// Up to now.
    fn history(&self) -> Result<History> {
        let (lines, _) = self.parts.commands.started_after(self.parts.meta.commands_counted);
        Ok(model::decode::<SnapshotMeta>(&self.parts.head.snapshot().meta)?.history.then(lines))
    }

    /// Takes the checkpoint that commands which have just succeeded are waiting for.
    pub(super) async fn checkpoint_for(&mut self, first: oneshot::Sender<()>) {
        let waiting: Vec<_> =
            [first].into_iter().chain(std::iter::from_fn(|| self.successes.try_recv().ok())).collect();
        // Those of an epoch that has ended wait no more, and a paused sandbox's snapshot has it all.
        if waiting.iter().any(|command| !command.is_closed())
            && self.is_running()
            && let Err(error) = self.snapshot(SnapshotWish::new(SnapshotKind::Automatic)).await
        {
            self.parts.note(format!("an automatic snapshot failed: {error}"));
        }
    }

    pub(super) async fn let_go(&mut self, snapshot: &SnapshotId) -> Result<()> {
        let mut meta = self.parts.meta.clone();
        meta.kept_checkpoints.retain(|kept| kept != snapshot);
        meta.kept_temporaries.retain(|kept| kept != snapshot);
        self.save(meta, false).await
    }

    pub(super) async fn undo(&mut self, request: Option<String>, own_only: bool) -> Result<Outcome> {
        let history = self.history()?;
        let (to, total) = self.before_last_command(history.total, own_only).await?.ok_or_else(|| {
            let why = match history.total {
                0 => "it has run no command",
                _ => "it has no snapshot from just before its last command; give it a checkpoint policy, or keep more",
            };
            Error::new(Reason::WrongState, format!("nothing can be undone in {}: {why}", self.parts.id))
        })?;
        self.roll_back(to, request, Receipt { undone: history.after(total).to_vec(), ..Receipt::default() }).await
    }

    /// The newest ancestor that lacks just the last command, or else the newest checkpoint that lacks it, with how
    /// many commands it has.
    async fn before_last_command(&self, commands: u64, own_only: bool) -> Result<Option<(Pin, u64)>> {
        let after_success = self.parts.meta.checkpoints.mode == CheckpointMode::AfterSuccess;
        let mut next = Some(self.parts.head.id().clone());
        while let Some(id) = next {
            let ancestor = self.engine.with_store(move |store| store.pin(&id)).await?;
            if own_only && ancestor.snapshot().sandbox.as_ref() != Some(&self.parts.id) {
                break;
            }
            let total = model::decode::<SnapshotMeta>(&ancestor.snapshot().meta)?.history.total;
            match commands.saturating_sub(total) {
                0 => {}
                1 => return Ok(Some((ancestor, total))),
                lacking if !after_success || lacking > history::KEPT as u64 => break,
                _ if self.parts.meta.kept_checkpoints.contains(ancestor.id()) => return Ok(Some((ancestor, total))),
                _ => {}
            }
            next = ancestor.snapshot().parent.clone();
        }
        Ok(None)
    }
}
