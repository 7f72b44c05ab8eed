//! A job's search as plain data: its tree of steps, the attempts' scores, and where to try next. It does no I/O.

pub mod lessons;
mod ranking;
mod score;
mod strategy;
mod tree;

pub use score::Score;
pub use strategy::StrategyName;
#[cfg(test)]
pub use tree::examples;
pub use tree::{Attempt, AttemptEnd, ROOT, SavedPatch, Step, Subtask, Tree};
