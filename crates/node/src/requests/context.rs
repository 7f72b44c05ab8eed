//! One caller's view of the node. What the caller may not see is not found, in the same words as what doesn't exist.

use std::{sync::Arc, time::Duration};

use sandtree_common::{Error, Reason, Result, TimeScale, detached, limits};
use sandtree_store::{SnapshotRef, Tenant};
use tokio_util::sync::CancellationToken;

use super::SandboxHandle;
use crate::{
    caller::{Caller, Role},
    host::Host,
    manager::no_sandbox,
    node::Node,
    observe::CallAudit,
    quota::{Deadline, Reservation, Resource},
    sandbox::Sandbox,
    tenants::TenantGuard,
    visibility::{SnapshotHandle, Visibility},
};

#[derive(Clone)]
pub struct RequestContext {
    pub(super) node: Arc<Node>,
    pub(super) host: Arc<Host>,
    pub(super) caller: Caller,
    /// How long it can wait for room on the host.
    pub deadline: Deadline,
    pub audit: CallAudit,
    tenant: TenantGuard,
}

/// Whether a call with a request id has been made before.
pub(super) enum Attempt {
    /// The work must record its result under this key, in the transaction that commits it.
    First(Option<String>),
    Repeat(String),
}

impl RequestContext {
    /// Fails if the caller's tenant does not exist.
    pub fn new(node: &Arc<Node>, caller: Caller, deadline: Deadline, audit: CallAudit) -> Result<Self> {
        let tenant = node.tenants.enter(&caller.tenant)?;
        Ok(Self { node: node.clone(), host: node.host.clone(), caller, deadline, audit, tenant })
    }

    /// The same call in another tenant.
    pub fn in_tenant(&self, tenant: Tenant) -> Result<Self> {
        self.require_admin()?;
        Self::new(&self.node, Caller { tenant, ..self.caller.clone() }, self.deadline.clone(), self.audit.clone())
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn time_scale(&self) -> TimeScale {
        self.host.config.time_scale
    }

    /// Cancelled when the tenant's deletion starts, which waits until this context has been dropped.
    pub fn tenant_deleted(&self) -> &CancellationToken {
        &self.tenant.deleting
    }

    pub(super) fn require_admin(&self) -> Result<()> {
        if self.caller.is_admin() { Ok(()) } else { Err(Error::denied("only an admin can do that")) }
    }

    pub(super) fn is_viewer(&self) -> bool {
        self.caller.role == Role::Viewer
    }

    /// One of the tenant's turns at a [`Resource`] that limits how much runs at once.
    pub async fn take_turn(&self, resource: Resource, wait: Duration) -> Result<Reservation> {
        self.host.quotas.reserve(Some(&self.caller.tenant), resource, 1, &Deadline::after(wait)).await
    }

    pub(super) fn sees(&self, sandbox: &Sandbox) -> bool {
        sandbox.tenant == self.caller.tenant && self.caller.sandbox.as_ref().is_none_or(|only| *only == sandbox.id)
    }

    /// For a call that does not count as use of the sandbox.
    pub fn sandbox(&self, id: &str) -> Result<SandboxHandle> {
        // What a one-sandbox token tries elsewhere stays in its own sandbox's log.
        match self.caller.sandbox.as_ref().is_none_or(|only| only.as_str() == id) {
            true => self.audit.sandbox(id),
            false => self.audit.target(id),
        }
        let found = self.node.sandboxes.get_unchecked(id).ok().filter(|sandbox| self.sees(sandbox));
        Ok(SandboxHandle::new(found.ok_or_else(|| no_sandbox(id))?, self.is_viewer()))
    }

    /// For a call that keeps the sandbox from being idle, unless it is a viewer's.
    pub fn using(&self, id: &str) -> Result<SandboxHandle> {
        self.sandbox(id).map(SandboxHandle::in_use)
    }

    /// By id or name.
    pub async fn snapshot(&self, name: &str) -> Result<SnapshotHandle> {
        self.audit.target(name);
        let (which, visibility) = (snapshot_ref(name)?, Visibility::of(&self.caller));
        self.host.with_store(move |store| visibility.pin(store, &which)).await
    }

    /// Runs `work` to its end even if the client hangs up. Repeats of one request wait for each other.
    pub(super) async fn once<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        scope: String,
        request_id: &str,
        work: impl FnOnce(Self, Attempt) -> F + Send + 'static,
    ) -> Result<T> {
        let (this, key) = (self.clone(), checked_request_id(request_id)?.map(|id| format!("{scope}/{id}")));
        detached(async move {
            let Some(key) = key else { return work(this, Attempt::First(None)).await };
            let (tenant, looked_up) = (this.caller.tenant.clone(), key.clone());
            let _turn = this.node.request_locks.lock(&format!("{tenant}/{key}")).await;
            let earlier = this.host.with_store(move |store| store.request(&tenant, &looked_up)).await?;
            work(this, earlier.map_or(Attempt::First(Some(key)), Attempt::Repeat)).await
        })
        .await
    }
}

pub fn checked_request_id(id: &str) -> Result<Option<&str>> {
    limits::check_size("the request id", id.len(), limits::REQUEST_ID_BYTES)?;
    Ok(Some(id).filter(|id| !id.is_empty()))
}

/// Text that can be neither an id nor a name is the name of no snapshot.
pub fn snapshot_ref(text: &str) -> Result<SnapshotRef> {
    text.parse().map_err(|_| Error::new(Reason::SnapshotNotFound, format!("there is no snapshot {text:?}")))
}
