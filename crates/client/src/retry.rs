//! Whether a failed call is tried again, and after how long.

use std::time::{Duration, Instant};

use crate::{Error, Raw, Result};

/// The retries of one call.
pub(crate) struct Retry {
    raw: Raw,
    retry_for: Duration,
    first_failure: Option<Instant>,
}

impl Retry {
    pub fn new(raw: Raw, retry_for: Duration) -> Self {
        Self { raw, retry_for, first_failure: None }
    }

    /// Waits before the next attempt, or gives the error back if there should be none.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        let failing_for = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let answered = self.raw.has_answered();
        let left = self.retry_for.saturating_sub(failing_for);
        // A delay that ends after the deadline is not worth starting.
        let asked = error.retry_after().unwrap_or_default();
        if !error.is_transient() || !answered || asked >= left {
            return Err(error);
        }
        // On top of what the daemon asked for, so that calls that were turned away together don't return together.
        let pause = (failing_for / 2).clamp(Duration::from_millis(50), Duration::from_secs(1));
        tokio::time::sleep(asked + pause.mul_f64(rand::random_range(0.5..1.0))).await;
        Ok(())
    }

    /// The call made progress, so the next failure starts a new wait.
    pub fn reset(&mut self) {
        self.first_failure = None;
    }
}
