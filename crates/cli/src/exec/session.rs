//! Joins this process's streams, terminal and signals to a command in a sandbox.

use std::{future::pending, pin::pin, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use sandtree_client::{
    Command, ErrorReason, Event, Events,
    proto::{CommandResult, EndReason},
};
use tokio::time::timeout;

use super::{input, terminal};
use crate::{
    failure, print,
    signals::{self, Stops},
};

/// How long a command has to clean up after Ctrl-C, before it is killed.
const GRACE: Duration = Duration::from_secs(2);
const KILL_DEADLINE: Duration = Duration::from_secs(30);
const TIMED_OUT: u8 = 124;

/// What it does to the command if we stop before it does.
#[derive(Clone, Copy, PartialEq)]
pub enum Leaving {
    EndsCommand,
    Detaches,
}

pub struct Session {
    pub command: Command,
    pub input: bool,
    pub terminal: bool,
    pub leaving: Leaving,
}

enum Outcome {
    Ended(CommandResult),
    Signalled(i32),
    /// The user typed `~.`.
    Escaped,
}

impl Session {
    pub async fn run(self, events: Events, mut stops: Stops) -> Result<ExitCode> {
        // By the time this returns, the terminal is restored, and the command no longer waits for us to read.
        let outcome = self.relay(events, &mut stops).await;
        let gone = match &outcome {
            Ok(outcome) => matches!(outcome, Outcome::Ended(_)),
            // The output fails only if the command or the daemon is gone. Local errors leave it running.
            Err(error) => error.is::<sandtree_client::Error>() && !error.is::<input::Failed>(),
        };
        if !gone && self.leaving == Leaving::EndsCommand {
            end_command(async { self.command.kill().await.map(drop) }, &mut stops).await;
        }
        Ok(match outcome? {
            Outcome::Ended(result) => exit_code(&result),
            Outcome::Signalled(signal) => signals::exit_code(signal),
            Outcome::Escaped if self.leaving == Leaving::Detaches => ExitCode::SUCCESS,
            Outcome::Escaped => signals::exit_code(Signal::SIGHUP as i32),
        })
    }

    async fn relay(&self, events: Events, stops: &mut Stops) -> Result<Outcome> {
        let raw = if self.terminal && self.input { terminal::TerminalMode::raw()? } else { None };
        let mut output = pin!(print_output(events));
        let input =
            async { if self.input { input::forward(&self.command, raw.is_some()).await } else { pending().await } };
        let resizes =
            async { if self.terminal { terminal::follow_size(&self.command).await } else { pending().await } };
        let signal = tokio::select! {
            biased;
            signal = stops.next() => signal,
            printed = &mut output => {
                return Ok(Outcome::Ended(printed?.result.context("the output stopped with no end")?));
            }
            escaped = input => return escaped.map(|()| Outcome::Escaped),
            failed = resizes => match failed? {},
        };
        if self.leaving == Leaving::EndsCommand {
            // It gets the signal first, as a local program would, and its last words are shown.
            let last_words = timeout(GRACE, async { tokio::join!(self.command.signal(signal), output) });
            tokio::select! {
                _ = last_words => {}
                _ = stops.next() => {}
            }
        }
        Ok(Outcome::Signalled(signal))
    }
}

/// Waits for `end`, unless the user insists or the daemon doesn't answer.
pub async fn end_command(end: impl Future<Output = sandtree_client::Result<()>>, stops: &mut Stops) {
    let why = tokio::select! {
        ended = timeout(KILL_DEADLINE, end) => match ended {
            Ok(Err(error)) if error.fault() == sandtree_client::Fault::Sandtree => error.to_string(),
            // Any other error says that there is no such command any more, or never was.
            Ok(_) => return,
            Err(_) => "the daemon didn't answer".into(),
        },
        _ = stops.next() => "interrupted again".into(),
    };
    print::note(format_args!("the command may still be running: {why}\n`sandtree commands ls ID` shows it."));
}

#[derive(Default)]
pub struct Printed {
    /// If the events included the command's end.
    pub result: Option<CommandResult>,
    /// A missing start does not count: a command that came with a snapshot never has its earlier output.
    pub stdout_lost_middle: bool,
}

/// Copies a command's output to ours.
pub async fn print_output(mut events: Events) -> Result<Printed> {
    let (mut printed, mut has_begun) = (Printed::default(), false);
    let mind_the_gap = |dropped: u64, stream: &str| {
        if dropped > 0 {
            print::note(format_args!("{dropped} bytes of {stream} were dropped here"));
        }
    };
    while let Some(event) = events.next().await.map_err(explain)? {
        match event {
            Event::Stdout(output) => {
                mind_the_gap(output.dropped_bytes, "standard output");
                printed.stdout_lost_middle |= has_begun && output.dropped_bytes > 0;
                has_begun |= !output.data.is_empty();
                print::stdout(output.data).await?;
            }
            Event::Stderr(output) => {
                mind_the_gap(output.dropped_bytes, "standard error");
                print::stderr(output.data).await?;
            }
            Event::Ended(command) => printed.result = command.result,
            _ => {}
        }
    }
    Ok(printed)
}

pub fn explain(error: sandtree_client::Error) -> anyhow::Error {
    match error.reason() {
        ErrorReason::EpochEnded => anyhow::Error::new(error).context("the sandbox was rolled back under the command"),
        _ => error.into(),
    }
}

/// Says what the code alone can't.
pub fn exit_code(result: &CommandResult) -> ExitCode {
    match result.reason() {
        EndReason::TimedOut => {
            print::note("the command timed out");
            return TIMED_OUT.into();
        }
        EndReason::OutOfMemory => print::note("the command ran out of memory\nCreate a sandbox with more `--memory`."),
        EndReason::Killed => print::note("the command was killed"),
        EndReason::Exited | EndReason::Unspecified => {}
    }
    u8::try_from(result.exit_code).unwrap_or(failure::OURS).into()
}
