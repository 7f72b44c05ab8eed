//! Runs one attempt: the model takes steps in a sandbox until it says that it is done, and the result is scored.

mod context;
mod delegate;
pub mod evaluate;
mod worker;

use anyhow::Result;

pub use self::context::JobContext;
use crate::search::AttemptEnd;

/// Takes an open attempt from its latest step to its end.
pub async fn run(job: &JobContext<'_>, attempt: usize) -> Result<()> {
    let stuck = worker::work(job, attempt).await?;
    let mut end = AttemptEnd { stuck, score: evaluate::score(job, attempt).await?, ..AttemptEnd::default() };
    if end.score.as_ref().is_some_and(|score| score.passed()) {
        end = evaluate::with_final_score(job, attempt, end).await?;
    }
    job.journal.end_attempt(attempt, end).await
}
