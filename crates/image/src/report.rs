//! How slow work tells the user what it is doing.

/// Receives progress. The caller decides how to show it.
pub trait Report: Sync {
    /// A step begins, which ends the one before it.
    fn step(&self, _title: &str) {}
    /// The latest line from the program that does the current step.
    fn detail(&self, _line: &str) {}
    /// How many of the current step's bytes are done.
    fn bytes(&self, _done: u64, _total: u64) {}
    /// Something that the user should still see when the work is over.
    fn note(&self, _message: &str) {}
}

/// Shows nothing.
pub struct Quiet;

impl Report for Quiet {}
