//! Roles are data: a prompt, tools and a default check.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::limits::TEXT_BYTES;

/// The tools that a role can have.
pub const TOOL_NAMES: [&str; 11] =
    ["shell", "run_code", "read", "write", "edit", "search", "desktop", "checkpoint", "rollback", "recall", "delegate"];

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Role {
    pub prompt: String,
    pub tools: Vec<String>,
    /// A command, or `auto` for the project's tests.
    pub check: Option<String>,
}

#[derive(Debug)]
pub struct Roles(BTreeMap<String, Role>);

impl Role {
    /// Whether it has failed if it changes no file.
    pub fn must_change_files(&self) -> bool {
        self.check.is_some() || self.tools.iter().any(|tool| tool == "write" || tool == "edit")
    }
}

impl Roles {
    /// The built-in roles, and those of the configuration.
    pub fn new(custom: &BTreeMap<String, Role>) -> Result<Self> {
        let mut all: BTreeMap<String, Role> = toml::from_str(include_str!("roles.toml"))?;
        all.extend(custom.clone());
        for (name, role) in &all {
            ensure!(role.prompt.len() <= TEXT_BYTES, "the prompt of the role {name:?} is over 64 KiB");
            let unknown = role.tools.iter().find(|tool| !TOOL_NAMES.contains(&tool.as_str()));
            ensure!(
                unknown.is_none() && !role.tools.is_empty(),
                "the tools of the role {name:?} must be some of {}",
                TOOL_NAMES.join(", ")
            );
        }
        Ok(Self(all))
    }

    pub fn get(&self, name: &str) -> Result<&Role> {
        self.0
            .get(name)
            .with_context(|| format!("there is no role {name:?}; the roles are {}", self.names().join(", ")))
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }
}
