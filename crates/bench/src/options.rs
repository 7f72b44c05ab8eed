//! What to measure, and at which scale.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A row of the table, or a few that belong together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Measure {
    /// Create a sandbox
    Create,
    /// Create one from a warm pool
    Warm,
    /// Create many, back to back
    Burst,
    /// Roll back
    Rollback,
    /// The longest gap that a guest process sees in a snapshot
    Gap,
    /// Snapshot, until it is durable
    Snapshot,
    /// Roll back, read, step and snapshot
    Search,
    /// Snapshot and rollback deep in a chain
    Depth,
    /// Snapshot and rollback with 2 GiB
    Size,
    /// Growth of the store per step
    Growth,
    /// Fork many
    Fork,
    /// Memory per idle sandbox
    Idle,
    /// Memory of forks that read the same data
    Sharing,
    /// Run `true`
    True,
    /// File transfer, both ways
    Transfer,
    /// Snapshot and rollback with 4 GiB, after steps of 256 MiB
    Large,
    /// A project's install and tests, against the host; container engine only
    Project,
    /// Snapshot and rollback with a server, against gVisor; container engine only
    Runsc,
    /// Snapshot and rollback with no process, against Podman; container engine only
    Podman,
    /// From an image's name to its first command
    Pull,
    /// The store alone, with few snapshots and with many; needs no daemon
    Store,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, clap::Args)]
pub struct Options {
    /// Fewer runs at a smaller scale, and nothing with 2 GiB or more
    #[arg(long)]
    pub quick: bool,
    /// Measure only these
    #[arg(long, value_name = "MEASURE,...", value_delimiter = ',')]
    pub only: Vec<Measure>,
    /// Runs of each side; slow measures get a sixth as many [default: 30, or 5 with --quick]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=300))]
    pub runs: Option<u16>,
    /// On the container engine: the folder that each sandbox holds [default: generated files]
    #[arg(long, value_name = "FOLDER")]
    pub repository: Option<PathBuf>,
    /// On the container engine: a project, with every package that it needs [default: generated tests]
    #[arg(long, value_name = "FOLDER", requires = "project_command")]
    pub project: Option<PathBuf>,
    /// Installs and tests that project, in a copy of its folder, with the programs of `base`
    #[arg(long, value_name = "SCRIPT", requires = "project")]
    pub project_command: Option<String>,
}

impl Options {
    pub fn wants(&self, measure: Measure) -> bool {
        self.only.contains(&measure)
            || self.only.is_empty() && !(self.quick && [Measure::Size, Measure::Large].contains(&measure))
    }

    pub(crate) fn wants_any(&self, measures: &[Measure]) -> bool {
        measures.iter().any(|&measure| self.wants(measure))
    }

    /// Whether any of it is measured on the daemon's host.
    pub(crate) fn wants_host(&self) -> bool {
        self.only.is_empty() || self.only.iter().any(|measure| !ON_ANY_ENGINE.contains(measure))
    }

    /// Fails if `--only` names a measure that is not among an engine's.
    pub(crate) fn check_engine_has<'a>(&self, engine: &str, has: impl Iterator<Item = &'a Measure>) -> Result<()> {
        let has: Vec<_> = has.chain(&ON_ANY_ENGINE).collect();
        match self.only.iter().find(|measure| !has.contains(measure)).and_then(ValueEnum::to_possible_value) {
            Some(measure) => bail!("`{}` is not measured on {engine}", measure.get_name()),
            None => Ok(()),
        }
    }

    pub(crate) fn runs(&self) -> usize {
        self.runs.unwrap_or(self.scale(30, 5)).into()
    }

    pub(crate) fn slow_runs(&self) -> usize {
        self.runs().div_ceil(SLOW_EVERY)
    }

    pub(crate) fn scale<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }
}

const ON_ANY_ENGINE: [Measure; 2] = [Measure::Store, Measure::Pull];

/// A slow side takes part in one round of this many.
pub(crate) const SLOW_EVERY: usize = 6;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_run_has_thirty_runs_and_five_slow_ones() {
        let full = Options::default();
        assert_eq!((full.runs(), full.slow_runs()), (30, 5));
        assert_eq!(Options { runs: Some(1), ..full }.slow_runs(), 1);
    }

    #[test]
    fn a_quick_run_leaves_out_the_large_size_unless_it_is_named() {
        let quick = Options { quick: true, ..Options::default() };
        assert!(quick.wants(Measure::Create) && !quick.wants(Measure::Size));
        let named = Options { only: vec![Measure::Size], ..quick };
        assert!(named.wants(Measure::Size) && !named.wants(Measure::Create));
    }
}
