//! Which snapshots a caller sees. Whatever follows a snapshot's parent for a caller must ask here too, since a shared
//! template's root has another tenant's snapshots above it.

use sandtree_store::{Error, Result, SandboxId, Snapshot, SnapshotId, SnapshotRef, Store, Tenant};

use super::Caller;

#[derive(Debug, Clone)]
pub struct Sight {
    tenant: Tenant,
    /// Only the snapshots that this sandbox took.
    sandbox: Option<SandboxId>,
}

impl Caller {
    pub fn sight(&self) -> Sight {
        Sight { tenant: self.tenant.clone(), sandbox: self.sandbox.clone() }
    }
}

impl Sight {
    pub fn is_for_one_sandbox(&self) -> bool {
        self.sandbox.is_some()
    }

    /// For a snapshot that the tenant is known to have the use of.
    pub fn covers(&self, snapshot: &Snapshot) -> bool {
        self.sandbox.is_none() || snapshot.sandbox == self.sandbox
    }

    /// Blocks. What the caller may not see is not found, in the same words as what doesn't exist.
    pub fn find(&self, store: &Store, which: &SnapshotRef) -> Result<Snapshot> {
        let found = Some(store.find_snapshot(&self.tenant, which)?).filter(|found| self.covers(found));
        found.ok_or_else(|| Error::NotFound { kind: "snapshot", key: which.to_string() })
    }

    /// Blocks. The snapshot's parent, if it has one that the caller sees.
    pub fn parent(&self, store: &Store, snapshot: &Snapshot) -> Result<Option<SnapshotId>> {
        match snapshot.parent.clone().map(|id| self.find(store, &SnapshotRef::Id(id))).transpose() {
            Err(Error::NotFound { .. }) => Ok(None),
            found => Ok(found?.map(|parent| parent.id)),
        }
    }
}
