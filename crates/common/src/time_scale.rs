//! Every deadline is written for hardware, and is scaled here for a slower host.

use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TimeScale {
    Native,
    Emulated,
}

impl TimeScale {
    pub fn scale(self, on_hardware: Duration) -> Duration {
        on_hardware * if self == Self::Emulated { 10 } else { 1 }
    }
}
