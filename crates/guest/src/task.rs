//! A task's state, shared by the link and whatever does the work: a future for a command, a thread for files.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};
use sandtree_proto::guest::v1::{Outcome, Poll, Progress, outcome};
use tokio::sync::Notify;

use crate::{
    failure::Result,
    stream::{Input, Output},
};

pub const STDOUT: usize = 0;
pub const STDERR: usize = 1;

#[derive(Default)]
pub struct Task {
    state: Mutex<State>,
    futures: Notify,
    threads: Condvar,
}

#[derive(Default)]
pub struct State {
    /// The answer to Start: the first process id.
    pub started: Option<Result<u32>>,
    pub input: Input,
    pub outputs: [Output; 2],
    pub outcome: Option<outcome::Kind>,
    pub pid: u32,
    pub restarts: u32,
    /// Set by Kill, and by Release before the outcome.
    pub stopped: bool,
    /// Signals not yet sent.
    pub signals: Vec<i32>,
    pub nonces: VecDeque<u64>,
    /// Rows and columns, if there is a terminal.
    pub terminal: Option<(u16, u16)>,
}

impl Task {
    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.lock())
    }

    /// Changes the state, and has every waiter look again.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.futures.notify_waiters();
        self.threads.notify_all();
        result
    }

    pub async fn wait_for<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            // Made before looking, or a thread's update in between would be missed.
            let changed = self.futures.notified();
            if let Some(value) = ready(&mut self.state.lock()) {
                return value;
            }
            changed.await;
        }
    }

    pub async fn until(&self, ready: impl Fn(&State) -> bool) {
        self.wait_for(|state| ready(state).then_some(())).await;
    }

    pub async fn stopped(&self) {
        self.until(|state| state.stopped).await;
    }

    pub fn block_until(&self, ready: impl Fn(&State) -> bool) {
        self.threads.wait_while(&mut self.state.lock(), |state| !ready(state));
    }

    /// Sets the outcome, once. A Start that is still unanswered gets it too.
    pub fn finish(&self, outcome: outcome::Kind) {
        self.update(|state| {
            state.started.get_or_insert_with(|| match &outcome {
                outcome::Kind::Failure(failure) => Err(failure.clone()),
                _ => Ok(0),
            });
            state.outcome.get_or_insert(outcome);
            state.input.abandon();
        });
    }
}

impl State {
    pub fn acknowledge(&mut self, poll: &Poll) -> Result<()> {
        let [stdout, stderr] = &mut self.outputs;
        let counts = (stdout.position(poll.stdout_offset)?, stderr.position(poll.stderr_offset)?);
        stdout.acknowledge(counts.0);
        stderr.acknowledge(counts.1);
        Ok(())
    }

    /// The answer to an acknowledged `poll`, if there is news.
    pub fn progress(&mut self, poll: &Poll) -> Option<Result<Progress>> {
        // Fails if a later Poll has overtaken this one.
        if let Err(failure) = self.acknowledge(poll) {
            return Some(Err(failure));
        }
        let [stdout, stderr] = self.outputs.each_mut().map(Output::chunk);
        let last = stdout.len() + stderr.len() == self.outputs.iter().map(Output::len).sum::<usize>();
        let outcome = self.outcome.as_ref().filter(|_| last).map(|kind| Outcome { kind: Some(kind.clone()) });
        let news = !stdout.is_empty() || !stderr.is_empty() || outcome.is_some() || self.restarts != poll.restarts;
        news.then_some(Ok(Progress { stdout, stderr, outcome, restarts: self.restarts, pid: self.pid }))
    }
}
