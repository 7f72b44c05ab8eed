//! The builders that wait for work, and the operator's settings for images. A builder is a process of its own, with no
//! privilege, so the daemon never parses an image or dials a registry.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use anyhow::ensure;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use sandtree_common::{ConfigFile, Result, TimeScale, bail};
use sandtree_proto::{builder::v1 as builder, v1::RegistryLogin};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc};

/// For a builder to turn up, as it does just after a start.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(10);

/// The `[daemon.images]` table of the configuration file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageSettings {
    /// What the cached templates may take.
    pub cache_mib: u64,
    /// Whether asking for a recipe's template that is missing builds it.
    pub build_recipes: bool,
    /// By host.
    pub registries: BTreeMap<String, RegistrySettings>,
}

impl Default for ImageSettings {
    fn default() -> Self {
        Self { cache_mib: 16 << 10, build_recipes: true, registries: BTreeMap::new() }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RegistrySettings {
    /// URLs to try first, in order.
    pub mirrors: Vec<String>,
    pub username: Option<String>,
    pub password_file: Option<ConfigFile>,
    pub plain_http: bool,
    pub trusted_certificates: Option<ConfigFile>,
}

impl ImageSettings {
    pub fn check(&self) -> anyhow::Result<()> {
        for (host, registry) in &self.registries {
            let table = format!("[daemon.images.registries.{host:?}]");
            ensure!(host.parse::<http::uri::Authority>().is_ok(), "{table} must name a host, with no scheme or path");
            let whole = registry.username.is_some() == registry.password_file.is_some();
            ensure!(whole, "{table} needs both `username` and `password_file`, or neither");
            for mirror in &registry.mirrors {
                let is_url =
                    mirror.parse::<http::Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
                ensure!(is_url, "in {table}, the mirror {mirror:?} must start with https:// or http://");
            }
        }
        Ok(())
    }

    pub fn for_builder(&self) -> BTreeMap<String, builder::Registry> {
        let text = |file: &Option<ConfigFile>| file.as_ref().map_or("", ConfigFile::text).to_owned();
        let convert = |registry: &RegistrySettings| builder::Registry {
            mirrors: registry.mirrors.clone(),
            login: (registry.username.clone()).map(|username| RegistryLogin {
                username,
                password: text(&registry.password_file).trim_end_matches(['\r', '\n']).into(),
            }),
            plain_http: registry.plain_http,
            trusted_certificates: text(&registry.trusted_certificates),
        };
        self.registries.iter().map(|(host, registry)| (host.to_ascii_lowercase(), convert(registry))).collect()
    }
}

/// One call of `TakeBuild` or `TakeRecipe`.
pub struct Builder {
    pub orders: mpsc::Sender<builder::Order>,
    pub reports: BoxStream<'static, builder::report::Kind>,
}

#[derive(Default)]
pub struct Builders {
    waiting: Mutex<VecDeque<Builder>>,
    arrived: Notify,
}

impl Builders {
    pub fn add(&self, builder: Builder) {
        let mut waiting = self.waiting.lock();
        waiting.retain(|builder| !builder.orders.is_closed());
        waiting.push_back(builder);
        self.arrived.notify_waiters();
    }

    pub async fn take(&self, time_scale: TimeScale) -> Result<Builder> {
        loop {
            let arrived = self.arrived.notified();
            let next = std::iter::from_fn(|| self.waiting.lock().pop_front()).find(|it| !it.orders.is_closed());
            if let Some(builder) = next {
                return Ok(builder);
            }
            if tokio::time::timeout(time_scale.scale(ARRIVAL_LIMIT), arrived).await.is_err() {
                bail!(Internal, "the daemon's builder is not running; see the logs in its home");
            }
        }
    }
}
