//! The commands on the way from a template's root to a snapshot. Each snapshot has the latest of them, not just its
//! own, so that the commands since its parent stay right when snapshots in between are deleted.

use sandtree_common::redact;
use serde::{Deserialize, Serialize};

/// One for each bit of [`History::successes`].
pub const KEPT: usize = 64;
pub const LINE_BYTES: usize = 200;

/// For lines that are read back, since an earlier release stored them with their credentials.
pub fn redacted(lines: &[String]) -> Vec<String> {
    lines.iter().map(|line| redact::stored_line(line, LINE_BYTES)).collect()
}

/// One command.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub line: String,
    /// It had ended with exit code 0 when it was counted.
    pub succeeded: bool,
}

/// The commands that a sandbox has started since its last snapshot.
#[derive(Debug, Default, PartialEq)]
pub struct Recent {
    /// How many came before `entries`. It is 0 unless there are at least [`KEPT`] of those.
    pub earlier: u64,
    /// Oldest first.
    pub entries: Vec<Entry>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub total: u64,
    /// Oldest first.
    latest: Vec<String>,
    /// A bit for each of `latest`, the lowest for the newest.
    #[serde(default)]
    successes: u64,
    /// How many of the first commands were not those of the sandbox that took the snapshot.
    #[serde(default)]
    pub inherited: u64,
    /// A template's root starts the count again, so only totals with one origin can be compared.
    #[serde(default)]
    origin: u64,
}

impl History {
    /// For a template's root.
    pub fn begin() -> Self {
        Self { origin: rand::random::<u64>().max(1), ..Self::default() }
    }

    pub fn then(mut self, Recent { earlier, entries }: Recent) -> Self {
        self.total = self.total.saturating_add(earlier).saturating_add(entries.len() as u64);
        for Entry { line, succeeded } in entries {
            self.successes = self.successes << 1 | u64::from(succeeded);
            self.latest.push(line);
        }
        self.latest.drain(..self.latest.len().saturating_sub(KEPT));
        self
    }

    /// How many of these commands an ancestor has. `None` if it is from before the template's root.
    pub fn shared_with(&self, ancestor: &Self) -> Option<u64> {
        (self.origin == ancestor.origin).then_some(ancestor.total)
    }

    /// The commands after the first `total`, as far as they are kept.
    pub fn after(&self, total: u64) -> Vec<String> {
        let count = usize::try_from(self.total.saturating_sub(total)).unwrap_or(usize::MAX);
        redacted(&self.latest[self.latest.len().saturating_sub(count)..])
    }

    /// For an export.
    pub fn redact(&mut self) {
        self.latest = redacted(&self.latest);
    }

    /// Of the commands after the first `total`, the newest that succeeded, not counting the last one.
    pub fn earlier_success(&self, total: u64) -> Option<String> {
        let mut newest_first = self.after(total).into_iter().rev().zip(0..KEPT).skip(1);
        newest_first.find(|(_, bit)| self.successes >> bit & 1 == 1).map(|(line, _)| line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The multiples of 10 succeed.
    fn ran(numbers: std::ops::Range<u32>) -> Recent {
        let entries = numbers.map(|number| Entry { line: number.to_string(), succeeded: number % 10 == 0 });
        Recent { earlier: 0, entries: entries.collect() }
    }

    #[test]
    fn the_commands_since_any_ancestor_are_known_up_to_the_limit() {
        let lines = |range: std::ops::Range<u32>| range.map(|number| number.to_string()).collect::<Vec<_>>();
        let history = History::default().then(ran(0..60)).then(ran(60..70));
        assert_eq!(history.after(68), lines(68..70));
        assert_eq!(history.after(0), lines(6..70));
        assert_eq!(history.after(71), lines(0..0));
        assert_eq!(history.then(Recent { earlier: 30, ..ran(100..164) }).total, 164);
    }

    #[test]
    fn a_success_before_the_last_command_is_found_across_snapshots() {
        let history = History::default().then(ran(0..65)).then(ran(65..71));
        assert_eq!(
            [70, 61, 60, 0].map(|total| history.earlier_success(total).unwrap_or_default()),
            ["", "", "60", "60"]
        );
    }

    #[test]
    fn credentials_that_an_earlier_release_stored_are_not_shown() {
        let history: History = serde_json::from_str(r#"{"total": 1, "latest": ["sh -c 'TOKEN=a make'"]}"#).unwrap();
        assert_eq!(history.after(0), ["sh -c 'TOKEN=*** make'"]);
    }

    #[test]
    fn a_template_shares_no_commands_with_the_snapshot_that_it_was_made_from() {
        let (built, root) = (History::begin().then(ran(0..3)), History::begin());
        let used = root.clone().then(ran(0..4));
        assert_eq!([&root, &built].map(|ancestor| used.shared_with(ancestor)), [Some(0), None]);
    }
}
