//! Follows what each container uses: to move busy ones apart, and to keep their [`crate::proc_files`] true.

use std::{
    collections::HashMap,
    io,
    path::Path,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use procfs::{CurrentSI, KernelStats};
use sandtree_backend::{InstanceId, Size};

use crate::{
    cgroups::Cgroups,
    cpus::{self, HOST_CPUS, Placement},
    proc_files::ProcFiles,
};

pub const PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug)]
struct Watched {
    cgroups: Cgroups,
    size: Size,
    files: ProcFiles,
    placement: Placement,
    /// Its uptime, and when it had that.
    uptime: (Duration, Instant),
    /// Its CPU time, and when it had that.
    used: (Duration, Instant),
}

impl Watched {
    fn apply_cpus(&self) -> io::Result<()> {
        let list = self.placement.list();
        self.cgroups.set_cpus(&list).and_then(|()| self.files.set_cpus(&list))
    }

    fn measure(&mut self) -> io::Result<()> {
        let (before, now) = (self.used, (self.cgroups.cpu_time(), Instant::now()));
        let share = now.0.saturating_sub(before.0).div_duration_f64((now.1 - before.1).max(PERIOD / 10));
        (self.used, self.placement.load) = (now, share / self.placement.cpus.len() as f64);
        if now.0 != before.0 {
            self.files.set_memory(self.size, &self.cgroups.memory())?;
        }
        self.files.set_times(self.size, self.uptime.0 + self.uptime.1.elapsed(), now.0)
    }
}

#[derive(Debug)]
struct State {
    containers: HashMap<InstanceId, Watched>,
    /// Of each of [`HOST_CPUS`], with what the rest of the host uses.
    loads: Vec<f64>,
    idle_millis: (Vec<u64>, Instant),
}

#[derive(Debug)]
pub struct Monitor(Mutex<State>);

fn idle_millis() -> (Vec<u64>, Instant) {
    let times = KernelStats::current().map(|stats| stats.cpu_time).unwrap_or_default();
    let idle = |&cpu: &usize| times.get(cpu).map_or(0, |time| time.idle_ms() + time.iowait_ms().unwrap_or(0));
    (HOST_CPUS.iter().map(idle).collect(), Instant::now())
}

impl Monitor {
    pub fn new() -> Self {
        Self(Mutex::new(State {
            containers: HashMap::new(),
            loads: vec![0.0; HOST_CPUS.len()],
            idle_millis: idle_millis(),
        }))
    }

    /// Gives a container its CPUs. `memory` is its tmpfs.
    pub fn add(&self, id: InstanceId, cgroups: Cgroups, size: Size, memory: &Path, uptime: Duration) -> io::Result<()> {
        let (files, now) = (ProcFiles::open(memory)?, Instant::now());
        let (used, placement) =
            ((cgroups.cpu_time(), now), Placement::new(cpus::count_for(size), &mut self.0.lock().loads));
        files.set_times(size, uptime, used.0).and_then(|()| files.set_memory(size, &cgroups.memory()))?;
        let watched = Watched { cgroups, size, files, placement, uptime: (uptime, now), used };
        watched.apply_cpus()?;
        self.0.lock().containers.insert(id, watched);
        Ok(())
    }

    pub fn remove(&self, id: InstanceId) {
        let state = &mut *self.0.lock();
        state.containers.remove(&id).inspect(|gone| gone.placement.add_to(&mut state.loads, -1.0));
    }

    /// Call it once every [`PERIOD`].
    pub fn update(&self) {
        let State { containers, loads, idle_millis: idle } = &mut *self.0.lock();
        let before = std::mem::replace(idle, idle_millis());
        loads.fill(0.0);
        for (id, watched) in containers.iter_mut() {
            if let Err(error) = watched.measure() {
                tracing::debug!(%id, %error, "could not update a container's files in /proc");
            }
            watched.placement.add_to(loads, 1.0);
        }
        for ((load, now), then) in loads.iter_mut().zip(&idle.0).zip(before.0) {
            *load = load.max(1.0 - Duration::from_millis(now.saturating_sub(then)).div_duration_f64(idle.1 - before.1));
        }
        for (id, watched) in containers {
            if watched.placement.improve(loads)
                && let Err(error) = watched.apply_cpus()
            {
                tracing::warn!(%id, %error, "could not move a container to other CPUs");
            }
        }
    }
}
