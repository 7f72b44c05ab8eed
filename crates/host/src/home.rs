//! The folder that holds one installation's configuration, token, logs and state.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use sandtree_image::Report;

use crate::{Engine, HostSettings, log, process::Process, supervise::poll};

pub(crate) const DEFAULT_PORT: u16 = 7420;
/// `sun_path` holds 108 bytes, with the NUL.
const MAX_SOCKET_PATH: usize = 107;

/// A `SANDTREE_HOME`.
#[derive(Debug, Clone)]
pub struct Home {
    root: PathBuf,
}

impl Home {
    /// Touches nothing on disk.
    pub fn at(root: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { root: std::path::absolute(root)? })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Makes the folder if it is missing, and closes it to everybody else.
    pub fn create(&self) -> Result<()> {
        let root = self.root.display();
        let create = |path: &Path| {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(|| format!("can't make {root}"))
        };
        create(&self.root)?;
        self.check()?;
        fs::set_permissions(&self.root, fs::Permissions::from_mode(0o700))?;
        ["run", "logs"].into_iter().try_for_each(|name| create(&self.root.join(name)))
    }

    /// Fails if the folder, or the token in it, exists and can't be used.
    pub(crate) fn check(&self) -> Result<()> {
        let Ok(metadata) = fs::metadata(&self.root) else { return Ok(()) };
        ensure!(
            metadata.uid() == nix::unistd::geteuid().as_raw() && metadata.mode() & 0o1000 == 0,
            "{} belongs to another user, or is shared; set SANDTREE_HOME to a folder of your own",
            self.root.display()
        );
        self.root.join("token").exists().then(|| self.token()).transpose().map(drop)
    }

    /// Whether a daemon has ever stored anything here.
    pub fn has_state(&self) -> bool {
        self.data_dir().exists() || self.state_disk().exists()
    }

    pub fn config_file(&self) -> PathBuf {
        self.root.join("config.toml")
    }

    /// The native engine's state.
    pub fn data_dir(&self) -> PathBuf {
        self.root.join("data")
    }

    /// The emulated host's state.
    pub(crate) fn state_disk(&self) -> PathBuf {
        self.root.join("state.img")
    }

    /// Holds the files that mean nothing once the host has stopped.
    pub fn run_dir(&self) -> PathBuf {
        self.root.join("run")
    }

    pub(crate) fn run_file(&self, name: &str) -> PathBuf {
        self.run_dir().join(name)
    }

    /// `name` is `daemon`, `console` or `keeper`.
    pub fn log_file(&self, name: &str) -> PathBuf {
        self.root.join(format!("logs/{name}.log"))
    }

    /// The end of each log, for an error message.
    pub fn log_ends(&self) -> String {
        let ends = ["keeper", "console", "daemon"].map(|name| self.log_file(name)).map(|file| (log::end(&file), file));
        let shown = ends.iter().filter(|(end, _)| !end.is_empty());
        shown.map(|(end, file)| format!("\n\nThe end of {}:\n{end}", file.display())).collect()
    }

    /// The daemon's token, which is made at the first call.
    pub fn token(&self) -> Result<String> {
        let file = self.root.join("token");
        if !file.exists() {
            write_private(&file, format!("{}\n", hex::encode(rand::random::<[u8; 32]>())).as_bytes())?;
        }
        let text = fs::read_to_string(&file).with_context(|| format!("can't read {}", file.display()))?;
        let token = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            (16..=256).contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "{} must hold 16 to 256 ASCII characters and no spaces; delete it to get a new token",
            file.display()
        );
        Ok(token.to_owned())
    }

    /// Tells clients where the daemon is. With TLS, `trusted` is the PEM that they are to trust.
    pub fn publish(&self, settings: &HostSettings, port: u16, trusted: Option<&str>) -> Result<()> {
        let url = url(SocketAddr::new(settings.listen, port), trusted.is_some(), settings.name.as_deref());
        let mut client = serde_json::json!({ "url": url, "token": self.token()? });
        if let Some(trusted) = trusted {
            // A copy, since the original may be renewed while the daemon still shows the old certificate.
            let file = self.run_file("ca.pem");
            write_private(&file, trusted.as_bytes())?;
            client["ca_file"] = serde_json::to_value(file)?;
        }
        write_private(&self.root.join("client.json"), format!("{client:#}\n").as_bytes())
    }

    /// Stops clients from sending the token to whoever takes the port next.
    pub fn unpublish(&self) -> Result<()> {
        Ok(remove_if_present(&self.root.join("client.json"))?)
    }

    /// The configured port, or else the last one or the default one, or else any that is free.
    pub fn free_port(&self, settings: &HostSettings) -> Result<u16> {
        let (address, configured, file) = (settings.listen, settings.port, self.config_file());
        let bind = |port| TcpListener::bind((address, port));
        // Clients that are waiting for the daemon to come back know only that one.
        let last = std::fs::read_to_string(self.run_file("last-port")).ok().and_then(|port| port.parse().ok());
        let listener = match configured {
            Some(port) => bind(port)
                .with_context(|| format!("can't listen on port {port} of {address}, which {} names", file.display())),
            None => bind(last.unwrap_or(DEFAULT_PORT))
                .or_else(|_| bind(0))
                .with_context(|| format!("can't listen on {address}")),
        };
        let port = listener?.local_addr()?.port();
        if configured.is_none() {
            // Without the note, the next start only has to choose again.
            let _ = std::fs::write(self.run_file("last-port"), port.to_string());
        }
        Ok(port)
    }

    /// Keeps `up` and `down` from running at once. Dropping the file releases it.
    pub fn lock(&self, report: &dyn Report) -> Result<File> {
        let file = File::create(self.run_file("lock"))?;
        let take = || match file.try_lock() {
            Ok(()) => Ok(Some(())),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        };
        if take()?.is_none() {
            report.step("Waiting for another `sandtree up` or `sandtree down`");
            if poll(Duration::from_secs(3600), take)?.is_none() {
                bail!("another `sandtree up` or `sandtree down` has held {} for an hour", self.root.display());
            }
        }
        Ok(file)
    }

    /// Which engine has processes alive, whether or not they answer.
    pub fn running(&self) -> Option<Engine> {
        let alive = |name| self.process(name).is_some();
        if alive("qemu") || alive("emulated-keeper") {
            Some(Engine::Emulated)
        } else {
            (alive("daemon") || alive("native-keeper")).then_some(Engine::Native)
        }
    }

    pub(crate) fn process(&self, name: &str) -> Option<Process> {
        Process::recorded(&self.run_file(&format!("{name}.pid")))
    }

    pub(crate) fn record(&self, name: &str, pid: u32) -> Result<()> {
        Process::record(&self.run_file(&format!("{name}.pid")), pid)
    }

    /// A path for a socket in `run/` that fits a socket address, however long the home's is.
    /// It is valid in this process, for as long as the file is open.
    pub fn socket(&self, name: &str) -> io::Result<(PathBuf, File)> {
        let (path, folder) = (self.run_file(name), File::open(self.run_dir())?);
        if path.as_os_str().len() <= MAX_SOCKET_PATH {
            return Ok((path, folder));
        }
        Ok((format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into(), folder))
    }
}

/// What the home's clients dial to reach a listener.
pub(crate) fn url(listener: SocketAddr, has_tls: bool, name: Option<&str>) -> String {
    let address = match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        address => address,
    };
    match (has_tls, name, listener.port()) {
        (true, Some(name), port) => format!("https://{name}:{port}"),
        (true, None, port) => format!("https://{}", SocketAddr::new(address, port)),
        // A name may lead anywhere, and only TLS would notice.
        (false, _, port) => format!("http://{}", SocketAddr::new(address, port)),
    }
}

/// Replaces a file at once, with mode 0600.
pub(crate) fn write_private(file: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let mut new = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        new.write_all(contents)?;
        new.as_file().sync_all()?;
        new.persist(file).map_err(|error| error.error)
    };
    write().map(drop).with_context(|| format!("can't write {}", file.display()))
}

pub(crate) fn remove_if_present(file: &Path) -> io::Result<()> {
    fs::remove_file(file).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    fn home(name: &str) -> (Home, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path().join(name)).unwrap();
        home.create().unwrap();
        (home, folder)
    }

    #[test]
    fn the_token_is_kept_and_only_the_owner_can_read_it() {
        let (home, _folder) = home("home");
        let token = home.token().unwrap();
        home.publish(&HostSettings::default(), 1234, None).unwrap();
        let client: serde_json::Value =
            serde_json::from_slice(&fs::read(home.root.join("client.json")).unwrap()).unwrap();
        assert_eq!(client, serde_json::json!({ "url": "http://127.0.0.1:1234", "token": token }));
        for (name, mode) in [("", 0o700), ("token", 0o600), ("client.json", 0o600)] {
            assert_eq!(fs::metadata(home.root.join(name)).unwrap().mode() & 0o777, mode, "{name}");
        }
    }

    #[test]
    fn clients_are_told_an_address_that_they_can_dial_and_what_to_trust() {
        let (home, _folder) = home("home");
        for (listen, name, trusted, url) in [
            ("0.0.0.0", None, Some("PEM"), "https://127.0.0.1:9"),
            ("::", None, Some("PEM"), "https://[::1]:9"),
            ("192.0.2.1", Some("box.example"), Some("PEM"), "https://box.example:9"),
            ("::1", Some("box.example"), None, "http://[::1]:9"),
        ] {
            let (listen, name) = (listen.parse().unwrap(), name.map(Into::into));
            home.publish(&HostSettings { listen, name, ..Default::default() }, 9, trusted).unwrap();
            let client: serde_json::Value =
                serde_json::from_slice(&fs::read(home.root.join("client.json")).unwrap()).unwrap();
            assert_eq!(client["url"], url);
            assert_eq!(client["ca_file"].as_str().map(|file| fs::read_to_string(file).unwrap()).as_deref(), trusted);
        }
    }

    #[test]
    fn a_token_that_is_too_short_or_too_long_is_refused() {
        let (home, _folder) = home("home");
        for (length, refused) in [(0, true), (15, true), (16, false), (256, false), (257, true)] {
            fs::write(home.root.join("token"), "x".repeat(length) + "\n").unwrap();
            assert_eq!(home.token().is_err_and(|error| error.to_string().contains("delete it")), refused, "{length}");
        }
    }

    #[test]
    fn sockets_work_in_a_home_with_a_long_path() {
        let (home, _folder) = home(&"long".repeat(50));
        let (path, _open) = home.socket("test.sock").unwrap();
        let _listener = UnixListener::bind(path).unwrap();
        assert!(home.run_file("test.sock").exists());
        let (path, _open) = home.socket("test.sock").unwrap();
        UnixStream::connect(path).unwrap();
    }

    #[test]
    fn a_taken_port_is_avoided_unless_it_was_configured() {
        let (home, _folder) = home("home");
        let first = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let taken = first.local_addr().unwrap().port();
        assert!(
            home.free_port(&HostSettings { port: Some(taken), ..Default::default() })
                .unwrap_err()
                .to_string()
                .contains("config.toml")
        );
        // If this fails, something else holds the port, which serves as well.
        let _default = TcpListener::bind((Ipv4Addr::LOCALHOST, DEFAULT_PORT));
        assert_ne!(home.free_port(&HostSettings::default()).unwrap(), DEFAULT_PORT);
    }
}
