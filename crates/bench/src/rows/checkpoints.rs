//! Snapshots and rollbacks: alone, in the search loop, and against depth and size.

use std::{fs::File, time::Duration};

use anyhow::Result;

use super::{BARE, Bench, GuestPair, PRODUCT};
use crate::{
    Measure, Report, Row, host,
    options::SLOW_EVERY,
    product::Sandbox,
    report::{AtDepth, say},
    stats::{Series, milliseconds},
    workload::Guest,
};

const SHALLOW: u32 = 5;
const LARGE_MIB: u32 = 2048;
const SEARCH_READ_MIB: u32 = 64;
/// Turns that no chain reaches, so that a measured step repeats none of a chain's places.
const MEASURED_TURNS: usize = 1 << 20;

pub fn gap<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let tick = Duration::from_millis(if bench.host.emulated { 10 } else { 1 });
    let (mut sandbox, vm) = (bench.product.create(&pair.template)?, &mut pair.vm);
    let [mut product, mut bare] = <[Series; 2]>::default();
    // So that no measured snapshot holds more than its step.
    sandbox.snapshot()?;
    vm.diff().and_then(|_| vm.reconnect())?;
    for turn in 0..bench.options.runs() {
        sandbox.step(turn)?;
        bench.meter.ready()?;
        product.samples_ms.push(milliseconds(sandbox.longest_gap(tick, |sandbox| sandbox.snapshot().map(drop))?));
        vm.step(turn)?;
        bench.meter.ready()?;
        let mut files = None;
        bare.samples_ms.push(milliseconds(vm.longest_gap(tick, |vm| {
            files = Some(vm.diff()?);
            vm.reconnect()
        })?));
    }
    report.add(Row::ratio("longest gap in a snapshot", product.summary(PRODUCT), bare.summary(BARE)).at_most(2.0));
    Ok(())
}

/// Each turn goes back to the snapshot of the turn before.
pub fn search<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let (mut sandbox, mut saved) = (bench.product.create(&pair.template)?, pair.saved.copy()?);
    let mut last = sandbox.snapshot()?;
    let [mut product, mut bare] = <[Series; 2]>::default();
    for turn in 0..bench.options.runs() {
        last = bench.meter.time(&mut product, || {
            sandbox.rollback(&last)?;
            sandbox.read(SEARCH_READ_MIB)?;
            sandbox.step(turn)?;
            sandbox.snapshot()
        })?;
        let vm_files = bench.bare.vm_files(&saved)?;
        bench.meter.time(&mut bare, || {
            let mut vm = vm_files.restore(&saved, true)?;
            vm.read(SEARCH_READ_MIB)?;
            vm.step(turn)?;
            Ok((vm.save_onto(&mut saved)?, vm))
        })?;
    }
    report.add(Row::ratio("search loop", product.summary(PRODUCT), bare.summary(BARE)).at_most(1.5));
    Ok(())
}

#[derive(Default)]
struct Costs {
    snapshot: Series,
    rollback: Series,
}

/// A sandbox that goes back to one snapshot again and again, and takes a step and a snapshot each time.
struct DepthProbe<'a> {
    depth: u32,
    node: String,
    sandbox: Sandbox<'a>,
    costs: Costs,
}

impl<'a> Bench<'a> {
    /// Takes a step and a snapshot, over and over. Gives the snapshots, and the store's growth per step in MiB.
    fn chain(&self, template: &str, length: u32) -> Result<(Vec<String>, f64)> {
        let store = self.host.store();
        let free_mib = || {
            self.meter.wait_until_idle()?;
            nix::unistd::syncfs(File::open(&store)?)?;
            host::free_mib(&store)
        };
        let mut sandbox = self.product.create(template)?;
        let (mut nodes, before) = (Vec::new(), free_mib()?);
        for turn in 0..length as usize {
            sandbox.step(turn)?;
            nodes.push(sandbox.snapshot()?);
            if nodes.len().is_multiple_of(100) {
                say(format_args!("  at depth {} of {length}", nodes.len()));
            }
        }
        Ok((nodes, (before - free_mib()?) / f64::from(length)))
    }

    fn probe(&self, nodes: &[String], depth: u32) -> Result<DepthProbe<'a>> {
        let node = nodes[depth as usize - 1].clone();
        let mut sandbox = self.product.create_from(&node)?;
        sandbox.step(MEASURED_TURNS - 1)?;
        Ok(DepthProbe { depth, node, sandbox, costs: Costs::default() })
    }

    fn product_turn(&self, probe: &mut DepthProbe<'_>, turn: usize) -> Result<()> {
        let DepthProbe { node, sandbox, costs, .. } = probe;
        self.meter.time(&mut costs.rollback, || sandbox.rollback(node))?;
        sandbox.step(MEASURED_TURNS + turn)?;
        self.meter.time(&mut costs.snapshot, || sandbox.snapshot()).map(drop)
    }

    fn bare_turn(&self, pair: &mut GuestPair<'_>, costs: &mut Costs, turn: usize) -> Result<()> {
        self.time_restores(&mut costs.rollback, &pair.saved, 1, 1)?;
        if self.options.wants(Measure::Size) {
            pair.vm.step(MEASURED_TURNS + turn)?;
            self.meter.time(&mut costs.snapshot, || pair.vm.diff())?;
            pair.vm.reconnect()?;
        }
        Ok(())
    }
}

/// Every depth and size takes its turn in the same rounds, so that all are compared with one shallow, small side.
pub fn cycle<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let options = bench.options;
    let depths: &[u32] = match options.wants(Measure::Depth) {
        true => options.scale(&[SHALLOW, 100, 200, 350, 500][..], &[SHALLOW, 25]),
        false => &[SHALLOW],
    };
    let deepest = depths[depths.len() - 1];
    let length = if options.wants(Measure::Growth) { deepest.max(options.runs().try_into()?) } else { deepest };
    let (nodes, growth_mib) = bench.chain(&pair.template, length)?;
    if options.wants(Measure::Growth) {
        report.add(Row::new(format!("growth of the store per step, over {length}"), growth_mib, "MiB").at_most(8.0));
        for (part, mib) in ["memory", "disk"].into_iter().zip(bench.product.stored_mib(&nodes)?) {
            report.add(Row::new(format!("{part} stored per step"), mib / f64::from(length), "MiB"));
        }
    }
    if !options.wants_any(&[Measure::Snapshot, Measure::Rollback, Measure::Depth, Measure::Size]) {
        return Ok(());
    }
    let mut large = None;
    if options.wants(Measure::Size) {
        let pair = bench.pair(LARGE_MIB)?;
        let probe = bench.probe(&bench.chain(&pair.template, SHALLOW)?.0, SHALLOW)?;
        large = Some((pair, probe, Costs::default()));
    }
    let mut probes = depths.iter().map(|&depth| bench.probe(&nodes, depth)).collect::<Result<Vec<_>>>()?;
    let (mut bare, mut full_copy) = (Costs::default(), Series::default());
    bench.meter.wait_until_idle()?;

    for turn in 0..options.runs() {
        let slow_too = turn.is_multiple_of(SLOW_EVERY);
        for probe in &mut probes {
            if slow_too || [SHALLOW, deepest].contains(&probe.depth) {
                bench.product_turn(probe, turn)?;
            }
        }
        if options.wants_any(&[Measure::Rollback, Measure::Size]) {
            bench.bare_turn(pair, &mut bare, turn)?;
        }
        if let Some((pair, probe, bare)) = &mut large {
            bench.product_turn(probe, turn)?;
            bench.bare_turn(pair, bare, turn)?;
        }
        if slow_too && options.wants(Measure::Snapshot) {
            pair.vm.step(turn)?;
            bench.meter.time(&mut full_copy, || pair.vm.full_copy())?;
            pair.vm.reconnect()?;
        }
    }

    let shallow = &probes[0].costs;
    if options.wants(Measure::Rollback) {
        report.add(Row::ratio("rollback", shallow.rollback.summary(PRODUCT), bare.rollback.summary(BARE)).at_most(1.3));
    }
    if options.wants(Measure::Snapshot) {
        let (product, full_copy) = (shallow.snapshot.summary(PRODUCT), full_copy.summary("full copy"));
        report.add(Row::speed("snapshot, until durable", product, full_copy).at_least(30.0));
    }
    if options.wants(Measure::Depth) {
        report_depths(&probes, report);
    }
    if let Some((_, probe, large_bare)) = &large {
        let all = [&probe.costs, shallow, large_bare, &bare];
        report.add(size_row("snapshot", all.map(|costs| &costs.snapshot)));
        report.add(size_row("rollback", all.map(|costs| &costs.rollback)));
    }
    Ok(())
}

fn report_depths(probes: &[DepthProbe<'_>], report: &mut Report) {
    let at_depth = |DepthProbe { depth, costs, .. }: &DepthProbe<'_>| {
        let name = format!("depth {depth}");
        AtDepth { depth: *depth, snapshot: costs.snapshot.summary(&name), rollback: costs.rollback.summary(&name) }
    };
    let depths: Vec<_> = probes.iter().map(at_depth).collect();
    for (index, at) in depths.iter().enumerate().skip(1) {
        let (snapshot, rollback) = (&depths[0].snapshot, &depths[0].rollback);
        for (name, deep, shallow) in [("snapshot", &at.snapshot, snapshot), ("rollback", &at.rollback, rollback)] {
            let row = Row::ratio(format!("{name} at depth {}", at.depth), deep.clone(), shallow.clone());
            report.add(if index + 1 == depths.len() { row.at_most(1.25) } else { row });
        }
    }
    report.depths = depths;
}

/// The time that bare gains with the larger size is taken off the product's.
fn size_row(name: &str, [large, small, large_bare, small_bare]: [&Series; 4]) -> Row {
    let gain_ms = (large_bare.median_ms() - small_bare.median_ms()).max(0.0);
    let value = (large.median_ms() - gain_ms) / small.median_ms();
    let sides = [
        large.summary("2 GiB"),
        small.summary("512 MiB"),
        large_bare.summary("bare 2 GiB"),
        small_bare.summary("bare 512 MiB"),
    ];
    Row::new(format!("{name} with 2 GiB, less bare's gain"), value, "× 512 MiB").sides(sides).at_most(1.3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_larger_size_is_excused_what_bare_gains_and_not_charged_what_bare_loses() {
        let value = |medians: [f64; 4]| {
            let series = medians.map(|ms| Series { samples_ms: vec![ms], ..Series::default() });
            serde_json::to_value(size_row("", series.each_ref())).unwrap()["value"].as_f64()
        };
        assert_eq!(value([150.0, 100.0, 45.0, 20.0]), Some(1.25));
        assert_eq!(value([150.0, 100.0, 10.0, 20.0]), Some(1.5));
    }
}
