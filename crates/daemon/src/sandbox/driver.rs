//! The task that owns a sandbox.

use std::{future::pending, ops::Deref, sync::Arc, time::Instant};

use sandtree_store::{Durability, Pin, Request, SandboxChange, SnapshotId};
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Envelope, Failure, Holdings, Identity, Order, Outcome, Receipt, Sandbox, SnapshotWish, View, deleted,
    expiry::{self, Activity},
    lifecycle::{self, Action, State, Verdict},
};
use crate::{
    admission::Admission,
    commands::Commands,
    engine::{Engine, Machine, Space},
    error::{Error, Reason, Result},
    model::{self, CheckpointMode, Crash, CrashCause, SandboxMeta, SandboxState, SnapshotKind},
    ops::EventKind,
};

const QUEUED_ORDERS: usize = 64;

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each sandbox")]
pub enum Condition {
    /// `base` is the snapshot that the VM was restored from, and may still read pages of.
    Running {
        machine: Machine,
        base: SnapshotId,
    },
    Paused,
    Failed(Failure),
}

/// A sandbox as the catalog has it.
#[derive(Debug)]
pub struct Parts {
    pub identity: Arc<Identity>,
    pub meta: SandboxMeta,
    pub head: Pin,
    pub condition: Condition,
    pub commands: Arc<Commands>,
    pub holdings: Holdings,
}

impl Deref for Parts {
    type Target = Arc<Identity>;

    fn deref(&self) -> &Arc<Identity> {
        &self.identity
    }
}

#[derive(Debug)]
pub struct Driver {
    pub(super) engine: Arc<Engine>,
    pub(super) admission: Arc<Admission>,
    pub(super) parts: Parts,
    view: watch::Sender<View>,
    orders: mpsc::Receiver<Envelope>,
    /// Commands that wait for a checkpoint after their success.
    pub(super) successes: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    success_sender: mpsc::UnboundedSender<oneshot::Sender<()>>,
    pub(super) activity: Arc<Activity>,
    pub(super) expiry_retry: Instant,
    pub(super) space: watch::Receiver<Space>,
}

impl Parts {
    fn view(&self) -> View {
        View {
            meta: Arc::new(self.meta.clone()),
            head: self.head.id().clone(),
            tree: self.head.snapshot().tree.clone(),
            commands: self.commands.clone(),
        }
    }

    pub fn row(
        &self,
        meta: &SandboxMeta,
        head: &SnapshotId,
        base: Option<&SnapshotId>,
    ) -> Result<sandtree_store::SandboxState> {
        Ok(sandtree_store::SandboxState {
            id: self.id.clone(),
            head: Some(head.clone()),
            base: base.cloned(),
            meta: model::encode(meta)?,
        })
    }

    /// The changes that write `meta`, with the snapshots that it keeps if those differ from `before`.
    pub fn changes(
        &self,
        write: impl FnOnce(sandtree_store::SandboxState) -> SandboxChange,
        meta: &SandboxMeta,
        (head, base): (&SnapshotId, Option<&SnapshotId>),
        before: &[SnapshotId],
    ) -> Result<Vec<SandboxChange>> {
        let keep =
            Some(meta.kept()).filter(|kept| kept != before).map(|kept| SandboxChange::Keep(self.id.clone(), kept));
        Ok([write(self.row(meta, head, base)?)].into_iter().chain(keep).collect())
    }
}

impl Driver {
    pub fn new(engine: Arc<Engine>, admission: Arc<Admission>, parts: Parts) -> (Self, Sandbox) {
        engine.ops.labels(parts.id.as_str(), &parts.meta.labels);
        let (view, viewer) = watch::channel(parts.view());
        let (sender, orders) = mpsc::channel(QUEUED_ORDERS);
        let ((success_sender, successes), activity) = (mpsc::unbounded_channel(), Arc::<Activity>::default());
        let mut space = engine.space.subscribe();
        space.mark_changed();
        let sandbox = Sandbox {
            identity: parts.identity.clone(),
            view: viewer,
            orders: sender,
            activity: activity.clone(),
            admission: admission.clone(),
            starting: Default::default(),
        };
        let driver = Self {
            engine,
            admission,
            parts,
            view,
            orders,
            successes,
            success_sender,
            activity,
            expiry_retry: Instant::now(),
            space,
        };
        driver.publish();
        (driver, sandbox)
    }

    /// Returns when the sandbox is deleted. `unlist` runs just before that is acknowledged.
    pub async fn run(mut self, unlist: impl FnOnce()) {
        while let Some((order, reply)) = self.next_order().await {
            let deleting = matches!(order, Order::Delete);
            let outcome = self.obey(order).await;
            self.settle_holdings();
            self.engine.garbage.notify_one();
            // A caller that has gone needs no reply.
            match (outcome, reply) {
                (Ok(outcome), reply) if deleting => {
                    unlist();
                    let (ops, event) = (self.engine.ops.clone(), self.parts.event(EventKind::SandboxDeleted));
                    drop(self);
                    ops.event(event);
                    return reply.map_or((), |reply| drop(reply.send(Ok(outcome))));
                }
                (outcome, Some(reply)) => drop(reply.send(outcome)),
                (Ok(_), None) => {}
                (Err(error), None) => {
                    self.expiry_retry = Instant::now() + expiry::RETRY;
                    self.parts.note(format!("could not expire: {error}"));
                }
            }
        }
    }

    /// Sees to all that happens by itself, until there is an order. One that an expiry gives has nobody to reply to.
    async fn next_order(&mut self) -> Option<(Order, Option<oneshot::Sender<Result<Outcome>>>)> {
        loop {
            let vm_ended = async {
                match &self.parts.condition {
                    Condition::Running { machine, .. } => machine.ended().await,
                    _ => pending().await,
                }
            };
            let expiry = self.next_expiry().map(|(left, ..)| left);
            let due = async {
                // Even a sleep of no time is not ready at once.
                if let Some(left) = expiry.filter(|left| !left.is_zero()) {
                    tokio::time::sleep(left).await;
                }
            };
            // In this order, so that a renewal that is waiting beats the end of the lifetime, and so that commands that
            // keep succeeding keep out neither.
            tokio::select! {
                biased;
                how = vm_ended => self.vm_ended(how).await,
                Ok(()) = self.space.changed() => self.mind_space().await,
                envelope = self.orders.recv() => {
                    let (order, share, reply) = envelope?;
                    self.parts.holdings.share = self.parts.holdings.share.take().or(share);
                    return Some((order, Some(reply)));
                }
                () = due, if expiry.is_some() => {
                    if let Some((_, order, why)) = self.next_expiry().filter(|(left, ..)| left.is_zero()) {
                        self.parts.note(why);
                        return Some((order, None));
                    }
                }
                Some(waiting) = self.successes.recv() => self.checkpoint_for(waiting).await,
            }
        }
    }

    pub(super) async fn obey(&mut self, order: Order) -> Result<Outcome> {
        match order {
            Order::Resume => self.fail_if_hung().await,
            Order::Pause if self.parts.meta.paused_for_memory => self.stay_paused().await?,
            _ => {}
        }
        let state = match self.parts.condition {
            Condition::Running { .. } => State::Running,
            Condition::Paused => State::Paused,
            Condition::Failed(_) => State::Failed,
        };
        let action = match order {
            Order::Snapshot(_) => Action::Snapshot,
            Order::ForkPoint => Action::ForkPoint,
            Order::Rollback { .. } | Order::Undo { .. } => Action::Rollback,
            Order::Update(_) | Order::LetGo(_) | Order::HoldStill(_) => Action::Update,
            Order::Pause | Order::PauseForMemory => Action::Pause,
            Order::Resume => Action::Resume,
            Order::Wake | Order::WakeAfterShortage => Action::Wake,
            Order::Delete => Action::Delete,
        };
        match lifecycle::admit(state, action) {
            Verdict::Do => {}
            Verdict::AlreadyDone => return Ok(self.outcome()),
            Verdict::WakeFirst => drop(Box::pin(self.obey(Order::Wake)).await?),
            Verdict::Refuse => return Err(self.refusal()),
        }
        match order {
            Order::Snapshot(wish) => return self.snapshot(wish).await,
            Order::ForkPoint => return self.snapshot(SnapshotWish::new(SnapshotKind::Fork)).await,
            Order::Pause => return self.snapshot(SnapshotWish::new(SnapshotKind::Pause)).await,
            Order::PauseForMemory => {
                return self
                    .snapshot(SnapshotWish { for_memory: true, ..SnapshotWish::new(SnapshotKind::Pause) })
                    .await;
            }
            Order::HoldStill(released) => self.hold_still(released).await,
            Order::WakeAfterShortage if !self.parts.meta.paused_for_memory => {}
            Order::Rollback { to, keep, request } => return self.roll_back_keeping(to, keep, request).await,
            Order::Undo { request, sight } => return self.undo(request, sight).await,
            Order::Update(update) => self.update(update).await?,
            Order::LetGo(snapshot) => self.let_go(&snapshot).await?,
            Order::Wake if !self.parts.meta.wakes_on_use() => {
                return Err(Error::new(
                    Reason::WrongState,
                    format!("sandbox {} is paused; resume it first", self.parts.id),
                ));
            }
            Order::Resume if state == State::Failed => return self.revive().await,
            Order::Resume | Order::Wake | Order::WakeAfterShortage => self.wake().await?,
            Order::Delete => self.delete().await?,
        }
        Ok(self.outcome())
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.parts.condition, Condition::Running { .. })
    }

    pub(super) fn refusal(&self) -> Error {
        match &self.parts.condition {
            Condition::Failed(failure) => failure.error(&self.parts.id),
            _ => Error::new(Reason::WrongState, format!("sandbox {} is not running", self.parts.id)),
        }
    }

    pub(super) fn outcome(&self) -> Outcome {
        Outcome {
            view: self.view.borrow().clone(),
            head: self.parts.head.clone(),
            zeroed_pages: 0,
            verification: None,
            receipt: Receipt::default(),
            recovered_from: None,
        }
    }

    pub(super) fn publish(&self) {
        let after_success = self.parts.meta.checkpoints.mode == CheckpointMode::AfterSuccess;
        *self.parts.commands.successes.lock() = after_success.then(|| self.success_sender.clone());
        self.parts.commands.set_counted(self.parts.meta.commands_counted);
        self.view.send_replace(self.parts.view());
    }

    /// `request` is a key and a result.
    pub(super) async fn commit(
        &self,
        changes: Vec<SandboxChange>,
        request: Option<(String, String)>,
        synced: bool,
    ) -> Result<()> {
        let request = request.map(|(key, result)| Request { tenant: self.parts.tenant.clone(), key, result });
        let durability = if synced { Durability::Synced } else { Durability::Lazy };
        self.engine.with_store(move |store| store.change_sandboxes(&changes, request.as_ref(), durability)).await
    }

    /// Commits a change to the row alone. Unless `synced`, a power cut may undo it.
    pub(super) async fn save(&mut self, mut meta: SandboxMeta, synced: bool) -> Result<()> {
        meta.trim_checkpoints();
        let base = match &self.parts.condition {
            Condition::Running { base, .. } => Some(base),
            _ => None,
        };
        let changes =
            self.parts.changes(SandboxChange::Update, &meta, (self.parts.head.id(), base), &self.parts.meta.kept())?;
        self.commit(changes, None, synced).await?;
        self.parts.meta = meta;
        self.publish();
        Ok(())
    }

    /// Destroys the VM that the sandbox had, or the disk that was kept after a crash.
    pub(super) async fn enter(&mut self, condition: Condition) {
        match std::mem::replace(&mut self.parts.condition, condition) {
            Condition::Running { machine, .. } => machine.destroy().await,
            Condition::Failed(Failure { crash: Crash { disk: Some(vm), .. }, .. }) => {
                self.engine.remove_kept_disk(vm).await
            }
            Condition::Failed(_) | Condition::Paused => {}
        }
        self.settle_holdings();
    }

    /// Gets the sandbox going again under a new daemon.
    pub async fn take_over(&mut self) {
        match &mut self.parts.condition {
            Condition::Running { machine, base } => match machine.recover().await {
                Ok(()) => {
                    let base = base.clone();
                    let base = self.engine.with_store(move |store| store.pin(&base)).await;
                    let meta = base.and_then(|base| model::decode::<model::SnapshotMeta>(&base.snapshot().meta));
                    self.parts.commands.reconcile_later(meta.map(|meta| meta.running).unwrap_or_default());
                }
                Err(error) => {
                    self.fail(CrashCause::Host, format!("the new daemon could not take over its VM: {error}")).await;
                }
            },
            Condition::Paused => {}
            Condition::Failed(_) if matches!(self.parts.meta.state, SandboxState::Failed(_)) => {
                self.parts.commands.end(self.refusal()).await;
            }
            Condition::Failed(_) => self.report_failure().await,
        }
    }

    async fn delete(&mut self) -> Result<()> {
        self.commit(vec![SandboxChange::Delete(self.parts.id.clone())], None, true).await?;
        self.parts.commands.end(deleted(&self.parts.id)).await;
        self.enter(Condition::Paused).await;
        self.parts.write_notes().await;
        self.engine.remove_logs(self.parts.id.as_str()).await;
        tracing::info!(sandbox = %self.parts.id, tenant = %self.parts.tenant, event = "deleted");
        Ok(())
    }
}
