//! `docs/limits.md` lists these.

use std::time::Duration;

pub const CONNECTIONS: usize = 4096;
pub const HEADER_WAIT: Duration = Duration::from_secs(30);
/// What a model is shown of one tool's output.
pub const TOOL_TEXT_BYTES: usize = 20_000;
pub const EDITED_BYTES: u64 = 8 << 20;
