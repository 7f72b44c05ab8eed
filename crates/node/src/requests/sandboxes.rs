//! Making, changing and describing sandboxes.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use sandtree_backend::{SandboxLimits, SizeOptions};
use sandtree_common::{Error, Reason, Result, StringMap, bail, limits, redact};
use sandtree_net::Policy;
use sandtree_store::{Pin, SandboxId, SnapshotId, Store, Tenant};

use super::{RequestContext, SandboxHandle, SnapshotInfo, context::Attempt, templates::template_name};
use crate::{
    manager::CreateSpec,
    model::{self, CheckpointPolicy, Crash, Defaults, Lifecycle, Profile, SandboxMeta, SnapshotMeta},
    sandbox::{Request, RollbackReport, Sandbox, SandboxUpdate, SandboxView, SnapshotOptions},
    templates::Requester,
    visibility::Visibility,
};

/// A cold boot starts from a snapshot's files alone.
#[derive(Debug, Clone)]
pub enum CreateSource {
    Template(String),
    Snapshot { name: String, cold: bool },
}

#[derive(Debug, Clone)]
pub struct CreateOptions {
    pub source: CreateSource,
    pub size: SizeOptions,
    pub env: StringMap,
    pub labels: StringMap,
    pub network: Policy,
    pub lifecycle: Lifecycle,
    pub checkpoints: CheckpointPolicy,
    pub limits: SandboxLimits,
}

/// A sandbox as its caller may see it.
#[derive(Debug)]
pub struct SandboxInfo {
    pub id: SandboxId,
    pub tenant: Tenant,
    pub view: SandboxView,
    /// For a viewer, with only the names of the environment.
    pub defaults: Defaults,
    /// As it applies, within the tenant's ceiling.
    pub network: Policy,
    /// Its head or, if that is deleted, the ancestor that took its place.
    pub nearest_snapshot: Option<SnapshotId>,
    /// Why it has failed, or had failed before this resume.
    pub failure: Option<(String, Crash)>,
}

#[derive(Debug)]
pub struct RolledBack {
    pub sandbox: SandboxInfo,
    pub kept: Option<SnapshotInfo>,
    pub report: RollbackReport,
}

impl RequestContext {
    /// For a sandbox whose head is known not to be deleted.
    fn describe_now(&self, sandbox: &Sandbox, view: SandboxView) -> SandboxInfo {
        let (id, tenant, network) =
            (sandbox.id.clone(), sandbox.tenant.clone(), Policy::clone(&sandbox.egress.policy()));
        let mut defaults = view.meta.profile.defaults.clone();
        if self.is_viewer() {
            redact::environment(&mut defaults.env);
        }
        let (nearest_snapshot, failure) = (Some(view.head.clone()), view.meta.failure());
        SandboxInfo { id, tenant, view, defaults, network, nearest_snapshot, failure }
    }

    async fn describe_all(
        &self,
        found: impl IntoIterator<Item = (Arc<Sandbox>, SandboxView)>,
    ) -> Result<Vec<SandboxInfo>> {
        let mut all: Vec<_> = found.into_iter().map(|(sandbox, view)| self.describe_now(&sandbox, view)).collect();
        let visibility = Visibility::of(&self.caller);
        let look_up = move |store: &Store| {
            for info in all.iter_mut().filter(|info| store.snapshot(&info.view.head).is_err()) {
                let deleted = store.pin(&info.view.head).ok();
                info.nearest_snapshot =
                    deleted.and_then(|deleted| visibility.parent(store, deleted.snapshot()).ok()?);
            }
            Ok::<_, Error>(all)
        };
        self.host.with_store(look_up).await
    }

    async fn describe(&self, handle: &SandboxHandle, view: SandboxView) -> Result<SandboxInfo> {
        Ok(self.describe_all([(handle.sandbox.clone(), view)]).await?.remove(0))
    }

    pub async fn get_sandbox(&self, id: &str) -> Result<SandboxInfo> {
        let handle = self.sandbox(id)?;
        self.describe(&handle, handle.sandbox.view()).await
    }

    /// Up to `limit` that have these labels, oldest first, each with the key that `after` takes.
    pub async fn list_sandboxes(
        &self,
        labels: &StringMap,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, SandboxInfo)>> {
        let mut found = BTreeMap::new();
        for sandbox in self.node.sandboxes.of(&self.caller.tenant).into_iter().filter(|sandbox| self.sees(sandbox)) {
            let view = sandbox.view();
            let created = view.meta.created.duration_since(UNIX_EPOCH).unwrap_or_default();
            let key = format!("{:020}{}", created.as_nanos(), sandbox.id);
            if key.as_str() > after && limits::has_labels(&view.meta.labels, labels) {
                found.insert(key, (sandbox, view));
            }
        }
        let (keys, sandboxes): (Vec<_>, Vec<_>) = found.into_iter().take(limit).unzip();
        Ok(keys.into_iter().zip(self.describe_all(sandboxes).await?).collect())
    }

    /// Fails if the tenant may not give this policy to a sandbox that now has `known_secrets`.
    pub fn check_network(&self, policy: &Policy, known_secrets: &[String]) -> Result<()> {
        self.audit.detail(format!("network {policy}"));
        self.host.networks.check(&self.caller.tenant, policy, known_secrets)
    }

    /// Makes the sandboxes, unless an earlier attempt has.
    async fn create_all(
        &self,
        attempt: Attempt,
        spec: impl Future<Output = Result<CreateSpec>>,
    ) -> Result<Vec<SandboxInfo>> {
        let manager = &self.node.sandboxes;
        let created: Vec<_> = match attempt {
            // The ids were recorded for this tenant.
            Attempt::Repeat(ids) => {
                model::decode::<Vec<String>>(&ids)?.iter().map(|id| manager.get_unchecked(id)).collect::<Result<_>>()?
            }
            Attempt::First(key) => manager.create(&self.caller.tenant, spec.await?, key, &self.deadline).await?,
        };
        self.describe_all(created.into_iter().map(|sandbox| (sandbox.clone(), sandbox.view()))).await
    }

    pub async fn create_sandbox(&self, request_id: &str, options: CreateOptions) -> Result<SandboxInfo> {
        self.once("create".into(), request_id, |this, attempt| async move {
            let created = this.create_all(attempt, this.create_spec(options)).await?.pop();
            let created =
                created.ok_or_else(|| Error::new(Reason::Damaged, "the request's record names no sandbox"))?;
            this.audit.sandbox(created.id.as_str());
            Ok(created)
        })
        .await
    }

    async fn create_spec(&self, options: CreateOptions) -> Result<CreateSpec> {
        let CreateOptions { source, size, env, labels, network, lifecycle, checkpoints, limits } = options;
        self.check_network(&network, &[])?;
        limits::check_env(&env, limits::DEFAULT_ENV_BYTES)?;
        limits::check_labels(&labels)?;
        let (from, mut profile) = match source {
            CreateSource::Snapshot { name, cold } => self.snapshot_source(&name, size, cold).await?,
            CreateSource::Template(name) => {
                self.audit.target(&name);
                self.node.templates.root(template_name(&name)?, size, self.requester()).await?
            }
        };
        profile.defaults.env.extend(env);
        profile.defaults.check()?;
        let labels = limits::merged(&from.snapshot().labels, labels);
        limits::check_labels(&labels)?;
        let reservations = self.node.sandboxes.reserve(&self.caller.tenant, 1, profile.size, &self.deadline).await?;
        let meta = SandboxMeta { lifecycle, checkpoints, network, limits, ..SandboxMeta::new(profile, labels) };
        Ok(CreateSpec { from, meta, reservations })
    }

    fn requester(&self) -> Requester<'_> {
        Requester { tenant: &self.caller.tenant, deadline: &self.deadline }
    }

    async fn snapshot_source(&self, name: &str, size: SizeOptions, cold: bool) -> Result<(Pin, Profile)> {
        let from = self.snapshot(name).await?.pin().clone();
        let (saved, id) = (SnapshotMeta::of(&from)?.profile, from.id());
        let (vcpus, memory_mib, disk_mib) = saved.size.hardware();
        let profile = Profile { size: self.host.resize(saved.size, size)?, ..saved };
        if !cold && profile.size.hardware() != (vcpus, memory_mib, disk_mib) {
            let fixed = format!("{vcpus} vCPUs, {memory_mib} MiB of memory and a disk of {disk_mib} MiB");
            bail!(InvalidArgument, "a snapshot's size is fixed, except by a cold boot, and {id} has {fixed}");
        }
        if profile.size.disk_mib < disk_mib {
            bail!(InvalidArgument, "a disk can only grow, and that of {id} has {disk_mib} MiB");
        }
        let from =
            if cold { self.node.templates.boot_cold(&from, profile.clone(), self.requester()).await? } else { from };
        Ok((from, profile))
    }

    pub async fn fork(&self, request_id: &str, id: &str, count: u32, labels: StringMap) -> Result<Vec<SandboxInfo>> {
        let parent = self.using(id)?;
        self.once(format!("fork/{}", parent.id()), request_id, move |this, attempt| async move {
            let forks = this.create_all(attempt, this.fork_spec(&parent, count, labels)).await?;
            this.audit.detail(forks.iter().map(|fork| fork.id.as_str()).collect::<Vec<_>>().join(" "));
            Ok(forks)
        })
        .await
    }

    async fn fork_spec(&self, parent: &SandboxHandle, count: u32, labels: StringMap) -> Result<CreateSpec> {
        if count > limits::FORKS {
            bail!(InvalidArgument, "{count} forks were asked for, and the most is {}", limits::FORKS);
        }
        let meta = parent.sandbox.view().meta;
        let labels = limits::merged(&meta.labels, labels);
        limits::check_labels(&labels)?;
        // Before the snapshot, so that a fork that waits holds up neither its parent nor collection.
        let (count, size) = (count.max(1).into(), meta.profile.size);
        let reservations = self.node.sandboxes.reserve(&self.caller.tenant, count, size, &self.deadline).await?;
        let point = parent.sandbox.request(Request::ForkPoint).await?;
        Ok(CreateSpec { from: point.head, meta: SandboxMeta { labels, ..point.view.meta.for_fork() }, reservations })
    }

    async fn change(&self, handle: SandboxHandle, request: Request) -> Result<SandboxInfo> {
        let reply = handle.sandbox.request_within(request, &self.deadline).await?;
        let info = self.describe(&handle, reply.view).await?;
        Ok(SandboxInfo { failure: info.failure.or(reply.recovered_from), ..info })
    }

    pub async fn pause(&self, id: &str) -> Result<SandboxInfo> {
        self.change(self.using(id)?, Request::Pause).await
    }

    pub async fn resume(&self, id: &str) -> Result<SandboxInfo> {
        self.change(self.using(id)?, Request::Resume).await
    }

    pub async fn update_sandbox(&self, id: &str, update: SandboxUpdate) -> Result<SandboxInfo> {
        let handle = self.using(id)?;
        if let Some(change) = &update.network {
            let now = &handle.sandbox.view().meta.network;
            self.check_network(&change.to, now.secrets())?;
            self.audit.detail(format!("network {}", change.applied_to(now)));
        }
        self.change(handle, Request::Update(update)).await
    }

    /// Starts its lifetime again, and may replace it. A lifetime of zero is none.
    pub async fn renew(&self, id: &str, lifetime: Option<Duration>) -> Result<SandboxInfo> {
        let handle = self.sandbox(id)?;
        if lifetime.is_some() && self.caller.sandbox.is_some() {
            bail!(PermissionDenied, "a token for one sandbox can renew its lifetime, but not replace it");
        }
        self.change(handle, Request::Update(SandboxUpdate { renew: Some(lifetime), ..Default::default() })).await
    }

    pub async fn delete_sandbox(&self, id: &str) -> Result<()> {
        self.sandbox(id)?.sandbox.request(Request::Delete).await?;
        self.host.collect_soon();
        Ok(())
    }

    /// With `keep`, that snapshot is taken first. With no `snapshot`, it undoes the last command.
    pub async fn roll_back(
        &self,
        request_id: &str,
        id: &str,
        snapshot: Option<String>,
        keep: Option<SnapshotOptions>,
    ) -> Result<RolledBack> {
        let (handle, verb) = (self.using(id)?, if snapshot.is_some() { "rollback" } else { "undo" });
        self.once(format!("{verb}/{}", handle.id()), request_id, move |this, attempt| async move {
            let (view, report) = match attempt {
                Attempt::Repeat(record) => (handle.sandbox.view(), RollbackReport::from_record(&record)?),
                Attempt::First(key) => {
                    let request = match &snapshot {
                        Some(name) => Request::Rollback { to: this.snapshot(name).await?, keep, key },
                        None => Request::Undo { visibility: Visibility::of(&this.caller), key },
                    };
                    let reply = handle.sandbox.request_within(request, &this.deadline).await?;
                    (reply.view, reply.report)
                }
            };
            let kept = match &report.kept {
                // It may have been deleted since, and the rollback has happened all the same.
                Some(kept) => this.get_snapshot(kept.as_str()).await.ok(),
                None => None,
            };
            this.audit.target(snapshot.unwrap_or_else(|| view.head.to_string()));
            Ok(RolledBack { sandbox: this.describe(&handle, view).await?, kept, report })
        })
        .await
    }
}
