//! The operator's commands: `up`, `down`, `doctor` and `serve`.

mod agent;
mod builder;
mod bundle;
mod checks;
mod doctor;
mod down;
mod gateway;
mod in_force;
mod recipes;
mod serve;
mod service;
mod system;
mod template;
mod unprivileged;
mod up;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use sandtree_client::Client;
use sandtree_host::{Home, emulated};
use sandtree_image::Cache;

pub type Configuration =
    sandtree_host::Configuration<sandtree_daemon::Settings, sandtree_gateway::Settings, sandtree_agent::Settings>;

/// The commands that run a host, as opposed to those that use one.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Fetch and build what is missing, and start the daemon in the background
    Up(up::Options),
    /// Pause every sandbox, and stop the daemon
    Down {
        /// Stop even if sandboxes can't be paused, or the emulated host is frozen
        #[arg(long)]
        force: bool,
    },
    /// Check what Sandtree needs, and say how to fix what is missing
    Doctor {
        /// Also try a snapshot, a rollback and a fork on the running daemon
        #[arg(long)]
        vm: bool,
    },
    /// Run the daemon in the foreground, on this machine's KVM
    Serve {
        /// Take everything from a file that `up` wrote
        #[arg(long, hide = true)]
        launch: Option<PathBuf>,
    },
    /// Put Firecracker, the kernel and images into a new folder, for machines that have no internet
    Bundle(bundle::Options),
    /// Run a shell script as root in the emulated host
    #[command(hide = true)]
    HostShell { script: String },
    #[command(name = sandtree_host::BUILDER_COMMAND, hide = true)]
    Builder,
    #[command(name = sandtree_host::RECIPES_COMMAND, hide = true)]
    Recipes,
    #[command(name = sandtree_host::GATEWAY_COMMAND, hide = true)]
    Gateway,
    #[command(name = sandtree_host::AGENT_COMMAND, hide = true)]
    AgentService,
    #[command(name = sandtree_host::ROLE_COMMAND, hide = true)]
    HostRole { arguments: Vec<String> },
}

/// Runs one command. Call it outside any tokio runtime.
pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Up(options) => up::run(&home()?, &options)?,
        Command::Down { force } => down::run(&home()?, force)?,
        Command::Doctor { vm } => return doctor::run(&home()?, vm),
        Command::Serve { launch: Some(file) } => serve::launched(&file)?,
        Command::Serve { launch: None } => serve::run(&home()?)?,
        Command::Bundle(options) => bundle::run(&home()?, &options)?,
        Command::HostShell { script } => return host_shell(&script),
        Command::Builder => builder::run(&home()?)?,
        Command::Recipes => recipes::run(&home()?)?,
        Command::Gateway => gateway::run(&home()?)?,
        Command::AgentService => agent::run(&home()?)?,
        Command::HostRole { arguments } => sandtree_host::run_role(home, &arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn host_shell(script: &str) -> Result<ExitCode> {
    let output = emulated::shell(&home()?, script)?;
    io::stdout().write_all(output.stdout.as_bytes())?;
    io::stderr().write_all(output.stderr.as_bytes())?;
    Ok(u8::try_from(output.exit_code).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// For a process that its keeper has started. The keeper holds the other end of the input, and writes nothing.
fn end_with_parent() {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
}

fn home() -> Result<Home> {
    Home::at(sandtree_client::home()?)
}

fn cache(home: &Home) -> Result<Cache> {
    Cache::from_env(system::cache_dir(home))
}

/// The home's configuration, with the files that it names read and checked.
fn configuration(home: &Home) -> Result<Configuration> {
    let file = home.config_file();
    let mut config = Configuration::load(&file)?;
    let prepared = config.daemon.prepared(home.root(), config.host.listen);
    config.daemon = prepared.with_context(|| format!("can't use {}", file.display()))?;
    for front in [service::Front::gateway(&config), service::Front::agent(&config)] {
        front.tls().with_context(|| format!("can't use {}", file.display()))?;
    }
    Ok(config)
}

/// With TLS, what the home's clients are to trust.
fn trusted(config: &Configuration) -> Option<&str> {
    config.daemon.tls.as_ref().map(|tls| tls.ca.as_ref().unwrap_or(&tls.certificate).text())
}

/// A client of this home's own daemon, wherever `SANDTREE_URL` points.
fn client(home: &Home) -> Result<Client> {
    Ok(Client::new(sandtree_client::Config::from_home(home.root())?)?)
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Runs calls to this home's daemon. An emulated host that freezes under them is reported as such, and not waited for.
async fn watched<T>(home: &Home, deadline: Duration, calls: impl Future<Output = Result<T>>) -> Result<T> {
    let watch = async {
        while home.running() == Some(sandtree_host::Engine::Emulated) {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let home = home.clone();
            tokio::task::spawn_blocking(move || emulated::ping(&home)).await??;
        }
        std::future::pending().await
    };
    tokio::select! {
        result = calls => result,
        result = watch => result,
        () = tokio::time::sleep(deadline) => anyhow::bail!("the daemon did not answer in {} s", deadline.as_secs()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Configuration> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.toml"), text).unwrap();
        configuration(&Home::at(folder.path()).unwrap())
    }

    #[test]
    fn the_shipped_configuration_shows_every_default() {
        let shipped = include_str!("../../../../packaging/config.toml");
        assert_eq!(load(shipped).unwrap(), load("").unwrap());

        // Settings are commented out with no space after the mark, and prose and examples have one.
        let all: Vec<_> = shipped.lines().map(|line| line.strip_prefix('#').unwrap_or(line)).collect();
        let all = all.into_iter().filter(|line| !line.starts_with(' ')).collect::<Vec<_>>().join("\n");
        let (config, defaults) = (load(&all).unwrap(), Configuration::default());
        assert_eq!((&config.daemon, config.emulated), (&defaults.daemon, defaults.emulated));
        assert_eq!(config.gateway, sandtree_gateway::Settings { port: 7421.try_into().ok(), ..defaults.gateway });
        assert_eq!(config.agent, sandtree_agent::Settings { port: 7422.try_into().ok(), ..defaults.agent });
        let shown: toml::Table = all.parse().unwrap();
        assert_shows(shown.get("daemon"), &toml::Value::try_from(defaults.daemon).unwrap(), "daemon");
    }

    fn assert_shows(shown: Option<&toml::Value>, default: &toml::Value, path: &str) {
        let Some(table) = default.as_table() else {
            return assert!(shown.is_some(), "packaging/config.toml lacks {path}");
        };
        for (key, value) in table {
            assert_shows(shown.and_then(|shown| shown.get(key)), value, &format!("{path}.{key}"));
        }
    }

    #[test]
    fn settings_that_would_stop_the_daemon_are_refused_before_it_starts() {
        let jwt = "[daemon.jwt]\nissuer = 'i'\naudience = 'a'\n";
        for (text, words) in [
            ("[host]\nlisten = '0.0.0.0'", "without TLS"),
            ("[daemon.tls]\ncertificate = 'absent.pem'\nkey = 'absent.pem'", "absent.pem, which the configuration"),
            ("[daemon.tls]\ncertificate = 'config.toml'\nkey = 'config.toml'", "config.toml holds no certificate"),
            ("[daemon.tls]\ncertificate = 1", "must be the path of a file"),
            (jwt, "either `keys` or `keys_url`"),
            (&format!("{jwt}keys_url = 'http://issuer.invalid/'"), "must start with https://"),
            ("[daemon.images.registries.'https://a.test']", "must name a host"),
            ("[daemon.images.registries.'a.test']\nusername = 'u'", "both `username` and `password_file`"),
            ("[daemon.images.registries.'a.test']\nmirrors = ['b.test']", "must start with https://"),
            ("[gateway]\nlisten = '0.0.0.0'", "without TLS"),
            ("[agent]\nlisten = '0.0.0.0'", "without TLS"),
            ("[[agent.models]]\nname = 'm'\nkey = 'k'", "unknown field `key`"),
            ("[gateway]\nport = 0", "line 2"),
            ("[gateway.e2b]\ndomain = '*.a.test'", "must be a host name"),
            ("[gateway.e2b]\nnetwork = ''", "expected none, open"),
            ("[daemon]\nfirst_uid = 5", "first_uid is 5"),
            ("[daemon]\nspare_jails = 257", "the most is 256"),
            ("[daemon.admission]\novercommit = nan", "0.01 to 1000"),
            ("[daemon.quota]\nrequests_per_second = 0", "line 2"),
            ("[daemon.quota.tenants.Acme]", "is not a tenant"),
        ] {
            let error = format!("{:#}", load(text).unwrap_err());
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn an_error_in_the_daemons_table_names_key_and_line() {
        let error = format!("{:#}", load("[daemon]\n\nmax_sandboxes = -1").unwrap_err());
        assert!(error.contains("config.toml: line 3, `max_sandboxes = -1`"), "{error}");
    }
}
