//! Where an operation's time goes, for the log at level debug.

use std::{
    fmt::Write,
    time::{Duration, Instant},
};

#[derive(Debug)]
pub struct Laps {
    started: Instant,
    /// Each step, and when it ended.
    steps: Vec<(&'static str, Duration)>,
}

impl Laps {
    pub fn start() -> Self {
        Self { started: Instant::now(), steps: Vec::new() }
    }

    /// Says that `step` has just ended.
    pub fn lap(&mut self, step: &'static str) {
        self.steps.push((step, self.started.elapsed()));
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns the whole time.
    pub fn finish(self, operation: &str) -> Duration {
        if tracing::enabled!(tracing::Level::DEBUG) {
            let (mut milliseconds, mut before) = (String::new(), Duration::ZERO);
            for (step, end) in self.steps {
                let _ = write!(milliseconds, "{step} {:.1}, ", (end - before).as_secs_f64() * 1000.0);
                before = end;
            }
            tracing::debug!(operation, milliseconds = milliseconds.trim_end_matches([',', ' ']), "timed");
        }
        self.started.elapsed()
    }
}
