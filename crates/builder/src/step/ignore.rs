//! Docker's wildcards, and `.dockerignore`.

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobMatcher};

use crate::{limits, source::normalize};

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// `*` stops at a slash, and braces are plain text.
pub fn wildcard(pattern: &str) -> Result<GlobMatcher> {
    ensure!(pattern.len() <= limits::PATTERN_BYTES, "a pattern has over {} bytes", limits::PATTERN_BYTES);
    let escaped = pattern.replace('{', "[{]").replace('}', "[}]");
    let glob = GlobBuilder::new(&escaped).literal_separator(true).backslash_escape(true).build();
    Ok(glob.with_context(|| format!("{pattern:?} is no pattern"))?.compile_matcher())
}

#[derive(Default)]
pub struct IgnoreRules(Vec<Rule>);

struct Rule {
    is_exception: bool,
    whole: GlobMatcher,
    /// For the first name of a path.
    start: GlobMatcher,
}

impl IgnoreRules {
    pub fn parse(text: &str) -> Result<Self> {
        let rule = |line: &str| {
            let pattern = normalize(line.strip_prefix('!').unwrap_or(line).trim()).display().to_string();
            let start = wildcard(pattern.split('/').next().unwrap_or_default())?;
            Ok(Rule { is_exception: line.starts_with('!'), whole: wildcard(&pattern)?, start })
        };
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        ensure!(lines.clone().count() <= limits::IGNORE_RULES, ".dockerignore has over {} rules", limits::IGNORE_RULES);
        lines.map(rule).collect::<Result<_>>().map(Self).context("in .dockerignore")
    }

    /// The last rule that matches the path, or a folder above it, decides.
    pub fn is_ignored(&self, path: &str) -> bool {
        let matches =
            |rule: &&Rule| std::path::Path::new(path).ancestors().any(|it| it != "" && rule.whole.is_match(it));
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether nothing in this folder can be wanted, so that it need not be listed.
    pub fn can_skip_folder(&self, folder: &str) -> bool {
        let first = folder.split('/').next().unwrap_or_default();
        self.is_ignored(folder) && !self.0.iter().any(|rule| rule.is_exception && rule.start.is_match(first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_past_their_number_or_length_are_refused() {
        let fits = |text: String| IgnoreRules::parse(&text).is_ok();
        assert_eq!([0, 1].map(|more| fits("a\n".repeat(limits::IGNORE_RULES + more))), [true, false]);
        assert_eq!([0, 1].map(|more| fits("?".repeat(limits::PATTERN_BYTES + more))), [true, false]);
    }
}
