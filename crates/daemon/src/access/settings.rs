//! The tables `[daemon.tls]`, `[daemon.jwt]` and `[daemon.quota]`.

use std::{collections::BTreeMap, num::NonZeroU32};

use sandtree_net::Ceiling;
use sandtree_store::Tenant;
use serde::{Deserialize, Serialize};

use super::{ConfigFile, Role};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsSettings {
    /// PEM: the daemon's certificate, then any intermediate ones.
    pub certificate: ConfigFile,
    pub key: ConfigFile,
    /// What the home's clients trust, in place of the system's authorities.
    pub ca: Option<ConfigFile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JwtSettings {
    pub issuer: String,
    pub audience: String,
    /// A JWKS, or public keys in PEM.
    pub keys: Option<ConfigFile>,
    /// Where to fetch a JWKS.
    pub keys_url: Option<String>,
    /// What to trust there, in place of the system's authorities.
    pub keys_url_ca: Option<ConfigFile>,
    /// A claim's name, or a JSON pointer if it starts with `/`.
    #[serde(default = "tenant_claim")]
    pub tenant_claim: String,
    #[serde(default = "role_claim")]
    pub role_claim: String,
    /// For a JWT whose claims name no role. Without it, such a JWT is refused.
    pub default_role: Option<Role>,
    /// A JWT that claims more gets this.
    #[serde(default = "max_role")]
    pub max_role: Role,
    /// Whether a JWT may name the operator's own tenant. Some issuers let users name their organisation.
    #[serde(default)]
    pub allow_default_tenant: bool,
}

fn tenant_claim() -> String {
    "tenant".into()
}

fn role_claim() -> String {
    "role".into()
}

fn max_role() -> Role {
    Role::User
}

/// Unless set, for every tenant but the operator's own.
const MODEL_TOKENS_PER_DAY: u64 = 20_000_000;

/// What one tenant may have. `None` is no limit.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// Paused ones included.
    pub sandboxes: Option<u32>,
    /// Of its running sandboxes.
    pub memory_mib: Option<u64>,
    pub stored_mib: Option<u64>,
    pub requests_per_second: Option<NonZeroU32>,
    /// The most that the network policy of any of its sandboxes allows.
    pub network: Option<Ceiling>,
    /// What its jobs spend on the operator's models. The agent enforces it.
    pub model_tokens_per_day: Option<u64>,
}

/// Every tenant's [`Quota`], and the exceptions.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaSettings {
    pub sandboxes: Option<u32>,
    pub memory_mib: Option<u64>,
    pub stored_mib: Option<u64>,
    pub requests_per_second: Option<NonZeroU32>,
    pub network: Option<Ceiling>,
    pub model_tokens_per_day: Option<u64>,
    pub tenants: BTreeMap<Tenant, Quota>,
}

impl QuotaSettings {
    pub fn of(&self, tenant: &Tenant) -> Quota {
        let own = self.tenants.get(tenant).cloned().unwrap_or_default();
        let usual_tokens = (*tenant != Tenant::default()).then_some(MODEL_TOKENS_PER_DAY);
        Quota {
            model_tokens_per_day: own.model_tokens_per_day.or(self.model_tokens_per_day).or(usual_tokens),
            sandboxes: own.sandboxes.or(self.sandboxes),
            memory_mib: own.memory_mib.or(self.memory_mib),
            stored_mib: own.stored_mib.or(self.stored_mib),
            requests_per_second: own.requests_per_second.or(self.requests_per_second),
            network: own.network.or_else(|| self.network.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_operators_tenant_has_no_quota_of_model_tokens_unless_one_is_set() {
        let set = json!({"model_tokens_per_day": 5, "tenants": {"acme": {"model_tokens_per_day": 0}}});
        for (settings, tokens) in [(json!({}), [None, Some(20_000_000)]), (set, [Some(5), Some(0)])] {
            let settings: QuotaSettings = serde_json::from_value(settings).unwrap();
            assert_eq!(
                ["default", "acme"].map(|name| settings.of(&name.parse().unwrap()).model_tokens_per_day),
                tokens
            );
        }
    }
}
