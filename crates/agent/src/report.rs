//! How a job ends: its attempts ranked, and the best one's patch, folder and report.

use std::{collections::HashSet, fmt::Write};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    ground::Ground,
    job::Job,
    judge,
    limits::CANDIDATES,
    machines::{self, PROJECT},
    model::Spent,
    pack, store,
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
    pub withheld: Vec<String>,
}

impl Outcome {
    pub(crate) fn failure(error: String) -> Self {
        Self { error: Some(error), ..Self::default() }
    }

    pub fn passed(&self) -> bool {
        self.candidates.first().is_some_and(|best| best.passed)
    }

    pub fn status(&self) -> &'static str {
        if self.error.is_some() { "error" } else { "complete" }
    }
}

/// The attempts that have ended, by score. Of two that pass the smaller patch wins, and otherwise the later attempt.
pub fn ranking(tree: &Tree) -> Vec<usize> {
    let mut ended: Vec<_> =
        tree.main_attempts().rev().filter_map(|(number, it)| Some((number, it, it.end.as_ref()?))).collect();
    let key = |(_, attempt, end): &(usize, &Attempt, &End)| {
        let bytes = end.patch.as_ref().filter(|_| attempt.is_accepted()).map_or(0, |patch| patch.bytes);
        (!attempt.is_accepted(), -attempt.score().map_or(0.0, |score| score.rank()), bytes)
    };
    ended.sort_by(|one, other| key(one).partial_cmp(&key(other)).unwrap_or(std::cmp::Ordering::Equal));
    ended.into_iter().map(|(number, ..)| number).collect()
}

fn candidate(tree: &Tree, number: usize) -> Option<Candidate> {
    let attempt = &tree.attempts[number];
    let End { score, is_final, patch, .. } = attempt.end.clone()?;
    let (patch, head) = (patch?, &tree.steps[attempt.head]);
    Some(Candidate {
        attempt: number,
        passed: is_final && score.as_ref().is_some_and(|score| score.passed()),
        score: score.as_ref().map(|score| score.value()),
        check: score.map(|score| score.to_string()),
        is_final,
        summary: if head.is_last() { head.said.clone() } else { String::new() },
        patch: judge::patch_name(number),
        changed: patch.files,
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
    let verdict = match best.map(|best| &best.check) {
        Some(Some(check)) => format!("The final check {check}."),
        Some(None) => "Nothing was checked.".into(),
        None => "There is no result.".into(),
    };
    write!(text, "# Report\n\n{verdict}\n\n## Task\n\n{}", quoted(&job.spec.task))?;
    let output = best.and_then(|best| tree.attempts[best.attempt].score()).map(|score| score.output.clone());
    let sections = [
        ("Why it stopped", outcome.error.clone()),
        ("The model's account", best.map(|best| best.summary.clone())),
        ("Changed files", best.map(|best| best.changed.join("\n"))),
        ("Protected files, whose changes were left out", best.map(|best| best.withheld.join("\n"))),
        ("The check's output", output),
    ];
    for (title, body) in
        sections.iter().filter_map(|(title, body)| Some((title, body.as_ref().filter(|body| !body.is_empty())?)))
    {
        write!(text, "\n## {title}\n\n{}", quoted(body))?;
    }
    writeln!(text, "\n## Ranking\n\n| patch | check | where it ran | files |\n|---|---|---|---|")?;
    for Candidate { patch, check, is_final, changed, .. } in &outcome.candidates {
        let place = if *is_final { "a clean machine" } else { "the attempt's machine" };
        let (check, place) = check.as_deref().map_or(("none", ""), |check| (check, place));
        writeln!(text, "| {patch} | {check} | {place} | {} |", changed.len())?;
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
    let (sandbox, applied) = judge::patched(job, ground, attempt).await?;
    applied.map_err(|said| anyhow::anyhow!("the patch does not apply: {said}"))?;
    pack::zip(machines::files(&sandbox).download_archive(PROJECT).await?, job.folder.join(ZIP)).await?;
    job.machines.remove(&sandbox).await
}

pub async fn conclude(job: &Job, ground: &Ground, stopped: Option<String>, wants_zip: bool) -> Result<Outcome> {
    let (chosen, has_winner) = {
        let tree = job.tree.lock();
        let cut_short =
            tree.main_attempts().filter(|(_, it)| it.end.is_none() && !tree.same_machine(it.start, it.head));
        let chosen = ranking(&tree).into_iter().take(CANDIDATES).chain(cut_short.map(|(number, _)| number));
        let chosen: Vec<_> =
            chosen.map(|number| (number, tree.attempts[number].end.clone().unwrap_or_default())).collect();
        (chosen, tree.main_attempts().any(|(_, attempt)| attempt.is_accepted()))
    };
    let (mut kept, mut digests) = (Vec::new(), HashSet::new());
    for (number, end) in chosen {
        let mut end = judge::with_patch(job, ground, number, end).await?;
        if end.patch.as_ref().is_some_and(|patch| digests.insert(patch.digest.clone())) {
            // A patch can be right though its machine was wrecked, or its attempt cut short.
            if !has_winner || end.score.is_none() && ground.baseline.is_some() {
                end = judge::finally(job, ground, number, end).await?;
            }
            job.end(number, end).await?;
            kept.push(number);
        }
    }
    let candidates: Vec<_> = {
        let tree = job.tree.lock();
        ranking(&tree)
            .into_iter()
            .filter(|number| kept.contains(number))
            .filter_map(|number| candidate(&tree, number))
            .take(CANDIDATES)
            .collect()
    };
    let mut outcome =
        Outcome { files: candidates.iter().map(|it| it.patch.clone()).collect(), candidates, error: None };
    let has_passed = outcome.passed();
    outcome.error = stopped.filter(|_| !has_passed);

    if let Some(best) = outcome.candidates.first() {
        store::write_file(job.folder.join(PATCH), tokio::fs::read(job.folder.join(&best.patch)).await?).await?;
        outcome.files.push(PATCH.into());
        if wants_zip {
            match zip(job, ground, best.attempt).await {
                Ok(()) => outcome.files.push(ZIP.into()),
                Err(error) if machines::is_outage(&error) => return Err(error),
                Err(error) => drop(outcome.error.get_or_insert(format!("the project can't be zipped: {error:#}"))),
            }
        }
    } else {
        outcome.error.get_or_insert("no attempt left a project of which a patch could be made".into());
    }
    store::write_file(job.folder.join(REPORT), report(job, &outcome, job.spent())?.into()).await?;
    outcome.files.push(REPORT.into());
    Ok(outcome)
}
