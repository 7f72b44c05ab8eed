//! `config.toml`.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr},
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use sandtree_daemon::TlsAcceptor;
use sandtree_home::{Engine, Home, Service};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

const MAX_BYTES: u64 = 1 << 20;

/// The whole file.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Configuration {
    pub host: HostSettings,
    pub emulated: EmulatedSettings,
    pub daemon: sandtree_daemon::Settings,
    pub gateway: sandtree_gateway::Settings,
    pub agent: sandtree_agent::Settings,
}

/// The `[host]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostSettings {
    pub engine: EngineChoice,
    pub listen: IpAddr,
    /// What the home's clients call the daemon, in place of its address.
    #[serde(deserialize_with = "name")]
    pub name: Option<String>,
    pub log_format: LogFormat,
    #[serde(deserialize_with = "port")]
    pub port: Option<u16>,
    pub firecracker_dir: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
}

impl Default for HostSettings {
    fn default() -> Self {
        Self {
            engine: EngineChoice::default(),
            listen: Ipv4Addr::LOCALHOST.into(),
            name: None,
            log_format: LogFormat::default(),
            port: None,
            firecracker_dir: None,
            kernel: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EngineChoice {
    /// The one whose state the home holds, or else the best that this machine and user allow
    #[default]
    Auto,
    /// Firecracker VMs on this machine's KVM; needs root
    Native,
    /// Containers that share this machine's kernel; needs root
    Container,
    /// Firecracker VMs inside QEMU; slow, and needs no root
    Emulated,
}

impl EngineChoice {
    pub fn engine(self) -> Option<Engine> {
        match self {
            Self::Auto => None,
            Self::Native => Some(Engine::Native),
            Self::Container => Some(Engine::Container),
            Self::Emulated => Some(Engine::Emulated),
        }
    }
}

/// The `[emulated]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EmulatedSettings {
    #[serde(deserialize_with = "memory_mib")]
    pub memory_mib: u32,
    #[serde(deserialize_with = "disk_gib")]
    pub disk_gib: u32,
}

impl Default for EmulatedSettings {
    fn default() -> Self {
        Self { memory_mib: 6144, disk_gib: 64 }
    }
}

fn within<'de, D: Deserializer<'de>, T: TryFrom<i64>>(input: D, range: RangeInclusive<i64>) -> Result<T, D::Error> {
    let rule = || D::Error::custom(format!("must be a whole number from {} to {}", range.start(), range.end()));
    let value = i64::deserialize(input).map_err(|_| rule())?;
    T::try_from(value).ok().filter(|_| range.contains(&value)).ok_or_else(rule)
}

fn port<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u16>, D::Error> {
    within(input, 1..=65535).map(Some)
}

fn name<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(input)?;
    let plain =
        (1..=253).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.".contains(&b));
    plain.then_some(Some(name)).ok_or_else(|| D::Error::custom("must be a host name, with no scheme or port"))
}

fn memory_mib<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    within(input, 1024..=524_288)
}

fn disk_gib<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    within(input, 2..=8192)
}

impl Configuration {
    /// The home's, with the files that it names read and checked.
    pub(crate) fn of(home: &Home) -> Result<Self> {
        let file = home.config_file();
        let mut config = Self::load(&file)?;
        let context = || format!("can't use {}", file.display());
        config.daemon = config.daemon.prepared(home.root(), config.host.listen).with_context(context)?;
        for (service, listen) in [(Service::GATEWAY, config.gateway.listen), (Service::AGENT, config.agent.listen)] {
            config.front_tls(listen).with_context(|| format!("[{}]", service.name)).with_context(context)?;
        }
        Ok(config)
    }

    /// Beyond loopback the front has the daemon's certificate. On loopback, clients need trust none.
    pub(crate) fn front_tls(&self, listen: IpAddr) -> Result<Option<TlsAcceptor>> {
        sandtree_daemon::tls_acceptor(self.daemon.tls.as_ref().filter(|_| !listen.to_canonical().is_loopback()), listen)
    }

    /// With TLS, the certificates that the home's clients are to trust.
    pub(crate) fn ca_pem(&self) -> Option<&str> {
        self.daemon.tls.as_ref().map(|tls| tls.ca.as_ref().unwrap_or(&tls.certificate).text())
    }

    /// A missing file means the defaults. Paths in the file are relative to its folder, or start with `~/`.
    pub fn load(file: &Path) -> Result<Self> {
        let read = || {
            match fs::metadata(file) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !file.is_symlink() => {
                    return Ok(Self::default());
                }
                metadata => ensure!(metadata?.len() <= MAX_BYTES, "it is larger than 1 MiB"),
            }
            Self::parse(&fs::read(file)?)
        };
        let mut config = read().with_context(|| format!("can't use {}", file.display()))?;
        for path in [&mut config.host.firecracker_dir, &mut config.host.kernel].into_iter().flatten() {
            *path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => file.parent().unwrap_or(file).join(&path),
            };
        }
        if let Some(folder) = std::env::var_os("SANDTREE_FIRECRACKER_DIR").filter(|folder| !folder.is_empty()) {
            config.host.firecracker_dir = Some(std::path::absolute(folder)?);
        }
        Ok(config)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.context("it is not UTF-8 text; save it as UTF-8")?.trim_start_matches('\u{feff}');
        toml::from_str(text).map_err(|error| {
            let Some(before) = error.span().and_then(|span| text.get(..span.start)) else { return anyhow!(error) };
            let index = before.matches('\n').count();
            let line: String = text.lines().nth(index).unwrap_or_default().trim().chars().take(120).collect();
            anyhow!("line {}, `{line}`: {}", index + 1, error.message())
        })
    }
}

#[cfg(test)]
mod tests;
