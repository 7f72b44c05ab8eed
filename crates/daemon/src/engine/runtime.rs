//! The programs that new VMs boot with. They are copied into the store, which keeps each Firecracker for as long as
//! a snapshot needs it.

use sandtree_store::{BlobPin, Digest, Store};
use sandtree_vm::{Pace, Release, cpu_kind};

use crate::{
    Config,
    error::{Error, Reason, Result, blocking},
    model::{SnapshotMeta, Vmm},
};

#[derive(Debug)]
pub struct Runtime {
    pub vmm: Vmm,
    pub kernel: BlobPin,
    pub initramfs: BlobPin,
    pub boot_args: String,
    _programs: [BlobPin; 2],
}

impl Runtime {
    pub async fn install(store: &Store, config: &Config, pace: Pace) -> Result<Self> {
        let (store, folder) = (store.clone(), config.runtime_dir.clone());
        let ([firecracker, jailer, kernel, initramfs], boot_args) = blocking(move || {
            let add = |name| store.add_blob_file(&folder.join(name));
            let boot_args = std::fs::read_to_string(folder.join("boot-args"))?;
            Ok::<_, Error>(([add("firecracker")?, add("jailer")?, add("vmlinux")?, add("initramfs.cpio")?], boot_args))
        })
        .await
        .map_err(|error| error.context(format!("could not read the runtime in {}", config.runtime_dir.display())))?;
        let release = Release::of(&firecracker.path(), pace).await?;
        release.check(config.settings.allow_untested_firecracker)?;
        let vmm = Vmm { firecracker: firecracker.digest(), jailer: jailer.digest(), release, cpu: cpu_kind() };
        Ok(Self { vmm, kernel, initramfs, boot_args: boot_args.trim().into(), _programs: [firecracker, jailer] })
    }

    /// The programs that restore a snapshot's memory, or why none here can.
    pub fn to_restore(&self, snapshot: &SnapshotMeta) -> Result<Vmm> {
        let ours = &self.vmm;
        let why: String = match &snapshot.vmm {
            None => "it holds only files".into(),
            Some(vmm) if vmm.cpu != ours.cpu => {
                format!("it was saved on a CPU of the kind {:?}, and this is {:?}", vmm.cpu, ours.cpu)
            }
            Some(vmm) if !snapshot.foreign => return Ok(vmm.clone()),
            Some(vmm) if vmm.firecracker == ours.firecracker => return Ok(ours.clone()),
            Some(vmm) => format!("it was saved by another build of Firecracker ({}, {})", vmm.release, vmm.firecracker),
        };
        let gap =
            if snapshot.unsynced { "; its files lack what its guest had not yet written to its disk" } else { "" };
        Err(Error::new(Reason::Incompatible, why + gap))
    }

    /// Fails if a snapshot's disk lacks files that restoring its memory would bring back.
    pub fn check_disk_is_whole(&self, snapshot: &SnapshotMeta) -> Result<()> {
        if snapshot.unsynced && self.to_restore(snapshot).is_ok() {
            let message = "the snapshot's guest was paused before it had written all its files to its disk; \
                resume the sandbox, and take another snapshot";
            return Err(Error::new(Reason::WrongState, message));
        }
        Ok(())
    }

    /// Changes whenever a template would boot differently.
    pub fn fingerprint(&self) -> String {
        let Self { vmm, kernel, initramfs, boot_args, .. } = self;
        let parts = format!("{} {} {} {} {boot_args}", vmm.firecracker, vmm.cpu, kernel.digest(), initramfs.digest());
        Digest::of(parts.as_bytes()).hex()
    }
}
