//! Creating and forking, against bare restores.

use std::{num::NonZero, sync::Mutex, thread};

use anyhow::{Context, Result};

use super::{BARE, Bench, GuestPair, MEMORY_MIB, PRODUCT};
use crate::{
    Measure, Report, Row,
    bare::{BareSnapshot, Vm, VmFiles},
    stats::Series,
    workload::Guest,
};

impl Bench<'_> {
    /// Times `count` bare restores, `at_once` at a time, and then ends them.
    pub(super) fn time_restores(
        &self,
        series: &mut Series,
        saved: &BareSnapshot,
        count: u32,
        at_once: usize,
    ) -> Result<()> {
        let slots = (0..count).map(|_| self.bare.vm_files(saved)).collect::<Result<Vec<_>>>()?;
        self.meter.time(series, || restore_all(slots, saved, at_once)).map(drop)
    }
}

fn restore_all<'a>(slots: Vec<VmFiles<'a>>, saved: &BareSnapshot, at_once: usize) -> Result<Vec<Vm<'a>>> {
    let slots = Mutex::new(slots);
    let work = || -> Result<Vec<_>> {
        std::iter::from_fn(|| slots.lock().ok()?.pop()).map(|vm_files| vm_files.restore(saved, false)).collect()
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..at_once).map(|_| scope.spawn(work)).collect();
        let mut vms = work()?;
        for other in others {
            vms.extend(other.join().ok().context("a restore panicked")??);
        }
        Ok(vms)
    })
}

pub fn create<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let mut sides = Vec::new();
    if bench.options.wants(Measure::Create) {
        sides.push(("create", 1.0, pair.template.clone(), Series::default()));
    }
    let pooled = bench.options.wants(Measure::Warm).then(|| bench.product.template(MEMORY_MIB, 2)).transpose()?;
    if let Some(template) = &pooled {
        sides.push(("create from a warm pool", 0.4, template.clone(), Series::default()));
        bench.meter.wait_until_idle()?;
    }
    let mut bare = Series::default();
    for _ in 0..bench.options.runs() {
        for (_, _, template, series) in &mut sides {
            bench.meter.time(series, || bench.product.create(template))?;
        }
        bench.clear()?;
        bench.time_restores(&mut bare, &pair.saved, 1, 1)?;
    }
    for (measure, target, _, series) in sides {
        report.add(Row::ratio(measure, series.summary(PRODUCT), bare.summary(BARE)).at_most(target));
    }
    pooled.map_or(Ok(()), |template| bench.product.remove_template(&template))
}

pub fn burst<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let count = bench.options.scale(50, 10);
    bench.meter.idle_guests.set(count);
    let [mut product, mut bare] = <[Series; 2]>::default();
    for _ in 0..bench.options.slow_runs() {
        bench
            .meter
            .time(&mut product, || (0..count).try_for_each(|_| bench.product.create(&pair.template).map(drop)))?;
        bench.clear()?;
        bench.time_restores(&mut bare, &pair.saved, count, 1)?;
    }
    let measure = format!("create {count} back to back");
    report.add(Row::ratio(measure, product.summary(PRODUCT), bare.summary(BARE)).at_most(1.5));
    Ok(())
}

pub fn fork<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let (count, cpus) = (bench.options.scale(32, 8), thread::available_parallelism().map_or(1, NonZero::get));
    bench.meter.idle_guests.set(count);
    let [mut product, mut bare] = <[Series; 2]>::default();
    for turn in 0..bench.options.slow_runs() {
        let mut source = bench.product.create(&pair.template)?;
        source.step(turn)?;
        bench.meter.wait_until_idle()?;
        bench.meter.time(&mut product, || source.fork(count))?;
        bench.clear()?;
        bench.time_restores(&mut bare, &pair.saved, count, cpus)?;
    }
    report.add(Row::ratio(format!("fork {count}"), product.summary(PRODUCT), bare.summary(BARE)).at_most(1.3));
    Ok(())
}
