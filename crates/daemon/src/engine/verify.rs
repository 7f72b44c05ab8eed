//! Compares a snapshot's memory, rebuilt from its layers, with all the memory that Firecracker wrote in the same pause.

use std::{fs::File, os::unix::fs::FileExt};

use sandtree_store::{PAGE_SIZE, Pin};

use crate::error::Result;

/// Memory comes in multiples of this.
const STEP_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Verification {
    pub compared_pages: u64,
    pub differing_pages: u64,
    pub differing_bytes: u64,
}

/// Blocks.
pub fn verify(snapshot: &Pin, all_memory: &File) -> Result<Verification> {
    let (mut stored, mut actual) = (vec![0; STEP_BYTES], vec![0; STEP_BYTES]);
    let mut verification = Verification::default();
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
