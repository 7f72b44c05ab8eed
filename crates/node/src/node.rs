//! Starts and stops the parts of a node.

use std::sync::Arc;

use sandtree_backend::Backend;
use sandtree_common::{Error, Result, blocking};
use sandtree_store::{Store, Tenant};

use crate::{
    host::{Host, NodeConfig},
    keyed_lock::KeyedLock,
    manager::SandboxManager,
    observe::Observer,
    quota::Quota,
    snapshots::Inspectors,
    templates::Templates,
    tenants::Tenants,
};

pub struct Node {
    pub(crate) host: Arc<Host>,
    pub(crate) sandboxes: Arc<SandboxManager>,
    pub(crate) templates: Templates,
    pub(crate) inspectors: Arc<Inspectors>,
    pub(crate) tenants: Tenants,
    /// Repeats of one request wait for each other.
    pub(crate) request_locks: KeyedLock,
}

impl Node {
    /// Takes over the sandboxes that the store has.
    pub async fn open(config: NodeConfig, store: Store, backend: Arc<dyn Backend>) -> Result<Arc<Self>> {
        let (host, tenants) = blocking(move || {
            let host = Host::open(config, store, backend)?;
            let is_single = host.backend.capabilities().features.shares_kernel && !host.config.tenants_may_share_kernel;
            let tenants = Tenants::open(host.store.root(), host.quotas.clone(), is_single)?;
            // Release 0.1 kept no list of tenants.
            let owners = [vec![Tenant::default()], host.store.tenants()?, host.networks.vault.tenants()].concat();
            for tenant in owners.iter().chain(host.config.quota.tenants.keys()) {
                tenants.create(tenant, Quota::default())?;
            }
            Ok::<_, Error>((Arc::new(host), tenants))
        })
        .await?;
        let sandboxes = SandboxManager::recover(host.clone()).await?;
        let (templates, inspectors) = (Templates::new(host.clone(), sandboxes.clone()), Inspectors::new(host.clone()));
        Ok(Arc::new(Self { host, sandboxes, templates, inspectors, tenants, request_locks: KeyedLock::default() }))
    }

    /// Does the work that no request asks for. Never returns.
    pub async fn run(&self) {
        let Self { host, sandboxes, templates, .. } = self;
        tokio::join!(
            host.collect_garbage(),
            host.prepare_clones(),
            host.watch_space(),
            sandboxes.watch_memory(),
            sandboxes.pools.maintain(),
            templates.keep_pools(),
            templates.keep_cache(),
        );
    }

    /// For after [`Self::run`] has been dropped. Sandboxes keep running, for the next node to adopt.
    pub async fn stop(&self) {
        self.sandboxes.pools.empty().await;
    }

    pub fn observer(&self) -> &Arc<Observer> {
        &self.host.observer
    }

    pub fn quota(&self, tenant: &Tenant) -> Quota {
        self.host.quotas.accounts().quota(tenant)
    }

    /// For a tenant that a token names, which is enough to make it.
    pub async fn ensure_tenant(self: &Arc<Self>, tenant: &Tenant) -> Result<()> {
        if !self.tenants.exists(tenant) {
            let (node, tenant) = (self.clone(), tenant.clone());
            blocking(move || node.tenants.create(&tenant, Quota::default())).await?;
        }
        Ok(())
    }
}
