//! A project's files on a local disk: which of them git ignores, packing them as tar, and replacing one that another
//! program may be writing.
//!
//! Clients and the guest agent both use this crate, so it knows nothing of sandboxes or of the protocols. Every
//! function blocks.

pub mod archive;
pub mod gitignore;
pub mod rules;
pub mod swap;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_SMALL_FILE_BYTES: u64 = 1 << 20;

/// Reads a file that travels in one message, such as a Dockerfile or a script. It may be a pipe.
pub fn read_small_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SMALL_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_SMALL_FILE_BYTES { Err(io::Error::other("it is larger than 1 MiB")) } else { Ok(bytes) }
}
