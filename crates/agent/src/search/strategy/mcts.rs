//! Monte Carlo tree search. Each attempt is a simulation whose steps all join the tree, and whose score is its reward.

use std::collections::BTreeMap;

use super::Strategy;
use crate::search::{ROOT, Tree};

/// The weight of UCT's bonus for what was seldom tried.
const EXPLORATION: f64 = 0.7;

pub struct Mcts {
    pub width: usize,
}

#[derive(Default)]
struct Node {
    visits: u32,
    reward: f64,
    children: Vec<usize>,
    /// The attempts that started here or branched off here, and the one that made the node.
    tries: u32,
    can_widen: bool,
    /// It or a descendant can widen.
    is_open: bool,
}

impl Mcts {
    fn nodes(&self, tree: &Tree) -> BTreeMap<usize, Node> {
        let mut nodes = BTreeMap::<usize, Node>::new();
        for (_, attempt) in tree.main_attempts().filter(|(_, attempt)| attempt.end.is_some()) {
            let path = tree.path(attempt.head);
            for (at, step) in path.iter().enumerate() {
                let node = nodes.entry(*step).or_default();
                node.visits += 1;
                node.reward += attempt.score().map_or(0.0, |score| score.value());
                if let Some(child) = path.get(at + 1).filter(|child| !node.children.contains(child)) {
                    node.children.push(*child);
                    node.tries += 1;
                }
            }
            // It rolled back past its start, which has been tried all the same.
            if let Some(node) = nodes.get_mut(&attempt.start).filter(|_| !path.contains(&attempt.start)) {
                node.tries += 1;
            }
        }
        for step in nodes.keys().rev().copied().collect::<Vec<_>>() {
            let node = &nodes[&step];
            let endings = node.children.iter().filter(|&&child| tree.steps[child].ends_attempt()).count();
            // Trying again before a step that only looked would be the same as trying after it.
            let is_choice =
                step == ROOT || endings > 0 || node.children.iter().any(|&child| tree.changes_sandbox(child));
            let can_widen = is_choice && endings < 2 && (node.tries as usize) < self.width;
            let is_open = can_widen || node.children.iter().any(|child| nodes[child].is_open);
            nodes.entry(step).and_modify(|node| (node.can_widen, node.is_open) = (can_widen, is_open));
        }
        nodes
    }
}

/// Where the last attempt stopped, if it beat all before it. A near miss is worth more than UCT can know yet.
fn new_best(tree: &Tree) -> Option<usize> {
    let mut attempts = tree.main_attempts().rev().map(|(_, attempt)| attempt);
    let last = attempts.next()?;
    let (value, mut earlier) = (last.score()?.value(), attempts.filter_map(|it| it.score()).chain(&tree.baseline));
    tree.steps[last.head].parent.filter(|_| earlier.all(|score| score.value() < value))
}

impl Strategy for Mcts {
    fn next(&self, tree: &Tree) -> Vec<usize> {
        let nodes = self.nodes(tree);
        let Some(root) = nodes.get(&ROOT) else { return vec![ROOT] };
        if !root.is_open || tree.main_attempts().any(|(_, attempt)| attempt.is_accepted()) {
            return Vec::new();
        }
        if let Some(step) = new_best(tree).filter(|step| nodes[step].can_widen) {
            return vec![step];
        }
        let mut step = ROOT;
        loop {
            let node = &nodes[&step];
            let bound = |child: &usize| {
                let visits = f64::from(nodes[child].visits);
                nodes[child].reward / visits + EXPLORATION * (f64::from(node.visits).ln() / visits).sqrt()
            };
            let open = node.children.iter().copied().filter(|child| nodes[child].is_open);
            // Progressive widening: a node earns another child at 1, 4, 9… visits.
            let has_earned = node.can_widen && node.tries.pow(2) <= node.visits;
            match open.max_by(|one, other| bound(one).total_cmp(&bound(other))) {
                Some(child) if !has_earned => step = child,
                _ => return vec![step],
            }
        }
    }

    fn possible_starts(&self, tree: &Tree) -> Vec<usize> {
        self.nodes(tree).into_iter().filter(|(_, node)| node.can_widen).map(|(step, _)| step).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::examples::*;

    /// Its model picks three digits from 0 to 2, each time the first that has not been tried there.
    fn attempts_until_the_end(passed: impl Fn(&str) -> u32) -> (usize, bool) {
        let (mcts, mut tree, mut kept) = (Mcts { width: 3 }, tree(0), vec![ROOT]);
        while let [start] = mcts.next(&tree)[..] {
            assert!(kept.contains(&start) || tree.steps[start].attempt == tree.attempts.len().checked_sub(1));
            kept = mcts.possible_starts(&tree).into_iter().chain([ROOT]).collect();
            let before: String = tree.path(start).iter().map(|&step| tree.steps[step].reply.clone()).collect();
            let tried = tree.steps.iter().filter(|step| step.parent == Some(start)).count();
            let digits: Vec<_> = [tried, 0, 0][..3 - before.len()].iter().map(usize::to_string).collect();
            attempt(&mut tree, start, &digits, passed(&(before + &digits.concat())));
        }
        (tree.attempts.len(), tree.attempts.last().unwrap().is_accepted())
    }

    #[test]
    fn every_leaf_is_found_and_partial_credit_finds_it_sooner() {
        let (mut blind, mut guided) = (0, 0);
        for goal in (0..27).map(|n| format!("{}{}{}", n / 9, n / 3 % 3, n % 3)) {
            let right = |leaf: &str| leaf.chars().zip(goal.chars()).take_while(|(one, other)| one == other).count();
            for (credit, total) in [([0, 0, 0, 10], &mut blind), ([0, 4, 8, 10], &mut guided)] {
                let (attempts, found) = attempts_until_the_end(|leaf| credit[right(leaf)]);
                assert!(found, "{goal}");
                *total += attempts;
            }
        }
        assert!(guided * 3 < blind * 2, "{guided} against {blind}");
    }

    #[test]
    fn a_search_with_no_passing_leaf_ends_after_asking_twice_at_each() {
        assert_eq!(attempts_until_the_end(|_| 0), (54, false));
    }
}
