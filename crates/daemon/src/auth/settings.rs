//! The tables `[daemon.tls]` and `[daemon.jwt]`.

use sandtree_common::ConfigFile;
use sandtree_node::Role;
use serde::{Deserialize, Serialize};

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
