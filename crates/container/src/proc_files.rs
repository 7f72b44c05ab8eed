//! The files of `/proc` and `/sys` from which programs learn the size of their machine. The kernel's own would show the
//! host's, and a program would start too many workers, or take too much memory.

use std::{
    fmt::Write,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
};

use sandtree_backend::Size;

use crate::{cgroups::MemoryUse, cpus};

pub const IN_PROC: [&str; 3] = ["cpuinfo", "meminfo", "stat"];
const CPU_FOLDER: &str = "sys/devices/system/cpu";

/// Each keeps its length, since CRIU restores an open file only if that is as it was.
#[derive(Debug)]
pub struct ProcFiles {
    meminfo: File,
    stat: File,
    online: File,
}

/// Makes the folders `proc` and `sys` in `top`, with these folders to mount on in `sys`. The container can't write to them.
pub fn create<'a>(top: &Path, size: Size, mount_points: impl Iterator<Item = &'a str>) -> io::Result<()> {
    static FIRST_CPU: LazyLock<String> = LazyLock::new(|| {
        let all = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        all.split("\n\n").next().unwrap_or_default().into()
    });
    for folder in ["proc", CPU_FOLDER].into_iter().chain(mount_points) {
        fs::create_dir_all(top.join(folder))?;
    }
    let count = cpus::count_for(size);
    let describe = |cpu: usize| {
        let renumber = |line: &str| match line.split_once(':') {
            Some((name, _)) if ["processor", "core id"].contains(&name.trim()) => format!("{name}: {cpu}\n"),
            Some((name, _)) if ["siblings", "cpu cores"].contains(&name.trim()) => format!("{name}: {count}\n"),
            // It would change the file's length.
            Some((name, _)) if name.trim() == "cpu MHz" => format!("{name}: 2000.000\n"),
            _ => format!("{line}\n"),
        };
        FIRST_CPU.lines().map(renumber).collect::<String>() + "\n"
    };
    fs::write(top.join("proc/cpuinfo"), (0..count).map(describe).collect::<String>())?;
    // A program may index a table by the number of the CPU that it is on.
    for name in ["possible", "present", "kernel_max"] {
        fs::write(top.join(CPU_FOLDER).join(name), fs::read(Path::new("/").join(CPU_FOLDER).join(name))?)?;
    }
    let files = ProcFiles::open(top)?;
    files
        .set_memory(size, &MemoryUse::default())
        .and_then(|()| files.set_times(size, Duration::ZERO, Duration::ZERO))?;
    files.set_cpus("0")?;
    // Whatever the daemon's umask is.
    for entry in ["proc", "sys"].into_iter().flat_map(|name| walkdir::WalkDir::new(top.join(name))) {
        let entry = entry?;
        fs::set_permissions(
            entry.path(),
            PermissionsExt::from_mode(if entry.file_type().is_dir() { 0o555 } else { 0o444 }),
        )?;
    }
    Ok(())
}

impl ProcFiles {
    pub fn open(top: &Path) -> io::Result<Self> {
        let open = |name: &str| File::options().write(true).create(true).truncate(false).open(top.join(name));
        Ok(Self {
            meminfo: open("proc/meminfo")?,
            stat: open("proc/stat")?,
            online: open(&format!("{CPU_FOLDER}/online"))?,
        })
    }

    /// `list` is as in `0,3`.
    pub fn set_cpus(&self, list: &str) -> io::Result<()> {
        self.online.write_all_at(format!("{list}\n").as_bytes(), 0)?;
        self.online.set_len(list.len() as u64 + 1)
    }

    pub fn set_memory(&self, size: Size, used: &MemoryUse) -> io::Result<()> {
        let (total, MemoryUse { anonymous_bytes: anonymous, shared_bytes: shared, cached_bytes: cached }) =
            (size.memory_bytes(), *used);
        let mut text = String::new();
        for (name, bytes) in [
            ("MemTotal:", total),
            ("MemFree:", total.saturating_sub(anonymous + cached)),
            ("MemAvailable:", total.saturating_sub(anonymous + shared)),
            ("Buffers:", 0),
            ("Cached:", cached),
            ("SwapCached:", 0),
            ("Active:", anonymous),
            ("Inactive:", cached),
            ("SwapTotal:", 0),
            ("SwapFree:", 0),
            ("AnonPages:", anonymous),
            ("Shmem:", shared),
            ("Slab:", 0),
            ("SReclaimable:", 0),
        ] {
            let _ = writeln!(text, "{name:<15} {:>8} kB", bytes.min(total) >> 10);
        }
        self.meminfo.write_all_at(text.as_bytes(), 0)
    }

    /// All the time that it has used counts as user time, spread evenly over its CPUs.
    pub fn set_times(&self, size: Size, uptime: Duration, used: Duration) -> io::Result<()> {
        let count = cpus::count_for(size) as u128;
        let busy = used.as_millis() / 10 / count;
        let idle = (uptime.as_millis() / 10).saturating_sub(busy);
        let line =
            |name: String, cpus: u128| format!("{name} {:012} 0 0 {:012} 0 0 0 0 0 0\n", busy * cpus, idle * cpus);
        let mut text = line("cpu ".into(), count);
        text.extend((0..count).map(|cpu| line(format!("cpu{cpu}"), 1)));
        let booted = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(uptime).as_secs();
        let _ =
            write!(text, "intr 0\nctxt 0\nbtime {booted}\nprocesses 0\nprocs_running 1\nprocs_blocked 0\nsoftirq 0\n");
        self.stat.write_all_at(text.as_bytes(), 0)
    }
}
