//! SandboxService.

use std::time::UNIX_EPOCH;

use sandtree_proto::v1::{self, create_sandbox_request::Source, sandbox_service_server::SandboxService};
use sandtree_store::{Pin, SandboxId, SnapshotRef, Store};
use tonic::{Request, Response};

use super::{Api, Attempt, Replies, Reply, paging, policies, replies, wire};
use crate::{
    error::{Error, Result, blocking},
    limits::{self, Pairs},
    model::{self, Profile, SandboxState, SizeWish, SnapshotKind, SnapshotMeta},
    sandbox::{Order, SnapshotWish, Update, View},
    sandboxes::Brood,
};

const DEFAULT_TEMPLATE: &str = "base";

/// Blocks.
fn describe(store: &Store, id: &SandboxId, view: &View) -> v1::Sandbox {
    let nearest = match store.snapshot(&SnapshotRef::Id(view.head.clone())) {
        Ok(head) => Some(head.id),
        Err(_) => store.pin(&view.head).ok().and_then(|deleted| deleted.snapshot().parent.clone()),
    };
    let meta = &*view.meta;
    let (state, failure) = match &meta.state {
        SandboxState::Running(_) if view.commands.link.stalled().is_some() => {
            (v1::SandboxState::Stalled, String::new())
        }
        SandboxState::Running(_) if view.commands.link.is_silent() => (v1::SandboxState::Unresponsive, String::new()),
        SandboxState::Running(_) => (v1::SandboxState::Running, String::new()),
        SandboxState::Paused => (v1::SandboxState::Paused, String::new()),
        SandboxState::Failed(why) => (v1::SandboxState::Failed, why.clone()),
    };
    v1::Sandbox {
        id: id.to_string(),
        state: state.into(),
        failure,
        template: meta.profile.template.clone(),
        size: Some(meta.profile.size.into()),
        defaults: Some(meta.profile.defaults.clone().into()),
        labels: meta.labels.clone(),
        network: Some(v1::NetworkPolicy { mode: v1::NetworkMode::None.into(), ..Default::default() }),
        epoch: meta.epoch,
        snapshot_id: view.head.to_string(),
        create_time: Some(meta.created.into()),
        lifecycle: Some(meta.lifecycle.into()),
        expire_time: meta.expires.map(Into::into),
        checkpoints: Some(meta.checkpoints.into()),
        tree_id: view.tree.to_string(),
        nearest_snapshot_id: wire::text(&nearest),
        ..Default::default()
    }
}

impl Api {
    async fn describe_view(&self, id: &SandboxId, view: View) -> Result<v1::Sandbox> {
        let id = id.clone();
        self.engine.with_store(move |store| Ok(describe(store, &id, &view))).await
    }

    async fn describe(&self, id: &str) -> Result<v1::Sandbox> {
        let sandbox = self.sandboxes.get(id)?;
        self.describe_view(&sandbox.id, sandbox.view()).await
    }

    async fn order(&self, id: &str, order: Order) -> Result<Option<v1::Sandbox>> {
        let sandbox = self.sandboxes.using(id)?;
        self.describe_view(&sandbox.id, sandbox.order(order).await?.view).await.map(Some)
    }

    /// Makes the sandboxes, unless an earlier attempt has.
    async fn hatch(&self, attempt: Attempt, brood: impl Future<Output = Result<Brood>>) -> Result<Vec<v1::Sandbox>> {
        let sandboxes = match attempt {
            Attempt::Repeat(ids) => {
                model::decode::<Vec<String>>(&ids)?.iter().map(|id| self.sandboxes.get(id)).collect::<Result<_>>()?
            }
            Attempt::First(request) => self.sandboxes.create(Brood { request, ..brood.await? }).await?,
        };
        self.engine
            .with_store(move |store| Ok(sandboxes.iter().map(|it| describe(store, &it.id, &it.view())).collect()))
            .await
    }

    async fn source(&self, source: Option<Source>, wish: SizeWish, cold: bool) -> Result<(Pin, Profile)> {
        let name = match source {
            Some(Source::Snapshot(snapshot)) => return self.snapshot_source(&snapshot, wish, cold).await,
            _ if cold => return Err(Error::invalid("a cold boot needs a snapshot")),
            Some(Source::Template(name)) if !name.is_empty() => name,
            _ => DEFAULT_TEMPLATE.into(),
        };
        self.templates.root(super::templates::existing_name(&name)?, wish).await
    }

    async fn snapshot_source(&self, snapshot: &str, wish: SizeWish, cold: bool) -> Result<(Pin, Profile)> {
        let from = self.engine.pin(wire::snapshot_ref(snapshot)?).await?;
        let saved = model::decode::<SnapshotMeta>(&from.snapshot().meta)?.profile;
        let (vcpus, memory_mib, disk_mib) = saved.size.hardware();
        let profile = Profile { size: self.engine.resize(saved.size, wish)?, ..saved };
        if !cold && profile.size.hardware() != (vcpus, memory_mib, disk_mib) {
            let fixed = format!("{vcpus} vCPUs, {memory_mib} MiB of memory and a disk of {disk_mib} MiB");
            return Err(Error::invalid(format!(
                "a snapshot's size is fixed, except by a cold boot, and {} has {fixed}",
                from.id()
            )));
        }
        if profile.size.disk_mib < disk_mib {
            return Err(Error::invalid(format!("a disk can only grow, and that of {} has {disk_mib} MiB", from.id())));
        }
        Ok((if cold { self.templates.boot_cold(from, profile.clone()).await? } else { from }, profile))
    }

    async fn brood_for(&self, request: v1::CreateSandboxRequest) -> Result<Brood> {
        policies::check_network(request.network.unwrap_or_default())?;
        let lifecycle = policies::lifecycle(request.lifecycle.unwrap_or_default())?;
        let checkpoints = policies::checkpoints(request.checkpoints.unwrap_or_default())?;
        limits::check_env(&request.env, limits::DEFAULT_ENV_BYTES)?;
        limits::check_labels(&request.labels)?;
        let (from, mut profile) = self.source(request.source, wire::size_wish(request.size), request.cold).await?;
        profile.defaults.env.extend(request.env);
        let labels = limits::merged(&from.snapshot().labels, request.labels);
        profile.defaults.check()?;
        limits::check_labels(&labels)?;
        Ok(Brood { from, profile, labels, lifecycle, checkpoints, count: 1, request: None })
    }
}

fn has_labels(labels: &Pairs, wanted: &Pairs) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

#[tonic::async_trait]
impl SandboxService for Api {
    async fn create_sandbox(&self, request: Request<v1::CreateSandboxRequest>) -> Reply<v1::CreateSandboxResponse> {
        let request = request.into_inner();
        let id = request.request_id.clone();
        let created = self
            .once("create".into(), &id, |api, attempt| async move { api.hatch(attempt, api.brood_for(request)).await });
        Ok(Response::new(v1::CreateSandboxResponse { sandbox: created.await?.pop() }))
    }

    async fn get_sandbox(&self, request: Request<v1::GetSandboxRequest>) -> Reply<v1::GetSandboxResponse> {
        Ok(Response::new(v1::GetSandboxResponse { sandbox: Some(self.describe(&request.get_ref().sandbox_id).await?) }))
    }

    async fn list_sandboxes(&self, request: Request<v1::ListSandboxesRequest>) -> Reply<v1::ListSandboxesResponse> {
        let request = request.into_inner();
        let mut found = Vec::new();
        for sandbox in self.sandboxes.all() {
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
        let store = self.engine.store.clone();
        let items = found.into_iter().map(move |(key, sandbox, view)| Ok((key, describe(&store, &sandbox.id, &view))));
        let (sandboxes, next_page_token) = blocking(move || paging::page(items, request.page_size)).await?;
        Ok(Response::new(v1::ListSandboxesResponse { sandboxes, next_page_token }))
    }

    async fn update_sandbox(&self, request: Request<v1::UpdateSandboxRequest>) -> Reply<v1::UpdateSandboxResponse> {
        let request = request.into_inner();
        let update = Update {
            lifecycle: request.lifecycle.map(policies::lifecycle).transpose()?,
            checkpoints: request.checkpoints.map(policies::checkpoints).transpose()?,
            renew: None,
        };
        Ok(Response::new(v1::UpdateSandboxResponse {
            sandbox: self.order(&request.sandbox_id, Order::Update(update)).await?,
        }))
    }

    async fn renew_sandbox(&self, request: Request<v1::RenewSandboxRequest>) -> Reply<v1::RenewSandboxResponse> {
        let request = request.into_inner();
        let lifetime = request.lifetime.map(|lifetime| wire::duration("the lifetime", lifetime)).transpose()?;
        let sandbox = self.sandboxes.get(&request.sandbox_id)?;
        let update = Update { renew: Some(lifetime.map(Option::unwrap_or_default)), ..Update::default() };
        let view = sandbox.order(Order::Update(update)).await?.view;
        Ok(Response::new(v1::RenewSandboxResponse { sandbox: Some(self.describe_view(&sandbox.id, view).await?) }))
    }

    async fn delete_sandbox(&self, request: Request<v1::DeleteSandboxRequest>) -> Reply<v1::DeleteSandboxResponse> {
        self.sandboxes.get(&request.get_ref().sandbox_id)?.order(Order::Delete).await?;
        self.engine.garbage.notify_one();
        Ok(Response::new(v1::DeleteSandboxResponse {}))
    }

    async fn rollback_sandbox(
        &self,
        request: Request<v1::RollbackSandboxRequest>,
    ) -> Reply<v1::RollbackSandboxResponse> {
        let request = request.into_inner();
        let (sandbox, to) = (self.sandboxes.using(&request.sandbox_id)?, wire::snapshot_ref(&request.snapshot)?);
        let name = wire::optional(&request.keep_name)?;
        let keep = (request.keep || name.is_some())
            .then(|| SnapshotWish { name, ..SnapshotWish::new(SnapshotKind::Requested) });
        let rolled_back =
            self.once(format!("rollback/{}", sandbox.id), &request.request_id, move |api, attempt| async move {
                let (view, kept) = match attempt {
                    Attempt::Repeat(kept) => (sandbox.view(), Some(kept).filter(|kept| !kept.is_empty())),
                    Attempt::First(request) => {
                        let outcome =
                            sandbox.order(Order::Rollback { to: api.engine.pin(to).await?, keep, request }).await?;
                        (outcome.view, outcome.kept.map(|kept| kept.id().to_string()))
                    }
                };
                let kept = match kept {
                    Some(id) => Some(api.snapshot(&id).await?),
                    None => None,
                };
                Ok(v1::RollbackSandboxResponse {
                    sandbox: Some(api.describe_view(&sandbox.id, view).await?),
                    kept,
                    side_effects: None,
                })
            });
        Ok(Response::new(rolled_back.await?))
    }

    async fn undo_command(&self, request: Request<v1::UndoCommandRequest>) -> Reply<v1::UndoCommandResponse> {
        let request = request.into_inner();
        let sandbox = self.sandboxes.using(&request.sandbox_id)?;
        let undone = self.once(format!("undo/{}", sandbox.id), &request.request_id, move |api, attempt| async move {
            let (view, undone_commands) = match attempt {
                Attempt::Repeat(undone) => (sandbox.view(), model::decode(&undone)?),
                Attempt::First(request) => {
                    sandbox.order(Order::Undo { request }).await.map(|outcome| (outcome.view, outcome.undone))?
                }
            };
            Ok(v1::UndoCommandResponse {
                sandbox: Some(api.describe_view(&sandbox.id, view).await?),
                undone_commands,
                side_effects: None,
            })
        });
        Ok(Response::new(undone.await?))
    }

    async fn fork_sandbox(&self, request: Request<v1::ForkSandboxRequest>) -> Reply<v1::ForkSandboxResponse> {
        let request = request.into_inner();
        let parent = self.sandboxes.using(&request.sandbox_id)?;
        if request.count > limits::FORKS {
            return Err(Error::invalid(format!(
                "{} forks were asked for, and the most is {}",
                request.count,
                limits::FORKS
            ))
            .into());
        }
        let count = request.count.max(1) as usize;
        let forks = self.once(format!("fork/{}", parent.id), &request.request_id, move |api, attempt| async move {
            let brood = async {
                let point = parent.order(Order::ForkPoint).await?;
                let meta = &point.view.meta;
                Ok(Brood {
                    from: point.head,
                    profile: meta.profile.clone(),
                    labels: meta.labels.clone(),
                    lifecycle: meta.lifecycle,
                    checkpoints: meta.checkpoints,
                    count,
                    request: None,
                })
            };
            api.hatch(attempt, brood).await
        });
        Ok(Response::new(v1::ForkSandboxResponse { sandboxes: forks.await? }))
    }

    async fn pause_sandbox(&self, request: Request<v1::PauseSandboxRequest>) -> Reply<v1::PauseSandboxResponse> {
        let sandbox = self.order(&request.get_ref().sandbox_id, Order::Pause).await?;
        Ok(Response::new(v1::PauseSandboxResponse { sandbox }))
    }

    async fn resume_sandbox(&self, request: Request<v1::ResumeSandboxRequest>) -> Reply<v1::ResumeSandboxResponse> {
        let sandbox = self.order(&request.get_ref().sandbox_id, Order::Resume).await?;
        Ok(Response::new(v1::ResumeSandboxResponse { sandbox }))
    }

    type ReadSandboxLogStream = Replies<v1::ReadSandboxLogResponse>;

    async fn read_sandbox_log(&self, request: Request<v1::ReadSandboxLogRequest>) -> Reply<Self::ReadSandboxLogStream> {
        let request = request.into_inner();
        let sandbox = self.sandboxes.get(&request.sandbox_id)?;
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
