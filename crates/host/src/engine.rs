//! Chooses between this machine's KVM and the emulated host, and gathers what the choice needs.

use std::{env, fmt, fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sandtree_image::{Cache, Debian, Report, Runtime, Sources, firecracker};

use crate::{EngineChoice, Home, HostSettings, emulated, trial};

pub(crate) const NO_VIRTUALISATION: &str = "the CPU shows no hardware virtualisation (no vmx or svm in /proc/cpuinfo)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Native,
    Emulated,
}

impl fmt::Display for Engine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Native => "native",
            Self::Emulated => "emulated",
        })
    }
}

/// What can be known without booting anything.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts {
    pub choice: EngineChoice,
    pub cpu_virtualises: bool,
    pub has_kvm: bool,
    pub root: bool,
    /// The engine whose state the home holds already.
    pub state: Option<Engine>,
}

impl Facts {
    pub fn gather(home: &Home, choice: EngineChoice) -> Self {
        let native_state = home.data_dir().exists().then_some(Engine::Native);
        Self {
            choice,
            cpu_virtualises: cpu_virtualises(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()),
            has_kvm: fs::exists("/dev/kvm").unwrap_or(false),
            root: nix::unistd::geteuid().is_root(),
            state: native_state.or(home.state_disk().exists().then_some(Engine::Emulated)),
        }
    }

    /// Why the emulated host is to be used, or `None` if a native trial is next.
    pub fn reason_to_emulate(self) -> Result<Option<String>> {
        ensure!(env::consts::ARCH == "x86_64", "Sandtree runs VMs only on x86-64");
        let obstacle = match self {
            Self { choice: EngineChoice::Emulated, .. } => return Ok(Some("config.toml asks for it".into())),
            Self { cpu_virtualises: false, .. } => NO_VIRTUALISATION.into(),
            Self { choice: EngineChoice::Auto, state: Some(Engine::Emulated), .. } => {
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
            self.state != Some(Engine::Native),
            "this home's state is the native engine's, but {obstacle}. To emulate, use a new home"
        );
        Ok(obstacle)
    }
}

/// For somebody who gets the emulated host only because they are not root.
pub fn advice_on_kvm(home: &Home, settings: &HostSettings) -> Option<String> {
    let program = env::current_exe().ok().filter(|_| Facts::gather(home, settings.engine).lacks_only_root())?;
    Some(format!(
        "This machine has KVM, which only root can use for sandboxes. On it they are ten to fifty times faster, have \
         a network, and are a security boundary. To get that, stop any emulated daemon with `sandtree down`, and run:\n    \
         sudo '{}' up",
        program.display().to_string().replace('\'', r"'\''")
    ))
}

fn cpu_virtualises(cpuinfo: &str) -> bool {
    let mut flags = cpuinfo.lines().filter(|line| line.starts_with("flags")).flat_map(str::split_whitespace);
    flags.any(|flag| flag == "vmx" || flag == "svm")
}

/// An engine that can run here, with everything fetched.
pub struct Plan {
    pub engine: Engine,
    /// Completes "because".
    pub reason: String,
    pub runtime: Runtime,
    pub(crate) debian: Debian,
    pub(crate) firecracker_dir: PathBuf,
}

impl Plan {
    pub fn make(home: &Home, settings: &HostSettings, cache: &Cache, report: &dyn Report) -> Result<Self> {
        let facts = Facts::gather(home, settings.engine);
        let gather = |engine, reason| Self::gather(engine, reason, settings, cache, report);
        if let Some(reason) = facts.reason_to_emulate()? {
            return gather(Engine::Emulated, reason);
        }
        let plan = gather(Engine::Native, "a trial guest booted on this machine's KVM".into())?;
        report.step("Booting a trial guest");
        match trial::boot(&plan) {
            Ok(()) => Ok(plan),
            Err(error) => {
                let reason = facts.fall_back(format!("a trial guest did not boot: {error:#}"))?;
                gather(Engine::Emulated, reason.clone()).context(reason)
            }
        }
    }

    pub(crate) fn gather(
        engine: Engine,
        reason: String,
        settings: &HostSettings,
        cache: &Cache,
        report: &dyn Report,
    ) -> Result<Self> {
        let emulated = engine == Engine::Emulated;
        if emulated {
            emulated::QEMU.find()?;
        }
        let firecracker_dir = settings.firecracker(cache, emulated, report)?;
        let debian = Debian::fetch(cache, report)?;
        let runtime = Runtime::assemble(&debian, &firecracker_dir, settings.kernel.as_deref(), &agent()?, emulated)?;
        Ok(Self { engine, reason, runtime, debian, firecracker_dir })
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
pub(crate) fn agent() -> Result<PathBuf> {
    let agent = env::current_exe().context("can't find this program's own file")?.with_file_name("sandtree-guest");
    ensure!(agent.is_file(), "{} is missing; install it beside `sandtree`, as `cargo install` does", agent.display());
    Ok(agent)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABLE: Facts =
        Facts { choice: EngineChoice::Auto, cpu_virtualises: true, has_kvm: true, root: true, state: None };

    #[test]
    fn only_the_flags_line_counts() {
        assert!(cpu_virtualises("model name\t: x\nflags\t\t: fpu svm sse\n"));
        assert!(!cpu_virtualises("model name\t: vmx\nflags\t\t: fpu svm_lock\nvmx flags\t: ept\n"));
    }

    #[test]
    fn each_obstacle_is_a_reason_to_emulate_unless_native_is_required() {
        assert_eq!(ABLE.reason_to_emulate().unwrap(), None);
        for (facts, word) in [
            (Facts { cpu_virtualises: false, ..ABLE }, "vmx"),
            (Facts { has_kvm: false, ..ABLE }, "modprobe"),
            (Facts { root: false, ..ABLE }, "sudo"),
        ] {
            assert!(facts.reason_to_emulate().unwrap().unwrap().contains(word));
            for required in
                [Facts { choice: EngineChoice::Native, ..facts }, Facts { state: Some(Engine::Native), ..facts }]
            {
                assert!(required.reason_to_emulate().unwrap_err().to_string().contains(word));
            }
        }
    }

    #[test]
    fn a_user_who_could_have_kvm_is_told_at_every_start() {
        let user = Facts { root: false, ..ABLE };
        assert!(user.lacks_only_root() && Facts { state: Some(Engine::Emulated), ..user }.lacks_only_root());
        for other in [ABLE, Facts { has_kvm: false, ..user }, Facts { choice: EngineChoice::Emulated, ..user }] {
            assert!(!other.lacks_only_root());
        }
    }

    #[test]
    fn a_home_stays_with_its_state_unless_told_otherwise() {
        let emulated = Facts { state: Some(Engine::Emulated), ..ABLE };
        assert!(emulated.reason_to_emulate().unwrap().is_some());
        assert!(Facts { choice: EngineChoice::Native, ..emulated }.reason_to_emulate().unwrap().is_none());
    }
}
