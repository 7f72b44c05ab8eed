//! The host itself, with the programs of `base`: its files are copied to the host's disk, and entered with `chroot`.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use nix::mount::MsFlags;
use tempfile::TempDir;

use crate::{
    containers::{
        inputs::Input,
        mounts::Mount,
        program::{PATH, Run, command},
        stage::{self, Stage},
    },
    host::DaemonHost,
    workload::Guest,
};

pub struct Chroot {
    root: PathBuf,
    _mounts: [Mount; 3],
    _folder: TempDir,
}

impl Chroot {
    pub fn new(stage: &Stage, host: &DaemonHost) -> Result<Self> {
        // Beside the pool, which may itself be a file on a loop device.
        let folder = TempDir::with_prefix_in("bench-", &host.data_dir)?;
        let root = stage.copy_image(&folder)?;
        let dev = Mount::tmpfs(&root.join("dev"), "755")?;
        let devices = ["null", "zero", "full", "random", "urandom", "fd", "stdin", "stdout", "stderr"];
        command("cp").arg("-a").args(devices.map(|name| format!("/dev/{name}"))).arg(&dev.0).run()?;
        let shm = Mount::tmpfs(&dev.0.join("shm"), "1777")?;
        let proc = Mount::new("proc", "proc".as_ref(), &root.join("proc"), MsFlags::empty(), "")?;
        Ok(Self { root, _mounts: [proc, shm, dev], _folder: folder })
    }

    /// As the user of `base`.
    fn enter(&self) -> Command {
        let mut chroot = command("chroot");
        chroot.arg("--userspec=1000:1000").arg(&self.root).env_clear().env("PATH", PATH);
        chroot
    }

    pub fn unpack(&self, input: &Input, folder: &str) -> Result<()> {
        let (argv, archive) = input.unpack(folder)?;
        self.enter().args(argv).stdin(archive).run().map(drop)
    }

    pub fn sync(&self) -> Result<()> {
        stage::sync(&self.root)
    }
}

impl Guest for Chroot {
    fn run(&mut self, argv: &[&str]) -> Result<String> {
        self.enter().args(argv).run()
    }
}
