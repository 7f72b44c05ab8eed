//! The `workload` cgroup, and one below it for each run of a command. The agent stays outside them.
//!
//! In a container the host has made the first, and has limited it. If the host's controllers are on cgroup v1, a command's
//! cgroup only groups its processes, and all commands share the workload's v1 cgroups.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
        unix::fs::FileExt,
    },
    path::Path,
    rc::Rc,
};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

use tokio::io::Interest;

use crate::{
    failure::{Reason, Result, os_failure},
    sys::{Context, field, register},
};

pub const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: &str = "+cpu +memory +pids";
/// Each of the agent's threads weighs 100.
const WORKLOAD_CPU_WEIGHT: &str = "50";
/// For the kernel's threads and the agent's.
const RESERVED_PIDS: u64 = 256;
/// A limit below this is not divided among commands.
const FEW_PIDS: u64 = 768;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

#[derive(Default)]
enum CommandLimits {
    /// The controllers are on cgroup v1.
    #[default]
    None,
    OfVm,
    OfContainer,
}

/// Works through descriptors, so it doesn't matter what the workload mounts or unmounts.
pub struct Workload {
    folder: Rc<OwnedFd>,
    freeze: File,
    events: File,

    /// As many processes as the guest's kernel allows.
    max_pids: u64,
    /// How many of them the workload may have.
    pids: Cell<u64>,
    command_limits: CommandLimits,
    /// A process joins the v1 cgroups by writing `0` to each of these.
    v1_tasks: Vec<File>,
    /// It counts the kills in the v1 memory cgroup.
    v1_oom_control: Option<Rc<File>>,
    next_number: Cell<u64>,
}

impl Workload {
    pub fn create(root: &Path) -> io::Result<Self> {
        let write = |name: &str, value: &str| fs::write(root.join(name), value).context(format!("set cgroup {name}"));
        let number = |path: &str| -> io::Result<u64> {
            fs::read_to_string(path).context(path)?.trim().parse().map_err(io::Error::other)
        };
        let meminfo = fs::read_to_string("/proc/meminfo").context("/proc/meminfo")?;
        let memory = field(&meminfo, "MemAvailable:").ok_or_else(|| io::Error::other("no MemAvailable"))? << 10;
        let reserved_memory = (memory / 8).clamp(12 << 20, 64 << 20).min(memory / 2);
        let pids = number("/proc/sys/kernel/threads-max")?.min(number("/proc/sys/kernel/pid_max")?);
        let pids = pids - RESERVED_PIDS.min(pids / 2);

        write("cgroup.subtree_control", CONTROLLERS)?;
        let path = root.join("workload");
        fs::create_dir(&path).context("make the workload's cgroup")?;
        write("workload/cgroup.subtree_control", CONTROLLERS)?;
        write("workload/memory.max", &(memory - reserved_memory).to_string())?;
        write("workload/pids.max", &pids.to_string())?;
        write("workload/cpu.weight", WORKLOAD_CPU_WEIGHT)?;
        let command_limits = CommandLimits::OfVm;
        Ok(Self { max_pids: pids, pids: Cell::new(pids), command_limits, ..Self::open(&path)? })
    }

    /// A container's.
    pub fn delegated() -> io::Result<Self> {
        let root = Path::new(ROOT);
        if root.join("memory.max").exists() {
            return Ok(Self { command_limits: CommandLimits::OfContainer, ..Self::open(root)? });
        }
        let tasks = |name| File::options().write(true).open(root.join(name).join("tasks")).context(name);
        Ok(Self {
            v1_tasks: vec![tasks("memory")?, tasks("pids")?, tasks("cpu")?],
            v1_oom_control: Some(Rc::new(File::open(root.join("memory/memory.oom_control"))?)),
            ..Self::open(&root.join("unified"))?
        })
    }

    fn open(path: &Path) -> io::Result<Self> {
        let folder = rustix::fs::open(path, FOLDER, Mode::empty()).context("open the workload's cgroup")?;
        let freeze = open(&folder, "cgroup.freeze", OFlags::WRONLY).context("open cgroup.freeze")?;
        let events = open(&folder, "cgroup.events", OFlags::RDONLY).context("open cgroup.events")?;
        let (max_pids, pids, command_limits, v1_tasks, v1_oom_control, next_number) = Default::default();
        let folder = Rc::new(folder);
        Ok(Self { folder, freeze, events, max_pids, pids, command_limits, v1_tasks, v1_oom_control, next_number })
    }

    pub fn v1_tasks(&self) -> Vec<RawFd> {
        self.v1_tasks.iter().map(File::as_raw_fd).collect()
    }

    /// Zero is no limit of the sandbox's own. Processes that are there already live on.
    pub fn limit_processes(&self, limit: u32) -> io::Result<()> {
        let pids = if limit == 0 { self.max_pids } else { self.max_pids.min(limit.into()) };
        if self.pids.get() != pids {
            open(&self.folder, "pids.max", OFlags::WRONLY)?.write_at(pids.to_string().as_bytes(), 0)?;
            self.pids.set(pids);
        }
        Ok(())
    }

    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        let written = self.freeze.write_at(if frozen { b"1" } else { b"0" }, 0);
        written.map(drop).map_err(|error| os_failure(Reason::Internal, "freeze or thaw the workload", error))
    }

    /// Waits until every process has stopped.
    pub async fn frozen(&self) -> io::Result<()> {
        if field(&read(&self.events)?, "frozen") == Some(1) {
            return Ok(());
        }
        wait_for_event(&self.folder, "frozen", 1).await
    }

    /// Never reuse one: some kernels kill whatever is cloned into a cgroup that has ever been killed.
    pub fn add(&self) -> io::Result<Cgroup> {
        let name = format!("command-{}", self.next_number.replace(self.next_number.get() + 1));
        rustix::fs::mkdirat(&self.folder, &name, Mode::from_raw_mode(0o755))?;
        let folder = rustix::fs::openat(&self.folder, &name, FOLDER, Mode::empty()).inspect_err(|_| {
            let _ = rustix::fs::unlinkat(&self.folder, &name, AtFlags::REMOVEDIR);
        })?;
        let v1_kills = self.v1_oom_control.clone().map(|file| (oom_kills(&file), file));
        let cgroup = Cgroup { parent: self.folder.clone(), name, folder, v1_kills };
        let set = |file, value: &str| open(&cgroup.folder, file, OFlags::WRONLY)?.write_at(value.as_bytes(), 0);
        let workloads = |file| read(open(&self.folder, file, OFlags::RDONLY)?);
        let pids = match self.command_limits {
            CommandLimits::None => return Ok(cgroup),
            CommandLimits::OfVm => self.max_pids,
            CommandLimits::OfContainer => {
                // Runtimes size their heaps by the limit of their own cgroup.
                set("memory.max", &workloads("memory.max")?)?;
                workloads("pids.max")?.trim().parse::<u64>().map_err(io::Error::other)?.max(FEW_PIDS)
            }
        };
        // One command's fork bomb leaves process ids for the others.
        set("pids.max", &(pids / 3).to_string()).map(|_| cgroup)
    }
}

/// Removed when dropped, which works once it is empty.
pub struct Cgroup {
    parent: Rc<OwnedFd>,
    name: String,
    folder: OwnedFd,
    /// How many the file counted when this was made.
    v1_kills: Option<(u64, Rc<File>)>,
}

#[derive(Default)]
pub struct CgroupUsage {
    pub cpu_micros: u64,
    pub peak_memory_bytes: Option<u64>,
    pub oom_killed: bool,
}

impl Cgroup {
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    pub fn kill(&self) -> io::Result<()> {
        open(&self.folder, "cgroup.kill", OFlags::WRONLY)?.write_at(b"1", 0).map(drop)
    }

    pub async fn emptied(&self) -> io::Result<()> {
        wait_for_event(&self.folder, "populated", 0).await
    }

    /// Cgroup v1 doesn't say whose process it has killed, so it is taken for this command's if that has `failed`.
    pub fn usage(&self, failed: bool) -> CgroupUsage {
        let open = |name| open(&self.folder, name, OFlags::RDONLY);
        let text = |name| open(name).and_then(|file| read(&file)).unwrap_or_default();
        CgroupUsage {
            cpu_micros: field(&text("cpu.stat"), "usage_usec").unwrap_or(0),
            peak_memory_bytes: text("memory.peak").trim().parse().ok(),
            oom_killed: match &self.v1_kills {
                Some((before, file)) => failed && oom_kills(file) > *before,
                None => open("memory.events").is_ok_and(|file| oom_kills(&file) > 0),
            },
        }
    }
}

fn oom_kills(file: &File) -> u64 {
    field(&read(file).unwrap_or_default(), "oom_kill").unwrap_or(0)
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = remove(&self.parent, &self.name, 16);
    }
}

/// Removes a cgroup, and those that its command made in it, down to `depth`.
fn remove(parent: &OwnedFd, name: &str, depth: u32) -> rustix::io::Result<()> {
    if rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR).is_ok() || depth == 0 {
        return Ok(());
    }
    let folder = rustix::fs::openat(parent, name, FOLDER, Mode::empty())?;
    for entry in Dir::read_from(&folder)? {
        let entry = entry?;
        let child = entry.file_name().to_string_lossy();
        if entry.file_type() == FileType::Directory && child != "." && child != ".." {
            remove(&folder, &child, depth - 1)?;
        }
    }
    rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
}

fn open(folder: &OwnedFd, name: &str, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(folder, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// The fields that matter are all near the start.
fn read(file: impl AsFd) -> io::Result<String> {
    let mut buffer = [0; 256];
    let count = rustix::io::pread(file, &mut buffer, 0)?;
    Ok(String::from_utf8_lossy(&buffer[..count]).into_owned())
}

async fn wait_for_event(folder: &OwnedFd, key: &str, value: u64) -> io::Result<()> {
    let events = open(folder, "cgroup.events", OFlags::RDONLY)?;
    let reached = |events: BorrowedFd| read(events).map(|text| field(&text, key) == Some(value));
    if reached(events.as_fd())? {
        return Ok(());
    }
    // The file has priority data whenever it has changed since it was last read.
    let events = register(events.into(), Interest::PRIORITY)?;
    loop {
        events.ready(Interest::PRIORITY).await?.clear_ready();
        if reached(events.as_fd())? {
            return Ok(());
        }
    }
}
