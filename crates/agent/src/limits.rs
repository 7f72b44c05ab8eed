//! `docs/limits.md` lists these.

use std::time::Duration;

/// A task, a check or a set-up command.
pub const TEXT_BYTES: usize = 64 << 10;
pub const PROTECTED_PATTERNS: usize = 256;
pub const WIDTH: usize = 16;
pub const STEPS: u64 = 2000;
pub const JOB_SECONDS: u64 = 24 * 3600;
pub const MIN_PROMPT_TOKENS: usize = 3000;

/// A request that is read whole.
pub const BODY_BYTES: usize = 16 << 20;
pub const ARCHIVE_BYTES: u64 = 1 << 30;
/// A tenant's jobs that have not ended.
pub const OPEN_JOBS: usize = 100;
pub const LISTED_JOBS: usize = 100;
/// How long a job's token and snapshots last, and so how long it can wait in the queue or for a restart.
pub const JOB_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// What `recall` has of one step.
pub const STORED_OUTPUT_BYTES: usize = 256 << 10;
pub const PICTURE_BYTES: usize = 3 << 20;
pub const SUBTASKS: usize = 4;
/// An attempt is stuck once this many steps in a row had the same call and the same result.
pub const REPEATS: usize = 5;
pub const CANDIDATES: usize = 5;
/// Of a patch's files, in a status or a report.
pub const NAMED_FILES: usize = 200;
pub const PATCH_BYTES: usize = 64 << 20;
pub const ZIP_BYTES: u64 = 2 << 30;
pub const ZIP_ENTRIES: usize = 500_000;

/// For each model, and each step.
pub const MODEL_TRIES: u32 = 6;
/// The longest that a model's server may send or take nothing.
pub const MODEL_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
pub const RETRY_AFTER: Duration = Duration::from_secs(600);
pub const REPLY_BYTES: u64 = 32 << 20;
