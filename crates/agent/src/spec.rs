//! What a caller asks for.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::Uri;
use sandtree_client::Network;
use serde::{Deserialize, Serialize};

use crate::{
    limits::{JOB_SECONDS, MIN_PROMPT_TOKENS, PROTECTED_PATTERNS, STEPS, TEXT_BYTES, WIDTH},
    patch::ProtectedPaths,
    roles::Roles,
    search::StrategyName,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    pub task: String,
    pub project: Project,
    pub template: String,
    pub check: Option<String>,
    pub setup: Option<String>,
    /// Patterns as in `.gitignore`.
    pub protect: Vec<String>,
    /// The project's tests need not pass as they were given.
    pub edit_tests: bool,
    pub role: String,
    pub strategy: StrategyName,
    /// The N of best of N, or the most ways that a tree search tries from one step.
    pub width: usize,
    pub network: String,
    pub secrets: Vec<String>,
    pub budgets: Budgets,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Project {
    pub git: Option<String>,
    pub branch: Option<String>,
    /// In base64. It is kept as a file.
    #[serde(skip_serializing)]
    pub archive: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Budgets {
    pub steps: u64,
    pub tokens: u64,
    pub seconds: u64,
    /// For each run of the check or the set-up command.
    pub check_seconds: u64,
    /// Lowers the model's.
    pub prompt_tokens: Option<usize>,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            task: String::new(),
            project: Project::default(),
            template: "python".into(),
            check: None,
            setup: None,
            protect: Vec::new(),
            edit_tests: false,
            role: "coder".into(),
            strategy: StrategyName::Linear,
            width: 3,
            network: "none".into(),
            secrets: Vec::new(),
            budgets: Budgets::default(),
        }
    }
}

impl Default for Budgets {
    fn default() -> Self {
        Self { steps: 200, tokens: 5_000_000, seconds: 3600, check_seconds: 600, prompt_tokens: None }
    }
}

impl Spec {
    pub(crate) fn validate(&self, roles: &Roles, has_archive: bool) -> Result<()> {
        let (check, setup) = (self.check.as_ref(), self.setup.as_ref());
        let texts =
            [("task", Some(&self.task)), ("check", check), ("setup", setup), ("template", Some(&self.template))];
        for (name, text) in texts.into_iter().chain([("branch", self.project.branch.as_ref())]) {
            let Some(text) = text else { continue };
            ensure!(!text.trim().is_empty(), "`{name}` is empty");
            ensure!(text.len() <= TEXT_BYTES && !text.contains('\0'), "`{name}` is over 64 KiB, or has a NUL");
        }
        let has_check = roles.get(&self.role)?.check.is_some() || check.is_some();
        ensure!(
            has_check || self.strategy == StrategyName::Linear,
            "that strategy compares attempts, so it needs a `check`"
        );
        ensure!((1..=WIDTH).contains(&self.width), "`width` must be from 1 to {WIDTH}");
        let is_short = self.protect.iter().all(|pattern| pattern.len() <= 4096);
        ensure!(
            self.protect.len() <= PROTECTED_PATTERNS && is_short,
            "`protect` takes {PROTECTED_PATTERNS} patterns of 4,096 bytes"
        );
        ProtectedPaths::new(&self.protect)?;
        drop(self.policy()?);
        ensure!(self.git_host()?.is_none() || !has_archive, "a project is an archive or a git URL, and not both");
        ensure!(self.project.git.is_some() || self.project.branch.is_none(), "`branch` needs `git`");
        self.budgets.validate()
    }

    /// For the check, and for each command that prepares or patches the project.
    pub(crate) fn command_timeout(&self) -> Duration {
        Duration::from_secs(self.budgets.check_seconds)
    }

    pub(crate) fn policy(&self) -> Result<Network> {
        Ok(self.secrets.iter().fold(self.network.parse().context("`network`")?, Network::secret))
    }

    /// With its port, if the URL has one.
    pub(crate) fn git_host(&self) -> Result<Option<String>> {
        let Some(url) = &self.project.git else { return Ok(None) };
        let url = url.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let host =
            url.and_then(|url| Some(url.authority()?.to_string())).context("`git` must be an http or https URL")?;
        ensure!(!host.contains('@'), "the model could read a login in the git URL; name a secret in `secrets` instead");
        Ok(Some(host))
    }
}

impl Budgets {
    fn validate(&self) -> Result<()> {
        let bounded = [
            ("steps", self.steps, STEPS),
            ("tokens", self.tokens, 1_000_000_000_000),
            ("seconds", self.seconds, JOB_SECONDS),
            ("check_seconds", self.check_seconds, JOB_SECONDS),
        ];
        for (name, value, max) in bounded {
            ensure!((1..=max).contains(&value), "the budget `{name}` must be from 1 to {max}");
        }
        let is_enough = self.prompt_tokens.is_none_or(|tokens| tokens >= MIN_PROMPT_TOKENS);
        ensure!(is_enough, "the budget `prompt_tokens` must be at least {MIN_PROMPT_TOKENS}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_past_a_limit_is_refused_with_the_fields_name() {
        let validate = |mut fields: serde_json::Value| {
            fields.as_object_mut().unwrap().entry("task").or_insert("work".into());
            serde_json::from_value::<Spec>(fields).unwrap().validate(&Roles::new(&Default::default()).unwrap(), false)
        };
        let budgets = json!({"steps": 2000, "seconds": 86_400, "prompt_tokens": 3000});
        let protect = vec!["a"; 256];
        validate(json!({"task": "a".repeat(65_536), "width": 16, "protect": protect, "budgets": budgets})).unwrap();
        for (fields, words) in [
            (json!({"task": " "}), "`task` is empty"),
            (json!({"check": "a".repeat(65_537)}), "`check` is over"),
            (json!({"setup": "\0"}), "`setup` is over 64 KiB, or has a NUL"),
            (
                json!({"role": "poet", "check": "true"}),
                "the roles are coder, devops, documenter, refactorer, reviewer, tester",
            ),
            (json!({"role": "reviewer", "strategy": "mcts"}), "needs a `check`"),
            (json!({"width": 17}), "`width`"),
            (json!({"protect": vec!["a"; 257]}), "`protect`"),
            (json!({"protect": ["a[z-a]"]}), "`protect`"),
            (json!({"network": ""}), "`network`"),
            (json!({"project": {"git": "--upload-pack=x"}}), "http or https"),
            (json!({"project": {"git": "https://me:secret@git.test/a"}}), "`secrets`"),
            (json!({"project": {"branch": "main"}}), "needs `git`"),
            (json!({"budgets": {"steps": 2001}}), "`steps`"),
            (json!({"budgets": {"tokens": 0}}), "`tokens`"),
            (json!({"budgets": {"seconds": 86_401}}), "`seconds`"),
            (json!({"budgets": {"prompt_tokens": 2999}}), "`prompt_tokens`"),
        ] {
            let error = format!("{:#}", validate(fields).unwrap_err());
            assert!(error.contains(words), "{error}");
        }
    }
}
