//! Runs this machine's programs, with a deadline and an error that shows what they said.

use std::{
    collections::VecDeque,
    env,
    io::{BufRead, BufReader, Read},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

use crate::{Quiet, Report};

const KEPT_LINES: usize = 20;

/// A program, and the Debian or Ubuntu package that has it.
#[derive(Debug, Clone, Copy)]
pub struct Tool {
    pub program: &'static str,
    pub package: &'static str,
}

pub const CURL: Tool = Tool { program: "curl", package: "curl" };
pub const GZIP: Tool = Tool { program: "gzip", package: "gzip" };
pub const LDD: Tool = Tool { program: "ldd", package: "libc-bin" };
pub const MMDEBSTRAP: Tool = Tool { program: "mmdebstrap", package: "mmdebstrap" };
pub const PIP: Tool = Tool { program: "pip3", package: "python3-pip" };
pub const SQFSTAR: Tool = Tool { program: "sqfstar", package: "squashfs-tools" };
pub const UNZIP: Tool = Tool { program: "unzip", package: "unzip" };
pub const XZ: Tool = Tool { program: "xz", package: "xz-utils" };

impl Tool {
    /// Looks in `PATH`, then in the folders that only root's `PATH` has.
    pub fn find(self) -> Result<PathBuf> {
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .chain(["/usr/sbin".into(), "/sbin".into()])
            .map(|folder| folder.join(self.program))
            .find(|path| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0))
            .with_context(|| format!("{} is missing; install it with `apt-get install {}`", self.program, self.package))
    }

    pub fn command(self) -> Result<Command> {
        Ok(Command::new(self.find()?))
    }
}

/// Runs a program to its end. Its standard input and output are as the caller set them.
pub fn run(mut command: Command, deadline: Duration, report: &dyn Report) -> Result<()> {
    let program = PathBuf::from(command.get_program());
    let name = program.file_name().unwrap_or_default().display();
    let mut child = command.stderr(Stdio::piped()).spawn().with_context(|| format!("can't start {name}"))?;
    // Closes our copies of its pipes, so that their other ends see it exit.
    drop(command);
    let stderr = child.stderr.take().context("no pipe for standard error")?;
    let (sender, lines) = mpsc::sync_channel(64);
    thread::spawn(move || BufReader::new(stderr).split(b'\n').map_while(Result::ok).try_for_each(|l| sender.send(l)));

    let (start, mut last) = (Instant::now(), VecDeque::new());
    let status = loop {
        if start.elapsed() > deadline {
            child.kill()?;
            child.wait()?;
            bail!("{name} did not finish in {} s:\n{}", deadline.as_secs(), Vec::from(last).join("\n"));
        }
        match lines.recv_timeout(Duration::from_millis(200)) {
            Ok(line) => {
                let line = String::from_utf8_lossy(&line).trim_end().to_owned();
                report.detail(&line);
                last.push_back(line);
                last.drain(..last.len().saturating_sub(KEPT_LINES));
            }
            Err(reason) => match child.try_wait()? {
                Some(status) => break status,
                None if reason == RecvTimeoutError::Disconnected => thread::sleep(Duration::from_millis(1)),
                None => {}
            },
        }
    };
    if !status.success() {
        bail!("{name} failed ({status}):\n{}", Vec::from(last).join("\n"));
    }
    Ok(())
}

/// Runs a quick program, and returns its standard output.
pub fn output(mut command: Command) -> Result<Vec<u8>> {
    let (mut reader, writer) = std::io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer);
    let collector = thread::spawn(move || {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes)
    });
    run(command, Duration::from_secs(300), &Quiet)?;
    Ok(collector.join().ok().context("can't collect a program's output")??)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn a_failure_shows_the_end_of_what_the_program_said() {
        let error = output(shell("seq 100 >&2; exit 3")).unwrap_err().to_string();
        assert!(error.starts_with("sh failed (exit status: 3):\n81\n") && error.ends_with("\n100"), "{error}");
    }

    #[test]
    fn a_program_is_ended_at_its_deadline() {
        let error = run(shell("exec sleep 600"), Duration::from_millis(50), &Quiet).unwrap_err();
        assert!(error.to_string().contains("did not finish"), "{error}");
    }

    #[test]
    fn a_missing_program_names_its_package() {
        let error = Tool { program: "no-such-program", package: "its-package" }.find().unwrap_err();
        assert!(error.to_string().contains("apt-get install its-package"));
    }
}
