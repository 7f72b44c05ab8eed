//! What guests do, which is the same on both sides: one long-lived Python process, told what to do by short commands.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub const DISK_MIB: u32 = 2048;
/// Where `workload.py` serves plain streams.
pub const STREAM_PORT: u32 = 5000;
const REQUEST_SCRIPT: &str = r#"echo "$0" >/dev/shm/requests && read -r answer </dev/shm/answers && echo "$answer""#;

/// A warm script that follows the template's own, and leaves the workload holding half of the memory.
pub fn warm_script(template_script: &str, memory_mib: u32) -> String {
    format!(
        "set -e\n(\n:\n{template_script}\n)\n\
         mkfifo -m 666 /dev/shm/requests /dev/shm/answers\n\
         cat >/dev/shm/workload.py <<'WORKLOAD'\n{}WORKLOAD\n\
         test \"$(python3 /dev/shm/workload.py {} &)\" = ready\n",
        include_str!("workload.py"),
        memory_mib / 2
    )
}

/// A running guest of either side.
pub trait Guest {
    /// Runs a command as the template's user, and gives its output. It must succeed.
    fn run(&mut self, argv: &[&str]) -> Result<String>;

    fn run_true(&mut self) -> Result<()> {
        self.run(&["true"]).map(drop)
    }

    fn request(&mut self, name: &str, number: u128) -> Result<u32> {
        let answer = self.run(&["/bin/sh", "-c", REQUEST_SCRIPT, &format!("{name} {number}")])?;
        answer.trim().parse().with_context(|| format!("the workload answered {name} with {answer:?}"))
    }

    /// Changes 4 MiB of memory and 1 MiB of files. The same `turn` changes the same places.
    fn step(&mut self, turn: usize) -> Result<()> {
        self.request("step", turn as u128 + 1).map(drop)
    }

    fn read(&mut self, mib: u32) -> Result<()> {
        let pages = self.request("read", mib.into())?;
        ensure!(pages == mib << 8, "the workload read {pages} pages, and not {mib} MiB");
        Ok(())
    }

    /// The longest that a process which wakes every `tick` is kept from running during `operation`.
    fn longest_gap(&mut self, tick: Duration, operation: impl FnOnce(&mut Self) -> Result<()>) -> Result<Duration> {
        self.request("watch", tick.as_micros())?;
        operation(self)?;
        Ok(Duration::from_micros(self.request("gap", 0)?.into()))
    }
}
