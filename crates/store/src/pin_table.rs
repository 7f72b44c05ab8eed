//! Which snapshots are pinned, and which are being collected. None is both.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct PinTable(Mutex<State>);

#[derive(Default)]
struct State {
    pins: HashMap<u64, usize>,
    collecting: HashSet<u64>,
}

impl PinTable {
    /// Returns how many pins the snapshot has now, or `None` if it is being collected.
    pub fn pin(&self, seq: u64) -> Option<usize> {
        let mut state = self.0.lock();
        if state.collecting.contains(&seq) {
            return None;
        }
        let pins = state.pins.entry(seq).or_default();
        *pins += 1;
        Some(*pins)
    }

    pub fn unpin(&self, seq: u64) {
        let mut state = self.0.lock();
        match state.pins.get_mut(&seq) {
            Some(pins) if *pins > 1 => *pins -= 1,
            _ => drop(state.pins.remove(&seq)),
        }
    }

    pub fn is_pinned(&self, seq: u64) -> bool {
        self.0.lock().pins.contains_key(&seq)
    }

    pub fn is_being_collected(&self, seq: u64) -> bool {
        self.0.lock().collecting.contains(&seq)
    }

    /// Keeps new pins off a snapshot, unless it has one.
    pub fn lock_for_collection(&self, seq: u64) -> Option<CollectionLock<'_>> {
        let mut state = self.0.lock();
        (!state.pins.contains_key(&seq) && state.collecting.insert(seq)).then(|| CollectionLock(self, seq))
    }
}

pub(crate) struct CollectionLock<'a>(&'a PinTable, u64);

impl Drop for CollectionLock<'_> {
    fn drop(&mut self) {
        self.0.0.lock().collecting.remove(&self.1);
    }
}
