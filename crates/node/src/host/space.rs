//! Watches the store's free space. On a full pool even overwrites fail, and a guest that gets an I/O error loses data,
//! so writers are frozen before it comes to that.

use std::time::Duration;

use sandtree_common::{Result, ensure};
use sandtree_store::{Draft, Store, Tenant};

use super::{Host, host_memory};

/// Space that snapshots and new sandboxes leave free, so that running guests can go on writing.
const RESERVE_BYTES: u64 = 512 << 20;
const RESERVE_BYTES_PER_GUEST: u64 = 16 << 20;
/// No host writes faster, which says how soon the space could next be short.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
const CHECK_EVERY_MILLISECONDS: (u64, u64) = (25, 5000);

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Space {
    #[default]
    Enough,
    /// Half of the reserve is gone: sandboxes that write are stalled.
    Short,
    /// Three quarters are: all sandboxes are.
    Exhausted,
}

impl Host {
    pub fn reserve_bytes(&self) -> u64 {
        RESERVE_BYTES + RESERVE_BYTES_PER_GUEST * self.guests.len() as u64
    }

    /// Fails where the disk is too full for another snapshot.
    pub async fn begin_snapshot(&self) -> Result<Draft> {
        let reserve = self.reserve_bytes();
        self.with_store(move |store| store.begin_snapshot(reserve)).await
    }

    /// Refuses one more guest where it would harm those that run. Gives the disk's free bytes beyond the reserve.
    pub async fn check_room(&self) -> Result<u64> {
        let ((total, available), reserve) = (host_memory()?, self.reserve_bytes());
        ensure!(available >= total / 20, HostFull, "the host has only {available} MiB of memory left");
        let free = self.with_store(move |store| store.check_space(reserve).and_then(|()| store.free_bytes())).await?;
        Ok(free.saturating_sub(reserve))
    }

    /// Fails if the tenant is past its quota of stored bytes, and else gives how much more it may store. Charge what
    /// is about to be stored first, so that calls which run side by side see each other.
    pub async fn check_storage(&self, tenant: &Tenant) -> Result<u64> {
        if self.quotas.accounts().quota(tenant).stored_mib.is_none() {
            return Ok(u64::MAX);
        }
        let owner = tenant.clone();
        let stored = self.with_store(move |store| store.stored_bytes(&owner)).await?;
        let mut accounts = self.quotas.accounts();
        accounts.stored_bytes.insert(tenant.clone(), stored);
        accounts.storage_left(tenant)
    }

    /// Never returns.
    pub async fn watch_space(&self) {
        loop {
            // If we can't tell, nothing is gained by stopping everyone.
            let (free, reserve) = (self.with_store(Store::free_bytes).await.unwrap_or(u64::MAX), self.reserve_bytes());
            let space = match free {
                _ if free < reserve / 4 => Space::Exhausted,
                _ if free < reserve / 2 => Space::Short,
                _ => Space::Enough,
            };
            // While it is short, each check matters: a sandbox may have started to write.
            self.space.send_if_modified(|before| std::mem::replace(before, space) != space || space == Space::Short);
            let (least, most) = CHECK_EVERY_MILLISECONDS;
            let rest =
                Duration::from_millis((free.saturating_sub(reserve / 2) / BYTES_PER_MILLISECOND).clamp(least, most));
            tokio::time::sleep(rest.max(self.scale(Duration::from_millis(least)))).await;
        }
    }
}
