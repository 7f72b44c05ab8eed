//! Finds the slots that die with one snapshot, by looking only at its neighbours.
//!
//! An entry is only ever inherited from the parent, at the same position. So the snapshots that share an entry form a
//! connected part of the tree, and if any other still has it, then one of these does:
//!
//! - the nearest ancestor with a row, exactly when the entry's layer is no younger than that ancestor;
//! - a child;
//! - if the entry comes from a collected ancestor in between, a sibling that also descends from it (the same `branch`).

use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;

use fixedbitset::FixedBitSet;
use rusqlite::{Connection, Row};

use crate::catalog::{RowResult, Sql, count, int};
use crate::node::{Entry, FANOUT, Index, NODE_BYTES, Node};
use crate::{Error, PAGE, Result, Store, to_usize};

/// Which of a layer's slots are in use.
pub(super) struct Slots {
    pub page_slots: u64,
    pub node_slots: u64,
    file_bytes: u64,
    /// A bit per slot, pages first.
    bits: FixedBitSet,
}

impl Slots {
    pub fn load(db: &Connection, layer: u64) -> Result<Self> {
        let sql = "SELECT page_slots, node_slots, file_bytes, live FROM layers WHERE seq = ?";
        let row = db.one(sql, [int(layer)], |row| Ok((count(row, 0)?, count(row, 1)?, count(row, 2)?, row.get(3)?)))?;
        let (page_slots, node_slots, file_bytes, bits): (_, _, _, Option<Vec<u8>>) =
            row.ok_or_else(|| Error::Damaged(format!("the catalog lacks layer {layer}")))?;
        let total = to_usize(page_slots + node_slots);
        let bits = match bits {
            Some(bytes) => FixedBitSet::with_capacity_and_blocks(
                total,
                bytes.as_chunks().0.iter().copied().map(usize::from_le_bytes),
            ),
            None => {
                let mut all = FixedBitSet::with_capacity(total);
                all.insert_range(..);
                all
            }
        };
        Ok(Self { page_slots, node_slots, file_bytes, bits })
    }

    /// As the catalog and a rewritten layer hold them: in whole 64-bit words.
    pub fn bitmap(&self) -> Vec<u8> {
        self.bits.as_slice().iter().copied().flat_map(usize::to_le_bytes).collect()
    }

    pub fn is_live(&self, bit: u64) -> bool {
        self.bits.contains(to_usize(bit))
    }

    fn mark_dead(&mut self, bit: u64) {
        if self.is_live(bit) {
            self.bits.remove(to_usize(bit));
        }
    }

    /// The pages and the nodes that are in use.
    pub fn live(&self) -> (u64, u64) {
        let first_node = to_usize(self.page_slots);
        (self.bits.count_ones(..first_node) as u64, self.bits.count_ones(first_node..) as u64)
    }

    /// The size of the layer once rewritten.
    pub fn live_bytes(&self) -> u64 {
        let (pages, nodes) = self.live();
        PAGE + pages * PAGE + nodes * NODE_BYTES as u64 + size_of_val(self.bits.as_slice()) as u64
    }

    /// Updates the layer's row, or removes it and returns false if no slot is left.
    pub fn save(&self, db: &Connection, layer: u64) -> Result<bool> {
        if self.bits.is_clear() {
            return db.run("DELETE FROM layers WHERE seq = ?", [int(layer)]).map(|_| false);
        }
        let dead_bytes = int(self.file_bytes.saturating_sub(self.live_bytes()));
        db.run("UPDATE layers SET live = ?, dead_bytes = ? WHERE seq = ?", (self.bitmap(), dead_bytes, int(layer)))?;
        Ok(true)
    }
}

pub(super) enum DeadSlots {
    /// Every layer of the tree goes, even slots that damage has kept from being counted as dead.
    WholeTree,
    /// What is left of each layer that loses something.
    Remaining(HashMap<u64, Slots>),
}

/// A snapshot's indexes, in the order of [`MEMORY`] and [`DISK`].
type Indexes = [Index; 2];
const MEMORY: usize = 0;
const DISK: usize = 1;

fn indexes(row: &Row) -> RowResult<Indexes> {
    Ok([row.get(0)?, row.get(1)?])
}

/// The snapshot must be locked for collection. Its neighbours then stay as they are, since only collection removes rows.
pub(super) fn find(store: &Store, seq: u64) -> Result<DeadSlots> {
    let (own, mut search) = store.0.catalog.read(|db| {
        let sql = "SELECT memory_index, disk_index, coalesce(stored_on, 0), branch FROM snapshots WHERE seq = ?";
        let row = db.one(sql, [int(seq)], |row| Ok((indexes(row)?, count(row, 2)?, count(row, 3)?)))?;
        let (own, ancestor, branch) = row.ok_or_else(|| Error::not_found("snapshot number", seq))?;
        let children =
            db.all("SELECT memory_index, disk_index FROM snapshots WHERE stored_on = ?", [int(seq)], indexes)?;
        let layers = HashMap::from([(seq, Slots::load(db, seq)?)]);
        let unread_siblings = (branch != seq).then_some(0);
        Ok((own, Search { store, seq, ancestor, branch, children, siblings: Vec::new(), unread_siblings, layers }))
    })?;
    if search.children.is_empty() {
        if search.ancestor == 0 && search.sibling(0)?.is_none() {
            return Ok(DeadSlots::WholeTree);
        }
        search.slots(seq)?.bits.clear();
        if search.branch == seq {
            return Ok(DeadSlots::Remaining(search.layers));
        }
    }
    for kind in [MEMORY, DISK] {
        let root = own[kind].root;
        let same_root = |other: &Indexes| Ok(u64::from(other[kind].root == root));
        if search.unshared(&[root], same_root)? != 0 {
            search.descend(kind, own[kind], root, own[kind].top(), 0)?;
        }
    }
    Ok(DeadSlots::Remaining(search.layers))
}

struct Search<'a> {
    store: &'a Store,
    seq: u64,
    /// The nearest that has a row, or 0.
    ancestor: u64,
    branch: u64,
    children: Vec<Indexes>,
    /// Read as needed: there may be thousands, and the first usually settles the matter.
    siblings: Vec<Indexes>,
    /// The `seq` after which more may follow.
    unread_siblings: Option<u64>,
    layers: HashMap<u64, Slots>,
}

impl Search<'_> {
    fn sibling(&mut self, i: usize) -> Result<Option<Indexes>> {
        if i == self.siblings.len()
            && let Some(after) = self.unread_siblings
        {
            let sql = "SELECT memory_index, disk_index, seq FROM snapshots
                       WHERE branch = ? AND branch != seq AND seq != ? AND seq > ? ORDER BY seq LIMIT ?";
            let values = [self.branch, self.seq, after, i as u64 + 2].map(int);
            let more =
                self.store.0.catalog.read(|db| db.all(sql, values, |row| Ok((indexes(row)?, count(row, 2)?))))?;
            self.unread_siblings = more.last().map(|(_, seq)| *seq);
            self.siblings.extend(more.into_iter().map(|(indexes, _)| indexes));
        }
        Ok(self.siblings.get(i).copied())
    }

    fn slots(&mut self, layer: u64) -> Result<&mut Slots> {
        Ok(match self.layers.entry(layer) {
            MapEntry::Occupied(known) => known.into_mut(),
            MapEntry::Vacant(new) => new.insert(self.store.0.catalog.read(|db| Slots::load(db, layer))?),
        })
    }

    /// A bit for each of `entries` that no other snapshot has. `shared` gives the bits of those that one other has.
    fn unshared(&mut self, entries: &[Entry], shared: impl Fn(&Indexes) -> Result<u64>) -> Result<u64> {
        let mut unshared = mask(entries.iter().map(|entry| entry.layer() > self.ancestor));
        for child in &self.children {
            if unshared == 0 {
                break;
            }
            unshared &= !shared(child)?;
        }
        let inherited = mask(entries.iter().map(|entry| entry.layer() != self.seq));
        let mut next = 0;
        while unshared & inherited != 0
            && let Some(sibling) = self.sibling(next)?
        {
            unshared &= !(shared(&sibling)? & inherited);
            next += 1;
        }
        Ok(unshared)
    }

    /// Marks as dead a node that nobody else has, and whatever below it nobody else has. Where damage hides the
    /// answer, slots stay: wasted space is better than harm to another snapshot.
    fn descend(&mut self, kind: usize, index: Index, entry: Entry, level: u32, position: u64) -> Result<()> {
        let slots = self.slots(entry.layer())?;
        slots.mark_dead(slots.page_slots + entry.slot());
        if level == 0 && kind == DISK {
            return Ok(());
        }
        let layers = &self.store.0.layers;
        let node: Node = match layers.node(entry) {
            Err(Error::Damaged(_)) => return Ok(()),
            node => *node?,
        };
        let shared = |other: &Indexes| {
            if other[kind].bytes != index.bytes {
                return Ok(0);
            }
            match other[kind].find(layers, level, position).and_then(|theirs| layers.node(theirs)) {
                Ok(theirs) => Ok(mask(node.iter().zip(theirs.iter()).map(|(ours, theirs)| ours == theirs))),
                Err(Error::Damaged(_)) => Ok(u64::MAX),
                Err(error) => Err(error),
            }
        };
        let dead = self.unshared(&node, shared)?;
        for (i, &below) in (0..).zip(&node).filter(|(i, _)| dead >> i & 1 == 1) {
            match level {
                0 => self.slots(below.layer())?.mark_dead(below.slot()),
                _ => self.descend(kind, index, below, level - 1, position * FANOUT as u64 + i)?,
            }
        }
        Ok(())
    }
}

fn mask(bits: impl Iterator<Item = bool>) -> u64 {
    bits.enumerate().fold(0, |mask, (i, bit)| mask | u64::from(bit) << i)
}
