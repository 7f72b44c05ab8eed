//! Stores what Firecracker wrote for a snapshot.

use std::{fs::File, os::unix::fs::FileExt};

use sandtree_backend::{Capture, Committed, Describe, Runtime, Verification};
use sandtree_common::Result;
use sandtree_store::{Digest, Draft, NewSnapshot, PAGE_SIZE, Pin};

use crate::snapshot::SnapshotFiles;

/// Memory comes in multiples of this.
const STEP_BYTES: usize = 1 << 20;

pub struct VmCapture {
    pub draft: Draft,
    pub runtime: Runtime,
    pub files: SnapshotFiles,
    pub memory_bytes: u64,
    pub programs: [Digest; 2],
    /// For a verification.
    pub all_memory: Option<File>,
}

impl Capture for VmCapture {
    fn runtime(&self) -> Runtime {
        self.runtime.clone()
    }

    fn commit(self: Box<Self>, parent: Option<&Pin>, describe: Describe) -> Result<Committed> {
        let artifacts = [(sandtree_store::VM_STATE.into(), self.files.state)].into();
        let mut new =
            NewSnapshot::new(parent, sandtree_store::Memory::Pages(&self.files.memory, self.memory_bytes), &artifacts);
        describe(&mut new);
        new.blobs.extend(self.programs);
        let (_, snapshot, stats) = self.draft.commit(new)?;
        // Only now, since until the commit nothing else says which pages changed. Pages left in it do no harm.
        if let Err(error) = self.files.memory.set_len(0) {
            tracing::warn!(%error, "could not empty a Diff file");
        }
        let verification = self.all_memory.map(|all_memory| verify(&snapshot, &all_memory, stats.zeroed_pages));
        Ok(Committed { snapshot, verification })
    }
}

/// Compares a snapshot's memory, rebuilt from its layers, with all the memory that Firecracker wrote in the same pause.
fn verify(snapshot: &Pin, all_memory: &File, zeroed_pages: u64) -> Result<Verification> {
    let (mut stored, mut actual) = (vec![0; STEP_BYTES], vec![0; STEP_BYTES]);
    let mut verification = Verification { zeroed_pages, ..Default::default() };
    for offset in (0..snapshot.memory_len()).step_by(STEP_BYTES) {
        snapshot.read_pages(offset / PAGE_SIZE as u64, &mut stored)?;
        all_memory.read_exact_at(&mut actual, offset)?;
        for (stored, actual) in stored.chunks(PAGE_SIZE).zip(actual.chunks(PAGE_SIZE)) {
            verification.compared_pages += 1;
            if stored != actual {
                verification.differing_pages += 1;
                verification.differing_bytes +=
                    stored.iter().zip(actual).filter(|(one, other)| one != other).count() as u64;
            }
        }
    }
    Ok(verification)
}
