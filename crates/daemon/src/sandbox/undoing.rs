//! Taking back a sandbox's last command.

use sandtree_store::{Pin, SnapshotId, Store};

use super::{Condition, Driver, Outcome, Receipt, SnapshotWish};
use crate::{
    access::Sight,
    error::{Error, Reason, Result},
    history::{self, History},
    model::{self, CheckpointMode, SnapshotKind, SnapshotMeta},
};

impl Driver {
    pub(super) async fn undo(&mut self, request: Option<String>, sight: Sight) -> Result<Outcome> {
        let (recent, _) = self.parts.commands.started_after(self.parts.meta.commands_counted);
        let history = self.history_of_head()?.then(recent);
        let found = self.before_last_command(&history, sight).await?;
        let refusal =
            |why: &str| Error::new(Reason::WrongState, format!("nothing can be undone in {}: {why}", self.parts.id));
        let (to, total) = found.ok_or_else(|| match history.total {
            0 => refusal("it has run no command"),
            _ => refusal(
                "it has no snapshot from just before its last command; give it a checkpoint policy, or keep more",
            ),
        })?;
        if let Some(line) = history.earlier_success(total) {
            return Err(refusal(&format!(
                "{line:?} succeeded before the last command, with no checkpoint between them; to take both back, roll back to {}",
                to.id()
            )));
        }
        let kept = self.keep_present().await.map_err(|error| {
            error.context(format!(
                "nothing was undone, since the present state can't be kept (a rollback to {} would discard it)",
                to.id()
            ))
        })?;
        self.roll_back(to, request, Receipt { kept, undone: history.after(total), ..Receipt::default() }).await
    }

    /// Of a failed sandbox, only the files are left to keep, if anything is.
    async fn keep_present(&mut self) -> Result<Option<SnapshotId>> {
        let present = match self.parts.condition {
            Condition::Running { .. } => {
                return Ok(Some(self.snapshot(SnapshotWish::new(SnapshotKind::Undone)).await?.head.id().clone()));
            }
            Condition::Paused => Some(self.parts.head.clone()),
            Condition::Failed(_) => self.snapshot_kept_disk().await?,
        };
        let Some(present) = present else { return Ok(None) };
        let mut meta = self.parts.meta.clone();
        meta.kept_undone.push(present.id().clone());
        self.save(meta, false).await?;
        Ok(Some(present.id().clone()))
    }

    /// The newest ancestor that lacks just the last command, or else the newest checkpoint that lacks it, with how
    /// many commands it has. It looks no further than the template's root, or than the caller sees.
    async fn before_last_command(&self, history: &History, sight: Sight) -> Result<Option<(Pin, u64)>> {
        let after_success = self.parts.meta.checkpoints.mode == CheckpointMode::AfterSuccess;
        // The head counts even if it is deleted, since the sandbox stands on it.
        let mut next = Some(self.parts.head.id().clone()).filter(|_| sight.covers(self.parts.head.snapshot()));
        while let Some(id) = next {
            let sight = sight.clone();
            let look_up = move |store: &Store| {
                let ancestor = store.pin(&id)?;
                Ok((sight.parent(store, ancestor.snapshot())?, ancestor))
            };
            let (parent, ancestor) = self.engine.with_store(look_up).await?;
            let meta: SnapshotMeta = model::decode(&ancestor.snapshot().meta)?;
            let Some(total) = history.shared_with(&meta.history) else { break };
            match history.total.saturating_sub(total) {
                0 => {}
                1 => return Ok(Some((ancestor, total))),
                lacking if !after_success || lacking > history::KEPT as u64 => break,
                _ if self.parts.meta.kept_checkpoints.contains(ancestor.id()) => return Ok(Some((ancestor, total))),
                _ => {}
            }
            next = parent.filter(|_| meta.kind != SnapshotKind::Template);
        }
        Ok(None)
    }
}
