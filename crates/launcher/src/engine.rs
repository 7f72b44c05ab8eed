//! Chooses between this machine's KVM, containers on its kernel, and the emulated host.

use std::{env, fs, path::Path};

use anyhow::{Result, bail, ensure};
use procfs::{CpuInfo, Current, KernelVersion};
use sandtree_daemon::Hierarchies;
use sandtree_home::{Engine, Home};
use sandtree_image::tool::Tool;

use crate::config::{EngineChoice, HostSettings};

pub const QEMU: Tool = Tool { program: "qemu-system-x86_64", package: "qemu-system-x86" };
const NO_VIRTUALISATION: &str = "the CPU shows no hardware virtualisation (no vmx or svm in /proc/cpuinfo)";
const ASKED_FOR: &str = "it was asked for";

/// What can be known without booting anything.
#[derive(Debug, Clone)]
pub struct Conditions {
    pub choice: EngineChoice,
    pub cpu_virtualises: bool,
    pub has_kvm: bool,
    /// Why not even root could run containers here.
    pub container_obstacle: Option<String>,
    pub root: bool,
    /// The engine whose state the home holds already.
    pub stored_by: Option<Engine>,
}

impl Conditions {
    pub fn gather(home: &Home, choice: EngineChoice) -> Self {
        let local = Some(home.local_engine()).filter(|&engine| engine == Engine::Container || home.data_dir().exists());
        Self {
            choice,
            cpu_virtualises: CpuInfo::current().is_ok_and(|cpus| cpu_virtualises(&cpus)),
            has_kvm: fs::exists("/dev/kvm").unwrap_or(false),
            container_obstacle: container_obstacle(),
            root: nix::unistd::geteuid().is_root(),
            stored_by: local.or(home.state_disk().exists().then_some(Engine::Emulated)),
        }
    }

    /// The engine, and what completes "because". The native one has yet to boot a trial guest.
    pub fn choose(&self) -> Result<(Engine, String)> {
        ensure!(env::consts::ARCH == "x86_64", "Sandtree runs sandboxes only on x86-64");
        let obstacle = match (self.choice, self.stored_by) {
            (EngineChoice::Emulated, Some(Engine::Container)) => {
                bail!(
                    "this home's state is the container engine's; use a new home, or remove `engine` from config.toml"
                )
            }
            (EngineChoice::Emulated, _) => return Ok((Engine::Emulated, ASKED_FOR.into())),
            (EngineChoice::Container, Some(Engine::Emulated)) => {
                bail!(
                    "this home's state is in the emulated host; add `--move-from` and the home's folder, or use a new home"
                )
            }
            (EngineChoice::Container, _) => return self.containers(ASKED_FOR),
            (EngineChoice::Auto, Some(Engine::Container)) => {
                return self.containers("this home's state is that engine's");
            }
            (EngineChoice::Auto, Some(Engine::Emulated)) => {
                return Ok((Engine::Emulated, "this home's state is in the emulated host".into()));
            }
            _ if !self.cpu_virtualises => NO_VIRTUALISATION,
            _ if !self.has_kvm => "there is no /dev/kvm (run `sudo modprobe kvm_intel` or `sudo modprobe kvm_amd`)",
            _ if !self.root => "the native engine needs root (use sudo)",
            _ => return Ok((Engine::Native, "a trial guest booted on this machine's KVM".into())),
        };
        self.without_kvm(obstacle.into())
    }

    fn containers(&self, reason: &str) -> Result<(Engine, String)> {
        match self.container_obstacle.as_deref().or((!self.root).then_some("it needs root (use sudo)")) {
            Some(obstacle) => bail!("can't use the container engine: {obstacle}"),
            None => Ok((Engine::Container, reason.into())),
        }
    }

    pub fn without_kvm(&self, obstacle: String) -> Result<(Engine, String)> {
        ensure!(self.choice != EngineChoice::Native, "can't use the native engine: {obstacle}");
        // The emulated host would come up empty, and containers would be a weaker boundary than its users have had.
        ensure!(
            self.stored_by != Some(Engine::Native),
            "this home's state is the native engine's, but {obstacle}. Use a new home, or ask for `--engine container`"
        );
        Ok(match self.containers(&obstacle) {
            Ok(chosen) => chosen,
            Err(error) if self.root => (Engine::Emulated, format!("{obstacle}, and Sandtree {error}")),
            Err(_) => (Engine::Emulated, obstacle),
        })
    }

    /// What root would get in a new home, if that is better than the emulated host and this user has not asked for that.
    fn faster_engine(&self) -> Option<Engine> {
        let (as_root, _) = Self { root: true, stored_by: None, ..self.clone() }.choose().ok()?;
        let is_emulated = self.choose().is_ok_and(|(engine, _)| engine == Engine::Emulated);
        (is_emulated && as_root != Engine::Emulated).then_some(as_root)
    }
}

fn container_obstacle() -> Option<String> {
    if KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(6, 2, 0)) {
        return Some("it needs Linux 6.2 or later".into());
    }
    if !Path::new("/proc/sys/kernel/ns_last_pid").exists() {
        return Some("this kernel is built without CONFIG_CHECKPOINT_RESTORE".into());
    }
    Hierarchies::find().err().map(|error| error.to_string())
}

/// For somebody on the emulated host who could have a faster engine: how to get it, and to take their state along.
pub fn offer_to_move(home: &Home, settings: &HostSettings) -> Option<String> {
    let conditions = Conditions::gather(home, settings.engine);
    let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    let (engine, program) = (conditions.faster_engine()?, quoted(&env::current_exe().ok()?));
    let gain = match engine {
        Engine::Native => {
            "This machine has KVM. On it sandboxes are ten to fifty times faster, and a security boundary."
        }
        _ => "As containers, sandboxes run at this machine's own speed.",
    };
    let command = match conditions.root {
        true => format!("SANDTREE_HOME={} {program}", quoted(home.root())),
        false => format!("sudo {program}"),
    };
    Some(format!(
        "{gain} To move there with your templates and your snapshots' files, run `sandtree down`, and then:\n    \
         {command} up --move-from {}",
        quoted(home.root())
    ))
}

fn cpu_virtualises(cpus: &CpuInfo) -> bool {
    cpus.flags(0).unwrap_or_default().iter().any(|flag| ["vmx", "svm"].contains(flag))
}

#[cfg(test)]
mod tests {
    use procfs::FromRead;

    use super::*;

    const READY: Conditions = Conditions {
        choice: EngineChoice::Auto,
        cpu_virtualises: true,
        has_kvm: true,
        container_obstacle: None,
        root: true,
        stored_by: None,
    };

    #[test]
    fn only_the_flags_line_counts() {
        let virtualises =
            |text| cpu_virtualises(&CpuInfo::from_read(format!("processor\t: 0\n{text}").as_bytes()).unwrap());
        assert!(virtualises("model name\t: x\nflags\t\t: fpu svm sse\n"));
        assert!(!virtualises("model name\t: vmx\nflags\t\t: fpu svm_lock\nvmx flags\t: ept\n"));
    }

    fn engine(conditions: Conditions) -> Engine {
        conditions.choose().unwrap().0
    }

    #[test]
    fn without_kvm_root_gets_containers_and_others_the_emulated_host_unless_native_is_required() {
        assert_eq!(engine(READY), Engine::Native);
        let old_kernel = || Some("old".to_owned());
        for (conditions, expected, word) in [
            (Conditions { cpu_virtualises: false, ..READY }, Engine::Container, "vmx"),
            (Conditions { has_kvm: false, ..READY }, Engine::Container, "modprobe"),
            (Conditions { has_kvm: false, container_obstacle: old_kernel(), ..READY }, Engine::Emulated, "modprobe"),
            (Conditions { has_kvm: false, root: false, ..READY }, Engine::Emulated, "modprobe"),
            (Conditions { root: false, ..READY }, Engine::Emulated, "sudo"),
        ] {
            let (engine, reason) = conditions.choose().unwrap();
            assert!(engine == expected && reason.contains(word), "{conditions:?}: {engine}, {reason}");
            for required in [
                Conditions { choice: EngineChoice::Native, ..conditions.clone() },
                Conditions { stored_by: Some(Engine::Native), ..conditions },
            ] {
                assert!(required.choose().unwrap_err().to_string().contains(word));
            }
        }
    }

    #[test]
    fn containers_that_are_asked_for_are_given_or_refused_with_the_reason() {
        let asked = Conditions { choice: EngineChoice::Container, ..READY };
        assert_eq!(engine(Conditions { stored_by: Some(Engine::Native), ..asked.clone() }), Engine::Container);
        for (conditions, word) in [
            (Conditions { root: false, ..asked.clone() }, "sudo"),
            (Conditions { container_obstacle: Some("old".into()), ..asked.clone() }, "old"),
            (Conditions { stored_by: Some(Engine::Emulated), ..asked }, "--move-from"),
        ] {
            assert!(conditions.choose().unwrap_err().to_string().contains(word));
        }
    }

    #[test]
    fn whoever_is_on_the_emulated_host_by_default_is_offered_a_faster_engine() {
        let user = Conditions { root: false, ..READY };
        assert_eq!(user.faster_engine(), Some(Engine::Native));
        let stored = Conditions { stored_by: Some(Engine::Emulated), has_kvm: false, ..READY };
        assert_eq!(stored.faster_engine(), Some(Engine::Container));
        for other in [
            READY,
            Conditions { container_obstacle: Some("old".into()), ..stored },
            Conditions { choice: EngineChoice::Emulated, ..user },
        ] {
            assert_eq!(other.faster_engine(), None);
        }
    }

    #[test]
    fn a_home_stays_with_its_state_by_default() {
        for stored in [Engine::Native, Engine::Container, Engine::Emulated] {
            assert_eq!(engine(Conditions { stored_by: Some(stored), ..READY }), stored);
            assert_eq!(
                engine(Conditions { stored_by: Some(stored), choice: EngineChoice::Native, ..READY }),
                Engine::Native
            );
        }
    }
}
