//! Times operations on an idle host, and reads the host's CPU time and memory.

use std::{
    cell::Cell,
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{
    stats::{Series, median, milliseconds},
    stop,
};

const WINDOW: Duration = Duration::from_millis(100);
/// A window is quiet with less CPU time than this above the idle host's.
const QUIET_MS: f64 = 10.0;
/// Idle guests wake now and then, so each adds this much to what counts as quiet.
const IDLE_GUEST_MS: f64 = 0.6;
/// Work that comes after a lull is waited for in later runs if a window has this much of it.
const LATE_WORK_MS: f64 = 30.0;
const SHORT_LULL_MS: f64 = 200.0;
/// Longer than the daemon puts off any work.
const LONG_LULL_MS: f64 = 1500.0;
/// So many runs of each side wait out the long lull. They give its background CPU, and the lull for its other runs.
const LONG_LULL_RUNS: usize = 3;
const SETTLE_LIMIT: Duration = Duration::from_secs(180);

/// A field of a file like /proc/meminfo.
pub fn field_mib(file: &str, name: &str) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<f64>().ok());
    Ok(kib.with_context(|| format!("{file} has no {name}"))? / 1024.0)
}

pub fn memory_mib(name: &str) -> Result<f64> {
    field_mib("/proc/meminfo", name)
}

/// The sum of some columns, counted from 0, of the lines for single CPUs.
fn sum_of_cpus(text: &str, columns: &[usize]) -> f64 {
    let cpus = text.lines().filter(|line| line.starts_with("cpu") && !line.starts_with("cpu "));
    let cells = cpus.flat_map(|line| columns.iter().filter_map(|&column| line.split_whitespace().nth(column)));
    cells.filter_map(|cell| cell.parse::<f64>().ok()).sum()
}

/// All the time that any task has run on this host.
pub fn cpu_ms() -> Result<f64> {
    // The scheduler reads a clock at each switch. /proc/stat samples at ticks, which emulation makes far too low.
    Ok(match fs::read_to_string("/proc/schedstat") {
        Ok(text) => sum_of_cpus(&text, &[7]) / 1e6,
        Err(_) => sum_of_cpus(&fs::read_to_string("/proc/stat")?, &[1, 2, 3, 6, 7]) * 10.0,
    })
}

fn waits_for_disk() -> Result<bool> {
    Ok(!fs::read_to_string("/proc/stat")?.contains("\nprocs_blocked 0\n"))
}

pub struct Meter {
    /// CPU time in a window of the idle host, this meter's own included.
    floor_ms: f64,
    /// The host's CPU time when it was last seen idle.
    idle_at_ms: Cell<f64>,
    /// How many guests an operation leaves running, if many.
    pub idle_guests: Cell<u32>,
}

/// What the host did until it was idle.
#[derive(Default)]
struct Settled {
    cpu_ms: f64,
    longest_lull_ms: f64,
}

impl Meter {
    pub fn new() -> Result<Self> {
        let mut floor_ms = f64::INFINITY;
        let start = Instant::now();
        // The daemon may have only just started.
        while floor_ms > 50.0 {
            ensure!(start.elapsed() < SETTLE_LIMIT, "the host keeps half a CPU busy, and the benchmark needs it idle");
            let mut before = cpu_ms()?;
            let windows = (0..9).map(|_| window(&mut before)).collect::<Result<Vec<_>>>()?;
            floor_ms = median(&windows).unwrap_or(0.0);
        }
        Ok(Self { floor_ms, idle_at_ms: Cell::new(0.0), idle_guests: Cell::new(0) })
    }

    /// Waits until even the work that the daemon puts off has ended.
    pub fn wait_until_idle(&self) -> Result<()> {
        self.settle(LONG_LULL_MS).map(drop)
    }

    fn settle(&self, wanted_lull_ms: f64) -> Result<Settled> {
        let (start, mut before) = (Instant::now(), cpu_ms()?);
        let (mut settled, mut lull_ms) = (Settled::default(), 0.0);
        let idle_guests_ms = IDLE_GUEST_MS * f64::from(self.idle_guests.get());
        while lull_ms < wanted_lull_ms {
            ensure!(start.elapsed() < SETTLE_LIMIT, "the host has been busy for {} s", SETTLE_LIMIT.as_secs());
            let extra_ms = window(&mut before)? - self.floor_ms;
            settled.cpu_ms += extra_ms;
            if extra_ms >= LATE_WORK_MS + idle_guests_ms {
                settled.longest_lull_ms = settled.longest_lull_ms.max(lull_ms);
            }
            lull_ms = if extra_ms < QUIET_MS + idle_guests_ms && !waits_for_disk()? {
                lull_ms + milliseconds(WINDOW)
            } else {
                0.0
            };
        }
        self.idle_at_ms.set(before);
        Ok(settled)
    }

    /// Waits until the host is idle, unless it has done nothing since it last was.
    pub fn ready(&self) -> Result<()> {
        if cpu_ms()? - self.idle_at_ms.get() >= QUIET_MS {
            self.settle(SHORT_LULL_MS)?;
        }
        stop::check()
    }

    /// Adds one run to `series`. The host is idle before it, and again when this returns.
    pub fn time<T>(&self, series: &mut Series, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        self.ready()?;
        let start = Instant::now();
        let result = operation()?;
        series.samples_ms.push(milliseconds(start.elapsed()));
        if series.background_ms.len() < LONG_LULL_RUNS {
            let settled = self.settle(LONG_LULL_MS)?;
            series.background_ms.push(settled.cpu_ms.max(0.0));
            series.lulls_ms.push(settled.longest_lull_ms);
        } else {
            self.settle(SHORT_LULL_MS + median(&series.lulls_ms).unwrap_or(0.0))?;
        }
        Ok(result)
    }
}

/// Sleeps, and gives the host's CPU time since `before`, which it moves on.
fn window(before: &mut f64) -> Result<f64> {
    stop::check()?;
    thread::sleep(WINDOW);
    let now = cpu_ms()?;
    Ok(now - std::mem::replace(before, now))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_counts_each_cpu_once_and_nothing_else() {
        let schedstat = "version 16\ncpu0 0 0 0 0 0 0 700 80 9\ndomain0 3 1 1 1 1 1 1 1\ncpu1 0 0 0 0 0 0 50 80 9\n";
        assert_eq!(sum_of_cpus(schedstat, &[7]), 750.0);
        assert_eq!(sum_of_cpus("cpu  3 0 30 900\ncpu0 1 0 10 400\ncpu1 2 0 20 500\nctxt 5\n", &[1, 3]), 33.0);
    }

    #[test]
    fn a_memory_field_is_found_by_its_whole_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "Active(anon):  1024 kB\nActive:  3072 kB\n").unwrap();
        let path = file.path().to_str().unwrap();
        assert_eq!(field_mib(path, "Active").unwrap(), 3.0);
        assert!(field_mib(path, "Act").is_err());
    }
}
