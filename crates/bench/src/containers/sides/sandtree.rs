//! The product's side.

use anyhow::Result;
use sandtree_client::CreateOptions;

use super::Side;
use crate::{
    containers::{
        Bench,
        load::{Load, REPOSITORY},
    },
    product::Sandbox,
    workload::{DISK_MIB, Guest},
};

pub struct Sandtree<'a> {
    pub sandbox: Sandbox<'a>,
    load: Load,
}

impl<'a> Sandtree<'a> {
    /// A snapshot of a sandbox that has the repository, and no process.
    pub fn first_snapshot(bench: &Bench<'_>, memory_mib: u32) -> Result<String> {
        let options = CreateOptions::template("base").cpus(1.0).memory_mib(memory_mib).disk_mib(DISK_MIB);
        let sandbox = bench.product.create_and_run(options, &["true"])?;
        sandbox.unpack(&bench.inputs.repository.archive, REPOSITORY)?;
        let snapshot = sandbox.snapshot()?;
        sandbox.delete().map(|()| snapshot)
    }

    /// From a snapshot that has the load's processes.
    pub fn create(bench: &Bench<'a>, snapshot: &str, load: Load) -> Result<Self> {
        Ok(Self {
            sandbox: bench.product.create_and_run(CreateOptions::snapshot(snapshot), load.first_command())?,
            load,
        })
    }

    /// From a snapshot that has no process.
    pub fn start(bench: &Bench<'a>, snapshot: &str, load: Load) -> Result<Self> {
        let mut started = Self { sandbox: bench.product.create_from(snapshot)?, load };
        if load == Load::Server {
            started.sandbox.start(load.process())?;
            load.wait_until_ready(&mut started)?;
        }
        Ok(started)
    }
}

impl Guest for Sandtree<'_> {
    fn run(&mut self, argv: &[&str]) -> Result<String> {
        self.sandbox.run(argv)
    }
}

impl Side for Sandtree<'_> {
    type Snapshot = String;

    fn snapshot(&mut self) -> Result<String> {
        self.sandbox.snapshot()
    }

    fn abandon(&mut self) -> Result<()> {
        self.load.step(&mut self.sandbox)
    }

    fn rollback(&mut self, snapshot: &String) -> Result<()> {
        self.sandbox.rollback_and_run(snapshot, self.load.first_command())
    }
}
