//! Which attempts are the best.

use std::collections::HashSet;

use super::{Attempt, AttemptEnd, Tree};
use crate::limits::CANDIDATES;

impl Tree {
    /// The attempts that have ended, by score, and then the latest first. Of those that are accepted, finished work
    /// comes first, then the patch that removes least from the tests, and then the smallest, not counting its tests.
    pub fn ranking(&self) -> Vec<usize> {
        let mut ended: Vec<_> =
            self.main_attempts().rev().filter_map(|(number, it)| Some((number, it, it.end.as_ref()?))).collect();
        let key = |(_, attempt, end): &(usize, &Attempt, &AttemptEnd)| {
            let size = end.patch.as_ref().map(|it| (it.bytes == 0, it.removed_test_lines, it.bytes - it.test_bytes));
            let merit = attempt.is_accepted().then(|| (!self.steps[attempt.head].finishes(), size.is_none(), size));
            // Work that was never checked is taken to be as good as its start.
            let score = attempt.score().or_else(|| self.score_at(attempt.start));
            (merit.is_none(), -score.map_or(0.0, |score| score.rank()), merit)
        };
        ended.sort_by(|one, other| key(one).partial_cmp(&key(other)).unwrap_or(std::cmp::Ordering::Equal));
        ended.into_iter().map(|(number, ..)| number).collect()
    }

    /// The best attempts that ended at different snapshots.
    pub fn shortlist(&self) -> Vec<usize> {
        let mut snapshots = HashSet::new();
        let distinct =
            self.ranking().into_iter().filter(|&it| snapshots.insert(&self.steps[self.attempts[it].head].snapshot));
        distinct.take(CANDIDATES).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::{ROOT, examples::*};

    #[test]
    fn unchecked_work_ranks_with_the_state_that_it_went_on_from() {
        for (start, order) in [(2, [1, 0]), (ROOT, [0, 1])] {
            let mut tree = tree(3);
            attempt(&mut tree, ROOT, &["better".into()], 6);
            attempt(&mut tree, start, &["more".into()], 0);
            tree.attempts[1].end = Some(AttemptEnd { stuck: true, is_interrupted: true, ..AttemptEnd::default() });
            assert_eq!(tree.ranking(), order);
        }
    }

    #[test]
    fn attempts_that_end_at_one_snapshot_take_one_place() {
        let mut tree = tree(0);
        attempt(&mut tree, ROOT, &["poor".into()], 1);
        (0..6).for_each(|_| attempt(&mut tree, ROOT, &[], 5));
        assert_eq!(tree.shortlist(), [6, 0]);
    }
}
