//! Chooses between this machine's KVM and the emulated host, and gathers what the choice needs.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use procfs::{CpuInfo, Current};
use sandtree_home::{Engine, Home};
use sandtree_image::{Cache, Debian, Report, Runtime, Sources, firecracker, tool::Tool};

use crate::{
    config::{EngineChoice, HostSettings},
    trial,
};

pub const QEMU: Tool = Tool { program: "qemu-system-x86_64", package: "qemu-system-x86" };
const NO_VIRTUALISATION: &str = "the CPU shows no hardware virtualisation (no vmx or svm in /proc/cpuinfo)";

/// What can be known without booting anything.
#[derive(Debug, Clone, Copy)]
pub struct Conditions {
    pub choice: EngineChoice,
    pub cpu_virtualises: bool,
    pub has_kvm: bool,
    pub root: bool,
    /// The engine whose state the home holds already.
    pub stored_by: Option<Engine>,
}

impl Conditions {
    pub fn gather(home: &Home, choice: EngineChoice) -> Self {
        let native_state = home.data_dir().exists().then_some(Engine::Native);
        Self {
            choice,
            cpu_virtualises: CpuInfo::current().is_ok_and(|cpus| cpu_virtualises(&cpus)),
            has_kvm: fs::exists("/dev/kvm").unwrap_or(false),
            root: nix::unistd::geteuid().is_root(),
            stored_by: native_state.or(home.state_disk().exists().then_some(Engine::Emulated)),
        }
    }

    /// Why the emulated host is to be used, or `None` if a native trial is next.
    pub fn reason_to_emulate(self) -> Result<Option<String>> {
        ensure!(env::consts::ARCH == "x86_64", "Sandtree runs VMs only on x86-64");
        let obstacle = match self {
            Self { choice: EngineChoice::Emulated, .. } => return Ok(Some("config.toml asks for it".into())),
            Self { cpu_virtualises: false, .. } => NO_VIRTUALISATION.into(),
            Self { choice: EngineChoice::Auto, stored_by: Some(Engine::Emulated), .. } => {
                "this home's state is in the emulated host; use a new home for the native engine".into()
            }
            Self { has_kvm: false, .. } => {
                "there is no /dev/kvm (run `sudo modprobe kvm_intel` or `sudo modprobe kvm_amd`)".into()
            }
            Self { root: false, .. } => "the native engine needs root (use sudo)".into(),
            _ => return Ok(None),
        };
        self.fall_back(obstacle).map(Some)
    }

    fn lacks_only_root(self) -> bool {
        self.choice == EngineChoice::Auto && self.cpu_virtualises && self.has_kvm && !self.root
    }

    fn fall_back(self, obstacle: String) -> Result<String> {
        if self.choice == EngineChoice::Native {
            bail!("can't use the native engine: {obstacle}");
        }
        // The emulated host would come up empty, as if everything had been lost.
        ensure!(
            self.stored_by != Some(Engine::Native),
            "this home's state is the native engine's, but {obstacle}. To emulate, use a new home"
        );
        Ok(obstacle)
    }
}

/// For somebody who gets the emulated host only because they are not root.
pub fn advice_on_kvm(home: &Home, settings: &HostSettings) -> Option<String> {
    let program = env::current_exe().ok().filter(|_| Conditions::gather(home, settings.engine).lacks_only_root())?;
    Some(format!(
        "This machine has KVM, which only root can use for sandboxes. On it they are ten to fifty times faster, have \
         a network, and are a security boundary. To get that, stop any emulated daemon with `sandtree down`, and run:\n    \
         sudo '{}' up",
        program.display().to_string().replace('\'', r"'\''")
    ))
}

fn cpu_virtualises(cpus: &CpuInfo) -> bool {
    cpus.flags(0).unwrap_or_default().iter().any(|flag| ["vmx", "svm"].contains(flag))
}

/// An engine that can run here, with everything fetched.
pub struct Plan {
    pub engine: Engine,
    /// Completes "because".
    pub reason: String,
    pub runtime: Runtime,
    pub debian: Debian,
    firecracker_dir: PathBuf,
}

impl Plan {
    pub fn make(home: &Home, settings: &HostSettings, cache: &Cache, report: &dyn Report) -> Result<Self> {
        let conditions = Conditions::gather(home, settings.engine);
        let gather = |engine, reason| Self::gather(engine, reason, settings, cache, report);
        if let Some(reason) = conditions.reason_to_emulate()? {
            return gather(Engine::Emulated, reason);
        }
        let plan = gather(Engine::Native, "a trial guest booted on this machine's KVM".into())?;
        report.step("Booting a trial guest");
        match plan.boot_trial_guest() {
            Ok(()) => Ok(plan),
            Err(error) => {
                let reason = conditions.fall_back(format!("a trial guest did not boot: {error:#}"))?;
                gather(Engine::Emulated, reason.clone()).context(reason)
            }
        }
    }

    pub fn gather(
        engine: Engine,
        reason: String,
        settings: &HostSettings,
        cache: &Cache,
        report: &dyn Report,
    ) -> Result<Self> {
        let emulated = engine == Engine::Emulated;
        if emulated {
            QEMU.find()?;
        }
        let firecracker_dir = settings.firecracker(cache, emulated, report)?;
        let debian = Debian::fetch(cache, report)?;
        let runtime =
            Runtime::assemble(&debian, &firecracker_dir, settings.kernel.as_deref(), &guest_agent()?, emulated)?;
        Ok(Self { engine, reason, runtime, debian, firecracker_dir })
    }

    pub fn boot_trial_guest(&self) -> Result<()> {
        trial::boot(&self.runtime, &self.debian, &self.firecracker_dir)
    }
}

impl HostSettings {
    /// The folder with `firecracker` and `jailer`. `may_fall_back` is as for [`firecracker::fetch`].
    pub fn firecracker(&self, cache: &Cache, may_fall_back: bool, report: &dyn Report) -> Result<PathBuf> {
        let folder = match &self.firecracker_dir {
            Some(folder) => {
                report.note(&format!("Using {} from {}.", firecracker::check_folder(folder)?, folder.display()));
                folder.clone()
            }
            None => firecracker::fetch(cache, Sources::from_env()?, may_fall_back, report)?,
        };
        if firecracker::is_from_wheel(&folder) {
            report.note(firecracker::WHEEL_WARNING);
        }
        Ok(folder)
    }
}

/// The guest agent, which is installed beside this program.
pub fn guest_agent() -> Result<PathBuf> {
    let agent = env::current_exe().context("can't find this program's own file")?.with_file_name("sandtree-guest");
    ensure!(agent.is_file(), "{} is missing; install it beside `sandtree`, as `cargo install` does", agent.display());
    Ok(agent)
}

#[cfg(test)]
mod tests {
    use procfs::FromRead;

    use super::*;

    const NATIVE_READY: Conditions =
        Conditions { choice: EngineChoice::Auto, cpu_virtualises: true, has_kvm: true, root: true, stored_by: None };

    #[test]
    fn only_the_flags_line_counts() {
        let virtualises =
            |text| cpu_virtualises(&CpuInfo::from_read(format!("processor\t: 0\n{text}").as_bytes()).unwrap());
        assert!(virtualises("model name\t: x\nflags\t\t: fpu svm sse\n"));
        assert!(!virtualises("model name\t: vmx\nflags\t\t: fpu svm_lock\nvmx flags\t: ept\n"));
    }

    #[test]
    fn each_obstacle_is_a_reason_to_emulate_unless_native_is_required() {
        assert_eq!(NATIVE_READY.reason_to_emulate().unwrap(), None);
        for (conditions, word) in [
            (Conditions { cpu_virtualises: false, ..NATIVE_READY }, "vmx"),
            (Conditions { has_kvm: false, ..NATIVE_READY }, "modprobe"),
            (Conditions { root: false, ..NATIVE_READY }, "sudo"),
        ] {
            assert!(conditions.reason_to_emulate().unwrap().unwrap().contains(word));
            for required in [
                Conditions { choice: EngineChoice::Native, ..conditions },
                Conditions { stored_by: Some(Engine::Native), ..conditions },
            ] {
                assert!(required.reason_to_emulate().unwrap_err().to_string().contains(word));
            }
        }
    }

    #[test]
    fn a_user_who_could_have_kvm_is_told_at_every_start() {
        let user = Conditions { root: false, ..NATIVE_READY };
        assert!(user.lacks_only_root() && Conditions { stored_by: Some(Engine::Emulated), ..user }.lacks_only_root());
        for other in
            [NATIVE_READY, Conditions { has_kvm: false, ..user }, Conditions { choice: EngineChoice::Emulated, ..user }]
        {
            assert!(!other.lacks_only_root());
        }
    }

    #[test]
    fn a_home_stays_with_its_state_by_default() {
        let emulated = Conditions { stored_by: Some(Engine::Emulated), ..NATIVE_READY };
        assert!(emulated.reason_to_emulate().unwrap().is_some());
        assert!(Conditions { choice: EngineChoice::Native, ..emulated }.reason_to_emulate().unwrap().is_none());
    }
}
