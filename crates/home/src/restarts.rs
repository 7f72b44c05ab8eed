//! Counts the daemon's failures, to slow its restarts and to tell `up` that waiting is of no use.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use nix::libc;
use serde::{Deserialize, Serialize};

/// A daemon that fails this many times in a row won't come up by waiting.
const CRASH_LOOP_FAILURES: u32 = 3;
/// A failure after this long resets the count.
const STABLE_AFTER: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Restarts {
    failures_in_a_row: u32,
}

impl Restarts {
    /// Whether the daemon keeps failing as it starts.
    pub fn is_crash_looping(self) -> bool {
        self.failures_in_a_row >= CRASH_LOOP_FAILURES
    }

    /// Notes that the daemon ended, and returns how long to wait before the next start.
    pub fn record_exit(&mut self, status: ExitStatus, ran_for: Duration) -> Duration {
        // Being stopped from outside is not the daemon's failure.
        let failed = !status.success() && !matches!(status.signal(), Some(libc::SIGKILL | libc::SIGTERM));
        self.failures_in_a_row =
            if failed && ran_for < STABLE_AFTER { self.failures_in_a_row.saturating_add(1) } else { 0 };
        Duration::from_millis(100 << self.failures_in_a_row.min(6))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_quick_failures_in_a_row_are_a_crash_loop() {
        let (failed, killed) = (ExitStatus::from_raw(1 << 8), ExitStatus::from_raw(libc::SIGKILL));
        let loops_after = |ends: &[(ExitStatus, u64)]| {
            let mut restarts = Restarts::default();
            for &(status, seconds) in ends {
                restarts.record_exit(status, Duration::from_secs(seconds));
            }
            restarts.is_crash_looping()
        };
        assert!(loops_after(&[(failed, 1); 3]));
        assert!(!loops_after(&[(killed, 1); 9]));
        assert!(!loops_after(&[(failed, 1), (failed, 1), (failed, 3600), (failed, 1)]));
    }
}
