//! Create, snapshot and rollback: against the bare steps, gVisor and Podman.

use anyhow::Result;

use super::{Costs, MEMORY_MIB, PRODUCT};
use crate::{
    Measure::{self, Create, Rollback, Snapshot},
    Report, Row,
    containers::{
        Bench,
        load::Load,
        program::is_installed,
        sides::{
            Side,
            bare::{self, Bare, RUNC},
            podman::{PODMAN, Podman},
            runsc::{RUNSC, Runsc},
            sandtree::Sandtree,
        },
    },
    stats::Series,
};

const BARE_TARGET: f64 = 1.5;

/// The product's runs, and the bare steps'.
type Pair<T> = (T, T);

/// A peer's runs, for each way to set it up.
type Variants = Vec<(&'static str, Costs)>;

struct Peer {
    measure: Measure,
    program: &'static str,
    load: Load,
    target: f64,
    run: fn(&Bench<'_>) -> Result<Variants>,
}

/// One for each load.
const PEERS: [Peer; 2] = [
    Peer { measure: Measure::Podman, program: PODMAN, load: Load::NoProcess, target: 20.0, run: run_podman },
    Peer { measure: Measure::Runsc, program: RUNSC, load: Load::Server, target: 10.0, run: run_runsc },
];

/// What each load starts from: the repository, and no process.
struct Start<'a> {
    product: String,
    /// Unless runc is missing or not needed.
    bare: Option<(&'a Bare<'a>, bare::Snapshot)>,
}

pub fn run(bench: &Bench<'_>, report: &mut Report) -> Result<()> {
    let (options, repository) = (bench.options, &bench.inputs.repository);
    report.add(Row::new(format!("size of the {}", repository.name), bench.inputs.repository_files.into(), "files"));
    let bare = Bare::new(bench.stage)?;
    let with_bare = options.wants_any(&[Create, Snapshot, Rollback]) && is_installed(RUNC);
    let bare = with_bare.then(|| bare.first_snapshot(repository).map(|first| (&bare, first))).transpose()?;
    let start = Start { product: Sandtree::first_snapshot(bench, MEMORY_MIB)?, bare };
    for peer @ Peer { load, measure, program, .. } in PEERS {
        if options.wants(Create) {
            create(bench, &start, load, report)?;
        }
        if options.wants(Snapshot) && load == Load::Server {
            first_snapshot(bench, &start, report)?;
        }
        if options.wants_any(&[Snapshot, Rollback, measure]) {
            let product = cycle(bench, &start, load, report)?;
            if options.wants(measure) {
                report.section(program, |report| against_peer(bench, &peer, &product, report));
            }
        }
    }
    Ok(())
}

fn against_bare(measure: String, product: &Series, bare: &Series, name: &str) -> Row {
    match bare.samples_ms.is_empty() {
        true => Row::missing(measure, RUNC, product.summary(PRODUCT)),
        false => Row::ratio(measure, product.summary(PRODUCT), bare.summary(name)),
    }
    .at_most(BARE_TARGET)
}

fn create(bench: &Bench<'_>, start: &Start<'_>, load: Load, report: &mut Report) -> Result<()> {
    let mut source = Sandtree::start(bench, &start.product, load)?;
    let snapshot = source.snapshot()?;
    source.sandbox.delete()?;
    let saved = start.bare.as_ref().map(|(bare, first)| anyhow::Ok((bare, bare.start(first, load)?.snapshot()?)));
    let (saved, mut runs) = (saved.transpose()?, Pair::<Series>::default());
    bench.meter.wait_until_idle()?;
    for _ in 0..bench.options.runs() {
        bench.meter.time(&mut runs.0, || Sandtree::create(bench, &snapshot, load))?.sandbox.delete()?;
        if let Some((bare, snapshot)) = &saved {
            bench.meter.time(&mut runs.1, || bare.create(snapshot, load))?;
        }
    }
    report.add(against_bare(format!("create {load}"), &runs.0, &runs.1, "bare"));
    Ok(())
}

/// The product restores a new set of processes once before it answers, and has no earlier copy of their memory.
fn first_snapshot(bench: &Bench<'_>, start: &Start<'_>, report: &mut Report) -> Result<()> {
    let (load, mut runs) = (Load::Server, Pair::<Series>::default());
    for _ in 0..bench.options.slow_runs() {
        let mut product = Sandtree::start(bench, &start.product, load)?;
        load.step(&mut product)?;
        bench.meter.time(&mut runs.0, || product.snapshot())?;
        product.sandbox.delete()?;
        if let Some((bare, first)) = &start.bare {
            let mut container = bare.start(first, load)?;
            load.step(&mut container)?;
            bench.meter.time(&mut runs.1, || container.snapshot())?;
        }
    }
    report.add(against_bare("first snapshot of a new server, until durable".into(), &runs.0, &runs.1, "bare"));
    Ok(())
}

/// Gives the product's runs.
fn cycle(bench: &Bench<'_>, start: &Start<'_>, load: Load, report: &mut Report) -> Result<Costs> {
    let mut product = Sandtree::start(bench, &start.product, load)?;
    let mut bare = start.bare.as_ref().map(|(bare, first)| bare.start(first, load).map(|it| (bare, it))).transpose()?;
    // A first snapshot has a row of its own.
    product.snapshot()?;
    let with_unshare = load == Load::NoProcess && bench.options.wants(Rollback);
    let (mut costs, mut unshare) = (Pair::<Costs>::default(), Series::default());
    bench.meter.wait_until_idle()?;
    for _ in 0..bench.options.runs() {
        bench.turn(&mut product, load, &mut costs.0)?;
        if let Some((bare, container)) = &mut bare {
            let snapshot = bench.turn(container, load, &mut costs.1)?;
            if with_unshare {
                bench.meter.time(&mut unshare, || bare.unshare(&snapshot))?;
            }
        }
    }
    product.sandbox.delete()?;
    if bench.options.wants(Snapshot) {
        report.add(against_bare(
            format!("snapshot {load}, until durable"),
            &costs.0.snapshot,
            &costs.1.snapshot,
            "bare",
        ));
    }
    if bench.options.wants(Rollback) {
        report.add(against_bare(format!("rollback {load}"), &costs.0.rollback, &costs.1.rollback, "bare"));
    }
    if with_unshare {
        report.add(against_bare(
            format!("rollback {load}, against no runtime"),
            &costs.0.rollback,
            &unshare,
            "unshare",
        ));
    }
    Ok(costs.0)
}

fn against_peer(bench: &Bench<'_>, peer: &Peer, product: &Costs, report: &mut Report) -> Result<()> {
    let (measure, product) = (format!("snapshot and rollback {}", peer.load), product.sum().summary(PRODUCT));
    if !is_installed(peer.program) {
        report.add(Row::missing(measure, peer.program, product).at_least(peer.target));
        return Ok(());
    }
    for (name, costs) in (peer.run)(bench)? {
        let sum = costs.sum().summary(name);
        let parts = [costs.snapshot.summary("its snapshot"), costs.rollback.summary("its rollback")];
        let row = Row::speed(&measure, product.clone(), sum.clone());
        report.add(row.sides([[product.clone(), sum], parts].concat()).at_least(peer.target));
    }
    Ok(())
}

fn run_podman(bench: &Bench<'_>) -> Result<Variants> {
    let mut podman = Podman::start(bench.stage, &bench.inputs.repository)?;
    Ok(vec![(PODMAN, slow_turns(bench, &mut podman, Load::NoProcess)?)])
}

fn run_runsc(bench: &Bench<'_>) -> Result<Variants> {
    let mut runsc = Runsc::start(bench.stage, &bench.inputs.repository)?;
    // A gVisor sandbox is never as quiet as an idle host. What it uses is small beside the seconds that are timed.
    bench.meter.idle_guests.set(50);
    let compressed = slow_turns(bench, &mut runsc, Load::Server)?;
    runsc.compresses = false;
    Ok(vec![(RUNSC, compressed), ("runsc uncompressed", slow_turns(bench, &mut runsc, Load::Server)?)])
}

fn slow_turns(bench: &Bench<'_>, side: &mut impl Side, load: Load) -> Result<Costs> {
    let mut costs = Costs::default();
    for _ in 0..bench.options.slow_runs() {
        bench.turn(side, load, &mut costs)?;
    }
    Ok(costs)
}

impl Costs {
    /// Of each turn's snapshot and rollback.
    fn sum(&self) -> Series {
        let turns = self.snapshot.samples_ms.iter().zip(&self.rollback.samples_ms);
        Series { samples_ms: turns.map(|(snapshot, rollback)| snapshot + rollback).collect(), ..Series::default() }
    }
}
