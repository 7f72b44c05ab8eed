//! `docs/limits.md` lists these.

use std::time::Duration;

pub const CONNECTIONS: usize = 4096;
pub const HEADER_WAIT: Duration = Duration::from_secs(30);
/// For a worker that is starting, or being restarted.
pub const WORKER_WAIT: Duration = Duration::from_secs(10);
/// In one request or message.
pub const JSON_VALUES: usize = 50_000;
/// What may come before a form's part: its headers, and parts that are skipped.
pub const FORM_GAP_BYTES: usize = 16 << 20;
/// What a model is shown of one tool's output.
pub const TOOL_TEXT_BYTES: usize = 20_000;
pub const EDITED_BYTES: u64 = 8 << 20;
