//! Making, changing and deleting tenants. Only an admin can.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use sandtree_common::{Error, Reason, Result, bail};
use sandtree_store::{Durability, Store, Tenant};

use super::RequestContext;
use crate::{
    manager::all_rows,
    quota::Quota,
    sandbox::{Request, Sandbox},
    tenants::TenantInfo,
};

/// How long a deletion waits for the tenant's calls to end, once they have been told to.
const CALLS_LIMIT: Duration = Duration::from_secs(60);
const PIN_CHECK_GAP: Duration = Duration::from_millis(50);

impl RequestContext {
    /// By name.
    pub fn tenants(&self) -> Result<Vec<TenantInfo>> {
        self.require_admin()?;
        Ok(self.node.tenants.names().iter().filter_map(|name| self.node.tenants.get(name).ok()).collect())
    }

    /// The one that the call acts in, which any caller may read.
    pub fn own_tenant(&self) -> Result<TenantInfo> {
        self.node.tenants.get(&self.caller.tenant)
    }

    /// Tells the call's tenant from deleted ones of the same name.
    pub fn tenant_generation(&self) -> u64 {
        self.node.tenants.generation(&self.caller.tenant)
    }

    /// Waits for the deletion that follows the first `seen`. Gives the generation of the next tenant of that name too.
    pub async fn next_deletion(&self, seen: usize) -> Result<Option<(Tenant, u64)>> {
        self.require_admin()?;
        let mut deletions = self.node.tenants.deletions.subscribe();
        let all = deletions.wait_for(|all| all.len() > seen).await;
        Ok(all.ok().map(|all| (all[seen].0.clone(), all[seen].1.cast_unsigned())))
    }

    pub async fn create_tenant(&self, name: Tenant, quota: Quota) -> Result<TenantInfo> {
        self.require_admin()?;
        self.audit.target(name.as_str());
        self.blocking(move |this| match this.node.tenants.create(&name, quota)? {
            true => this.node.tenants.get(&name),
            false => Err(Error::new(Reason::NameTaken, format!("tenant {name} exists already"))),
        })
        .await
    }

    /// `change` gets what the API has set so far. Running sandboxes keep what they have, except for their network.
    pub async fn update_tenant(
        &self,
        name: Tenant,
        change: impl FnOnce(Quota) -> Quota + Send + 'static,
    ) -> Result<TenantInfo> {
        self.require_admin()?;
        self.audit.target(name.as_str());
        self.blocking(move |Self { node, host, .. }| {
            node.tenants.update(&name, change)?;
            let (sandboxes, ceiling) = (node.sandboxes.of(&name), host.networks.ceiling(&name));
            sandboxes.iter().for_each(|sandbox| sandbox.egress.set_ceiling(ceiling.clone()));
            node.tenants.get(&name)
        })
        .await
    }

    /// Erases all that the tenant has stored. `more` erases what the caller keeps for it, such as tokens, once
    /// the tenant's calls have ended. After a failure the tenant stays closed, and this can be called again.
    /// It must not be cancelled.
    pub async fn delete_tenant(&self, name: Tenant, more: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.require_admin()?;
        self.audit.target(name.as_str());
        if name == Tenant::default() || name == self.caller.tenant {
            bail!(InvalidArgument, "tenant {name} can't be deleted: it is the operator's, or this call acts in it");
        }
        let (node, calls) = (&self.node, self.node.tenants.close(&name)?);
        let delete_sandboxes = async || {
            let delete = async |sandbox: Arc<Sandbox>| match sandbox.request(Request::Delete).await {
                Err(error) if error.reason != Reason::SandboxNotFound => Err(error),
                _ => Ok(()),
            };
            join_all(node.sandboxes.of(&name).into_iter().map(delete)).await.into_iter().collect::<Result<()>>()
        };
        // Deleting them ends the calls that wait on them, and a call that was under way may have made another.
        delete_sandboxes().await?;
        let late =
            |_| Error::new(Reason::WrongState, format!("tenant {name} still has work under way; delete it again"));
        tokio::time::timeout(self.host.scale(CALLS_LIMIT), calls.wait()).await.map_err(late)?;
        delete_sandboxes().await?;
        let pooled = self.host.with_store(Store::templates_with_options).await?;
        for template in pooled.into_iter().filter(|template| template.tenant == name) {
            node.templates.delete(template.tenant, template.name).await?;
        }
        // Work that no call waits for, such as destroying a replaced guest, would keep their snapshots from being erased.
        let unpinned = async {
            loop {
                let name = name.clone();
                if !self.host.with_store(move |store| store.has_pinned_snapshots(&name)).await? {
                    return Ok::<_, Error>(());
                }
                tokio::time::sleep(PIN_CHECK_GAP).await;
            }
        };
        tokio::time::timeout(self.host.scale(CALLS_LIMIT), unpinned).await.map_err(late)??;
        self.blocking(move |Self { node, host, .. }| {
            more()?;
            host.networks.vault.erase(&name)?;
            let mut unloadable = all_rows(&host.store)?.into_iter().filter(|row| row.tenant == name);
            unloadable.try_for_each(|row| host.store.delete_sandbox(&row.id, Durability::Synced))?;
            host.store.erase_tenant(&name)?;
            host.observer.erase(name.as_str())?;
            node.tenants.remove(&name)
        })
        .await
    }
}
