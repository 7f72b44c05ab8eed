//! Gives an attempt its score, its patch and its final score, each only once.

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::JobContext;
use crate::{
    check::test_files,
    job_files::{self, patch_name},
    limits::NAMED_FILES,
    patch::{self, Change, ProtectedPaths},
    search::{AttemptEnd, SavedPatch, Score},
};

/// What the check says of the attempt's own sandbox.
pub async fn score(job: &JobContext<'_>, attempt: usize) -> Result<Option<Score>> {
    let head = job.journal.head(attempt);
    let known = job.journal.tree().score_at(head).cloned();
    match known {
        Some(score) => Ok(Some(score)),
        None => job.checker().score_snapshot(&job.journal.head_snapshot(attempt)).await,
    }
}

async fn save_patch(job: &JobContext<'_>, attempt: usize, whole: &[u8]) -> Result<SavedPatch> {
    let protected = ProtectedPaths::new(&job.spec.protect)?;
    let work = patch::changes(whole).into_iter().filter(|it| !job.workspace.generated.contains(&it.digest()));
    let (withheld, kept): (Vec<_>, Vec<_>) = work.partition(|change| protected.covers(change));
    let (patch, tests) = (patch::join(&kept), kept.iter().filter(|change| test_files::is_test(change)));
    let names = |changes: &[Change]| changes.iter().take(NAMED_FILES).map(Change::name).collect();
    let saved = SavedPatch {
        bytes: patch.len(),
        digest: hex::encode(Sha256::digest(&patch)),
        files: names(&kept),
        unnamed_files: kept.len().saturating_sub(NAMED_FILES),
        withheld: names(&withheld),
        test_bytes: tests.clone().map(|change| change.text.len()).sum(),
        removed_test_lines: tests.map(Change::removed_lines).sum(),
    };
    job_files::write(job.folder.join(patch_name(attempt)), patch).await?;
    Ok(saved)
}

pub async fn saved_patch(job: &JobContext<'_>, attempt: usize) -> Result<Vec<u8>> {
    Ok(tokio::fs::read(job.folder.join(patch_name(attempt))).await?)
}

/// Saves the attempt's patch, unless that has been done. If there can be none, that is its final score.
pub async fn with_patch(job: &JobContext<'_>, attempt: usize, end: AttemptEnd) -> Result<AttemptEnd> {
    if end.patch.is_some() || end.is_final {
        return Ok(end);
    }
    Ok(match job.patch_of(attempt).await? {
        Ok(whole) => AttemptEnd { patch: Some(save_patch(job, attempt, &whole).await?), ..end },
        Err(why) => {
            let score = Some(Score::did_not_run(format!("no patch can be made: {why}")));
            AttemptEnd { score, is_final: true, ..end }
        }
    })
}

/// Runs the final check, unless this patch has had it.
pub async fn with_final_score(job: &JobContext<'_>, attempt: usize, end: AttemptEnd) -> Result<AttemptEnd> {
    let end = with_patch(job, attempt, end).await?;
    let (Some(saved), false) = (&end.patch, end.is_final) else { return Ok(end) };
    let has_same_patch = |other: &&AttemptEnd| other.is_final && other.patch.as_ref() == Some(saved);
    let checked = job.journal.tree().attempts.iter().filter_map(|it| it.end.as_ref()).find(has_same_patch).cloned();
    if let Some(checked) = checked {
        return Ok(AttemptEnd { score: checked.score, is_final: true, ..end });
    }
    let mut score = job.checker().score_patch(saved_patch(job, attempt).await?).await?;
    if let Some(score) = score.as_mut().filter(|score| !score.passed()) {
        let withheld =
            saved.withheld.iter().take(10).map(|name| format!(" {name} is protected, so its change was left out."));
        let preface = "FAILED on a clean machine with only the changes to the project's folder.";
        score.output = format!("{preface}{}\n{}", withheld.collect::<String>(), score.output);
    }
    Ok(AttemptEnd { score, is_final: true, ..end })
}
