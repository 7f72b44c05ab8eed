//! A sandbox's part of its tenant's quotas and of the host's memory.

use super::{Driver, Order, Sandbox};
use crate::{
    admission::{Patience, Seat, Share},
    error::Result,
    model::{SandboxState, Size},
    sandboxes::Claim,
};

/// Dropping it gives all of it back.
#[derive(Debug)]
pub struct Holdings {
    _seat: Seat,
    /// While it has a VM, or is about to.
    pub(super) share: Option<Share>,
    pub(super) disk: Claim,
}

impl Holdings {
    pub fn new(seat: Seat, share: Option<Share>, disk: Claim) -> Self {
        Self { _seat: seat, share, disk }
    }

    pub fn disk_bytes(&self) -> u64 {
        self.disk.bytes()
    }

    /// Fails, with no wait, where more memory is not to be had.
    pub fn fit(&mut self, size: Size) -> Result<()> {
        if let Some(share) = self.share.as_mut().filter(|share| share.memory_mib() != size.memory_mib) {
            share.resize(size.memory_mib)?;
        }
        self.disk.set(size.disk_bytes());
        Ok(())
    }
}

impl Sandbox {
    /// The memory that the order would take, if it would give a VM to a sandbox that has none.
    pub(super) fn memory_for(&self, order: &Order) -> Option<u32> {
        let meta = self.view.borrow().meta.clone();
        let starts = match (&meta.state, order) {
            (SandboxState::Running(_), _) => false,
            (_, Order::Resume | Order::Undo { .. }) => true,
            (_, Order::Rollback { to, .. }) => return u32::try_from(to.memory_len() >> 20).ok().filter(|&mib| mib > 0),
            (SandboxState::Paused, Order::Wake | Order::WakeAfterShortage | Order::Snapshot(_)) => meta.wakes_on_use(),
            _ => false,
        };
        starts.then_some(meta.profile.size.memory_mib)
    }
}

impl Driver {
    /// Holds enough for a VM of `size` beside what the sandbox is now. It never waits, since that would hold up every
    /// other order: a caller waits for memory before it gives its own. [`Self::settle_holdings`] must follow.
    pub(super) async fn hold_enough_for(&mut self, size: Size) -> Result<()> {
        let (now, tenant) = (self.parts.meta.profile.size, self.parts.tenant.clone());
        let holdings = &mut self.parts.holdings;
        match &mut holdings.share {
            Some(share) if share.memory_mib() < size.memory_mib => share.resize(size.memory_mib)?,
            Some(_) => {}
            None => holdings.share = Some(self.admission.wake(&tenant, size.memory_mib, &Patience::none()).await?),
        }
        if size.disk_mib > now.disk_mib {
            holdings.disk.set(size.disk_bytes());
            holdings.disk.check().await?;
        }
        Ok(())
    }

    /// Gives back whatever the sandbox, as it is now, doesn't need.
    pub(super) fn settle_holdings(&mut self) {
        if !self.is_running() {
            self.parts.holdings.share = None;
        }
        // It holds at least this much, and shrinking can't fail.
        let _ = self.parts.holdings.fit(self.parts.meta.profile.size);
    }
}
