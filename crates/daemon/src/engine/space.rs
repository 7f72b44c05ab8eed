//! Watches the store's free space. On a full pool even overwrites fail, and a guest that gets an I/O error loses data,
//! so writers are held still before it comes to that.

use std::time::Duration;

use sandtree_store::Store;

use super::Engine;

/// Space that snapshots and new sandboxes leave free, so that running guests can go on writing.
const RESERVE_BYTES: u64 = 512 << 20;
const RESERVE_BYTES_PER_VM: u64 = 16 << 20;
/// No host writes faster, which says how soon the space could next be short.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
const LOOK_EVERY_MILLISECONDS: (u64, u64) = (25, 5000);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Space {
    Enough,
    /// Half of the reserve is gone: sandboxes that write are stalled.
    Short,
    /// Three quarters are: all sandboxes are.
    Exhausted,
}

impl Engine {
    pub fn reserve_bytes(&self) -> u64 {
        RESERVE_BYTES + RESERVE_BYTES_PER_VM * self.uids.leased() as u64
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
            // While it is short, each look is news: a sandbox may have started to write.
            self.space.send_if_modified(|before| std::mem::replace(before, space) != space || space == Space::Short);
            let (least, most) = LOOK_EVERY_MILLISECONDS;
            let rest =
                Duration::from_millis((free.saturating_sub(reserve / 2) / BYTES_PER_MILLISECOND).clamp(least, most));
            tokio::time::sleep(rest.max(self.pace.scale(Duration::from_millis(least)))).await;
        }
    }
}
