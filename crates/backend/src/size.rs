//! The CPUs, memory and disk of a sandbox.

use sandtree_common::{Result, bail, limits};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub cpus: f64,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// The parts of a size that a request names.
#[derive(Debug, Clone, Copy, Default)]
pub struct SizeOptions {
    pub cpus: Option<f64>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl Size {
    pub fn vcpus(self) -> u8 {
        (1..limits::MAX_CPUS).find(|&count| f64::from(count) >= self.cpus).unwrap_or(limits::MAX_CPUS)
    }

    /// What a snapshot fixes.
    pub fn hardware(self) -> (u8, u32, u32) {
        (self.vcpus(), self.memory_mib, self.disk_mib)
    }

    /// This size with `options` over it, rounded and checked.
    pub fn with(self, options: SizeOptions, host_memory_mib: u32) -> Result<Self> {
        let cpus = options.cpus.unwrap_or(self.cpus);
        if !(limits::MIN_CPUS..=limits::MAX_CPUS.into()).contains(&cpus) {
            bail!(InvalidArgument, "{cpus} CPUs is impossible: choose {} to {}", limits::MIN_CPUS, limits::MAX_CPUS);
        }
        let asked = options.memory_mib.unwrap_or(self.memory_mib);
        let most = limits::MAX_MEMORY_MIB.min(host_memory_mib) / limits::MEMORY_STEP_MIB * limits::MEMORY_STEP_MIB;
        if !(1..=most).contains(&asked) {
            bail!(InvalidArgument, "{asked} MiB of memory is impossible: the most on this host is {most} MiB");
        }
        let disk_mib = options.disk_mib.unwrap_or(self.disk_mib);
        let (least, most) = (limits::MIN_DISK_MIB, limits::MAX_DISK_MIB);
        if !(least..=most).contains(&disk_mib) {
            bail!(InvalidArgument, "a disk of {disk_mib} MiB is impossible: choose {least} to {most} MiB");
        }
        Ok(Self { cpus, memory_mib: asked.next_multiple_of(limits::MEMORY_STEP_MIB), disk_mib })
    }

    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) << 20
    }
}

#[cfg(test)]
mod tests {
    use sandtree_common::Reason;

    use super::*;

    const DEFAULT: Size = Size { cpus: 1.0, memory_mib: 512, disk_mib: 2048 };

    #[test]
    fn memory_rounds_up_and_vcpus_are_the_ceiling_of_the_quota() {
        let options = SizeOptions { cpus: Some(1.5), memory_mib: Some(129), disk_mib: None };
        assert_eq!(DEFAULT.with(options, 4000).unwrap().hardware(), (2, 256, 2048));
        assert_eq!([0.1, 1.0, 31.5, 32.0].map(|cpus| Size { cpus, ..DEFAULT }.vcpus()), [1, 1, 32, 32]);
    }

    #[test]
    fn impossible_sizes_are_refused() {
        let none = SizeOptions::default();
        let cpus = [f64::NAN, f64::INFINITY, -1.0, 0.09, 32.1].map(|cpus| SizeOptions { cpus: Some(cpus), ..none });
        let memory = [3969, u32::MAX].map(|mib| SizeOptions { memory_mib: Some(mib), ..none });
        let disks = [63, (1 << 20) + 1].map(|mib| SizeOptions { disk_mib: Some(mib), ..none });
        for options in cpus.into_iter().chain(memory).chain(disks) {
            assert_eq!(DEFAULT.with(options, 4000).unwrap_err().reason, Reason::InvalidArgument, "{options:?}");
        }
    }
}
