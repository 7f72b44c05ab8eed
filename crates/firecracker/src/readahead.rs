//! Which pages the pager brings in beside the one that faulted, and which it brings in unasked.

use std::{
    collections::HashSet,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use sandtree_store::PAGE_SIZE;

/// A fault brings in at least the aligned cluster around it. Guests touch neighbouring pages together, and a fault
/// costs more than copying a cluster.
pub const CLUSTER_BYTES: u64 = 16 * PAGE_SIZE as u64;
/// The most clusters that one fault brings in.
const MOST_AHEAD: usize = 32;
/// A guest that has faulted on this many clusters in a row is reading through its memory.
const SCAN_CLUSTERS: u64 = 2;
/// What is brought in unasked saves no fault by being large, so the working set is made of smaller pieces.
const PIECE_BYTES: u64 = 4 * PAGE_SIZE as u64;
const WORKING_SET_PIECES: usize = 1024;
/// A piece that is brought in unasked never faults, so nothing says whether it is still needed. Each restore
/// therefore forgets one in this many. Those that are needed fault, and come back.
const FORGET_ONE_IN: usize = 16;

/// The pieces that a guest needed just after a restore, in the order of need. It is only ever a hint.
#[derive(Debug, Clone, Default)]
pub struct WorkingSet(Arc<Mutex<Vec<u64>>>);

impl WorkingSet {
    /// Where the next restore starts from. Its pager adds to it.
    pub fn successor(&self) -> Self {
        let pieces = self.0.lock();
        let forgotten = rand::random_range(0..FORGET_ONE_IN);
        let kept = pieces.iter().enumerate().filter(|(place, _)| place % FORGET_ONE_IN != forgotten);
        Self(Arc::new(Mutex::new(kept.map(|(_, &piece)| piece).collect())))
    }
}

#[derive(Debug)]
pub struct ReadAhead {
    /// The clusters that faults have brought in, 64 to a word.
    faulted: Vec<u64>,
    working_set: WorkingSet,
    /// What is still to be brought in unasked, last first.
    unasked: Vec<u64>,
    recorded: HashSet<u64>,
    record_until: Instant,
}

impl ReadAhead {
    /// Faults in the first `early` time go into the working set.
    pub fn new(working_set: WorkingSet, early: Duration) -> Self {
        let unasked: Vec<_> = working_set.0.lock().iter().rev().copied().collect();
        let recorded = unasked.iter().copied().collect();
        Self { faulted: Vec::new(), working_set, unasked, recorded, record_until: Instant::now() + early }
    }

    pub fn has_unasked(&self) -> bool {
        !self.unasked.is_empty()
    }

    /// The next bytes of the working set that no fault has brought in.
    pub fn next_unasked(&mut self) -> Option<Range<u64>> {
        let mut starts = std::iter::from_fn(|| self.unasked.pop()).map(|piece| piece * PIECE_BYTES);
        starts.find(|start| !is_set(&self.faulted, start / CLUSTER_BYTES)).map(|start| start..start + PIECE_BYTES)
    }

    /// The clusters to bring in for a fault at the byte `position`, out of those `within` its region. A scan, upwards
    /// or downwards, gets as many again as it has had.
    pub fn around(&mut self, position: u64, within: Range<u64>) -> Range<u64> {
        let cluster = position / CLUSTER_BYTES;
        let run = |clusters: &mut dyn Iterator<Item = u64>, faulted| {
            clusters.take(MOST_AHEAD).take_while(|&it| is_set(&self.faulted, it) == faulted).count() as u64
        };
        let (below, above) = (|| (within.start..cluster).rev(), || cluster + 1..within.end);
        let clusters = match (run(&mut below(), true), run(&mut above(), true)) {
            (had @ SCAN_CLUSTERS.., 0) => cluster..cluster + had.min(1 + run(&mut above(), false)),
            (0, had @ SCAN_CLUSTERS..) => cluster + 1 - had.min(1 + run(&mut below(), false))..cluster + 1,
            _ => cluster..cluster + 1,
        };
        for cluster in clusters.clone() {
            let word = (cluster / 64) as usize;
            self.faulted.resize(self.faulted.len().max(word + 1), 0);
            self.faulted[word] |= 1 << (cluster % 64);
        }
        if !is_scan(&clusters) && Instant::now() < self.record_until {
            let (mut working_set, piece) = (self.working_set.0.lock(), position / PIECE_BYTES);
            if working_set.len() < WORKING_SET_PIECES && self.recorded.insert(piece) {
                working_set.push(piece);
            }
        }
        clusters
    }
}

/// Whether these clusters, from [`ReadAhead::around`], are for a long scan.
pub fn is_scan(clusters: &Range<u64>) -> bool {
    clusters.end - clusters.start >= 4
}

fn is_set(bits: &[u64], bit: u64) -> bool {
    bits.get((bit / 64) as usize).is_some_and(|word| word >> (bit % 64) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    /// The faults that it takes to touch the clusters in this order.
    fn faults(order: impl Iterator<Item = u64>, within: Range<u64>) -> usize {
        let (mut ahead, mut present) = (ReadAhead::new(WorkingSet::default(), LONG), HashSet::new());
        let mut faults = 0;
        for cluster in order {
            if !present.contains(&cluster) {
                faults += 1;
                for brought in ahead.around(cluster * CLUSTER_BYTES, within.clone()) {
                    assert!(within.contains(&brought) && present.insert(brought), "{brought} for {cluster}");
                }
                assert!(present.contains(&cluster));
            }
        }
        faults
    }

    #[test]
    fn a_scan_in_either_direction_takes_few_faults_and_stays_in_its_region() {
        assert_eq!(faults(100..1100, 100..1100), 37);
        assert_eq!(faults((100..1100).rev(), 100..1100), 37);
        assert_eq!(faults((0..1000).step_by(2), 0..1000), 500);
        // Seven passes, of which the later ones find neighbours.
        assert!(faults((0..1000).map(|step| step * 7 % 1000), 0..1000) < 1000);
    }

    #[test]
    fn the_next_restore_is_brought_most_of_what_this_one_needed_early() {
        let first = WorkingSet::default();
        let needed: Vec<u64> = (0..160).map(|step| (5000 - step * 3) * CLUSTER_BYTES + PIECE_BYTES).collect();
        let mut ahead = ReadAhead::new(first.clone(), LONG);
        for position in &needed {
            ahead.around(position + 1, 0..8192);
        }
        ReadAhead::new(first.clone(), Duration::ZERO).around(1, 0..8192);

        let mut ahead = ReadAhead::new(first.successor(), LONG);
        let unasked: Vec<_> = std::iter::from_fn(|| ahead.next_unasked()).map(|bytes| bytes.start).collect();
        assert_eq!(unasked.len(), 150);
        assert!(unasked.is_sorted_by(|a, b| a > b) && unasked.iter().all(|start| needed.contains(start)));
    }
}
