//! The pages that the latest restore in each tree needed first. Snapshots of one tree share a boot, so the kernel and
//! the agent are in the same pages in all of them.

use std::collections::VecDeque;

use parking_lot::Mutex;
use sandtree_store::SnapshotId;
use sandtree_vm::WorkingSet;

const TREES: usize = 256;

/// The most recently used last.
#[derive(Debug, Default)]
pub struct WorkingSets(Mutex<VecDeque<(SnapshotId, WorkingSet)>>);

impl WorkingSets {
    pub fn for_restore(&self, tree: &SnapshotId) -> WorkingSet {
        let mut sets = self.0.lock();
        let last = sets.iter().rposition(|(known, _)| known == tree).and_then(|place| sets.remove(place));
        let next = last.map(|(_, set)| set.successor()).unwrap_or_default();
        if sets.len() == TREES {
            sets.pop_front();
        }
        sets.push_back((tree.clone(), next.clone()));
        next
    }
}
