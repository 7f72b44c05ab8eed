//! What the daemon is told when it starts.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Context;
use sandtree_backend::{Size, SizeOptions, Uids};
use sandtree_common::{Result, TimeScale, read_files};
use sandtree_container::ContainerConfig;
use sandtree_firecracker::{FirecrackerConfig, Release};
use sandtree_node::{
    AdmissionSettings, NetworkSettings, NodeConfig, QuotaSettings, host_memory, observe::AuditSettings,
};
use serde::{Deserialize, Serialize};

use crate::{
    auth::{self, JwtSettings, TlsSettings, tls},
    builds::ImageSettings,
    previews::PreviewSettings,
};

const MAX_SPARE_JAILS: u32 = 256;

/// What runs the sandboxes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    #[default]
    Firecracker,
    Container,
}

/// Everything that [`crate::serve`] needs.
#[derive(Debug, Clone)]
pub struct Config {
    /// Holds the store. Where it has no reflinks, the daemon keeps an XFS pool in it.
    pub data_dir: PathBuf,
    pub backend: BackendKind,
    /// Holds the backend's programs.
    pub runtime_dir: PathBuf,
    /// On these, root and the members of the group `sandtree` need no token.
    pub sockets: Vec<PathBuf>,
    pub listen: SocketAddr,
    /// The address at which clients reach `listen`. In the emulated host it is the one that QEMU forwards from.
    pub exposed: SocketAddr,
    pub token: String,
    /// Whether this is the emulated host, where every deadline is longer.
    pub emulated: bool,
    /// Those of the machine around an emulated host, which sandboxes must not reach either.
    pub outer_addresses: Vec<IpAddr>,
    pub settings: Settings,
}

/// The `[daemon]` table of the configuration file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The size of a sandbox where neither the request nor the template gives one.
    pub default_cpus: f64,
    pub default_memory_mib: u32,
    pub default_disk_mib: u32,
    /// The most sandboxes, paused ones included.
    pub max_sandboxes: u32,
    pub audit: AuditSettings,
    /// From this id on, each VM gets one user and group of its own, and each container 65,536.
    pub first_uid: u32,
    /// Whether the container engine takes more than one tenant.
    pub tenants_may_share_kernel: bool,
    /// The size of the XFS pool, where the data folder needs one. Its space is reserved at once.
    pub pool_gib: u32,
    /// Run a Firecracker release that Sandtree was not tested with.
    pub allow_untested_firecracker: bool,
    /// Jails that are kept started, so that a create or a rollback need not wait for one.
    pub spare_jails: u32,
    pub images: ImageSettings,
    pub network: NetworkSettings,
    pub previews: PreviewSettings,
    pub tls: Option<TlsSettings>,
    pub jwt: Option<JwtSettings>,
    pub quota: QuotaSettings,
    pub admission: AdmissionSettings,
}

impl Config {
    pub(crate) fn time_scale(&self) -> TimeScale {
        if self.emulated { TimeScale::Emulated } else { TimeScale::Native }
    }

    pub(crate) fn for_firecracker(&self) -> FirecrackerConfig {
        let Settings { first_uid, spare_jails, allow_untested_firecracker: allow_untested, .. } = self.settings;
        let (runtime_dir, time_scale) = (self.runtime_dir.clone(), self.time_scale());
        FirecrackerConfig { runtime_dir, time_scale, first_uid, spare_jails: spare_jails as usize, allow_untested }
    }

    pub(crate) fn for_containers(&self) -> ContainerConfig {
        let (runtime_dir, Settings { first_uid, spare_jails, .. }) = (self.runtime_dir.clone(), &self.settings);
        ContainerConfig {
            runtime_dir,
            time_scale: self.time_scale(),
            first_uid: *first_uid,
            spares: *spare_jails as usize,
        }
    }

    /// Also denies the addresses of the machine around an emulated host.
pub(crate) fn network(&self) -> NetworkSettings {
let mut network = self.settings.network.clone();
// As for the host's own addresses, the operator can open one by listing it singly.
let outer = self.outer_addresses.iter().map(|&address| address.into());
network.deny_ranges.extend(outer.filter(|range| !network.allow_ranges.contains(range)));
network
}

pub(crate) fn for_node(&self) -> anyhow::Result<NodeConfig> {
        let Settings { max_sandboxes, images, audit, quota, admission, .. } = self.settings.clone();
let network = self.network();
        let (memory_mib, _) = host_memory()?;
        self.settings.check_memory(memory_mib)?;
        let (time_scale, default_size, image_cache_mib) =
            (self.time_scale(), self.settings.default_size(memory_mib)?, images.cache_mib);
        Ok(NodeConfig {
            time_scale,
            memory_mib,
            default_size,
            max_sandboxes,
            tenants_may_share_kernel: self.settings.tenants_may_share_kernel,
            image_cache_mib,
            audit,
            network,
            quota,
            admission,
        })
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            default_cpus: 1.0,
            default_memory_mib: 512,
            default_disk_mib: 2048,
            max_sandboxes: 1000,
            audit: Default::default(),
            first_uid: 1_900_000_000,
            tenants_may_share_kernel: false,
            pool_gib: 32,
            allow_untested_firecracker: false,
            spare_jails: 8,
            images: ImageSettings::default(),
            network: NetworkSettings::default(),
            previews: PreviewSettings::default(),
            tls: None,
            jwt: None,
            quota: QuotaSettings::default(),
            admission: AdmissionSettings::default(),
        }
    }
}

impl Settings {
    /// Reads the files that the settings name, from `folder` on, and finds mistakes before they stop a daemon.
    pub fn prepared(&self, folder: &Path, exposed: IpAddr) -> anyhow::Result<Self> {
        let (settings, jails) = (read_files(self, folder)?, self.spare_jails);
        anyhow::ensure!(jails <= MAX_SPARE_JAILS, "`spare_jails` is {jails}, and the most is {MAX_SPARE_JAILS}");
        // The original, since JSON has no NaN.
        self.admission.check()?;
        settings.images.check()?;
        settings.network.check()?;
        settings.previews.check()?;
        Uids::new(settings.first_uid, 1)?;
        tls::acceptor(settings.tls.as_ref(), exposed)?;
        auth::jwt_verifier(settings.jwt.as_ref())?;
        Ok(settings)
    }

    /// Fails if the daemon could not start a sandbox of the default size on a host with this much memory.
    pub fn check_memory(&self, host_mib: u32) -> anyhow::Result<()> {
        let size = self.default_size(host_mib).context("correct the default size under [daemon] in config.toml")?;
        let (wanted, reserved) = (size.memory_mib, self.admission.reserved_mib);
        anyhow::ensure!(
            host_mib > reserved,
            "the host has {host_mib} MiB, and keeps {reserved} for itself, which leaves none for a sandbox of {wanted}; \
             lower `reserved_mib` under [daemon.admission] in config.toml"
        );
        Ok(())
    }

    /// Fails if the daemon would refuse the Firecracker that printed this `--version`.
    pub fn check_firecracker(&self, version: &str) -> anyhow::Result<()> {
        Ok(version.parse::<Release>()?.check(self.allow_untested_firecracker)?)
    }

    /// Fails if the store does not fit in `data_dir`. Returns whether it is in a pool, and not in that folder itself.
    pub fn check_storage(&self, data_dir: &Path) -> anyhow::Result<bool> {
        Ok(sandtree_store::pool::check(data_dir, self.pool_gib.into())?)
    }

    fn default_size(&self, host_mib: u32) -> Result<Size> {
        let Self { default_cpus: cpus, default_memory_mib: memory_mib, default_disk_mib: disk_mib, .. } = *self;
        Size { cpus, memory_mib, disk_mib }.with(SizeOptions::default(), host_mib)
    }
}
