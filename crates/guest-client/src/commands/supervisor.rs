//! Supervises one command: starts it, moves its output into the logs, times it out, and records its end.

use std::{collections::BTreeMap, future::pending, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use nix::sys::signal::Signal;
use sandtree_common::Result;

use super::{Cause, Command, Phase, command::OUTPUT, record::CommandResult};
use crate::{
    errors::{guest_error, unexpected},
    wire::{self, outcome},
};

/// How far output may run ahead of a lossless reader. The rest of the ring takes what a kill flushes out.
const LEAD_BYTES: u64 = OUTPUT.tail_bytes / 2;
/// How long killed processes get to go away. One that is stuck in the kernel must not hold its command open.
const KILL_LIMIT: Duration = Duration::from_secs(30);
/// While its sandbox's output is full, a log that has more than this keeps a quarter of that at each end.
const SMALL_LOG_BYTES: u64 = 256 << 10;

/// A poll that has been sent.
pub(super) type Polled = BoxFuture<'static, Result<wire::Progress>>;

impl Command {
    /// `env` is the sandbox's.
    pub(super) async fn launch(&self, mut env: BTreeMap<String, String>, input: Bytes) -> Result<Polled> {
        // First, or a daemon that died now would leave a command that ran and that a retry runs again.
        self.save(None).await;
        let spec = self.spec();
        env.extend(spec.env.clone());
        let stdin_bytes = input.len() as u64;
        let exec = wire::Exec {
            argv: spec.argv.clone(),
            env,
            cwd: spec.cwd.clone(),
            input,
            open_input: spec.open_stdin,
            terminal: spec.terminal.map(Into::into),
            restart: spec.service.is_some(),
        };
        let starting = self.task.start(spec.user.clone(), wire::start::Work::Exec(exec));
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
    ) {
        let exit = tokio::select! {
            exit = self.copy_output(polled) => exit,
            () = self.enforce_timeout() => Ok(wire::Exit { signal: Signal::SIGKILL as i32, killed: true, ..Default::default() }),
        };
        let exit = match exit {
            Ok(exit) => exit,
            Err(_) if self.task.link.ended().is_some() => return self.owner.ended(self),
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
            self.owner.ended(self);
        };
        let releasing = self.task.link.releasing.read().await;
        if answer_first {
            answer();
        }
        self.save(Some(ending)).await;
        self.task.release();
        drop(releasing);
        if let Some(checkpoint) = checkpoint {
            self.progress.send_modify(|now| now.phase = Phase::Succeeded);
            checkpoint.await;
        }
        if !answer_first {
            answer();
        }
    }

    async fn copy_output(&self, mut polled: Option<Polled>) -> Result<wire::Exit> {
        loop {
            let is_full = self.owner.output_is_full();
            // A lossless reader must have had all that shrinking a log drops.
            self.wait_for_readers(if is_full { 0 } else { LEAD_BYTES }).await;
            let known = self.progress();
            let progress = match polled.take() {
                Some(polled) => polled.await?,
                None => self.task.poll(self.logs.each_ref().map(|log| log.end()), known.restarts).await?,
            };
            if progress.restarts != known.restarts || known.pid == 0 {
                self.progress.send_modify(|now| (now.restarts, now.pid) = (progress.restarts, progress.pid));
            }
            for (log, data) in self.logs.iter().zip([progress.stdout, progress.stderr]) {
                if is_full && !data.is_empty() && log.stored_bytes() > SMALL_LOG_BYTES {
                    log.shrink(SMALL_LOG_BYTES / 4).await;
                }
                log.append(data).await;
            }
            self.charge();
            match progress.outcome.and_then(|outcome| outcome.kind) {
                None => {}
                Some(outcome::Kind::Exit(exit)) => return Ok(exit),
                Some(outcome::Kind::Failure(failure)) => return Err(guest_error(failure)),
                Some(_) => return Err(unexpected()),
            }
        }
    }

    async fn wait_for_readers(&self, lead_bytes: u64) {
        let ends = self.logs.each_ref().map(|log| log.end());
        let near = |offsets: &[u64; 2]| {
            ends.iter().zip(offsets).all(|(end, offset)| end.saturating_sub(*offset) <= lead_bytes)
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
            match self.short_spec().timeout {
                Some(timeout) => link.until(link.running_time() + timeout.saturating_sub(self.ran())).await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = timed_out => self.stop(Cause::TimedOut),
            () = self.until_stopping() => {}
        }
        link.sleep(KILL_LIMIT).await;
    }
}

fn ending(exit: &wire::Exit, stopping: Option<Cause>, duration: Duration) -> CommandResult {
    let signal = exit.signal.clamp(0, 127);
    let exit_code = if signal == 0 { exit.code & 0xff } else { 128 + signal };
    let cause = match stopping {
        // A command that ended by itself just before the kill has not timed out.
        _ if exit.killed => stopping.unwrap_or(Cause::Killed),
        _ if exit.oom_killed && exit_code != 0 => Cause::OutOfMemory,
        _ => Cause::Exited,
    };
    let cpu_time = Duration::from_micros(exit.cpu_micros);
    CommandResult { cause, exit_code, signal, duration, cpu_time, peak_memory_bytes: exit.peak_memory_bytes }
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
