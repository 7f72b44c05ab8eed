//! What the gateway's and the agent's processes have in common.

use std::{
    net::{IpAddr, TcpListener},
    num::NonZeroU16,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use sandtree_daemon::TlsAcceptor;
use sandtree_host::{Home, Service};
use tokio::runtime::Runtime;

use super::Configuration;

const START_DEADLINE: Duration = Duration::from_secs(60);

/// A service, and where the configuration puts it.
pub struct Front<'a> {
    service: Service,
    enabled: bool,
    listen: IpAddr,
    port: Option<NonZeroU16>,
    config: &'a Configuration,
}

pub fn asynchronous(listener: TcpListener) -> Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    Ok(tokio::net::TcpListener::from_std(listener)?)
}

impl<'a> Front<'a> {
    pub fn gateway(config: &'a Configuration) -> Self {
        let sandtree_gateway::Settings { enabled, listen, port, .. } = config.gateway;
        Self { service: Service::GATEWAY, enabled, listen, port, config }
    }

    pub fn agent(config: &'a Configuration) -> Self {
        let sandtree_agent::Settings { enabled, listen, port, .. } = config.agent;
        Self { service: Service::AGENT, enabled, listen, port, config }
    }

    /// Beyond loopback it has the daemon's certificate. On loopback, clients need trust none.
    pub fn tls(&self) -> Result<Option<TlsAcceptor>> {
        let needed = self.config.daemon.tls.as_ref().filter(|_| !self.listen.to_canonical().is_loopback());
        sandtree_daemon::tls_acceptor(needed, self.listen).with_context(|| format!("[{}]", self.service.name))
    }

    /// For the service's own process. If the service is turned off, that only waits for its parent's end.
    pub fn runtime(&self) -> Result<Runtime> {
        super::end_with_parent();
        if !self.enabled {
            loop {
                std::thread::park();
            }
        }
        Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?)
    }

    /// Takes its port, and tells the home's clients.
    pub fn open(&self, home: &Home) -> Result<(tokio::net::TcpListener, Option<TlsAcceptor>)> {
        let (listener, tls) = (self.service.listener(home, self.listen, self.port.map(Into::into))?, self.tls()?);
        let folders: Vec<_> = [home.run_dir()].into_iter().chain(super::system::run_dir(home)?).collect();
        self.service.publish(&folders, listener.local_addr()?, tls.is_some(), self.config.host.name.as_deref())?;
        Ok((asynchronous(listener)?, tls))
    }

    pub fn check_port(&self, home: &Home) -> Result<()> {
        let port = self.port.filter(|_| self.enabled);
        port.map_or(Ok(()), |port| self.service.listener(home, self.listen, Some(port.get())).map(drop))
    }

    /// Its URL, once it has one. None if it is turned off.
    pub fn wait_until_ready(&self, home: &Home) -> Result<Option<String>> {
        let start = Instant::now();
        while self.enabled && self.service.url(&home.run_dir()).is_err() {
            if start.elapsed() > START_DEADLINE {
                bail!("the daemon is up, but the {} is not{}", self.service.name, home.log_ends());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(self.service.url(&home.run_dir()).ok())
    }
}
