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
    signals::{self, StopSignals},
};

/// How long a command has to clean up after Ctrl-C, before it is killed.
const GRACE: Duration = Duration::from_secs(2);
const KILL_DEADLINE: Duration = Duration::from_secs(30);
const TIMED_OUT: u8 = 124;

/// What it does to the command if we stop before it does.
#[derive(Clone, Copy, PartialEq)]
pub enum OnLeave {
    KillCommand,
    Detach,
}

pub struct Session {
    pub command: Command,
    pub input: bool,
    pub terminal: bool,
    pub on_leave: OnLeave,
}

enum SessionEnd {
    Ended(CommandResult),
    Signalled(i32),
    /// The user typed `~.`.
    Escaped,
}

impl Session {
    pub async fn run(self, events: Events, mut stops: StopSignals) -> Result<ExitCode> {
        // By the time this returns, the terminal is restored, and the command no longer waits for us to read.
        let outcome = self.relay(events, &mut stops).await;
        let gone = match &outcome {
            Ok(outcome) => matches!(outcome, SessionEnd::Ended(_)),
            // The output fails only if the command or the daemon is gone. Local errors leave it running.
            Err(error) => error.is::<sandtree_client::Error>() && !error.is::<input::SendFailed>(),
        };
        if !gone && self.on_leave == OnLeave::KillCommand {
            end_command(async { self.command.kill().await.map(drop) }, &mut stops).await;
        }
        Ok(match outcome? {
            SessionEnd::Ended(result) => exit_code(&result),
            SessionEnd::Signalled(signal) => signals::exit_code(signal),
            SessionEnd::Escaped if self.on_leave == OnLeave::Detach => ExitCode::SUCCESS,
            SessionEnd::Escaped => signals::exit_code(Signal::SIGHUP as i32),
        })
    }

    async fn relay(&self, events: Events, stops: &mut StopSignals) -> Result<SessionEnd> {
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
                return Ok(SessionEnd::Ended(printed?.result.context("the output stopped with no end")?));
            }
            escaped = input => return escaped.map(|()| SessionEnd::Escaped),
            failed = resizes => match failed? {},
        };
        if self.on_leave == OnLeave::KillCommand {
            // It gets the signal first, as a local program would, and its last words are shown.
            let final_output = timeout(GRACE, async { tokio::join!(self.command.signal(signal), output) });
            tokio::select! {
                _ = final_output => {}
                _ = stops.next() => {}
            }
        }
        Ok(SessionEnd::Signalled(signal))
    }
}

/// Waits for `end`, unless the user insists or the daemon doesn't answer.
pub async fn end_command(end: impl Future<Output = sandtree_client::Result<()>>, stops: &mut StopSignals) {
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
    let note_dropped = |dropped: u64, stream: &str| {
        if dropped > 0 {
            print::note(format_args!("{dropped} bytes of {stream} were dropped here"));
        }
    };
    while let Some(event) = events.next().await.map_err(explain)? {
        match event {
            Event::Stdout(output) => {
                note_dropped(output.dropped_bytes, "standard output");
                printed.stdout_lost_middle |= has_begun && output.dropped_bytes > 0;
                has_begun |= !output.data.is_empty();
                print::stdout(output.data).await?;
            }
            Event::Stderr(output) => {
                note_dropped(output.dropped_bytes, "standard error");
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
    u8::try_from(result.exit_code).unwrap_or(failure::OWN_FAILURE).into()
}
