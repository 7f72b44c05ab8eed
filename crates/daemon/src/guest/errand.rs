//! A program that the daemon runs in a guest for an answer. It is no command: it has no record, log or checkpoint.

use std::{sync::Arc, time::Duration};

use super::{
    Link, Task, failure, unexpected,
    wire::{self, outcome},
};
use crate::error::{Error, Reason, Result};

const STDERR_BYTES: usize = 1000;

#[derive(Debug, Default)]
pub struct Done {
    /// As a shell reports it.
    pub exit_code: i32,
    pub stdout: Vec<u8>,
    /// Its end.
    pub stderr: String,
}

/// Dropping it kills a program that has not ended.
struct Held(Task);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.release();
    }
}

/// Fails if the program takes longer than `limit` is worth on this host, or prints more than `most_bytes`.
pub async fn errand(
    link: Arc<Link>,
    user: String,
    exec: wire::Exec,
    limit: Duration,
    most_bytes: usize,
) -> Result<Done> {
    let Held(task) = &Held(Task::claim(link, rand::random::<u64>().max(1)));
    let run = async {
        task.start(user, wire::start::Work::Exec(exec)).await?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            let news = task.poll([stdout.len() as u64, stderr.len() as u64], 0).await?;
            stdout.extend(news.stdout);
            stderr.extend(news.stderr);
            if stdout.len() + stderr.len() > most_bytes {
                return Err(Error::new(
                    Reason::LimitReached,
                    format!("the guest's answer has over {most_bytes} bytes"),
                ));
            }
            let exit = match news.outcome.and_then(|outcome| outcome.kind) {
                None => continue,
                Some(outcome::Kind::Exit(exit)) => exit,
                Some(outcome::Kind::Failure(why)) => return Err(failure(why)),
                Some(_) => return Err(unexpected()),
            };
            let exit_code = if exit.signal == 0 { exit.code } else { 128 + exit.signal.clamp(0, 127) };
            let stderr = String::from_utf8_lossy(&stderr[stderr.len().saturating_sub(STDERR_BYTES)..]).trim().into();
            return Ok(Done { exit_code, stdout, stderr });
        }
    };
    task.link.within(limit, run).await
}
