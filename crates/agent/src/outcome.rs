//! How a job ended: its best attempts, and why it stopped.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::{
    job_files::patch_name,
    limits::CANDIDATES,
    search::{AttemptEnd, Tree},
};

/// Why a search stopped early.
#[derive(Debug, thiserror::Error)]
pub enum StopReason {
    #[error("cancelled")]
    Cancelled,
    /// It would stop again at once if it went on, as when a budget has run out.
    #[error("{0}")]
    Final(String),
    /// It may work if it is resumed.
    #[error("{0}")]
    Failed(String),
}

impl From<anyhow::Error> for StopReason {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Failed(format!("{error:#}")))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// What stopped a job that did not pass.
    pub error: Option<String>,
    /// The best first. No two have the same patch.
    pub candidates: Vec<Candidate>,
    /// The names in the job's folder that callers may have.
    pub files: Vec<String>,
    /// It was cancelled, or lost its models or its daemon, and could go on from its last step.
    #[serde(default)]
    pub is_interrupted: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Candidate {
    pub attempt: usize,
    /// The final check ran, and passed.
    pub passed: bool,
    /// From 0 to 1, if there was a check.
    pub score: Option<f64>,
    pub check: Option<String>,
    /// Whether those are the final check's, and not those of the attempt's own sandbox.
    pub is_final: bool,
    /// The model's last words.
    pub summary: String,
    pub patch: String,
    pub changed: Vec<String>,
    /// How many more files the patch changes than `changed` names.
    #[serde(default)]
    pub more_changed: usize,
    pub withheld: Vec<String>,
    /// It passes only because it changes or removes tests.
    #[serde(default)]
    pub needs_edit_tests: bool,
}

impl Candidate {
    /// A sentence, without its full stop.
    pub fn verdict(&self) -> String {
        match &self.check {
            Some(check) if self.is_final => format!("The final check {check}"),
            Some(check) => format!("The check {check}"),
            None => "Nothing was checked".into(),
        }
    }
}

impl Outcome {
    pub(crate) fn failure(error: String) -> Self {
        Self { error: Some(error), ..Self::default() }
    }

    pub fn passed(&self) -> bool {
        self.error.is_none() && self.candidates.first().is_some_and(|best| best.passed)
    }

    pub fn status(&self) -> &'static str {
        if self.error.is_some() { "error" } else { "complete" }
    }
}

fn candidate(tree: &Tree, number: usize) -> Option<Candidate> {
    let attempt = &tree.attempts[number];
    let AttemptEnd { score, is_final, patch, .. } = attempt.end.clone()?;
    let (patch, head) = (patch?, &tree.steps[attempt.head]);
    Some(Candidate {
        attempt: number,
        passed: is_final && score.as_ref().is_some_and(|score| score.passed()),
        score: score.as_ref().map(|score| score.value()),
        needs_edit_tests: score.as_ref().is_some_and(|score| score.rejection.is_some()),
        check: score.map(|score| score.to_string()),
        is_final,
        summary: if head.ends_attempt() { head.reply.clone() } else { String::new() },
        patch: patch_name(number),
        changed: patch.files,
        more_changed: patch.unnamed_files,
        withheld: patch.withheld,
    })
}

/// Why the job is an error, given its best result.
fn error_message(tree: &Tree, best: &Candidate, stop: Option<&StopReason>, must_change_files: bool) -> Option<String> {
    let last = &tree.steps[tree.attempts[best.attempt].head];
    let was_failing = tree.baseline.as_ref().is_some_and(|baseline| !baseline.passed());
    // A check that passed from the start can't tell that the work is enough, or that there was any.
    match stop {
        Some(stop @ StopReason::Cancelled) => Some(stop.to_string()),
        _ if best.passed && was_failing => None,
        Some(stop) if !(best.passed && last.ends_attempt()) => Some(stop.to_string()),
        _ if last.gives_up() => Some("the model gave up".into()),
        _ if must_change_files && best.changed.is_empty() && (best.passed || best.check.is_none()) => {
            Some("the model changed no file, so nothing shows that the task was done".into())
        }
        _ => None,
    }
}

/// Of the attempts whose patches are saved.
pub fn from_tree(tree: &Tree, stop: Option<&StopReason>, must_change_files: bool) -> Outcome {
    let mut digests = HashSet::new();
    let is_new = |&number: &usize| {
        let patch = tree.attempts[number].end.as_ref().and_then(|end| end.patch.as_ref());
        patch.is_some_and(|patch| digests.insert(&patch.digest))
    };
    let distinct = tree.ranking().into_iter().filter(is_new).take(CANDIDATES);
    let candidates: Vec<_> = distinct.filter_map(|number| candidate(tree, number)).collect();
    let error = match candidates.first() {
        None => {
            Some(stop.map_or("no attempt left a project of which a patch could be made".into(), StopReason::to_string))
        }
        Some(best) => error_message(tree, best, stop, must_change_files),
    };
    let is_interrupted = error.is_some() && matches!(stop, Some(StopReason::Cancelled | StopReason::Failed(_)));
    Outcome { files: candidates.iter().map(|it| it.patch.clone()).collect(), candidates, error, is_interrupted }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::{ROOT, SavedPatch, examples::*};

    /// Its attempts all pass, with patches of these sizes. Those that are not finished lack their last step.
    fn passing(baseline: u32, attempts: &[(usize, bool)]) -> Tree {
        let mut tree = tree(baseline);
        for &(bytes, is_finished) in attempts {
            attempt(&mut tree, ROOT, &["work".into()], 10);
            let last = tree.attempts.last_mut().unwrap();
            last.head -= usize::from(!is_finished);
            let (digest, files) = (bytes.to_string(), vec!["file".into(); bytes.min(1)]);
            last.end.as_mut().unwrap().patch = Some(SavedPatch { bytes, digest, files, ..SavedPatch::default() });
        }
        tree
    }

    #[test]
    fn finished_work_beats_both_none_and_half_and_five_different_patches_are_kept() {
        let tree = passing(10, &[(0, true), (1, false), (9, true), (5, true), (5, true), (2, false), (3, false)]);
        assert_eq!(
            from_tree(&tree, None, true).candidates.iter().map(|it| it.attempt).collect::<Vec<_>>(),
            [4, 2, 0, 1, 5]
        );
    }

    #[test]
    fn a_job_that_was_stopped_says_so_unless_its_work_is_known_to_be_done() {
        for (baseline, is_finished, is_error) in [(10, false, true), (10, true, false), (9, false, false)] {
            assert_eq!(
                from_tree(&passing(baseline, &[(1, is_finished)]), Some(&StopReason::Final("budget".into())), true)
                    .error
                    .is_some(),
                is_error
            );
        }
    }

    #[test]
    fn weakening_the_tests_loses_to_a_larger_patch_and_adding_tests_costs_nothing() {
        let mut tree = passing(9, &[(10, true), (50, true), (900, true)]);
        let mut patches = tree.attempts.iter_mut().filter_map(|it| it.end.as_mut()?.patch.as_mut());
        patches.next().unwrap().removed_test_lines = 1;
        patches.last().unwrap().test_bytes = 880;
        assert_eq!(tree.ranking(), [2, 1, 0]);
    }

    #[test]
    fn a_check_that_passed_from_the_start_does_not_hide_that_nothing_was_done() {
        for (baseline, bytes, reply, must_change_files, words) in [
            (10, 0, "I can't help with that.", true, "changed no file"),
            (10, 5, "**GAVE UP**: it is too hard.", true, "gave up"),
            (10, 0, "GAVE UP", false, "gave up"),
            (10, 0, "I found no fault.", false, ""),
            (10, 5, "Done.", true, ""),
            (9, 5, "GAVE UP", true, ""),
        ] {
            let mut tree = passing(baseline, &[(bytes, true)]);
            tree.steps.last_mut().unwrap().reply = reply.into();
            let outcome = from_tree(&tree, None, must_change_files);
            assert_eq!((outcome.passed(), outcome.is_interrupted), (words.is_empty(), false), "{reply}");
            assert!(outcome.error.unwrap_or_default().contains(words), "{reply}");
        }
    }
}
