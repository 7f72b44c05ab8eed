//! Firecracker's rows, in an order that lets them share their set-up.

mod checkpoints;
mod large;
mod memory;
mod starts;
mod traffic;

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::{
    Measure::*,
    Options, Report,
    bare::{Bare, BareSnapshot, Vm},
    host::{self, DaemonHost, Scratch},
    meter::{self, Meter},
    product::Product,
    report::say,
};

const MEMORY_MIB: u32 = 512;
const PRODUCT: &str = "sandtree";
const BARE: &str = "bare";

struct Bench<'a> {
    options: &'a Options,
    host: &'a DaemonHost,
    meter: Meter,
    product: &'a Product,
    bare: &'a Bare,
}

/// The same guest on both sides.
struct GuestPair<'a> {
    template: String,
    saved: BareSnapshot,
    /// The bare VM that was booted.
    vm: Vm<'a>,
}

impl<'a> Bench<'a> {
    fn pair(&self, memory_mib: u32) -> Result<GuestPair<'a>> {
        say(format_args!("Booting both sides with {memory_mib} MiB, and filling half of it"));
        let template = self.product.template(memory_mib, 0)?;
        let (saved, vm) = self.bare.boot(memory_mib)?;
        Ok(GuestPair { template, saved, vm })
    }

    /// Ends the product's sandboxes and snapshots, and waits until their space is free.
    fn clear(&self) -> Result<()> {
        self.product.clear()?;
        self.meter.wait_until_idle()
    }
}

type Section = for<'a> fn(&Bench<'a>, &mut GuestPair<'a>, &mut Report) -> Result<()>;

const SECTIONS: [(&str, &[crate::Measure], Section); 11] = [
    ("`true`", &[True], traffic::run_true),
    ("file transfer", &[Transfer], traffic::transfer),
    ("create", &[Create, Warm], starts::create),
    ("the gap in a snapshot", &[Gap], checkpoints::gap),
    ("the search loop", &[Search], checkpoints::search),
    ("creates back to back", &[Burst], starts::burst),
    ("fork", &[Fork], starts::fork),
    ("idle sandboxes", &[Idle], memory::idle),
    ("forks that read the same memory", &[Sharing], memory::sharing),
    // Last, since they fill the page cache and leave the most to collect.
    ("snapshot and rollback", &[Snapshot, Rollback, Growth, Depth, Size], checkpoints::cycle),
    ("a large sandbox", &[Large], large::run),
];

/// Must run as root, on the daemon's host.
pub fn run(host: &DaemonHost, options: &Options) -> Result<Report> {
    options.check_engine_has("Firecracker", SECTIONS.iter().flat_map(|section| section.1))?;
    ensure!(
        options.repository.is_none() && options.project.is_none(),
        "--repository and --project are for the container engine"
    );
    // The thread's mounts and working folder become its own.
    std::thread::scope(|scope| scope.spawn(|| measure(host, options)).join()).ok().context("the benchmark panicked")?
}

fn measure(host: &DaemonHost, options: &Options) -> Result<Report> {
    let _scratch = Scratch::enter(host)?;
    let (memory_gib, disk_gib) = if options.wants_any(&[Size, Large]) { (5, 12) } else { (3, 8) };
    host::check_room(host, memory_gib, disk_gib)?;
    let product = Product::connect(host)?;
    ensure!(!product.shares_kernel, "the container engine can't be measured inside an emulated host");
    let bare = Bare::matching(&product, host)?;
    let bench = Bench { options, host, meter: Meter::new()?, product: &product, bare: &bare };
    let (start, cpu_ms) = (Instant::now(), meter::cpu_ms()?);
    let mut pair = bench.pair(MEMORY_MIB)?;
    let mut report = Report { emulated: host.emulated, ..Report::default() };
    for (name, measures, section) in SECTIONS {
        if options.wants_any(measures) {
            report.section(name, |report| bench.clear().and_then(|()| section(&bench, &mut pair, report)));
            bench.meter.idle_guests.set(0);
        }
    }
    let (seconds, cpu_seconds) = (start.elapsed().as_secs(), (meter::cpu_ms()? - cpu_ms) / 1e3);
    say(format_args!("Cleaning up, after {seconds} s and {cpu_seconds:.0} s of the host's CPU"));
    Ok(report)
}
