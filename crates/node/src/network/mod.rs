//! Joins the egress proxy to tenants, their secrets and the audit log.

#[cfg(test)]
mod tests;
mod vault;

use std::{collections::HashMap, path::Path, sync::Arc};

use ipnet::IpNet;
use parking_lot::Mutex;
use sandtree_common::{ConfigFile, Error, Result, bail};
use sandtree_net::{
    Action, Authority, Ceiling, ConcurrencyLimits, Connector, Egress, Outcome, Owner, Policy, Ranges, Secret,
    UpstreamProxy,
};
use sandtree_store::Tenant;
use serde::{Deserialize, Serialize};
pub use vault::{StoredSecret, Vault};

use crate::{
    observe::{Entry, Observer},
    quota::Quotas,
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
    fn connector(&self, mut authority: Authority) -> Result<Connector> {
        if let Some(file) = &self.trusted_certificates {
            authority.trust(file.text()).map_err(|error| Error::from(error).context(file.path().display()))?;
        }
        let connector =
            Connector::new(Ranges { allow: self.allow_ranges.clone(), deny: self.deny_ranges.clone() }, authority);
        match &self.upstream_proxy {
            Some(proxy) => Ok(connector.through(proxy.clone(), self.upstream_resolves)),
            None if self.upstream_resolves => Err(Error::invalid("upstream_resolves needs an upstream_proxy")),
            None => Ok(connector),
        }
    }

    /// Finds the mistakes that would stop the daemon as it starts.
    pub fn check(&self) -> anyhow::Result<()> {
        let connector = self.connector(Authority::new(sandtree_net::AuthorityKeys::generate()?)?);
        Ok(connector.map(drop).map_err(|error| error.context("in [daemon.network]"))?)
    }
}

#[derive(Debug)]
pub struct Networks {
    pub vault: Arc<Vault>,
    connector: Arc<Connector>,
    tenant_limits: Mutex<HashMap<Tenant, ConcurrencyLimits>>,
    quotas: Arc<Quotas>,
    observer: Arc<Observer>,
}

impl Networks {
    /// It blocks.
    pub fn open(settings: &NetworkSettings, quotas: Arc<Quotas>, root: &Path, observer: Arc<Observer>) -> Result<Self> {
        let folder = root.join("secrets");
        let (vault, keys) =
            Vault::open(&folder).map_err(|error| error.context(format!("could not open {}", folder.display())))?;
        let connector =
            settings.connector(Authority::new(keys)?).map_err(|error| error.context("in [daemon.network]"))?;
        let (vault, connector) = (Arc::new(vault), Arc::new(connector));
        Ok(Self { vault, connector, tenant_limits: Mutex::default(), quotas, observer })
    }

    /// In PEM, for guests to trust.
    pub fn certificate(&self) -> &str {
        self.connector.certificate()
    }

    pub fn ceiling(&self, tenant: &Tenant) -> Ceiling {
        self.quotas.accounts().quota(tenant).network.unwrap_or_default()
    }

    /// Refuses a rule that the tenant's ceiling leaves nothing of, and a secret that the tenant lacks. One of
    /// `known_secrets` may have been deleted, and that must not keep a caller from closing the network.
    pub fn check(&self, tenant: &Tenant, policy: &Policy, known_secrets: &[String]) -> Result<()> {
        let ceiling = self.ceiling(tenant);
        if let Some(rule) = policy.allow().iter().find(|rule| !ceiling.admits(rule)) {
            bail!(
                PermissionDenied,
                "tenant {tenant} can't reach {rule}: the operator limits its network to `{ceiling}`"
            );
        }
        let mut secrets = policy.secrets().iter().filter(|name| !known_secrets.contains(name));
        secrets.try_for_each(|name| self.vault.get(tenant, name).map(drop).ok_or_else(|| vault::not_found(name)))
    }

    pub fn egress(&self, tenant: &Tenant, sandbox: &str, logs: &Path, policy: Policy) -> Arc<Egress> {
        let owner = SandboxOwner {
            tenant: tenant.clone(),
            sandbox: sandbox.into(),
            tenant_limits: self.tenant_limits.lock().entry(tenant.clone()).or_default().clone(),
            ceiling: self.ceiling(tenant),
            vault: self.vault.clone(),
            observer: self.observer.clone(),
        };
        Egress::new(self.connector.clone(), owner, logs, policy)
    }
}

#[derive(Debug)]
struct SandboxOwner {
    tenant: Tenant,
    sandbox: String,
    tenant_limits: ConcurrencyLimits,
    ceiling: Ceiling,
    vault: Arc<Vault>,
    observer: Arc<Observer>,
}

impl Owner for SandboxOwner {
    fn tenant_limits(&self) -> ConcurrencyLimits {
        self.tenant_limits.clone()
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
        self.observer.audit(match outcome {
            Outcome::Allowed(detail) => entry.detail(detail),
            Outcome::Refused(why) => entry.refused(why),
            Outcome::Failed(why) => entry.failed(why),
            Outcome::Closed { sent, received, took } => entry.bytes(sent, received).took(took),
        });
    }
}
