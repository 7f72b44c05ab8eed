//! Which pages the pager brings in beside the one that faulted, and which it brings in unasked.

use std::{
    collections::HashSet,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::PAGE_BYTES;

/// Memory arrives in aligned clusters of this size. Guests touch neighbouring pages together.
pub const CLUSTER_BYTES: u64 = 4 * PAGE_BYTES as u64;
/// The most clusters that one fault brings in.
pub const MOST_AHEAD: u64 = 64;
/// A guest that has faulted on this many clusters in a row is reading through its memory.
const SCAN_CLUSTERS: u64 = 2;
const WORKING_SET_CLUSTERS: usize = 1024;
/// A cluster that is brought in unasked never faults, so nothing says whether it is still needed. Each restore
/// therefore forgets one in this many. Those that are needed fault, and come back.
const FORGET_ONE_IN: usize = 16;

/// The clusters that a guest needed just after a restore, in the order of need. It is only ever a hint.
#[derive(Debug, Clone, Default)]
pub struct WorkingSet(Arc<Mutex<Vec<u64>>>);

impl WorkingSet {
    /// Where the next restore starts from. Its pager adds to it.
    pub fn successor(&self) -> Self {
        let clusters = self.0.lock();
        let forgotten = rand::random_range(0..FORGET_ONE_IN);
        let kept = clusters.iter().enumerate().filter(|(place, _)| place % FORGET_ONE_IN != forgotten);
        Self(Arc::new(Mutex::new(kept.map(|(_, &cluster)| cluster).collect())))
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

    pub fn next_unasked(&mut self) -> Option<u64> {
        std::iter::from_fn(|| self.unasked.pop()).find(|&cluster| !is_set(&self.faulted, cluster))
    }

    /// The clusters to bring in for a fault on `cluster`, out of those `within` its region. A scan, upwards or
    /// downwards, gets as many again as it has had.
    pub fn around(&mut self, cluster: u64, within: Range<u64>) -> Range<u64> {
        let run = |clusters: &mut dyn Iterator<Item = u64>, faulted| {
            clusters.take(MOST_AHEAD as usize).take_while(|&it| is_set(&self.faulted, it) == faulted).count() as u64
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
            let mut working_set = self.working_set.0.lock();
            let room = WORKING_SET_CLUSTERS.saturating_sub(working_set.len());
            working_set.extend(clusters.clone().filter(|&cluster| self.recorded.insert(cluster)).take(room));
        }
        clusters
    }
}

/// Whether these clusters, from [`ReadAhead::around`], are for a long scan.
pub fn is_scan(clusters: &Range<u64>) -> bool {
    clusters.end - clusters.start >= 8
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
                for brought in ahead.around(cluster, within.clone()) {
                    assert!(within.contains(&brought) && present.insert(brought), "{brought} for {cluster}");
                }
                assert!(present.contains(&cluster));
            }
        }
        faults
    }

    #[test]
    fn a_scan_in_either_direction_takes_few_faults_and_stays_in_its_region() {
        assert_eq!(faults(100..1100, 100..1100), 22);
        assert_eq!(faults((100..1100).rev(), 100..1100), 22);
        assert_eq!(faults((0..1000).map(|step| step * 7 % 1000), 0..1000), 1000);
    }

    #[test]
    fn the_next_restore_is_brought_most_of_what_this_one_needed_early() {
        let first = WorkingSet::default();
        let needed: Vec<u64> = (0..160).map(|step| 5000 - step * 3).collect();
        let mut ahead = ReadAhead::new(first.clone(), LONG);
        needed.iter().for_each(|&cluster| drop(ahead.around(cluster, 0..8192)));
        ReadAhead::new(first.clone(), Duration::ZERO).around(1, 0..8192);

        let mut ahead = ReadAhead::new(first.successor(), LONG);
        let unasked: Vec<_> = std::iter::from_fn(|| ahead.next_unasked()).collect();
        assert_eq!(unasked.len(), 150);
        assert!(unasked.is_sorted_by(|a, b| a > b) && unasked.iter().all(|cluster| needed.contains(cluster)));
    }
}
