//! gVisor, with the server. It keeps the files that a container writes, and saves them with its memory.

use std::{fs, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use super::{Side, container_name, oci_config};
use crate::{
    containers::{
        inputs::Input,
        load::{Load, REPOSITORY},
        program::{Run, command},
        stage::Stage,
    },
    workload::Guest,
};

pub const RUNSC: &str = "runsc";

pub struct Runsc<'a> {
    stage: &'a Stage,
    name: String,
    bundle: TempDir,
    /// Whether a checkpoint is compressed, as it is by default.
    pub compresses: bool,
}

impl<'a> Runsc<'a> {
    pub fn start(stage: &'a Stage, repository: &Input) -> Result<Self> {
        let bundle = stage.folder_on_pool()?;
        let config = oci_config(&stage.copy_image(&bundle)?, Load::Server);
        fs::write(bundle.path().join("config.json"), config.to_string())?;
        let mut started = Self { stage, name: container_name(), bundle, compresses: true };
        started.launch(started.runsc().arg("run"))?;
        Load::Server.wait_until_ready(&mut started)?;
        let (argv, archive) = repository.unpack(REPOSITORY)?;
        started.runsc().args(["exec", &started.name]).args(argv).stdin(archive).run()?;
        Ok(started)
    }

    fn runsc(&self) -> Command {
        let mut runsc = command(RUNSC);
        runsc.args(
            "--root=/run/runsc --platform=systrap --network=none --ignore-cgroups --overlay2=root:memory".split(' '),
        );
        runsc.arg("--log").arg(self.bundle.path().join("log"));
        runsc
    }

    fn launch(&self, runsc: &mut Command) -> Result<()> {
        runsc.args(["--detach", "--bundle"]).arg(self.bundle.path()).arg(&self.name);
        runsc.run_detached(&self.bundle.path().join("log"))
    }

    fn delete(&self) -> Command {
        let mut runsc = self.runsc();
        runsc.args(["delete", "--force", &self.name]);
        runsc
    }
}

impl Drop for Runsc<'_> {
    fn drop(&mut self) {
        self.delete().run_or_say();
    }
}

impl Guest for Runsc<'_> {
    fn run(&mut self, argv: &[&str]) -> Result<String> {
        self.runsc().args(["exec", &self.name]).args(argv).run()
    }
}

impl Side for Runsc<'_> {
    type Snapshot = TempDir;

    /// This ends the container. Leaving it running would add a restore.
    fn snapshot(&mut self) -> Result<TempDir> {
        let (images, mut runsc) = (self.stage.folder_on_pool()?, self.runsc());
        runsc.arg("checkpoint").args((!self.compresses).then_some("--compression=none"));
        runsc.arg("--image-path").arg(images.path()).arg(&self.name).run()?;
        Ok(images)
    }

    fn abandon(&mut self) -> Result<()> {
        self.delete().run().map(drop)
    }

    fn rollback(&mut self, images: &TempDir) -> Result<()> {
        self.launch(self.runsc().args(["restore", "--image-path"]).arg(images.path()))?;
        self.run(Load::Server.first_command()).map(drop)
    }
}
