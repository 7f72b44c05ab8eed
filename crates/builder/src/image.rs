//! An image: where its files are, and what it says about running it.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};

use crate::source::normalize;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// For a platform as Dockerfiles and Compose files write it.
pub fn is_supported_platform(platform: &str) -> bool {
    ["linux/amd64", "linux/x86_64"].iter().any(|supported| platform.starts_with(supported))
}

/// Where an image's files are.
#[derive(Debug, Clone, PartialEq)]
pub enum Rootfs {
    /// An image's parts, the lowest first.
    Parts(Vec<String>),
    Snapshot(String),
    /// Only before a build's first step.
    Template {
        name: String,
        content_hash: String,
    },
}

/// An image, or what a build has made of one so far.
#[derive(Debug, Clone)]
pub struct BuiltImage {
    pub files: Rootfs,
    pub config: ImageConfig,
    pub description: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ImageConfig {
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub cwd: String,
    pub shell: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub health_check: Vec<String>,
    /// It has ONBUILD instructions.
    pub has_triggers: bool,
}

/// The `config` of an image's configuration. Tools write null for what is unset.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RawImageConfig {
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

impl Default for ImageConfig {
    fn default() -> Self {
        RawImageConfig::default().into()
    }
}

impl From<RawImageConfig> for ImageConfig {
    fn from(raw: RawImageConfig) -> Self {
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
            cwd: format!("/{}", normalize(raw.working_dir.unwrap_or_default()).display()),
            shell,
            entrypoint: raw.entrypoint.unwrap_or_default(),
            cmd: raw.cmd.unwrap_or_default(),
            health_check,
            has_triggers: raw.on_build.is_some_and(|triggers| !triggers.is_empty()),
        }
    }
}

impl ImageConfig {
    /// Makes `path` absolute, from the working folder.
    pub fn resolve(&self, path: &str) -> String {
        format!("/{}", normalize(Path::new(&self.cwd).join(path)).display())
    }
}
