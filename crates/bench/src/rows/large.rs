//! A large sandbox whose steps are large too. It has no baseline and no target.

use anyhow::Result;

use super::{Bench, GuestPair, PRODUCT};
use crate::{Report, Row, stats::Series, workload::Guest};

const MEMORY_MIB: u32 = 4096;
const STEP_MIB: u32 = 256;

pub fn run<'a>(bench: &Bench<'a>, _: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let template = bench.product.template(MEMORY_MIB, 0)?;
    let mut sandbox = bench.product.create(&template)?;
    let ([mut snapshot, mut rollback], mut taken) = (<[Series; 2]>::default(), Vec::new());
    for _ in 0..bench.options.slow_runs() {
        sandbox.request("churn", STEP_MIB.into())?;
        let id = bench.meter.time(&mut snapshot, || sandbox.snapshot())?;
        bench.meter.time(&mut rollback, || sandbox.rollback(&id))?;
        taken.push(id);
    }
    for (name, series) in [("snapshot", snapshot), ("rollback", rollback)] {
        let measure = format!("{name} with 4 GiB, after a step of {STEP_MIB} MiB");
        report.add(Row::new(measure, series.median_ms() / 1e3, "s").sides([series.summary(PRODUCT)]));
    }
    let stored_mib = bench.product.stored_mib(&taken)?.iter().sum::<f64>() / taken.len() as f64;
    report.add(Row::new("what each such step stores", stored_mib, "MiB"));
    bench.clear()?;
    bench.product.remove_template(&template)
}
