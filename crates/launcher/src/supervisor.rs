//! The supervisor is the process that stays when `up` returns. It keeps the daemon running, the same way on both engines.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::Instant,
};

use anyhow::{Context, Result};
use sandtree_home::{Engine, Home, HostProcess, Restarts, SUPERVISOR_LOG};
use serde::Deserialize;

use crate::{config::LogFormat, role::Role};

/// Starts the engine's supervisor, where no terminal, signal or pipe of the caller's reaches it.
pub fn spawn_detached(home: &Home, engine: Engine) -> Result<Child> {
    let (role, process) = match engine {
        Engine::Native | Engine::Container => (Role::NativeSupervisor, HostProcess::NativeSupervisor),
        Engine::Emulated => (Role::EmulatedSupervisor, HostProcess::EmulatedSupervisor),
    };
    let log = home.log_file(SUPERVISOR_LOG);
    File::create(&log)?;
    let mut command = role.command(std::env::current_exe()?, home);
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::options().append(true).open(log)?);
    let isolate = || {
        // A caller's lock or pipe would otherwise stay open for as long as the host runs. Kernels before 5.11 refuse.
        // SAFETY: close_range takes no pointers, and with this flag closes nothing before exec.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        nix::unistd::setsid().map(drop).map_err(io::Error::from)
    };
    // SAFETY: the closure only makes system calls.
    let supervisor = unsafe { command.pre_exec(isolate) }.spawn().context("can't start the supervisor")?;
    home.record(process, supervisor.id())?;
    Ok(supervisor)
}

/// What differs between the engines.
pub trait Supervisor {
    fn started(&self, pid: u32) -> Result<()>;
    /// Returns whether to start it again.
    fn ended(&self, status: ExitStatus, restarts: Restarts) -> bool;
}

/// Runs this program's `serve` on a launch file, until the supervisor says to stop.
pub fn supervise(launch_file: &Path, mut log: File, supervisor: &impl Supervisor) -> Result<()> {
    let (program, mut restarts) = (std::env::current_exe()?, Restarts::default());
    loop {
        let mut command = Command::new(&program);
        command.args(["serve", "--launch"]).arg(launch_file);
        let mut daemon = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
        let start = Instant::now();
        supervisor.started(daemon.id())?;
        let status = daemon.wait()?;
        let _ = writeln!(log, "{}", exit_message(&fs::read(launch_file).unwrap_or_default(), status));
        let pause = restarts.record_exit(status, start.elapsed());
        if !supervisor.ended(status, restarts) {
            return Ok(());
        }
        thread::sleep(pause);
    }
}

/// A line for the daemon's log, in the format that its launch file names.
fn exit_message(launch: &[u8], status: ExitStatus) -> String {
    #[derive(Deserialize)]
    struct Launch {
        log_format: LogFormat,
    }
    let message = format!("The daemon ended ({status}).");
    match serde_json::from_slice(launch) {
        Ok(Launch { log_format: LogFormat::Json }) => {
            let level = if status.success() { "INFO" } else { "ERROR" };
            serde_json::json!({ "level": level, "fields": { "message": message }, "target": module_path!() })
                .to_string()
        }
        _ => message,
    }
}
