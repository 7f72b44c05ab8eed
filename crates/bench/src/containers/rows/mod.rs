//! The container engine's rows.

pub mod chain;
pub mod checkpoints;
pub mod idle;
pub mod project;

use anyhow::{Result, ensure};

use super::{Bench, load::Load, sides::Side};
use crate::stats::Series;

const MEMORY_MIB: u32 = 512;
const PRODUCT: &str = "sandtree";

#[derive(Default)]
struct Costs {
    snapshot: Series,
    rollback: Series,
}

impl Bench<'_> {
    /// Takes a step, then times a snapshot and a rollback to it. Fails unless that brings the step back.
    fn turn<S: Side>(&self, side: &mut S, load: Load, costs: &mut Costs) -> Result<S::Snapshot> {
        load.step(side)?;
        let state = load.state(side)?;
        let snapshot = self.meter.time(&mut costs.snapshot, || side.snapshot())?;
        side.abandon()?;
        self.meter.time(&mut costs.rollback, || side.rollback(&snapshot))?;
        ensure!(load.state(side)? == state, "a rollback {load} did not bring back the snapshot's state");
        Ok(snapshot)
    }
}
