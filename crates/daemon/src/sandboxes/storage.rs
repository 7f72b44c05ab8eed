//! Each tenant's stored bytes, against its quota: its snapshots and images as the store counts them, and the full size
//! of each of its sandboxes' disks, since a guest may fill one at any time.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use sandtree_store::Tenant;

use crate::{
    engine::Engine,
    error::{Error, Reason, Result},
};

#[derive(Debug)]
pub struct Storage {
    engine: Arc<Engine>,
    claimed: Mutex<HashMap<Tenant, u64>>,
}

/// Bytes that count for a tenant although the store doesn't have them: a disk, or an upload under way.
#[derive(Debug)]
pub struct Claim {
    storage: Arc<Storage>,
    tenant: Tenant,
    bytes: u64,
}

impl Storage {
    pub fn new(engine: Arc<Engine>) -> Arc<Self> {
        Arc::new(Self { engine, claimed: Mutex::default() })
    }

    pub async fn stored_bytes(&self, tenant: &Tenant) -> Result<u64> {
        let owner = tenant.clone();
        let in_store = self.engine.with_store(move |store| store.stored_bytes(&owner)).await?;
        Ok(in_store.saturating_add(self.claimed.lock().get(tenant).copied().unwrap_or(0)))
    }

    fn quota_bytes(&self, tenant: &Tenant) -> Option<u64> {
        self.engine.settings.quota.of(tenant).stored_mib.map(|mib| mib.saturating_mul(1 << 20))
    }

    /// Fails if the tenant is past its quota. Without one, it asks the store nothing.
    pub async fn check(&self, tenant: &Tenant) -> Result<()> {
        self.room_bytes(tenant).await.map(drop)
    }

    /// As [`Self::check`], with how much more the tenant may store.
    pub async fn room_bytes(&self, tenant: &Tenant) -> Result<u64> {
        let Some(quota) = self.quota_bytes(tenant) else { return Ok(u64::MAX) };
        let stored = self.stored_bytes(tenant).await?;
        if stored > quota {
            let (needs, quota) = (stored.div_ceil(1 << 20), quota >> 20);
            let message = format!(
                "tenant {tenant} would have {needs} MiB of snapshots, images and disks, and its quota is {quota} MiB"
            );
            return Err(Error::new(Reason::QuotaExceeded, message));
        }
        Ok(quota - stored)
    }

    /// It counts at once, whatever the quota, so that calls which then [`check`](Self::check) see each other's claims.
    pub fn claim(self: &Arc<Self>, tenant: &Tenant, bytes: u64) -> Claim {
        let mut claim = Claim { storage: self.clone(), tenant: tenant.clone(), bytes: 0 };
        claim.set(bytes);
        claim
    }
}

impl Claim {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn set(&mut self, bytes: u64) {
        let mut claimed = self.storage.claimed.lock();
        match claimed.get(&self.tenant).copied().unwrap_or(0) - self.bytes + bytes {
            0 => claimed.remove(&self.tenant),
            total => claimed.insert(self.tenant.clone(), total),
        };
        self.bytes = bytes;
    }

    /// As [`Storage::check`], for its tenant.
    pub async fn check(&self) -> Result<()> {
        self.storage.check(&self.tenant).await
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.set(0);
    }
}
