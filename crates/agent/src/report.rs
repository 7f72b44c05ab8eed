//! How a job ends: its attempts ranked, and the best one's patch, folder and report.

use std::{collections::HashSet, fmt::Write};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    ground::Ground,
    job::{Job, Stop},
    judge,
    limits::CANDIDATES,
    machines::{self, PROJECT},
    model::Spent,
    pack,
    roles::Role,
    store,
    tree::{Attempt, End, Tree},
};

pub const PATCH: &str = "changes.patch";
pub const REPORT: &str = "report.md";
pub const ZIP: &str = "project.zip";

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
    /// Whether those are the final check's, and not those of the attempt's own machine.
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

/// The attempts that have ended, by score, and then the latest first. Of those that are accepted, finished work comes
/// first, then the patch that removes least from the tests, and then the smallest. Its tests don't count towards that.
fn ranking(tree: &Tree) -> Vec<usize> {
    let mut ended: Vec<_> =
        tree.main_attempts().rev().filter_map(|(number, it)| Some((number, it, it.end.as_ref()?))).collect();
    let key = |(_, attempt, end): &(usize, &Attempt, &End)| {
        let size = end.patch.as_ref().map(|it| (it.bytes == 0, it.removed_test_lines, it.bytes - it.test_bytes));
        let merit = attempt.is_accepted().then(|| (!tree.steps[attempt.head].finishes(), size.is_none(), size));
        // Work that was never checked is taken to be as good as its start.
        let score = attempt.score().or_else(|| tree.score_at(attempt.start));
        (merit.is_none(), -score.map_or(0.0, |score| score.rank()), merit)
    };
    ended.sort_by(|one, other| key(one).partial_cmp(&key(other)).unwrap_or(std::cmp::Ordering::Equal));
    ended.into_iter().map(|(number, ..)| number).collect()
}

/// The best attempts that ended on different machines.
pub fn shortlist(tree: &Tree) -> Vec<usize> {
    let mut machines = HashSet::new();
    let distinct =
        ranking(tree).into_iter().filter(|&it| machines.insert(&tree.steps[tree.attempts[it].head].snapshot));
    distinct.take(CANDIDATES).collect()
}

fn candidate(tree: &Tree, number: usize) -> Option<Candidate> {
    let attempt = &tree.attempts[number];
    let End { score, is_final, patch, .. } = attempt.end.clone()?;
    let (patch, head) = (patch?, &tree.steps[attempt.head]);
    Some(Candidate {
        attempt: number,
        passed: is_final && score.as_ref().is_some_and(|score| score.passed()),
        score: score.as_ref().map(|score| score.value()),
        needs_edit_tests: score.as_ref().is_some_and(|score| score.objection.is_some()),
        check: score.map(|score| score.to_string()),
        is_final,
        summary: if head.is_last() { head.said.clone() } else { String::new() },
        patch: judge::patch_name(number),
        changed: patch.files,
        more_changed: patch.unnamed_files,
        withheld: patch.withheld,
    })
}

/// A model's words and a guest's are shown as they are, and never taken for Markdown.
fn quoted(text: &str) -> String {
    text.trim()
        .split(['\n', '\r'])
        .map(|line| format!("    {}\n", line.replace(|it: char| it.is_control() && it != '\t', "")))
        .collect()
}

fn report(job: &Job, outcome: &Outcome, spent: Spent) -> Result<String> {
    let (tree, mut text) = (job.tree.lock(), String::new());
    let best = outcome.candidates.first();
    let verdict = best.map_or("There is no result".into(), Candidate::verdict);
    write!(text, "# Report\n\n{verdict}.\n\n## Task\n\n{}", quoted(&job.spec.task))?;
    let output = best.and_then(|best| tree.attempts[best.attempt].score()).map(|score| score.output.clone());
    let changed = |best: &Candidate| match best.more_changed {
        0 => best.changed.join("\n"),
        more => format!("{}\nand {more} more", best.changed.join("\n")),
    };
    let sections = [
        ("Why it stopped", outcome.error.clone()),
        ("The model's account", best.map(|best| best.summary.clone())),
        ("Changed files", best.map(changed)),
        ("Protected files, whose changes were left out", best.map(|best| best.withheld.join("\n"))),
        ("The check's output", output),
    ];
    for (title, body) in
        sections.iter().filter_map(|(title, body)| Some((title, body.as_ref().filter(|body| !body.is_empty())?)))
    {
        write!(text, "\n## {title}\n\n{}", quoted(body))?;
    }
    writeln!(text, "\n## Ranking\n\n| patch | check | where it ran | files |\n|---|---|---|---|")?;
    for Candidate { patch, check, is_final, changed, more_changed, .. } in &outcome.candidates {
        let place = if *is_final { "a clean machine" } else { "the attempt's machine" };
        let (check, place) = check.as_deref().map_or(("none", ""), |check| (check, place));
        writeln!(text, "| {patch} | {check} | {place} | {} |", changed.len() + more_changed)?;
    }
    let cost = spent.cost_usd.map(|cost| format!(", ${cost:.4}")).unwrap_or_default();
    let (attempts, tokens) = (tree.main_attempts().count(), spent.tokens());
    writeln!(
        text,
        "\nAttempts: {attempts}. Steps: {}. Seconds: {}. Tokens: {tokens}{cost}.",
        spent.steps, spent.seconds
    )?;
    Ok(text)
}

/// The folder as the final check had it, before anything ran there.
async fn zip(job: &Job, ground: &Ground, attempt: usize) -> Result<()> {
    let (sandbox, applied) = judge::patched(job, ground, judge::saved_patch(job, attempt).await?).await?;
    applied.map_err(|said| anyhow::anyhow!("the patch does not apply: {said}"))?;
    pack::zip(machines::files(&sandbox).download_archive(PROJECT).await?, job.folder.join(ZIP)).await?;
    job.machines.remove(&sandbox).await
}

/// Saves the best attempts' patches, and unless one has won, gives each the final check: a patch can be right though
/// its machine was wrecked, or its attempt cut short.
async fn examine(job: &Job, ground: &Ground, may_check: bool) -> Result<()> {
    let (chosen, has_winner) = {
        let tree = job.tree.lock();
        let cut_short =
            tree.main_attempts().filter(|(_, it)| it.end.is_none() && !tree.same_machine(it.start, it.head));
        let chosen: Vec<_> = shortlist(&tree).into_iter().chain(cut_short.map(|(number, _)| number)).collect();
        (chosen, tree.main_attempts().any(|(_, attempt)| attempt.is_accepted()))
    };
    for number in chosen {
        let examine = async {
            let end = job.tree.lock().attempts[number].end.clone();
            let end = end.unwrap_or(End { stuck: true, is_cut_short: true, ..End::default() });
            let end = judge::with_patch(job, ground, number, end).await?;
            job.end(number, end.clone()).await?;
            if may_check && (!has_winner || end.stuck && ground.baseline.is_some()) {
                job.end(number, judge::finally(job, ground, number, end).await?).await?;
            }
            anyhow::Ok(())
        };
        match examine.await {
            Err(error) if !machines::is_outage(&error) => {
                job.note(format!("attempt {number} can't be examined: {error:#}")).await?
            }
            examined => examined?,
        }
    }
    Ok(())
}

/// Why the job is an error, given its best result.
fn error(tree: &Tree, best: &Candidate, stop: Option<&Stop>, must_change_files: bool) -> Option<String> {
    let last = &tree.steps[tree.attempts[best.attempt].head];
    let was_failing = tree.baseline.as_ref().is_some_and(|baseline| !baseline.passed());
    // A check that passed from the start can't tell that the work is enough, or that there was any.
    match stop {
        Some(stop @ Stop::Cancelled) => Some(stop.to_string()),
        _ if best.passed && was_failing => None,
        Some(stop) if !(best.passed && last.is_last()) => Some(stop.to_string()),
        _ if last.gives_up() => Some("the model gave up".into()),
        _ if must_change_files && best.changed.is_empty() && (best.passed || best.check.is_none()) => {
            Some("the model changed no file, so nothing shows that the task was done".into())
        }
        _ => None,
    }
}

/// Of the attempts whose patches are saved.
fn outcome(tree: &Tree, stop: Option<&Stop>, must_change_files: bool) -> Outcome {
    let mut digests = HashSet::new();
    let is_new = |&number: &usize| {
        let patch = tree.attempts[number].end.as_ref().and_then(|end| end.patch.as_ref());
        patch.is_some_and(|patch| digests.insert(&patch.digest))
    };
    let distinct = ranking(tree).into_iter().filter(is_new).take(CANDIDATES);
    let candidates: Vec<_> = distinct.filter_map(|number| candidate(tree, number)).collect();
    let error = match candidates.first() {
        None => Some(stop.map_or("no attempt left a project of which a patch could be made".into(), Stop::to_string)),
        Some(best) => error(tree, best, stop, must_change_files),
    };
    let is_interrupted = error.is_some() && matches!(stop, Some(Stop::Cancelled | Stop::Failed(_)));
    Outcome { files: candidates.iter().map(|it| it.patch.clone()).collect(), candidates, error, is_interrupted }
}

/// Whatever fails here, the patches that have been saved are kept. A job that was cancelled runs no more checks.
pub async fn conclude(job: &Job, ground: &Ground, stop: Option<Stop>, wants_zip: bool) -> Result<Outcome> {
    let may_check = !matches!(stop, Some(Stop::Cancelled));
    let stop = match (stop, job.concluding(may_check, || examine(job, ground, may_check)).await) {
        (None, Err(error)) => Some(Stop::from(error)),
        (Some(Stop::Ended(why)), Err(error)) => Some(Stop::from(error.context(why))),
        (stop, _) => stop,
    };
    let must_change_files = job.role().is_ok_and(Role::must_change_files);
    let mut outcome = outcome(&job.tree.lock(), stop.as_ref(), must_change_files);
    if let Some(best) = outcome.candidates.first() {
        store::write_file(job.folder.join(PATCH), tokio::fs::read(job.folder.join(&best.patch)).await?).await?;
        outcome.files.push(PATCH.into());
        if wants_zip {
            match job.concluding(may_check, || zip(job, ground, best.attempt)).await {
                Ok(()) => outcome.files.push(ZIP.into()),
                Err(error) => drop(outcome.error.get_or_insert(format!("the project can't be zipped: {error:#}"))),
            }
        }
    }
    store::write_file(job.folder.join(REPORT), report(job, &outcome, job.spent())?.into()).await?;
    outcome.files.push(REPORT.into());
    Ok(outcome)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::{ROOT, Saved, examples::*};

    /// Its attempts all pass, with patches of these sizes. Those that are not finished lack their last step.
    fn passing(baseline: u32, attempts: &[(usize, bool)]) -> Tree {
        let mut tree = tree(baseline);
        for &(bytes, is_finished) in attempts {
            attempt(&mut tree, ROOT, &["work".into()], 10);
            let last = tree.attempts.last_mut().unwrap();
            last.head -= usize::from(!is_finished);
            let (digest, files) = (bytes.to_string(), vec!["file".into(); bytes.min(1)]);
            last.end.as_mut().unwrap().patch = Some(Saved { bytes, digest, files, ..Saved::default() });
        }
        tree
    }

    #[test]
    fn finished_work_beats_both_none_and_half_and_five_different_patches_are_kept() {
        let tree = passing(10, &[(0, true), (1, false), (9, true), (5, true), (5, true), (2, false), (3, false)]);
        assert_eq!(
            outcome(&tree, None, true).candidates.iter().map(|it| it.attempt).collect::<Vec<_>>(),
            [4, 2, 0, 1, 5]
        );
    }

    #[test]
    fn a_job_that_was_stopped_says_so_unless_its_work_is_known_to_be_done() {
        for (baseline, is_finished, is_error) in [(10, false, true), (10, true, false), (9, false, false)] {
            assert_eq!(
                outcome(&passing(baseline, &[(1, is_finished)]), Some(&Stop::Ended("budget".into())), true)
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
        assert_eq!(ranking(&tree), [2, 1, 0]);
    }

    #[test]
    fn a_check_that_passed_from_the_start_does_not_hide_that_nothing_was_done() {
        for (baseline, bytes, said, must_change_files, words) in [
            (10, 0, "I can't help with that.", true, "changed no file"),
            (10, 5, "**GAVE UP**: it is too hard.", true, "gave up"),
            (10, 0, "GAVE UP", false, "gave up"),
            (10, 0, "I found no fault.", false, ""),
            (10, 5, "Done.", true, ""),
            (9, 5, "GAVE UP", true, ""),
        ] {
            let mut tree = passing(baseline, &[(bytes, true)]);
            tree.steps.last_mut().unwrap().said = said.into();
            let outcome = outcome(&tree, None, must_change_files);
            assert_eq!((outcome.passed(), outcome.is_interrupted), (words.is_empty(), false), "{said}");
            assert!(outcome.error.unwrap_or_default().contains(words), "{said}");
        }
    }

    #[test]
    fn unchecked_work_ranks_with_the_state_that_it_went_on_from() {
        for (start, order) in [(2, [1, 0]), (ROOT, [0, 1])] {
            let mut tree = tree(3);
            attempt(&mut tree, ROOT, &["better".into()], 6);
            attempt(&mut tree, start, &["more".into()], 0);
            tree.attempts[1].end = Some(End { stuck: true, is_cut_short: true, ..End::default() });
            assert_eq!(ranking(&tree), order);
        }
    }

    #[test]
    fn attempts_that_end_on_one_machine_take_one_place() {
        let mut tree = tree(0);
        attempt(&mut tree, ROOT, &["poor".into()], 1);
        (0..6).for_each(|_| attempt(&mut tree, ROOT, &[], 5));
        assert_eq!(shortlist(&tree), [6, 0]);
    }
}
