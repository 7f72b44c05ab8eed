//! An emulated host that is running: where things are inside it, and the calls that its init answers.

pub mod control;

use std::{
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    time::Duration,
};

use anyhow::{Result, bail};
pub use control::ShellOutput;
use control::{Reply, Request};

use crate::{
    files::remove_if_present,
    home::{DEFAULT_PORT, Home, HostProcess},
    restarts::Restarts,
};

/// Where things are inside the emulated host.
pub const DATA_DIR: &str = "/var/lib/sandtree";
pub const RUNTIME_DIR: &str = "/usr/lib/sandtree";
pub const SOCKET: &str = "/run/sandtree/daemon.sock";
pub const DAEMON_PID_FILE: &str = "/run/daemon.pid";
/// QEMU's address for its first guest, to which it forwards the home's port.
pub const LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(10, 0, 2, 15), DEFAULT_PORT));
/// Read at each start of the daemon.
pub const LAUNCH_FILE: &str = "/etc/launch.json";

/// A file in the home's `run/`, outside, that exists while the host boots.
pub const INITRAMFS: &str = "host.cpio";

/// A host that is silent for this long counts as frozen.
const PING_DEADLINE: Duration = Duration::from_secs(45);
const POWER_OFF_DEADLINE: Duration = Duration::from_secs(180);
const SHELL_DEADLINE: Duration = Duration::from_secs(300);

/// Asks the host's init about the daemon's restarts. A frozen host is reported as one.
pub fn ping(home: &Home) -> Result<Restarts> {
    match control::call(home, Request::Ping, PING_DEADLINE) {
        Ok(Reply::Pong(restarts)) => Ok(restarts),
        _ if home.process(HostProcess::Qemu).is_some() => bail!(
            "the emulated host is frozen: QEMU runs, but nothing in it has answered for {} s. \
             `sandtree down --force` cuts its power; snapshots survive that, and running sandboxes don't",
            PING_DEADLINE.as_secs()
        ),
        _ => bail!("the emulated host is not running{}", home.log_tails()),
    }
}

/// Runs a busybox shell script as root in the emulated host, for up to five minutes. Callers may overlap.
pub fn shell(home: &Home, script: &str) -> Result<ShellOutput> {
    shell_within(home, script, SHELL_DEADLINE)
}

/// As [`shell`]. At the deadline the script's process group is killed, and the call fails.
pub fn shell_within(home: &Home, script: &str, deadline: Duration) -> Result<ShellOutput> {
    let request = Request::Shell { script: script.into(), deadline };
    match control::call(home, request, deadline.saturating_add(PING_DEADLINE))? {
        Reply::Ran(output) => Ok(output),
        other => bail!("the emulated host answered {other:?}"),
    }
}

/// Stops the daemon, unmounts the state disk and powers off. Sandboxes that still run are lost.
pub fn power_off(home: &Home) -> Result<()> {
    if let Some(qemu) = home.process(HostProcess::Qemu) {
        // The host may be gone before its answer is.
        let asked = control::call(home, Request::PowerOff, PING_DEADLINE);
        if !qemu.ends_within(if asked.is_ok() { POWER_OFF_DEADLINE } else { Duration::from_secs(5) }) {
            bail!("the emulated host did not power off; `sandtree down --force` cuts its power");
        }
    }
    power_cut(home)
}

/// Kills this home's QEMU, and returns when it is gone. The state disk keeps what the host had written to it.
pub fn power_cut(home: &Home) -> Result<()> {
    kill(home)?;
    // Left by an `up` that was interrupted.
    Ok(remove_if_present(&home.run_file(INITRAMFS))?)
}

/// As [`power_cut`], but leaves the initramfs for another boot.
pub fn kill(home: &Home) -> Result<()> {
    if let Some(qemu) = home.process(HostProcess::Qemu) {
        qemu.kill()?;
    }
    // The supervisor follows by itself, once it has written the last of the logs.
    match home.process(HostProcess::EmulatedSupervisor) {
        Some(supervisor) if !supervisor.ends_within(Duration::from_secs(5)) => supervisor.kill(),
        _ => Ok(()),
    }
}
