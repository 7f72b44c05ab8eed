//! Who gets the host's memory, and in what order; and each tenant's count of sandboxes and memory.
//!
//! [`Ledger`] decides, with no clock and no task. This module waits on it, and hands out what it grants as values that
//! give it back when they are dropped. Nothing is ever taken from a sandbox that runs.

mod ledger;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures::FutureExt;
pub use ledger::Held;
use ledger::{Ledger, Limits, Ticket};
use parking_lot::Mutex;
use sandtree_store::Tenant;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    Config,
    engine::meminfo_mib,
    error::{Error, Reason, Result},
    limits,
};

const OVERCOMMIT: f64 = 2.0;
/// The emulated host is for trying things, and its sandboxes are mostly idle.
const EMULATED_OVERCOMMIT: f64 = 16.0;
/// How old a reading of the host's free memory may be.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// The `[daemon.admission]` table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdmissionSettings {
    /// Running sandboxes' sizes add up to at most this many times the host's memory, less `reserved_mib`.
    pub overcommit: Option<f64>,
    /// Kept for the host. Nothing starts while less than half of it is free.
    pub reserved_mib: u32,
    /// How long a call with no deadline waits for room.
    pub wait_seconds: u32,
    /// The most calls that wait at once.
    pub max_waiting: u32,
}

impl Default for AdmissionSettings {
    fn default() -> Self {
        Self { overcommit: None, reserved_mib: 512, wait_seconds: 60, max_waiting: 256 }
    }
}

impl AdmissionSettings {
    pub fn check(&self) -> anyhow::Result<()> {
        let ratio = self.overcommit.unwrap_or(OVERCOMMIT);
        ensure!((0.01..=1000.0).contains(&ratio), "`overcommit` is {ratio}, and must be 0.01 to 1000");
        Ok(())
    }
}

/// How long a call can wait. The default is `wait_seconds`.
#[derive(Debug, Clone, Default)]
pub struct Patience {
    pub until: Option<Instant>,
    /// Work goes on after its caller has hung up, but it must not keep a place in the queue.
    pub hung_up: Option<CancellationToken>,
}

impl Patience {
    pub fn none() -> Self {
        Self { until: Some(Instant::now()), hung_up: None }
    }

    /// For a call that says how long to wait. Its deadline still holds.
    pub fn at_most(&self, wait: Duration) -> Self {
        Self { until: self.until.into_iter().chain(Instant::now().checked_add(wait)).min(), ..self.clone() }
    }
}

/// The host as admission sees it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Load {
    pub capacity_mib: u64,
    pub admitted_mib: u64,
    pub waiting_calls: usize,
    /// Counts what waiting calls have asked for, too.
    pub tenants: BTreeMap<Tenant, Held>,
}

#[derive(Debug)]
pub struct Admission {
    ledger: Mutex<Ledger>,
    changed: Notify,
    wait: Duration,
    least_free_mib: u64,
    looked: Mutex<Option<Instant>>,
}

/// A sandbox's place in its tenant's count and the host's, for as long as it exists.
#[derive(Debug)]
pub struct Seat {
    admission: Arc<Admission>,
    tenant: Tenant,
}

/// A sandbox's memory, for as long as it runs.
#[derive(Debug)]
pub struct Share {
    admission: Arc<Admission>,
    tenant: Option<Tenant>,
    memory_mib: u32,
}

impl Admission {
    pub fn open(config: &Config) -> anyhow::Result<Arc<Self>> {
        let settings = &config.settings.admission;
        let ratio = settings.overcommit.unwrap_or(if config.emulated { EMULATED_OVERCOMMIT } else { OVERCOMMIT });
        settings.check()?;
        let (total, reserved) = (meminfo_mib("MemTotal")?, settings.reserved_mib);
        ensure!(total > reserved, "`reserved_mib` is {reserved}, and the host has only {total} MiB");
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "positive, and far below 2^53")]
        let capacity_mib = (f64::from(total - reserved) * ratio) as u64;
        tracing::info!(capacity_mib, overcommit = ratio, "memory for sandboxes");
        let limits = Limits {
            capacity_mib,
            sandboxes: config.settings.max_sandboxes.into(),
            waiting: settings.max_waiting as usize,
            quota: config.settings.quota.clone(),
        };
        Ok(Self::new(limits, Duration::from_secs(settings.wait_seconds.into()), u64::from(reserved) / 2))
    }

    fn new(limits: Limits, wait: Duration, least_free_mib: u64) -> Arc<Self> {
        let ledger = Mutex::new(Ledger::new(limits));
        Arc::new(Self { ledger, changed: Notify::new(), wait, least_free_mib, looked: Mutex::default() })
    }

    /// Room for `count` new sandboxes of `memory_mib` each, all at once. It is safe to cancel.
    pub async fn admit(
        self: &Arc<Self>,
        tenant: &Tenant,
        count: usize,
        memory_mib: u32,
        patience: &Patience,
    ) -> Result<Vec<(Seat, Share)>> {
        let sandboxes = count as u64;
        self.claim(Some(tenant), Held { sandboxes, memory_mib: sandboxes * u64::from(memory_mib) }, patience).await?;
        Ok((0..count).map(|_| (self.seat(tenant), self.share(Some(tenant), memory_mib))).collect())
    }

    /// Memory for a sandbox that has a seat, and is to run again. It is safe to cancel.
    pub async fn wake(self: &Arc<Self>, tenant: &Tenant, memory_mib: u32, patience: &Patience) -> Result<Share> {
        self.claim(Some(tenant), Held::memory(memory_mib), patience).await?;
        Ok(self.share(Some(tenant), memory_mib))
    }

    /// Memory for a VM that is no sandbox's. It counts against the host alone.
    pub async fn lend(self: &Arc<Self>, memory_mib: u32, patience: &Patience) -> Result<Share> {
        self.claim(None, Held::memory(memory_mib), patience).await?;
        Ok(self.share(None, memory_mib))
    }

    /// Counts a sandbox that an earlier daemon made, whatever the limits are now.
    pub fn adopt(self: &Arc<Self>, tenant: &Tenant, running_mib: Option<u32>) -> (Seat, Option<Share>) {
        self.ledger.lock().adopt(Some(tenant), Held { sandboxes: 1, memory_mib: running_mib.unwrap_or(0).into() });
        (self.seat(tenant), running_mib.map(|memory_mib| self.share(Some(tenant), memory_mib)))
    }

    pub fn load(&self) -> Load {
        self.ledger.lock().load()
    }

    fn seat(self: &Arc<Self>, tenant: &Tenant) -> Seat {
        Seat { admission: self.clone(), tenant: tenant.clone() }
    }

    fn share(self: &Arc<Self>, tenant: Option<&Tenant>, memory_mib: u32) -> Share {
        Share { admission: self.clone(), tenant: tenant.cloned(), memory_mib }
    }

    async fn claim(&self, tenant: Option<&Tenant>, wanted: Held, patience: &Patience) -> Result<()> {
        self.look_at_free_memory();
        let start = Instant::now();
        let until = patience.until.unwrap_or(start + self.wait).min(start + limits::WAIT);
        let Some(ticket) = self.ledger.lock().ask(tenant, wanted, until > start)? else { return Ok(()) };
        let mut place = Place { admission: self, tenant, wanted, ticket: Some(ticket) };
        let hung_up = patience.hung_up.clone().unwrap_or_default();
        loop {
            // Made before the look, so that no change is missed.
            let changed = self.changed.notified();
            let Some(obstacle) = self.ledger.lock().obstacle(ticket) else {
                place.ticket = None;
                return Ok(());
            };
            let left = until.saturating_duration_since(Instant::now());
            if left.is_zero() || hung_up.is_cancelled() {
                let (mib, seconds) = (wanted.memory_mib, start.elapsed().as_secs());
                let message = format!("the host had no room for {mib} MiB more within {seconds} s: {obstacle}");
                return Err(Error::new(Reason::HostFull, message));
            }
            tokio::select! {
                () = changed => {}
                () = hung_up.cancelled() => {}
                () = tokio::time::sleep(left.min(LOOK_EVERY)) => self.look_at_free_memory(),
            }
        }
    }

    /// An overcommitted host can run out while the ledger still has room.
    fn look_at_free_memory(&self) {
        let mut looked = self.looked.lock();
        if looked.is_none_or(|looked| looked.elapsed() >= LOOK_EVERY) {
            *looked = Some(Instant::now());
            let short = meminfo_mib("MemAvailable").is_ok_and(|free| u64::from(free) < self.least_free_mib);
            self.change(|ledger| ledger.set_short(short));
        }
    }

    fn change(&self, change: impl FnOnce(&mut Ledger)) {
        change(&mut self.ledger.lock());
        self.changed.notify_waiters();
    }
}

/// A call's place in the queue. Dropped with its ticket, it gives up the place, or what was granted meanwhile.
struct Place<'a> {
    admission: &'a Admission,
    tenant: Option<&'a Tenant>,
    wanted: Held,
    ticket: Option<Ticket>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.admission.change(|ledger| ledger.withdraw(ticket, self.tenant, self.wanted));
        }
    }
}

impl Share {
    pub fn memory_mib(&self) -> u32 {
        self.memory_mib
    }

    /// It never waits, and shrinking can't fail.
    pub fn resize(&mut self, memory_mib: u32) -> Result<()> {
        if memory_mib > self.memory_mib {
            let (admission, more) = (&self.admission, Held::memory(memory_mib - self.memory_mib));
            let claim = admission.claim(self.tenant.as_ref(), more, &Patience::none()).now_or_never();
            claim.unwrap_or_else(|| Err(Error::internal("a claim with no patience waited")))?;
        } else {
            self.give_back(self.memory_mib - memory_mib);
        }
        self.memory_mib = memory_mib;
        Ok(())
    }

    fn give_back(&self, mib: u32) {
        self.admission.change(|ledger| ledger.release(self.tenant.as_ref(), Held::memory(mib)));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.admission.change(|ledger| ledger.release(Some(&self.tenant), Held { sandboxes: 1, memory_mib: 0 }));
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_back(self.memory_mib);
    }
}
