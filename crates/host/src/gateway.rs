//! Where a home's gateway listens.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{
    Home,
    home::{url, write_private},
    supervise::poll,
};

const DEFAULT_PORT: u16 = 7421;
const LAST_PORT: &str = "last-gateway-port";
const URL: &str = "gateway-url";

impl Home {
    /// On the configured port, or else the last one or the default one, or else any that is free.
    pub fn gateway_listener(&self, address: IpAddr, configured: Option<u16>) -> Result<TcpListener> {
        let last = fs::read_to_string(self.run_file(LAST_PORT)).ok().and_then(|port| port.parse().ok());
        let wanted = configured.or(last).unwrap_or(DEFAULT_PORT);
        // The gateway before this one may be ending just now.
        let patience = Duration::from_secs(if configured.or(last).is_some() { 2 } else { 0 });
        let listener = match poll(patience, || Ok(TcpListener::bind((address, wanted)).ok()))? {
            Some(listener) => listener,
            None => TcpListener::bind((address, configured.unwrap_or(0)))
                .with_context(|| format!("the gateway can't listen on port {wanted} of {address}"))?,
        };
        if configured.is_none() {
            // Without the note, the next start only has to choose again.
            let _ = fs::write(self.run_file(LAST_PORT), listener.local_addr()?.port().to_string());
        }
        Ok(listener)
    }

    pub fn publish_gateway(&self, address: SocketAddr, has_tls: bool, name: Option<&str>) -> Result<()> {
        self.record("gateway", std::process::id())?;
        write_private(&self.run_file(URL), url(address, has_tls, name).as_bytes())
    }

    pub fn gateway_url(&self) -> Result<String> {
        let url = self.process("gateway").and_then(|_| fs::read_to_string(self.run_file(URL)).ok());
        url.context("the gateway is not running; see [gateway] in config.toml, and run `sandtree up`")
    }
}
