//! What a running job has spent of its budgets.

use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{model::Spent, outcome::StopReason, spec::Budgets};

pub struct BudgetTracker {
    limits: Budgets,
    state: Mutex<State>,
}

struct State {
    /// Its seconds are those before `running_since`.
    spent: Spent,
    /// None while the clock is paused.
    running_since: Option<Instant>,
}

fn ran_out(limit: u64, unit: &str) -> StopReason {
    StopReason::Final(format!("the budget of {limit} {unit} ran out"))
}

impl BudgetTracker {
    pub fn new(limits: Budgets, spent: Spent) -> Self {
        Self { limits, state: Mutex::new(State { spent, running_since: Some(Instant::now()) }) }
    }

    pub fn reset(&self) {
        *self.state.lock() = State { spent: Spent::default(), running_since: Some(Instant::now()) };
    }

    pub fn spent(&self) -> Spent {
        let State { spent, running_since } = *self.state.lock();
        Spent { seconds: spent.seconds + running_since.map_or(0, |it| it.elapsed().as_secs()), ..spent }
    }

    pub fn pause_clock(&self) {
        let State { spent, running_since } = &mut *self.state.lock();
        spent.seconds += running_since.take().map_or(0, |it| it.elapsed().as_secs());
    }

    pub fn resume_clock(&self) {
        self.state.lock().running_since.get_or_insert_with(Instant::now);
    }

    /// Returns when the budget of time has run out.
    pub async fn timed_out(&self) -> StopReason {
        while let left @ 1.. = self.limits.seconds.saturating_sub(self.spent().seconds) {
            sleep(Duration::from_secs(left)).await;
        }
        ran_out(self.limits.seconds, "seconds")
    }

    pub fn take_step(&self) -> Result<()> {
        let spent = &mut self.state.lock().spent;
        ensure!(spent.steps < self.limits.steps, ran_out(self.limits.steps, "steps"));
        spent.steps += 1;
        Ok(())
    }

    pub fn require_tokens(&self) -> Result<()> {
        ensure!(self.spent().tokens() < self.limits.tokens, ran_out(self.limits.tokens, "tokens"));
        Ok(())
    }

    pub fn add_tokens(&self, spent: Spent) {
        self.state.lock().spent += spent;
    }
}
