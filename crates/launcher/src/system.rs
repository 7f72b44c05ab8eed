//! The machine's own daemon: root runs it, usually under systemd, and the members of a group use it.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::unistd::{Group, geteuid};
use sandtree_client::{
    Client, Config, SYSTEM_HOME,
    proto::{SYSTEM_GROUP, SYSTEM_SOCKET},
};
use sandtree_home::{Engine, Home};
use sandtree_image::{
    Cache, Quiet, Report,
    tool::{self, Tool},
};

use crate::daemon::block_on;

const SYSTEM_CACHE: &str = "/var/cache/sandtree";
const SYSTEMCTL: Tool = Tool { program: "systemctl", package: "systemd" };
/// The unit's own `TimeoutStartSec`, and a little more.
const START_DEADLINE: Duration = Duration::from_secs(3700);

fn is_unit_home(home: &Home) -> bool {
    home.root() == Path::new(SYSTEM_HOME)
}

fn is_roots_own(home: &Home) -> bool {
    geteuid().is_root() && env::home_dir().is_some_and(|folder| home.root() == folder.join(".sandtree"))
}

/// One home at most serves the machine's users: the unit's or, where there is none, root's own.
fn is_shared(home: &Home) -> bool {
    is_unit_home(home) || is_roots_own(home) && !Path::new(SYSTEM_HOME).exists()
}

pub fn cache(home: &Home) -> Result<Cache> {
    Cache::from_env(is_unit_home(home).then(|| Path::new(SYSTEM_CACHE)))
}

/// For the daemon that serves the machine's users: makes the folder where they find it.
pub fn run_dir(home: &Home) -> Result<Option<PathBuf>> {
    if !is_shared(home) || home.running().is_none_or(|engine| engine == Engine::Emulated) {
        return Ok(None);
    }
    let folder = Path::new(SYSTEM_SOCKET).with_file_name("");
    let made =
        fs::create_dir_all(&folder).and_then(|()| fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)));
    made.with_context(|| format!("can't make {}", folder.display()))?;
    Ok(Some(folder))
}

/// The machine's daemon, if it is running and this user has never had one of their own.
pub fn daemon_for(home: &Home) -> Option<Config> {
    let applies = !geteuid().is_root() && !home.has_state();
    Config::system().filter(|_| applies && std::os::unix::net::UnixStream::connect(SYSTEM_SOCKET).is_ok())
}

/// Fails, and says what to do, unless the daemon admits this user.
pub fn describe(daemon: Config) -> Result<String> {
    block_on(async {
        let client = Client::new(daemon)?;
        let (version, user) = (client.daemon().await?.version, client.caller().await?.subject);
        Ok(format!("this machine's daemon, version {version}, serves you as {user} at {}", client.url()))
    })
}

/// Root's own home hides the service's from `sudo sandtree`.
pub fn second_home(home: &Home) -> Option<String> {
    (is_roots_own(home) && Path::new(SYSTEM_HOME).exists()).then(|| {
        format!(
            "the service uses another, {SYSTEM_HOME}; to act on that, run `sudo SANDTREE_HOME={SYSTEM_HOME} sandtree`"
        )
    })
}

fn systemctl(verb: &str) -> Result<()> {
    let mut command = SYSTEMCTL.command()?;
    command.args([verb, "--quiet", "sandtree.service"]);
    tool::run(command, START_DEADLINE, &Quiet)
}

pub fn has_unit(home: &Home) -> bool {
    is_unit_home(home) && Path::new("/run/systemd/system").exists() && systemctl("is-enabled").is_ok()
}

/// Starts the home's daemon through systemd, if its unit is enabled. Only then are sandboxes paused at a shutdown.
pub fn start_unit(home: &Home, report: &dyn Report) -> Result<bool> {
    if !has_unit(home) {
        return Ok(false);
    }
    report.step("Starting sandtree.service");
    systemctl("start").context("the service did not start; `journalctl -u sandtree` says why")?;
    Ok(true)
}

/// Lets the user who ran `sudo sandtree up` use the daemon without sudo, or says why they can't.
pub fn add_sudo_user_to_group(home: &Home, engine: Engine, report: &dyn Report) {
    let Some(user) = env::var("SUDO_USER").ok().filter(|user| user != "root" && is_shared(home)) else { return };
    if engine == Engine::Emulated {
        return report.note("Only root can reach this daemon. The emulated engine needs no sudo.");
    }
    let group = Group::from_name(SYSTEM_GROUP).ok().flatten();
    if group.is_some_and(|group| group.mem.contains(&user)) {
        return;
    }
    let run = |program, arguments: &[&str]| {
        let mut command = Tool { program, package: "passwd" }.command()?;
        command.args(arguments);
        tool::output(command)
    };
    let added = run("groupadd", &["--force", "--system", SYSTEM_GROUP])
        .and_then(|_| run("usermod", &["--append", "--groups", SYSTEM_GROUP, "--", &user]));
    report.note(&match added {
        Ok(_) => format!("Added {user} to the group {SYSTEM_GROUP}, whose members use this daemon without sudo."),
        Err(error) => format!("To use this daemon without sudo, {user} must join the group {SYSTEM_GROUP}: {error:#}"),
    });
}
