//! Scores an attempt. Its own machine gives a hint; only a clean one with its patch can say that it passed.

use std::path::PathBuf;

use anyhow::Result;
use futures::TryStreamExt;
use sandtree_client::{CommandOptions, Error, Sandbox};
use sandtree_service::tools;
use sha2::{Digest, Sha256};

use crate::{
    ground::Ground,
    job::Job,
    limits::{NAMED_FILES, PATCH_BYTES},
    machines::{self, PROJECT, in_project},
    patch::{self, Change, Protected},
    score::Score,
    suite,
    tree::{End, Saved},
};

const FINAL_CHECK: &str = "final-check";

pub fn patch_name(attempt: usize) -> String {
    format!("attempt-{attempt}.patch")
}

fn patch_file(job: &Job, attempt: usize) -> PathBuf {
    job.folder.join(patch_name(attempt))
}

pub fn command(job: &Job, line: &str) -> CommandOptions {
    in_project(tools::shell(line, None)).timeout(job.check_time())
}

/// The job's check, or else its role's, for which `auto` is whatever runs the tests that are there now.
pub async fn choose_check(job: &Job, sandbox: &Sandbox) -> Result<Option<String>> {
    match (&job.spec.check, job.role()?.check.as_deref()) {
        (None, Some("auto")) => {
            let found = machines::run(sandbox, command(job, include_str!("auto-check.sh"))).await?;
            Ok(found.ok().map(|line| line.trim().to_owned()).filter(|line| (1..100).contains(&line.len())))
        }
        (own, roles) => Ok(own.clone().or(roles.map(Into::into))),
    }
}

/// None if there is nothing to check. A check that was chosen at the start stays, so that no patch can choose another.
pub async fn check(job: &Job, ground: &Ground, sandbox: &Sandbox) -> Result<Option<Score>> {
    let line = if ground.check.is_some() { ground.check.clone() } else { choose_check(job, sandbox).await? };
    let Some(line) = line else { return Ok(None) };
    Ok(Some(match sandbox.run(command(job, &line)).await {
        Ok(ran) => {
            let score = Score::of(ran.exit_code(), &tools::describe_run(&ran));
            match &ground.baseline {
                Some(start) if !job.spec.edit_tests => score.held_to(start),
                _ => score,
            }
        }
        Err(error) if machines::is_the_guests(&error) => Score::did_not_run(error),
        Err(error) => return Err(error.into()),
    }))
}

/// Without what running a project leaves in it. `from` is the project as it was given, which may have come without
/// its repository, so each of its files counts as tracked.
pub async fn changes_between(job: &Job, from: &str, to: &str) -> Result<Vec<u8>, Error> {
    let mut patch = Vec::new();
    if from != to {
        let mut chunks = job.machines.client.patch_tracking_all(from, to, Some(PROJECT)).await?;
        while let Some(chunk) = chunks.try_next().await? {
            patch.extend(chunk);
            if patch.len() > PATCH_BYTES {
                patch = patch::without_litter(&patch, false);
            }
            if patch.len() > PATCH_BYTES {
                let advice = "the patch is over 64 MiB; remove what was built";
                return Err(Error::Invalid(advice.into()));
            }
        }
    }
    Ok(patch::without_litter(&patch, true))
}

/// The inner error says why there can be no patch.
async fn save_patch(job: &Job, ground: &Ground, attempt: usize) -> Result<Result<Saved, String>> {
    let whole = match changes_between(job, &ground.first, &job.snapshot_of(attempt)).await {
        Err(error) if machines::is_the_guests(&error) => return Ok(Err(error.to_string())),
        whole => whole?,
    };
    let protected = Protected::new(&job.spec.protect)?;
    let work = patch::changes(&whole).into_iter().filter(|it| !ground.generated.contains(&it.digest()));
    let (withheld, kept): (Vec<_>, Vec<_>) = work.partition(|change| protected.covers(change));
    let (patch, tests) = (patch::join(&kept), kept.iter().filter(|change| suite::is_test(change)));
    let names = |changes: &[Change]| changes.iter().take(NAMED_FILES).map(Change::name).collect();
    let saved = Saved {
        bytes: patch.len(),
        digest: hex::encode(Sha256::digest(&patch)),
        files: names(&kept),
        unnamed_files: kept.len().saturating_sub(NAMED_FILES),
        withheld: names(&withheld),
        test_bytes: tests.clone().map(|change| change.text.len()).sum(),
        removed_test_lines: tests.map(Change::removed_lines).sum(),
    };
    crate::store::write_file(patch_file(job, attempt), patch).await?;
    Ok(Ok(saved))
}

pub async fn saved_patch(job: &Job, attempt: usize) -> Result<Vec<u8>> {
    Ok(tokio::fs::read(patch_file(job, attempt)).await?)
}

/// A fresh fork of the first snapshot with the patch, or else what git said of that.
pub async fn patched(job: &Job, ground: &Ground, patch: Vec<u8>) -> Result<(Sandbox, Result<(), String>)> {
    let sandbox = job.machines.restore(&ground.first, FINAL_CHECK).await?;
    let applied = apply(job, &sandbox, patch).await?;
    Ok((sandbox, applied))
}

async fn apply(job: &Job, sandbox: &Sandbox, patch: Vec<u8>) -> Result<Result<(), String>> {
    if patch.is_empty() {
        return Ok(Ok(()));
    }
    // As outside a repository, whose settings could convert the files.
    let apply = command(job, "GIT_DIR=/dev/null git apply --whitespace=nowarn -").stdin(patch);
    Ok(machines::run(sandbox, apply).await?.map(drop))
}

/// Saves the attempt's patch, unless that has been done. If there can be none, that is its final score.
pub async fn with_patch(job: &Job, ground: &Ground, attempt: usize, end: End) -> Result<End> {
    if end.patch.is_some() || end.is_final {
        return Ok(end);
    }
    Ok(match save_patch(job, ground, attempt).await? {
        Ok(saved) => End { patch: Some(saved), ..end },
        Err(why) => {
            End { score: Some(Score::did_not_run(format!("no patch can be made: {why}"))), is_final: true, ..end }
        }
    })
}

/// Takes what [`patched`] gives, and removes the sandbox.
async fn set_up_and_check(
    job: &Job,
    ground: &Ground,
    (sandbox, mut ready): (Sandbox, Result<(), String>),
) -> Result<Option<Score>> {
    if let (Ok(()), Some(setup)) = (&ready, &job.spec.setup) {
        ready = machines::run(&sandbox, command(job, setup))
            .await?
            .map(drop)
            .map_err(|said| format!("the set-up failed: {said}"));
    }
    let score = match ready {
        Ok(()) => check(job, ground, &sandbox).await?,
        Err(why) => Some(Score::did_not_run(why)),
    };
    job.machines.remove(&sandbox).await?;
    Ok(score)
}

/// None if the file is missing, too large or not text.
async fn source_text(sandbox: &Sandbox, path: &str) -> Result<Option<String>> {
    match tools::read(&machines::files(sandbox), path, None, None).await {
        Err(error) if machines::is_the_guests(&error) => Ok(None),
        text => Ok(Some(text?)),
    }
}

/// As [`patched`], but with the tests that the project had. None if the patch leaves those as they were.
async fn patched_but_for_tests(
    job: &Job,
    ground: &Ground,
    patch: &[u8],
    start: &Score,
) -> Result<Option<(Sandbox, Result<(), String>)>> {
    let had_tests = start.tests_passed > 0 || start.tests_failed > 0;
    let (mut changes_tests, sources) = (suite::affects_test_files(patch, had_tests), suite::mixed_files(patch));
    if !changes_tests && sources.is_empty() {
        return Ok(None);
    }
    let (sandbox, mut originals) = (job.machines.restore(&ground.first, FINAL_CHECK).await?, Vec::new());
    for path in sources.iter().map(|name| format!("{PROJECT}/{name}")) {
        originals.push((source_text(&sandbox, &path).await?.unwrap_or_default(), path));
    }
    let applied = apply(job, &sandbox, suite::without_test_files(patch)).await?;
    for (old, path) in originals {
        let Some(new) = source_text(&sandbox, &path).await? else { continue };
        let restored = suite::with_old_tests(&path, &old, &new, had_tests);
        if restored != new {
            machines::files(&sandbox).write(&path, restored).await?;
            changes_tests = true;
        }
    }
    if !changes_tests {
        return job.machines.remove(&sandbox).await.map(|()| None);
    }
    Ok(Some((sandbox, applied)))
}

/// A patch must pass as it is, and also with the tests as they were given.
async fn final_score(job: &Job, ground: &Ground, patch: Vec<u8>) -> Result<Option<Score>> {
    let score = set_up_and_check(job, ground, patched(job, ground, patch.clone()).await?).await?;
    let needs_old_tests = !job.spec.edit_tests && score.as_ref().is_some_and(Score::passed);
    let Some(start) = ground.baseline.as_ref().filter(|_| needs_old_tests) else { return Ok(score) };
    let Some(second) = patched_but_for_tests(job, ground, &patch, start).await? else { return Ok(score) };
    let failure = set_up_and_check(job, ground, second).await?.filter(|it| !it.passed());
    let objection = Some("with the tests as they were at the start".into());
    Ok(failure.map(|failure| Score { objection, ..failure }).or(score))
}

pub async fn finally(job: &Job, ground: &Ground, attempt: usize, end: End) -> Result<End> {
    let end = with_patch(job, ground, attempt, end).await?;
    let (Some(saved), false) = (&end.patch, end.is_final) else { return Ok(end) };
    let is_twin = |other: &&End| other.is_final && other.patch.as_ref() == Some(saved);
    let twin = job.tree.lock().attempts.iter().filter_map(|attempt| attempt.end.as_ref()).find(is_twin).cloned();
    if let Some(twin) = twin {
        return Ok(End { score: twin.score, is_final: true, ..end });
    }
    let mut score = final_score(job, ground, saved_patch(job, attempt).await?).await?;
    if let Some(score) = score.as_mut().filter(|score| !score.passed()) {
        let withheld =
            saved.withheld.iter().take(10).map(|name| format!(" {name} is protected, so its change was left out."));
        let preface = "FAILED on a clean machine with only the changes to the project's folder.";
        score.output = format!("{preface}{}\n{}", withheld.collect::<String>(), score.output);
    }
    Ok(End { score, is_final: true, ..end })
}

/// In a throwaway fork, and if it passes there, finally.
pub async fn judge(job: &Job, ground: &Ground, attempt: usize, stuck: bool) -> Result<End> {
    let known = {
        let tree = job.tree.lock();
        tree.score_at(tree.attempts[attempt].head).cloned()
    };
    let score = match known {
        Some(score) => Some(score),
        None => {
            let fork = job.machines.restore(&job.snapshot_of(attempt), "check").await?;
            let score = check(job, ground, &fork).await?;
            job.machines.remove(&fork).await?;
            score
        }
    };
    let end = End { stuck, score, ..End::default() };
    if end.score.as_ref().is_some_and(Score::passed) { finally(job, ground, attempt, end).await } else { Ok(end) }
}
