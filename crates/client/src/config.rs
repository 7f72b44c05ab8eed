//! Finding the daemon's address and token.

use std::{
    env, fmt, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{Error, Result, proto::SYSTEM_SOCKET};

/// The home of the daemon that the systemd unit runs.
pub const SYSTEM_HOME: &str = "/var/lib/sandtree";

#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// `https://HOST:PORT`, `http://HOST:PORT` or `unix:///PATH`.
    pub url: String,
    /// A token or a JWT. If it is empty, none is sent.
    pub token: String,
    /// Whom an admin acts for. Unless set, the token's own tenant.
    pub tenant: Option<String>,
    /// For `https`: PEM certificates to trust in place of the system's. A server whose own certificate is among them
    /// is trusted under any name and at any date.
    pub ca_file: Option<PathBuf>,
    /// Allows `http` beyond loopback, where whoever is on the way can read the token.
    pub allow_cleartext: bool,
    /// How long a call waits for a daemon that has answered before to come back, or for the tenant's request rate to
    /// allow it. 60 s unless changed.
    pub retry_for: Duration,
}

#[derive(serde::Deserialize)]
struct ClientFile {
    url: String,
    token: String,
    ca_file: Option<PathBuf>,
}

/// The folder that holds all state: `$SANDTREE_HOME`, or `~/.sandtree`. For root it is [`SYSTEM_HOME`], if that exists
/// and `~/.sandtree` does not.
pub fn home() -> Result<PathBuf> {
    if let Some(home) = chosen_home() {
        return Ok(home);
    }
    let own = env::home_dir().map(|home| home.join(".sandtree"));
    if nix::unistd::geteuid().is_root() && Path::new(SYSTEM_HOME).exists() && !own.as_deref().is_some_and(Path::exists)
    {
        return Ok(SYSTEM_HOME.into());
    }
    own.ok_or_else(|| Error::Invalid("this user has no home folder; set SANDTREE_HOME".into()))
}

fn chosen_home() -> Option<PathBuf> {
    env::var_os("SANDTREE_HOME").filter(|home| !home.is_empty()).map(Into::into)
}

impl Config {
    pub fn new(url: impl Into<String>, token: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            token: token.into(),
            tenant: None,
            ca_file: None,
            allow_cleartext: false,
            retry_for: Duration::from_secs(60),
        }
    }

    /// `SANDTREE_URL`, `SANDTREE_TOKEN` and `SANDTREE_CA_FILE`, and for whichever is unset, what `sandtree up` left
    /// in the home, or else [`Self::system`]. The home's token and certificates serve only the home's address. It also reads `SANDTREE_TENANT`
    /// and `SANDTREE_ALLOW_CLEARTEXT`.
    pub fn from_env() -> Result<Self> {
        let variable = |name| match env::var(name) {
            Ok(value) => Ok(Some(value).filter(|value| !value.is_empty())),
            Err(env::VarError::NotPresent) => Ok(None),
            Err(env::VarError::NotUnicode(_)) => Err(Error::Invalid(format!("{name} is not UTF-8"))),
        };
        let saved = || match home().and_then(|home| Self::from_home(&home)) {
            // A daemon of the user's own whose address can't be read must not be taken for none.
            Err(error @ (Error::NoDaemon { .. } | Error::Invalid(_))) => Self::system().ok_or(error),
            own => own,
        };
        let found = Self::resolve(variable("SANDTREE_URL")?, variable("SANDTREE_TOKEN")?, saved)?;
        let allow_cleartext = match variable("SANDTREE_ALLOW_CLEARTEXT")?.as_deref() {
            None | Some("0") => false,
            Some("1") => true,
            Some(other) => return Err(Error::Invalid(format!("SANDTREE_ALLOW_CLEARTEXT must be 0 or 1, not {other}"))),
        };
        Ok(Self {
            tenant: variable("SANDTREE_TENANT")?,
            ca_file: variable("SANDTREE_CA_FILE")?.map(Into::into).or(found.ca_file),
            allow_cleartext,
            ..found
        })
    }

    /// The machine's own daemon, which needs no token from members of the group `sandtree`. `None` if there is
    /// none, or if `SANDTREE_HOME` asks for another.
    pub fn system() -> Option<Self> {
        let applies = chosen_home().is_none() && Path::new(SYSTEM_SOCKET).exists();
        applies.then(|| Self::new(format!("unix://{SYSTEM_SOCKET}"), ""))
    }

    /// What `sandtree up` left in `client.json` in this home, whatever the environment says.
    pub fn from_home(home: &Path) -> Result<Self> {
        let path = home.join("client.json");
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::NoDaemon { home: home.into() }),
            text => text.map_err(Error::local("read", &path))?,
        };
        let saved: ClientFile = serde_json::from_slice(&text).map_err(Error::local("understand", &path))?;
        Ok(Self { ca_file: saved.ca_file.map(|file| home.join(file)), ..Self::new(saved.url, saved.token) })
    }

    fn resolve(url: Option<String>, token: Option<String>, saved: impl FnOnce() -> Result<Self>) -> Result<Self> {
        let Some(url) = url else {
            let saved = saved()?;
            return Ok(Self { token: token.unwrap_or(saved.token), ..saved });
        };
        match (saved().ok().filter(|saved| saved.url.trim_end_matches('/') == url.trim_end_matches('/')), token) {
            (Some(saved), token) => Ok(Self { token: token.unwrap_or(saved.token), ..saved }),
            (None, Some(token)) => Ok(Self::new(url, token)),
            (None, None) if url.starts_with("unix:") => Ok(Self::new(url, "")),
            (None, None) => {
                Err(Error::Invalid(format!("SANDTREE_URL is {url}, so set SANDTREE_TOKEN to a token for it")))
            }
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("url", &self.url)
            .field("tenant", &self.tenant)
            .field("ca_file", &self.ca_file)
            .field("allow_cleartext", &self.allow_cleartext)
            .field("retry_for", &self.retry_for)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(url: Option<&str>, token: Option<&str>) -> Result<(String, String)> {
        let saved = || Ok(Config::new("http://127.0.0.1:1", "saved"));
        Config::resolve(url.map(Into::into), token.map(Into::into), saved).map(|config| (config.url, config.token))
    }

    #[test]
    fn the_homes_token_goes_only_to_the_homes_address() {
        assert!(resolve(Some("http://127.0.0.1:2"), None).unwrap_err().to_string().contains("SANDTREE_TOKEN"));
        assert_eq!(resolve(Some("http://127.0.0.1:1/"), None).unwrap().1, "saved");
    }

    #[test]
    fn a_unix_socket_needs_no_token_and_is_not_sent_the_homes() {
        assert_eq!(resolve(Some("unix:///s"), None).unwrap(), ("unix:///s".into(), String::new()));
    }

    #[test]
    fn the_environment_wins_over_the_home() {
        assert_eq!(resolve(Some("unix:///s"), Some("mine")).unwrap(), ("unix:///s".into(), "mine".into()));
        assert_eq!(resolve(None, Some("mine")).unwrap(), ("http://127.0.0.1:1".into(), "mine".into()));
    }

    #[test]
    fn the_homes_certificates_serve_only_the_homes_address() {
        let home = tempfile::tempdir().unwrap();
        let saved = r#"{"url": "https://127.0.0.1:1", "token": "saved", "ca_file": "ca.pem", "later": 1}"#;
        fs::write(home.path().join("client.json"), saved).unwrap();
        let ca_file = |url: &str| {
            Config::resolve(Some(url.into()), Some("mine".into()), || Config::from_home(home.path())).unwrap().ca_file
        };
        assert_eq!(ca_file("https://127.0.0.1:1"), Some(home.path().join("ca.pem")));
        assert_eq!(ca_file("https://127.0.0.1:2"), None);
    }

    #[test]
    fn an_empty_home_says_to_run_up() {
        let home = tempfile::tempdir().unwrap();
        assert!(Config::from_home(home.path()).unwrap_err().to_string().contains("`sandtree up`"));
    }

    #[test]
    fn debug_output_hides_the_token() {
        assert!(!format!("{:?}", Config::new("unix:///s", "secret")).contains("secret"));
    }
}
