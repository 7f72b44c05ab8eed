//! What a machine needs to run the daemon. `sandtree doctor` prints every check, and a start stops at any fault.

mod downloads;
mod folders;
mod kernel;
mod qemu;
mod startup;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use downloads::Downloads;
use folders::{Contents, folder};
use qemu::delivers_interrupts_twice;
use sandtree_home::{Engine, Home};
use sandtree_image::{
    Cache, Debian, Quiet, Sources, firecracker,
    tool::{self, Tool},
};
pub use startup::{all, require};

use crate::{
    config::HostSettings,
    engine::{self, QEMU},
    plan::{self, Plan},
    ports,
};

pub const SHARED_KERNEL: &str =
    "Sandboxes share this machine's kernel, as Docker's containers do: a fault in the kernel can let one out.";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    Good,
    /// Sandtree runs, but worse than it could.
    Warning,
    Fault,
}

/// One finding. Unless it is good, its text says how to fix it.
#[derive(Debug, Clone)]
pub struct Check {
    pub subject: &'static str,
    pub severity: Severity,
    pub text: String,
}

impl Check {
    pub fn good(subject: &'static str, text: impl Into<String>) -> Self {
        Self { subject, severity: Severity::Good, text: text.into() }
    }

    pub fn warning(subject: &'static str, text: impl Into<String>) -> Self {
        Self { subject, severity: Severity::Warning, text: text.into() }
    }

    pub fn fault(subject: &'static str, text: impl Into<String>) -> Self {
        Self { subject, severity: Severity::Fault, text: text.into() }
    }

    pub fn of(subject: &'static str, result: Result<String>) -> Self {
        result.map_or_else(|error| Self::fault(subject, format!("{error:#}")), |text| Self::good(subject, text))
    }
}

/// The machine, as the next start would find it.
pub struct Preflight<'a> {
    /// The one that `up` would choose.
    pub engine: Engine,
    choice: Check,
    home: &'a Home,
    settings: &'a HostSettings,
    cache: &'a Cache,
    sources: Sources,
    downloads: Downloads,
}

impl<'a> Preflight<'a> {
    pub fn new(home: &'a Home, settings: &'a HostSettings, cache: &'a Cache, sources: Sources) -> Self {
        let conditions = engine::Conditions::gather(home, settings.engine);
        let (engine, choice) = match conditions.choose() {
            Ok((Engine::Native, _)) => (Engine::Native, Check::good("engine", "native")),
            Ok((Engine::Container, reason)) => {
                (Engine::Container, Check::warning("engine", format!("container, because {reason}\n{SHARED_KERNEL}")))
            }
            Ok((Engine::Emulated, reason)) => {
                let mut text = format!("emulated, which is slow and no security boundary, because {reason}");
                text.extend(engine::offer_to_move(home, settings).map(|advice| format!("\n{advice}")));
                (Engine::Emulated, Check::warning("engine", text))
            }
            Err(error) => {
                (settings.engine.engine().unwrap_or(home.local_engine()), Check::fault("engine", error.to_string()))
            }
        };
        let downloads = Downloads::needed(home, settings, engine, cache, sources);
        Self { engine, choice, home, settings, cache, sources, downloads }
    }

    /// These are quick, and use no network.
    pub fn checks(&self) -> Vec<Check> {
        let home = self.home;
        let mut checks = vec![
            self.choice.clone(),
            self.programs(),
            Check::of("guest agent", plan::guest_agent().map(|path| path.display().to_string())),
            match home.check() {
                Ok(()) => folder("home", home.root(), "SANDTREE_HOME", Contents::Data),
                Err(error) => Check::fault("home", format!("{error:#}")),
            },
        ];
        if self.engine != Engine::Container {
            checks.extend([self.firecracker(), guest_kernel(self.settings.kernel.as_deref())]);
        }
        checks.extend(self.downloads.checks(self.cache));
        if home.running().is_none() {
            checks
                .push(Check::of("port", ports::for_daemon(home, self.settings).map(|port| format!("{port} is free"))));
        }
        match self.engine {
            Engine::Native => checks.extend(kernel::for_firecracker(Path::new("/"))),
            Engine::Container => checks.extend(kernel::for_containers(Path::new("/"))),
            Engine::Emulated if self.settings.listen.is_ipv6() => {
                checks.push(Check::fault("listen", "the emulated host needs an IPv4 address; correct config.toml"));
            }
            Engine::Emulated => {}
        }
        checks
    }

    /// These run VMs and use the network, and so take seconds. A start finds the same faults by failing.
    pub fn trials(&self) -> Vec<Check> {
        let mut checks = self.downloads.trials(self.cache);
        match self.engine {
            Engine::Emulated => checks.push(emulator()),
            Engine::Native if self.choice.severity == Severity::Good => checks.extend(self.trial_guest()),
            Engine::Native | Engine::Container => {}
        }
        checks
    }

    /// The first line of `firecracker --version`, if Firecracker is here already.
    pub fn firecracker_version(&self) -> Option<Result<String>> {
        self.firecracker_dir().map(|folder| firecracker::check_folder(&folder))
    }

    fn firecracker_dir(&self) -> Option<PathBuf> {
        self.settings.firecracker_dir.clone().or_else(|| firecracker::cached(self.cache, self.sources))
    }

    fn programs(&self) -> Check {
        let mut tools = vec![tool::LDD];
        match self.engine {
            Engine::Emulated => tools.push(QEMU),
            Engine::Native | Engine::Container => tools.extend([
                Tool { program: "mkfs.ext4", package: "e2fsprogs" },
                Tool { program: "mkfs.xfs", package: "xfsprogs" },
            ]),
        }
        programs_among("programs", &tools)
    }

    fn firecracker(&self) -> Check {
        const SUBJECT: &str = "firecracker";
        let folder = self.firecracker_dir();
        if folder.as_deref().map_or(self.sources == Sources::Fallback, firecracker::is_from_wheel) {
            return Check::warning(SUBJECT, firecracker::WHEEL_WARNING);
        }
        match folder {
            Some(folder) => {
                let version = firecracker::check_folder(&folder);
                Check::of(SUBJECT, version.map(|version| format!("{version}, from {}", folder.display())))
            }
            None => Check::good(SUBJECT, format!("`up` will download {}", firecracker::RELEASE)),
        }
    }

    /// `None` until the kernel and Firecracker are here.
    fn trial_guest(&self) -> Option<Check> {
        self.firecracker_dir().and(Debian::cached(self.cache))?;
        let plan = Plan::gather(Engine::Native, String::new(), self.settings, self.cache, &Quiet);
        Some(match plan.and_then(|plan| plan.boot_trial_guest(self.cache, &Quiet)) {
            Ok(()) => Check::good("trial guest", "booted on this machine's KVM"),
            Err(error) => {
                let fix = "If this machine is a VM, turn on nested virtualisation for it.";
                let text = format!("did not boot on this machine's KVM. {fix}\n{error:#}");
                let instead = engine::Conditions::gather(self.home, self.settings.engine).without_kvm(String::new());
                if instead.is_ok_and(|(engine, _)| engine == Engine::Container || QEMU.find().is_ok()) {
                    Check::warning("trial guest", text)
                } else {
                    Check::fault("trial guest", text)
                }
            }
        })
    }
}

fn programs_among(subject: &'static str, tools: &[Tool]) -> Check {
    let missing = tools.iter().filter(|tool| tool.find().is_err());
    let (names, packages): (Vec<_>, Vec<_>) = missing.map(|tool| (tool.program, tool.package)).unzip();
    if names.is_empty() {
        return Check::good(subject, tools.iter().map(|tool| tool.program).collect::<Vec<_>>().join(", "));
    }
    let (names, packages) = (names.join(", "), packages.join(" "));
    Check::fault(subject, format!("missing {names}; run `sudo apt-get install {packages}`"))
}

fn guest_kernel(own: Option<&Path>) -> Check {
    let Some(path) = own else { return Check::good("kernel", "Debian 13's cloud kernel") };
    match fs::read(path).map_err(Into::into).and_then(sandtree_image::kernel::extract) {
        Ok(_) => Check::good("kernel", path.display().to_string()),
        Err(error) => Check::fault("kernel", format!("{}: {error:#}; correct `kernel` in config.toml", path.display())),
    }
}

fn emulator() -> Check {
    const SUBJECT: &str = "QEMU";
    match QEMU.find().and_then(|qemu| Ok((delivers_interrupts_twice(&qemu)?, qemu))) {
        Ok((false, qemu)) => Check::good(SUBJECT, format!("{} delivers each interrupt once", qemu.display())),
        Ok((true, qemu)) => Check::warning(
            SUBJECT,
            format!(
                "{} can deliver an interrupt twice, which now and then freezes a sandbox. In Sandtree's source, \
                 `export PATH=$(scripts/qemu.sh):$PATH` builds and selects one that doesn't; then run `down` and `up`",
                qemu.display()
            ),
        ),
        Err(error) => Check::fault(SUBJECT, format!("{error:#}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_programs_get_one_command_that_installs_them_all() {
        let tool = |program, package| Tool { program, package };
        let check = programs_among("programs", &[tool("no-a", "a"), tool("sh", "dash"), tool("no-b", "b")]);
        assert_eq!(
            (check.severity, &*check.text),
            (Severity::Fault, "missing no-a, no-b; run `sudo apt-get install a b`")
        );
    }
}
