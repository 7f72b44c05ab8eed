//! The `workload` cgroup, and one below it for each run of a command. The agent stays in the root cgroup.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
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

const CONTROLLERS: &str = "+cpu +memory +pids";
/// Each of the agent's threads weighs 100.
const WORKLOAD_CPU_WEIGHT: &str = "50";
/// For the kernel's threads and the agent's.
const RESERVED_PIDS: u64 = 256;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// Works through descriptors, so it doesn't matter what the workload mounts or unmounts.
pub struct Workload {
    folder: Rc<OwnedFd>,
    freeze: File,
    events: File,
    frozen: Cell<bool>,
    /// As many processes as the guest's kernel allows.
    max_pids: u64,
    /// How many of them the workload may have.
    pids: Cell<u64>,
    command_pids: String,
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
        let folder = rustix::fs::open(&path, FOLDER, Mode::empty()).context("open the workload's cgroup")?;
        Ok(Self {
            freeze: open(&folder, "cgroup.freeze", OFlags::WRONLY).context("open cgroup.freeze")?,
            events: open(&folder, "cgroup.events", OFlags::RDONLY).context("open cgroup.events")?,
            folder: Rc::new(folder),
            frozen: Cell::new(false),
            max_pids: pids,
            pids: Cell::new(pids),
            // One command's fork bomb leaves process ids for the others.
            command_pids: (pids / 3).to_string(),
            next_number: Cell::new(0),
        })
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
        if self.frozen.get() != frozen {
            let written = self.freeze.write_at(if frozen { b"1" } else { b"0" }, 0);
            written.map_err(|error| os_failure(Reason::Internal, "freeze or thaw the workload", error))?;
            self.frozen.set(frozen);
        }
        Ok(())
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
        let cgroup = Cgroup { parent: self.folder.clone(), name, folder };
        open(&cgroup.folder, "pids.max", OFlags::WRONLY)?.write_at(self.command_pids.as_bytes(), 0)?;
        Ok(cgroup)
    }
}

/// Removed when dropped, which works once it is empty.
pub struct Cgroup {
    parent: Rc<OwnedFd>,
    name: String,
    folder: OwnedFd,
}

#[derive(Default)]
pub struct CgroupUsage {
    pub cpu_micros: u64,
    pub peak_memory_bytes: u64,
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

    pub fn usage(&self) -> CgroupUsage {
        let text = |name| open(&self.folder, name, OFlags::RDONLY).and_then(|file| read(&file)).unwrap_or_default();
        CgroupUsage {
            cpu_micros: field(&text("cpu.stat"), "usage_usec").unwrap_or(0),
            peak_memory_bytes: text("memory.peak").trim().parse().unwrap_or(0),
            oom_killed: field(&text("memory.events"), "oom_kill").is_some_and(|kills| kills > 0),
        }
    }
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
