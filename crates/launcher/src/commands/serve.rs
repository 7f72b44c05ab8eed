//! `sandtree serve`, as an operator or systemd starts it: the daemon in the foreground.

use anyhow::{Result, bail, ensure};
use sandtree_home::{Engine, Home, HostProcess};
use sandtree_image::Report;
use sd_notify::NotifyState;

use crate::{
    checks,
    config::{Configuration, EngineChoice},
    daemon::wait_until_ready,
    engine::Conditions,
    fingerprint::Fingerprint,
    launch::Launch,
    lock::lock,
    plan::Plan,
    progress::Progress,
    system, template,
};

pub fn run(home: &Home) -> Result<()> {
    let mut config = Configuration::of(home)?;
    let fingerprint = Fingerprint::of(home, &config)?;
    if config.host.engine == EngineChoice::Emulated {
        bail!("`serve` runs no emulated host, and config.toml asks for one; use `sandtree up`");
    }
    // It then fails with what the native engine lacks.
    if Conditions::gather(home, config.host.engine).choose()?.0 == Engine::Emulated {
        config.host.engine = EngineChoice::Native;
    }
    home.create()?;
    let progress = Progress::default();
    let lock = lock(home, &progress)?;
    if home.running().is_some() {
        bail!("a daemon is already running in {}; `sandtree down` stops it", home.root().display());
    }
    let cache = system::cache(home)?;
    checks::require(home, &config, &cache)?;
    let plan = Plan::make(home, &config.host, &cache, &progress)?;
    ensure!(plan.engine != Engine::Emulated, "can't run sandboxes on this machine, because {}", plan.reason);
    progress.note(&format!("Engine: {}, because {}.", plan.engine, plan.reason));
    if plan.engine == Engine::Container {
        progress.note(checks::SHARED_KERNEL);
    }
    let launch = Launch::native(home, &config, &plan)?;
    fingerprint.record(home)?;
    // So that `down` finds it.
    home.record(HostProcess::Daemon, std::process::id())?;
    drop((plan, progress, lock));
    let home = home.clone();
    std::thread::spawn(move || prepare_templates(&home));
    launch.serve()
}

/// Tells systemd that the daemon is ready once a sandbox can be created, and then updates the templates.
fn prepare_templates(home: &Home) {
    let first_template = || {
        wait_until_ready(home, home.local_engine())?;
        let _lock = lock(home, &DaemonLog)?;
        template::ensure_base(home, &DaemonLog)
    };
    if let Err(error) = first_template() {
        tracing::error!("the template base was not made; `sudo sandtree up` tries again: {error:#}");
    }
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::error!(%error, "could not tell systemd that the daemon is ready");
    }
    template::update_all(home, &DaemonLog);
}

struct DaemonLog;

impl Report for DaemonLog {
    fn step(&self, title: &str) {
        tracing::info!("{title}");
    }

    fn note(&self, message: &str) {
        tracing::warn!("{message}");
    }
}
