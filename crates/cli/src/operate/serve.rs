//! `sandtree serve`: the daemon in the foreground. Both engines, and systemd, end up here.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use sandtree_client::proto::SYSTEM_SOCKET;
use sandtree_daemon::Settings;
use sandtree_host::{Engine, EngineChoice, Home, LogFormat, Plan, emulated, native};
use sandtree_image::Report;
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use super::{Configuration, checks, configuration, in_force::Fingerprint, system, template, trusted, up};
use crate::progress::Progress;

/// All that the daemon is told, in a form that can cross into the emulated host.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    place: Place,
    exposed: SocketAddr,
    token: String,
    settings: Settings,
    log_level: String,
    log_format: LogFormat,
}

#[derive(Serialize, Deserialize)]
enum Place {
    Native { home: PathBuf, runtime_dir: PathBuf },
    Emulated,
}

impl Launch {
    pub fn emulated(home: &Home, config: &Configuration, port: u16) -> Result<Self> {
        Self::new(Place::Emulated, home, config, port)
    }

    /// Installs the plan's files, and publishes the port.
    pub fn native(home: &Home, config: &Configuration, plan: &Plan) -> Result<Self> {
        let (runtime_dir, port) = (native::install(home, &plan.runtime)?, home.free_port(&config.host)?);
        let launch = Self::new(Place::Native { home: home.root().into(), runtime_dir }, home, config, port)?;
        home.publish(&config.host, port, trusted(config))?;
        Ok(launch)
    }

    fn new(place: Place, home: &Home, config: &Configuration, port: u16) -> Result<Self> {
        let log_level = std::env::var("SANDTREE_LOG").ok().filter(|level| !level.is_empty()).unwrap_or("info".into());
        log_level.parse::<LevelFilter>().with_context(|| format!("SANDTREE_LOG is {log_level:?}"))?;
        let (exposed, log_format) = (SocketAddr::new(config.host.listen, port), config.host.log_format);
        Ok(Self { place, exposed, token: home.token()?, settings: config.daemon.clone(), log_level, log_format })
    }

    fn serve(self) -> Result<()> {
        let level: LevelFilter = self.log_level.parse()?;
        let log =
            tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => log.init(),
            LogFormat::Json => log.json().init(),
        }
        let (exposed, token, settings) = (self.exposed, self.token, self.settings);
        // Keeps the socket's path valid.
        let _run_folder;
        let config = match self.place {
            Place::Emulated => sandtree_daemon::Config {
                data_dir: emulated::DATA_DIR.into(),
                runtime_dir: emulated::RUNTIME_DIR.into(),
                sockets: vec![emulated::SOCKET.into()],
                listen: emulated::LISTEN,
                exposed,
                token,
                emulated: true,
                settings,
            },
            Place::Native { home, runtime_dir } => {
                let (home, socket) = (Home::at(home)?, "daemon.sock");
                let (socket, folder) = home.socket(socket)?;
                _run_folder = folder;
                let shared = system::run_dir(&home)?.map(|_| SYSTEM_SOCKET.into());
                let sockets = [socket].into_iter().chain(shared).collect();
                sandtree_host::keep_companions(&home);
                let data_dir = home.data_dir();
                fs::create_dir_all(&data_dir)?;
                sandtree_daemon::Config {
                    data_dir,
                    runtime_dir,
                    sockets,
                    listen: exposed,
                    exposed,
                    token,
                    emulated: false,
                    settings,
                }
            }
        };
        sandtree_daemon::serve(config)
    }
}

/// As a keeper or the emulated host's init starts it.
pub fn launched(file: &Path) -> Result<()> {
    let json = fs::read(file).with_context(|| format!("can't read {}", file.display()))?;
    serde_json::from_slice::<Launch>(&json).with_context(|| format!("can't use {}", file.display()))?.serve()
}

/// As an operator or systemd starts it.
pub fn run(home: &Home) -> Result<()> {
    let mut config = configuration(home)?;
    let fingerprint = Fingerprint::of(home, &config)?;
    if config.host.engine == EngineChoice::Emulated {
        bail!("`serve` runs only the native engine, and config.toml asks for the emulated one; use `sandtree up`");
    }
    config.host.engine = EngineChoice::Native;
    home.create()?;
    let progress = Progress::default();
    let lock = home.lock(&progress)?;
    if home.running().is_some() {
        bail!("a daemon is already running in {}; `sandtree down` stops it", home.root().display());
    }
    let cache = super::cache(home)?;
    checks::require(home, &config, &cache)?;
    let plan = Plan::make(home, &config.host, &cache, &progress)?;
    progress.note(&format!("Engine: native, because {}.", plan.reason));
    let launch = Launch::native(home, &config, &plan)?;
    fingerprint.record(home)?;
    native::claim(home)?;
    drop((plan, progress, lock));
    let home = home.clone();
    std::thread::spawn(move || prepare_templates(&home));
    launch.serve()
}

/// Tells systemd that the daemon is ready once a sandbox can be created, and then updates the templates.
fn prepare_templates(home: &Home) {
    let first_template = || {
        up::wait_until_ready(home, Engine::Native)?;
        let _lock = home.lock(&DaemonLog)?;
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
