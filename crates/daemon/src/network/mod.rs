//! Joins the egress proxy to tenants, their secrets and the audit log.

#[cfg(test)]
mod tests;
mod vault;
mod wire;

use std::{collections::HashMap, path::Path, sync::Arc};

use ipnet::IpNet;
use parking_lot::Mutex;
use sandtree_net::{Action, Authority, Ceiling, Outcome, Outside, Owner, Ranges, Secret, Share, UpstreamProxy};
pub use sandtree_net::{Attachment, Egress, Policy, PolicyChange};
use sandtree_store::Tenant;
use serde::{Deserialize, Serialize};
pub use vault::{Kept, Vault};
pub use wire::{policy_from_wire, policy_to_wire, side_effects};

use crate::{
    access::{ConfigFile, QuotaSettings},
    error::{Error, Result},
    ops::{Entry, Ops},
};

/// The `[daemon.network]` table of the configuration file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkSettings {
    /// Forbidden ranges that sandboxes may reach, where their own policies allow it.
    pub allow_ranges: Vec<IpNet>,
    /// More ranges that no sandbox may reach.
    pub deny_ranges: Vec<IpNet>,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Give the upstream proxy names, and not addresses that the daemon has checked.
    pub upstream_resolves: bool,
    /// More authorities that may sign for the hosts of secrets.
    pub trusted_certificates: Option<ConfigFile>,
}

impl NetworkSettings {
    fn outside(&self, mut authority: Authority) -> Result<Outside> {
        if let Some(file) = &self.trusted_certificates {
            authority.trust(file.text()).map_err(|error| Error::from(error).context(file.path().display()))?;
        }
        let outside =
            Outside::new(Ranges { allow: self.allow_ranges.clone(), deny: self.deny_ranges.clone() }, authority);
        match &self.upstream_proxy {
            Some(proxy) => Ok(outside.through(proxy.clone(), self.upstream_resolves)),
            None if self.upstream_resolves => Err(Error::invalid("upstream_resolves needs an upstream_proxy")),
            None => Ok(outside),
        }
    }

    /// Finds the mistakes that would stop the daemon as it starts.
    pub fn check(&self) -> anyhow::Result<()> {
        self.outside(Authority::new(sandtree_net::AuthorityKeys::generate()?)?)
            .map_err(|error| error.context("in [daemon.network]"))?;
        Ok(())
    }
}

#[derive(Debug)]
pub struct Networks {
    pub vault: Arc<Vault>,
    outside: Arc<Outside>,
    shares: Mutex<HashMap<Tenant, Share>>,
    quota: QuotaSettings,
    ops: Arc<Ops>,
}

impl Networks {
    /// It blocks.
    pub fn open(
        settings: &NetworkSettings,
        quota: QuotaSettings,
        store_root: &Path,
        ops: Arc<Ops>,
    ) -> Result<Arc<Self>> {
        let folder = store_root.join("secrets");
        let (vault, keys) =
            Vault::open(&folder).map_err(|error| error.context(format!("could not open {}", folder.display())))?;
        let outside = settings.outside(Authority::new(keys)?).map_err(|error| error.context("in [daemon.network]"))?;
        Ok(Arc::new(Self { vault: Arc::new(vault), outside: Arc::new(outside), shares: Mutex::default(), quota, ops }))
    }

    /// In PEM, for guests to trust.
    pub fn certificate(&self) -> &str {
        self.outside.certificate()
    }

    pub fn ceiling(&self, tenant: &Tenant) -> Ceiling {
        self.quota.of(tenant).network.unwrap_or_default()
    }

    /// Refuses a rule that the tenant's ceiling leaves nothing of, and a secret that the tenant lacks.
    pub fn check(&self, tenant: &Tenant, policy: &Policy) -> Result<()> {
        let ceiling = self.ceiling(tenant);
        if let Some(rule) = policy.allow().iter().find(|rule| !ceiling.admits(rule)) {
            let message = format!("tenant {tenant} can't reach {rule}: the operator limits its network to `{ceiling}`");
            return Err(Error::denied(message));
        }
        let mut secrets = policy.secrets().iter();
        secrets.try_for_each(|name| self.vault.get(tenant, name).map(drop).ok_or_else(|| vault::not_found(name)))
    }

    pub fn egress(&self, tenant: &Tenant, sandbox: &str, logs: &Path, policy: Policy) -> Arc<Egress> {
        let owner = SandboxOwner {
            tenant: tenant.clone(),
            sandbox: sandbox.into(),
            share: self.shares.lock().entry(tenant.clone()).or_default().clone(),
            ceiling: self.ceiling(tenant),
            vault: self.vault.clone(),
            ops: self.ops.clone(),
        };
        Egress::new(self.outside.clone(), owner, logs, policy)
    }
}

#[derive(Debug)]
struct SandboxOwner {
    tenant: Tenant,
    sandbox: String,
    share: Share,
    ceiling: Ceiling,
    vault: Arc<Vault>,
    ops: Arc<Ops>,
}

impl Owner for SandboxOwner {
    fn share(&self) -> Share {
        self.share.clone()
    }

    fn ceiling(&self) -> &Ceiling {
        &self.ceiling
    }

    fn secret(&self, name: &str) -> Option<Arc<Secret>> {
        self.vault.get(&self.tenant, name)
    }

    fn record(&self, action: Action, target: &str, outcome: Outcome<'_>) {
        let action = match action {
            Action::Resolve => "resolve",
            Action::Connect => "connect",
            Action::Send => "send",
            Action::Request => "request",
            Action::Intercept => "intercept",
            Action::Close => "close",
        };
        let entry = Entry::connection(self.tenant.as_str(), &self.sandbox, action, target);
        self.ops.audit(match outcome {
            Outcome::Allowed(detail) => entry.detail(detail),
            Outcome::Refused(why) => entry.refused(why),
            Outcome::Failed(why) => entry.failed(why),
            Outcome::Closed { sent, received, took } => entry.bytes(sent, received).took(took),
        });
    }
}

impl From<sandtree_net::Invalid> for Error {
    fn from(error: sandtree_net::Invalid) -> Self {
        Self::invalid(error.to_string())
    }
}
