//! Giving a sandbox a guest: its first, an earlier daemon's, or a new one for a rollback or to wake it.

use std::{sync::Arc, time::SystemTime};

use sandtree_backend::CrashCause;
use sandtree_common::{Error, Reason, Result, bail};
use sandtree_guest_client::{
    Link,
    commands::{CommandRecord, Commands},
};
use sandtree_store::{Durability, Pin, SandboxChange, SnapshotId};

use super::{Reply, Request, RollbackReport, Sandbox, SandboxActor, SnapshotOptions};
use crate::{
    guest::Guest,
    model::{SandboxMeta, SandboxState, SnapshotMeta},
    observe::{Event, EventKind},
    pool::Pools,
};

impl SandboxActor {
    /// Restores a new sandbox's snapshot. [`Self::first_row`] or [`Self::discard`] comes next.
    pub async fn start(&mut self, pools: &Pools, caught: &[CommandRecord], shared: bool) -> Result<()> {
        let guest = pools.restore(self.guest_spec(&self.meta, self.commands.link.clone()), &self.head, shared).await?;
        self.commands.reconcile(caught, &guest.welcome);
        self.meta.state = SandboxState::Running(guest.instance.record());
        self.guest = Some(guest);
        Ok(())
    }

    /// Starts a new sandbox's lifetime, and gives the changes that add it to the catalog.
    pub fn first_row(&mut self) -> Result<[SandboxChange; 2]> {
        self.meta.renew();
        let (row, _) = self.row(&self.meta, self.head.id(), self.guest.as_ref())?;
        let Sandbox { id, tenant, .. } = &*self.sandbox;
        Ok([SandboxChange::Insert(tenant.clone(), row), SandboxChange::Keep(id.clone(), self.meta.kept())])
    }

    /// Gives the event that tells of a new sandbox, for when it can be found.
    pub fn created(&self) -> Event {
        self.sandbox.log_event(format!("created from {}", self.head.id()));
        self.event(EventKind::SandboxCreated).target(self.head.id().as_str())
    }

    /// Finds the guest that an earlier daemon restored from `base`, if the sandbox was running.
    pub async fn adopt(&mut self, base: Option<SnapshotId>) -> Result<()> {
        if let SandboxState::Running(record) = &self.meta.state {
            let Some(base) = base else { bail!(Damaged, "its row names no snapshot") };
            let spec = self.guest_spec(&self.meta, self.commands.link.clone());
            self.guest = Guest::adopt(&self.host, spec, record, self.host.pin_unchecked(base).await?).await?;
        }
        Ok(())
    }

    /// Gets the sandbox going again under a new daemon, given how [`Self::adopt`] ended.
    pub async fn take_over(&mut self, adopted: Result<()>) {
        let caught = |snapshot: &Pin| SnapshotMeta::of(snapshot).map(|meta| meta.running).unwrap_or_default();
        let is_foreign = self.is_from_another_engine();
        let why = match (&self.meta.state, &mut self.guest, adopted) {
            (SandboxState::Paused, ..) if is_foreign => {
                return self.fail_without_guest(CrashCause::Host, None, "it was paused on another engine".into()).await;
            }
            (SandboxState::Paused, ..) => return self.commands.update_from(&caught(&self.head)),
            (SandboxState::Failed(_), ..) => return self.commands.end(self.refusal()).await,
            (_, None, Ok(())) => "it was lost while the daemon or the host was down".into(),
            (_, None, Err(error)) => format!("it could not be adopted: {error}"),
            (_, Some(guest), _) => match guest.recover().await {
                Ok(()) => {
                    let base =
                        self.host.pin_unchecked(guest.base.clone().unwrap_or_else(|| self.head.id().clone())).await;
                    return self.commands.reconcile_later(base.as_ref().map(caught).unwrap_or_default());
                }
                Err(error) => format!("the new daemon could not take it over: {error}"),
            },
        };
        self.fail(CrashCause::Host, why).await;
    }

    /// Restores `from` and commits the row that names the new guest. A failure changes nothing.
    /// `result` gives a key and a result to commit with it.
    async fn commit_new_guest(
        &mut self,
        from: &Pin,
        mut meta: SandboxMeta,
        link: Arc<Link>,
        result: impl FnOnce() -> Result<Option<(String, String)>>,
    ) -> Result<Guest> {
        let guest = Guest::restore(&self.host, self.guest_spec(&meta, link), from, false).await?;
        (meta.state, meta.paused_for_memory) = (SandboxState::Running(guest.instance.record()), false);
        if meta.expires.is_some_and(|expires| expires <= SystemTime::now()) {
            meta.renew();
        }
        let committed =
            async { self.commit(self.row(&meta, from.id(), Some(&guest))?, result()?, Durability::Synced).await };
        if let Err(error) = committed.await {
            guest.destroy().await;
            return Err(error);
        }
        (self.meta, self.head) = (meta, from.clone());
        self.space.mark_changed();
        Ok(guest)
    }

    /// The epoch goes on, and with it every command and transfer.
    pub(super) async fn wake(&mut self) -> Result<()> {
        let (head, commands, snapshot) = (self.head.clone(), self.commands.clone(), SnapshotMeta::of(&self.head)?);
        self.reserve_for(self.meta.profile.size).await?;
        // Or a daemon that died just after the commit would count the whole pause against their time-outs.
        commands.note_running_times().await;
        // Frozen, and on a link of its own, until the row names it. What it did before that could be lost, and then
        // be done again, differently, in the same epoch.
        let first_link = Link::frozen(self.host.config.time_scale);
        let mut guest = self.commit_new_guest(&head, self.meta.clone(), first_link, || Ok(None)).await?;
        commands.reconcile(&snapshot.running, &guest.welcome);
        guest.relink(commands.link.clone()).await;
        self.guest = Some(guest);
        self.publish();
        commands.note_running_times().await;
        self.announce("resumed", EventKind::SandboxResumed, "", "");
        Ok(())
    }

    pub(super) async fn roll_back_keeping(
        &mut self,
        to: &Pin,
        keep: Option<SnapshotOptions>,
        key: Option<String>,
    ) -> Result<Reply> {
        if to.snapshot().tree != self.head.snapshot().tree {
            let (snapshot, sandbox) = (to.id(), &self.sandbox.id);
            bail!(InvalidArgument, "{snapshot} is not in the tree of {sandbox}; create a sandbox from it instead");
        }
        let kept = match keep {
            Some(options) => Some(self.snapshot_once(options, key.as_ref().map(|key| format!("keep/{key}"))).await?),
            None => None,
        };
        self.roll_back(to, key, RollbackReport { kept, ..Default::default() }).await
    }

    /// The rollback may fail after its snapshot is taken, and be retried.
    async fn snapshot_once(&mut self, options: SnapshotOptions, key: Option<String>) -> Result<SnapshotId> {
        if let Some((key, tenant)) = key.clone().map(|key| (key, self.sandbox.tenant.clone()))
            && let Some(earlier) = self.host.with_store(move |store| store.request(&tenant, &key)).await?
        {
            return Ok(self.host.pin_unchecked(earlier.parse()?).await?.id().clone());
        }
        Ok(Box::pin(self.handle(Request::Snapshot(SnapshotOptions { key, ..options }))).await?.head.id().clone())
    }

    /// Adds the side effects to `report`, and records that under `key`.
    pub(super) async fn roll_back(&mut self, to: &Pin, key: Option<String>, report: RollbackReport) -> Result<Reply> {
        let report = self.begin_epoch(to, key, report, false).await?;
        let line = format!("rolled back to {}, starting epoch {}", to.id(), self.meta.epoch);
        self.announce(line, EventKind::SandboxRolledBack, to.id().as_str(), "");
        Ok(Reply { report, ..self.reply() })
    }

    /// Ends the present epoch, and starts one from `to`.
    pub(super) async fn begin_epoch(
        &mut self,
        to: &Pin,
        key: Option<String>,
        mut report: RollbackReport,
        is_recovery: bool,
    ) -> Result<RollbackReport> {
        let (sandbox, snapshot, crashed_disk) = (self.sandbox.clone(), SnapshotMeta::of(to)?, self.meta.crashed_disk());
        let (epoch, link) = (self.meta.epoch + 1, Link::new(self.host.config.time_scale));
        let recovery_epoch = if is_recovery { epoch } else { self.meta.recovery_epoch };
        let mut meta = SandboxMeta { epoch, recovery_epoch, ..self.meta.clone() };
        meta.begin_epoch_at(to.id(), &snapshot);
        // A cold boot gives one tree several sizes.
        if snapshot.profile.size.hardware() != meta.profile.size.hardware() {
            meta.profile.size = snapshot.profile.size;
        }
        self.reserve_for(meta.profile.size).await?;
        sandbox.reverse_ports.carry_to(&link);
        // The old guest stays until the new one has answered, so that a failure loses nothing.
        if let Some(guest) = &mut self.guest
            && let Err(error) = guest.freeze().await
        {
            return Err(self.recover_after(error).await);
        }
        // As late as can be, since what the old guest sent before it was frozen may still have been on its way out.
        let result = || {
            report.set_side_effects(sandbox.egress.since(snapshot.captured));
            key.map(|key| Ok((key, report.record()?))).transpose()
        };
        let guest = match self.commit_new_guest(to, meta, link.clone(), result).await {
            Ok(guest) => guest,
            Err(error) => return Err(self.recover_after(error).await),
        };
        let message = format!("sandbox {} was rolled back to {}, which ended epoch {}", sandbox.id, to.id(), epoch - 1);
        self.commands.end(Error::new(Reason::EpochEnded, message)).await;
        let logs = self.host.logs.join(sandbox.id.as_str());
        self.commands = Commands::open(logs, epoch, link, self.command_audit.clone(), false).await;
        self.commands.reconcile(&snapshot.running, &guest.welcome);
        self.publish();
        self.guest.replace(guest).into_iter().for_each(Guest::destroy_later);
        self.remove_crashed_disk(crashed_disk).await;
        Ok(report)
    }
}
