//! How many VMs start at once, and whether any has lately.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

#[derive(Debug)]
pub struct Turns {
    cpus: usize,
    /// VMs that all start at once would all miss their deadlines.
    free: Semaphore,
    last_ended: Mutex<Option<Instant>>,
}

#[derive(Debug)]
pub struct Turn<'a> {
    turns: &'a Turns,
    _permit: Option<SemaphorePermit<'a>>,
}

impl Turns {
    pub fn new() -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self { cpus, free: Semaphore::new(2 + 2 * cpus), last_ended: Mutex::default() }
    }

    pub async fn take(&self) -> Turn<'_> {
        Turn { turns: self, _permit: self.free.acquire().await.ok() }
    }

    /// Whether work that can wait would take the CPU from work that can't.
    pub fn has_one_cpu(&self) -> bool {
        self.cpus == 1
    }

    /// How long work that can wait should wait before it asks again: until no VM has started for `quiet`.
    pub fn until_quiet(&self, quiet: Duration) -> Option<Duration> {
        if !self.has_one_cpu() {
            None
        } else if self.free.available_permits() < 2 + 2 * self.cpus {
            Some(quiet)
        } else {
            quiet.checked_sub((*self.last_ended.lock())?.elapsed())
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.turns.last_ended.lock() = Some(Instant::now());
    }
}
