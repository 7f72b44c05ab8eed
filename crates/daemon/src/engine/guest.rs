//! Who a machine is to be.

use std::sync::Arc;

use sandtree_store::Tenant;
use serde::{Deserialize, Serialize};

use crate::{guest::Link, log::Log, model::Profile, network::Egress};

/// A sandbox's limits beside its size. 0 is the agent's default for processes, and no limit for the others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Caps {
    pub processes: u32,
    pub disk_bytes_per_second: u64,
    pub network_bytes_per_second: u64,
}

impl Caps {
    pub(super) fn has_rates(self) -> bool {
        self.disk_bytes_per_second != 0 || self.network_bytes_per_second != 0
    }
}

#[derive(Debug, Clone)]
pub struct Guest {
    pub(super) host_name: String,
    pub(super) profile: Profile,
    pub(super) link: Arc<Link>,
    pub(super) console: Arc<Log>,
    pub(super) caps: Caps,
    /// A sandbox has these. Any other machine has no network.
    pub(super) owner: Option<(Tenant, Arc<Egress>)>,
    /// It is only read, so its files must stay as its snapshot has them.
    pub(super) inspected: bool,
    /// It boots with an empty disk beside its own.
    pub(super) second_disk: bool,
}

impl Guest {
    pub fn new(host_name: String, profile: Profile, link: Arc<Link>, console: Arc<Log>) -> Self {
        Self {
            host_name,
            profile,
            link,
            console,
            caps: Caps::default(),
            owner: None,
            inspected: false,
            second_disk: false,
        }
    }

    pub fn owned_by(self, tenant: &Tenant, caps: Caps, egress: Arc<Egress>) -> Self {
        Self { caps, owner: Some((tenant.clone(), egress)), ..self }
    }
}
