//! Runs the host's programs.

use std::{
    env,
    io::{Read, Seek},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{host::Scratch, report::say};

/// Of commands in `base`.
pub const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

pub fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

/// With nothing to read, and out of reach of Ctrl-C, which must not leave a container half made.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).process_group(0);
    command
}

pub trait Run {
    /// Gives its output. It must succeed.
    fn run(&mut self) -> Result<String>;

    /// For one that leaves a container running, which inherits its output. It must write its errors to `log`.
    fn run_detached(&mut self, log: &Path) -> Result<()>;

    /// For cleaning up, where a failure can only be told.
    fn run_or_say(&mut self) {
        if let Err(error) = self.run() {
            say(format_args!("can't clean up: {error:#}"));
        }
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<String> {
        // A pipe would stay open in whatever the program leaves running.
        let mut files = [tempfile::tempfile_in(Scratch::TMPFS)?, tempfile::tempfile_in(Scratch::TMPFS)?];
        let status = self.stdout(files[0].try_clone()?).stderr(files[1].try_clone()?).status();
        let status = status.with_context(|| format!("can't run {}", self.get_program().display()))?;
        let mut texts = [Vec::new(), Vec::new()];
        for (file, text) in files.iter_mut().zip(&mut texts) {
            file.rewind().and_then(|()| file.read_to_end(text))?;
        }
        let [output, errors] = texts.map(|text| String::from_utf8_lossy(&text).into_owned());
        ensure!(
            status.success(),
            "{} failed ({status}): {}",
            self.get_program().display(),
            end_of(&(output + &errors))
        );
        Ok(output)
    }

    fn run_detached(&mut self, log: &Path) -> Result<()> {
        let status = self.stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        let errors = || end_of(&std::fs::read_to_string(log).unwrap_or_default());
        ensure!(status.success(), "{} failed ({status}): {}", self.get_program().display(), errors());
        Ok(())
    }
}

fn end_of(text: &str) -> String {
    let lines: Vec<_> = text.trim().lines().collect();
    lines[lines.len().saturating_sub(10)..].join("\n")
}
