//! Giving a sandbox a new VM: a rollback, or waking it.

use std::{sync::Arc, time::SystemTime};

use sandtree_store::{Pin, SandboxChange, Store};

use super::{Condition, Driver, Outcome, Receipt, SnapshotWish};
use crate::{
    engine::Started,
    error::{Error, Reason, Result},
    guest::Link,
    model::{self, SandboxMeta, SandboxState, SnapshotMeta},
    network,
    ops::EventKind,
};

impl Driver {
    /// Restores `from` and commits the row that names the new VM. A failure changes nothing.
    /// `request` gives a key and a result to commit with it.
    async fn replace_vm(
        &mut self,
        from: &Pin,
        mut meta: SandboxMeta,
        link: Arc<Link>,
        request: impl FnOnce() -> Result<Option<(String, String)>>,
    ) -> Result<Started> {
        let parts = &self.parts;
        let started = self.engine.restore(parts.guest(&meta, link), from).await?;
        meta.state = SandboxState::Running(started.machine.record());
        meta.paused_for_memory = false;
        if meta.expires.is_some_and(|expires| expires <= SystemTime::now()) {
            meta.renew();
        }
        let changes = parts.changes(SandboxChange::Update, &meta, (from.id(), Some(from.id())), &parts.meta.kept());
        if let Err(error) = async { self.commit(changes?, request()?, true).await }.await {
            started.machine.destroy().await;
            return Err(error);
        }
        (self.parts.meta, self.parts.head) = (meta, from.clone());
        self.space.mark_changed();
        Ok(started)
    }

    /// The epoch goes on, and with it every command and transfer.
    pub(super) async fn wake(&mut self) -> Result<()> {
        let (head, commands) = (self.parts.head.clone(), self.parts.commands.clone());
        let snapshot: SnapshotMeta = model::decode(&head.snapshot().meta)?;
        self.hold_enough_for(self.parts.meta.profile.size).await?;
        // Or a daemon that died just after the commit would count the whole pause against their time-outs.
        commands.note_running_times().await;
        // Frozen, and on a link of its own, until the row names it. What it did before that could be lost, and then
        // be done again, differently, in the same epoch.
        let greeter = Link::frozen(self.engine.pace);
        let Started { mut machine, welcome } =
            self.replace_vm(&head, self.parts.meta.clone(), greeter, || Ok(None)).await?;
        commands.reconcile(&snapshot.running, &welcome);
        machine.relink(commands.link.clone()).await;
        self.enter(Condition::Running { machine, base: head.id().clone() }).await;
        self.publish();
        commands.note_running_times().await;
        self.parts.note("resumed");
        self.engine.ops.event(self.parts.event(EventKind::SandboxResumed));
        Ok(())
    }

    pub(super) async fn roll_back_keeping(
        &mut self,
        to: Pin,
        keep: Option<SnapshotWish>,
        request: Option<String>,
    ) -> Result<Outcome> {
        self.check_target(&to)?;
        let kept = match keep {
            Some(wish) => Some(self.snapshot_once(wish, request.as_ref().map(|key| format!("keep/{key}"))).await?),
            None => None,
        };
        self.roll_back(to, request, Receipt { kept: kept.map(|kept| kept.id().clone()), ..Receipt::default() }).await
    }

    /// The rollback may fail after its snapshot is taken, and be retried.
    async fn snapshot_once(&mut self, wish: SnapshotWish, request: Option<String>) -> Result<Pin> {
        if let Some(key) = request.clone() {
            let tenant = self.parts.tenant.clone();
            let find = move |store: &Store| store.request(&tenant, &key)?.map(|id| store.pin(&id.parse()?)).transpose();
            if let Some(earlier) = self.engine.with_store(find).await? {
                return Ok(earlier);
            }
        }
        Ok(Box::pin(self.obey(super::Order::Snapshot(SnapshotWish { request, ..wish }))).await?.head)
    }

    fn check_target(&self, to: &Pin) -> Result<()> {
        if to.snapshot().tree != self.parts.head.snapshot().tree {
            return Err(Error::invalid(format!(
                "{} is not in the tree of {}; create a sandbox from it instead",
                to.id(),
                self.parts.id
            )));
        }
        Ok(())
    }

    /// Adds the side effects to `receipt`, and records that under `request`.
    pub(super) async fn roll_back(&mut self, to: Pin, request: Option<String>, receipt: Receipt) -> Result<Outcome> {
        let receipt = self.begin_epoch(&to, request, receipt, false).await?;
        self.parts.note(format!("rolled back to {}, starting epoch {}", to.id(), self.parts.meta.epoch));
        self.engine.ops.event(self.parts.event(EventKind::SandboxRolledBack).target(to.id().as_str()));
        Ok(Outcome { receipt, ..self.outcome() })
    }

    /// Ends the present epoch, and starts one from `to`.
    pub(super) async fn begin_epoch(
        &mut self,
        to: &Pin,
        request: Option<String>,
        mut receipt: Receipt,
        is_recovery: bool,
    ) -> Result<Receipt> {
        let id = self.parts.id.clone();
        let snapshot: SnapshotMeta = model::decode(&to.snapshot().meta)?;
        let (epoch, link) = (self.parts.meta.epoch + 1, Link::new(self.engine.pace));
        let mut meta = SandboxMeta { epoch, ..self.parts.meta.clone() };
        if is_recovery {
            meta.recovery_epoch = epoch;
        }
        meta.begin_epoch_at(to.id(), &snapshot);
        // A cold boot gives one tree several sizes.
        if snapshot.profile.size.hardware() != meta.profile.size.hardware() {
            meta.profile.size = snapshot.profile.size;
        }
        self.hold_enough_for(meta.profile.size).await?;
        self.parts.reverse_ports.carry_to(&link);
        // The old VM stays until the new one has answered, so that a failure loses nothing.
        if let Condition::Running { machine, .. } = &mut self.parts.condition
            && let Err(error) = machine.freeze().await
        {
            return Err(self.run_on_after(error).await);
        }
        let egress = self.parts.egress.clone();
        // As late as can be, since what the old VM sent before it was frozen may still have been on its way out.
        let record = || {
            receipt.side_effects = network::side_effects(&egress, snapshot.captured);
            request.map(|key| Ok((key, receipt.record()?))).transpose()
        };
        let Started { machine, welcome } = match self.replace_vm(to, meta, link.clone(), record).await {
            Ok(started) => started,
            Err(error) => return Err(self.run_on_after(error).await),
        };

        let message = format!("sandbox {id} was rolled back to {}, which ended epoch {}", to.id(), epoch - 1);
        self.parts.commands.end(Error::new(Reason::EpochEnded, message)).await;
        self.parts.commands = self.parts.open_commands(&self.engine, epoch, link, false).await;
        self.parts.commands.reconcile(&snapshot.running, &welcome);
        self.publish();
        let running = Condition::Running { machine, base: to.id().clone() };
        if !self.is_running() {
            self.enter(running).await;
        } else if let Condition::Running { machine, .. } = std::mem::replace(&mut self.parts.condition, running) {
            machine.destroy_later();
        }
        Ok(receipt)
    }
}
