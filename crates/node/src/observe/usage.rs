//! What each tenant has used so far.
//!
//! A rollback replaces the guest, so sampling would miss most of an agent's work. Each guest has a [`Meter`] instead, which
//! is read at its end too. Totals are saved together with the readings that they include, so a daemon that adopts a guest
//! counts on from there: nothing twice, and the time with no daemon too.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::micros;

const GIB: f64 = (1u64 << 30) as f64;

pub type Cpu = Arc<dyn Fn() -> Option<Duration> + Send + Sync>;

/// Stored as JSON: add fields, and never rename one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// When the tenant was first seen, in microseconds since 1970.
    pub since: i64,
    pub running_seconds: f64,
    pub cpu_seconds: f64,
    pub memory_gib_seconds: f64,
    pub calls: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// How much of a guest is in its tenant's totals. Stored as JSON.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    time: SystemTime,
    cpu: Duration,
}

/// What is stored, or the part of it that has changed.
#[derive(Default)]
pub struct StoredUsage {
    pub totals: HashMap<String, Totals>,
    pub readings: Option<HashMap<String, Reading>>,
}

struct MeteredGuest {
    tenant: String,
    memory_bytes: u64,
    cpu: Cpu,
    counted: Reading,
}

#[derive(Default)]
struct UsageState {
    totals: HashMap<String, Totals>,
    guests: HashMap<String, MeteredGuest>,
    /// The last daemon's readings, until its guests have been adopted.
    unclaimed: HashMap<String, Reading>,
    changed_tenants: HashSet<String>,
    changed_readings: bool,
}

impl UsageState {
    fn of(&mut self, tenant: &str) -> &mut Totals {
        self.changed_tenants.insert(tenant.into());
        let totals = self.totals.entry(tenant.into()).or_default();
        if totals.since == 0 {
            totals.since = micros(SystemTime::now());
        }
        totals
    }

    fn count(&mut self, guest: &str, time: SystemTime, cpu: Option<Duration>) {
        let Some(guest) = self.guests.get_mut(guest) else { return };
        let before = guest.counted;
        guest.counted = Reading { time: time.max(before.time), cpu: cpu.unwrap_or_default().max(before.cpu) };
        let seconds = time.duration_since(before.time).unwrap_or_default().as_secs_f64();
        let (tenant, cpu, gib) =
            (guest.tenant.clone(), guest.counted.cpu - before.cpu, guest.memory_bytes as f64 / GIB);
        let totals = self.of(&tenant);
        totals.running_seconds += seconds;
        totals.memory_gib_seconds += seconds * gib;
        totals.cpu_seconds += cpu.as_secs_f64();
    }
}

pub struct Usage(Mutex<UsageState>);

impl Usage {
    pub fn new(stored: StoredUsage) -> Self {
        let unclaimed = stored.readings.unwrap_or_default();
        Self(Mutex::new(UsageState { totals: stored.totals, unclaimed, ..UsageState::default() }))
    }

    pub fn add(&self, tenant: &str, change: impl FnOnce(&mut Totals)) {
        if !tenant.is_empty() {
            change(self.0.lock().of(tenant));
        }
    }

    pub fn meter(self: &Arc<Self>, tenant: &str, guest: &str, memory_bytes: u64, cpu: Cpu, now: SystemTime) -> Meter {
        let mut state = self.0.lock();
        let counted = state.unclaimed.remove(guest).unwrap_or(Reading { time: now, cpu: Duration::ZERO });
        state
            .guests
            .insert(guest.into(), MeteredGuest { tenant: tenant.into(), memory_bytes, cpu: cpu.clone(), counted });
        Meter { usage: self.clone(), guest: guest.into(), cpu }
    }

    pub fn erase(&self, tenant: &str) {
        let mut state = self.0.lock();
        state.totals.remove(tenant);
        state.changed_tenants.remove(tenant);
    }

    pub fn forget_unclaimed(&self) {
        let mut state = self.0.lock();
        state.changed_readings |= !std::mem::take(&mut state.unclaimed).is_empty();
    }

    pub fn is_busy(&self) -> bool {
        let state = self.0.lock();
        !state.guests.is_empty() || !state.changed_tenants.is_empty()
    }

    /// Reads a file for each guest, and holds up no call meanwhile.
    pub fn read_meters(&self, tenant: Option<&str>, now: SystemTime) {
        let chosen = |(id, guest): (&String, &MeteredGuest)| {
            tenant.is_none_or(|tenant| tenant == guest.tenant).then(|| (id.clone(), guest.cpu.clone()))
        };
        let guests: Vec<_> = self.0.lock().guests.iter().filter_map(chosen).collect();
        for (id, cpu) in guests {
            let cpu = cpu();
            let mut state = self.0.lock();
            state.count(&id, now, cpu);
            state.changed_readings = true;
        }
    }

    /// Oldest tenant first.
    pub fn totals(&self) -> Vec<(String, Totals)> {
        let mut all: Vec<_> = self.0.lock().totals.clone().into_iter().collect();
        all.sort_by(|(one, first), (other, second)| (first.since, one).cmp(&(second.since, other)));
        all
    }

    pub fn take_changes(&self) -> StoredUsage {
        let UsageState { totals, guests, unclaimed, changed_tenants, changed_readings } = &mut *self.0.lock();
        let readings =
            || guests.iter().map(|(id, guest)| (id.clone(), guest.counted)).chain(unclaimed.clone()).collect();
        StoredUsage {
            totals: changed_tenants.drain().map(|tenant| (tenant.clone(), totals[&tenant])).collect(),
            readings: std::mem::take(changed_readings).then(readings),
        }
    }

    pub fn not_saved(&self, changes: &StoredUsage) {
        let mut state = self.0.lock();
        state.changed_tenants.extend(changes.totals.keys().cloned());
        state.changed_readings |= changes.readings.is_some();
    }
}

/// Counts one guest until it is dropped.
pub struct Meter {
    usage: Arc<Usage>,
    guest: String,
    cpu: Cpu,
}

impl Drop for Meter {
    fn drop(&mut self) {
        let cpu = (self.cpu)();
        let mut state = self.usage.0.lock();
        state.count(&self.guest, SystemTime::now(), cpu);
        state.guests.remove(&self.guest);
    }
}
