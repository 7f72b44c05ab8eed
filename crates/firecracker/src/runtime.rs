//! The programs that new VMs boot with. They are copied into the store, which keeps each Firecracker for as long as
//! a snapshot needs it.

use std::{fs, path::PathBuf};

use sandtree_backend::{Capabilities, Features, Runtime, cpu_kind};
use sandtree_common::{Error, Reason, Result, TimeScale, bail, blocking};
use sandtree_store::{BlobPin, Digest, Store};
use serde::{Deserialize, Serialize};

use crate::release::Release;

const BACKEND: &str = "firecracker";

/// This backend's part of a [`Runtime`], which is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Programs {
    pub firecracker: Digest,
    pub jailer: Digest,
    pub release: Release,
    pub cpu: String,
}

impl Programs {
    pub fn of(runtime: &Runtime) -> Result<Self> {
        let incompatible = |why| Error::new(Reason::Incompatible, why);
        if runtime.backend != BACKEND {
            bail!(Incompatible, "it was saved by the backend {:?}, and this is {BACKEND:?}", runtime.backend);
        }
        Self::deserialize(&runtime.details).map_err(|error| incompatible(format!("its runtime is unreadable: {error}")))
    }
}

#[derive(Debug)]
pub struct Installed {
    pub programs: Programs,
    pub capabilities: Capabilities,
    pub kernel: BlobPin,
    pub initramfs: BlobPin,
    pub boot_args: String,
    _pins: [BlobPin; 2],
}

impl Installed {
    pub async fn new(store: Store, folder: PathBuf, time_scale: TimeScale) -> Result<Self> {
        let doing = format!("could not read the runtime in {}", folder.display());
        let read = blocking(move || {
            let add = |name| store.add_blob_file(&folder.join(name));
            let boot_args = fs::read_to_string(folder.join("boot-args"))?.trim().to_owned();
            Ok::<_, Error>(([add("firecracker")?, add("jailer")?], add("vmlinux")?, add("initramfs.cpio")?, boot_args))
        });
        let (pins, kernel, initramfs, boot_args) = read.await.map_err(|error| error.context(doing))?;
        let [firecracker, jailer] = pins.each_ref().map(BlobPin::digest);
        let release = Release::of(&pins[0].path(), time_scale).await?;
        let programs = Programs { firecracker, jailer, release, cpu: cpu_kind() };
        let parts = format!("{firecracker} {} {} {} {boot_args}", programs.cpu, kernel.digest(), initramfs.digest());
        let details = serde_json::from_value(serde_json::to_value(&programs)?)?;
        let (runtime, fingerprint) = (Runtime { backend: BACKEND.into(), details }, Digest::of(parts.as_bytes()).hex());
        let features = Features { shares_kernel: false, saves_every_process: true, limits_buffered_writes: true };
        let (version, programs_held) = (release.to_string(), vec![firecracker, jailer]);
        let capabilities = Capabilities { runtime, version, programs: programs_held, fingerprint, features };
        Ok(Self { programs, capabilities, kernel, initramfs, boot_args, _pins: pins })
    }

    pub fn runtime_for(&self, runtime: &Runtime, imported: bool) -> Result<Runtime> {
        let (ours, Programs { firecracker, release, cpu, .. }) = (&self.programs, Programs::of(runtime)?);
        let why = match imported {
            _ if cpu != ours.cpu => format!("it was saved on a CPU of the kind {cpu:?}, and this is {:?}", ours.cpu),
            false => return Ok(runtime.clone()),
            true if firecracker == ours.firecracker => return Ok(self.capabilities.runtime.clone()),
            true => format!("it was saved by another build of Firecracker ({release}, {firecracker})"),
        };
        Err(Error::new(Reason::Incompatible, why))
    }
}
