//! What the next snapshot's history needs of commands whose records are gone.

use std::{collections::BTreeMap, fs, io, path::Path};

use serde::{Deserialize, Serialize};

use crate::history::{self, Entry, Recent};

/// Commands go by their numbers. `counted` is the number of the last one that is in a snapshot's history.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EvictedCommands {
    /// At most [`history::KEPT`].
    latest: BTreeMap<u64, Entry>,
    /// How many came before those, and the highest of their numbers.
    earlier: u64,
    last_earlier: u64,
}

impl EvictedCommands {
    /// Blocks.
    pub fn read_from(path: &Path) -> Self {
        fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    /// Blocks.
    pub fn write_to(&self, path: &Path) -> io::Result<()> {
        let temporary = path.with_extension("new");
        fs::write(&temporary, serde_json::to_vec(self)?)?;
        fs::rename(temporary, path)
    }

    fn earlier_after(&self, counted: u64) -> u64 {
        if self.last_earlier > counted { self.earlier } else { 0 }
    }

    pub fn add(&mut self, number: u64, entry: Entry, counted: u64) {
        self.latest.insert(number, entry);
        self.latest.retain(|&number, _| number > counted);
        if self.latest.len() > history::KEPT
            && let Some((oldest, _)) = self.latest.pop_first()
        {
            (self.earlier, self.last_earlier) = (self.earlier_after(counted) + 1, self.last_earlier.max(oldest));
        }
    }

    /// The commands after `counted`, of which `kept` still have their records, and the number of the last.
    pub fn joined_with(&self, mut kept: BTreeMap<u64, Entry>, counted: u64) -> (Recent, u64) {
        let dropped = self.latest.iter().filter(|(number, _)| **number > counted);
        kept.extend(dropped.map(|(&number, entry)| (number, entry.clone())));
        let last = kept.last_key_value().map_or(counted, |(&number, _)| number);
        (Recent { earlier: self.earlier_after(counted), entries: kept.into_values().collect() }, last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::History;

    fn entry(number: u64) -> Entry {
        Entry { line: number.to_string(), succeeded: true }
    }

    #[test]
    fn dropped_commands_are_counted_once_in_bounded_space_and_across_restarts() {
        let temp = tempfile::tempdir().unwrap();
        let (path, mut history, mut counted) = (temp.path().join("dropped"), History::default(), 0);
        // Each round starts commands up to `last`, of which the newest 10 keep their records, and takes a snapshot.
        for last in [500, 505, 800, 800, 820_u64] {
            let mut dropped = EvictedCommands::read_from(&path);
            (counted.max(10) - 9..=last - 10).for_each(|number| dropped.add(number, entry(number), counted));
            dropped.write_to(&path).unwrap();
            let kept = (last - 9..=last).filter(|&number| number > counted).map(|number| (number, entry(number)));
            let recent;
            (recent, counted) = EvictedCommands::read_from(&path).joined_with(kept.collect(), counted);
            history = history.then(recent);
            assert_eq!((history.total, counted), (last, last));
            assert_eq!(history.after(0), (last - 63..=last).map(|number| number.to_string()).collect::<Vec<_>>());
            assert!(dropped.latest.len() <= history::KEPT);
        }
    }
}
