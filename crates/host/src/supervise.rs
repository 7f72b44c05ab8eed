//! Keeps the daemon running, the same way on both engines.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::LogFormat;

/// A daemon that fails this many times in a row won't come up by waiting.
const HOPELESS: u32 = 3;
/// A failure after this long starts a new row.
const SETTLED: Duration = Duration::from_secs(120);

/// How the daemon has fared.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Restarts {
    failures_in_a_row: u32,
}

impl Restarts {
    /// Whether the daemon keeps failing as it starts.
    pub fn hopeless(self) -> bool {
        self.failures_in_a_row >= HOPELESS
    }

    /// Notes that the daemon ended, and returns how long to wait before the next start.
    fn after(&mut self, status: ExitStatus, ran_for: Duration) -> Duration {
        // Being stopped from outside is not the daemon's failure.
        let failed = !status.success() && !matches!(status.signal(), Some(libc::SIGKILL | libc::SIGTERM));
        self.failures_in_a_row = if failed && ran_for < SETTLED { self.failures_in_a_row.saturating_add(1) } else { 0 };
        Duration::from_millis(100 << self.failures_in_a_row.min(6))
    }
}

/// What differs between the engines.
pub(crate) trait Supervisor {
    fn started(&self, pid: u32) -> Result<()>;
    /// Returns whether to start it again.
    fn ended(&self, status: ExitStatus, restarts: Restarts) -> bool;
}

/// Runs this program's `serve` on a launch file, until the supervisor says to stop.
pub(crate) fn supervise(launch_file: &Path, mut log: File, supervisor: &impl Supervisor) -> Result<()> {
    let (program, mut restarts) = (std::env::current_exe()?, Restarts::default());
    loop {
        let mut command = Command::new(&program);
        command.args(["serve", "--launch"]).arg(launch_file);
        let mut daemon = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
        let start = Instant::now();
        supervisor.started(daemon.id())?;
        let status = daemon.wait()?;
        let _ = writeln!(log, "{}", obituary(&fs::read(launch_file).unwrap_or_default(), status));
        let pause = restarts.after(status, start.elapsed());
        if !supervisor.ended(status, restarts) {
            return Ok(());
        }
        thread::sleep(pause);
    }
}

/// A line for the daemon's log, in the format that its launch file names.
fn obituary(launch: &[u8], status: ExitStatus) -> String {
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

/// Asks until there is an answer. `None` means that the deadline passed.
pub(crate) fn poll<T>(deadline: Duration, mut ask: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        match ask()? {
            None if start.elapsed() < deadline => thread::sleep(Duration::from_millis(20)),
            answer => return Ok(answer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_quick_failures_in_a_row_are_hopeless() {
        let (failed, killed) = (ExitStatus::from_raw(1 << 8), ExitStatus::from_raw(libc::SIGKILL));
        let hopeless_after = |ends: &[(ExitStatus, u64)]| {
            let mut restarts = Restarts::default();
            for &(status, seconds) in ends {
                restarts.after(status, Duration::from_secs(seconds));
            }
            restarts.hopeless()
        };
        assert!(hopeless_after(&[(failed, 1); 3]));
        assert!(!hopeless_after(&[(killed, 1); 9]));
        assert!(!hopeless_after(&[(failed, 1), (failed, 1), (failed, 3600), (failed, 1)]));
    }
}
