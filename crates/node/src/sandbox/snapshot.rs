//! Taking a sandbox's snapshot, which is also how it pauses.

use sandtree_backend::{CaptureOptions, Committed};
use sandtree_common::{Result, bail, limits};
use sandtree_guest_client::history::History;
use sandtree_store::{Name, SnapshotRef, Store};

use super::{Reply, SandboxActor, SnapshotOptions};
use crate::{
    guest::{CommandHistory, PendingSnapshot},
    model::{SandboxMeta, SandboxState, SnapshotKind, SnapshotMeta},
    observe::EventKind,
};

fn check_temporaries(taking: SnapshotKind, kept: usize) -> Result<()> {
    if taking == SnapshotKind::Temporary && kept >= limits::KEPT_SNAPSHOTS {
        bail!(LimitReached, "a sandbox keeps at most {} temporary snapshots", limits::KEPT_SNAPSHOTS);
    }
    Ok(())
}

impl SandboxActor {
    /// What this sandbox's next commands are added to.
    pub(super) fn history_of_head(&self) -> Result<History> {
        let head = self.head.snapshot();
        let mut history = SnapshotMeta::of(&self.head)?.history;
        if head.sandbox.as_ref() != Some(&self.sandbox.id) {
            history.inherited = history.total;
        }
        Ok(history)
    }

    #[tracing::instrument(level = "debug", skip_all)]
    pub(super) async fn snapshot(&mut self, options: SnapshotOptions) -> Result<Reply> {
        let options = SnapshotOptions { labels: limits::merged(&self.meta.labels, options.labels), ..options };
        limits::check_labels(&options.labels)?;
        if options.files_only && self.host.backend.capabilities().features.saves_every_process {
            bail!(
                InvalidArgument,
                "this engine saves every process; for the files alone, create a sandbox from a snapshot with a cold boot"
            );
        }
        // A pause must work past the quota too: it is how a host is drained.
        let pausing = options.kind == SnapshotKind::Pause;
        if !pausing {
            self.host.check_storage(&self.sandbox.tenant).await?;
        }
        check_temporaries(options.kind, self.meta.kept_temporaries.len())?;
        let (tenant, name, reserve) = (self.sandbox.tenant.clone(), options.name.clone(), self.host.reserve_bytes());
        let begin = move |store: &Store| match name {
            Some(name) if store.find_snapshot(&tenant, &SnapshotRef::Name(name.clone())).is_ok() => {
                Err(sandtree_store::Error::NameTaken(name.to_string()))
            }
            _ => store.begin_snapshot(reserve),
        };
        let draft = self.host.with_store(begin).await?;
        self.commands.link.stalled().map_or(Ok(()), Err)?;
        let history = self.history_of_head()?;
        let Some(guest) = &mut self.guest else { return Err(self.refusal()) };
        let wanted = CaptureOptions { verify: options.verify, files_only: options.files_only, idle: false };
        let mut captured = guest.capture(draft, self.commands.last_cwd(), wanted).await;
        // While the guest is paused, or a command could end here and live on in the snapshot.
        let (recent, commands_counted) = self.commands.started_after(self.meta.commands_counted);
        let running = if options.files_only { Vec::new() } else { self.commands.running() };
        let history = CommandHistory { running, history: history.then(recent) };
        // A paused sandbox's guest must do nothing more: whatever it did would be lost.
        if captured.is_ok() && !pausing {
            captured = guest.resume().await.and(captured);
        }
        let stored = match captured {
            Ok(pending) => self.store(pending, options, history, commands_counted).await,
            Err(error) => return Err(self.recover_after(error).await),
        };
        match stored {
            Err(error) if pausing => Err(self.recover_after(error).await),
            stored => stored,
        }
    }

    async fn store(
        &mut self,
        pending: PendingSnapshot,
        options: SnapshotOptions,
        history: CommandHistory,
        commands_counted: u64,
    ) -> Result<Reply> {
        let Some(guest) = &self.guest else { return Err(self.refusal()) };
        let SnapshotOptions { kind, name, labels, expires, key, for_memory, .. } = options;
        let (id, pausing, shown_name) =
            (pending.id.clone(), kind == SnapshotKind::Pause, name.as_ref().map(Name::to_string));
        let mut meta = SandboxMeta { commands_counted, paused_for_memory: for_memory, ..self.meta.clone() };
        match kind {
            SnapshotKind::Automatic => meta.kept_checkpoints.push(id.clone()),
            SnapshotKind::Temporary => meta.kept_temporaries.push(id.clone()),
            SnapshotKind::Undone => meta.kept_undone.push(id.clone()),
            SnapshotKind::Pause => meta.state = SandboxState::Paused,
            _ => {}
        }
        meta.trim_checkpoints();
        let ((row, keeps), tenant) =
            (self.row(&meta, &id, Some(guest).filter(|_| !pausing))?, self.sandbox.tenant.clone());
        let result = key.map(|key| sandtree_store::Request { tenant: tenant.clone(), key, result: id.to_string() });
        let committed = guest.commit(pending, Some(self.head.clone()), kind, history, move |new| {
            (new.tenant, new.name, new.labels, new.sandbox) = (tenant, name, labels, Some(row.id.clone()));
            (new.expires, new.advance, new.keeps, new.request) = (expires, Some(row), keeps, result);
        });
        let Committed { snapshot, verification } = committed.await?;
        (self.head, self.meta) = (snapshot, meta);
        if let Some(guest) = self.guest.take_if(|_| pausing) {
            guest.destroy().await;
            self.release_surplus();
        }
        self.publish();
        let why = if for_memory { "the host is short of memory" } else { "" };
        let line = match (pausing, why) {
            (false, _) => format!("took snapshot {id}"),
            (true, "") => format!("paused as {id}"),
            (true, why) => format!("paused as {id}: {why}"),
        };
        self.announce(line, EventKind::SnapshotCreated, id.as_str(), &shown_name.unwrap_or_default());
        if pausing {
            self.host.observer.event(self.event(EventKind::SandboxPaused).target(id.as_str()).detail(why));
        }
        Ok(Reply { verification: verification.transpose()?, ..self.reply() })
    }
}

#[cfg(test)]
mod tests {
    use super::{SnapshotKind::*, *};

    #[test]
    fn one_temporary_snapshot_too_many_is_refused() {
        let attempts = [(Temporary, 999), (Temporary, 1000), (Requested, 1000)];
        assert_eq!(attempts.map(|(kind, kept)| check_temporaries(kind, kept).is_ok()), [true, false, true]);
    }
}
