//! A chain of steps and snapshots: how the store grows, and whether its far end is slower.

use anyhow::Result;

use super::{Costs, MEMORY_MIB};
use crate::{
    Measure::{Depth, Growth},
    Report, Row,
    containers::{
        Bench,
        load::Load,
        sides::{Side, sandtree::Sandtree},
        stage,
    },
    host,
    report::{AtDepth, say},
};

const SHALLOW: u32 = 5;

pub fn run(bench: &Bench<'_>, report: &mut Report) -> Result<()> {
    let (first, length) = (Sandtree::first_snapshot(bench, MEMORY_MIB)?, bench.options.scale(500, 25));
    for load in Load::BOTH {
        let (nodes, growth_mib) = chain(bench, &first, load, length)?;
        if bench.options.wants(Growth) {
            let measure = format!("growth of the store per step of {} MiB {load}", load.step_mib());
            report.add(Row::new(measure, growth_mib, "MiB").at_most(1.5 * load.step_mib() + 1.0));
        }
        if bench.options.wants(Depth) {
            let depths = at_depths(bench, &nodes, load, [SHALLOW, length])?;
            let [shallow, deep] = &depths;
            for (name, deep, shallow) in
                [("snapshot", &deep.snapshot, &shallow.snapshot), ("rollback", &deep.rollback, &shallow.rollback)]
            {
                report.add(
                    Row::ratio(format!("{name} {load} at depth {length}"), deep.clone(), shallow.clone()).at_most(1.1),
                );
            }
            report.depths = depths.into();
        }
    }
    Ok(())
}

/// Gives the snapshots, and the store's growth per step in MiB.
fn chain(bench: &Bench<'_>, first: &str, load: Load, length: u32) -> Result<(Vec<String>, f64)> {
    let free_mib = || {
        bench.meter.wait_until_idle()?;
        stage::sync(&bench.host.store())?;
        host::free_mib(&bench.host.store())
    };
    let mut side = Sandtree::start(bench, first, load)?;
    // It stores all of a server's memory, which no step has changed.
    side.snapshot()?;
    let (mut nodes, before) = (Vec::new(), free_mib()?);
    for depth in 1..=length {
        load.step(&mut side)?;
        nodes.push(side.snapshot()?);
        if depth.is_multiple_of(100) {
            say(format_args!("  at depth {depth} of {length}"));
        }
    }
    let growth_mib = (before - free_mib()?) / f64::from(length);
    side.sandbox.delete().map(|()| (nodes, growth_mib))
}

/// At each depth, a sandbox goes back to one snapshot again and again, and takes a step and a snapshot each time.
fn at_depths(bench: &Bench<'_>, nodes: &[String], load: Load, depths: [u32; 2]) -> Result<[AtDepth; 2]> {
    let probe = |depth: u32| {
        let node = &nodes[depth as usize - 1];
        anyhow::Ok((depth, node, Sandtree::create(bench, node, load)?, Costs::default()))
    };
    let mut probes = [probe(depths[0])?, probe(depths[1])?];
    bench.meter.wait_until_idle()?;
    for _ in 0..bench.options.runs() {
        for (_, node, side, costs) in &mut probes {
            bench.meter.time(&mut costs.rollback, || side.rollback(node))?;
            load.step(side)?;
            bench.meter.time(&mut costs.snapshot, || side.snapshot())?;
        }
    }
    Ok(probes.map(|(depth, _, _, costs)| {
        let name = format!("depth {depth}");
        AtDepth { depth, snapshot: costs.snapshot.summary(&name), rollback: costs.rollback.summary(&name) }
    }))
}
