//! Gathers what an engine needs.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, ensure};
use sandtree_daemon::BackendKind;
use sandtree_home::{Engine, Home};
use sandtree_image::{Cache, ContainerTools, Debian, Report, Runtime, Sources, firecracker};

use crate::{
    config::HostSettings,
    engine::{Conditions, QEMU},
    trial,
};

/// An engine that can run here, with everything fetched.
pub struct Plan {
    pub engine: Engine,
    /// Completes "because".
    pub reason: String,
    pub backend: BackendKind,
    pub runtime: Runtime,
}

impl Plan {
    pub fn make(home: &Home, settings: &HostSettings, cache: &Cache, report: &dyn Report) -> Result<Self> {
        let conditions = Conditions::gather(home, settings.engine);
        let gather = |(engine, reason)| Self::gather(engine, reason, settings, cache, report);
        let plan = gather(conditions.choose()?)?;
        if plan.engine != Engine::Native {
            return Ok(plan);
        }
        report.step("Booting a trial guest");
        match plan.boot_trial_guest(cache, report) {
            Ok(()) => Ok(plan),
            Err(error) => {
                let (engine, reason) = conditions.without_kvm(format!("a trial guest did not boot: {error:#}"))?;
                gather((engine, reason.clone())).context(reason)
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
        // Tests that could hurt a host run the container engine in an emulated one.
        if engine == Engine::Container || emulated && env::var_os("SANDTREE_EMULATED_CONTAINERS").is_some() {
            let tools = ContainerTools::fetch(cache, Sources::from_env()?, report)?;
            let runtime = Runtime::for_containers(&tools, &guest_agent()?)?;
            return Ok(Self { engine, reason, backend: BackendKind::Container, runtime });
        }
        let (firecracker_dir, debian) = (settings.firecracker(cache, emulated, report)?, Debian::fetch(cache, report)?);
        let runtime =
            Runtime::assemble(&debian, &firecracker_dir, settings.kernel.as_deref(), &guest_agent()?, emulated)?;
        Ok(Self { engine, reason, backend: BackendKind::Firecracker, runtime })
    }

    pub fn boot_trial_guest(&self, cache: &Cache, report: &dyn Report) -> Result<()> {
        trial::boot(&self.runtime, &Debian::fetch(cache, report)?)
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
