//! A job's steps and attempts. Their JSON is stored, so a new field needs a default.

use serde::{Deserialize, Serialize};

use crate::{model::Call, score::Score};

/// The step that stands for the project as it was given.
pub const ROOT: usize = 0;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Step {
    pub parent: Option<usize>,
    pub attempt: Option<usize>,
    /// The machine after it. A step that changes nothing has its parent's.
    pub snapshot: String,
    /// What the model was told just before.
    pub advice: String,
    pub said: String,
    pub call: Option<Call>,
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
    pub owner: Option<usize>,
    pub end: Option<End>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Subtask {
    pub role: String,
    pub task: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct End {
    /// Or cut short.
    pub stuck: bool,
    /// Its job was stopped while it was at work. It goes on if the job does.
    #[serde(default)]
    pub is_cut_short: bool,
    /// None if there was nothing to check.
    pub score: Option<Score>,
    /// Whether the score is the final check's.
    pub is_final: bool,
    /// Set once its patch has been saved.
    pub patch: Option<Saved>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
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
    pub fn is_last(&self) -> bool {
        self.parent.is_some() && self.call.is_none() && !self.failed
    }

    /// Whether the model said with it that it can't or won't do the task, in the words that it was told to use.
    pub fn gives_up(&self) -> bool {
        self.is_last() && self.said.trim_start_matches(|it: char| !it.is_alphanumeric()).starts_with("GAVE UP")
    }

    /// Whether the model said with it that it had done the task.
    pub fn finishes(&self) -> bool {
        self.is_last() && !self.gives_up()
    }

    /// A few words on what it did.
    pub fn deed(&self) -> String {
        let Some(call) = &self.call else { return format!("said \"{}\"", one_line(&self.said, 120)) };
        let arguments = call.object().unwrap_or_default();
        let keys = ["command", "code", "pattern", "path", "query", "name", "action"];
        let subject = keys.iter().find_map(|key| arguments.get(*key)?.as_str());
        let name = one_line(&call.name, 40);
        subject.map_or(name.clone(), |subject| format!("{name} `{}`", one_line(subject, 80)))
    }
}

pub fn one_line(text: &str, bytes: usize) -> String {
    let mut line = String::new();
    for word in text.split_whitespace() {
        line.extend([if line.is_empty() { "" } else { " " }, word]);
        if line.len() > bytes {
            return format!("{}...", &line[..line.floor_char_boundary(bytes)]);
        }
    }
    line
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
    pub fn open_subtasks(&self, owner: usize) -> Vec<(usize, Subtask)> {
        let open = self.attempts.iter().enumerate().filter(|(_, it)| it.owner == Some(owner) && it.end.is_none());
        let current = open.filter(|(_, it)| it.start == self.attempts[owner].head);
        current.filter_map(|(number, it)| Some((number, it.subtask.clone()?))).collect()
    }

    pub fn same_machine(&self, one: usize, other: usize) -> bool {
        self.steps[one].snapshot == self.steps[other].snapshot
    }

    pub fn changes_machine(&self, step: usize) -> bool {
        self.steps[step].parent.is_some_and(|parent| !self.same_machine(parent, step))
    }

    /// What the check last said of the machine at `step`.
    pub fn score_at(&self, step: usize) -> Option<&Score> {
        let mut alike = self.main_attempts().rev().filter(|(_, attempt)| self.same_machine(attempt.head, step));
        let baseline = self.baseline.as_ref().filter(|_| self.same_machine(ROOT, step));
        alike.find_map(|(_, attempt)| attempt.score()).or(baseline)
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
        Score::of(i32::from(passed < 10), &format!("E wrong sum\n{} failed, {passed} passed", 10 - passed))
    }

    pub fn tree(baseline: u32) -> Tree {
        Tree { steps: vec![Step::default()], attempts: Vec::new(), baseline: Some(score(baseline)) }
    }

    /// An attempt that runs some commands, ends, and passes some of ten tests.
    pub fn attempt(tree: &mut Tree, start: usize, commands: &[String], passed: u32) {
        let attempt = tree.attempts.len();
        let end = End { score: Some(score(passed)), is_final: passed == 10, ..End::default() };
        tree.attempts.push(Attempt { start, head: start, end: Some(end), ..Attempt::default() });
        for command in commands.iter().map(Some).chain([None]) {
            let parent = tree.attempts[attempt].head;
            let arguments = serde_json::json!({ "command": command }).to_string();
            tree.push(Step {
                parent: Some(parent),
                attempt: Some(attempt),
                snapshot: command.map_or(tree.steps[parent].snapshot.clone(), |_| tree.steps.len().to_string()),
                said: command.cloned().unwrap_or("done".into()),
                call: command.map(|_| Call { id: "same".into(), name: "shell".into(), arguments }),
                ..Step::default()
            });
        }
    }
}
