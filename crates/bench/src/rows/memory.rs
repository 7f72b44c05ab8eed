//! What sandboxes cost the host in memory.

use anyhow::Result;

use super::{Bench, GuestPair};
use crate::{Report, Row, meter::memory_mib, workload::Guest};

pub fn idle<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let count = bench.options.scale(100, 10);
    bench.meter.idle_guests.set(count);
    // As `free` counts it.
    let used_mib =
        || bench.meter.wait_until_idle().and_then(|()| Ok(memory_mib("MemTotal")? - memory_mib("MemAvailable")?));
    let before = used_mib()?;
    let each = || anyhow::Ok((used_mib()? - before) / f64::from(count));
    let sandboxes = (0..count).map(|_| bench.product.create(&pair.template)).collect::<Result<Vec<_>>>()?;
    report.add(Row::new(format!("memory per idle sandbox, of {count}"), each()?, "MiB").at_most(10.0));
    for mut sandbox in sandboxes {
        sandbox.rollback(&sandbox.snapshot()?)?;
    }
    report.add(Row::new(format!("memory per rolled-back sandbox, of {count}"), each()?, "MiB"));
    Ok(())
}

pub fn sharing<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let (count, mib) = bench.options.scale((16, 128), (8, 32));
    bench.meter.idle_guests.set(count);
    let mut source = bench.product.create(&pair.template)?;
    source.step(0)?;
    let mut forks = source.fork(count)?;
    // What the workload itself touches to read a request is no copy of the data.
    forks.iter_mut().try_for_each(|fork| fork.read(0))?;
    // Private copies, and each page of a file once however many map it. Used memory would leave the latter out.
    let held_mib = || bench.meter.wait_until_idle().and_then(|()| Ok(memory_mib("AnonPages")? + memory_mib("Mapped")?));
    let before = held_mib()?;
    forks.iter_mut().try_for_each(|fork| fork.read(mib))?;
    let copies = (held_mib()? - before) / f64::from(mib);
    report.add(Row::new(format!("{count} forks read the same {mib} MiB"), copies, "copies").at_most(1.5));
    Ok(())
}
