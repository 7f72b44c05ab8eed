//! The most that any policy of one owner allows.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Invalid, Mode, Policy, Rule};

/// Written as `open`, which is the default, as `none`, or as rules with commas between them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Ceiling(Option<Arc<[Rule]>>);

impl Ceiling {
    /// What both `policy` and this allow.
    pub fn narrow(&self, mut policy: Policy) -> Policy {
        let Some(most) = &self.0 else { return policy };
        let mut allow = if policy.mode == Mode::Open { most.to_vec() } else { Vec::new() };
        for rule in policy.allow.iter().flat_map(|rule| most.iter().filter_map(|most| rule.overlap(most))) {
            if !allow.contains(&rule) {
                allow.push(rule);
            }
        }
        (policy.mode, policy.allow) = (if allow.is_empty() { Mode::None } else { Mode::AllowList }, allow);
        policy
    }

    /// Whether it leaves anything of `rule`.
    pub fn admits(&self, rule: &Rule) -> bool {
        self.0.as_ref().is_none_or(|most| most.iter().any(|most| most.overlap(rule).is_some()))
    }
}

impl TryFrom<String> for Ceiling {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let rules: Vec<_> = text.split(',').map(str::trim).collect();
        let is = |word: &str, mode: &str| word.eq_ignore_ascii_case(mode);
        match rules[..] {
            [word] if is(word, "open") => Ok(Self(None)),
            [word] if is(word, "none") => Ok(Self(Some([].into()))),
            _ if rules.iter().any(|rule| is(rule, "open") || is(rule, "none")) => {
                Err(Invalid("expected none, open, or a list such as pypi.org,*.github.com:443".into()))
            }
            _ => Ok(Self(Some(Policy::new(Mode::AllowList, &rules, Vec::new())?.allow.into()))),
        }
    }
}

impl From<Ceiling> for String {
    fn from(ceiling: Ceiling) -> Self {
        ceiling.to_string()
    }
}

impl fmt::Display for Ceiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_deref() {
            None => f.write_str("open"),
            Some([]) => f.write_str("none"),
            Some(rules) => f.write_str(&rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(",")),
        }
    }
}
