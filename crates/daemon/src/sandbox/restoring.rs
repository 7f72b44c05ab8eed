//! Giving a sandbox a new VM: a rollback, or waking it.

use std::{sync::Arc, time::SystemTime};

use sandtree_store::{Pin, SandboxChange, Store};

use super::{Condition, Driver, Outcome, SnapshotWish};
use crate::{
    commands::Commands,
    engine::{Guest, Started},
    error::{Error, Reason, Result},
    guest::Link,
    model::{self, SandboxMeta, SandboxState, SnapshotMeta},
};

impl Driver {
    /// Restores `from` and commits the row that names the new VM. A failure changes nothing.
    async fn replace_vm(
        &mut self,
        from: &Pin,
        mut meta: SandboxMeta,
        link: Arc<Link>,
        request: Option<(String, String)>,
    ) -> Result<Started> {
        let parts = &self.parts;
        let guest =
            Guest { host_name: parts.id.to_string(), profile: meta.profile.clone(), link, console: parts.log.clone() };
        let started = self.engine.restore(guest, from, false).await?;
        meta.state = SandboxState::Running(started.machine.record());
        if meta.expires.is_some_and(|expires| expires <= SystemTime::now()) {
            meta.renew();
        }
        let changes = parts.changes(SandboxChange::Update, &meta, (from.id(), Some(from.id())), &parts.meta.kept());
        if let Err(error) = async { self.commit(changes?, request, true).await }.await {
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
        // Or a daemon that died just after the commit would count the whole pause against their time-outs.
        commands.note_running_times().await;
        // Frozen, and on a link of its own, until the row names it. What it did before that could be lost, and then
        // be done again, differently, in the same epoch.
        let greeter = Link::frozen(self.engine.pace);
        let Started { mut machine, welcome } = self.replace_vm(&head, self.parts.meta.clone(), greeter, None).await?;
        commands.reconcile(&snapshot.running, &welcome);
        machine.relink(commands.link.clone()).await;
        self.enter(Condition::Running { machine, base: head.id().clone() }).await;
        self.publish();
        commands.note_running_times().await;
        self.parts.note("resumed").await;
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
        let result = kept.as_ref().map(|kept| kept.id().to_string()).unwrap_or_default();
        self.roll_back(to, request.map(|key| (key, result))).await?;
        Ok(Outcome { kept, ..self.outcome() })
    }

    /// The rollback may fail after its snapshot is taken, and be retried.
    async fn snapshot_once(&mut self, wish: SnapshotWish, request: Option<String>) -> Result<Pin> {
        if let Some(key) = request.clone() {
            let find = move |store: &Store| store.request(&key)?.map(|id| store.pin(&id.parse()?)).transpose();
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

    pub(super) async fn roll_back(&mut self, to: Pin, request: Option<(String, String)>) -> Result<()> {
        let id = self.parts.id.clone();
        let snapshot: SnapshotMeta = model::decode(&to.snapshot().meta)?;
        let (epoch, link) = (self.parts.meta.epoch + 1, Link::new(self.engine.pace));
        let mut meta = SandboxMeta { epoch, ..self.parts.meta.clone() };
        meta.begin_epoch_at(to.id(), &snapshot);
        // A cold boot gives one tree several sizes.
        if snapshot.profile.size.hardware() != meta.profile.size.hardware() {
            meta.profile.size = snapshot.profile.size;
        }
        // The old VM stays until the new one has answered, so that a failure loses nothing.
        if let Condition::Running { machine, .. } = &mut self.parts.condition
            && let Err(error) = machine.freeze().await
        {
            return Err(self.run_on_after(error).await);
        }
        let Started { machine, welcome } = match self.replace_vm(&to, meta, link.clone(), request).await {
            Ok(started) => started,
            Err(error) => return Err(self.run_on_after(error).await),
        };

        let message = format!("sandbox {id} was rolled back to {}, which ended epoch {}", to.id(), epoch - 1);
        self.parts.commands.end(Error::new(Reason::EpochEnded, message)).await;
        self.parts.commands = Commands::open(self.engine.logs.join(id.as_str()), epoch, link, false).await;
        self.parts.commands.reconcile(&snapshot.running, &welcome);
        self.publish();
        self.enter(Condition::Running { machine, base: to.id().clone() }).await;
        self.parts.note(format!("rolled back to {}, starting epoch {epoch}", to.id())).await;
        Ok(())
    }
}
