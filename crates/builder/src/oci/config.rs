//! What an image says about running it.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};

use crate::source::tidy;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub cwd: String,
    pub shell: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub health_check: Vec<String>,
    pub has_triggers: bool,
}

/// The `config` of an image's configuration. Tools write null for what is unset.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RawConfig {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    shell: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    healthcheck: Option<HealthCheck>,
    on_build: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HealthCheck {
    test: Option<Vec<String>>,
}

impl Default for Config {
    fn default() -> Self {
        RawConfig::default().into()
    }
}

impl From<RawConfig> for Config {
    fn from(raw: RawConfig) -> Self {
        let pairs =
            raw.env.iter().flatten().filter_map(|pair| pair.split_once('=')).filter(|(name, _)| !name.is_empty());
        let shell = raw.shell.filter(|shell| !shell.is_empty()).unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
        let test = raw.healthcheck.and_then(|check| check.test).unwrap_or_default();
        let health_check = match test.split_first() {
            Some((kind, argv)) if kind == "CMD" => argv.into(),
            Some((kind, script)) if kind == "CMD-SHELL" => [&shell[..], script].concat(),
            _ => Vec::new(),
        };
        Self {
            env: [("PATH", PATH)].into_iter().chain(pairs).map(|(name, value)| (name.into(), value.into())).collect(),
            user: raw.user.filter(|user| !user.is_empty()).unwrap_or("root".into()),
            cwd: format!("/{}", tidy(raw.working_dir.unwrap_or_default()).display()),
            shell,
            entrypoint: raw.entrypoint.unwrap_or_default(),
            cmd: raw.cmd.unwrap_or_default(),
            health_check,
            has_triggers: raw.on_build.is_some_and(|triggers| !triggers.is_empty()),
        }
    }
}

impl Config {
    /// Makes `path` absolute, from the working folder.
    pub fn resolve(&self, path: &str) -> String {
        format!("/{}", tidy(Path::new(&self.cwd).join(path)).display())
    }
}
