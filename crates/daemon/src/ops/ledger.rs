//! What each tenant has used so far.
//!
//! A rollback replaces the VM, so sampling would miss most of an agent's work. Each VM has a [`Meter`] instead, which
//! is read at its end too. Totals are saved together with the readings that they include, so a daemon that adopts a VM
//! counts on from there: nothing twice, and the time with no daemon too.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{micros, queue::slot};

const GIB: f64 = (1u64 << 30) as f64;

type Cpu = Arc<dyn Fn() -> Option<Duration> + Send + Sync>;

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

/// How much of a VM is in its tenant's totals. Stored as JSON.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    time: SystemTime,
    cpu: Duration,
}

/// What is stored, or the part of it that has changed.
#[derive(Default)]
pub struct Balance {
    pub totals: HashMap<String, Totals>,
    pub readings: Option<HashMap<String, Reading>>,
}

struct Vm {
    tenant: String,
    memory_bytes: u64,
    cpu: Cpu,
    counted: Reading,
}

#[derive(Default)]
struct Books {
    totals: HashMap<String, Totals>,
    vms: HashMap<String, Vm>,
    /// The last daemon's readings, until its VMs have been adopted.
    unclaimed: HashMap<String, Reading>,
    changed_tenants: HashSet<String>,
    changed_readings: bool,
}

impl Books {
    fn of(&mut self, tenant: &str) -> &mut Totals {
        if !self.changed_tenants.contains(tenant) {
            self.changed_tenants.insert(tenant.into());
        }
        let totals = slot(&mut self.totals, tenant);
        if totals.since == 0 {
            totals.since = micros(SystemTime::now());
        }
        totals
    }

    fn count(&mut self, vm: &str, time: SystemTime, cpu: Option<Duration>) {
        let Some(vm) = self.vms.get_mut(vm) else { return };
        let before = vm.counted;
        vm.counted = Reading { time: time.max(before.time), cpu: cpu.unwrap_or_default().max(before.cpu) };
        let seconds = time.duration_since(before.time).unwrap_or_default().as_secs_f64();
        let (tenant, cpu, gib) = (vm.tenant.clone(), vm.counted.cpu - before.cpu, vm.memory_bytes as f64 / GIB);
        let totals = self.of(&tenant);
        totals.running_seconds += seconds;
        totals.memory_gib_seconds += seconds * gib;
        totals.cpu_seconds += cpu.as_secs_f64();
    }
}

pub struct Ledger(Mutex<Books>);

impl Ledger {
    pub fn new(stored: Balance) -> Self {
        let unclaimed = stored.readings.unwrap_or_default();
        Self(Mutex::new(Books { totals: stored.totals, unclaimed, ..Books::default() }))
    }

    pub fn add(&self, tenant: &str, change: impl FnOnce(&mut Totals)) {
        if !tenant.is_empty() {
            change(self.0.lock().of(tenant));
        }
    }

    pub fn meter(self: &Arc<Self>, tenant: &str, vm: &str, memory_bytes: u64, cpu: Cpu, now: SystemTime) -> Meter {
        let mut books = self.0.lock();
        let counted = books.unclaimed.remove(vm).unwrap_or(Reading { time: now, cpu: Duration::ZERO });
        books.vms.insert(vm.into(), Vm { tenant: tenant.into(), memory_bytes, cpu: cpu.clone(), counted });
        Meter { ledger: self.clone(), vm: vm.into(), cpu }
    }

    pub fn forget_unclaimed(&self) {
        let mut books = self.0.lock();
        books.changed_readings |= !std::mem::take(&mut books.unclaimed).is_empty();
    }

    pub fn is_busy(&self) -> bool {
        let books = self.0.lock();
        !books.vms.is_empty() || !books.changed_tenants.is_empty()
    }

    /// Reads a file for each VM, and holds up no call meanwhile.
    pub fn read_meters(&self, tenant: Option<&str>, now: SystemTime) {
        let chosen = |(id, vm): (&String, &Vm)| {
            tenant.is_none_or(|tenant| tenant == vm.tenant).then(|| (id.clone(), vm.cpu.clone()))
        };
        let vms: Vec<_> = self.0.lock().vms.iter().filter_map(chosen).collect();
        for (id, cpu) in vms {
            let cpu = cpu();
            let mut books = self.0.lock();
            books.count(&id, now, cpu);
            books.changed_readings = true;
        }
    }

    /// Oldest tenant first.
    pub fn totals(&self) -> Vec<(String, Totals)> {
        let mut all: Vec<_> = self.0.lock().totals.clone().into_iter().collect();
        all.sort_by(|(one, first), (other, second)| (first.since, one).cmp(&(second.since, other)));
        all
    }

    pub fn take_changes(&self) -> Balance {
        let Books { totals, vms, unclaimed, changed_tenants, changed_readings } = &mut *self.0.lock();
        let readings = || vms.iter().map(|(id, vm)| (id.clone(), vm.counted)).chain(unclaimed.clone()).collect();
        Balance {
            totals: changed_tenants.drain().map(|tenant| (tenant.clone(), totals[&tenant])).collect(),
            readings: std::mem::take(changed_readings).then(readings),
        }
    }

    pub fn not_saved(&self, changes: &Balance) {
        let mut books = self.0.lock();
        books.changed_tenants.extend(changes.totals.keys().cloned());
        books.changed_readings |= changes.readings.is_some();
    }
}

/// Counts one VM until it is dropped.
pub struct Meter {
    ledger: Arc<Ledger>,
    vm: String,
    cpu: Cpu,
}

impl fmt::Debug for Meter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Meter").field(&self.vm).finish()
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let cpu = (self.cpu)();
        let mut books = self.ledger.0.lock();
        books.count(&self.vm, SystemTime::now(), cpu);
        books.vms.remove(&self.vm);
    }
}
