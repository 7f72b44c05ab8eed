//! The benchmark of the container engine.
//!
//! ```text
//! rows ─▶ sides ─┬─ sandtree ──gRPC──▶ daemon
//!                ├─ bare ─▶ runc, CRIU
//!                ├─ runsc
//!                ├─ podman
//!                └─ chroot
//! ```
//!
//! Every side has the files of `base`, gets the same [`inputs`], and runs the same [`load`].

mod inputs;
mod load;
mod mounts;
mod program;
mod rows;
mod sides;
mod stage;

use anyhow::{Context, Result};
use inputs::Inputs;
use stage::Stage;

use crate::{
    Measure::{self, *},
    Options, Report,
    host::{self, DaemonHost, Scratch},
    meter::Meter,
    product::Product,
    report::say,
};

struct Bench<'a> {
    options: &'a Options,
    host: &'a DaemonHost,
    meter: Meter,
    product: &'a Product,
    inputs: &'a Inputs,
    stage: &'a Stage,
}

type Section = fn(&Bench<'_>, &mut Report) -> Result<()>;

const SECTIONS: [(&str, &[Measure], Section); 4] = [
    // First, since memory that other sections give back late would be taken off its figure.
    ("idle sandboxes", &[Idle], rows::idle::run),
    ("a project's install and tests", &[Project], rows::project::run),
    ("create, snapshot and rollback", &[Create, Snapshot, Rollback, Runsc, Podman], rows::checkpoints::run),
    ("chains of snapshots", &[Growth, Depth], rows::chain::run),
];

/// Must run as root, on the daemon's host.
pub fn run(host: &DaemonHost, options: &Options) -> Result<Report> {
    options.check_engine_has("the container engine", SECTIONS.iter().flat_map(|section| section.1))?;
    // The thread's mounts and working folder become its own.
    std::thread::scope(|scope| scope.spawn(|| measure(host, options)).join()).ok().context("the benchmark panicked")?
}

fn measure(host: &DaemonHost, options: &Options) -> Result<Report> {
    let started_in = std::env::current_dir()?;
    let _scratch = Scratch::enter(host)?;
    let (memory_gib, disk_gib) = options.scale((5, 10), (3, 4));
    host::check_room(host, memory_gib, disk_gib)?;
    let inputs = Inputs::pack(options, &started_in)?;
    let product = Product::connect(host)?;
    let stage = Stage::set_up(host, &product)?;
    let bench = Bench { options, host, meter: Meter::new()?, product: &product, inputs: &inputs, stage: &stage };
    let mut report = Report::default();
    for (name, measures, section) in SECTIONS {
        if options.wants_any(measures) {
            report.section(name, |report| {
                product.clear()?;
                bench.meter.wait_until_idle()?;
                section(&bench, report)
            });
            bench.meter.idle_guests.set(0);
        }
    }
    say("Cleaning up");
    Ok(report)
}
