//! Where a home's HTTP services listen.

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{files::write_private, home::url, process::Process};

#[derive(Debug, Clone, Copy)]
pub struct Service {
    /// Also that of its table in `config.toml`, and of its folder.
    pub name: &'static str,
    pub default_port: u16,
}

impl Service {
    pub const GATEWAY: Self = Self { name: "gateway", default_port: 7421 };
    pub const AGENT: Self = Self { name: "agent", default_port: 7422 };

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
