//! What an idle sandbox costs the host in memory.

use std::fs;

use anyhow::Result;

use crate::{
    Report, Row,
    containers::{Bench, sides::sandtree::Sandtree},
    meter::memory_mib,
};

/// Small, so that more hosts admit them all. A limit takes no memory.
const MEMORY_MIB: u32 = 256;

pub fn run(bench: &Bench<'_>, report: &mut Report) -> Result<()> {
    let (count, first) = (bench.options.scale(100, 10), Sandtree::first_snapshot(bench, MEMORY_MIB)?);
    // What only the first sandbox brings in is no cost of each.
    bench.product.create_from(&first)?;
    let left_mib = || {
        bench.meter.wait_until_idle()?;
        let on_cpus = free_on_cpus_mib(&fs::read_to_string("/proc/zoneinfo")?);
        anyhow::Ok([memory_mib("MemFree")? + on_cpus, memory_mib("MemAvailable")? + on_cpus])
    };
    let before = left_mib()?;
    bench.meter.idle_guests.set(count);
    (0..count).try_for_each(|_| bench.product.create_from(&first).map(drop))?;
    let after = left_mib()?;
    let [free, available] = [0, 1].map(|kind| (before[kind] - after[kind]) / f64::from(count));
    // Free memory stops falling on a host that is full of caches.
    report.add(Row::new(format!("memory per idle sandbox, of {count}"), free.max(available), "MiB").at_most(5.0));
    report.add(Row::new("the same, less the caches that the host can drop", available, "MiB"));
    Ok(())
}

/// Each CPU has lists of free pages, which can hold hundreds of MiB, and which `/proc/meminfo` counts as used.
fn free_on_cpus_mib(zoneinfo: &str) -> f64 {
    let pages = zoneinfo.lines().filter_map(|line| line.trim().strip_prefix("count:")?.trim().parse::<f64>().ok());
    pages.sum::<f64>() / 256.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_free_pages_of_every_cpu_are_counted() {
        let zoneinfo =
            "  pages free 9\n    cpu: 0\n      count: 256\n      high:  900\n    cpu: 1\n      count:    512\n";
        assert_eq!(free_on_cpus_mib(zoneinfo), 3.0);
    }
}
