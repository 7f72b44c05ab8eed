//! The folder that holds one installation's configuration, token, logs and state.

use std::{
    fmt,
    fs::{self, File},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    files::{remove_if_present, write_private},
    log,
    process::Process,
};

pub const DEFAULT_PORT: u16 = 7420;
/// The supervisor's log, for [`Home::log_file`].
pub const SUPERVISOR_LOG: &str = "keeper";
const CONTAINER_MARK: &str = "container-engine";
/// `sun_path` holds 108 bytes, with the NUL.
const MAX_SOCKET_PATH: usize = 107;

/// How sandboxes run: as VMs on this machine's KVM, as containers on its kernel, or as VMs in an emulated host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Native,
    Container,
    Emulated,
}

impl fmt::Display for Engine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Native => "native",
            Self::Container => "container",
            Self::Emulated => "emulated",
        })
    }
}

/// The processes that have a pid file in the home.
#[derive(Debug, Clone, Copy)]
pub enum HostProcess {
    /// Not one in an emulated host.
    Daemon,
    NativeSupervisor,
    Qemu,
    EmulatedSupervisor,
}

impl HostProcess {
    /// These names must not change: `down` has to find a host that was started before an upgrade.
    fn pid_file(self) -> &'static str {
        match self {
            Self::Daemon => "daemon.pid",
            Self::NativeSupervisor => "native-keeper.pid",
            Self::Qemu => "qemu.pid",
            Self::EmulatedSupervisor => "emulated-keeper.pid",
        }
    }
}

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
    pub fn check(&self) -> Result<()> {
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

    /// The engine that last ran on [`Self::data_dir`], or is to. Release 0.1 had only the native one, and no such file.
    pub fn local_engine(&self) -> Engine {
        if self.root.join(CONTAINER_MARK).exists() { Engine::Container } else { Engine::Native }
    }

    pub fn set_local_engine(&self, engine: Engine) -> Result<()> {
        let mark = self.root.join(CONTAINER_MARK);
        if engine == Engine::Container { write_private(&mark, b"") } else { Ok(remove_if_present(&mark)?) }
    }

    /// The state of the native and the container engine.
    pub fn data_dir(&self) -> PathBuf {
        self.root.join("data")
    }

    /// The emulated host's state.
    pub fn state_disk(&self) -> PathBuf {
        self.root.join("state.img")
    }

    /// Holds the files that mean nothing once the host has stopped.
    pub fn run_dir(&self) -> PathBuf {
        self.root.join("run")
    }

    pub fn run_file(&self, name: &str) -> PathBuf {
        self.run_dir().join(name)
    }

    /// `name` is `daemon`, `console` or [`SUPERVISOR_LOG`].
    pub fn log_file(&self, name: &str) -> PathBuf {
        self.root.join(format!("logs/{name}.log"))
    }

    /// The end of each log, for an error message.
    pub fn log_tails(&self) -> String {
        let tails =
            [SUPERVISOR_LOG, "console", "daemon"].map(|name| self.log_file(name)).map(|file| (log::tail(&file), file));
        let shown = tails.iter().filter(|(tail, _)| !tail.is_empty());
        shown.map(|(tail, file)| format!("\n\nThe end of {}:\n{tail}", file.display())).collect()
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

    /// Tells clients where the daemon is. With TLS, `ca_pem` has the certificates that they are to trust.
    pub fn publish(&self, address: SocketAddr, name: Option<&str>, ca_pem: Option<&str>) -> Result<()> {
        let url = url(address, ca_pem.is_some(), name);
        let mut client = serde_json::json!({ "url": url, "token": self.token()? });
        if let Some(ca_pem) = ca_pem {
            // A copy, since the original may be renewed while the daemon still shows the old certificate.
            let file = self.run_file("ca.pem");
            write_private(&file, ca_pem.as_bytes())?;
            client["ca_file"] = serde_json::to_value(file)?;
        }
        write_private(&self.root.join("client.json"), format!("{client:#}\n").as_bytes())
    }

    /// Stops clients from sending the token to whoever takes the port next.
    pub fn unpublish(&self) -> Result<()> {
        Ok(remove_if_present(&self.root.join("client.json"))?)
    }

    /// Which engine has processes alive, whether or not they answer.
    pub fn running(&self) -> Option<Engine> {
        use HostProcess::*;
        let any_alive = |processes: [HostProcess; 2]| processes.into_iter().any(|it| self.process(it).is_some());
        if any_alive([Qemu, EmulatedSupervisor]) {
            Some(Engine::Emulated)
        } else {
            any_alive([Daemon, NativeSupervisor]).then(|| self.local_engine())
        }
    }

    /// `None` unless it is alive.
    pub fn process(&self, which: HostProcess) -> Option<Process> {
        Process::recorded(&self.run_file(which.pid_file()))
    }

    pub fn record(&self, which: HostProcess, pid: u32) -> Result<()> {
        Process::record(&self.run_file(which.pid_file()), pid)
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
        home.publish("127.0.0.1:1234".parse().unwrap(), None, None).unwrap();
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
        for (listen, name, ca_pem, url) in [
            ("0.0.0.0", None, Some("PEM"), "https://127.0.0.1:9"),
            ("::", None, Some("PEM"), "https://[::1]:9"),
            ("192.0.2.1", Some("box.example"), Some("PEM"), "https://box.example:9"),
            ("::1", Some("box.example"), None, "http://[::1]:9"),
        ] {
            home.publish(SocketAddr::new(listen.parse().unwrap(), 9), name, ca_pem).unwrap();
            let client: serde_json::Value =
                serde_json::from_slice(&fs::read(home.root.join("client.json")).unwrap()).unwrap();
            assert_eq!(client["url"], url);
            assert_eq!(client["ca_file"].as_str().map(|file| fs::read_to_string(file).unwrap()).as_deref(), ca_pem);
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
}
