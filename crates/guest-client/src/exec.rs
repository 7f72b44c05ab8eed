//! A program that the daemon runs in a guest for an answer. It is no command: it has no record, log or checkpoint.

use std::{sync::Arc, time::Duration};

use sandtree_common::{Result, bail};

use crate::{
    errors::{guest_error, unexpected},
    link::Link,
    task::Task,
    wire::{self, outcome},
};

const STDERR_BYTES: usize = 1000;

#[derive(Debug, Default)]
pub struct ExecOutput {
    /// As a shell reports it.
    pub exit_code: i32,
    pub stdout: Vec<u8>,
    /// Its end.
    pub stderr: String,
}

/// Fails if the program takes longer than `limit` is worth on this host, or prints more than `most_bytes`.
pub async fn exec_internal(
    link: Arc<Link>,
    user: String,
    exec: wire::Exec,
    limit: Duration,
    most_bytes: usize,
) -> Result<ExecOutput> {
    let task = Task::new(link);
    let run = async {
        task.start(user, wire::start::Work::Exec(exec)).await?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            let progress = task.poll([stdout.len() as u64, stderr.len() as u64], 0).await?;
            stdout.extend(progress.stdout);
            stderr.extend(progress.stderr);
            if stdout.len() + stderr.len() > most_bytes {
                bail!(LimitReached, "the guest's answer has over {most_bytes} bytes");
            }
            let exit = match progress.outcome.and_then(|outcome| outcome.kind) {
                None => continue,
                Some(outcome::Kind::Exit(exit)) => exit,
                Some(outcome::Kind::Failure(why)) => return Err(guest_error(why)),
                Some(_) => return Err(unexpected()),
            };
            let exit_code = if exit.signal == 0 { exit.code } else { 128 + exit.signal.clamp(0, 127) };
            let stderr = String::from_utf8_lossy(&stderr[stderr.len().saturating_sub(STDERR_BYTES)..]).trim().into();
            return Ok(ExecOutput { exit_code, stdout, stderr });
        }
    };
    task.link.within(limit, run).await
}
