//! A sandbox's part of its tenant's quotas and of the host's memory.

use sandtree_backend::Size;
use sandtree_common::Result;

use super::SandboxActor;
use crate::quota::Reservation;

/// Dropping it gives all of it back.
#[derive(Debug)]
pub struct Reservations {
    pub _count: Reservation,
    /// 0 unless it has a guest, or is about to.
    pub memory: Reservation,
    pub disk: Reservation,
}

impl SandboxActor {
    /// Reserves enough for a guest of `size` beside what the sandbox is now. It never waits, since that would hold up
    /// every other request: a caller waits for memory before it sends its own. [`Self::release_surplus`] must follow.
    pub(super) async fn reserve_for(&mut self, size: Size) -> Result<()> {
        let Reservations { memory, disk, .. } = &mut self.reservations;
        // A pause is allowed past the quota, so waking must not be: pauses could otherwise store without limit.
        // A pause that the host chose is always undone.
        let needs_check = self.guest.is_none() && !self.meta.paused_for_memory || size.disk_bytes() > disk.amount();
        memory.grow_to(size.memory_mib.into())?;
        disk.grow_to(size.disk_bytes())?;
        if needs_check {
            self.host.check_storage(&self.sandbox.tenant).await?;
        }
        Ok(())
    }

    /// Gives back whatever the sandbox, as it is now, doesn't need.
    pub(super) fn release_surplus(&mut self) {
        let size = self.meta.profile.size;
        self.reservations.memory.shrink_to(if self.guest.is_some() { size.memory_mib.into() } else { 0 });
        self.reservations.disk.shrink_to(size.disk_bytes());
    }
}
