//! What commands tell their sandbox, and ask of it.

use std::fmt;

use super::Command;

pub trait CommandOwner: fmt::Debug + Send + Sync {
    /// `subject` is the caller who started it.
    fn started(&self, _subject: &str, _command: &Command) {}

    /// For a command that has ended, was refused, or has lost its epoch.
    fn ended(&self, _command: &Command) {}

    /// A command's files, which took `before` bytes of the host's disk, now take `after`.
    fn charge_output(&self, _before: u64, _after: u64) {}

    /// While this holds, commands keep only the start and the latest part of their output.
    fn output_is_full(&self) -> bool {
        false
    }
}

/// For a guest that is no sandbox.
impl CommandOwner for () {}
