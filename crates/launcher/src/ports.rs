//! Chooses a server's port: the configured one, or else its last one or its default one, or else any that is free.

use std::{
    fs, io,
    net::{IpAddr, TcpListener},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use sandtree_home::{DEFAULT_PORT, Home, Service};

use crate::{config::HostSettings, poll::poll};

/// The front before this one may be ending just now, and still hold its ports.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// A port that is free now. The daemon or QEMU binds it.
pub fn for_daemon(home: &Home, settings: &HostSettings) -> Result<u16> {
    let (address, configured) = (settings.listen, settings.port);
    let listener = bind(address, configured, &home.run_file("last-port"), DEFAULT_PORT, Duration::ZERO);
    let listener = listener.with_context(|| match configured {
        Some(port) => format!("can't listen on port {port} of {address}, which {} names", home.config_file().display()),
        None => format!("can't listen on {address}"),
    })?;
    Ok(listener.local_addr()?.port())
}

pub fn for_service(home: &Home, service: Service, address: IpAddr, configured: Option<u16>) -> Result<TcpListener> {
    let (name, port) = (service.name, configured.unwrap_or(service.default_port));
    bind(address, configured, &home.run_file(&format!("last-{name}-port")), service.default_port, RELEASE_WAIT)
        .with_context(|| format!("the {name} can't listen on port {port} of {address}"))
}

fn bind(
    address: IpAddr,
    configured: Option<u16>,
    last_port_file: &Path,
    default: u16,
    wait: Duration,
) -> io::Result<TcpListener> {
    // Clients that are waiting for the server to come back know only its last port.
    let known = configured.or_else(|| fs::read_to_string(last_port_file).ok()?.parse().ok());
    let (preferred, wait) = known.map_or((default, Duration::ZERO), |port| (port, wait));
    let listener = match poll(wait, || Ok(TcpListener::bind((address, preferred)).ok())) {
        Ok(Some(listener)) => listener,
        _ => TcpListener::bind((address, configured.unwrap_or(0)))?,
    };
    if configured.is_none() {
        // Without the file, the next start only has to choose again.
        let _ = fs::write(last_port_file, listener.local_addr()?.port().to_string());
    }
    Ok(listener)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_taken_port_is_avoided_unless_it_was_configured() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        home.create().unwrap();
        let first = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let taken = HostSettings { port: Some(first.local_addr().unwrap().port()), ..Default::default() };
        assert!(for_daemon(&home, &taken).unwrap_err().to_string().contains("config.toml"));
        // If this fails, something else holds the port, which serves as well.
        let _default = TcpListener::bind((Ipv4Addr::LOCALHOST, DEFAULT_PORT));
        assert_ne!(for_daemon(&home, &HostSettings::default()).unwrap(), DEFAULT_PORT);
    }
}
