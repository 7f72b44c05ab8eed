//! The task that owns a sandbox.

use std::{fmt, future::pending, sync::Arc, time::Instant};

use sandtree_common::{Result, bail, limits};
use sandtree_guest_client::{Link, Log, commands::Commands};
use sandtree_store::{Durability, Pin, SandboxChange, SandboxId, SnapshotId, Tenant};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use super::{
    Envelope, Reply, Request, Reservations, Sandbox, SandboxView, SnapshotOptions,
    command_audit::CommandAudit,
    deleted, expiry,
    state::{Transition, transition},
};
use crate::{
    guest::{CONSOLE, Guest, GuestSpec},
    host::{Host, Space},
    model::{self, CheckpointMode, SandboxMeta, SandboxState, SnapshotKind},
    observe::{Event, EventKind},
    quota::Resource,
};

const QUEUED_REQUESTS: usize = 64;

/// What a sandbox is made from, whether it is new or comes from the catalog.
#[derive(Debug)]
pub struct SandboxRecord {
    pub id: SandboxId,
    pub tenant: Tenant,
    pub meta: SandboxMeta,
    pub head: Pin,
    pub reservations: Reservations,
}

pub struct SandboxActor {
    pub sandbox: Arc<Sandbox>,
    pub meta: SandboxMeta,
    /// Present exactly while the state is [`SandboxState::Running`], once the actor runs.
    pub guest: Option<Guest>,
    pub(super) host: Arc<Host>,
    pub(super) head: Pin,
    pub(super) commands: Arc<Commands>,
    pub(super) command_audit: Arc<CommandAudit>,
    pub(super) reservations: Reservations,
    view: watch::Sender<SandboxView>,
    requests: mpsc::Receiver<Envelope>,
    /// Commands that wait for a checkpoint after their success.
    pub(super) successes: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    success_sender: mpsc::UnboundedSender<oneshot::Sender<()>>,
    pub(super) expiry_retry: Instant,
    pub(super) space: watch::Receiver<Space>,
}

fn view_of(meta: &SandboxMeta, head: &Pin, commands: &Arc<Commands>) -> SandboxView {
    let (head, tree) = (head.id().clone(), head.snapshot().tree.clone());
    SandboxView { meta: Arc::new(meta.clone()), head, tree, commands: commands.clone() }
}

impl SandboxActor {
    /// It has no guest yet. Its logs go on from whatever an earlier daemon left.
    pub async fn open(host: Arc<Host>, SandboxRecord { id, tenant, meta, head, reservations }: SandboxRecord) -> Self {
        let (logs, quotas) = (host.logs.join(id.as_str()), host.quotas.clone());
        let command_audit = Arc::new(CommandAudit {
            observer: host.observer.clone(),
            tenant: tenant.clone(),
            sandbox: id.clone(),
            output: quotas.charge(&tenant, Resource::OutputBytes, 0).into(),
            quotas: quotas.clone(),
        });
        let (link, was_running) = (Link::new(host.config.time_scale), matches!(meta.state, SandboxState::Running(_)));
        let commands = Commands::open(logs.clone(), meta.epoch, link, command_audit.clone(), was_running).await;
        let (view, views) = watch::channel(view_of(&meta, &head, &commands));
        let ((sender, requests), (success_sender, successes)) =
            (mpsc::channel(QUEUED_REQUESTS), mpsc::unbounded_channel());
        let log = Log::reopen(logs.join("console"), CONSOLE);
        let egress = host.networks.egress(&tenant, id.as_str(), &logs, meta.network.clone());
        let (reverse_ports, activity, starting, unwritten, writing) = Default::default();
        let [connections, previews] =
            [limits::TUNNELS, limits::PREVIEW_REQUESTS].map(|most| Arc::new(Semaphore::new(most)));
        let sandbox = Arc::new(Sandbox {
            connections,
            previews,
            id,
            tenant,
            log,
            egress,
            reverse_ports,
            activity,
            views,
            requests: sender,
            quotas,
            starting,
            unwritten,
            writing,
        });
        let (space, expiry_retry) = (host.space.subscribe(), Instant::now());
        Self {
            sandbox,
            meta,
            guest: None,
            host,
            head,
            commands,
            command_audit,
            reservations,
            view,
            requests,
            successes,
            success_sender,
            expiry_retry,
            space,
        }
    }

    /// Its policy and its limits come from the sandbox, and never from the snapshot that is restored.
    pub(super) fn guest_spec(&self, meta: &SandboxMeta, link: Arc<Link>) -> GuestSpec {
        let Sandbox { id, tenant, log, egress, .. } = &*self.sandbox;
        let plain = GuestSpec::new(Some(tenant.clone()), meta.profile.clone(), link, log.clone());
        GuestSpec { host_name: id.to_string(), limits: meta.limits, egress: Some(egress.clone()), ..plain }
    }

    /// Makes its state visible, and starts its task. `unlist` runs just before its deletion is acknowledged.
    pub fn spawn(mut self, unlist: impl FnOnce() + Send + 'static) {
        self.host.observer.labels(self.sandbox.id.as_str(), &self.meta.labels);
        self.space.mark_changed();
        self.publish();
        tokio::spawn(self.run(unlist));
    }

    async fn run(mut self, unlist: impl FnOnce()) {
        while let Some((request, sender)) = self.next_request().await {
            let deleting = matches!(request, Request::Delete);
            let reply = self.handle(request).await;
            self.release_surplus();
            self.host.collect_soon();
            // A caller that has gone needs no reply.
            match (reply, sender) {
                (Ok(reply), sender) if deleting => {
                    unlist();
                    let (observer, event) = (self.host.observer.clone(), self.event(EventKind::SandboxDeleted));
                    drop(self);
                    observer.event(event);
                    return sender.map_or((), |sender| drop(sender.send(Ok(reply))));
                }
                (reply, Some(sender)) => drop(sender.send(reply)),
                (Ok(_), None) => {}
                (Err(error), None) => {
                    self.expiry_retry = Instant::now() + expiry::RETRY;
                    self.sandbox.log_event(format!("could not expire: {error}"));
                }
            }
        }
    }

    /// Handles all that happens by itself, until there is a request. One that an expiry makes has nobody to reply to.
    async fn next_request(&mut self) -> Option<(Request, Option<oneshot::Sender<Result<Reply>>>)> {
        loop {
            let guest_ended = async {
                match &self.guest {
                    Some(guest) => guest.instance.ended().await,
                    None => pending().await,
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
                () = guest_ended => self.guest_ended().await,
                Ok(()) = self.space.changed() => self.stall_if_disk_is_full().await,
                envelope = self.requests.recv() => {
                    let (request, memory, sender) = envelope?;
                    if let Some(memory) = memory.filter(|_| self.guest.is_none()) {
                        self.reservations.memory = memory;
                    }
                    return Some((request, Some(sender)));
                }
                () = due, if expiry.is_some() => {
                    if let Some((_, request, why)) = self.next_expiry().filter(|(left, ..)| left.is_zero()) {
                        self.sandbox.log_event(why);
                        return Some((request, None));
                    }
                }
                Some(waiting) = self.successes.recv() => self.checkpoint_for(waiting).await,
            }
        }
    }

    pub(super) async fn handle(&mut self, request: Request) -> Result<Reply> {
        match request {
            Request::Resume => self.fail_if_hung().await,
            // The owner now wants it paused too.
            Request::Pause if self.meta.paused_for_memory => {
                self.save(SandboxMeta { paused_for_memory: false, ..self.meta.clone() }, Durability::Synced).await?;
            }
            _ => {}
        }
        match transition(&self.meta.state, &request) {
            Transition::Do => {}
            Transition::AlreadyDone => return Ok(self.reply()),
            Transition::WakeFirst => drop(Box::pin(self.handle(Request::Wake)).await?),
            Transition::Refuse => return Err(self.refusal()),
        }
        let pause = SnapshotOptions::new(SnapshotKind::Pause);
        match request {
            Request::Snapshot(options) => return self.snapshot(options).await,
            Request::ForkPoint => return self.snapshot(SnapshotOptions::new(SnapshotKind::Fork)).await,
            Request::Pause => return self.snapshot(pause).await,
            Request::PauseForMemory => return self.snapshot(SnapshotOptions { for_memory: true, ..pause }).await,
            Request::Freeze(released) => self.freeze_until(released).await,
            Request::WakeAfterShortage if !self.meta.paused_for_memory => {}
            Request::Rollback { to, keep, key } => return self.roll_back_keeping(to.pin(), keep, key).await,
            Request::Undo { key, visibility } => return self.undo(key, visibility).await,
            Request::Update(update) => self.update(update).await?,
            Request::Release(snapshot) => self.release(&snapshot).await?,
            Request::Wake if !self.meta.wakes_on_use() => {
                bail!(WrongState, "sandbox {} is paused; resume it first", self.sandbox.id);
            }
            Request::Resume if self.meta.failure().is_some() => return self.resume_failed().await,
            Request::Resume | Request::Wake | Request::WakeAfterShortage => self.wake().await?,
            Request::Delete => self.delete().await?,
        }
        Ok(self.reply())
    }

    pub(super) fn reply(&self) -> Reply {
        let (verification, report, recovered_from) = Default::default();
        Reply { view: self.view.borrow().clone(), head: self.head.clone(), verification, report, recovered_from }
    }

    pub(super) fn publish(&self) {
        let after_success = self.meta.checkpoints.mode == CheckpointMode::AfterSuccess;
        *self.commands.successes.lock() = after_success.then(|| self.success_sender.clone());
        self.commands.set_counted(self.meta.commands_counted);
        self.view.send_replace(view_of(&self.meta, &self.head, &self.commands));
    }

    pub(super) fn event(&self, kind: EventKind) -> Event {
        Event::new(kind, self.sandbox.tenant.as_str(), self.sandbox.id.as_str())
    }

    /// Writes `line` to the sandbox's log, and tells those who watch events.
    pub(super) fn announce(&self, line: impl fmt::Display, kind: EventKind, target: &str, detail: &str) {
        self.sandbox.log_event(line);
        self.host.observer.event(self.event(kind).target(target).detail(detail));
    }

    /// Its row with `meta`, and the snapshots that it then keeps, if those change.
    pub(super) fn row(
        &self,
        meta: &SandboxMeta,
        head: &SnapshotId,
        guest: Option<&Guest>,
    ) -> Result<(sandtree_store::SandboxState, Option<Vec<SnapshotId>>)> {
        let (id, head, base) =
            (self.sandbox.id.clone(), Some(head.clone()), guest.and_then(|guest| guest.base.clone()));
        let row = sandtree_store::SandboxState { id, head, base, meta: model::encode(meta)? };
        Ok((row, Some(meta.kept()).filter(|kept| *kept != self.meta.kept())))
    }

    /// Commits a row from [`Self::row`], with the result of a call under its key.
    pub(super) async fn commit(
        &self,
        (row, kept): (sandtree_store::SandboxState, Option<Vec<SnapshotId>>),
        result: Option<(String, String)>,
        durability: Durability,
    ) -> Result<()> {
        let result =
            result.map(|(key, result)| sandtree_store::Request { tenant: self.sandbox.tenant.clone(), key, result });
        let keep = kept.map(|kept| SandboxChange::Keep(row.id.clone(), kept));
        let changes: Vec<_> = [SandboxChange::Update(row)].into_iter().chain(keep).collect();
        self.host.with_store(move |store| store.change_sandboxes(&changes, result.as_ref(), durability)).await
    }

    /// Commits a change to the row alone.
    pub(super) async fn save(&mut self, mut meta: SandboxMeta, durability: Durability) -> Result<()> {
        meta.trim_checkpoints();
        self.commit(self.row(&meta, self.head.id(), self.guest.as_ref())?, None, durability).await?;
        self.meta = meta;
        self.publish();
        Ok(())
    }

    async fn delete(&mut self) -> Result<()> {
        let id = self.sandbox.id.clone();
        self.host.with_store(move |store| store.delete_sandbox(&id, Durability::Synced)).await?;
        self.discard().await;
        tracing::info!(sandbox = %self.sandbox.id, tenant = %self.sandbox.tenant, event = "deleted");
        Ok(())
    }

    /// Removes all that a sandbox with no row has on the host.
    pub async fn discard(&mut self) {
        self.commands.end(deleted(&self.sandbox.id)).await;
        if let Some(guest) = self.guest.take() {
            guest.destroy().await;
        }
        self.remove_crashed_disk(self.meta.crashed_disk()).await;
        self.sandbox.flush_log().await;
        self.host.remove_logs(self.sandbox.id.as_str()).await;
    }
}
