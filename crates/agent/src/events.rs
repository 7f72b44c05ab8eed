//! What a job reports as it goes.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// For people: a wait, a retry, a restart.
    Note { text: String },
    /// `role` is set for a subtask.
    Attempt { attempt: usize, from_step: usize, role: Option<String> },
    /// `tool` is unset where the model only spoke.
    Step {
        attempt: usize,
        step: usize,
        parent: usize,
        tool: Option<String>,
        summary: String,
        output: String,
        failed: bool,
    },
    /// With no attempt, it is of the project as it was given.
    Check { attempt: Option<usize>, score: f64, summary: String, is_final: bool },
    /// The last.
    End { status: String },
}
