//! The one account of resources: tenants' quotas, the host's capacity, and the queue for both.
//!
//! [`Accounts`] decides. [`Quotas`] waits on it, and hands out what it grants as [`Reservation`]s, which give it back
//! when they are dropped. Nothing is ever taken from a sandbox that runs.

mod accounts;
mod settings;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use accounts::{Accounts, HostLimits, Resource};
use accounts::{Charge, Ticket};
use parking_lot::{Mutex, MutexGuard};
use sandtree_common::{Result, limits};
use sandtree_store::Tenant;
pub use settings::{AdmissionSettings, Quota, QuotaSettings};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// How long a call can wait for room. The default is `wait_seconds`.
#[derive(Debug, Clone, Default)]
pub struct Deadline {
    pub until: Option<Instant>,
    /// Work goes on after its caller has hung up, but it must not keep a place in the queue.
    pub hung_up: CancellationToken,
}

impl Deadline {
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub fn after(wait: Duration) -> Self {
        Self::default().at_most(wait)
    }

    /// For a call that says how long to wait. Its own deadline still holds.
    pub fn at_most(&self, wait: Duration) -> Self {
        Self { until: self.until.into_iter().chain(Instant::now().checked_add(wait)).min(), ..self.clone() }
    }
}

#[derive(Debug)]
pub struct Quotas {
    accounts: Mutex<Accounts>,
    /// Told when something that calls can wait for may have come free.
    changed: watch::Sender<()>,
    default_wait: Duration,
}

#[derive(Debug)]
pub struct Reservation {
    quotas: Arc<Quotas>,
    charge: Charge,
    ticket: Option<Ticket>,
}

impl Quotas {
    pub fn new(accounts: Accounts, default_wait: Duration) -> Arc<Self> {
        Arc::new(Self { accounts: Mutex::new(accounts), changed: watch::Sender::default(), default_wait })
    }

    pub fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Safe to cancel. With no tenant, it counts against the host alone.
    pub async fn reserve(
        self: &Arc<Self>,
        tenant: Option<&Tenant>,
        resource: Resource,
        amount: u64,
        deadline: &Deadline,
    ) -> Result<Reservation> {
        let (start, mut changes) = (Instant::now(), self.changes());
        let until = deadline.until.unwrap_or(start + self.default_wait).min(start + limits::WAIT);
        let charge = Charge { tenant: tenant.cloned(), resource, amount };
        let ticket = self.accounts().ask(&charge, until > start)?;
        let reservation = Reservation { quotas: self.clone(), charge, ticket };
        while let Some(obstacle) = ticket.and_then(|ticket| self.accounts().obstacle(ticket)) {
            if Instant::now() >= until || deadline.hung_up.is_cancelled() {
                return Err(obstacle.context(format!("nothing came free within {} s", start.elapsed().as_secs())));
            }
            let changed = deadline.hung_up.run_until_cancelled(changes.changed());
            let _ = tokio::time::timeout(until.saturating_duration_since(Instant::now()), changed).await;
        }
        Ok(reservation)
    }

    /// Counts it at once, whatever the limits: it exists already, or [`Accounts::storage_left`] is asked next.
    pub fn charge(self: &Arc<Self>, tenant: &Tenant, resource: Resource, amount: u64) -> Reservation {
        let charge = Charge { tenant: Some(tenant.clone()), resource, amount };
        self.accounts().grant(&charge);
        Reservation { quotas: self.clone(), charge, ticket: None }
    }

    pub fn set_memory_short(&self, short: bool) {
        if self.accounts().set_memory_short(short) {
            self.changed.send_replace(());
        }
    }
}

impl Reservation {
    pub fn amount(&self) -> u64 {
        self.charge.amount
    }

    /// Moves a part of it into a reservation of its own.
    pub fn split_off(&mut self, amount: u64) -> Self {
        self.charge.amount -= amount;
        Self { quotas: self.quotas.clone(), charge: Charge { amount, ..self.charge.clone() }, ticket: None }
    }

    /// Makes it at least this large, or fails with no wait.
    pub fn grow_to(&mut self, amount: u64) -> Result<()> {
        if amount > self.amount() {
            self.quotas.accounts().ask(&Charge { amount: amount - self.amount(), ..self.charge.clone() }, false)?;
            self.charge.amount = amount;
        }
        Ok(())
    }

    pub fn resize(&mut self, amount: u64) -> Result<()> {
        self.shrink_to(amount);
        self.grow_to(amount)
    }

    pub fn shrink_to(&mut self, amount: u64) {
        drop(self.split_off(self.amount().saturating_sub(amount)));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.amount() > 0 {
            self.quotas.accounts().release(&self.charge, self.ticket);
            if self.charge.resource != Resource::OutputBytes {
                self.quotas.changed.send_replace(());
            }
        }
    }
}
