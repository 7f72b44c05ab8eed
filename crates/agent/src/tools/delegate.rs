//! Subtasks: each is an attempt of its own in a fork, whose changes git merges.

use anyhow::Result;
use futures::future::join_all;
use sandtree_client::{CommandOptions, Sandbox};

use super::Output;
use crate::{
    attempt,
    ground::Ground,
    job::Job,
    judge,
    limits::SUBTASKS,
    machines::{self, WORK, in_project},
    model::Call,
    patch,
    tree::{Attempt, End, Subtask},
};

/// The call that `owner` was in when its job was last stopped, if that gave subtasks. They go on from their last steps.
pub fn interrupted(job: &Job, owner: usize) -> Option<Call> {
    let subtasks: Vec<_> = job.tree.lock().open_subtasks(owner).into_iter().map(|(_, subtask)| subtask).collect();
    let arguments = serde_json::json!({ "subtasks": subtasks }).to_string();
    (!subtasks.is_empty()).then(|| Call { id: String::new(), name: "delegate".into(), arguments })
}

/// Once their merge is stored, so that their snapshots can go.
pub async fn close(job: &Job, owner: usize) -> Result<()> {
    let attempts = job.tree.lock().attempts.clone();
    for (number, _) in attempts.iter().enumerate().filter(|(_, it)| it.owner == Some(owner) && it.end.is_none()) {
        job.end(number, End::default()).await?;
    }
    Ok(())
}

/// Its last words, and its patch or why there is none. One that is stopped must not cost the others their work.
async fn work(job: &Job, ground: &Ground, from: &str, number: usize) -> Result<(String, Result<Vec<u8>, String>)> {
    let said = match attempt::work(job, ground, number).await {
        Ok(false) => {
            let tree = job.tree.lock();
            tree.steps[tree.attempts[number].head].said.clone()
        }
        Ok(true) => "[it got stuck]".into(),
        Err(error) if machines::is_outage(&error) => return Err(error),
        Err(error) => format!("[it was stopped: {error:#}]"),
    };
    match judge::changes_between(job, from, &job.snapshot_of(number)).await {
        Err(error) if machines::is_the_guests(&error) => Ok((said, Err(error.to_string()))),
        patch => Ok((said, Ok(patch?))),
    }
}

/// The owner has no sandbox meanwhile, or the subtasks could wait for ever for the room that it takes.
pub async fn run(
    job: &Job,
    ground: &Ground,
    owner: usize,
    sandbox: &mut Sandbox,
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
    let from = job.snapshot_of(owner);
    let start = job.tree.lock().attempts[owner].head;
    let mut numbers: Vec<_> = job.tree.lock().open_subtasks(owner).into_iter().map(|(number, _)| number).collect();
    for subtask in subtasks.iter().skip(numbers.len()) {
        let (subtask, owner) = (Some(subtask.clone()), Some(owner));
        numbers.push(job.begin(Attempt { start, head: start, subtask, owner, ..Attempt::default() }).await?);
    }
    job.machines.remove(sandbox).await?;
    let done = join_all(numbers.iter().map(|&number| work(job, ground, &from, number))).await;
    let done = done.into_iter().collect::<Result<Vec<_>>>()?;
    *sandbox = job.machines.restore(&from, WORK).await?;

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
