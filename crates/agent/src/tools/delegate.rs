//! Subtasks: each is an attempt of its own in a fork, whose changes git merges.

use std::{
    collections::{BTreeSet, HashSet},
    os::unix::ffi::OsStrExt,
    path::Path,
};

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
    patch::{self, Change},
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

/// The patch from the project as it was given, or why there is none. Against a later snapshot, the daemon couldn't tell
/// the project's own files from those that were built.
async fn patch_at(job: &Job, ground: &Ground, attempt: usize) -> Result<Result<Vec<u8>, String>> {
    match judge::changes_between(job, &ground.first, &job.snapshot_of(attempt)).await {
        Err(error) if machines::is_the_guests(&error) => Ok(Err(error.to_string())),
        patch => Ok(Ok(patch?)),
    }
}

/// Its last words, and its patch. One that is stopped must not cost the others their work.
async fn work(job: &Job, ground: &Ground, number: usize) -> Result<(String, Result<Vec<u8>, String>)> {
    let said = match attempt::work(job, ground, number).await {
        Ok(false) => {
            let tree = job.tree.lock();
            tree.steps[tree.attempts[number].head].said.clone()
        }
        Ok(true) => "[it got stuck]".into(),
        Err(error) if machines::is_outage(&error) => return Err(error),
        Err(error) => format!("[it was stopped: {error:#}]"),
    };
    Ok((said, patch_at(job, ground, number).await?))
}

/// What a subtask did: the changes that only its owner's patch has, and those that only its own has.
struct Difference<'a> {
    undone: Vec<Change<'a>>,
    done: Vec<Change<'a>>,
}

impl<'a> Difference<'a> {
    fn between(owners: &'a [u8], own: &'a [u8]) -> Self {
        let only_in = |one, other| {
            let shared: HashSet<_> = patch::changes(other).iter().map(|change| change.text).collect();
            patch::changes(one).into_iter().filter(|change| !shared.contains(change.text)).collect()
        };
        Self { undone: only_in(owners, own), done: only_in(own, owners) }
    }

    /// The files that it changes, of those that the owner has.
    fn existing(&self) -> impl Iterator<Item = &Path> {
        let owners: HashSet<_> = self.undone.iter().map(Change::path).collect();
        let untouched = self.done.iter().filter(move |it| !it.is_new() && !owners.contains(it.path()));
        self.undone.iter().filter(|it| !it.is_removal()).chain(untouched).map(Change::path)
    }
}

async fn run_script(job: &Job, sandbox: &Sandbox, arguments: &[&str], input: Vec<u8>) -> Result<Result<(), String>> {
    let argv = ["sh", "-c", include_str!("merge.sh"), "merge"].into_iter().chain(arguments.iter().copied());
    let command = in_project(CommandOptions::new(argv)).stdin(input).timeout(job.check_time());
    Ok(machines::run(sandbox, command).await?.map(drop))
}

/// What to tell the owner, as an error unless it merged cleanly.
async fn merge(job: &Job, sandbox: &Sandbox, name: &str, work: &Difference<'_>) -> Result<Result<String, String>> {
    let files: BTreeSet<_> = work.undone.iter().chain(&work.done).map(Change::name).collect();
    if files.is_empty() {
        return Ok(Ok("It changed nothing.".into()));
    }
    let (undone, done) = (patch::join(&work.undone), patch::join(&work.done));
    let merged = run_script(job, sandbox, &[name, &undone.len().to_string()], [undone, done].concat()).await?;
    Ok(merged.map(|()| format!("Merged: {}", Vec::from_iter(files).join(", "))))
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
    let owners = match patch_at(job, ground, owner).await? {
        Ok(patch) => patch,
        Err(why) => return Ok(Output::failure(format!("no subtask could be merged: {why}"))),
    };
    let from = job.snapshot_of(owner);
    let start = job.tree.lock().attempts[owner].head;
    let mut numbers: Vec<_> = job.tree.lock().open_subtasks(owner).into_iter().map(|(number, _)| number).collect();
    for subtask in subtasks.iter().skip(numbers.len()) {
        let (subtask, owner) = (Some(subtask.clone()), Some(owner));
        numbers.push(job.begin(Attempt { start, head: start, subtask, owner, ..Attempt::default() }).await?);
    }
    job.machines.remove(sandbox).await?;
    let done = join_all(numbers.iter().map(|&number| work(job, ground, number))).await;
    let done = done.into_iter().collect::<Result<Vec<_>>>()?;
    *sandbox = job.machines.restore(&from, WORK).await?;

    let differences: Vec<_> =
        done.iter().map(|(_, own)| own.as_ref().map(|own| Difference::between(&owners, own))).collect();
    let paths = differences.iter().flatten().flat_map(Difference::existing);
    let paths: Vec<_> = paths.flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
    let based = run_script(job, sandbox, &["base"], paths).await?;

    let mut output = Output::default();
    for (at, (Subtask { role, .. }, (said, _))) in subtasks.iter().zip(&done).enumerate() {
        let number = at + 1;
        let merged = match based.as_ref().and(differences[at].as_ref().map_err(|why| *why)) {
            Ok(difference) => merge(job, sandbox, &format!("subtask-{number}"), difference).await?,
            Err(why) => Err(why.clone()),
        };
        output.failed |= merged.is_err();
        let merged = merged.unwrap_or_else(|why| {
            format!("It did not merge cleanly. Resolve any conflict's marks in the files.\n{why}")
        });
        output.text += &format!("Subtask {number}, {role}: {said}\n{merged}\n\n");
    }
    Ok(output)
}
