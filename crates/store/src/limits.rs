//! The largest inputs that the store takes.

use crate::{Error, Result};

pub const MEMORY_BYTES: u64 = 64 << 30;
pub const DISK_BYTES: u64 = 4 << 40;
/// All of a snapshot's artifacts together.
pub const STATE_BYTES: usize = 16 << 20;
pub const ARTIFACTS: usize = 4096;
pub const META_BYTES: usize = 1 << 20;
pub const NAME_BYTES: usize = 128;
pub const LABELS: usize = 256;
/// A label's key and value together.
pub const LABEL_BYTES: usize = 4096;
/// Named by one snapshot or template.
pub const BLOBS: usize = 256;
/// As many as the table at the start of a drive has room for.
pub const IMAGE_PARTS: usize = 255;
/// Of a request or a template's root.
pub const KEY_BYTES: usize = 1024;
pub const REQUEST_RESULT_BYTES: usize = 64 << 10;
/// How many of each tenant's requests are remembered. The oldest go first.
pub const REQUESTS: u64 = 65_536;
/// Rows in one page of a listing, in one batch of changes, or kept by one sandbox.
pub const ROWS: usize = 10_000;

pub(crate) fn check<T: PartialOrd + std::fmt::Display>(what: &str, found: T, limit: T) -> Result<()> {
    if found > limit {
        return Err(Error::Invalid(format!("{what} is {found}, over the limit of {limit}")));
    }
    Ok(())
}

pub(crate) fn check_meta(meta: &str) -> Result<()> {
    check("the size of the metadata", meta.len(), META_BYTES)
}
