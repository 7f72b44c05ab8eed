//! The accounts and the queue.
//!
//! A tenant is charged when it asks, and the host when it grants. So a call that waits can't be refused later for its
//! quota, and a tenant at its quota never stands in the queue. A claim with no tenant is the daemon's own.

use std::collections::{BTreeMap, VecDeque};

use sandtree_store::Tenant;

use super::Load;
use crate::{
    access::QuotaSettings,
    error::{Error, Reason, Result},
};

#[derive(Debug, Clone)]
pub struct Limits {
    pub capacity_mib: u64,
    pub sandboxes: u64,
    pub waiting: usize,
    pub quota: QuotaSettings,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Held {
    pub sandboxes: u64,
    pub memory_mib: u64,
}

impl Held {
    pub(super) fn memory(mib: u32) -> Self {
        Self { sandboxes: 0, memory_mib: mib.into() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ticket(u64);

#[derive(Debug)]
pub struct Ledger {
    limits: Limits,
    tenants: BTreeMap<Tenant, Held>,
    sandboxes: u64,
    admitted_mib: u64,
    /// Each with the memory that it wants.
    queue: VecDeque<(Ticket, u64)>,
    tickets: u64,
    /// Whether the host is really out of memory.
    short: bool,
}

impl Ledger {
    pub fn new(limits: Limits) -> Self {
        let (tenants, queue) = Default::default();
        Self { limits, tenants, sandboxes: 0, admitted_mib: 0, queue, tickets: 0, short: false }
    }

    /// Grants it, or gives a ticket for the queue, or refuses.
    pub fn ask(&mut self, tenant: Option<&Tenant>, wanted: Held, can_wait: bool) -> Result<Option<Ticket>> {
        self.check(tenant, wanted)?;
        if self.queue.is_empty() && self.fits(wanted.memory_mib) {
            self.adopt(tenant, wanted);
            return Ok(None);
        }
        if !can_wait {
            let (mib, why) = (wanted.memory_mib, self.why_full(self.queue.len()));
            return Err(Error::new(Reason::HostFull, format!("the host has no room for {mib} MiB more: {why}")));
        }
        if self.queue.len() >= self.limits.waiting {
            let message = format!("{}, and `max_waiting` is {}", self.why_full(self.queue.len()), self.limits.waiting);
            return Err(Error::new(Reason::HostFull, message).context("the host has no room, and its queue is full"));
        }
        self.charge(tenant, wanted);
        self.tickets += 1;
        self.queue.push_back((Ticket(self.tickets), wanted.memory_mib));
        Ok(Some(Ticket(self.tickets)))
    }

    /// Refuses what no amount of waiting for others would allow.
    fn check(&self, tenant: Option<&Tenant>, wanted: Held) -> Result<()> {
        let (quota, held) = (
            tenant.map(|tenant| self.limits.quota.of(tenant)).unwrap_or_default(),
            tenant.and_then(|tenant| self.tenants.get(tenant).copied()).unwrap_or_default(),
        );
        let past = |has: u64, more: u64, most: u64| more > 0 && has + more > most;
        let over_quota = |what: &str, has: u64, more: u64, most: Option<u64>| match tenant.zip(most) {
            Some((tenant, most)) if past(has, more, most) => Err(Error::new(
                Reason::QuotaExceeded,
                format!("tenant {tenant} has {has} {what} and asks for {more} more, but its quota is {most}"),
            )),
            _ => Ok(()),
        };
        over_quota("sandboxes", held.sandboxes, wanted.sandboxes, quota.sandboxes.map(u64::from))?;
        over_quota("MiB of memory in running sandboxes", held.memory_mib, wanted.memory_mib, quota.memory_mib)?;
        let (has, most) = (self.sandboxes, self.limits.sandboxes);
        if past(has, wanted.sandboxes, most) {
            let message = format!("there are {has} sandboxes, and `max_sandboxes` is {most}");
            return Err(Error::new(Reason::LimitReached, message));
        }
        let (mib, most) = (wanted.memory_mib, self.limits.capacity_mib);
        if mib > most {
            let message = format!("{mib} MiB of memory can never fit: the host admits {most} MiB in all");
            return Err(Error::new(Reason::HostFull, message));
        }
        Ok(())
    }

    /// Grants it, whatever the limits.
    pub fn adopt(&mut self, tenant: Option<&Tenant>, held: Held) {
        self.charge(tenant, held);
        self.admitted_mib += held.memory_mib;
    }

    pub fn release(&mut self, tenant: Option<&Tenant>, held: Held) {
        self.admitted_mib -= held.memory_mib;
        self.refund(tenant, held);
    }

    /// Undoes an `ask` that gave a ticket, whether or not it has been granted since.
    pub fn withdraw(&mut self, ticket: Ticket, tenant: Option<&Tenant>, wanted: Held) {
        match self.position(ticket) {
            Some(position) => {
                self.queue.remove(position);
                self.refund(tenant, wanted);
            }
            None => self.release(tenant, wanted),
        }
    }

    pub fn set_short(&mut self, short: bool) {
        self.short = short;
        self.advance();
    }

    /// Why the ticket still waits. `None` once it has been granted.
    pub fn obstacle(&self, ticket: Ticket) -> Option<String> {
        self.position(ticket).map(|ahead| self.why_full(ahead))
    }

    pub fn load(&self) -> Load {
        Load {
            capacity_mib: self.limits.capacity_mib,
            admitted_mib: self.admitted_mib,
            waiting_calls: self.queue.len(),
            tenants: self.tenants.clone(),
        }
    }

    fn why_full(&self, ahead: usize) -> String {
        let short = if self.short { "it is out of free memory, " } else { "" };
        let (admitted, capacity) = (self.admitted_mib, self.limits.capacity_mib);
        format!("{short}sandboxes hold {admitted} of the {capacity} MiB that it admits, with {ahead} calls ahead")
    }

    fn position(&self, ticket: Ticket) -> Option<usize> {
        self.queue.binary_search_by_key(&ticket.0, |(queued, _)| queued.0).ok()
    }

    fn fits(&self, memory_mib: u64) -> bool {
        !self.short && self.admitted_mib + memory_mib <= self.limits.capacity_mib
    }

    fn charge(&mut self, tenant: Option<&Tenant>, more: Held) {
        if let Some(tenant) = tenant {
            let held = self.tenants.entry(tenant.clone()).or_default();
            held.sandboxes += more.sandboxes;
            held.memory_mib += more.memory_mib;
        }
        self.sandboxes += more.sandboxes;
    }

    fn refund(&mut self, tenant: Option<&Tenant>, less: Held) {
        if let Some(tenant) = tenant
            && let Some(held) = self.tenants.get_mut(tenant)
        {
            held.sandboxes -= less.sandboxes;
            held.memory_mib -= less.memory_mib;
            if *held == Held::default() {
                self.tenants.remove(tenant);
            }
        }
        self.sandboxes -= less.sandboxes;
        self.advance();
    }

    /// Only ever from the front, so that small requests can't starve a large one.
    fn advance(&mut self) {
        while let Some(&(_, memory_mib)) = self.queue.front().filter(|(_, memory_mib)| self.fits(*memory_mib)) {
            self.admitted_mib += memory_mib;
            self.queue.pop_front();
        }
    }
}
