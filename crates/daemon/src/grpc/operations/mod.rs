//! OperationsService.

mod metrics;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use sandtree_proto::v1::{self, operations_service_server::OperationsService};
use sandtree_store::{SandboxId, Store, Tenant};
use tonic::{Request, Response};

use super::{Api, Replies, Reply, paging, replies, sandboxes::state, wire};
use crate::{
    access::Caller,
    error::{Error, Result, blocking},
    limits,
    model::SandboxState,
    ops::{EventFilter, Query, Totals},
    sandbox::Sandbox,
    sandboxes::no_sandbox,
};

/// Whose records a call may read. `None` is everybody's, or every sandbox's.
#[derive(Debug, PartialEq)]
struct Scope {
    tenant: Option<String>,
    sandbox: Option<String>,
}

impl Scope {
    fn of(caller: &Caller, all_tenants: bool, sandbox: &str) -> Result<Self> {
        if all_tenants && (!caller.is_admin() || caller.sandbox.is_some()) {
            return Err(Error::denied("only an admin can ask about all tenants"));
        }
        let named = wire::optional::<SandboxId>(sandbox).map_err(|_| no_sandbox(sandbox))?;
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

/// The values of a repeated enum, each once.
fn known<T: TryFrom<i32>>(what: &str, numbers: Vec<i32>) -> Result<Vec<T>> {
    let check = |number: i32| {
        let value = T::try_from(number).ok().filter(|_| number != 0);
        value.ok_or_else(|| Error::invalid(format!("{number} is no {what} that this daemon knows")))
    };
    BTreeSet::from_iter(numbers).into_iter().map(check).collect()
}

fn time(what: &str, time: Option<prost_types::Timestamp>) -> Result<Option<SystemTime>> {
    time.map(SystemTime::try_from).transpose().map_err(|_| Error::invalid(format!("{what} is out of range")))
}

impl Api {
    /// Blocks.
    fn stats(&self, sandbox: &Sandbox) -> v1::SandboxStats {
        let view = sandbox.view();
        let (size, (sent_bytes, received_bytes)) = (view.meta.profile.size, sandbox.egress.bytes());
        let used = match &view.meta.state {
            SandboxState::Running(vm) => self.engine.usage(vm.id),
            _ => Default::default(),
        };
        v1::SandboxStats {
            sandbox_id: sandbox.id.to_string(),
            tenant: sandbox.tenant.to_string(),
            state: state(&view).into(),
            template: view.meta.profile.template.clone(),
            cpus: size.cpus,
            memory_limit_bytes: size.memory_bytes(),
            disk_limit_bytes: u64::from(size.disk_mib) << 20,
            cpu_time: wire::from_duration(used.cpu),
            memory_bytes: used.memory_bytes,
            disk_bytes: used.disk_bytes,
            sent_bytes,
            received_bytes,
        }
    }

    /// Every tenant that has made a call or holds something, oldest first.
    async fn tenants(&self) -> Result<Vec<(String, Totals)>> {
        let mut all = self.engine.ops.totals(None).await?;
        let seen: BTreeSet<_> = all.iter().map(|(tenant, _)| tenant.clone()).collect();
        let holders = self.engine.with_store(Store::tenants).await?.into_iter().map(|tenant| tenant.to_string());
        all.extend(holders.filter(|tenant| !seen.contains(tenant)).map(|tenant| (tenant, Totals::default())));
        Ok(all)
    }

    async fn usage(&self, tenants: impl IntoIterator<Item = (String, Totals)>) -> Result<Vec<v1::TenantUsage>> {
        let (load, mut all) = (self.sandboxes.admission.load(), Vec::new());
        let holding = |used, quota| Some(v1::Holding { used, quota });
        let bytes = |mib: u64| mib.saturating_mul(1 << 20);
        for (name, totals) in tenants {
            let tenant: Tenant = name.parse()?;
            let held = load.tenants.get(&tenant).copied().unwrap_or_default();
            let quota = self.engine.settings.quota.of(&tenant);
            all.push(v1::TenantUsage {
                tenant: name,
                sandboxes: holding(held.sandboxes, quota.sandboxes.map(u64::from)),
                memory_bytes: holding(bytes(held.memory_mib), quota.memory_mib.map(bytes)),
                stored_bytes: holding(self.sandboxes.stored_bytes(&tenant).await?, quota.stored_mib.map(bytes)),
                running_seconds: totals.running_seconds,
                cpu_seconds: totals.cpu_seconds,
                memory_gib_seconds: totals.memory_gib_seconds,
                calls: totals.calls,
                sent_bytes: totals.sent_bytes,
                received_bytes: totals.received_bytes,
            });
        }
        Ok(all)
    }
}

#[tonic::async_trait]
impl OperationsService for Api {
    type WatchEventsStream = Replies<v1::WatchEventsResponse>;

    async fn list_audit_entries(
        &self,
        request: Request<v1::ListAuditEntriesRequest>,
    ) -> Reply<v1::ListAuditEntriesResponse> {
        let (api, request) = self.call(request)?;
        api.note.target(&request.sandbox_id);
        let Scope { tenant, sandbox } = Scope::of(&api.caller, request.all_tenants, &request.sandbox_id)?;
        let query = Query {
            tenant,
            sandbox,
            kinds: known("kind of entry", request.kinds)?,
            outcomes: known("outcome", request.outcomes)?,
            subject: Some(request.subject).filter(|subject| !subject.is_empty()),
            since: time("since_time", request.since_time)?,
            until: time("until_time", request.until_time)?,
            newest_first: request.newest_first,
            after: paging::after(&request.page_token)?,
            page_size: paging::size(request.page_size) as usize,
        };
        Ok(Response::new(api.engine.ops.list(query).await?))
    }

    async fn watch_events(&self, request: Request<v1::WatchEventsRequest>) -> Reply<Self::WatchEventsStream> {
        let (api, request) = self.call(request)?;
        api.note.target(&request.sandbox_id);
        let Scope { tenant, sandbox } = Scope::of(&api.caller, request.all_tenants, &request.sandbox_id)?;
        limits::check_labels(&request.labels)?;
        let filter =
            EventFilter { tenant, sandbox, labels: request.labels, kinds: known("kind of event", request.kinds)? };
        let watcher = api.engine.ops.watch(api.caller.tenant.as_str(), filter, &request.cursor)?;
        Ok(Response::new(replies(watcher, |mut watcher| async move { Ok(Some((watcher.next().await, watcher))) })))
    }

    async fn list_sandbox_stats(
        &self,
        request: Request<v1::ListSandboxStatsRequest>,
    ) -> Reply<v1::ListSandboxStatsResponse> {
        let (api, request) = self.call(request)?;
        let scope = Scope::of(&api.caller, request.all_tenants, &request.sandbox_id)?;
        limits::check_labels(&request.labels)?;
        if !request.all_tenants && !request.sandbox_id.is_empty() {
            api.sandbox(&request.sandbox_id)?;
        }
        let after: Option<SandboxId> = paging::after(&request.page_token)?;
        let mut chosen: Vec<Arc<Sandbox>> = api.sandboxes.all();
        chosen.retain(|sandbox| {
            let meta = sandbox.view().meta;
            scope.has(sandbox)
                && after.as_ref().is_none_or(|after| sandbox.id.as_str() > after.as_str())
                && request.labels.iter().all(|(key, value)| meta.labels.get(key) == Some(value))
        });
        chosen.sort_by(|one, other| one.id.as_str().cmp(other.id.as_str()));
        let page = blocking(move || {
            let time = Some(SystemTime::now().into());
            let read = chosen.iter().map(|sandbox| Ok((&sandbox.id, api.stats(sandbox))));
            let (stats, next_page_token) = paging::page(read, request.page_size)?;
            Ok::<_, Error>(v1::ListSandboxStatsResponse { stats, next_page_token, time })
        });
        Ok(Response::new(page.await?))
    }

    async fn list_usage(&self, request: Request<v1::ListUsageRequest>) -> Reply<v1::ListUsageResponse> {
        let (api, request) = self.call(request)?;
        let scope = Scope::of(&api.caller, request.all_tenants, "")?;
        if scope.sandbox.is_some() {
            return Err(Error::denied("a token for one sandbox can't read its tenant's usage").into());
        }
        let mut tenants = BTreeMap::from_iter(match scope.tenant {
            None => api.tenants().await?,
            only => api.engine.ops.totals(only).await?,
        });
        tenants.entry(api.caller.tenant.to_string()).or_default();
        let after: Option<Tenant> = paging::after(&request.page_token)?;
        tenants.retain(|name, _| after.as_ref().is_none_or(|after| name.as_str() > after.as_str()));
        let rows = api.usage(tenants.into_iter().take(paging::rows(request.page_size))).await?;
        let rows = rows.into_iter().map(|usage| Ok((usage.tenant.clone(), usage)));
        let (usage, next_page_token) = paging::page(rows, request.page_size)?;
        Ok(Response::new(v1::ListUsageResponse { usage, next_page_token }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{access::Role, error::Reason};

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
