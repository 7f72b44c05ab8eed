//! The most that the client takes from a daemon or a guest. Unit tests have `limits/small.rs` in this file's place.

/// A page of a thousand long paths or command lines is more than tonic's default.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
pub const MAX_LIST_ITEMS: usize = 1_000_000;
/// The most that `Files::read` holds in memory.
pub const MAX_READ_BYTES: u64 = 1 << 30;
pub const MAX_DOWNLOAD_BYTES: u64 = 64 << 30;
pub const MAX_DIFF_BYTES: usize = 256 << 20;
pub const MAX_PATCH_BYTES: u64 = 64 << 30;
/// Of an archive.
pub const MAX_ENTRIES: usize = 2_000_000;
/// Of all of an archive's names together, since they are remembered.
pub const MAX_NAMES_BYTES: usize = 256 << 20;
/// Further connections wait their turn. It is well within the usual limit of 1,024 open files.
pub const MAX_FORWARDED: usize = 512;
