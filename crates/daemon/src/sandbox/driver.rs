//! The task that owns a sandbox.

use std::{fmt::Display, future::pending, sync::Arc, time::SystemTime};

use sandtree_store::{Durability, Pin, Request, SandboxChange, SandboxId, SnapshotId};
use tokio::sync::{mpsc, watch};

use super::{
    Envelope, Order, Outcome, Sandbox, SnapshotWish, View, deleted,
    lifecycle::{self, Action, State, Verdict},
};
use crate::{
    commands::Commands,
    engine::{Engine, Machine},
    error::{Error, Reason, Result},
    log::Log,
    model::{self, SandboxMeta, SandboxState, SnapshotKind},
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
    Failed(String),
}

/// A sandbox as the catalog has it.
#[derive(Debug)]
pub struct Parts {
    pub id: SandboxId,
    pub meta: SandboxMeta,
    pub head: Pin,
    pub condition: Condition,
    pub commands: Arc<Commands>,
    pub log: Arc<Log>,
}

#[derive(Debug)]
pub struct Driver {
    pub(super) engine: Arc<Engine>,
    pub(super) parts: Parts,
    view: watch::Sender<View>,
    orders: mpsc::Receiver<Envelope>,
}

pub(super) fn failed(id: &SandboxId, why: &str) -> Error {
    let advice = "roll it back, or resume it from its last snapshot";
    Error::new(Reason::SandboxFailed, format!("sandbox {id} has failed: {why}; {advice}"))
}

impl Parts {
    fn view(&self) -> View {
        View { meta: Arc::new(self.meta.clone()), head: self.head.id().clone(), commands: self.commands.clone() }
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

    /// Puts a line in the sandbox's log, and in the daemon's.
    pub async fn note(&self, event: impl Display) {
        let event = event.to_string();
        tracing::info!(sandbox = %self.id, ?event);
        let now = prost_types::Timestamp::from(SystemTime::now());
        self.log.append(format!("sandtree: {} {event}\n", prost_types::Timestamp { nanos: 0, ..now }).into()).await;
    }
}

impl Driver {
    pub fn new(engine: Arc<Engine>, parts: Parts) -> (Self, Sandbox) {
        let (view, viewer) = watch::channel(parts.view());
        let (sender, orders) = mpsc::channel(QUEUED_ORDERS);
        let sandbox = Sandbox { id: parts.id.clone(), log: parts.log.clone(), view: viewer, orders: sender };
        (Self { engine, parts, view, orders }, sandbox)
    }

    /// Returns when the sandbox is deleted. `unlist` runs just before that is acknowledged.
    pub async fn run(mut self, unlist: impl FnOnce()) {
        loop {
            let vm_ended = async {
                match &self.parts.condition {
                    Condition::Running { machine, .. } => machine.ended().await,
                    _ => pending().await,
                }
            };
            let (order, reply) = tokio::select! {
                biased;
                how = vm_ended => {
                    self.vm_ended(how).await;
                    continue;
                }
                envelope = self.orders.recv() => match envelope {
                    Some(envelope) => envelope,
                    None => return,
                },
            };
            let deleting = matches!(order, Order::Delete);
            let outcome = self.obey(order).await;
            self.engine.garbage.notify_one();
            // A caller that has gone needs no reply.
            if deleting && outcome.is_ok() {
                unlist();
                drop(self);
                return drop(reply.send(outcome));
            }
            drop(reply.send(outcome));
        }
    }

    async fn obey(&mut self, order: Order) -> Result<Outcome> {
        let state = match self.parts.condition {
            Condition::Running { .. } => State::Running,
            Condition::Paused => State::Paused,
            Condition::Failed(_) => State::Failed,
        };
        let action = match order {
            Order::Snapshot(_) => Action::Snapshot,
            Order::ForkPoint => Action::ForkPoint,
            Order::Rollback { .. } => Action::Rollback,
            Order::Pause => Action::Pause,
            Order::Resume => Action::Resume,
            Order::Wake => Action::Wake,
            Order::Delete => Action::Delete,
        };
        match lifecycle::admit(state, action) {
            Verdict::Do => {}
            Verdict::AlreadyDone => return Ok(self.outcome()),
            Verdict::WakeFirst => self.wake().await?,
            Verdict::Refuse => return Err(self.refusal()),
        }
        match order {
            Order::Snapshot(wish) => return self.snapshot(wish).await,
            Order::ForkPoint => return self.snapshot(SnapshotWish::new(SnapshotKind::Fork)).await,
            Order::Pause => return self.snapshot(SnapshotWish::new(SnapshotKind::Pause)).await,
            Order::Rollback { to, request } => self.roll_back(to, request).await?,
            Order::Resume if state == State::Failed => self.roll_back(self.parts.head.clone(), None).await?,
            Order::Resume | Order::Wake => self.wake().await?,
            Order::Delete => self.delete().await?,
        }
        Ok(self.outcome())
    }

    pub(super) fn refusal(&self) -> Error {
        match &self.parts.condition {
            Condition::Failed(why) => failed(&self.parts.id, why),
            _ => Error::new(Reason::WrongState, format!("sandbox {} is not running", self.parts.id)),
        }
    }

    pub(super) fn outcome(&self) -> Outcome {
        Outcome { view: self.view.borrow().clone(), head: self.parts.head.clone(), zeroed_pages: 0, audit: None }
    }

    pub(super) fn publish(&self) {
        self.view.send_replace(self.parts.view());
    }

    pub(super) async fn commit(&self, change: SandboxChange, request: Option<String>) -> Result<()> {
        let request = request.map(|key| Request { key, result: String::new() });
        self.engine
            .with_store(move |store| store.change_sandboxes(&[change], request.as_ref(), Durability::Synced))
            .await
    }

    /// Destroys the VM that the sandbox had.
    pub(super) async fn enter(&mut self, condition: Condition) {
        if let Condition::Running { machine, .. } = std::mem::replace(&mut self.parts.condition, condition) {
            machine.destroy().await;
        }
    }

    async fn vm_ended(&mut self, how: String) {
        if let Condition::Running { machine, .. } = &mut self.parts.condition {
            let why = machine.explain(how).await;
            self.fail(why).await;
        }
    }

    pub async fn fail(&mut self, why: String) {
        self.enter(Condition::Failed(why.clone())).await;
        self.parts.meta.state = SandboxState::Failed(why.clone());
        let row = self.parts.row(&self.parts.meta, self.parts.head.id(), None);
        // If this fails, the next daemon finds the VM gone and comes to the same state.
        if let Err(error) = async { self.commit(SandboxChange::Update(row?), None).await }.await {
            tracing::error!(sandbox = %self.parts.id, %error, "could not record a failure");
        }
        self.parts.note(format!("failed: {why}")).await;
        // First, so that a caller who gets the error finds the state that goes with it.
        self.publish();
        self.parts.commands.end(failed(&self.parts.id, &why)).await;
    }

    /// Gets the sandbox going again under a new daemon.
    pub async fn take_over(&mut self) {
        match &mut self.parts.condition {
            Condition::Running { machine, .. } => match machine.recover().await {
                Ok(()) => self.parts.commands.reconcile_later(),
                Err(error) => self.fail(format!("the new daemon could not take over its VM: {error}")).await,
            },
            Condition::Paused => {}
            Condition::Failed(why) if matches!(self.parts.meta.state, SandboxState::Failed(_)) => {
                self.parts.commands.end(failed(&self.parts.id, why)).await;
            }
            Condition::Failed(why) => {
                let why = why.clone();
                self.fail(why).await;
            }
        }
    }

    async fn delete(&mut self) -> Result<()> {
        self.commit(SandboxChange::Delete(self.parts.id.clone()), None).await?;
        self.parts.commands.end(deleted(&self.parts.id)).await;
        self.enter(Condition::Paused).await;
        self.engine.remove_logs(self.parts.id.as_str()).await;
        tracing::info!(sandbox = %self.parts.id, event = "deleted");
        Ok(())
    }
}
