//! Chooses the host's CPUs for each container. A program counts its CPUs by asking which it may run on, so a container
//! is held to as many as its size has. Busy containers are moved apart.

use std::sync::LazyLock;

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::getpid,
};
use sandtree_backend::Size;

/// A move costs the caches, so it has to gain this much of a CPU.
const WORTHWHILE: f64 = 0.3;

/// Those that the daemon may run on.
pub static HOST_CPUS: LazyLock<Vec<usize>> = LazyLock::new(|| match sched_getaffinity(getpid()) {
    Ok(allowed) => (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect(),
    Err(_) => vec![0],
});

pub fn count_for(size: Size) -> usize {
    usize::from(size.vcpus()).min(HOST_CPUS.len())
}

/// A container's CPUs, as places in [`HOST_CPUS`].
#[derive(Debug, Clone, PartialEq)]
pub struct Placement {
    pub cpus: Vec<usize>,
    /// How much of each it has used lately, from 0 to 1.
    pub load: f64,
}

impl Placement {
    /// On the least loaded. It counts as half busy until it has been measured, so that forks spread out.
    pub fn new(count: usize, loads: &mut [f64]) -> Self {
        let placement = Self { cpus: least_loaded(count, loads), load: 0.5 };
        placement.add_to(loads, 1.0);
        placement
    }

    pub fn add_to(&self, loads: &mut [f64], sign: f64) {
        self.cpus.iter().for_each(|&cpu| loads[cpu] += sign * self.load);
    }

    /// Moves it if other CPUs are clearly less loaded than its own are by others. Returns whether it did.
    pub fn improve(&mut self, loads: &mut [f64]) -> bool {
        self.add_to(loads, -1.0);
        let (best, sum) =
            (least_loaded(self.cpus.len(), loads), |cpus: &[usize]| cpus.iter().map(|&cpu| loads[cpu]).sum::<f64>());
        let moves = self.load > 0.05 && sum(&best) + WORTHWHILE < sum(&self.cpus);
        if moves {
            self.cpus = best;
        }
        self.add_to(loads, 1.0);
        moves
    }

    /// As the kernel takes it.
    pub fn list(&self) -> String {
        self.cpus.iter().map(|&cpu| HOST_CPUS[cpu].to_string()).collect::<Vec<_>>().join(",")
    }
}

fn least_loaded(count: usize, loads: &[f64]) -> Vec<usize> {
    let mut cpus: Vec<_> = (0..loads.len()).collect();
    cpus.sort_by(|&one, &other| loads[one].total_cmp(&loads[other]));
    cpus.truncate(count);
    cpus.sort_unstable();
    cpus
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_that_start_together_get_different_cpus() {
        let mut loads = [0.0; 4];
        let cpus = [1, 2, 1, 1].map(|count| Placement::new(count, &mut loads).cpus);
        assert_eq!(cpus, [vec![0], vec![1, 2], vec![3], vec![0]]);
    }

    #[test]
    fn of_two_busy_containers_on_one_cpu_one_moves_and_then_neither() {
        let mut placements = [0.5, 0.5, 0.0].map(|load| Placement { cpus: vec![0], load });
        let mut loads = [1.0, 0.1];
        assert_eq!(placements.each_mut().map(|it| it.improve(&mut loads)), [true, false, false]);
        assert_eq!(placements.each_mut().map(|it| it.improve(&mut loads)), [false; 3]);
        assert_eq!(placements.map(|it| it.cpus), [[1], [0], [0]]);
    }
}
