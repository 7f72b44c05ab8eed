//! Where a home's HTTP services listen.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpListener},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{
    Home,
    home::{url, write_private},
    process::Process,
    supervise::poll,
};

#[derive(Debug, Clone, Copy)]
pub struct Service {
    /// Also that of its table in `config.toml`, and of its folder.
    pub name: &'static str,
    default_port: u16,
}

impl Service {
    pub const GATEWAY: Self = Self { name: "gateway", default_port: 7421 };
    pub const AGENT: Self = Self { name: "agent", default_port: 7422 };

    /// On the configured port, or else the last one or the default one, or else any that is free.
    pub fn listener(self, home: &Home, address: IpAddr, configured: Option<u16>) -> Result<TcpListener> {
        let last_port = home.run_file(&format!("last-{}-port", self.name));
        let last = fs::read_to_string(&last_port).ok().and_then(|port| port.parse().ok());
        let wanted = configured.or(last).unwrap_or(self.default_port);
        // The process before this one may be ending just now.
        let patience = Duration::from_secs(if configured.or(last).is_some() { 2 } else { 0 });
        let listener = match poll(patience, || Ok(TcpListener::bind((address, wanted)).ok()))? {
            Some(listener) => listener,
            None => TcpListener::bind((address, configured.unwrap_or(0)))
                .with_context(|| format!("the {} can't listen on port {wanted} of {address}", self.name))?,
        };
        if configured.is_none() {
            // Without the note, the next start only has to choose again.
            let _ = fs::write(last_port, listener.local_addr()?.port().to_string());
        }
        Ok(listener)
    }

    /// Notes in each folder that this process serves at the address. Whoever can enter the folder can read that.
    pub fn publish(self, folders: &[PathBuf], address: SocketAddr, has_tls: bool, host: Option<&str>) -> Result<()> {
        for folder in folders {
            let (url_file, pid_file) = self.files(folder);
            write_private(&url_file, url(address, has_tls, host).as_bytes())?;
            Process::record(&pid_file, std::process::id())?;
            for file in [url_file, pid_file] {
                fs::set_permissions(file, fs::Permissions::from_mode(0o644))?;
            }
        }
        Ok(())
    }

    /// The URL that is published in the folder, while its process lives.
    pub fn url(self, folder: &Path) -> Result<String> {
        let (name, (url_file, pid_file)) = (self.name, self.files(folder));
        let url = Process::recorded(&pid_file).and_then(|_| fs::read_to_string(url_file).ok());
        url.with_context(|| format!("the {name} is not running; see [{name}] in config.toml, and run `sandtree up`"))
    }

    fn files(self, folder: &Path) -> (PathBuf, PathBuf) {
        (folder.join(format!("{}-url", self.name)), folder.join(format!("{}.pid", self.name)))
    }
}
