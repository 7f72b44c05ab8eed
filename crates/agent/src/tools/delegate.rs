//! Subtasks: each is an attempt of its own in a fork, whose changes git merges.

use anyhow::Result;
use futures::future::try_join_all;
use sandtree_client::{CommandOptions, Sandbox};

use super::Output;
use crate::{
    attempt,
    ground::Ground,
    job::Job,
    judge,
    limits::SUBTASKS,
    machines::{self, in_project},
    patch,
    tree::{Attempt, End, Subtask},
};

/// Its last words, and its patch or why there is none.
async fn work(job: &Job, ground: &Ground, start: usize, subtask: Subtask) -> Result<(String, Result<Vec<u8>, String>)> {
    let number = job.begin(Attempt { start, head: start, subtask: Some(subtask), ..Attempt::default() }).await?;
    let stuck = attempt::work(job, ground, number).await?;
    let (from, said) = {
        let tree = job.tree.lock();
        (tree.steps[start].snapshot.clone(), tree.steps[tree.attempts[number].head].said.clone())
    };
    let patch = match judge::changes_between(job, &from, &job.snapshot_of(number)).await {
        Ok(whole) => {
            Ok(patch::changes(&whole).iter().filter(|it| !it.is_litter()).flat_map(|it| it.text).copied().collect())
        }
        Err(error) if machines::is_the_guests(&error) => Err(error.to_string()),
        Err(error) => return Err(error.into()),
    };
    job.end(number, End { stuck, ..End::default() }).await?;
    Ok((if stuck { "[it got stuck]".into() } else { said }, patch))
}

/// `sandbox` is as it was after the step `start`.
pub async fn run(
    job: &Job,
    ground: &Ground,
    sandbox: &Sandbox,
    start: usize,
    subtasks: Vec<Subtask>,
) -> Result<Output> {
    if !(1..=SUBTASKS).contains(&subtasks.len()) {
        return Ok(Output::failure(format!("give from 1 to {SUBTASKS} subtasks")));
    }
    let staff = &job.staff;
    if let Err(error) =
        subtasks.iter().try_for_each(|it| staff.roles.get(&it.role).and_then(|_| staff.models.serve(&it.role)))
    {
        return Ok(Output::failure(error));
    }
    let done = try_join_all(subtasks.iter().map(|subtask| work(job, ground, start, subtask.clone()))).await?;

    let (mut output, mut order) = (Output::default(), "first");
    for (number, (Subtask { role, .. }, (said, patch))) in (1..).zip(subtasks.iter().zip(done)) {
        let merged = match patch {
            Ok(patch) if patch.is_empty() => Ok("It changed nothing.".into()),
            Ok(patch) => {
                let files: Vec<_> = patch::changes(&patch).iter().map(patch::Change::name).collect();
                let argv = [
                    "sh",
                    "-c",
                    include_str!("merge.sh"),
                    "merge",
                    &format!("subtask-{number}"),
                    std::mem::replace(&mut order, "next"),
                ];
                let merge = in_project(CommandOptions::new(argv)).stdin(patch).timeout(job.check_time());
                machines::run(sandbox, merge).await?.map(|_| format!("Merged: {}", files.join(", ")))
            }
            Err(why) => Err(why),
        };
        output.failed |= merged.is_err();
        let merged = merged.unwrap_or_else(|why| {
            format!("It did not merge cleanly. Resolve any conflict's marks in the files.\n{why}")
        });
        output.text += &format!("Subtask {number}, {role}: {said}\n{merged}\n\n");
    }
    Ok(output)
}
