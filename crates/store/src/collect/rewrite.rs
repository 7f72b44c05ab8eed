//! Replaces partly dead layers by copies without their dead slots.
//!
//! Slots keep their numbers, so no index changes, and a reader may use the old file or the new one.

use std::ops::Range;

use super::dead::Slots;
use crate::catalog::{Sql, count, int};
use crate::files::{BATCH_BYTES, TempFile};
use crate::layer::{Header, Layer};
use crate::node::{NODE_BYTES, checksum};
use crate::{Durability, Error, PAGE, PAGE_SIZE, Result, Store, durable};

/// The dead part of a layer, in thousandths, from which it is rewritten. An eighth bounds both the waste and the bytes
/// copied per byte freed.
const MIN_DEAD_PERMILLE: i64 = 125;

pub(super) fn run(store: &Store, thorough: bool) -> Result<u64> {
    let sql = "SELECT seq FROM layers WHERE dead_bytes > 0 AND dead_bytes * 1000 / file_bytes >= ?
               ORDER BY dead_bytes * 1000 / file_bytes DESC";
    let least = if thorough { 0 } else { MIN_DEAD_PERMILLE };
    let wasteful = store.0.catalog.read(|db| db.all(sql, [least], |row| count(row, 0)))?;
    if wasteful.is_empty() {
        return Ok(0);
    }
    // The records of dead slots must be durable, also those that an earlier collection recorded before it failed.
    store.0.catalog.sync()?;
    let mut sizes = Vec::new();
    for layer in wasteful {
        let slots = store.0.catalog.read(|db| Slots::load(db, layer))?;
        // The copy must not take the last room from running sandboxes.
        match store.check_space(2 * slots.live_bytes()).and_then(|()| rewrite(store, layer, &slots)) {
            Ok(bytes) => sizes.push((layer, Some(int(bytes)))),
            Err(Error::NoSpace(_)) => {}
            Err(error @ Error::Damaged(_)) => {
                tracing::warn!(%error, "a damaged layer is left as it is");
                sizes.push((layer, None));
            }
            Err(error) => return Err(error),
        }
    }
    durable::sync(&store.0.data_folder, &store.0.layout.data)?;
    store.0.catalog.write(Durability::Lazy, |db| {
        let sql = "UPDATE layers SET file_bytes = coalesce(?, file_bytes), dead_bytes = 0 WHERE seq = ?";
        sizes.iter().try_for_each(|(layer, bytes)| db.run(sql, (bytes, int(*layer))).map(drop))
    })?;
    Ok(sizes.iter().filter(|(_, bytes)| bytes.is_some()).count() as u64)
}

/// Copies without verifying: the checksums are in the index, so damage stays as visible as it was.
fn rewrite(store: &Store, number: u64, slots: &Slots) -> Result<u64> {
    let old = store.0.layers.layer(number)?;
    let (pages, nodes) = slots.live();
    let bitmap = slots.bitmap();
    let (tail_bytes, tail_sum) = (bitmap.len() as u64, checksum(&bitmap));
    let header = Header { pages, nodes, rewritten: true, tail_bytes, tail_sum, ..old.header };
    let mut copy = SlotCopier { old: &old, new: store.0.layout.temp_file()?, offset: PAGE, waiting: Vec::new() };
    let first_node = slots.page_slots;
    copy.slots(slots, 0..first_node, PAGE_SIZE, |bit| old.page_at(bit))?;
    copy.slots(slots, first_node..first_node + slots.node_slots, NODE_BYTES, |bit| old.node_at(bit - first_node))?;
    copy.waiting.extend_from_slice(&bitmap);
    copy.flush()?;
    let mut new = copy.new;
    new.write_at(&header.encode(), 0)?;
    new.sync()?;
    new.rename(store.0.layout.layer(number))?;
    new.keep();
    store.0.layers.evict(number);
    Ok(header.file_bytes())
}

struct SlotCopier<'a> {
    old: &'a Layer,
    new: TempFile,
    offset: u64,
    waiting: Vec<u8>,
}

impl SlotCopier<'_> {
    fn slots(&mut self, slots: &Slots, bits: Range<u64>, size: usize, at: impl Fn(u64) -> Result<u64>) -> Result<()> {
        let mut bit = bits.start;
        while bit < bits.end {
            let run = (bit..bits.end).take(BATCH_BYTES / size).take_while(|bit| slots.is_live(*bit)).count();
            if run > 0 {
                let start = self.waiting.len();
                self.waiting.resize(start + run * size, 0);
                self.old.read_at(&mut self.waiting[start..], at(bit)?)?;
            }
            if self.waiting.len() >= BATCH_BYTES {
                self.flush()?;
            }
            bit += run.max(1) as u64;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.new.write_at(&self.waiting, self.offset)?;
        self.offset += self.waiting.len() as u64;
        self.waiting.clear();
        Ok(())
    }
}
