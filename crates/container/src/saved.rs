//! What a snapshot holds beside CRIU's images and the files in memory, as JSON. Add fields with a default, and never
//! rename or remove one.

use std::time::Duration;

use sandtree_backend::Size;
use sandtree_common::{Error, Reason, Result};
use sandtree_store::{Artifacts, Pin};
use serde::{Deserialize, Serialize};

use crate::cgroup_tree::SavedCgroup;

const ARTIFACT: &str = "container";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saved {
    pub uptime: Duration,
    pub last_pid: u32,
    /// Those of [`crate::mounts::COVERS`] that were in their place.
    pub covers: Vec<String>,
    /// Without any, a new guest agent takes the old one's place.
    pub processes: Option<SavedProcesses>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedProcesses {
    /// CRIU's names for what the guest agent had from the host: the upper folder, the overlay and the console.
    pub inherited: [String; 3],
    pub cgroups: Vec<SavedCgroup>,
    /// See [`crate::dump::shape`].
    pub shape: String,
}

impl Saved {
    pub fn of(snapshot: &Pin) -> Result<Self> {
        let json = snapshot.artifacts()?.remove(ARTIFACT).unwrap_or_default();
        serde_json::from_slice(&json).map_err(|error| Error::new(Reason::Damaged, format!("unreadable state: {error}")))
    }

    pub fn artifacts(&self) -> Result<Artifacts> {
        Ok([(ARTIFACT.into(), serde_json::to_vec(self)?)].into())
    }
}

/// The most that the files of a container's snapshot may take in the host's memory. Processes that share pages have
/// them saved once each, and a deleted file that is still open is saved too.
pub fn max_bytes(size: Size) -> u64 {
    3 * size.memory_bytes() + (256 << 20)
}
