//! Sees one command through: starts it, moves its output into the logs, times it out, and records its end.

use std::{collections::BTreeMap, future::pending, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use nix::sys::signal::Signal;

use super::{
    command::{Command, OUTPUT, Phase},
    record::{Cause, Ending},
};
use crate::{
    error::Result,
    guest::{
        self,
        wire::{self, outcome},
    },
};

/// How far output may run ahead of a lossless reader. The rest of the ring takes what a kill flushes out.
const LEAD_BYTES: u64 = OUTPUT.tail_bytes / 2;
/// How long killed processes get to go away. One that is stuck in the kernel must not hold its command open.
const KILL_LIMIT: Duration = Duration::from_secs(30);
/// After a plain exit, the bookkeeping waits this long, so that it doesn't delay the answer.
const ANSWER_FIRST: Duration = Duration::from_millis(10);

/// A poll that has been sent.
pub(super) type Polled = BoxFuture<'static, Result<wire::Progress>>;

impl Command {
    /// `env` is the sandbox's.
    pub(super) async fn launch(&self, mut env: BTreeMap<String, String>, input: Bytes) -> Result<Polled> {
        // First, or a daemon that died now would leave a command that ran and that a retry runs again.
        self.save(None).await;
        env.extend(self.spec.env.clone());
        let stdin_bytes = input.len() as u64;
        let exec = wire::Exec {
            argv: self.spec.argv.clone(),
            env,
            cwd: self.spec.cwd.clone(),
            input,
            open_input: self.spec.open_stdin,
            terminal: self.spec.terminal.map(Into::into),
            restart: self.spec.service.is_some(),
        };
        let starting = self.task.start(self.spec.user.clone(), wire::start::Work::Exec(exec));
        // Without waiting for the start, which saves a round trip.
        let polled = self.task.poll([0, 0], 0).boxed();
        let pid = tokio::select! {
            biased;
            pid = starting => pid?,
            // Its caller was refused. This withdraws the request, and kills the command if the guest already has it.
            () = self.until_stopping() => {
                self.task.kill();
                0
            }
        };
        self.progress.send_modify(|now| (now.phase, now.pid, now.stdin_bytes) = (Phase::Running, pid, stdin_bytes));
        Ok(polled)
    }

    /// Returns when the command has ended, or its link has.
    /// A success is reported only after what `checkpoint` gives, if it gives something.
    pub(super) async fn supervise<F: Future<Output = ()>>(
        &self,
        polled: Option<Polled>,
        checkpoint: impl FnOnce() -> Option<F>,
        report: impl Fn(),
    ) {
        let exit = tokio::select! {
            exit = self.pump(polled) => exit,
            () = self.enforce_timeout() => Ok(wire::Exit { signal: Signal::SIGKILL as i32, killed: true, ..Default::default() }),
        };
        let exit = match exit {
            Ok(exit) => exit,
            Err(_) if self.task.link.ended().is_some() => return report(),
            Err(error) => {
                self.logs[1].append(format!("sandtree: {error}\n").into()).await;
                wire::Exit { code: 125, ..Default::default() }
            }
        };
        let ending = ending(&exit, self.progress().stopping, self.ran());
        let checkpoint = (ending.cause == Cause::Exited && ending.exit_code == 0).then(checkpoint).flatten();
        // The guest keeps the outcome until the release, so a daemon that dies before then loses nothing but why it
        // killed the command.
        let answer_first = checkpoint.is_none() && self.progress().stopping.is_none();
        let answer = || {
            self.progress.send_modify(|now| now.phase = Phase::Ended(ending));
            report();
        };
        if answer_first {
            answer();
            let link = &self.task.link;
            let _ = tokio::time::timeout(link.pace.scale(ANSWER_FIRST), link.until_ended()).await;
        }
        self.save(Some(ending)).await;
        self.task.release();
        if let Some(checkpoint) = checkpoint {
            self.progress.send_modify(|now| now.phase = Phase::Succeeded);
            checkpoint.await;
        }
        if !answer_first {
            answer();
        }
    }

    async fn pump(&self, mut polled: Option<Polled>) -> Result<wire::Exit> {
        loop {
            self.wait_for_readers().await;
            let known = self.progress();
            let news = match polled.take() {
                Some(polled) => polled.await?,
                None => self.task.poll(self.logs.each_ref().map(|log| log.end()), known.restarts).await?,
            };
            if news.restarts != known.restarts || known.pid == 0 {
                self.progress.send_modify(|now| (now.restarts, now.pid) = (news.restarts, news.pid));
            }
            self.logs[0].append(news.stdout).await;
            self.logs[1].append(news.stderr).await;
            match news.outcome.and_then(|outcome| outcome.kind) {
                None => {}
                Some(outcome::Kind::Exit(exit)) => return Ok(exit),
                Some(outcome::Kind::Failure(failure)) => return Err(guest::failure(failure)),
                Some(_) => return Err(guest::unexpected()),
            }
        }
    }

    async fn wait_for_readers(&self) {
        let ends = self.logs.each_ref().map(|log| log.end());
        let near = |offsets: &[u64; 2]| {
            ends.iter().zip(offsets).all(|(end, offset)| end.saturating_sub(*offset) <= LEAD_BYTES)
        };
        let mut holds = self.holds.subscribe();
        tokio::select! {
            biased;
            _ = holds.wait_for(|holds| holds.values().all(near)) => {}
            () = self.until_stopping() => {}
            () = self.task.link.until_ended() => {}
        }
    }

    async fn until_stopping(&self) {
        // The sender is ours, so this can't fail.
        let _ = self.progress.subscribe().wait_for(|now| now.stopping.is_some()).await;
    }

    /// Returns only if killing the command has not ended it.
    async fn enforce_timeout(&self) {
        let link = &self.task.link;
        let timed_out = async {
            match self.spec.timeout {
                Some(timeout) => link.until(link.running_time() + timeout.saturating_sub(self.ran())).await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = timed_out => self.stop(Cause::TimedOut),
            () = self.until_stopping() => {}
        }
        link.patience(KILL_LIMIT).await;
    }
}

fn ending(exit: &wire::Exit, stopping: Option<Cause>, duration: Duration) -> Ending {
    let signal = exit.signal.clamp(0, 127);
    let exit_code = if signal == 0 { exit.code & 0xff } else { 128 + signal };
    let cause = match stopping {
        // A command that ended by itself just before the kill has not timed out.
        _ if exit.killed => stopping.unwrap_or(Cause::Killed),
        _ if exit.oom_killed && exit_code != 0 => Cause::OutOfMemory,
        _ => Cause::Exited,
    };
    let cpu_time = Duration::from_micros(exit.cpu_micros);
    Ending { cause, exit_code, signal, duration, cpu_time, peak_memory_bytes: exit.peak_memory_bytes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_ours_only_where_our_kill_ended_the_command() {
        let judge = |exit: wire::Exit, stopping| {
            let ending = ending(&exit, stopping, Duration::ZERO);
            (ending.cause, ending.exit_code)
        };
        let killed = wire::Exit { signal: 9, killed: true, ..Default::default() };
        assert_eq!(judge(killed, Some(Cause::TimedOut)), (Cause::TimedOut, 137));
        assert_eq!(judge(wire::Exit { code: 3, ..Default::default() }, Some(Cause::TimedOut)), (Cause::Exited, 3));
        assert_eq!(judge(wire::Exit { killed: false, oom_killed: true, ..killed }, None), (Cause::OutOfMemory, 137));
        assert_eq!(judge(wire::Exit { oom_killed: true, ..Default::default() }, None), (Cause::Exited, 0));
        assert_eq!(judge(wire::Exit { signal: i32::MAX, ..Default::default() }, None), (Cause::Exited, 255));
    }
}
