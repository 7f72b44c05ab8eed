//! Which snapshots a caller sees. Whatever follows a snapshot's parent for a caller must ask here too, since a shared
//! template's root has another tenant's snapshots above it.

use sandtree_common::{Error, Reason, Result};
use sandtree_store::{Pin, SandboxId, Snapshot, SnapshotId, SnapshotRef, Store, Tenant};

use crate::caller::Caller;

#[derive(Debug, Clone)]
pub struct Visibility {
    tenant: Tenant,
    /// Only the snapshots that this sandbox took.
    sandbox: Option<SandboxId>,
}

/// A snapshot that its caller may see. Only [`Visibility::pin`] makes one.
#[derive(Debug, Clone)]
pub struct SnapshotHandle(Pin);

impl SnapshotHandle {
    pub(crate) fn pin(&self) -> &Pin {
        &self.0
    }
}

impl Visibility {
    pub fn of(caller: &Caller) -> Self {
        Self { tenant: caller.tenant.clone(), sandbox: caller.sandbox.clone() }
    }

    /// Blocks.
    pub fn pin(&self, store: &Store, which: &SnapshotRef) -> Result<SnapshotHandle> {
        Ok(SnapshotHandle(store.pin(&self.find(store, which)?.id)?))
    }

    /// For a snapshot that the tenant is known to have the use of.
    pub fn covers(&self, snapshot: &Snapshot) -> bool {
        self.sandbox.is_none() || snapshot.sandbox == self.sandbox
    }

    /// Blocks. What the caller may not see is not found, in the same words as what doesn't exist.
    pub fn find(&self, store: &Store, which: &SnapshotRef) -> Result<Snapshot> {
        let found = Some(store.find_snapshot(&self.tenant, which)?).filter(|found| self.covers(found));
        found.ok_or_else(|| sandtree_store::Error::NotFound { kind: "snapshot", key: which.to_string() }.into())
    }

    /// Blocks. The snapshot's parent, if it has one that the caller sees.
    pub fn parent(&self, store: &Store, snapshot: &Snapshot) -> Result<Option<SnapshotId>> {
        match snapshot.parent.clone().map(|id| self.find(store, &SnapshotRef::Id(id))).transpose() {
            Err(Error { reason: Reason::SnapshotNotFound, .. }) => Ok(None),
            found => Ok(found?.map(|parent| parent.id)),
        }
    }
}
