//! The one list of what a start needs. `doctor` prints it, and `up` and `serve` stop at its faults.

use anyhow::{Result, ensure};
use sandtree_home::{Engine, Home};
use sandtree_image::{Cache, Sources};

use super::{Check, Contents, Preflight, Severity, folder};
use crate::{
    config::{Configuration, EngineChoice},
    sidecars::{agent, front},
    system,
};

/// What the emulated host leaves for the rest of this machine.
const SPARE_MIB: u32 = 1024;

pub fn all(home: &Home, config: &Configuration, preflight: &Preflight) -> Vec<Check> {
    let mut checks = preflight.checks();
    if preflight.engine != Engine::Container
        && let Some(Ok(version)) = preflight.firecracker_version()
        && let Err(error) = config.daemon.check_firecracker(&version)
    {
        checks.push(Check::fault("firecracker", error.to_string()));
    }
    checks.extend(system::second_home(home).map(|text| Check::warning("home", text)));
    checks.push(memory(config, preflight.engine));
    if preflight.engine != Engine::Emulated && nix::unistd::geteuid().is_root() {
        checks.push(storage(home, config));
    }
    if home.running().is_none() {
        let services = front::check_ports(home, config).and_then(|()| agent::check_models(home, config));
        checks.push(Check::of("services", services.map(|()| "the gateway and the agent can start".into())));
    }
    checks
}

/// Fails with every fault that `doctor` would print. Returns the engine that a start tries first.
pub fn require(home: &Home, config: &Configuration, cache: &Cache) -> Result<Engine> {
    let preflight = Preflight::new(home, &config.host, cache, Sources::from_env()?);
    let checks = all(home, config, &preflight);
    let faults = checks.iter().filter(|check| check.severity == Severity::Fault);
    let lines: String = faults.map(|check| format!("\n  {}: {}", check.subject, check.text)).collect();
    let may_emulate =
        preflight.engine == Engine::Native && config.host.engine == EngineChoice::Auto && !home.has_state();
    let or_else = if may_emulate { "\nTo do without KVM, run `sandtree up --engine container`." } else { "" };
    ensure!(lines.is_empty(), "can't start the daemon:{lines}{or_else}");
    Ok(preflight.engine)
}

fn memory(config: &Configuration, engine: Engine) -> Check {
    let total_bytes = nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total());
    let total_mib = u32::try_from(total_bytes >> 20).unwrap_or(u32::MAX);
    let host_mib = if engine == Engine::Emulated { config.emulated.memory_mib } else { total_mib };
    if let Err(error) = config.daemon.check_memory(host_mib) {
        return Check::fault("memory", format!("{error:#}"));
    }
    let text = format!("sandboxes share {host_mib} of this machine's {total_mib} MiB");
    if engine == Engine::Emulated && total_mib < host_mib + SPARE_MIB {
        return Check::warning("memory", format!("{text}; lower memory_mib under [emulated] in config.toml"));
    }
    Check::good("memory", text)
}

fn storage(home: &Home, config: &Configuration) -> Check {
    let data_dir = home.data_dir();
    match config.daemon.check_storage(&data_dir) {
        // The pool is mounted with options of its own.
        Ok(true) => Check::good("storage", format!("an XFS pool in {}", data_dir.display())),
        Ok(false) => folder("storage", &data_dir, "SANDTREE_HOME", Contents::Jails),
        Err(error) => Check::fault("storage", format!("{error:#}")),
    }
}
