//! What `sandtree doctor` looks at. Nothing here changes the machine or downloads anything.

use std::{fs, path::Path};

use anyhow::Result;
use nix::{
    sys::{statfs, statvfs::FsFlags},
    unistd::{AccessFlags, User, access, geteuid},
};
use sandtree_image::{
    Cache, Sources, firecracker, kernel,
    tool::{self, Tool},
};

use crate::{Configuration, Engine, Home, emulated, engine, production};

const WANTED_FREE_GIB: u64 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Good,
    /// Sandtree runs, but worse than it could.
    Warning,
    Fault,
}

/// One finding. Unless it is good, its text says how to fix it.
#[derive(Debug, Clone)]
pub struct Check {
    pub subject: &'static str,
    pub verdict: Verdict,
    pub text: String,
}

impl Check {
    pub fn good(subject: &'static str, text: impl Into<String>) -> Self {
        Self { subject, verdict: Verdict::Good, text: text.into() }
    }

    pub fn warning(subject: &'static str, text: impl Into<String>) -> Self {
        Self { subject, verdict: Verdict::Warning, text: text.into() }
    }

    pub fn fault(subject: &'static str, text: impl Into<String>) -> Self {
        Self { subject, verdict: Verdict::Fault, text: text.into() }
    }

    pub fn of(subject: &'static str, result: Result<String>) -> Self {
        result.map_or_else(|error| Self::fault(subject, format!("{error:#}")), |text| Self::good(subject, text))
    }
}

/// Everything that `up` needs, for the engine that it would choose.
pub fn prerequisites<D: Default, G: Default, A: Default>(
    home: &Home,
    config: &Configuration<D, G, A>,
    cache: &Cache,
) -> Vec<Check> {
    let (engine, finding) = engine(home, config);
    let sources = Sources::from_env();
    let mut checks = vec![
        finding,
        programs(engine, config.host.firecracker_dir.is_none()),
        Check::of("guest agent", engine::agent().map(|path| path.display().to_string())),
        sources.map_or_else(|error| Check::fault("sources", error.to_string()), |s| vmm(config, cache, s, engine)),
        guest_kernel(config.host.kernel.as_deref()),
        image_building(),
        folder("home", home.root(), "SANDTREE_HOME", engine == Engine::Native),
        folder("cache", cache.root(), "SANDTREE_CACHE", false),
    ];
    if home.running().is_none() {
        checks.push(Check::of("port", home.free_port(&config.host).map(|port| format!("{port} is free"))));
    }
    match engine {
        Engine::Emulated => checks.push(memory(config.emulated.memory_mib)),
        Engine::Native => checks.extend(production::checks(Path::new("/"))),
    }
    checks
}

fn engine<D: Default, G: Default, A: Default>(home: &Home, config: &Configuration<D, G, A>) -> (Engine, Check) {
    match engine::Facts::gather(home, config.host.engine).reason_to_emulate() {
        Ok(None) => (Engine::Native, Check::good("engine", "native, provided that a trial guest boots at `up`")),
        Ok(Some(reason)) => {
            let text = format!("emulated, which is slow and no security boundary, because {reason}");
            (Engine::Emulated, Check::warning("engine", text))
        }
        Err(error) => (Engine::Native, Check::fault("engine", error.to_string())),
    }
}

fn programs(engine: Engine, downloads_firecracker: bool) -> Check {
    let mut tools = vec![tool::MMDEBSTRAP, tool::SQFSTAR, tool::XZ, tool::GZIP, tool::LDD];
    if downloads_firecracker {
        tools.push(tool::CURL);
    }
    match engine {
        Engine::Emulated if downloads_firecracker => tools.extend([emulated::QEMU, tool::PIP, tool::UNZIP]),
        Engine::Emulated => tools.push(emulated::QEMU),
        Engine::Native => tools.extend([
            Tool { program: "mkfs.ext4", package: "e2fsprogs" },
            Tool { program: "mkfs.xfs", package: "xfsprogs" },
        ]),
    }
    programs_among(&tools)
}

fn programs_among(tools: &[Tool]) -> Check {
    let missing = tools.iter().filter(|tool| tool.find().is_err());
    let (names, packages): (Vec<_>, Vec<_>) = missing.map(|tool| (tool.program, tool.package)).unzip();
    if names.is_empty() {
        return Check::good("programs", tools.iter().map(|tool| tool.program).collect::<Vec<_>>().join(", "));
    }
    Check::fault("programs", format!("missing {}; run `apt-get install {}`", names.join(", "), packages.join(" ")))
}

fn vmm<D: Default, G: Default, A: Default>(
    config: &Configuration<D, G, A>,
    cache: &Cache,
    sources: Sources,
    engine: Engine,
) -> Check {
    const SUBJECT: &str = "firecracker";
    let release = firecracker::RELEASE;
    match &config.host.firecracker_dir {
        Some(folder) => {
            let version = firecracker::check_folder(folder);
            Check::of(SUBJECT, version.map(|version| format!("{version}, from {}", folder.display())))
        }
        None if sources == Sources::Fallback => {
            let fix = format!("Unset SANDTREE_SOURCES to get {release} from its makers.");
            Check::warning(SUBJECT, format!("{} {fix}", firecracker::WHEEL_WARNING))
        }
        None if firecracker::has_release(cache) => Check::good(SUBJECT, format!("{release}, checked and cached")),
        None if firecracker::has_wheel(cache) && engine == Engine::Emulated => {
            let fix = format!("The next `up` tries again to get {release} from its makers.");
            Check::warning(SUBJECT, format!("{} {fix}", firecracker::WHEEL_WARNING))
        }
        None => Check::good(SUBJECT, format!("`up` will download {release}")),
    }
}

fn guest_kernel(own: Option<&Path>) -> Check {
    let Some(path) = own else { return Check::good("kernel", "Debian 13's cloud kernel") };
    match fs::read(path).map_err(Into::into).and_then(kernel::extract) {
        Ok(_) => Check::good("kernel", path.display().to_string()),
        Err(error) => Check::fault("kernel", format!("{}: {error:#}; correct `kernel` in config.toml", path.display())),
    }
}

/// mmdebstrap needs Debian's keys, and to be root or to seem so.
fn image_building() -> Check {
    const SUBJECT: &str = "images";
    if !Path::new("/usr/share/keyrings/debian-archive-keyring.gpg").exists() {
        return Check::fault(SUBJECT, "Debian's keys are missing; run `apt-get install debian-archive-keyring`");
    }
    if geteuid().is_root() {
        return Check::good(SUBJECT, "built as root");
    }
    let uid = geteuid().to_string();
    let name = User::from_uid(geteuid()).ok().flatten().map_or(uid.clone(), |user| user.name);
    let lists = |file| {
        let ranges = fs::read_to_string(file).unwrap_or_default();
        ranges.lines().filter_map(|line| line.split(':').next()).any(|owner| owner == name || owner == uid)
    };
    let can_unshare = || -> Result<_> {
        let mut unshare = Tool { program: "unshare", package: "util-linux" }.command()?;
        unshare.args(["--user", "--map-root-user", "true"]);
        tool::output(unshare)
    };
    let fix = if (Tool { program: "newuidmap", package: "uidmap" }).find().is_err() {
        "run `apt-get install uidmap`".to_owned()
    } else if !lists("/etc/subuid") || !lists("/etc/subgid") {
        format!(
            "give {name} 65,536 unused ids, with `usermod --add-subuids FIRST-LAST --add-subgids FIRST-LAST {name}`"
        )
    } else if can_unshare().is_err() {
        "this machine restricts them; if the build fails, run `up` as root or give it --rootfs".to_owned()
    } else {
        return Check::good(SUBJECT, "built without root, in a user namespace");
    };
    Check::warning(SUBJECT, format!("building without root needs user namespaces: {fix}"))
}

fn folder(subject: &'static str, path: &Path, variable: &str, holds_jails: bool) -> Check {
    let fault = |text: &str| Check::fault(subject, format!("{} {text}; set {variable} to another", path.display()));
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
    let Ok(file_system) = statfs::statfs(existing) else { return fault("can't be read") };
    let free_gib = file_system.blocks_available().saturating_mul(file_system.block_size().unsigned_abs()) >> 30;
    if !existing.is_dir() || access(existing, AccessFlags::W_OK).is_err() {
        fault("is not a folder that you can write to")
    } else if file_system.flags().contains(FsFlags::ST_NOEXEC) && (holds_jails || subject == "cache") {
        fault("is on a file system that is mounted noexec")
    } else if free_gib < WANTED_FREE_GIB {
        Check::warning(subject, format!("{} has under {WANTED_FREE_GIB} GiB free; make room", path.display()))
    } else {
        Check::good(subject, format!("{}, with {free_gib} GiB free", path.display()))
    }
}

fn memory(wanted_mib: u32) -> Check {
    let total_mib = nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total() >> 20);
    let text = format!("the emulated host may take {wanted_mib} of this machine's {total_mib} MiB");
    if total_mib < u64::from(wanted_mib) + 1024 {
        return Check::warning("memory", format!("{text}; lower memory_mib under [emulated] in config.toml"));
    }
    Check::good("memory", text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_programs_get_one_command_that_installs_them_all() {
        let tool = |program, package| Tool { program, package };
        let check = programs_among(&[tool("no-a", "a"), tool("sh", "dash"), tool("no-b", "b")]);
        assert_eq!((check.verdict, &*check.text), (Verdict::Fault, "missing no-a, no-b; run `apt-get install a b`"));
    }

    #[test]
    fn a_home_need_not_exist_yet_but_cannot_be_under_a_file() {
        let parent = tempfile::tempdir().unwrap();
        fs::write(parent.path().join("file"), "").unwrap();
        assert_ne!(folder("home", &parent.path().join("new/home"), "X", false).verdict, Verdict::Fault);
        assert_eq!(folder("home", &parent.path().join("file/home"), "X", false).verdict, Verdict::Fault);
    }
}
