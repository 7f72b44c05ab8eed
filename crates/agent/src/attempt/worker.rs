//! The loop: ask the model, do what it says, take a snapshot, and store the step.

use anyhow::Result;
use futures::future::BoxFuture;
use sandtree_client::{Error, Sandbox};
use sandtree_service::tools::cut;
use serde_json::Value;

use super::{JobContext, delegate};
use crate::{
    limits::REPEATS,
    model::{Conversation, Reply, Tool, ToolCall},
    sandboxes::{self, PROJECT, WORK},
    search::{Step, Tree, lessons},
    text::one_line,
    tools::{self, Output, Request},
};

const RULES: &str = "You work alone, through tools, on a Linux machine of your own. Each step is saved, so when one does \
    harm or leads nowhere, roll back instead of repairing. Only the changes in the project's folder are delivered, so \
    remove what you built there, unless .gitignore named it from the start. When the work is done, reply with a short \
    account and no tool call. If you can't or won't do it, start that reply with GAVE UP.";
const CRASHED: &str = "That step brought the machine down, so it was rolled back.";

struct Worker<'a> {
    job: &'a JobContext<'a>,
    attempt: usize,
    sandbox: Sandbox,
    role: String,
    system: String,
    task: String,
    tools: Vec<Tool>,
}

fn task_prompt(job: &JobContext, subtask: Option<&str>) -> String {
    let JobContext { spec, workspace, .. } = job;
    let listing = if workspace.listing.is_empty() { "nothing\n" } else { &workspace.listing };
    let mut text =
        format!("{}\n\nThe project is in {PROJECT}, and began with:\n{listing}", subtask.unwrap_or(&spec.task));
    if let (Some(check), Some(baseline), None) = (&workspace.check, &workspace.baseline, subtask) {
        text +=
            &format!("\nYour changes will be checked on a clean machine with `{check}`. At the start it {baseline}.");
    }
    if workspace.check.is_some() && !spec.edit_tests {
        text += "\nYou may add tests, but those that the project has must pass as they are.";
    }
    if !spec.protect.is_empty() {
        text += &format!("\nChanges to these are thrown away: {}", spec.protect.join(" "));
    }
    if spec.network.trim() == "none" {
        text += "\nThe machine has no network.";
    }
    text
}

/// Whether its latest steps, rolled back or not, all had the same call and output.
fn is_stuck(tree: &Tree, attempt: usize) -> bool {
    let latest: Vec<_> = tree.steps.iter().rev().filter(|step| step.attempt == Some(attempt)).take(REPEATS).collect();
    fn call_and_output(step: &Step) -> (Option<(&str, &str)>, &str) {
        (step.call.as_ref().map(|call| (&call.name[..], &call.arguments[..])), &step.output)
    }
    latest.len() == REPEATS && latest.iter().all(|step| call_and_output(step) == call_and_output(latest[0]))
}

/// The step that a rollback names, among `history`.
fn rollback_target(tree: &Tree, history: &[usize], to: Option<&Value>) -> Option<usize> {
    let name = match to {
        Some(Value::String(name)) if !name.is_empty() => name.clone(),
        None | Some(Value::Null | Value::String(_)) => {
            return history.windows(2).rfind(|pair| tree.changes_sandbox(pair[1])).map(|pair| pair[0]);
        }
        Some(other) => other.to_string(),
    };
    let is_named = |call: &ToolCall| {
        call.name == "checkpoint" && call.parse_arguments().is_ok_and(|it| it.get("name").is_some_and(|it| *it == name))
    };
    let named = history.iter().rfind(|&&step| tree.steps[step].call.as_ref().is_some_and(is_named));
    let numbered =
        || history.iter().find(|step| name == "start" || name.trim_start_matches("step ") == step.to_string());
    named.or_else(numbered).copied()
}

/// Takes steps until the model says that it is done. Returns whether it got stuck instead.
pub fn work<'a>(job: &'a JobContext<'a>, attempt: usize) -> BoxFuture<'a, Result<bool>> {
    Box::pin(async move {
        let has_ended = || {
            let tree = job.journal.tree();
            let head = &tree.steps[tree.attempts[attempt].head];
            if head.attempt == Some(attempt) && head.ends_attempt() {
                Some(false)
            } else {
                is_stuck(&tree, attempt).then_some(true)
            }
        };
        if let Some(stuck) = has_ended() {
            return Ok(stuck);
        }
        let mut worker = Worker::new(job, attempt).await?;
        let ended = loop {
            if let Some(ended) = worker.take_turn().await.map(|()| has_ended()).transpose() {
                break ended;
            }
        };
        let removed = job.sandboxes.delete(&worker.sandbox).await;
        ended.and_then(|stuck| removed.map(|()| stuck))
    })
}

impl<'a> Worker<'a> {
    async fn new(job: &'a JobContext<'a>, attempt: usize) -> Result<Self> {
        let subtask = job.journal.tree().attempts[attempt].subtask.clone();
        let name = subtask.as_ref().map_or(&job.spec.role, |subtask| &subtask.role).clone();
        let role = job.models.roles.get(&name)?;
        let is_available = |name: &str| match name {
            "run_code" => job.workspace.has_interpreter,
            "desktop" => job.workspace.has_desktop,
            "delegate" => subtask.is_none(),
            _ => true,
        };
        let mut tools = tools::all(&job.models.roles.names());
        tools.retain(|tool| role.tools.contains(&tool.name) && is_available(&tool.name));
        let task = task_prompt(job, subtask.as_ref().map(|subtask| &subtask.task[..]));
        let sandbox = job.sandboxes.restore(&job.journal.head_snapshot(attempt), WORK).await?;
        Ok(Self { job, attempt, sandbox, role: name, system: format!("{}\n\n{RULES}", role.prompt), task, tools })
    }

    /// An empty step. The attempt's first has its advice, and so has one that replaces the first after a rollback.
    fn step_after(&self, parent: usize) -> Step {
        let tree = self.job.journal.tree();
        let before = &tree.steps[parent];
        let advice = if before.attempt == Some(self.attempt) { "" } else { &tree.attempts[self.attempt].advice };
        Step {
            parent: Some(parent),
            attempt: Some(self.attempt),
            snapshot: before.snapshot.clone(),
            advice: advice.into(),
            ..Step::default()
        }
    }

    fn head(&self) -> usize {
        self.job.journal.head(self.attempt)
    }

    async fn conversation(&self) -> Result<Conversation> {
        let picture = self.job.journal.store.picture(self.job.journal.job, self.head()).await?;
        let advice = self.step_after(self.head()).advice;
        let tree = self.job.journal.tree();
        let steps =
            tree.history(self.attempt).into_iter().skip(1).map(|step| (step, tree.steps[step].exchange())).collect();
        Ok(Conversation {
            system: self.system.clone(),
            tools: self.tools.clone(),
            task: self.task.clone(),
            steps,
            advice,
            picture,
        })
    }

    /// One reply of the model's, each of whose calls is a step.
    async fn take_turn(&mut self) -> Result<()> {
        let mut reply = match delegate::interrupted(self.job, self.attempt) {
            Some(call) => Reply { calls: vec![call], ..Reply::default() },
            None => self.job.ask_model(&self.role, &self.conversation().await?).await?,
        };
        let truncated = || Output::failure("your reply was too long, and was cut off; go on in smaller pieces");
        if reply.calls.is_empty() {
            let output = if reply.is_truncated { truncated() } else { Output::default() };
            return self.job.journal.add_step(Step { reply: reply.text, ..self.step_after(self.head()) }, output).await;
        }
        for (at, call) in reply.calls.iter().enumerate() {
            if at > 0 {
                self.job.budget.take_step()?;
            }
            let (step, output) = match tools::parse(call, &self.tools) {
                Ok(request) => self.run_tool(request).await?,
                Err(_) if reply.is_truncated => (self.step_after(self.head()), truncated()),
                Err(why) => (self.step_after(self.head()), Output::failure(why)),
            };
            self.job
                .journal
                .add_step(Step { reply: std::mem::take(&mut reply.text), call: Some(call.clone()), ..step }, output)
                .await?;
            if ["rollback", "delegate"].contains(&&call.name[..]) {
                delegate::close(self.job, self.attempt).await?;
                self.job.delete_unused_snapshots().await?;
            }
        }
        Ok(())
    }

    async fn run_tool(&mut self, request: Request) -> Result<(Step, Output)> {
        let (step, can_change) = (self.step_after(self.head()), request.can_change());
        let done = match request {
            Request::Rollback { to, lesson } => return self.roll_back(to.as_ref(), &lesson.unwrap_or_default()).await,
            Request::Checkpoint { name } => Ok(format!("this state is now {name:?}").into()),
            Request::Recall { query, step, first_line } => self.recall(query, step, first_line).await,
            Request::Delegate { subtasks } => delegate::run(self.job, self.attempt, &mut self.sandbox, subtasks).await,
            request => tools::run(&self.sandbox, request).await.map_err(Into::into),
        };
        let is = |error: &anyhow::Error, kind: fn(&Error) -> bool| error.downcast_ref().is_some_and(kind);
        let (output, is_crash) = match done {
            Err(error) if is(&error, sandboxes::is_guest_fault) => {
                (Output::failure(&error), is(&error, sandboxes::is_crash))
            }
            done => (done?, false),
        };
        if !is_crash && !can_change {
            return Ok((step, output));
        }
        if !is_crash {
            match self.job.sandboxes.snapshot(&self.sandbox).await {
                Err(error) if is(&error, sandboxes::is_crash) => {}
                snapshot => return Ok((Step { snapshot: snapshot?, ..step }, output)),
            }
        }
        self.sandbox.rollback(&step.snapshot).await?;
        Ok((step, Output { text: format!("{}\n{CRASHED}", output.text), failed: true, picture: None }))
    }

    async fn roll_back(&self, to: Option<&Value>, lesson: &str) -> Result<(Step, Output)> {
        let found = {
            let tree = self.job.journal.tree();
            let history = tree.history(self.attempt);
            rollback_target(&tree, &history, to).map(|target| {
                let undone: Vec<_> = history.iter().copied().filter(|&step| step > target).collect();
                // The lessons of earlier rollbacks would go with the steps that hold them.
                let is_rollback =
                    |step: &&Step| !step.failed && step.call.as_ref().is_some_and(|call| call.name == "rollback");
                let earlier = undone
                    .iter()
                    .map(|&step| &tree.steps[step])
                    .filter(is_rollback)
                    .flat_map(|step| step.output.lines().skip(1));
                let mut lines: Vec<_> = earlier.map(String::from).collect();
                lines.push(format!("- {}: {}", lessons::summarize_changes(&tree, &undone), one_line(lesson, 300)));
                (target, lines[lines.len().saturating_sub(lessons::MAX_LESSONS)..].join("\n"))
            })
        };
        let Some((target, lessons)) = found else {
            return Ok((self.step_after(self.head()), Output::failure("there is no such state before this one")));
        };
        let step = self.step_after(target);
        let sent = self.sandbox.rollback(&step.snapshot).await?.side_effects.connections;
        let hosts: Vec<_> = sent.iter().take(8).map(|it| one_line(&it.host, 100)).collect();
        let stays = if hosts.is_empty() {
            String::new()
        } else {
            format!(" What was sent to {} stays sent.", hosts.join(", "))
        };
        Ok((step, format!("Rolled back to step {target}.{stays} Undone so far:\n{lessons}").into()))
    }

    async fn recall(&self, query: Option<String>, step: Option<u32>, first_line: Option<usize>) -> Result<Output> {
        let (store, job) = (&self.job.journal.store, self.job.journal.job);
        let found = match (step, query.filter(|query| !query.is_empty())) {
            (_, Some(query)) => {
                store.recall(job, &query).await?.iter().map(|passage| cut(passage, 1000) + "\n").collect()
            }
            (Some(step), None) => {
                let whole = store.full_text(job, step).await?.unwrap_or_default();
                whole.split_inclusive('\n').skip(first_line.unwrap_or(1).saturating_sub(1)).collect()
            }
            (None, None) => return Ok(Output::failure("give a `query` or a `step`")),
        };
        Ok(Some(found).filter(|found: &String| !found.is_empty()).unwrap_or("nothing was found".into()).into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::search::{ROOT, examples::*};

    #[test]
    fn a_rollback_finds_its_step_only_among_those_that_led_here() {
        let mut tree = tree(0);
        attempt(&mut tree, ROOT, &["other".into()], 0);
        attempt(&mut tree, ROOT, &["a", "b", "c"].map(String::from), 0);
        tree.steps[3].call =
            Some(ToolCall { id: String::new(), name: "checkpoint".into(), arguments: r#"{"name": "safe"}"#.into() });
        let history = tree.history(1);
        for (to, step) in
            [(json!(null), Some(4)), (json!("safe"), Some(3)), (json!(5), Some(5)), (json!("start"), Some(ROOT))]
                .into_iter()
                .chain([
                    (json!("step 4"), Some(4)),
                    (json!("1"), None),
                    (json!("unsafe"), None),
                    (json!(["safe"]), None),
                ])
        {
            assert_eq!(rollback_target(&tree, &history, Some(&to)), step, "{to}");
        }
    }

    #[test]
    fn five_steps_alike_are_being_stuck() {
        for (count, stuck) in [(4, false), (5, true)] {
            let mut tree = tree(0);
            attempt(&mut tree, ROOT, &[vec!["a".into()], vec!["b".into(); count]].concat(), 0);
            tree.steps.pop();
            assert_eq!(is_stuck(&tree, 0), stuck);
        }
    }
}
