//! Commands, from the request to the outcome, through any number of restarts.

mod arch;
mod child;
mod plan;
mod reaper;
mod run;
mod stdio;
mod terminal;

use std::{
    fs::File,
    io,
    os::fd::OwnedFd,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use sandtree_proto::{
    guest::v1::{Exec, Exit, outcome},
    v1::TerminalSize,
};
use tokio::sync::watch;

use self::run::Run;
use crate::{
    failure::{Result, invalid},
    stream::Output,
    system::GuestSystem,
    task::{STDERR, STDOUT, Task},
};

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(5);
/// A service that ran this long starts its back-off afresh.
const HEALTHY_RUN: Duration = Duration::from_secs(10);

/// A freeze goes ahead without a child whose exec hangs.
const START_DEADLINE: Duration = Duration::from_secs(5);

pub struct Commands {
    etc: PathBuf,
    system: Option<Rc<GuestSystem>>,
    /// Opened once, so that commands still start after the workload has removed it.
    null: OwnedFd,
    frozen: watch::Sender<bool>,
    /// How many children have yet to leave the agent's memory for their own programs.
    starting: watch::Sender<usize>,
}

impl Commands {
    pub fn new(etc: PathBuf, system: Option<Rc<GuestSystem>>) -> io::Result<Self> {
        reaper::start()?;
        let (frozen, starting) = Default::default();
        Ok(Self { etc, system, null: File::open("/dev/null")?.into(), frozen, starting })
    }

    /// New processes wait while the workload is frozen.
    pub fn set_frozen(&self, frozen: bool) {
        self.frozen.send_replace(frozen);
    }

    /// Waits until no child shares the agent's memory: CRIU can't save one that does. Returns whether new processes
    /// are still held back.
    pub async fn finish_starting(&self) -> bool {
        let _ = tokio::time::timeout(START_DEADLINE, self.starting.subscribe().wait_for(|&count| count == 0)).await;
        *self.frozen.borrow()
    }

    /// Readies `task` for the requests that follow, and returns the work to be done.
    pub fn start(
        self: &Rc<Self>,
        task: &Arc<Task>,
        user: String,
        mut exec: Exec,
    ) -> Result<impl Future<Output = ()> + use<>> {
        let terminal = exec.terminal.as_ref().map(terminal_size).transpose()?;
        task.update(|state| {
            state.terminal = terminal;
            state.input.write(0, &std::mem::take(&mut exec.input), !exec.open_input && terminal.is_none())
        })?;
        let (commands, task) = (self.clone(), task.clone());
        Ok(async move {
            match commands.launch(&task, &user, &exec).await {
                None => task.finish(outcome::Kind::Exit(killed())),
                Some(Err(failure)) => task.finish(outcome::Kind::Failure(failure)),
                Some(Ok(run)) if exec.restart => Box::pin(commands.keep_running(run, &task, &user, &exec)).await,
                Some(Ok(mut run)) => {
                    task.finish(outcome::Kind::Exit(run.supervise(&task, false).await));
                    run.supervise_background(&task).await;
                }
            }
        })
    }

    /// Starts a run once the workload is thawed, unless the task is stopped first.
    async fn launch(&self, task: &Task, user: &str, exec: &Exec) -> Option<Result<Run>> {
        let mut frozen = self.frozen.subscribe();
        tokio::select! {
            biased;
            () = task.stopped() => return None,
            _ = frozen.wait_for(|frozen| !frozen) => {}
        }
        self.starting.send_modify(|count| *count += 1);
        let started = Run::start(self, task, user, exec).await;
        self.starting.send_modify(|count| *count -= 1);
        Some(started.inspect(|run| {
            task.update(|state| {
                state.pid = run.pid();
                if state.started.is_none() {
                    state.started = Some(Ok(run.pid()));
                } else {
                    state.restarts = state.restarts.saturating_add(1);
                }
            });
        }))
    }

    async fn keep_running(&self, first: Run, task: &Arc<Task>, user: &str, exec: &Exec) {
        let mut next: Option<Result<Run>> = Some(Ok(first));
        let mut total = killed();
        let mut back_off = FIRST_BACK_OFF;
        while let Some(started) = next {
            match started {
                Ok(mut run) => {
                    let began = Instant::now();
                    let exit = run.supervise(task, true).await;
                    total = Exit {
                        cpu_micros: total.cpu_micros + exit.cpu_micros,
                        peak_memory_bytes: total.peak_memory_bytes.max(exit.peak_memory_bytes),
                        ..if exit.killed { exit } else { total }
                    };
                    if began.elapsed() >= HEALTHY_RUN {
                        back_off = FIRST_BACK_OFF;
                    }
                    let task = task.clone();
                    tokio::task::spawn_local(async move { run.supervise_background(&task).await });
                }
                Err(failure) => task.update(|state| {
                    let stream = if state.terminal.is_some() { STDOUT } else { STDERR };
                    state.outputs[stream].push(format!("sandtree: {}\n", failure.message).as_bytes());
                }),
            }
            let backed_off = async {
                tokio::time::sleep(back_off).await;
                // Each run's last output is taken even past the capacity, which must not add up.
                task.until(|state| state.outputs.iter().all(Output::has_capacity)).await;
            };
            tokio::select! {
                () = task.stopped() => {}
                () = backed_off => {}
            }
            back_off = (back_off * 2).min(LONGEST_BACK_OFF);
            // They were meant for the run that has ended.
            task.update(|state| state.signals.clear());
            next = self.launch(task, user, exec).await;
        }
        task.finish(outcome::Kind::Exit(total));
    }
}

/// The end of a command that was killed while it had no process.
fn killed() -> Exit {
    Exit { signal: libc::SIGKILL, killed: true, ..Exit::default() }
}

/// Rows and columns. Zero stands for the usual 24 by 80.
pub fn terminal_size(size: &TerminalSize) -> Result<(u16, u16)> {
    let side = |length, usual| match u16::try_from(length) {
        Ok(0) => Ok(usual),
        Ok(length) => Ok(length),
        Err(_) => Err(invalid(format!("a terminal has at most {} rows and columns", u16::MAX))),
    };
    Ok((side(size.rows, 24)?, side(size.columns, 80)?))
}
