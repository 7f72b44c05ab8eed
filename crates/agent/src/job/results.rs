//! What is done in sandboxes once a job's search has stopped.

use anyhow::{Result, anyhow};

use super::zip;
use crate::{
    attempt::{JobContext, evaluate},
    check::Patched,
    job_files::ZIP,
    sandboxes::{self, PROJECT},
    search::AttemptEnd,
};

/// Saves the best attempts' patches, and unless one has won, gives each the final check: a patch can be right though
/// its sandbox was broken, or its attempt interrupted.
pub async fn evaluate_candidates(job: &JobContext<'_>, may_check: bool) -> Result<()> {
    let (chosen, has_winner) = {
        let tree = job.journal.tree();
        let interrupted =
            tree.main_attempts().filter(|(_, it)| it.end.is_none() && !tree.same_snapshot(it.start, it.head));
        let chosen: Vec<_> = tree.shortlist().into_iter().chain(interrupted.map(|(number, _)| number)).collect();
        (chosen, tree.main_attempts().any(|(_, attempt)| attempt.is_accepted()))
    };
    for number in chosen {
        let evaluate = async {
            let end = job.journal.tree().attempts[number].end.clone();
            let end = end.unwrap_or(AttemptEnd { stuck: true, is_interrupted: true, ..AttemptEnd::default() });
            let end = evaluate::with_patch(job, number, end).await?;
            job.journal.end_attempt(number, end.clone()).await?;
            if may_check && (!has_winner || end.stuck && job.workspace.baseline.is_some()) {
                job.journal.end_attempt(number, evaluate::with_final_score(job, number, end).await?).await?;
            }
            anyhow::Ok(())
        };
        match evaluate.await {
            Err(error) if !sandboxes::is_outage(&error) => {
                job.journal.note(format!("attempt {number} can't be examined: {error:#}")).await?
            }
            evaluated => evaluated?,
        }
    }
    Ok(())
}

/// The folder as the final check had it, before anything ran there.
pub async fn zip_project(job: &JobContext<'_>, attempt: usize) -> Result<()> {
    let Patched { sandbox, applied } = job.checker().patched(evaluate::saved_patch(job, attempt).await?).await?;
    applied.map_err(|output| anyhow!("the patch does not apply: {output}"))?;
    zip::write(sandboxes::files(&sandbox).download_archive(PROJECT).await?, job.folder.join(ZIP)).await?;
    job.sandboxes.delete(&sandbox).await
}
