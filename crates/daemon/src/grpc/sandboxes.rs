//! SandboxService.

use std::time::UNIX_EPOCH;

use sandtree_proto::v1::{self, create_sandbox_request::Source, sandbox_service_server::SandboxService};
use sandtree_store::{Pin, SandboxId};
use tonic::{Request, Response};

use super::{Api, Attempt, Replies, Reply, paging, replies, wire};
use crate::{
    error::{Error, Result},
    limits::{self, Pairs},
    model::{self, Profile, SandboxState, SizeWish, SnapshotMeta},
    sandbox::{Order, View},
    sandboxes::Brood,
};

const DEFAULT_TEMPLATE: &str = "base";

fn describe(id: &SandboxId, view: &View) -> v1::Sandbox {
    let meta = &*view.meta;
    let (state, failure) = match &meta.state {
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
        network: Some(v1::NetworkPolicy { mode: v1::NetworkMode::None.into() }),
        epoch: meta.epoch,
        snapshot_id: view.head.to_string(),
        create_time: Some(meta.created.into()),
    }
}

impl Api {
    fn describe(&self, id: &str) -> Result<v1::Sandbox> {
        let sandbox = self.sandboxes.get(id)?;
        Ok(describe(&sandbox.id, &sandbox.view()))
    }

    async fn order(&self, id: &str, order: Order) -> Result<v1::Sandbox> {
        let sandbox = self.sandboxes.get(id)?;
        Ok(describe(&sandbox.id, &sandbox.order(order).await?.view))
    }

    /// Makes the sandboxes, unless an earlier attempt has.
    async fn hatch(&self, attempt: Attempt, brood: impl Future<Output = Result<Brood>>) -> Result<Vec<v1::Sandbox>> {
        match attempt {
            Attempt::Repeat(ids) => model::decode::<Vec<String>>(&ids)?.iter().map(|id| self.describe(id)).collect(),
            Attempt::First(request) => {
                let created = self.sandboxes.create(Brood { request, ..brood.await? }).await?;
                Ok(created.iter().map(|sandbox| describe(&sandbox.id, &sandbox.view())).collect())
            }
        }
    }

    async fn source(&self, source: Option<Source>, wish: SizeWish) -> Result<(Pin, Profile)> {
        let name = match source {
            Some(Source::Snapshot(snapshot)) => {
                let from = self.engine.pin(wire::snapshot_ref(&snapshot)?).await?;
                let profile = model::decode::<SnapshotMeta>(&from.snapshot().meta)?.profile;
                let size = self.engine.resize(profile.size, wish)?;
                if size.hardware() != profile.size.hardware() {
                    let (vcpus, memory_mib, disk_mib) = profile.size.hardware();
                    let fixed = format!("{vcpus} vCPUs, {memory_mib} MiB of memory and a disk of {disk_mib} MiB");
                    return Err(Error::invalid(format!("a snapshot's size is fixed, and {} has {fixed}", from.id())));
                }
                return Ok((from, Profile { size, ..profile }));
            }
            Some(Source::Template(name)) if !name.is_empty() => name,
            _ => DEFAULT_TEMPLATE.into(),
        };
        self.templates.root(super::templates::existing_name(&name)?, wish).await
    }

    async fn brood_for(&self, request: v1::CreateSandboxRequest) -> Result<Brood> {
        if let Some(policy) = request.network.filter(|policy| v1::NetworkMode::try_from(policy.mode).is_err()) {
            return Err(Error::invalid(format!("this daemon doesn't know the network mode {}", policy.mode)));
        }
        limits::check_env(&request.env, limits::DEFAULT_ENV_BYTES)?;
        limits::check_labels(&request.labels)?;
        let (from, mut profile) = self.source(request.source, wire::size_wish(request.size)).await?;
        profile.defaults.env.extend(request.env);
        let labels = limits::merged(&from.snapshot().labels, request.labels);
        limits::check_env(&profile.defaults.env, limits::DEFAULT_ENV_BYTES)?;
        limits::check_labels(&labels)?;
        Ok(Brood { from, profile, labels, count: 1, request: None })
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
        Ok(Response::new(v1::GetSandboxResponse { sandbox: Some(self.describe(&request.get_ref().sandbox_id)?) }))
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
        let items = found.into_iter().map(|(key, sandbox, view)| Ok((key, describe(&sandbox.id, &view))));
        let (sandboxes, next_page_token) = paging::page(items, request.page_size)?;
        Ok(Response::new(v1::ListSandboxesResponse { sandboxes, next_page_token }))
    }

    async fn delete_sandbox(&self, request: Request<v1::DeleteSandboxRequest>) -> Reply<v1::DeleteSandboxResponse> {
        self.order(&request.get_ref().sandbox_id, Order::Delete).await?;
        self.engine.garbage.notify_one();
        Ok(Response::new(v1::DeleteSandboxResponse {}))
    }

    async fn rollback_sandbox(
        &self,
        request: Request<v1::RollbackSandboxRequest>,
    ) -> Reply<v1::RollbackSandboxResponse> {
        let request = request.into_inner();
        let id = self.sandboxes.get(&request.sandbox_id)?.id.to_string();
        let to = wire::snapshot_ref(&request.snapshot)?;
        let rolled_back = self.once(format!("rollback/{id}"), &request.request_id, |api, attempt| async move {
            match attempt {
                Attempt::Repeat(_) => api.describe(&id),
                Attempt::First(request) => {
                    api.order(&id, Order::Rollback { to: api.engine.pin(to).await?, request }).await
                }
            }
        });
        Ok(Response::new(v1::RollbackSandboxResponse { sandbox: Some(rolled_back.await?) }))
    }

    async fn fork_sandbox(&self, request: Request<v1::ForkSandboxRequest>) -> Reply<v1::ForkSandboxResponse> {
        let request = request.into_inner();
        let parent = self.sandboxes.get(&request.sandbox_id)?;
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
                    count,
                    request: None,
                })
            };
            api.hatch(attempt, brood).await
        });
        Ok(Response::new(v1::ForkSandboxResponse { sandboxes: forks.await? }))
    }

    async fn pause_sandbox(&self, request: Request<v1::PauseSandboxRequest>) -> Reply<v1::PauseSandboxResponse> {
        let sandbox = Some(self.order(&request.get_ref().sandbox_id, Order::Pause).await?);
        Ok(Response::new(v1::PauseSandboxResponse { sandbox }))
    }

    async fn resume_sandbox(&self, request: Request<v1::ResumeSandboxRequest>) -> Reply<v1::ResumeSandboxResponse> {
        let sandbox = Some(self.order(&request.get_ref().sandbox_id, Order::Resume).await?);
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
