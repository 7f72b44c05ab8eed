//! Runs a job's check. An attempt's own sandbox gives a hint; only a clean one with its patch can say that it passed.

pub mod test_files;

use anyhow::Result;
use sandtree_client::{CommandOptions, Sandbox};
use sandtree_service::tools;

use crate::{
    roles::Roles,
    sandboxes::{self, PROJECT, Sandboxes, in_project},
    search::Score,
    spec::Spec,
    workspace::Workspace,
};

const FINAL_CHECK: &str = "final-check";

pub struct Checker<'a> {
    pub spec: &'a Spec,
    pub roles: &'a Roles,
    pub sandboxes: &'a Sandboxes,
    pub workspace: &'a Workspace,
}

/// A fresh fork of the project as it was given, with a patch.
pub struct Patched {
    pub sandbox: Sandbox,
    /// The error is what git said.
    pub applied: Result<(), String>,
}

pub fn shell_command(spec: &Spec, line: &str) -> CommandOptions {
    in_project(tools::shell(line, None)).timeout(spec.command_timeout())
}

/// The job's check, or else its role's, for which `auto` is whatever runs the tests that are in `sandbox` now.
pub async fn choose(spec: &Spec, roles: &Roles, sandbox: &Sandbox) -> Result<Option<String>> {
    match (&spec.check, roles.get(&spec.role)?.check.as_deref()) {
        (None, Some("auto")) => {
            let found = sandboxes::run(sandbox, shell_command(spec, include_str!("auto-check.sh"))).await?;
            Ok(found.ok().map(|line| line.trim().to_owned()).filter(|line| (1..100).contains(&line.len())))
        }
        (own, roles) => Ok(own.clone().or(roles.map(Into::into))),
    }
}

/// None if the file is missing, too large or not text.
async fn source_text(sandbox: &Sandbox, path: &str) -> Result<Option<String>> {
    match tools::read(&sandboxes::files(sandbox), path, None, None).await {
        Err(error) if sandboxes::is_guest_fault(&error) => Ok(None),
        text => Ok(Some(text?)),
    }
}

impl Checker<'_> {
    /// None if there is nothing to check. A check that was chosen at the start stays, so no patch can choose another.
    pub async fn score(&self, sandbox: &Sandbox) -> Result<Option<Score>> {
        let line = match &self.workspace.check {
            Some(line) => Some(line.clone()),
            None => choose(self.spec, self.roles, sandbox).await?,
        };
        let Some(line) = line else { return Ok(None) };
        Ok(Some(match sandbox.run(shell_command(self.spec, &line)).await {
            Ok(ran) => {
                let score = Score::parse(ran.exit_code(), &tools::describe_run(&ran));
                match &self.workspace.baseline {
                    Some(baseline) if !self.spec.edit_tests => score.compare_to_baseline(baseline),
                    _ => score,
                }
            }
            Err(error) if sandboxes::is_guest_fault(&error) => Score::did_not_run(error),
            Err(error) => return Err(error.into()),
        }))
    }

    /// In a throwaway fork.
    pub async fn score_snapshot(&self, snapshot: &str) -> Result<Option<Score>> {
        let fork = self.sandboxes.restore(snapshot, "check").await?;
        let score = self.score(&fork).await?;
        self.sandboxes.delete(&fork).await?;
        Ok(score)
    }

    /// The final check. A patch must pass as it is, and also with the tests as they were given.
    pub async fn score_patch(&self, patch: Vec<u8>) -> Result<Option<Score>> {
        let score = self.set_up_and_score(self.patched(patch.clone()).await?).await?;
        let needs_old_tests = !self.spec.edit_tests && score.as_ref().is_some_and(Score::passed);
        let Some(baseline) = self.workspace.baseline.as_ref().filter(|_| needs_old_tests) else { return Ok(score) };
        let Some(second) = self.patched_with_old_tests(&patch, baseline).await? else { return Ok(score) };
        let failure = self.set_up_and_score(second).await?.filter(|it| !it.passed());
        let rejection = Some("with the tests as they were at the start".into());
        Ok(failure.map(|failure| Score { rejection, ..failure }).or(score))
    }

    pub async fn patched(&self, patch: Vec<u8>) -> Result<Patched> {
        let sandbox = self.sandboxes.restore(&self.workspace.original_snapshot, FINAL_CHECK).await?;
        let applied = self.apply(&sandbox, patch).await?;
        Ok(Patched { sandbox, applied })
    }

    /// None if the patch leaves the tests as they were.
    async fn patched_with_old_tests(&self, patch: &[u8], baseline: &Score) -> Result<Option<Patched>> {
        let had_tests = baseline.tests_passed > 0 || baseline.tests_failed > 0;
        let mut changes_tests = test_files::affects_test_files(patch, had_tests);
        let sources = test_files::mixed_files(patch);
        if !changes_tests && sources.is_empty() {
            return Ok(None);
        }
        let sandbox = self.sandboxes.restore(&self.workspace.original_snapshot, FINAL_CHECK).await?;
        let mut originals = Vec::new();
        for path in sources.iter().map(|name| format!("{PROJECT}/{name}")) {
            originals.push((source_text(&sandbox, &path).await?.unwrap_or_default(), path));
        }
        let applied = self.apply(&sandbox, test_files::without_test_files(patch)).await?;
        for (old, path) in originals {
            let Some(new) = source_text(&sandbox, &path).await? else { continue };
            let restored = test_files::with_old_tests(&path, &old, &new, had_tests);
            if restored != new {
                sandboxes::files(&sandbox).write(&path, restored).await?;
                changes_tests = true;
            }
        }
        if !changes_tests {
            return self.sandboxes.delete(&sandbox).await.map(|()| None);
        }
        Ok(Some(Patched { sandbox, applied }))
    }

    async fn apply(&self, sandbox: &Sandbox, patch: Vec<u8>) -> Result<Result<(), String>> {
        if patch.is_empty() {
            return Ok(Ok(()));
        }
        // As outside a repository, whose settings could convert the files.
        let apply = shell_command(self.spec, "GIT_DIR=/dev/null git apply --whitespace=nowarn -").stdin(patch);
        Ok(sandboxes::run(sandbox, apply).await?.map(drop))
    }

    /// It deletes the sandbox.
    async fn set_up_and_score(&self, Patched { sandbox, applied: mut ready }: Patched) -> Result<Option<Score>> {
        if let (Ok(()), Some(setup)) = (&ready, &self.spec.setup) {
            let ran = sandboxes::run(&sandbox, shell_command(self.spec, setup)).await?;
            ready = ran.map(drop).map_err(|output| format!("the set-up failed: {output}"));
        }
        let score = match ready {
            Ok(()) => self.score(&sandbox).await?,
            Err(why) => Some(Score::did_not_run(why)),
        };
        self.sandboxes.delete(&sandbox).await?;
        Ok(score)
    }
}
