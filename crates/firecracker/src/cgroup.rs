//! A VM's cgroup (version 2).

use sandtree_common::ignore_missing;
use std::{
    fs::{self, File, OpenOptions},
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sandtree_backend::{InstanceUsage, Size};

pub const ROOT: &str = "/sys/fs/cgroup";
const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// Firecracker's own memory, and the page cache that its drives need to make progress.
const OVERHEAD_MIB: u64 = 128;

/// Lets the children of a cgroup have limits on CPU and memory.
pub fn enable_controllers(cgroup: &Path) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.subtree_control"), "+cpu +memory")
}

#[derive(Debug, Clone)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// Makes this cgroup, below one that hands it the controllers. The parent is there only while it has children.
    pub fn create(&self) -> io::Result<()> {
        let parent = self.0.parent().unwrap_or(Path::new(ROOT));
        if !parent.exists() {
            // systemd turns them off at the root whenever no cgroup uses them.
            enable_controllers(Path::new(ROOT))?;
            fs::create_dir(parent)?;
        }
        enable_controllers(parent)?;
        fs::create_dir(&self.0)
    }

    /// A process joins by writing `0` to this.
    pub fn procs_file(&self) -> io::Result<File> {
        OpenOptions::new().write(true).open(self.0.join("cgroup.procs"))
    }

    pub fn pids(&self) -> io::Result<Vec<Pid>> {
        let listed = fs::read_to_string(self.0.join("cgroup.procs"))?;
        Ok(listed.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 0).map(Pid::from_raw).collect())
    }

    /// `copies` is how many files of all the guest's memory may be in the tmpfs, which is charged to the VM.
    pub fn limit(&self, size: Size, copies: u64) -> io::Result<()> {
        let pages_mib = u64::from(size.memory_mib) * (1 + copies);
        // Page tables and the tmpfs's index grow with the memory.
        let memory_mib = pages_mib + pages_mib / 64 + OVERHEAD_MIB;
        fs::write(self.0.join("memory.max"), (memory_mib << 20).to_string())?;
        // The vCPU count already holds a whole number of CPUs, and a quota would also throttle snapshots.
        let file = self.0.join("cpu.max");
        if size.cpus.fract() != 0.0 {
            let quota = size.cpus * CPU_PERIOD_MICROS;
            fs::write(file, format!("{quota:.0} {CPU_PERIOD_MICROS:.0}"))?;
        } else if file.exists() {
            // A VM from a warm pool has its template's quota.
            fs::write(file, "max")?;
        }
        Ok(())
    }

    fn statistic(&self, file: &str, name: &str) -> Option<u64> {
        let all = fs::read_to_string(self.0.join(file)).ok()?;
        all.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }

    /// With no disk.
    pub fn usage(&self) -> InstanceUsage {
        let current = fs::read_to_string(self.0.join("memory.current")).unwrap_or_default();
        InstanceUsage {
            private_memory_bytes: self.statistic("memory.stat", "anon").unwrap_or(0),
            cpu: Duration::from_micros(self.statistic("cpu.stat", "usage_usec").unwrap_or(0)),
            memory_bytes: current.trim().parse().unwrap_or(0),
            disk_bytes: 0,
        }
    }

    pub fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        fs::write(self.0.join("cgroup.freeze"), if frozen { "1" } else { "0" })
    }

    /// Kills what is in it and removes it.
    pub fn remove(&self, limit: Duration) -> io::Result<()> {
        let deadline = Instant::now() + limit;
        loop {
            match ignore_missing(fs::remove_dir(&self.0)) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
                result => return result,
            }
            for pid in self.pids()? {
                // It may have ended by itself just now.
                let _ = kill(pid, Signal::SIGKILL);
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_number_of_cpus_lifts_an_earlier_quota() {
        let temp = tempfile::tempdir().unwrap();
        let quota = |cpus| {
            Cgroup(temp.path().into()).limit(Size { disk_mib: 64, cpus, memory_mib: 128 }, 1).unwrap();
            fs::read_to_string(temp.path().join("cpu.max")).unwrap()
        };
        assert_eq!([0.5, 1.0].map(quota), ["50000 100000", "max"]);
    }
}
