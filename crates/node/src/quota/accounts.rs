//! Who holds how much of each resource, and who gets it next. It has no clock, no task and no I/O.
//!
//! A charge counts against its tenant's quota from when it is asked for, and against the host from when it is granted.
//! So a call that waits can't be refused later for its quota, and a tenant at its quota never stands in the queue.
//!
//! A tenant's own charges are granted in order. Among tenants, the one that would then hold the least goes first. So a
//! large request holds up only tenants that would have even more, and those can't starve it.

use std::collections::{BTreeMap, HashMap, HashSet, btree_map::Entry};

use Resource::*;
use sandtree_common::{Error, Reason, Result, bail, limits};
use sandtree_store::Tenant;

use super::{Quota, QuotaSettings};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    /// Paused ones included.
    Sandboxes,
    MemoryMib,
    /// Warm pools get only what sandboxes leave, and must give it back when those need it.
    WarmMemoryMib,
    /// The full size of each disk, since a guest may fill it at any time, and uploads that are under way.
    DiskBytes,
    /// Commands' records and output.
    OutputBytes,
    /// Guests that are starting. Too many at once would all miss their deadlines.
    Starts,
    /// Exports, imports and checks of the store, each of which holds a thread.
    Transfers,
    Inspectors,
    Diffs,
    Builds,
}

/// With no tenant, it is the node's own.
#[derive(Debug, Clone, PartialEq)]
pub struct Charge {
    pub tenant: Option<Tenant>,
    pub resource: Resource,
    pub amount: u64,
}

#[derive(Debug, Clone)]
pub struct HostLimits {
    pub memory_mib: u64,
    pub sandboxes: u64,
    /// Calls that wait for memory. Past this, a tenant that has one waiting is refused another.
    pub waiting_calls: usize,
    pub cpus: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Debug)]
pub struct Accounts {
    pub limits: HostLimits,
    settings: QuotaSettings,
    /// What the operator has set through the API, which goes before the settings. Every tenant has an entry.
    pub overrides: HashMap<Tenant, Quota>,
    /// What the store last said of the tenants that have a quota of stored bytes.
    pub stored_bytes: HashMap<Tenant, u64>,
    /// Whether the host is really out of memory, as an overcommitted one can be.
    memory_is_short: bool,
    granted: BTreeMap<(Resource, Option<Tenant>), u64>,
    totals: BTreeMap<Resource, u64>,
    queue: BTreeMap<Ticket, Charge>,
    last_ticket: u64,
}

impl Accounts {
    pub fn new(limits: HostLimits, settings: QuotaSettings) -> Self {
        let (overrides, stored_bytes, memory_is_short, granted, totals, queue, last_ticket) = Default::default();
        Self { limits, settings, overrides, stored_bytes, memory_is_short, granted, totals, queue, last_ticket }
    }

    pub fn quota(&self, tenant: &Tenant) -> Quota {
        self.overrides.get(tenant).cloned().unwrap_or_default().or(self.settings.of(tenant))
    }

    /// For work that is limited in how much runs at once: one tenant's limit, the host's, and words for a message.
    fn concurrency(&self, resource: Resource) -> Option<(u64, u64, &'static str)> {
        let (each, busy_tenants, doing) = match resource {
            Starts => (2 + 2 * self.limits.cpus, 4, "sandboxes are starting"),
            Transfers => (limits::TRANSFERS, 8, "exports, imports and checks of the store are under way"),
            Inspectors => (limits::INSPECTORS, 8, "snapshots are being read"),
            Diffs => (limits::DIFFS, 2, "snapshots are being compared"),
            Builds => (limits::BUILDS, 8, "builds are under way"),
            _ => return None,
        };
        Some((each as u64, each as u64 * busy_tenants, doing))
    }

    pub fn total(&self, resource: Resource) -> u64 {
        self.totals.get(&resource).copied().unwrap_or(0)
    }

    fn granted(&self, resource: Resource, tenant: Option<&Tenant>) -> u64 {
        self.granted.get(&(resource, tenant.cloned())).copied().unwrap_or(0)
    }

    pub fn waiting(&self, resource: Resource) -> impl Iterator<Item = &Charge> {
        self.queue.values().filter(move |charge| charge.resource == resource)
    }

    /// What counts against the tenant's quota.
    pub fn used(&self, resource: Resource, tenant: &Tenant) -> u64 {
        let asked = self.waiting(resource).filter(|charge| charge.tenant.as_ref() == Some(tenant));
        self.granted(resource, Some(tenant)) + asked.map(|charge| charge.amount).sum::<u64>()
    }

    /// Grants it, or queues it and gives a ticket, or refuses it and changes nothing.
    pub fn ask(&mut self, charge: &Charge, can_wait: bool) -> Result<Option<Ticket>> {
        self.check(charge)?;
        let has_one_waiting = self.waiting(charge.resource).any(|other| other.tenant == charge.tenant);
        let queue_is_full =
            charge.resource == MemoryMib && self.waiting(MemoryMib).count() >= self.limits.waiting_calls;
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.queue.insert(ticket, charge.clone());
        self.advance(charge.resource);
        let refusal = match self.obstacle(ticket) {
            None => return Ok(None),
            Some(obstacle) if !can_wait => obstacle,
            Some(obstacle) if queue_is_full && has_one_waiting => {
                obstacle.context(format!("the queue is full, since `max_waiting` is {}", self.limits.waiting_calls))
            }
            Some(_) => return Ok(Some(ticket)),
        };
        self.queue.remove(&ticket);
        Err(refusal)
    }

    /// Refuses what no amount of waiting for others would allow.
    fn check(&self, &Charge { ref tenant, resource, amount }: &Charge) -> Result<()> {
        let quota = tenant.as_ref().map(|tenant| self.quota(tenant)).unwrap_or_default();
        let (most, what) = match resource {
            Sandboxes => (quota.sandboxes.map(u64::from), "sandboxes"),
            MemoryMib => (quota.memory_mib, "MiB of memory in running sandboxes"),
            _ => return Ok(()),
        };
        if let Some((tenant, most)) = tenant.as_ref().zip(most)
            && let has = self.used(resource, tenant)
            && has + amount > most
        {
            bail!(
                QuotaExceeded,
                "tenant {tenant} has {has} {what} and asks for {amount} more, but its quota is {most}"
            );
        }
        let (has, HostLimits { sandboxes, memory_mib, .. }) = (self.total(resource), &self.limits);
        if resource == Sandboxes && has + amount > *sandboxes {
            bail!(LimitReached, "there are {has} sandboxes, and `max_sandboxes` is {sandboxes}");
        }
        if resource == MemoryMib && amount > *memory_mib {
            bail!(HostFull, "{amount} MiB of memory can never fit: the host admits {memory_mib} MiB in all");
        }
        Ok(())
    }

    /// How much more the tenant may store. It fails if the tenant is past its quota.
    pub fn storage_left(&self, tenant: &Tenant) -> Result<u64> {
        let Some(quota_mib) = self.quota(tenant).stored_mib else { return Ok(u64::MAX) };
        let in_store = self.stored_bytes.get(tenant).copied().unwrap_or(0);
        let bytes = in_store + self.used(DiskBytes, tenant) + self.used(OutputBytes, tenant);
        quota_mib.saturating_mul(1 << 20).checked_sub(bytes).ok_or_else(|| {
            let has = format!("{} MiB of snapshots, images and disks", bytes.div_ceil(1 << 20));
            let message = format!("tenant {tenant} would have {has}, and its quota is {quota_mib} MiB");
            Error::new(Reason::QuotaExceeded, message)
        })
    }

    /// Grants it, whatever the limits.
    pub fn grant(&mut self, charge: &Charge) {
        if charge.amount > 0 {
            *self.granted.entry((charge.resource, charge.tenant.clone())).or_default() += charge.amount;
            *self.totals.entry(charge.resource).or_default() += charge.amount;
        }
    }

    /// Gives back what was granted, or else the ticket's place in the queue.
    pub fn release(&mut self, charge: &Charge, ticket: Option<Ticket>) {
        if ticket.and_then(|ticket| self.queue.remove(&ticket)).is_none()
            && let Entry::Occupied(mut held) = self.granted.entry((charge.resource, charge.tenant.clone()))
        {
            *held.get_mut() -= charge.amount;
            *self.totals.entry(charge.resource).or_default() -= charge.amount;
            if *held.get() == 0 {
                held.remove();
            }
        }
        self.advance(charge.resource);
    }

    /// Returns whether that is a change.
    pub fn set_memory_short(&mut self, short: bool) -> bool {
        let before = std::mem::replace(&mut self.memory_is_short, short);
        self.advance(MemoryMib);
        before != short
    }

    /// Whether warm pools could have this much more memory. If not even 0, they must shrink.
    pub fn has_spare_memory(&self, mib: u64) -> bool {
        !self.memory_is_short && self.total(MemoryMib) + self.total(WarmMemoryMib) + mib <= self.limits.memory_mib
    }

    /// Why the ticket still waits. `None` once it has been granted.
    pub fn obstacle(&self, ticket: Ticket) -> Option<Error> {
        let charge = self.queue.get(&ticket)?;
        Some(match self.concurrency(charge.resource) {
            Some((most, _, doing)) if self.would_hold(charge) > most => {
                Error::limit_reached(format!("{most} {doing} already, for this tenant"))
            }
            Some((_, most, doing)) => Error::limit_reached(format!("{most} {doing} already, on this host")),
            None => {
                let short = if self.memory_is_short { "it is out of free memory, " } else { "" };
                let (held, all, others) =
                    (self.total(MemoryMib), self.limits.memory_mib, self.waiting(charge.resource).count() - 1);
                let why = format!(
                    "{short}sandboxes hold {held} of the {all} MiB that it admits, with {others} other calls waiting"
                );
                Error::new(Reason::HostFull, why)
                    .context(format!("the host has no room for {} MiB more", charge.amount))
            }
        })
    }

    fn would_hold(&self, charge: &Charge) -> u64 {
        self.granted(charge.resource, charge.tenant.as_ref()) + charge.amount
    }

    fn fits(&self, charge: &Charge) -> bool {
        let total = self.total(charge.resource) + charge.amount;
        match (charge.resource, self.concurrency(charge.resource)) {
            (_, Some((tenants, hosts, _))) => self.would_hold(charge) <= tenants && total <= hosts,
            (MemoryMib, _) => !self.memory_is_short && total <= self.limits.memory_mib,
            (WarmMemoryMib, _) => self.has_spare_memory(charge.amount),
            _ => true,
        }
    }

    fn advance(&mut self, resource: Resource) {
        loop {
            let mut seen = HashSet::new();
            let firsts =
                self.queue.iter().filter(|(_, charge)| charge.resource == resource && seen.insert(&charge.tenant));
            let next = firsts.min_by_key(|(_, charge)| self.would_hold(charge)).filter(|(_, charge)| self.fits(charge));
            let Some((&ticket, charge)) = next.map(|(ticket, charge)| (ticket, charge.clone())) else { return };
            self.queue.remove(&ticket);
            self.grant(&charge);
        }
    }
}
