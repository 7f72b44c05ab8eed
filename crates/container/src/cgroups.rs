//! A container's cgroups, on a host that has cgroup v2 alone, or v2 beside v1 controllers.
//!
//! ```text
//! sandtree-…/ID/            CPUs and the disk's bandwidth; memory and processes, with room for the guest agent
//! sandtree-…/ID/agent       in v2 only, where a cgroup with controllers holds no process itself
//! sandtree-…/ID/workload    the sandbox's own limits on memory and processes; the container can make cgroups in its v2
//! ```

use std::{
    fs::{self, File},
    io,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use procfs::process::Process;
use sandtree_backend::{InstanceId, InstanceSpec, InstanceUsage};
use sandtree_common::ignore_missing;
use walkdir::WalkDir;

/// The first three keep the workload from starving the guest agent. A host must have the first four.
const V1_CONTROLLERS: [&str; 6] = ["memory", "pids", "cpu", "cpuset", "cpuacct", "blkio"];
const V2_CONTROLLERS: [&str; 5] = ["memory", "pids", "cpu", "cpuset", "io"];
const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// For the guest agent, and the page cache of the files that it moves.
const AGENT_BYTES: u64 = 96 << 20;
/// Threads count too. All containers draw on the host's process ids.
const MAX_PROCESSES: u32 = 16_384;
/// Where the sandbox has no limit of its own. It is about what a VM's kernel allows.
const PROCESSES_PER_MIB: u32 = 6;
const AGENT_THREADS: u32 = 256;
const MAX_CGROUPS: u32 = 8192;
/// Where CRIU restores the processes, so that their memory counts as the workload's.
const RESTORING: &str = "workload/restoring";

/// Where the host has mounted its cgroups.
#[derive(Debug, Clone)]
pub struct Hierarchies {
    unified: PathBuf,
    /// By controller. Several can share a hierarchy.
    v1: Vec<(&'static str, PathBuf)>,
}

impl Hierarchies {
    /// Fails, and says what is missing, unless containers can be limited here.
    pub fn find() -> io::Result<Self> {
        let mounts = Process::myself().and_then(|own| own.mountinfo()).map_err(io::Error::other)?.0;
        let of_v1 = |name: &'static str| {
            let found = mounts.iter().rfind(|it| it.fs_type == "cgroup" && it.super_options.contains_key(name))?;
            Some((name, found.mount_point.clone()))
        };
        let unified = mounts.iter().rfind(|it| it.fs_type == "cgroup2" && it.mount_point.starts_with("/sys/fs/cgroup"));
        let unified = unified.ok_or_else(|| io::Error::other("cgroup v2 is not mounted"))?.mount_point.clone();
        let in_v2 = fs::read_to_string(unified.join("cgroup.controllers"))?;
        if V2_CONTROLLERS.iter().all(|name| in_v2.split_whitespace().any(|has| has == *name)) {
            return Ok(Self { unified, v1: Vec::new() });
        }
        match V1_CONTROLLERS[..4].iter().all(|name| of_v1(name).is_some()) {
            true => Ok(Self { unified, v1: V1_CONTROLLERS.into_iter().filter_map(of_v1).collect() }),
            false => Err(io::Error::other("neither cgroup v2 nor v1 has all of memory, pids, cpu and cpuset")),
        }
    }

    pub fn is_hybrid(&self) -> bool {
        !self.v1.is_empty()
    }

    pub fn describe(&self) -> String {
        let names: Vec<_> = self.v1.iter().map(|(name, _)| *name).collect();
        if self.is_hybrid() { format!("v2, with v1's {}", names.join(", ")) } else { "v2".into() }
    }

    /// The same, at a cgroup below.
    fn join(&self, name: impl AsRef<Path>) -> Self {
        let v1 = self.v1.iter().map(|(controller, path)| (*controller, path.join(&name))).collect();
        Self { unified: self.unified.join(name), v1 }
    }

    fn of(&self, controller: &str) -> &Path {
        self.v1.iter().find(|(name, _)| *name == controller).map_or(&self.unified, |(_, path)| path)
    }

    fn folders(&self) -> Vec<&Path> {
        let mut folders: Vec<_> = self.v1.iter().map(|(_, path)| &**path).chain([&*self.unified]).collect();
        folders.sort();
        folders.dedup();
        folders
    }

    fn hand_down_controllers(&self) -> io::Result<()> {
        match self.is_hybrid() {
            true => Ok(()),
            false => {
                set(&self.unified, "cgroup.subtree_control", V2_CONTROLLERS.map(|name| format!("+{name} ")).concat())
            }
        }
    }
}

pub fn set(cgroup: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let written = File::options().write(true).open(cgroup.join(file));
    let written = written.and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes()));
    written.map_err(|error| io::Error::new(error.kind(), format!("{file}: {error}")))
}

pub fn read(cgroup: &Path, file: &str) -> String {
    fs::read_to_string(cgroup.join(file)).unwrap_or_default()
}

fn field(text: &str, name: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}

/// A cgroup and all below it, parents first.
pub fn tree(top: &Path) -> Vec<PathBuf> {
    let folders = WalkDir::new(top).into_iter().filter_entry(|entry| entry.file_type().is_dir());
    folders.flatten().map(walkdir::DirEntry::into_path).collect()
}

pub fn pids_in(cgroup: &Path) -> Vec<i32> {
    read(cgroup, "cgroup.procs").lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 0).collect()
}

/// The cgroup that holds one daemon's containers.
#[derive(Debug)]
pub struct Parent(Hierarchies);

impl Parent {
    pub fn create(roots: &Hierarchies, name: &str) -> io::Result<Self> {
        let parent = roots.join(name);
        roots.hand_down_controllers()?;
        parent.folders().into_iter().try_for_each(fs::create_dir_all)?;
        parent.hand_down_controllers()?;
        if parent.is_hybrid() {
            // A v1 cpuset starts with no CPU, and can't be joined so.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                set(parent.of("cpuset"), file, read(roots.of("cpuset"), file))?;
            }
            set(parent.of("cpuset"), "cgroup.clone_children", 1)?;
        }
        Ok(Self(parent))
    }

    pub fn of(&self, id: InstanceId) -> Cgroups {
        Cgroups(self.0.join(id.to_string()))
    }

    pub fn folders(&self) -> Vec<&Path> {
        self.0.folders()
    }
}

#[derive(Debug, Clone)]
pub struct Cgroups(Hierarchies);

/// Of the workload.
#[derive(Debug, Default, Clone, Copy)]
pub struct MemoryUse {
    pub anonymous_bytes: u64,
    pub shared_bytes: u64,
    /// With the shared.
    pub cached_bytes: u64,
}

impl Cgroups {
    /// The v2 cgroup of all its processes.
    pub fn top(&self) -> &Path {
        &self.0.unified
    }

    pub fn workload(&self) -> PathBuf {
        self.top().join("workload")
    }

    /// The v1 cgroups that only commands are in.
    fn v1_workloads(&self) -> Vec<PathBuf> {
        let mut folders: Vec<_> = self.0.v1.iter().take(3).map(|(_, path)| path.join("workload")).collect();
        folders.sort();
        folders.dedup();
        folders
    }

    /// `root` is the host's id of the container's root user.
    pub fn create(&self, root: u32) -> io::Result<()> {
        self.0.folders().into_iter().try_for_each(fs::create_dir)?;
        self.0.hand_down_controllers()?;
        set(self.top(), "cgroup.max.descendants", MAX_CGROUPS)?;
        set(self.top(), "cgroup.max.depth", 16)?;
        let (workload, v1) = (self.0.join("workload"), self.v1_workloads());
        [&self.top().join("agent"), &workload.unified].into_iter().chain(&v1).try_for_each(fs::create_dir)?;
        if !self.0.is_hybrid() {
            set(&workload.unified, "cgroup.subtree_control", "+cpu +memory +pids")?;
            // The guest agent weighs 100.
            set(&workload.unified, "cpu.weight", 50)?;
        }
        // Starting a process in a cgroup takes the right to move processes in the one above both.
        let files = ["cgroup.procs", "workload", "workload/cgroup.procs", "workload/cgroup.freeze"];
        let delegated = files.iter().map(|file| self.top().join(file)).chain(v1.iter().map(|it| it.join("tasks")));
        delegated.into_iter().try_for_each(|path| chown(path, Some(root), Some(root)))
    }

    /// What the container sees below `/sys/fs/cgroup`: a name, the cgroup, and whether it is written to.
    pub fn mounts(&self) -> Vec<(&'static str, PathBuf, bool)> {
        let workloads = self.v1_workloads();
        let of_v1 =
            self.0.v1.iter().filter(|(name, _)| *name != "blkio").map(|(name, path)| match path.join("workload") {
                workload if workloads.contains(&workload) => (*name, workload, true),
                _ => (*name, path.clone(), false),
            });
        of_v1.chain([(if self.0.is_hybrid() { "unified" } else { "" }, self.workload(), true)]).collect()
    }

    /// A process of one thread joins by writing `0` to each: as the guest agent, or else as what restores a workload.
    pub fn entrances(&self, as_agent: bool) -> io::Result<Vec<File>> {
        let unified = self.top().join(if as_agent { "agent" } else { RESTORING });
        fs::create_dir_all(&unified)?;
        let workloads = self.v1_workloads();
        let v1 = self.0.folders().into_iter().filter(|folder| *folder != self.top()).map(|folder| {
            let workload = workloads.iter().find(|workload| !as_agent && workload.parent() == Some(folder));
            // Unlike `cgroup.procs`, this takes no lock that the whole host shares.
            workload.map_or(folder, PathBuf::as_path).join("tasks")
        });
        v1.chain([unified.join("cgroup.procs")]).map(|path| File::options().write(true).open(path)).collect()
    }

    /// Takes a restored guest agent out of the workload's cgroups.
    pub fn move_agent(&self, pid: i32) -> io::Result<()> {
        let v1 = self.v1_workloads();
        let targets = v1.iter().filter_map(|workload| workload.parent());
        targets.chain([&*self.top().join("agent")]).try_for_each(|cgroup| set(cgroup, "cgroup.procs", pid))
    }

    /// For after CRIU has ended.
    pub fn finish_restore(&self) -> io::Result<()> {
        fs::remove_dir(self.top().join(RESTORING))
    }

    pub fn pids(&self) -> Vec<i32> {
        tree(self.top()).iter().flat_map(|cgroup| pids_in(cgroup)).collect()
    }

    /// `disk` is the major and the minor number of its device.
    pub fn limit(&self, spec: &InstanceSpec, disk: (u32, u32)) -> io::Result<()> {
        let (hybrid, memory_bytes) = (self.0.is_hybrid(), spec.size.memory_bytes());
        let processes =
            if spec.limits.processes == 0 { spec.size.memory_mib * PROCESSES_PER_MIB } else { spec.limits.processes }
                .min(MAX_PROCESSES);
        let whole = (memory_bytes + AGENT_BYTES, processes.saturating_add(AGENT_THREADS));
        for (cgroups, (bytes, processes)) in [(&self.0.join("workload"), (memory_bytes, processes)), (&self.0, whole)] {
            let memory = cgroups.of("memory");
            set(memory, if hybrid { "memory.limit_in_bytes" } else { "memory.max" }, bytes)?;
            // A host need not account for swap.
            let (swap, bytes) = if hybrid { ("memory.memsw.limit_in_bytes", bytes) } else { ("memory.swap.max", 0) };
            ignore_missing(set(memory, swap, bytes))?;
            set(cgroups.of("pids"), "pids.max", processes)?;
        }
        // The cpuset already holds a whole number of CPUs.
        let quota = (spec.size.cpus.fract() != 0.0).then(|| format!("{:.0}", spec.size.cpus * CPU_PERIOD_MICROS));
        let (file, unlimited) = if hybrid { ("cpu.cfs_quota_us", "-1") } else { ("cpu.max", "max") };
        set(self.0.of("cpu"), file, quota.as_deref().unwrap_or(unlimited))?;
        let ((major, minor), rate) = (disk, spec.limits.disk_bytes_per_second);
        match (rate, hybrid) {
            (0, _) => Ok(()),
            (_, false) => set(self.top(), "io.max", format!("{major}:{minor} rbps={rate} wbps={rate}")),
            (_, true) => ["blkio.throttle.read_bps_device", "blkio.throttle.write_bps_device"]
                .into_iter()
                .try_for_each(|file| set(self.0.of("blkio"), file, format!("{major}:{minor} {rate}"))),
        }
    }

    /// `list` is as in `0,3`.
    pub fn set_cpus(&self, list: &str) -> io::Result<()> {
        set(self.0.of("cpuset"), "cpuset.cpus", list)
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_micros(field(&read(self.top(), "cpu.stat"), "usage_usec"))
    }

    fn memory_in(&self, cgroup: &Path) -> MemoryUse {
        let names =
            if self.0.is_hybrid() { ["total_rss", "total_shmem", "total_cache"] } else { ["anon", "shmem", "file"] };
        let statistics = read(cgroup, "memory.stat");
        let [anonymous_bytes, shared_bytes, cached_bytes] = names.map(|name| field(&statistics, name));
        MemoryUse { anonymous_bytes, shared_bytes, cached_bytes }
    }

    pub fn memory(&self) -> MemoryUse {
        self.memory_in(&self.0.of("memory").join("workload"))
    }

    /// With no disk.
    pub fn usage(&self) -> InstanceUsage {
        let memory = self.0.of("memory");
        let current = read(memory, if self.0.is_hybrid() { "memory.usage_in_bytes" } else { "memory.current" });
        let MemoryUse { anonymous_bytes, shared_bytes, .. } = self.memory_in(memory);
        let (memory_bytes, private_memory_bytes) =
            (current.trim().parse().unwrap_or(0), anonymous_bytes + shared_bytes);
        InstanceUsage { cpu: self.cpu_time(), memory_bytes, private_memory_bytes, disk_bytes: 0 }
    }

    /// Whether the kernel has killed the guest agent for lack of memory.
    pub fn agent_ran_out_of_memory(&self) -> bool {
        let events = match self.0.is_hybrid() {
            true => read(self.0.of("memory"), "memory.oom_control"),
            false => read(&self.top().join("agent"), "memory.events"),
        };
        field(&events, "oom_kill") > 0
    }

    pub fn has_run_out_of_memory(&self) -> bool {
        field(&read(self.top(), "memory.events"), "oom_kill") > 0
    }

    pub fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        set(self.top(), "cgroup.freeze", u8::from(frozen))
    }

    /// Waits until `cgroup.events` has this value.
    pub fn wait_for(&self, name: &str, value: u64, limit: Duration) -> io::Result<()> {
        use rustix::event::{PollFd, PollFlags, poll};
        let (events, deadline) = (File::open(self.top().join("cgroup.events"))?, Instant::now() + limit);
        loop {
            let mut text = [0; 256];
            let length = std::os::unix::fs::FileExt::read_at(&events, &mut text, 0)?;
            if field(&String::from_utf8_lossy(&text[..length]), name) == value {
                return Ok(());
            }
            if Instant::now() > deadline {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "one of its processes is stuck in the kernel"));
            }
            // The kernel spaces its notifications 10 ms apart.
            let _ =
                poll(&mut [PollFd::new(&events, PollFlags::PRI)], Duration::from_millis(1).try_into().ok().as_ref());
        }
    }

    /// Kills what is in them and removes them.
    pub fn remove(&self, limit: Duration) -> io::Result<()> {
        ignore_missing(set(self.top(), "cgroup.kill", 1).and_then(|()| self.wait_for("populated", 0, limit)))?;
        let deadline = Instant::now() + limit;
        for cgroup in self.0.folders().into_iter().flat_map(tree).rev() {
            loop {
                match ignore_missing(fs::remove_dir(&cgroup)) {
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {
                        thread::sleep(Duration::from_millis(2));
                    }
                    removed => break removed?,
                }
            }
        }
        Ok(())
    }
}
