//! The daemon as a process of this machine.

use std::{
    fs::{self, File},
    os::fd::OwnedFd,
    path::PathBuf,
    process::ExitStatus,
    time::Duration,
};

use anyhow::{Result, bail};
use nix::sys::signal::Signal;
use sandtree_image::Runtime;

use crate::{
    Home, Restarts,
    home::{remove_if_present, write_private},
    keeper, log,
    supervise::{Supervisor, supervise},
};

const STOP_DEADLINE: Duration = Duration::from_secs(60);

/// Puts the daemon's runtime folder in place, and returns it.
pub fn install(home: &Home, runtime: &Runtime) -> Result<PathBuf> {
    let folder = home.root().join("runtime");
    runtime.write_to(&folder)?;
    Ok(folder)
}

/// Starts `serve --launch` on `launch` in the background, under a keeper.
pub fn start(home: &Home, launch: &[u8]) -> Result<()> {
    write_private(&home.run_file("launch.json"), launch)?;
    remove_if_present(&home.run_file("restarts.json"))?;
    keeper::detach(home, "native-keeper").map(drop)
}

/// Makes the calling process this home's daemon, however it was started, so that `down` finds it.
pub fn claim(home: &Home) -> Result<()> {
    home.record("daemon", std::process::id())
}

/// Whether VMs are left from a daemon that has ended. Each has a folder on a tmpfs in the store.
pub fn has_vms(home: &Home) -> bool {
    let is_used = |folder| fs::read_dir(home.data_dir().join(folder)).is_ok_and(|mut vms| vms.next().is_some());
    ["run", "pool/run"].into_iter().any(is_used)
}

/// How the keeper's daemon has fared.
pub fn restarts(home: &Home) -> Restarts {
    let file = home.process("native-keeper").and_then(|_| fs::read(home.run_file("restarts.json")).ok());
    file.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

/// Stops the daemon and its keeper. VMs that still run are left for the next daemon to adopt.
pub fn stop(home: &Home, force: bool) -> Result<()> {
    if let Some(daemon) = home.process("daemon") {
        daemon.signal(Signal::SIGTERM)?;
        if !daemon.ends_within(STOP_DEADLINE) && !force {
            bail!("the daemon did not stop in {} s; `sandtree down --force` kills it", STOP_DEADLINE.as_secs());
        }
    }
    // The keeper goes first, or it would replace a daemon that did not end cleanly.
    for name in ["native-keeper", "daemon"] {
        if let Some(process) = home.process(name).filter(|process| !process.ends_within(Duration::from_secs(1))) {
            process.kill()?;
        }
    }
    Ok(())
}

pub(crate) fn keep(home: &Home) -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    let pump = log::pump(reader, home.log_file("daemon"));
    supervise(&home.run_file("launch.json"), File::from(OwnedFd::from(writer)), home)?;
    // A VM may have inherited the pipe, so its end is not waited for.
    crate::supervise::poll(Duration::from_millis(500), || Ok(pump.is_finished().then_some(()))).map(drop)
}

impl Supervisor for Home {
    fn started(&self, pid: u32) -> Result<()> {
        self.record("daemon", pid)
    }

    fn ended(&self, status: ExitStatus, restarts: Restarts) -> bool {
        // Only a hint for `up`, which has a deadline too.
        let _ = serde_json::to_vec(&restarts).map(|json| write_private(&self.run_file("restarts.json"), &json));
        !status.success()
    }
}
