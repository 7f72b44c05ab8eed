//! Where the front listens, and where it finds the agent's worker.

use std::{
    fs::{self, File, Permissions},
    io,
    net::IpAddr,
    num::NonZeroU16,
    os::{
        fd::AsRawFd,
        unix::{fs::PermissionsExt, net::UnixStream},
    },
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use sandtree_daemon::TlsAcceptor;
use sandtree_home::{Home, Service, files::remove_if_present};
use tokio::net::{TcpListener, UnixListener};

use crate::{config::Configuration, poll::poll, ports, system};

const START_DEADLINE: Duration = Duration::from_secs(60);

/// One of the front's published ports, as the configuration has it.
pub struct Endpoint<'a> {
    service: Service,
    enabled: bool,
    listen: IpAddr,
    port: Option<NonZeroU16>,
    has_worker: bool,
    config: &'a Configuration,
}

impl<'a> Endpoint<'a> {
    pub fn gateway(config: &'a Configuration) -> Self {
        let sandtree_gateway::Settings { enabled, listen, port, .. } = config.gateway;
        Self { service: Service::GATEWAY, enabled, listen, port, has_worker: false, config }
    }

    pub fn agent(config: &'a Configuration) -> Self {
        let sandtree_agent::Settings { enabled, listen, port, .. } = config.agent;
        Self { service: Service::AGENT, enabled, listen, port, has_worker: true, config }
    }

    fn bind(&self, home: &Home) -> Result<std::net::TcpListener> {
        ports::for_service(home, self.service, self.listen, self.port.map(Into::into))
    }

    /// Takes its port, and tells the home's clients. `None` if it is turned off.
    pub fn open(&self, home: &Home) -> Result<Option<(TcpListener, Option<TlsAcceptor>)>> {
        if !self.enabled {
            return Ok(None);
        }
        let (listener, tls) = (self.bind(home)?, self.config.front_tls(self.listen)?);
        let folders: Vec<_> = [home.run_dir()].into_iter().chain(system::run_dir(home)?).collect();
        self.service.publish(&folders, listener.local_addr()?, tls.is_some(), self.config.host.name.as_deref())?;
        Ok(Some((into_async(listener)?, tls)))
    }

    /// Fails if the configuration names a port that is taken.
    pub fn check_port(&self, home: &Home) -> Result<()> {
        (self.enabled && self.port.is_some()).then(|| self.bind(home)).transpose().map(drop)
    }

    /// Its URL, once it answers there. `None` if it is turned off.
    pub fn wait_until_ready(&self, home: &Home) -> Result<Option<String>> {
        if !self.enabled {
            return Ok(None);
        }
        let url = poll(START_DEADLINE, || {
            let lacks_worker = self.has_worker && UnixStream::connect(WorkerSocket::open(home)?.path()).is_err();
            Ok(self.service.url(&home.run_dir()).ok().filter(|_| !lacks_worker))
        })?;
        url.map(Some)
            .with_context(|| format!("the daemon is up, but the {} is not{}", self.service.name, home.log_tails()))
    }
}

pub fn into_async(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// The socket has a folder of its own in the home. Its modes let anybody connect, and the home lets nobody else reach
/// it. So it is open to the home's owner, and to a process that opened the folder before it gave up root.
pub struct WorkerSocket {
    folder: File,
}

impl WorkerSocket {
    pub fn open(home: &Home) -> io::Result<Self> {
        let folder = home.run_file("agent-worker");
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o711))?;
        Ok(Self { folder: File::open(folder)? })
    }

    /// Valid in this process, until `self` is dropped.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/socket", self.folder.as_raw_fd()).into()
    }

    /// Replaces the last worker's socket.
    pub fn bind(&self) -> io::Result<UnixListener> {
        let path = self.path();
        remove_if_present(&path)?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    }
}
