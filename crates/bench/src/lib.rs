//! Sandtree's benchmark. `docs/performance.md` has the method.
//!
//! It times a home's running daemon through the public API, and beside it drives Firecracker or an OCI runtime
//! directly. The baselines share no code with the daemon, so that tuning one side never moves the other.
//!
//! ```text
//! run ─┬─ rows ─┬─ product ──gRPC──▶ daemon ─▶ Firecracker ┐
//!      │        └─ bare ───────────────────▶ Firecracker ┴─▶ workload
//!      ├─ containers: in place of `rows`, on the container engine
//!      ├─ pull
//!      └─ store
//! ```
//!
//! `rows` must run on the daemon's host, so for the emulated engine this program starts itself in there.
//! Everything is synchronous, and whatever is made is removed when its owner is dropped.

mod bare;
mod containers;
mod disk;
mod emulated;
mod host;
mod meter;
mod options;
mod plot;
mod product;
mod pull;
mod report;
mod rows;
mod stats;
mod stop;
mod store;
mod workload;

use anyhow::{Result, bail, ensure};
pub use emulated::run_inside;
use host::DaemonHost;
pub use options::{Measure, Options};
pub use plot::plot;
pub use report::{Report, Row};
use sandtree_home::{Engine, Home};
pub use stop::signal as stopped_by;

/// Measures, and says how it is going on standard error. A signal makes it clean up and return early.
pub fn run(home: &Home, options: &Options) -> Result<Report> {
    stop::catch()?;
    let mut report = Report::default();
    if options.wants_host() {
        report = match home.running() {
            None => bail!("no daemon is running in {}; `sandtree up` starts one", home.root().display()),
            Some(Engine::Emulated) => emulated::run_outside(home, options)?,
            Some(engine @ (Engine::Native | Engine::Container)) => {
                ensure!(nix::unistd::geteuid().is_root(), "the baselines mount file systems, which needs root");
                let (socket, _open) = home.socket("daemon.sock")?;
                let run = if engine == Engine::Container { containers::run } else { rows::run };
                run(&DaemonHost::native(home, socket)?, options)?
            }
        };
    }
    if options.wants(Measure::Pull) {
        report.emulated = home.running() == Some(Engine::Emulated);
        report.section("pulls", |report| pull::run(home, options, report));
    }
    if options.wants(Measure::Store) {
        home.create()?;
        report.section("the store alone", |report| store::run(home.root(), options, report));
    }
    Ok(report)
}
