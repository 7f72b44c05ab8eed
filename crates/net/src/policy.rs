//! Where one sandbox may connect, and with which secrets.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Invalid, limits,
    rule::{Domain, Host, Hosts, Rule, Target},
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    None,
    AllowList,
    Open,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub(crate) mode: Mode,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    secrets: Vec<String>,
}

impl Policy {
    pub fn new(mode: Mode, allow: &[impl AsRef<str>], secrets: Vec<String>) -> Result<Self, Invalid> {
        for (what, count, most) in
            [("rules", allow.len(), limits::RULES), ("secrets", secrets.len(), limits::POLICY_SECRETS)]
        {
            if count > most {
                return Err(Invalid(format!("a network policy has at most {most} {what}, and this one has {count}")));
            }
        }
        if mode != Mode::AllowList && !allow.is_empty() {
            return Err(Invalid("only a network policy whose mode is an allow-list can have rules".into()));
        }
        Ok(Self { mode, allow: allow.iter().map(|rule| rule.as_ref().parse()).collect::<Result<_, _>>()?, secrets })
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn allow(&self) -> &[Rule] {
        &self.allow
    }

    pub fn secrets(&self) -> &[String] {
        &self.secrets
    }

    /// Says why not, unless the mode or some rule is a match.
    fn check(&self, matches: impl Fn(&Rule) -> bool) -> Result<(), &'static str> {
        match self.mode {
            Mode::None => Err("the network policy is none"),
            Mode::AllowList if !self.allow.iter().any(matches) => Err("not on the allow-list"),
            Mode::AllowList | Mode::Open => Ok(()),
        }
    }

    pub(crate) fn check_target(&self, target: &Target) -> Result<(), &'static str> {
        self.check(|rule| rule.has_host(&target.host) && rule.has_port(target.port))
    }

    /// Whether the name may be looked up at all.
    pub(crate) fn check_name(&self, name: &Domain) -> Result<(), &'static str> {
        let host = Host::Name(name.clone());
        self.check(|rule| rule.has_host(&host))
    }

    /// Whether it allows names on this port that it doesn't spell out.
    pub(crate) fn check_unlisted_names(&self, port: u16) -> Result<(), &'static str> {
        self.check(|rule| matches!(rule.hosts, Hosts::Below(_)) && rule.has_port(port))
    }

    pub(crate) fn listed_names(&self) -> impl Iterator<Item = &Domain> {
        self.allow.iter().filter_map(|rule| if let Hosts::Exactly(name) = &rule.hosts { Some(name) } else { None })
    }
}

/// Replaces a policy, or a part of it.
#[derive(Debug)]
pub struct PolicyChange {
    pub to: Policy,
    /// The mode and the rules stay as they are.
    pub keep_rules: bool,
    pub keep_secrets: bool,
}

impl PolicyChange {
    pub fn applied_to(&self, now: &Policy) -> Policy {
        let [rules, secrets] = [self.keep_rules, self.keep_secrets].map(|keep| if keep { now } else { &self.to });
        Policy { secrets: secrets.secrets.clone(), ..rules.clone() }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mode {
            Mode::None => f.write_str("none"),
            Mode::AllowList => {
                write!(f, "allow {}", self.allow.iter().map(Rule::to_string).collect::<Vec<_>>().join(","))
            }
            Mode::Open => f.write_str("open"),
        }?;
        if self.secrets.is_empty() { Ok(()) } else { write!(f, "; secrets {}", self.secrets.join(",")) }
    }
}
