//! Waiting for something that gives no signal.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

/// Calls `ask` until it gives a value. `None` means that the deadline passed.
pub fn poll<T>(deadline: Duration, mut ask: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        match ask()? {
            None if start.elapsed() < deadline => thread::sleep(Duration::from_millis(20)),
            answer => return Ok(answer),
        }
    }
}
