//! What the node stores for a backend, as JSON. Add fields with a default, and never rename or remove one.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The backend, and whatever it needs to know of the programs and the CPU that ran an instance.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Runtime {
    #[serde(default = "first_backend")]
    pub backend: String,
    /// Only that backend reads these.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

/// Release 0.1 had one backend, and stored no name.
fn first_backend() -> String {
    "firecracker".into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InstanceId(pub u64);

impl InstanceId {
    /// Reads what it prints as.
    pub fn parse(name: &str) -> Option<Self> {
        u64::from_str_radix(name.strip_prefix("vm-")?, 16).ok().map(Self)
    }
}

/// Folders, cgroups and usage records have this name, so it never changes.
impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "vm-{:016x}", self.0)
    }
}

/// How the next daemon finds an instance.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InstanceRecord {
    pub id: InstanceId,
    /// The host's user that it runs as.
    pub uid: u32,
    #[serde(rename = "vmm")]
    pub runtime: Runtime,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CrashCause {
    /// What ran in the sandbox.
    Guest,
    /// The host or Sandtree, or it can't be told.
    #[default]
    Host,
}
