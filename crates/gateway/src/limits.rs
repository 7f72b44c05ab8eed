//! `docs/limits.md` lists these.

use std::time::Duration;

/// A request that is read whole, or one message of a stream.
pub const BODY_BYTES: usize = 16 << 20;

/// E2B's watchers that are polled, for each sandbox.
pub const WATCHERS: usize = 64;
pub const WATCHER_EVENTS: usize = 10_000;
pub const WATCHER_IDLE: Duration = Duration::from_secs(3600);
pub const LISTED_FILES: usize = 10_000;
/// E2B's builds that have not ended, for each tenant.
pub const BUILDS: usize = 16;
/// What a tenant has uploaded for them.
pub const UPLOAD_BYTES: u64 = 2 << 30;
pub const BUILD_TIME: Duration = Duration::from_secs(3600);
pub const BUILD_LOG_LINES: usize = 10_000;

/// Executions that have not ended, for each tenant.
pub const EXECUTIONS: usize = 256;
/// Those that have, and are still known.
pub const KEPT_EXECUTIONS: usize = 500;
pub const KEPT_FOR: Duration = Duration::from_secs(3600);
pub const QUEUE_WAIT: Duration = Duration::from_secs(3600);
pub const WEBSOCKETS: usize = 256;
pub const STREAM_BYTES: usize = 256 << 10;
pub const SESSION_IDLE: Duration = Duration::from_secs(900);

/// A file that an MCP tool saves on the user's computer.
pub const SAVED_BYTES: usize = 1 << 30;
