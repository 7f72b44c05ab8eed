//! What operators ask of a node: its audit log, events, usage and disk, and to drain it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use sandtree_backend::{Capabilities, Size};
use sandtree_common::{Result, StringMap, bail, detached, limits};
use sandtree_proto::v1;
use sandtree_store::{DiskUsage, FsckReport, SandboxId, Store, Tenant};

use super::RequestContext;
use crate::{
    caller::Caller,
    manager::no_sandbox,
    model::SandboxState,
    observe::{EventFilter, Query, Totals, Watcher},
    quota::Resource,
    sandbox::{Sandbox, SandboxView},
    templates::runtime_key,
};

#[derive(Debug)]
pub struct NodeInfo {
    pub capabilities: Capabilities,
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    pub default_size: Size,
    /// The memory that sandboxes may hold, that they do hold, and that warm pools hold.
    pub capacity_mib: u64,
    pub admitted_mib: u64,
    pub warm_mib: u64,
    pub waiting_calls: usize,
}

#[derive(Debug)]
pub struct DiskReport {
    pub store: DiskUsage,
    /// Of each tenant's commands.
    pub output_bytes: BTreeMap<Tenant, u64>,
}

/// Whose records a call may read. `None` is everybody's, or every sandbox's.
#[derive(Debug, PartialEq)]
struct Scope {
    tenant: Option<String>,
    sandbox: Option<String>,
}

impl Scope {
    fn of(caller: &Caller, all_tenants: bool, sandbox: &str) -> Result<Self> {
        if all_tenants && (!caller.is_admin() || caller.sandbox.is_some()) {
            bail!(PermissionDenied, "only an admin can ask about all tenants");
        }
        let named: Option<SandboxId> =
            (!sandbox.is_empty()).then(|| sandbox.parse().map_err(|_| no_sandbox(sandbox))).transpose()?;
        if named.as_ref().zip(caller.sandbox.as_ref()).is_some_and(|(named, only)| named != only) {
            return Err(no_sandbox(sandbox));
        }
        let sandbox = named.as_ref().or(caller.sandbox.as_ref()).map(ToString::to_string);
        Ok(Self { tenant: (!all_tenants).then(|| caller.tenant.to_string()), sandbox })
    }

    fn has(&self, sandbox: &Sandbox) -> bool {
        self.tenant.as_ref().is_none_or(|tenant| tenant == sandbox.tenant.as_str())
            && self.sandbox.as_ref().is_none_or(|id| id == sandbox.id.as_str())
    }
}

impl SandboxView {
    /// As clients see it.
    pub fn state(&self) -> v1::SandboxState {
        match &self.meta.state {
            SandboxState::Running(_) if self.commands.link.stalled().is_some() => v1::SandboxState::Stalled,
            SandboxState::Running(_) if self.commands.link.is_silent() => v1::SandboxState::Unresponsive,
            SandboxState::Running(_) => v1::SandboxState::Running,
            SandboxState::Paused => v1::SandboxState::Paused,
            SandboxState::Failed(_) => v1::SandboxState::Failed,
        }
    }
}

impl RequestContext {
    pub async fn node_info(&self) -> Result<NodeInfo> {
        let (host, free_bytes) = (&self.host, self.host.with_store(Store::free_bytes).await?);
        let accounts = host.quotas.accounts();
        Ok(NodeInfo {
            capabilities: host.backend.capabilities().clone(),
            free_bytes,
            reserve_bytes: host.reserve_bytes(),
            default_size: host.config.default_size,
            capacity_mib: accounts.limits.memory_mib,
            admitted_mib: accounts.total(Resource::MemoryMib),
            warm_mib: accounts.total(Resource::WarmMemoryMib),
            waiting_calls: accounts.waiting(Resource::MemoryMib).count(),
        })
    }

    /// Pauses every running sandbox, starts no more, and returns how many it paused.
    pub async fn drain(self) -> Result<usize> {
        self.require_admin()?;
        detached(async move { self.node.sandboxes.drain().await }).await
    }

    pub async fn check_store(&self) -> Result<FsckReport> {
        self.require_admin()?;
        let turn = self.take_turn(Resource::Transfers, Duration::ZERO).await?;
        self.host.with_store(move |store| store.fsck().inspect(|_| drop(turn))).await
    }

    pub async fn disk_usage(&self) -> Result<DiskReport> {
        self.require_admin()?;
        self.blocking(|Self { node, host, .. }| {
            let disk_of = |sandbox: Arc<Sandbox>| {
                let meta = sandbox.view().meta;
                let id = if let SandboxState::Running(record) = &meta.state { record.id } else { meta.crashed_disk()? };
                Some((sandbox.tenant.clone(), host.backend.open_disk(id).ok()?))
            };
            let store = host
                .store
                .disk_usage(&node.sandboxes.all_unchecked().into_iter().filter_map(disk_of).collect::<Vec<_>>())?;
            let output = |tenant: Tenant| (tenant.clone(), host.quotas.accounts().used(Resource::OutputBytes, &tenant));
            Ok(DiskReport { store, output_bytes: node.tenants.names().into_iter().map(output).collect() })
        })
        .await
    }

    /// Removes what can be made again: cached templates that no sandbox uses, the roots of templates that an earlier
    /// runtime booted, and the store's caches. Returns how many bytes came free.
    pub async fn prune(&self) -> Result<u64> {
        self.require_admin()?;
        let before = self.host.with_store(Store::free_bytes).await?;
        self.node.templates.trim_cache(0).await?;
        self.blocking(move |Self { host, .. }| {
            let current = runtime_key(host);
            host.report_expired(&host.store.prune(|key| key.ends_with(&current))?.expired);
            Ok(host.store.free_bytes()?.saturating_sub(before))
        })
        .await
    }

    /// `query` gets its tenant and its sandbox here.
    pub async fn audit_entries(&self, all: bool, id: &str, query: Query) -> Result<v1::ListAuditEntriesResponse> {
        self.audit.target(id);
        let Scope { tenant, sandbox } = Scope::of(&self.caller, all, id)?;
        self.host.observer.list(Query { tenant, sandbox, ..query }).await
    }

    /// `filter` gets its tenant and its sandbox here.
    pub fn watch_events(&self, all_tenants: bool, sandbox: &str, filter: EventFilter, cursor: &str) -> Result<Watcher> {
        self.audit.target(sandbox);
        let Scope { tenant, sandbox } = Scope::of(&self.caller, all_tenants, sandbox)?;
        limits::check_labels(&filter.labels)?;
        self.host.observer.watch(self.caller.tenant.as_str(), EventFilter { tenant, sandbox, ..filter }, cursor)
    }

    /// The state of each sandbox of every tenant.
    pub fn sandbox_states(&self) -> Result<Vec<v1::SandboxState>> {
        self.require_admin()?;
        Ok(self.node.sandboxes.all_unchecked().iter().map(|sandbox| sandbox.view().state()).collect())
    }

    /// Up to `limit`, in the order of their ids.
    pub async fn sandbox_stats(
        &self,
        all_tenants: bool,
        sandbox: &str,
        labels: &StringMap,
        after: &str,
        limit: usize,
    ) -> Result<Vec<v1::SandboxStats>> {
        let scope = Scope::of(&self.caller, all_tenants, sandbox)?;
        limits::check_labels(labels)?;
        if !all_tenants && !sandbox.is_empty() {
            self.sandbox(sandbox)?;
        }
        let mut chosen = self.node.sandboxes.all_unchecked();
        chosen
            .retain(|it| scope.has(it) && it.id.as_str() > after && limits::has_labels(&it.view().meta.labels, labels));
        chosen.sort_by(|one, other| one.id.as_str().cmp(other.id.as_str()));
        self.blocking(move |this| Ok(chosen.iter().take(limit).map(|sandbox| this.stats(sandbox)).collect())).await
    }

    /// Blocks.
    fn stats(&self, sandbox: &Sandbox) -> v1::SandboxStats {
        let view = sandbox.view();
        let (size, (sent_bytes, received_bytes)) = (view.meta.profile.size, sandbox.egress.bytes());
        let used = match &view.meta.state {
            SandboxState::Running(record) => self.host.backend.usage(record.id),
            _ => Default::default(),
        };
        v1::SandboxStats {
            sandbox_id: sandbox.id.to_string(),
            tenant: sandbox.tenant.to_string(),
            state: view.state().into(),
            template: view.meta.profile.template.clone(),
            cpus: size.cpus,
            memory_limit_bytes: size.memory_bytes(),
            disk_limit_bytes: size.disk_bytes(),
            cpu_time: used.cpu.try_into().ok(),
            memory_bytes: used.memory_bytes,
            disk_bytes: used.disk_bytes,
            sent_bytes,
            received_bytes,
        }
    }

    /// The totals of the caller's tenant or of all, the tenant that first made a call first.
    pub async fn totals(&self, all_tenants: bool) -> Result<Vec<(String, Totals)>> {
        let Scope { tenant: only, sandbox: None } = Scope::of(&self.caller, all_tenants, "")? else {
            bail!(PermissionDenied, "a token for one sandbox can't read its tenant's usage");
        };
        let names = if all_tenants { self.node.tenants.names() } else { vec![self.caller.tenant.clone()] };
        let mut all = self.host.observer.totals(only).await?;
        let seen: HashSet<_> = all.iter().map(|(tenant, _)| tenant.clone()).collect();
        let unseen = names.iter().map(Tenant::to_string).filter(|name| !seen.contains(name));
        all.extend(unseen.map(|name| (name, Totals::default())));
        Ok(all)
    }

    /// Adds what each tenant holds now to its [`Self::totals`].
    pub async fn usage(&self, tenants: Vec<(String, Totals)>) -> Result<Vec<v1::TenantUsage>> {
        let describe = |this: &Self, (name, totals): (String, Totals)| {
            let tenant: Tenant = name.parse()?;
            if tenant != this.caller.tenant {
                this.require_admin()?;
            }
            let (in_store, accounts) = (this.host.store.stored_bytes(&tenant)?, this.host.quotas.accounts());
            let (quota, used) = (accounts.quota(&tenant), |resource| accounts.used(resource, &tenant));
            let (holding, bytes) =
                (|used, quota| Some(v1::Holding { used, quota }), |mib: u64| mib.saturating_mul(1 << 20));
            let stored = in_store + used(Resource::DiskBytes) + used(Resource::OutputBytes);
            Ok(v1::TenantUsage {
                tenant: name,
                sandboxes: holding(used(Resource::Sandboxes), quota.sandboxes.map(u64::from)),
                memory_bytes: holding(bytes(used(Resource::MemoryMib)), quota.memory_mib.map(bytes)),
                stored_bytes: holding(stored, quota.stored_mib.map(bytes)),
                reserved_bytes: used(Resource::DiskBytes),
                running_seconds: totals.running_seconds,
                cpu_seconds: totals.cpu_seconds,
                memory_gib_seconds: totals.memory_gib_seconds,
                calls: totals.calls,
                sent_bytes: totals.sent_bytes,
                received_bytes: totals.received_bytes,
            })
        };
        self.blocking(move |this| tenants.into_iter().map(|tenant| describe(this, tenant)).collect()).await
    }
}

#[cfg(test)]
mod tests {
    use sandtree_common::Reason;

    use super::*;
    use crate::caller::Role;

    #[test]
    fn only_an_admin_reads_beyond_its_tenant_and_nobody_beyond_a_tokens_sandbox() {
        let [own, other] = [(); 2].map(|()| SandboxId::random());
        let scope = |role, limited: bool, all_tenants, named: &str| {
            let caller =
                Caller { sandbox: limited.then(|| own.clone()), ..Caller::new("a".parse().unwrap(), role, "") };
            Scope::of(&caller, all_tenants, named).map_err(|error| error.reason)
        };
        let only = |sandbox: Option<&SandboxId>| {
            Ok(Scope { tenant: Some("a".into()), sandbox: sandbox.map(|id| id.to_string()) })
        };
        assert_eq!(scope(Role::Admin, false, true, ""), Ok(Scope { tenant: None, sandbox: None }));
        assert_eq!(scope(Role::Admin, false, false, ""), only(None));
        assert_eq!(scope(Role::Viewer, false, false, other.as_str()), only(Some(&other)));
        assert_eq!(scope(Role::User, true, false, ""), only(Some(&own)));
        assert_eq!(scope(Role::User, true, false, other.as_str()), Err(Reason::SandboxNotFound));
        assert_eq!(scope(Role::User, false, false, "*"), Err(Reason::SandboxNotFound));
        assert_eq!(scope(Role::User, false, true, ""), Err(Reason::PermissionDenied));
        assert_eq!(scope(Role::Admin, true, true, ""), Err(Reason::PermissionDenied));
    }
}
