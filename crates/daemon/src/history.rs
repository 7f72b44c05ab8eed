//! The commands on the way from a tree's root to a snapshot. Each snapshot has the latest of them, not just its own,
//! so that the commands since its parent stay right when snapshots in between are deleted.

use serde::{Deserialize, Serialize};

pub const KEPT: usize = 64;
pub const LINE_BYTES: usize = 200;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub total: u64,
    /// Oldest first.
    latest: Vec<String>,
}

impl History {
    pub fn then(mut self, lines: Vec<String>) -> Self {
        self.total = self.total.saturating_add(lines.len() as u64);
        self.latest.extend(lines);
        self.latest.drain(..self.latest.len().saturating_sub(KEPT));
        self
    }

    /// The commands after the first `total`, as far as they are kept.
    pub fn after(&self, total: u64) -> &[String] {
        let count = usize::try_from(self.total.saturating_sub(total)).unwrap_or(usize::MAX);
        &self.latest[self.latest.len().saturating_sub(count)..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_since_any_ancestor_are_known_up_to_the_limit() {
        let lines = |range: std::ops::Range<u32>| range.map(|number| number.to_string()).collect::<Vec<_>>();
        let history = History::default().then(lines(0..60)).then(lines(60..70));
        assert_eq!(history.after(68), lines(68..70));
        assert_eq!(history.after(0), lines(6..70));
        assert_eq!(history.after(71), lines(0..0));
    }
}
