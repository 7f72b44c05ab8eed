//! What the daemon's crates share: the one error type, the limits on requests, and the redaction of credentials.

mod config_file;
mod error;
pub mod limits;
pub mod redact;
mod step;
mod tasks;
mod time_scale;

pub use config_file::{ConfigFile, read_files};
pub use error::{Error, Reason, Result};
pub use limits::StringMap;
pub use step::{Step, ignore_missing};
pub use tasks::{blocking, detached, on_own_thread};
pub use time_scale::TimeScale;
