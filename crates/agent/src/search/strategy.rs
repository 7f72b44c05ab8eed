//! Where to try next. A strategy has no state but the tree, so a job that was killed chooses as it would have.

mod mcts;

use serde::{Deserialize, Serialize};

use super::{ROOT, Tree};

/// A linear search gives up after this many attempts in a row that changed nothing.
const IDLE_ATTEMPTS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StrategyName {
    Linear,
    BestOfN,
    Mcts,
}

pub trait Strategy: Send + Sync {
    /// The steps from which the next attempts start, all at once. None ends the search. Every attempt so far has ended.
    fn next(&self, tree: &Tree) -> Vec<usize>;

    /// The steps that it may still start from. Snapshots that lead to none of them are deleted.
    fn possible_starts(&self, tree: &Tree) -> Vec<usize>;
}

impl StrategyName {
    pub(crate) fn with_width(self, width: usize) -> Box<dyn Strategy> {
        match self {
            Self::Linear => Box::new(Linear),
            Self::BestOfN => Box::new(BestOf(width)),
            Self::Mcts => Box::new(mcts::Mcts { width }),
        }
    }
}

/// Goes on from a failed attempt, or undoes it if it made things worse.
struct Linear;

impl Strategy for Linear {
    fn next(&self, tree: &Tree) -> Vec<usize> {
        let Some((_, last)) = tree.main_attempts().next_back() else { return vec![ROOT] };
        let idle =
            tree.main_attempts().rev().take_while(|(_, attempt)| tree.same_snapshot(attempt.start, attempt.head));
        if last.is_accepted() || last.end.as_ref().is_some_and(|end| end.stuck) || idle.count() >= IDLE_ATTEMPTS {
            return Vec::new();
        }
        let is_worse =
            last.score().zip(tree.score_at(last.start)).is_some_and(|(now, before)| now.rank() < before.rank());
        vec![if is_worse { last.start } else { last.head }]
    }

    fn possible_starts(&self, tree: &Tree) -> Vec<usize> {
        tree.main_attempts().next_back().into_iter().flat_map(|(_, last)| [last.start, last.head]).collect()
    }
}

struct BestOf(usize);

impl Strategy for BestOf {
    fn next(&self, tree: &Tree) -> Vec<usize> {
        vec![ROOT; self.0.saturating_sub(tree.main_attempts().count())]
    }

    fn possible_starts(&self, _: &Tree) -> Vec<usize> {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::examples::*;

    #[test]
    fn a_linear_search_undoes_only_what_made_things_worse_and_gives_up_on_a_model_that_has() {
        let (mut tree, work) = (tree(5), ["work".to_owned()]);
        for (commands, passed, next) in [(1, 4, Some(ROOT)), (1, 5, Some(4)), (1, 8, Some(6)), (1, 7, Some(6))]
            .into_iter()
            .chain([(0, 8, Some(9)), (0, 8, Some(10)), (0, 8, None)])
        {
            let start = Linear.next(&tree)[0];
            attempt(&mut tree, start, &work[..commands], passed);
            assert_eq!(Linear.next(&tree).first().copied(), next);
            assert!(next.is_none_or(|next| Linear.possible_starts(&tree).contains(&next)));
        }
    }
}
