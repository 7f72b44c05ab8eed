//! Runs the daemon in this process. All engines, and systemd, end up here.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use sandtree_client::proto::SYSTEM_SOCKET;
use sandtree_daemon::{BackendKind, Settings};
use sandtree_home::{Home, emulated};
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::util::SubscriberInitExt;

use crate::{
    config::{Configuration, LogFormat},
    daemon_log, native,
    plan::Plan,
    ports, sidecars, system,
};

/// All that the daemon is told, in a form that can cross into the emulated host.
/// After an upgrade, a supervisor restarts the new program on the old file, so its keys must not change.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    #[serde(rename = "place")]
    engine: LaunchEngine,
    #[serde(default)]
    backend: BackendKind,
    #[serde(default)]
    outer_addresses: Vec<IpAddr>,
    exposed: SocketAddr,
    token: String,
    settings: Settings,
    log_level: String,
    log_format: LogFormat,
}

#[derive(Serialize, Deserialize)]
enum LaunchEngine {
    Native { home: PathBuf, runtime_dir: PathBuf },
    Emulated,
}

impl Launch {
    pub fn emulated(
        home: &Home,
        config: &Configuration,
        backend: BackendKind,
        outer_addresses: Vec<IpAddr>,
        port: u16,
    ) -> Result<Self> {
        Ok(Self { outer_addresses, ..Self::new(LaunchEngine::Emulated, backend, home, config, port)? })
    }

    /// Installs the plan's files, and publishes the port.
    pub fn native(home: &Home, config: &Configuration, plan: &Plan) -> Result<Self> {
        let (runtime_dir, port) = (native::install(home, &plan.runtime)?, ports::for_daemon(home, &config.host)?);
        let launch = Self::new(
            LaunchEngine::Native { home: home.root().into(), runtime_dir },
            plan.backend,
            home,
            config,
            port,
        )?;
        home.set_local_engine(plan.engine)?;
        home.publish(launch.exposed, config.host.name.as_deref(), config.ca_pem())?;
        Ok(launch)
    }

    fn new(engine: LaunchEngine, backend: BackendKind, home: &Home, config: &Configuration, port: u16) -> Result<Self> {
        let log_level = std::env::var("SANDTREE_LOG").ok().filter(|level| !level.is_empty()).unwrap_or("info".into());
        log_level.parse::<LevelFilter>().with_context(|| format!("SANDTREE_LOG is {log_level:?}"))?;
        let (exposed, log_format) = (SocketAddr::new(config.host.listen, port), config.host.log_format);
        let (token, settings) = (home.token()?, config.daemon.clone());
        Ok(Self { engine, backend, outer_addresses: Vec::new(), exposed, token, settings, log_level, log_format })
    }

    /// A file that `up` wrote, for a supervisor or the emulated host's init to pass on.
    pub fn read(file: &Path) -> Result<Self> {
        let json = fs::read(file).with_context(|| format!("can't read {}", file.display()))?;
        serde_json::from_slice(&json).with_context(|| format!("can't use {}", file.display()))
    }

    pub fn serve(self) -> Result<()> {
        daemon_log::subscriber(self.log_level.parse()?, self.log_format, std::io::stderr).init();
        let Self { backend, outer_addresses, exposed, token, settings, .. } = self;
        // Keeps the socket's path valid.
        let _run_folder;
        let config = match self.engine {
            LaunchEngine::Emulated => sandtree_daemon::Config {
                data_dir: emulated::DATA_DIR.into(),
                runtime_dir: emulated::RUNTIME_DIR.into(),
                sockets: vec![emulated::SOCKET.into()],
                listen: emulated::LISTEN,
                exposed,
                token,
                emulated: true,
                backend,
                outer_addresses,
                settings,
            },
            LaunchEngine::Native { home, runtime_dir } => {
                let home = Home::at(home)?;
                let (socket, folder) = home.socket("daemon.sock")?;
                _run_folder = folder;
                let shared = system::run_dir(&home)?.map(|_| SYSTEM_SOCKET.into());
                let sockets = [socket].into_iter().chain(shared).collect();
                sidecars::keep_running(&home);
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
                    backend,
                    outer_addresses,
                    settings,
                }
            }
        };
        sandtree_daemon::serve(config)
    }
}
