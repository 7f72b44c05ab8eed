//! A job's steps and attempts. Their JSON is stored, so a new field needs a default.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Score;
use crate::model::{Exchange, ToolCall};

/// The step that stands for the project as it was given.
pub const ROOT: usize = 0;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Step {
    pub parent: Option<usize>,
    pub attempt: Option<usize>,
    /// The sandbox's state after it. A step that changes nothing has its parent's.
    pub snapshot: String,
    /// What the model was told just before.
    pub advice: String,
    /// The model's words, apart from its call.
    #[serde(rename = "said")]
    pub reply: String,
    pub call: Option<ToolCall>,
    pub output: String,
    pub failed: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Attempt {
    pub start: usize,
    pub head: usize,
    pub advice: String,
    /// Its conversation begins at `start`, and no strategy sees it.
    pub subtask: Option<Subtask>,
    /// The attempt that gave that subtask.
    #[serde(rename = "owner")]
    pub parent: Option<usize>,
    pub end: Option<AttemptEnd>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Subtask {
    pub role: String,
    pub task: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AttemptEnd {
    /// It kept taking the same step, or was interrupted.
    pub stuck: bool,
    /// Its job was stopped while it was at work. It goes on if the job does.
    #[serde(default, rename = "is_cut_short")]
    pub is_interrupted: bool,
    /// None if there was nothing to check.
    pub score: Option<Score>,
    /// Whether the score is the final check's.
    pub is_final: bool,
    /// Set once its patch has been saved.
    pub patch: Option<SavedPatch>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedPatch {
    pub bytes: usize,
    pub digest: String,
    pub files: Vec<String>,
    /// How many more it changes than `files` names.
    #[serde(default)]
    pub unnamed_files: usize,
    /// The protected ones, whose changes were left out.
    pub withheld: Vec<String>,
    /// How many of its bytes are changes to tests.
    #[serde(default)]
    pub test_bytes: usize,
    /// From the tests that the project had.
    #[serde(default)]
    pub removed_test_lines: usize,
}

/// A step's number is its place, which is after its parent's.
#[derive(Debug, Clone, Default)]
pub struct Tree {
    pub steps: Vec<Step>,
    pub attempts: Vec<Attempt>,
    /// The check at the root.
    pub baseline: Option<Score>,
}

impl Step {
    /// Whether the model ended its attempt with it.
    pub fn ends_attempt(&self) -> bool {
        self.parent.is_some() && self.call.is_none() && !self.failed
    }

    /// Whether the model said with it that it can't or won't do the task, in the words that it was told to use.
    pub fn gives_up(&self) -> bool {
        self.ends_attempt() && self.reply.trim_start_matches(|it: char| !it.is_alphanumeric()).starts_with("GAVE UP")
    }

    /// Whether the model said with it that it had done the task.
    pub fn finishes(&self) -> bool {
        self.ends_attempt() && !self.gives_up()
    }

    /// What the model is shown of it.
    pub fn exchange(&self) -> Exchange {
        let Self { advice, reply, call, output, failed, .. } = self.clone();
        Exchange { advice, reply, call, output, failed }
    }

    /// A few words on what it did.
    pub fn summary(&self) -> String {
        self.exchange().summary()
    }
}

impl Attempt {
    pub fn score(&self) -> Option<&Score> {
        self.end.as_ref()?.score.as_ref()
    }

    /// Nothing more can be asked of it: it passed the final check, or ended where there is nothing to check.
    pub fn is_accepted(&self) -> bool {
        self.end
            .as_ref()
            .is_some_and(|end| end.score.as_ref().map_or(!end.stuck, |score| score.passed() && end.is_final))
    }
}

impl Tree {
    /// From the root to `step`.
    pub fn path(&self, step: usize) -> Vec<usize> {
        let mut path: Vec<_> = std::iter::successors(Some(step), |&step| self.steps[step].parent).collect();
        path.reverse();
        path
    }

    /// The steps that an attempt can roll back to. All but the first are its conversation.
    pub fn history(&self, attempt: usize) -> Vec<usize> {
        let Attempt { start, head, subtask, .. } = &self.attempts[attempt];
        self.path(*head).into_iter().filter(|step| subtask.is_none() || step >= start).collect()
    }

    /// Those at the job's own task, with their numbers.
    pub fn main_attempts(&self) -> impl DoubleEndedIterator<Item = (usize, &Attempt)> {
        self.attempts.iter().enumerate().filter(|(_, attempt)| attempt.subtask.is_none())
    }

    /// The subtasks that an attempt gave, and has not yet merged.
    pub fn open_subtasks(&self, parent: usize) -> Vec<(usize, Subtask)> {
        let open = self.attempts.iter().enumerate().filter(|(_, it)| it.parent == Some(parent) && it.end.is_none());
        let current = open.filter(|(_, it)| it.start == self.attempts[parent].head);
        current.filter_map(|(number, it)| Some((number, it.subtask.clone()?))).collect()
    }

    pub fn same_snapshot(&self, one: usize, other: usize) -> bool {
        self.steps[one].snapshot == self.steps[other].snapshot
    }

    pub fn changes_sandbox(&self, step: usize) -> bool {
        self.steps[step].parent.is_some_and(|parent| !self.same_snapshot(parent, step))
    }

    /// What the check last said of the snapshot at `step`.
    pub fn score_at(&self, step: usize) -> Option<&Score> {
        let mut alike = self.main_attempts().rev().filter(|(_, attempt)| self.same_snapshot(attempt.head, step));
        let baseline = self.baseline.as_ref().filter(|_| self.same_snapshot(ROOT, step));
        alike.find_map(|(_, attempt)| attempt.score()).or(baseline)
    }

    /// The snapshots that neither an open attempt nor one from `starts` can go back to. Those of `kept` are left out.
    pub fn unreachable_snapshots(&self, starts: &[usize], kept: &[usize]) -> HashSet<String> {
        let open = self.attempts.iter().filter(|attempt| attempt.end.is_none()).map(|attempt| attempt.head);
        let starts: HashSet<_> = open.chain(starts.iter().copied()).collect();
        let mut live: Vec<_> = (0..self.steps.len()).map(|step| step == ROOT || starts.contains(&step)).collect();
        for (number, step) in self.steps.iter().enumerate().rev() {
            live[step.parent.unwrap_or(ROOT)] |= live[number];
        }
        let live = (0..self.steps.len()).filter(|&step| live[step]).chain(kept.iter().copied());
        let live: HashSet<_> = live.map(|step| &self.steps[step].snapshot).collect();
        self.steps.iter().map(|step| &step.snapshot).filter(|id| !live.contains(id)).cloned().collect()
    }

    pub fn push(&mut self, step: Step) -> usize {
        let number = self.steps.len();
        if let Some(attempt) = step.attempt {
            self.attempts[attempt].head = number;
        }
        self.steps.push(step);
        number
    }
}

#[cfg(test)]
pub mod examples {
    use super::*;

    pub fn score(passed: u32) -> Score {
        Score::parse(i32::from(passed < 10), &format!("E wrong sum\n{} failed, {passed} passed", 10 - passed))
    }

    pub fn tree(baseline: u32) -> Tree {
        Tree { steps: vec![Step::default()], attempts: Vec::new(), baseline: Some(score(baseline)) }
    }

    /// An attempt that runs some commands, ends, and passes some of ten tests.
    pub fn attempt(tree: &mut Tree, start: usize, commands: &[String], passed: u32) {
        let attempt = tree.attempts.len();
        let end = AttemptEnd { score: Some(score(passed)), is_final: passed == 10, ..AttemptEnd::default() };
        tree.attempts.push(Attempt { start, head: start, end: Some(end), ..Attempt::default() });
        for command in commands.iter().map(Some).chain([None]) {
            let parent = tree.attempts[attempt].head;
            let arguments = serde_json::json!({ "command": command }).to_string();
            tree.push(Step {
                parent: Some(parent),
                attempt: Some(attempt),
                snapshot: command.map_or(tree.steps[parent].snapshot.clone(), |_| tree.steps.len().to_string()),
                reply: command.cloned().unwrap_or("done".into()),
                call: command.map(|_| ToolCall { id: "same".into(), name: "shell".into(), arguments }),
                ..Step::default()
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{examples::*, *};

    #[test]
    fn a_snapshot_is_reachable_from_a_later_start_or_an_open_attempt_but_not_from_a_kept_step() {
        let mut tree = tree(0);
        attempt(&mut tree, ROOT, &["a", "b"].map(String::from), 0);
        attempt(&mut tree, ROOT, &["c", "d"].map(String::from), 0);
        let ids = |ids: &[&str]| ids.iter().map(|id| id.to_string()).collect::<HashSet<_>>();
        assert_eq!(tree.unreachable_snapshots(&[], &[]), ids(&["1", "2", "4", "5"]));
        assert_eq!(tree.unreachable_snapshots(&[2], &[6]), ids(&["4"]));
        tree.attempts[1].end = None;
        assert_eq!(tree.unreachable_snapshots(&[], &[]), ids(&["1", "2"]));
    }
}
