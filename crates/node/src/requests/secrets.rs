//! A tenant's secrets.

use sandtree_common::Result;
use sandtree_net::Policy;
use sandtree_store::Name;

use super::RequestContext;
use crate::network::StoredSecret;

impl RequestContext {
    pub async fn put_secret(
        &self,
        name: Name,
        hosts: Vec<String>,
        header: String,
        value: String,
    ) -> Result<StoredSecret> {
        self.audit.target(name.as_str());
        let put =
            self.blocking(move |this| this.host.networks.vault.put(&this.caller.tenant, &name, &hosts, &header, value));
        put.await.inspect(|stored| self.audit.detail(stored.secret.hosts().join(",")))
    }

    /// Oldest first.
    pub fn secrets(&self) -> Vec<StoredSecret> {
        self.host.networks.vault.list(&self.caller.tenant)
    }

    pub async fn delete_secret(&self, name: String) -> Result<()> {
        self.audit.target(&name);
        self.blocking(move |this| this.host.networks.vault.delete(&this.caller.tenant, &name)).await
    }

    /// What the tenant's ceiling leaves of a policy.
    pub fn narrow_network(&self, policy: Policy) -> Policy {
        self.host.networks.ceiling(&self.caller.tenant).narrow(policy)
    }
}
