//! The table `[agent]` of `config.toml`.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    num::{NonZeroU16, NonZeroU32},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use crate::roles::Role;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub enabled: bool,
    pub listen: IpAddr,
    pub port: Option<NonZeroU16>,
    pub at_once: NonZeroU16,
    pub keep_days: NonZeroU16,
    /// In the order in which they are tried.
    pub models: Vec<ModelSettings>,
    /// Added to the built-in ones, or in their place.
    pub roles: BTreeMap<String, Role>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    pub name: String,
    pub api: Option<Api>,
    pub url: Option<String>,
    pub key_file: Option<PathBuf>,
    pub key_env: Option<String>,
    /// Empty is all.
    #[serde(default)]
    pub roles: Vec<String>,
    pub prompt_tokens: Option<usize>,
    pub reply_tokens: Option<NonZeroU32>,
    pub price: Option<Price>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Anthropic,
    Openai,
}

/// Dollars for a million tokens. Those of the cache cost what input does by default.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            enabled: true,
            listen: Ipv4Addr::LOCALHOST.into(),
            port: None,
            at_once: NonZeroU16::MIN.saturating_add(3),
            keep_days: NonZeroU16::MIN.saturating_add(29),
            models: Vec::new(),
            roles: BTreeMap::new(),
        }
    }
}
