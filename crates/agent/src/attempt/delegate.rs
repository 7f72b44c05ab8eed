//! Subtasks: each is an attempt of its own in a fork, whose changes git merges.

use std::{
    collections::{BTreeSet, HashSet},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use anyhow::Result;
use futures::future::join_all;
use sandtree_client::{CommandOptions, Sandbox};

use super::{JobContext, worker};
use crate::{
    limits::SUBTASKS,
    model::ToolCall,
    patch::{self, Change},
    sandboxes::{self, WORK, in_project},
    search::{Attempt, AttemptEnd, Subtask},
    tools::Output,
};

/// The call that `parent` was in when its job was last stopped, if that gave subtasks. They go on from their last
/// steps.
pub fn interrupted(job: &JobContext<'_>, parent: usize) -> Option<ToolCall> {
    let subtasks: Vec<_> = job.journal.tree().open_subtasks(parent).into_iter().map(|(_, subtask)| subtask).collect();
    let arguments = serde_json::json!({ "subtasks": subtasks }).to_string();
    (!subtasks.is_empty()).then(|| ToolCall { id: String::new(), name: "delegate".into(), arguments })
}

/// Once their merge is stored, so that their snapshots can go.
pub async fn close(job: &JobContext<'_>, parent: usize) -> Result<()> {
    let attempts = job.journal.tree().attempts.clone();
    for (number, _) in attempts.iter().enumerate().filter(|(_, it)| it.parent == Some(parent) && it.end.is_none()) {
        job.journal.end_attempt(number, AttemptEnd::default()).await?;
    }
    Ok(())
}

/// Its last reply, and its patch. One that is stopped must not cost the others their work.
async fn work(job: &JobContext<'_>, number: usize) -> Result<(String, Result<Vec<u8>, String>)> {
    let reply = match worker::work(job, number).await {
        Ok(false) => {
            let tree = job.journal.tree();
            tree.steps[tree.attempts[number].head].reply.clone()
        }
        Ok(true) => "[it got stuck]".into(),
        Err(error) if sandboxes::is_outage(&error) => return Err(error),
        Err(error) => format!("[it was stopped: {error:#}]"),
    };
    Ok((reply, job.patch_of(number).await?))
}

/// What a subtask did: the changes that only its parent's patch has, and those that only its own has.
struct SubtaskChanges<'a> {
    undone: Vec<Change<'a>>,
    done: Vec<Change<'a>>,
}

impl<'a> SubtaskChanges<'a> {
    fn between(parents: &'a [u8], own: &'a [u8]) -> Self {
        let only_in = |one, other| {
            let shared: HashSet<_> = patch::changes(other).iter().map(|change| change.text).collect();
            patch::changes(one).into_iter().filter(|change| !shared.contains(change.text)).collect()
        };
        Self { undone: only_in(parents, own), done: only_in(own, parents) }
    }

    /// The files that it changes, of those that the parent has.
    fn existing(&self) -> impl Iterator<Item = &Path> {
        let parents: HashSet<_> = self.undone.iter().map(Change::path).collect();
        let untouched = self.done.iter().filter(move |it| !it.is_new() && !parents.contains(it.path()));
        self.undone.iter().filter(|it| !it.is_removal()).chain(untouched).map(Change::path)
    }
}

async fn run_script(
    job: &JobContext<'_>,
    sandbox: &Sandbox,
    arguments: &[&str],
    input: Vec<u8>,
) -> Result<Result<(), String>> {
    let argv = ["sh", "-c", include_str!("merge.sh"), "merge"].into_iter().chain(arguments.iter().copied());
    let command = in_project(CommandOptions::new(argv)).stdin(input).timeout(job.spec.command_timeout());
    Ok(sandboxes::run(sandbox, command).await?.map(drop))
}

/// What to tell the parent, as an error unless it merged cleanly.
async fn merge(
    job: &JobContext<'_>,
    sandbox: &Sandbox,
    name: &str,
    work: &SubtaskChanges<'_>,
) -> Result<Result<String, String>> {
    let files: BTreeSet<_> = work.undone.iter().chain(&work.done).map(Change::name).collect();
    if files.is_empty() {
        return Ok(Ok("It changed nothing.".into()));
    }
    let (undone, done) = (patch::join(&work.undone), patch::join(&work.done));
    let merged = run_script(job, sandbox, &[name, &undone.len().to_string()], [undone, done].concat()).await?;
    Ok(merged.map(|()| format!("Merged: {}", Vec::from_iter(files).join(", "))))
}

/// The parent has no sandbox meanwhile, or the subtasks could wait for ever for the quota that it takes.
pub async fn run(job: &JobContext<'_>, parent: usize, sandbox: &mut Sandbox, subtasks: Vec<Subtask>) -> Result<Output> {
    if !(1..=SUBTASKS).contains(&subtasks.len()) {
        return Ok(Output::failure(format!("give from 1 to {SUBTASKS} subtasks")));
    }
    let models = job.models;
    if let Err(error) =
        subtasks.iter().try_for_each(|it| models.roles.get(&it.role).and_then(|_| models.require_model_for(&it.role)))
    {
        return Ok(Output::failure(error));
    }
    let parents = match job.patch_of(parent).await? {
        Ok(patch) => patch,
        Err(why) => return Ok(Output::failure(format!("no subtask could be merged: {why}"))),
    };
    let from = job.journal.head_snapshot(parent);
    let start = job.journal.head(parent);
    let mut numbers: Vec<_> = job.journal.tree().open_subtasks(parent).into_iter().map(|(number, _)| number).collect();
    for subtask in subtasks.iter().skip(numbers.len()) {
        let (subtask, parent) = (Some(subtask.clone()), Some(parent));
        numbers.push(
            job.journal.begin_attempt(Attempt { start, head: start, subtask, parent, ..Attempt::default() }).await?,
        );
    }
    job.sandboxes.delete(sandbox).await?;
    let done = join_all(numbers.iter().map(|&number| work(job, number))).await;
    let done = done.into_iter().collect::<Result<Vec<_>>>()?;
    *sandbox = job.sandboxes.restore(&from, WORK).await?;

    let differences: Vec<_> =
        done.iter().map(|(_, own)| own.as_ref().map(|own| SubtaskChanges::between(&parents, own))).collect();
    let paths = differences.iter().flatten().flat_map(SubtaskChanges::existing);
    let paths: Vec<_> = paths.flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
    let base_committed = run_script(job, sandbox, &["base"], paths).await?;

    let mut output = Output::default();
    for (at, (Subtask { role, .. }, (reply, _))) in subtasks.iter().zip(&done).enumerate() {
        let number = at + 1;
        let merged = match base_committed.as_ref().and(differences[at].as_ref().map_err(|why| *why)) {
            Ok(difference) => merge(job, sandbox, &format!("subtask-{number}"), difference).await?,
            Err(why) => Err(why.clone()),
        };
        output.failed |= merged.is_err();
        let merged = merged.unwrap_or_else(|why| {
            format!("It did not merge cleanly. Resolve any conflict's marks in the files.\n{why}")
        });
        output.text += &format!("Subtask {number}, {role}: {reply}\n{merged}\n\n");
    }
    Ok(output)
}
