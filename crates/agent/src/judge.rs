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
    limits::PATCH_BYTES,
    machines::{self, PROJECT, in_project},
    patch::{self, Change, Protected},
    score::Score,
    suite,
    tree::{End, Saved},
};

const NAMED_FILES: usize = 200;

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

/// Without what running a project leaves in it.
pub async fn changes_between(job: &Job, from: &str, to: &str) -> Result<Vec<u8>, Error> {
    let mut patch = Vec::new();
    if from != to {
        let mut chunks = job.machines.client.patch(from, to, Some(PROJECT)).await?;
        while let Some(chunk) = chunks.try_next().await? {
            patch.extend(chunk);
            if patch.len() > PATCH_BYTES {
                patch = patch::without_litter(&patch, false);
            }
            if patch.len() > PATCH_BYTES {
                let advice = "the patch is over 64 MiB; remove what was built, or name it in .gitignore";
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
    let sandbox = job.machines.restore(&ground.first, "final-check").await?;
    if patch.is_empty() {
        return Ok((sandbox, Ok(())));
    }
    // As outside a repository, whose settings could convert the files.
    let apply = command(job, "GIT_DIR=/dev/null git apply --whitespace=nowarn -").stdin(patch);
    let applied = machines::run(&sandbox, apply).await?.map(drop);
    Ok((sandbox, applied))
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

async fn check_on_clean_machine(job: &Job, ground: &Ground, patch: Vec<u8>) -> Result<Option<Score>> {
    let (sandbox, mut ready) = patched(job, ground, patch).await?;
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

/// A patch must pass as it is, and also with the tests as they were given.
async fn final_score(job: &Job, ground: &Ground, patch: Vec<u8>) -> Result<Option<Score>> {
    let start = ground.baseline.as_ref().filter(|_| !job.spec.edit_tests);
    let without_tests = start.and_then(|it| suite::without_tests(&patch, it.tests_passed > 0 || it.tests_failed > 0));
    let score = check_on_clean_machine(job, ground, patch).await?;
    let Some(patch) = without_tests.filter(|_| score.as_ref().is_some_and(Score::passed)) else { return Ok(score) };
    let failure = check_on_clean_machine(job, ground, patch).await?.filter(|it| !it.passed());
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
