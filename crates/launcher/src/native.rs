//! The daemon as a process of this machine.

use std::{
    fs::{self, File},
    os::fd::OwnedFd,
    path::PathBuf,
    process::ExitStatus,
    time::Duration,
};

use anyhow::{Result, bail};
use sandtree_home::{
    Engine, Home, HostProcess, Restarts,
    files::{remove_if_present, write_private},
    log,
};
use sandtree_image::Runtime;

use crate::{
    poll::poll,
    supervisor::{self, Supervisor, supervise},
};

const STOP_DEADLINE: Duration = Duration::from_secs(60);

/// Puts the daemon's runtime folder in place, and returns it.
pub fn install(home: &Home, runtime: &Runtime) -> Result<PathBuf> {
    let folder = home.root().join("runtime");
    runtime.write_to(&folder)?;
    Ok(folder)
}

/// Starts `serve --launch` on `launch` in the background, under a supervisor.
pub fn start(home: &Home, launch: &[u8]) -> Result<()> {
    write_private(&home.run_file("launch.json"), launch)?;
    remove_if_present(&home.run_file("restarts.json"))?;
    supervisor::spawn_detached(home, Engine::Native).map(drop)
}

/// Whether sandboxes are left from a daemon that has ended. Each has a folder on a tmpfs in the store.
pub fn has_sandboxes(home: &Home) -> bool {
    let is_sandbox = |entry: fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"vm-");
    let is_used = |folder| fs::read_dir(home.data_dir().join(folder)).is_ok_and(|all| all.flatten().any(is_sandbox));
    ["run", "pool/run"].into_iter().any(is_used)
}

/// The daemon's restarts, as its supervisor counts them.
pub fn restarts(home: &Home) -> Restarts {
    let file = home.process(HostProcess::NativeSupervisor).and_then(|_| fs::read(home.run_file("restarts.json")).ok());
    file.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

/// Stops the daemon and its supervisor. Sandboxes that still run are left for the next daemon to adopt.
pub fn stop(home: &Home, force: bool) -> Result<()> {
    if let Some(daemon) = home.process(HostProcess::Daemon) {
        daemon.terminate()?;
        if !daemon.ends_within(STOP_DEADLINE) && !force {
            bail!("the daemon did not stop in {} s; `sandtree down --force` kills it", STOP_DEADLINE.as_secs());
        }
    }
    // The supervisor goes first, or it would replace a daemon that did not end cleanly.
    for which in [HostProcess::NativeSupervisor, HostProcess::Daemon] {
        if let Some(process) = home.process(which).filter(|process| !process.ends_within(Duration::from_secs(1))) {
            process.kill()?;
        }
    }
    Ok(())
}

pub fn run_supervisor(home: &Home) -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    let copier = log::copy_in_background(reader, home.log_file("daemon"));
    supervise(&home.run_file("launch.json"), File::from(OwnedFd::from(writer)), home)?;
    // A VM may have inherited the pipe, so its end is not waited for.
    poll(Duration::from_millis(500), || Ok(copier.is_finished().then_some(()))).map(drop)
}

impl Supervisor for Home {
    fn started(&self, pid: u32) -> Result<()> {
        self.record(HostProcess::Daemon, pid)
    }

    fn ended(&self, status: ExitStatus, restarts: Restarts) -> bool {
        // Only a hint for `up`, which has a deadline too.
        let _ = serde_json::to_vec(&restarts).map(|json| write_private(&self.run_file("restarts.json"), &json));
        !status.success()
    }
}
