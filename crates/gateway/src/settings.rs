//! The table `[gateway]` of `config.toml`.

use std::{
    net::{IpAddr, Ipv4Addr},
    num::NonZeroU16,
};

use sandtree_client::Network;
use sandtree_service::network;
use serde::{Deserialize, Deserializer, de::Error};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub enabled: bool,
    pub listen: IpAddr,
    pub port: Option<NonZeroU16>,
    pub e2b: E2bSettings,
    pub mcp: McpSettings,
    pub execute: ExecuteSettings,
    pub arrakis: ArrakisSettings,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct E2bSettings {
    #[serde(deserialize_with = "network")]
    pub network: Network,
    #[serde(deserialize_with = "domain")]
    pub domain: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct McpSettings {
    pub template: String,
    #[serde(deserialize_with = "network")]
    pub network: Network,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExecuteSettings {
    pub at_once: NonZeroU16,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ArrakisSettings {
    pub enabled: bool,
    pub port: NonZeroU16,
    pub tenant: String,
    pub template: String,
    #[serde(deserialize_with = "network")]
    pub network: Network,
}

const fn positive(number: u16) -> NonZeroU16 {
    NonZeroU16::MIN.saturating_add(number - 1)
}

impl Default for Settings {
    fn default() -> Self {
        let (e2b, mcp, execute, arrakis) = Default::default();
        Self { enabled: true, listen: Ipv4Addr::LOCALHOST.into(), port: None, e2b, mcp, execute, arrakis }
    }
}

impl Default for E2bSettings {
    fn default() -> Self {
        Self { network: Network::open(), domain: None }
    }
}

impl Default for McpSettings {
    fn default() -> Self {
        Self { template: "python".into(), network: Network::none() }
    }
}

impl Default for ExecuteSettings {
    fn default() -> Self {
        Self { at_once: positive(8) }
    }
}

impl Default for ArrakisSettings {
    fn default() -> Self {
        Self {
            enabled: false,
            port: positive(7000),
            tenant: "arrakis".into(),
            template: "base".into(),
            network: Network::none(),
        }
    }
}

fn domain<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let domain = String::deserialize(input)?.to_ascii_lowercase();
    let (name, port) = domain.split_once(':').unwrap_or((&domain, "1"));
    let is_label =
        |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    if name.len() > 200 || !name.split('.').all(is_label) || port.parse::<NonZeroU16>().is_err() {
        return Err(D::Error::custom("must be a host name, perhaps with a port, and with no scheme or `*`"));
    }
    Ok(Some(domain))
}
