//! Podman, with no process. It has a store of its own on the pool, and neither a registry nor a network.

use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::{Side, container_name};
use crate::{
    containers::{
        inputs::Input,
        load::{Load, REPOSITORY},
        mounts::Mount,
        program::{PATH, Run, command},
        stage::Stage,
    },
    workload::Guest,
};

pub const PODMAN: &str = "podman";

pub struct Podman {
    name: String,
    /// Podman leaves mounts in its store, which go with this one.
    store: Mount,
    _cache: Mount,
    _folder: TempDir,
}

impl Podman {
    pub fn start(stage: &Stage, repository: &Input) -> Result<Self> {
        let folder = stage.folder_on_pool()?;
        let store = Mount::bind(folder.path(), "/run/podman-store".as_ref())?;
        // It keeps a cache there, wherever its store is.
        let _cache = Mount::tmpfs("/var/lib/containers".as_ref(), "700")?;
        let mut started = Self { name: container_name(), store, _cache, _folder: folder };
        let (base, archive) = (format!("localhost/{}", container_name()), started.store.0.join("base.tar"));
        command("tar").args(["--numeric-owner", "-cf"]).arg(&archive).arg("-C").arg(&stage.image.0).arg(".").run()?;
        started.podman().args(["import", "--quiet"]).arg(&archive).arg(&base).run()?;
        started.rollback(&base)?;
        let (argv, archive) = repository.unpack(REPOSITORY)?;
        started.podman().args(["exec", "--interactive", &started.name]).args(argv).stdin(archive).run()?;
        // So the repository is a layer of the image, and a timed commit holds only its step.
        let image = started.snapshot()?;
        started.abandon()?;
        started.rollback(&image).map(|()| started)
    }

    fn podman(&self) -> Command {
        let mut podman = command(PODMAN);
        podman.env("TMPDIR", "/run").arg("--root").arg(self.store.0.join("root"));
        podman.args([
            "--runroot=/run/podman-state",
            "--tmpdir=/run/podman-tmp",
            "--network-config-dir=/run/podman-networks",
        ]);
        podman.args(["--storage-driver=overlay", "--cgroup-manager=cgroupfs", "--events-backend=none"]);
        podman
    }

    fn remove(&self) -> Command {
        let mut podman = self.podman();
        podman.args(["rm", "--force", "--ignore", "--time=0", &self.name]);
        podman
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        self.remove().run_or_say();
    }
}

impl Guest for Podman {
    fn run(&mut self, argv: &[&str]) -> Result<String> {
        self.podman().args(["exec", &self.name]).args(argv).run()
    }
}

impl Side for Podman {
    type Snapshot = String;

    fn snapshot(&mut self) -> Result<String> {
        Ok(self.podman().args(["commit", "--quiet", &self.name]).run()?.trim().into())
    }

    fn abandon(&mut self) -> Result<()> {
        self.remove().run().map(drop)
    }

    /// No command follows, since `podman exec` is slow.
    fn rollback(&mut self, image: &String) -> Result<()> {
        let mut podman = self.podman();
        podman.args(["run", "--detach", "--pull=never", "--network=none", "--log-driver=none"]);
        // Its defaults are above what the root of a CI runner may set.
        podman.args(["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]);
        // Otherwise it leaves cgroups on the host.
        podman.args(["--cgroups=no-conmon", "--cgroup-parent=/"]);
        podman.args(["--env", &format!("PATH={PATH}"), "--name", &self.name, image]);
        podman.args(Load::NoProcess.process()).run().map(drop)
    }
}
