//! SandboxService.

use std::{sync::Arc, time::UNIX_EPOCH};

use sandtree_proto::v1::{self, sandbox_service_server::SandboxService};
use sandtree_store::{SnapshotId, Store};
use tonic::{Request, Response};

use super::{Api, Attempt, Call, Replies, Reply, paging, policies, replies, wire};
use crate::{
    access::{Role, Sight},
    error::{Error, Result, blocking},
    limits::Pairs,
    model::{Crash, CrashCause, SandboxState, SnapshotKind},
    network::{self, Policy, PolicyChange},
    redact,
    sandbox::{Identity, Order, Receipt, Sandbox, SnapshotWish, Update, View},
};

pub(super) fn state(view: &View) -> v1::SandboxState {
    match &view.meta.state {
        SandboxState::Running(_) if view.commands.link.stalled().is_some() => v1::SandboxState::Stalled,
        SandboxState::Running(_) if view.commands.link.is_silent() => v1::SandboxState::Unresponsive,
        SandboxState::Running(_) => v1::SandboxState::Running,
        SandboxState::Paused => v1::SandboxState::Paused,
        SandboxState::Failed(_) => v1::SandboxState::Failed,
    }
}

fn describe_crash(why: &str, crash: Crash) -> v1::Crash {
    let cause = match crash.cause {
        CrashCause::Guest => v1::CrashCause::Guest,
        CrashCause::Host => v1::CrashCause::Host,
    };
    v1::Crash { cause: cause.into(), detail: why.into(), files_kept: crash.disk.is_some() }
}

/// For a sandbox whose head is known not to be deleted.
fn describe(sandbox: &Identity, view: &View) -> v1::Sandbox {
    let meta = &*view.meta;
    let failure = if let SandboxState::Failed(why) = &meta.state { Some(why) } else { None };
    v1::Sandbox {
        id: sandbox.id.to_string(),
        tenant: sandbox.tenant.to_string(),
        state: state(view).into(),
        failure: failure.cloned().unwrap_or_default(),
        crash: failure.map(|why| describe_crash(why, meta.crash)),
        paused_for_memory: meta.paused_for_memory,
        recovery_epoch: meta.recovery_epoch,
        template: meta.profile.template.clone(),
        size: Some(meta.profile.size.into()),
        limits: Some(meta.caps.into()),
        defaults: Some(meta.profile.defaults.clone().into()),
        labels: meta.labels.clone(),
        network: Some(network::policy_to_wire(&sandbox.egress.policy())),
        epoch: meta.epoch,
        snapshot_id: view.head.to_string(),
        create_time: Some(meta.created.into()),
        lifecycle: Some(meta.lifecycle.into()),
        expire_time: meta.expires.map(Into::into),
        checkpoints: Some(meta.checkpoints.into()),
        tree_id: view.tree.to_string(),
        nearest_snapshot_id: view.head.to_string(),
    }
}

/// Blocks.
fn look_up(store: &Store, sight: &Sight, sandbox: &Identity, view: &View) -> v1::Sandbox {
    let nearest: Option<SnapshotId> = match store.snapshot(&view.head) {
        Ok(head) => Some(head.id),
        Err(_) => store.pin(&view.head).and_then(|deleted| sight.parent(store, deleted.snapshot())).ok().flatten(),
    };
    v1::Sandbox { nearest_snapshot_id: wire::text(&nearest), ..describe(sandbox, view) }
}

/// A viewer gets only the names in the environment.
fn shown_to(role: Role, mut sandbox: v1::Sandbox) -> v1::Sandbox {
    if role == Role::Viewer {
        sandbox.defaults.iter_mut().for_each(|defaults| redact::environment(&mut defaults.env));
    }
    sandbox
}

impl Call {
    async fn look_up(&self, sandbox: &Sandbox, view: View) -> Result<Option<v1::Sandbox>> {
        let (identity, sight) = (sandbox.identity.clone(), self.caller.sight());
        self.engine.with_store(move |store| Ok(Some(look_up(store, &sight, &identity, &view)))).await
    }

    async fn look_up_all(&self, all: Vec<Arc<Sandbox>>) -> Result<Vec<v1::Sandbox>> {
        let sight = self.caller.sight();
        self.engine
            .with_store(move |store| Ok(all.iter().map(|it| look_up(store, &sight, it, &it.view())).collect()))
            .await
    }

    /// It may have been deleted since, and the rollback has happened all the same.
    async fn kept(&self, id: Option<SnapshotId>) -> Option<v1::Snapshot> {
        self.snapshot(id?.as_str()).await.ok()
    }

    async fn order(&self, id: &str, order: Order) -> Result<Option<v1::Sandbox>> {
        let sandbox = self.using(id)?;
        self.look_up(&sandbox, sandbox.order_within(order, &self.caller.patience).await?.view).await
    }

    /// Only the parts that change are checked.
    fn network_change(&self, request: &v1::UpdateSandboxRequest, now: &Policy) -> Result<Option<PolicyChange>> {
        let Some(mut given) = request.network.clone() else { return Ok(None) };
        let (keep_rules, keep_secrets) = (request.keep_network_rules, request.keep_network_secrets);
        if keep_rules {
            given = v1::NetworkPolicy { secrets: given.secrets, ..Default::default() };
        }
        if keep_secrets {
            given.secrets.clear();
        }
        let change = PolicyChange { to: self.network_policy(given, now)?, keep_rules, keep_secrets };
        self.note.detail(format!("network {}", change.applied_to(now)));
        Ok(Some(change))
    }

    /// A secret that `now` names may have been deleted, and that must not keep a caller from closing the network.
    pub(super) fn network_policy(&self, given: v1::NetworkPolicy, now: &Policy) -> Result<Policy> {
        let policy = network::policy_from_wire(given.clone())?;
        let (mut secrets, named) = (given.secrets, network::policy_to_wire(now).secrets);
        secrets.retain(|secret| !named.contains(secret));
        let added = network::policy_from_wire(v1::NetworkPolicy { secrets, ..given })?;
        self.note.detail(format!("network {policy}"));
        self.engine.networks.check(&self.caller.tenant, &added)?;
        Ok(policy)
    }
}

fn has_labels(labels: &Pairs, wanted: &Pairs) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

#[tonic::async_trait]
impl SandboxService for Api {
    async fn create_sandbox(&self, request: Request<v1::CreateSandboxRequest>) -> Reply<v1::CreateSandboxResponse> {
        let (api, request) = self.call(request)?;
        let id = request.request_id.clone();
        let created = api.once("create".into(), &id, |api, attempt| async move {
            let is_new = matches!(attempt, Attempt::First(_));
            let Some(sandbox) = api.hatch(attempt, api.brood_for(request)).await?.pop() else { return Ok(None) };
            api.note.sandbox(sandbox.id.as_str());
            if is_new {
                Ok(Some(describe(&sandbox, &sandbox.view())))
            } else {
                api.look_up(&sandbox, sandbox.view()).await
            }
        });
        Ok(Response::new(v1::CreateSandboxResponse { sandbox: created.await? }))
    }

    async fn get_sandbox(&self, request: Request<v1::GetSandboxRequest>) -> Reply<v1::GetSandboxResponse> {
        let (api, request) = self.call(request)?;
        let sandbox = api.sandbox(&request.sandbox_id)?;
        let sandbox = api.look_up(&sandbox, sandbox.view()).await?.map(|found| shown_to(api.caller.role, found));
        Ok(Response::new(v1::GetSandboxResponse { sandbox }))
    }

    async fn list_sandboxes(&self, request: Request<v1::ListSandboxesRequest>) -> Reply<v1::ListSandboxesResponse> {
        let (api, request) = self.call(request)?;
        let mut found = Vec::new();
        for sandbox in api.visible_sandboxes() {
            let view = sandbox.view();
            let key = format!(
                "{:020}{}",
                view.meta.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos(),
                sandbox.id
            );
            if key > request.page_token && has_labels(&view.meta.labels, &request.labels) {
                found.push((key, sandbox, view));
            }
        }
        found.sort_by(|one, other| one.0.cmp(&other.0));
        let (store, sight, role) = (self.engine.store.clone(), api.caller.sight(), api.caller.role);
        let items = found
            .into_iter()
            .map(move |(key, sandbox, view)| Ok((key, shown_to(role, look_up(&store, &sight, &sandbox, &view)))));
        let (sandboxes, next_page_token) = blocking(move || paging::page(items, request.page_size)).await?;
        Ok(Response::new(v1::ListSandboxesResponse { sandboxes, next_page_token }))
    }

    async fn update_sandbox(&self, request: Request<v1::UpdateSandboxRequest>) -> Reply<v1::UpdateSandboxResponse> {
        let (api, request) = self.call(request)?;
        let now = api.sandbox(&request.sandbox_id)?.view().meta;
        let update = Update {
            lifecycle: request.lifecycle.map(policies::lifecycle).transpose()?,
            checkpoints: request.checkpoints.map(policies::checkpoints).transpose()?,
            network: api.network_change(&request, &now.network)?,
            renew: None,
        };
        let sandbox = api.order(&request.sandbox_id, Order::Update(update)).await?;
        Ok(Response::new(v1::UpdateSandboxResponse { sandbox }))
    }

    async fn renew_sandbox(&self, request: Request<v1::RenewSandboxRequest>) -> Reply<v1::RenewSandboxResponse> {
        let (api, request) = self.call(request)?;
        let sandbox = api.sandbox(&request.sandbox_id)?;
        if request.lifetime.is_some() && api.caller.sandbox.is_some() {
            return Err(Error::denied("a token for one sandbox can renew its lifetime, but not replace it").into());
        }
        let lifetime = request.lifetime.map(|lifetime| wire::duration("the lifetime", lifetime)).transpose()?;
        let update = Update { renew: Some(lifetime.map(Option::unwrap_or_default)), ..Update::default() };
        let view = sandbox.order(Order::Update(update)).await?.view;
        Ok(Response::new(v1::RenewSandboxResponse { sandbox: api.look_up(&sandbox, view).await? }))
    }

    async fn delete_sandbox(&self, request: Request<v1::DeleteSandboxRequest>) -> Reply<v1::DeleteSandboxResponse> {
        let (api, request) = self.call(request)?;
        api.sandbox(&request.sandbox_id)?.order(Order::Delete).await?;
        self.engine.garbage.notify_one();
        Ok(Response::new(v1::DeleteSandboxResponse {}))
    }

    async fn rollback_sandbox(
        &self,
        request: Request<v1::RollbackSandboxRequest>,
    ) -> Reply<v1::RollbackSandboxResponse> {
        let (api, v1::RollbackSandboxRequest { request_id, sandbox_id, snapshot, keep, keep_name }) =
            self.call(request)?;
        let (sandbox, name) = (api.using(&sandbox_id)?, wire::optional(&keep_name)?);
        let keep =
            (keep || name.is_some()).then(|| SnapshotWish { name, ..SnapshotWish::new(SnapshotKind::Requested) });
        let rolled_back = api.once(format!("rollback/{}", sandbox.id), &request_id, move |api, attempt| async move {
            let (described, receipt) = match attempt {
                Attempt::Repeat(record) => {
                    (api.look_up(&sandbox, sandbox.view()).await?, Receipt::from_record(&record)?)
                }
                Attempt::First(request) => {
                    let order = Order::Rollback { to: api.pin(&snapshot).await?, keep, request };
                    let outcome = sandbox.order_within(order, &api.caller.patience).await?;
                    (Some(describe(&sandbox, &outcome.view)), outcome.receipt)
                }
            };
            let kept = api.kept(receipt.kept).await;
            api.note.target(&snapshot);
            Ok(v1::RollbackSandboxResponse { sandbox: described, kept, side_effects: Some(receipt.side_effects) })
        });
        Ok(Response::new(rolled_back.await?))
    }

    async fn undo_command(&self, request: Request<v1::UndoCommandRequest>) -> Reply<v1::UndoCommandResponse> {
        let (api, request) = self.call(request)?;
        let sandbox = api.using(&request.sandbox_id)?;
        let undone = api.once(format!("undo/{}", sandbox.id), &request.request_id, move |api, attempt| async move {
            let (view, Receipt { kept, undone, side_effects }) = match attempt {
                Attempt::Repeat(record) => (sandbox.view(), Receipt::from_record(&record)?),
                Attempt::First(request) => {
                    let order = Order::Undo { request, sight: api.caller.sight() };
                    let outcome = sandbox.order_within(order, &api.caller.patience).await?;
                    (outcome.view, outcome.receipt)
                }
            };
            let kept = api.kept(kept).await;
            api.note.target(view.head.as_str());
            let sandbox = api.look_up(&sandbox, view).await?;
            Ok(v1::UndoCommandResponse { sandbox, kept, undone_commands: undone, side_effects: Some(side_effects) })
        });
        Ok(Response::new(undone.await?))
    }

    async fn fork_sandbox(&self, request: Request<v1::ForkSandboxRequest>) -> Reply<v1::ForkSandboxResponse> {
        let (api, v1::ForkSandboxRequest { request_id, sandbox_id, count, max_wait, labels }) = self.call(request)?;
        let parent = api.using(&sandbox_id)?;
        let forks = api.once(format!("fork/{}", parent.id), &request_id, move |api, attempt| async move {
            let forks = api.hatch(attempt, api.brood_of(&parent, count, max_wait, labels)).await?;
            api.note.detail(forks.iter().map(|fork| fork.id.as_str()).collect::<Vec<_>>().join(" "));
            api.look_up_all(forks).await
        });
        Ok(Response::new(v1::ForkSandboxResponse { sandboxes: forks.await? }))
    }

    async fn pause_sandbox(&self, request: Request<v1::PauseSandboxRequest>) -> Reply<v1::PauseSandboxResponse> {
        let (api, request) = self.call(request)?;
        Ok(Response::new(v1::PauseSandboxResponse { sandbox: api.order(&request.sandbox_id, Order::Pause).await? }))
    }

    async fn resume_sandbox(&self, request: Request<v1::ResumeSandboxRequest>) -> Reply<v1::ResumeSandboxResponse> {
        let (api, request) = self.call(request)?;
        let sandbox = api.using(&request.sandbox_id)?;
        let outcome = sandbox.order_within(Order::Resume, &api.caller.patience).await?;
        let crash = outcome.recovered_from.map(|failure| describe_crash(&failure.why, failure.crash));
        let sandbox = api.look_up(&sandbox, outcome.view).await?.map(|sandbox| v1::Sandbox { crash, ..sandbox });
        Ok(Response::new(v1::ResumeSandboxResponse { sandbox }))
    }

    type ReadSandboxLogStream = Replies<v1::ReadSandboxLogResponse>;

    async fn read_sandbox_log(&self, request: Request<v1::ReadSandboxLogRequest>) -> Reply<Self::ReadSandboxLogStream> {
        let (api, request) = self.call(request)?;
        let sandbox = api.sandbox(&request.sandbox_id)?;
        sandbox.write_notes().await;
        let end = if request.follow { u64::MAX } else { sandbox.log.end() };
        Ok(Response::new(replies((sandbox, 0), move |(sandbox, offset)| async move {
            if offset >= end {
                return Ok(None);
            }
            let mut extent = sandbox.log.watch();
            tokio::select! {
                biased;
                () = sandbox.until_deleted() => return Ok(None),
                _ = extent.wait_for(|extent| extent.end > offset) => {}
            }
            let chunk = sandbox.log.read(offset).await?;
            let data = match chunk.offset - offset {
                0 => chunk.data.clone(),
                dropped => [format!("\nsandtree: {dropped} bytes dropped\n").as_bytes(), &chunk.data].concat().into(),
            };
            Ok(Some((v1::ReadSandboxLogResponse { data }, (sandbox, chunk.offset + chunk.data.len() as u64))))
        })))
    }
}
