//! Taking a sandbox's snapshot, which is also how it pauses.

use sandtree_store::{Request, SnapshotRef, Store};

use super::{Condition, Driver, Outcome, SnapshotWish};
use crate::{
    engine::{self, Capture, Past},
    error::{Error, Reason, Result, blocking},
    history::History,
    limits,
    model::{self, CrashCause, SandboxMeta, SandboxState, SnapshotKind, SnapshotMeta},
    ops::EventKind,
};

fn check_temporaries(taking: SnapshotKind, kept: usize) -> Result<()> {
    if taking == SnapshotKind::Temporary && kept >= limits::KEPT_SNAPSHOTS {
        let message = format!("a sandbox keeps at most {} temporary snapshots", limits::KEPT_SNAPSHOTS);
        return Err(Error::new(Reason::LimitReached, message));
    }
    Ok(())
}

impl Driver {
    /// What this sandbox's next commands are added to.
    pub(super) fn history_of_head(&self) -> Result<History> {
        let head = self.parts.head.snapshot();
        let mut history = model::decode::<SnapshotMeta>(&head.meta)?.history;
        if head.sandbox.as_ref() != Some(&self.parts.id) {
            history.inherited = history.total;
        }
        Ok(history)
    }

    pub(super) async fn snapshot(&mut self, wish: SnapshotWish) -> Result<Outcome> {
        let wish = SnapshotWish { labels: limits::merged(&self.parts.meta.labels, wish.labels), ..wish };
        limits::check_labels(&wish.labels)?;
        // A pause must work past the quota too: it is how a host is drained.
        let pausing = wish.kind == SnapshotKind::Pause;
        if !pausing {
            self.parts.holdings.disk.check().await?;
        }
        check_temporaries(wish.kind, self.parts.meta.kept_temporaries.len())?;
        let (tenant, name, reserve) = (self.parts.tenant.clone(), wish.name.clone(), self.engine.reserve_bytes());
        let begin = move |store: &Store| match name {
            Some(name) if store.find_snapshot(&tenant, &SnapshotRef::Name(name.clone())).is_ok() => {
                Err(sandtree_store::Error::NameTaken(name))
            }
            _ => store.begin_snapshot(reserve),
        };
        let draft = self.engine.with_store(begin).await?;
        self.parts.commands.link.stalled().map_or(Ok(()), Err)?;
        let history = self.history_of_head()?;
        let Condition::Running { machine, .. } = &mut self.parts.condition else { return Err(self.refusal()) };

        let captured = machine.capture(draft, self.parts.commands.last_cwd(), wish.verify).await;
        // While the guest stands still, or a command could end here and live on in the snapshot.
        let (recent, commands_counted) = self.parts.commands.started_after(self.parts.meta.commands_counted);
        let past = Past { running: self.parts.commands.running(), history: history.then(recent) };
        let mut capture = match captured {
            Ok(capture) => capture,
            Err(error) => return Err(self.run_on_after(error).await),
        };
        // A paused sandbox's VM must do nothing more: whatever it did would be lost.
        if !pausing && let Err(error) = machine.resume().await {
            return Err(self.run_on_after(error).await);
        }

        let all_memory = capture.all_memory.take();
        let mut outcome = match self.store(capture, wish, past, commands_counted).await {
            Err(error) if pausing => return Err(self.run_on_after(error).await),
            stored => stored?,
        };
        if let Some(all_memory) = all_memory {
            let head = outcome.head.clone();
            outcome.verification = Some(blocking(move || engine::verify(&head, &all_memory)).await?);
        }
        Ok(outcome)
    }

    async fn store(
        &mut self,
        capture: Capture,
        wish: SnapshotWish,
        past: Past,
        commands_counted: u64,
    ) -> Result<Outcome> {
        let Condition::Running { machine, base } = &self.parts.condition else { return Err(self.refusal()) };
        let (id, pausing) = (capture.draft.id().clone(), wish.kind == SnapshotKind::Pause);
        let state = if pausing { SandboxState::Paused } else { self.parts.meta.state.clone() };
        let mut meta =
            SandboxMeta { state, commands_counted, paused_for_memory: wish.for_memory, ..self.parts.meta.clone() };
        match wish.kind {
            SnapshotKind::Automatic => meta.kept_checkpoints.push(id.clone()),
            SnapshotKind::Temporary => meta.kept_temporaries.push(id.clone()),
            SnapshotKind::Undone => meta.kept_undone.push(id.clone()),
            _ => {}
        }
        meta.trim_checkpoints();
        let keeps = Some(meta.kept()).filter(|kept| *kept != self.parts.meta.kept());
        let row = self.parts.row(&meta, &id, Some(base).filter(|_| !pausing))?;
        let (tenant, name) = (self.parts.tenant.clone(), wish.name.clone());
        let request = wish.request.map(|key| Request { tenant: tenant.clone(), key, result: id.to_string() });
        let committed = machine.commit(capture, Some(self.parts.head.clone()), wish.kind, past, move |new| {
            (new.tenant, new.name, new.labels, new.sandbox) = (tenant, wish.name, wish.labels, Some(row.id.clone()));
            (new.expires, new.advance, new.keeps, new.request) = (wish.expires, Some(row), keeps, request);
        });
        let (head, stats) = committed.await?;
        (self.parts.head, self.parts.meta) = (head, meta);
        if pausing {
            self.enter(Condition::Paused).await;
        }
        self.publish();
        let why = if self.parts.meta.paused_for_memory { "the host is short of memory" } else { "" };
        self.parts.note(match (pausing, why) {
            (false, _) => format!("took snapshot {id}"),
            (true, "") => format!("paused as {id}"),
            (true, why) => format!("paused as {id}: {why}"),
        });
        let taken = self.parts.event(EventKind::SnapshotCreated).target(id.as_str());
        self.engine.ops.event(taken.detail(name.as_ref().map_or("", |name| name.as_str())));
        if pausing {
            self.engine.ops.event(self.parts.event(EventKind::SandboxPaused).target(id.as_str()).detail(why));
        }
        Ok(Outcome { zeroed_pages: stats.zeroed_pages, ..self.outcome() })
    }

    /// Gets the VM running again after `error` cut a snapshot or a rollback short. Returns what to tell the caller.
    pub(super) async fn run_on_after(&mut self, error: Error) -> Error {
        let Condition::Running { machine, .. } = &mut self.parts.condition else { return error };
        // If the disk is still full, the next look at it stalls the sandbox again.
        self.parts.commands.link.set_stalled(None);
        self.space.mark_changed();
        let Err(worse) = machine.recover().await else { return error };
        let ended = machine.ended_soon().await;
        let (cause, why) = ended.unwrap_or_else(|| (CrashCause::Host, format!("{error}; then {worse}")));
        self.fail(cause, why).await;
        self.refusal()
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
