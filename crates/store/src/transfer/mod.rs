//! The export format: one snapshot as one compressed, checksummed stream.

mod export;
mod import;

pub use import::{Import, ImportOptions};
use serde::{Deserialize, Serialize};

use crate::{Digest, Labels, Name};

const MAGIC: [u8; 8] = *b"SNDTEXPT";
const NEWEST_FORMAT: u32 = crate::artifacts::NAMED;
/// JSON may spell each byte of the largest metadata and labels with six.
const MANIFEST_BYTES: u64 = 16 << 20;
/// Bounds the memory that a reader needs, to 8 MiB.
const WINDOW_LOG: u32 = 23;

/// Fields that a reader doesn't know are ignored. Whatever it must not ignore needs a new version.
#[derive(Serialize, Deserialize)]
struct Manifest {
    name: Option<Name>,
    labels: Labels,
    meta: String,
    /// Of the encoded artifacts.
    state_bytes: u64,
    /// 0 if there are only files.
    memory_bytes: u64,
    disk_bytes: u64,
    /// All that the snapshot named.
    blobs: Vec<Digest>,
    /// Those that follow the disk, in this order.
    carried: Vec<CarriedBlob>,
}

#[derive(Serialize, Deserialize)]
struct CarriedBlob {
    digest: Digest,
    bytes: u64,
}

/// Later versions keep these bytes, so that a newer export is told from a damaged one.
fn preamble(version: u64) -> Vec<u8> {
    let mut bytes = [MAGIC, version.to_le_bytes()].concat();
    bytes.extend(crate::node::checksum(&bytes).to_le_bytes());
    bytes
}

#[cfg(test)]
mod tests;
