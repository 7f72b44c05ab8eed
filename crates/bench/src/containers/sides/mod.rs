//! The systems that are compared.

pub mod bare;
pub mod chroot;
pub mod podman;
pub mod runsc;
pub mod sandtree;

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::{load::Load, program::PATH};
use crate::{product::LABEL, workload::Guest};

/// A container that holds the repository.
pub trait Side: Guest {
    type Snapshot;

    fn snapshot(&mut self) -> Result<Self::Snapshot>;

    /// Comes between a snapshot and the rollback to it, and is not timed. A baseline ends its container.
    fn abandon(&mut self) -> Result<()>;

    fn rollback(&mut self, snapshot: &Self::Snapshot) -> Result<()>;
}

fn container_name() -> String {
    format!("{LABEL}-{:016x}", rand::random::<u64>())
}

/// The least that an OCI runtime takes.
fn oci_config(root: &Path, load: Load) -> Value {
    let namespaces = ["pid", "mount", "network", "ipc", "uts"].map(|kind| json!({ "type": kind }));
    json!({
        "ociVersion": "1.0.2",
        "root": { "path": root },
        "process": { "args": load.process(), "env": [format!("PATH={PATH}")], "cwd": "/", "user": { "uid": 0, "gid": 0 } },
        "mounts": [
            { "type": "proc", "source": "proc", "destination": "/proc" },
            { "type": "tmpfs", "source": "tmpfs", "destination": "/dev", "options": ["nosuid", "mode=755"] },
        ],
        "linux": { "namespaces": namespaces },
    })
}
