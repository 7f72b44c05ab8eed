//! Runs inside the emulated host, under `init.sh`, which powers off when this returns.

use std::{
    fs::{self, File},
    io::BufReader,
    os::unix::{
        fs::FileExt,
        process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use parking_lot::Mutex;
use sandtree_home::{
    Restarts,
    emulated::{
        DAEMON_PID_FILE, LAUNCH_FILE,
        control::{self, CONTROL_PORT, LOG_PORT, MAX_OUTPUT_BYTES, Numbered, Reply, Request, ShellOutput},
    },
};

use crate::{
    poll::poll,
    supervisor::{Supervisor, supervise},
};

const STOP_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Daemon {
    pid: Option<Pid>,
    restarts: Restarts,
    stopping: bool,
}

impl Supervisor for Mutex<Daemon> {
    fn started(&self, pid: u32) -> Result<()> {
        self.lock().pid = Some(Pid::from_raw(pid.try_into()?));
        // Only tests read it, and a full root is no reason to stop supervising.
        let _ = fs::write(DAEMON_PID_FILE, format!("{pid}\n"));
        Ok(())
    }

    fn ended(&self, _: ExitStatus, restarts: Restarts) -> bool {
        let mut daemon = self.lock();
        (daemon.pid, daemon.restarts) = (None, restarts);
        !daemon.stopping
    }
}

pub fn run() -> Result<()> {
    let (log, port) = (open_port(LOG_PORT)?, open_port(CONTROL_PORT)?);
    let daemon = Arc::new(Mutex::new(Daemon::default()));
    let supervised = daemon.clone();
    thread::spawn(move || {
        while let Err(error) = supervise(Path::new(LAUNCH_FILE), log.try_clone()?, &*supervised) {
            eprintln!("can't start the daemon: {error:#}");
            thread::sleep(Duration::from_secs(1));
        }
        std::io::Result::Ok(())
    });

    let (mut requests, replies) = (BufReader::new(port.try_clone()?), Arc::new(Mutex::new(port)));
    loop {
        let (number, request): Numbered<Request> = control::receive(&mut requests)?;
        let replies = replies.clone();
        let answer = move |reply| control::send(&*replies.lock(), &(number, reply));
        match request {
            Request::Ping => {
                let restarts = daemon.lock().restarts;
                answer(Reply::Pong(restarts))?;
            }
            Request::Shell { script, deadline } => {
                thread::spawn(move || {
                    answer(
                        shell(&script, deadline).map_or_else(|error| Reply::Failed(format!("{error:#}")), Reply::Ran),
                    )
                });
            }
            Request::PowerOff => {
                answer(Reply::PoweringOff)?;
                return stop(&daemon);
            }
        }
    }
}

fn stop(daemon: &Mutex<Daemon>) -> Result<()> {
    daemon.lock().stopping = true;
    if let Some(pid) = daemon.lock().pid {
        let _ = kill(pid, Signal::SIGTERM);
    }
    poll(STOP_DEADLINE, || Ok(daemon.lock().pid.is_none().then_some(()))).map(drop)
}

fn open_port(name: &str) -> Result<File> {
    // QEMU names its ports a moment after they appear.
    let find = || {
        let mut ports = fs::read_dir("/sys/class/virtio-ports")?.flatten();
        Ok(ports.find(|port| fs::read_to_string(port.path().join("name")).is_ok_and(|text| text.trim() == name)))
    };
    let port = poll(Duration::from_secs(30), find)?.with_context(|| format!("there is no serial port {name}"))?;
    Ok(File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name()))?)
}

fn shell(script: &str, deadline: Duration) -> Result<ShellOutput> {
    // Files and not pipes, so that what the script leaves in the background doesn't delay the answer.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut command = Command::new("/bin/sh");
    // The script's text stays out of the arguments, where a search of all processes would find itself.
    command.args(["-c", r#"eval "unset SCRIPT; $SCRIPT""#]).env("SCRIPT", script).process_group(0);
    let mut child = command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
    let group = Pid::from_raw(child.id().try_into()?);
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait()));
    let Ok(status) = ended.recv_timeout(deadline) else {
        let _ = killpg(group, Signal::SIGKILL);
        anyhow::bail!("the script did not finish in {deadline:?}");
    };
    let status = status?;
    let text = |file: File| {
        let length = file.metadata()?.len();
        ensure!(length <= MAX_OUTPUT_BYTES, "the script wrote more than {} MiB", MAX_OUTPUT_BYTES >> 20);
        let mut bytes = vec![0; length.try_into()?];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    let exit_code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    Ok(ShellOutput { exit_code, stdout: text(stdout)?, stderr: text(stderr)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_gives_its_code_and_both_outputs() {
        let output = shell("echo 'it''s'\necho \"$0\" >&2; exit 7", Duration::from_secs(60)).unwrap();
        assert_eq!(output, ShellOutput { exit_code: 7, stdout: "its\n".into(), stderr: "/bin/sh\n".into() });
        assert_eq!(shell("kill -KILL $$", Duration::from_secs(60)).unwrap().exit_code, 137);
    }

    #[test]
    fn a_script_past_a_limit_is_an_error() {
        assert!(shell("sleep 600", Duration::from_millis(50)).unwrap_err().to_string().contains("did not finish"));
        let flood = shell("head -c 4194305 /dev/zero", Duration::from_secs(60));
        assert!(flood.unwrap_err().to_string().contains("more than 4 MiB"));
    }
}
