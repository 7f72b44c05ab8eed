//! The limits on what registries, images and callers send.

use std::time::Duration;

/// A manifest, an index, an image's configuration, a registry's token or a `.dockerignore`.
pub const DOCUMENT_BYTES: u64 = 4 << 20;
/// Compressed or not. Also an archive of an image, and what one COPY or ADD brings.
pub const LAYER_BYTES: u64 = 64 << 30;
/// Those that one build lists of its source, and those that one COPY or ADD brings.
pub const ENTRIES: usize = 500_000;
/// The paths of those entries together, which are held in memory.
pub const NAMES_BYTES: usize = 128 << 20;
/// A Dockerfile's word, once its variables are filled in.
pub const WORD_BYTES: usize = 128 << 10;
/// All of its words, and the here-documents that it copies.
pub const WORDS_BYTES: usize = 32 << 20;
/// Also of a list's steps; and of `<<`, since each has the rest of the file searched.
pub const INSTRUCTIONS: usize = 1000;
pub const IGNORE_RULES: usize = 2000;
pub const PATTERN_BYTES: usize = 1024;
/// A Compose file, each file of variables, and the values of either with their variables filled in.
pub const COMPOSE_BYTES: usize = 1 << 20;
/// A Compose file's keys, with those that its merges repeat.
pub const COMPOSE_KEYS: usize = 100_000;
pub const COMPOSE_KEY_BYTES: usize = 1024;
/// Of its lists and mappings, with those that its aliases repeat; and of its `${...}`.
pub const COMPOSE_DEPTH: usize = 100;
/// A service's files of variables, and its networks.
pub const COMPOSE_REFERENCES: usize = 100;
/// A build leaves this much of the builder's disk free.
pub const RESERVE_BYTES: u64 = 1 << 30;

/// Between attempts to reach the daemon.
pub const RECONNECT: Duration = Duration::from_millis(500);
/// How long one request waits out a registry's rate limit.
pub const RATE_LIMIT_WAIT: Duration = Duration::from_secs(3600);
/// For the next piece of a caller's files.
pub const SOURCE_IDLE: Duration = Duration::from_secs(600);
