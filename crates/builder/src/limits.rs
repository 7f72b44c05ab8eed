//! The limits on what registries, images and callers send.

use std::time::Duration;

/// A manifest, an index, an image's configuration, a registry's token or a `.dockerignore`.
pub const DOCUMENT_BYTES: u64 = 4 << 20;
/// Compressed or not. Also an archive of an image, and what one COPY or ADD brings.
pub const LAYER_BYTES: u64 = 64 << 30;
/// Those that one build lists of its source, and those that one COPY or ADD brings.
pub const ENTRIES: usize = 500_000;
/// A Dockerfile's word, once its variables are filled in.
pub const WORD_BYTES: usize = 128 << 10;
pub const INSTRUCTIONS: usize = 1000;

/// How long one request waits out a registry's rate limit.
pub const RATE_LIMIT_WAIT: Duration = Duration::from_secs(3600);
/// For the next piece of a caller's files.
pub const SOURCE_IDLE: Duration = Duration::from_secs(600);
