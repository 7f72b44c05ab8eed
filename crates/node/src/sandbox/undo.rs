//! Taking back a sandbox's last command.

use sandtree_common::{Error, Reason, Result};
use sandtree_guest_client::history::{self, History};
use sandtree_store::{Durability, Pin, SnapshotId, Store};

use super::{Reply, RollbackReport, SandboxActor, SnapshotOptions};
use crate::{
    model::{CheckpointMode, SandboxState, SnapshotKind, SnapshotMeta},
    visibility::Visibility,
};

impl SandboxActor {
    pub(super) async fn undo(&mut self, key: Option<String>, visibility: Visibility) -> Result<Reply> {
        let (recent, _) = self.commands.started_after(self.meta.commands_counted);
        let history = self.history_of_head()?.then(recent);
        let found = self.before_last_command(&history, visibility).await?;
        let refusal =
            |why: &str| Error::new(Reason::WrongState, format!("nothing can be undone in {}: {why}", self.sandbox.id));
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
        self.roll_back(&to, key, RollbackReport { kept, undone: history.after(total), ..RollbackReport::default() })
            .await
    }

    /// Of a failed sandbox, only the files are left to keep, if anything is.
    async fn keep_present(&mut self) -> Result<Option<SnapshotId>> {
        let present = match self.meta.state {
            SandboxState::Running(_) => {
                return Ok(Some(self.snapshot(SnapshotOptions::new(SnapshotKind::Undone)).await?.head.id().clone()));
            }
            SandboxState::Paused => Some(self.head.clone()),
            SandboxState::Failed(_) => self.snapshot_crashed_disk().await?,
        };
        let Some(present) = present else { return Ok(None) };
        let mut meta = self.meta.clone();
        meta.kept_undone.push(present.id().clone());
        self.save(meta, Durability::Lazy).await?;
        Ok(Some(present.id().clone()))
    }

    /// The newest ancestor that lacks just the last command, or else the newest checkpoint that lacks it, with how
    /// many commands it has. It looks no further than the template's root, or than the caller sees.
    async fn before_last_command(&self, history: &History, visibility: Visibility) -> Result<Option<(Pin, u64)>> {
        let after_success = self.meta.checkpoints.mode == CheckpointMode::AfterSuccess;
        // The head counts even if it is deleted, since the sandbox stands on it.
        let mut next = Some(self.head.id().clone()).filter(|_| visibility.covers(self.head.snapshot()));
        while let Some(id) = next {
            let visibility = visibility.clone();
            let look_up = move |store: &Store| {
                let ancestor = store.pin(&id)?;
                Ok::<_, Error>((visibility.parent(store, ancestor.snapshot())?, ancestor))
            };
            let (parent, ancestor) = self.host.with_store(look_up).await?;
            let meta = SnapshotMeta::of(&ancestor)?;
            let Some(total) = history.shared_with(&meta.history) else { break };
            match history.total.saturating_sub(total) {
                0 => {}
                1 => return Ok(Some((ancestor, total))),
                lacking if !after_success || lacking > history::KEPT as u64 => break,
                _ if self.meta.kept_checkpoints.contains(ancestor.id()) => return Ok(Some((ancestor, total))),
                _ => {}
            }
            next = parent.filter(|_| meta.kind != SnapshotKind::Template);
        }
        Ok(None)
    }
}
