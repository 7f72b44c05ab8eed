//! What the page index is made of: entries, nodes of them, and a root.

use xxhash_rust::xxh3::xxh3_64;

use crate::PAGE;

pub(crate) const FANOUT_BITS: u32 = 6;
pub(crate) const FANOUT: usize = 1 << FANOUT_BITS;
const ENTRY_BYTES: usize = 16;
pub(crate) const NODE_BYTES: usize = FANOUT * ENTRY_BYTES;
const SLOT_BITS: u32 = 28;

/// Names a page or a node. In a disk's index the leaves hold only checksums, and their slots are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    /// The layer, then the slot.
    pub place: u64,
    pub sum: u64,
}

impl Entry {
    /// Zeros, however many pages it covers. Layers are numbered from 1.
    pub const ZERO: Self = Self { place: 0, sum: 0 };

    pub fn new(layer: u64, slot: u64, sum: u64) -> Self {
        Self { place: layer << SLOT_BITS | slot, sum }
    }

    pub fn is_zero(self) -> bool {
        self.place == 0
    }

    pub fn layer(self) -> u64 {
        self.place >> SLOT_BITS
    }

    pub fn slot(self) -> u64 {
        self.place & ((1 << SLOT_BITS) - 1)
    }
}

pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

pub(crate) type Node = [Entry; FANOUT];

pub(crate) fn encode_node(node: &Node) -> [u8; NODE_BYTES] {
    let mut bytes = [0; NODE_BYTES];
    for (words, entry) in bytes.as_chunks_mut::<8>().0.chunks_mut(2).zip(node) {
        words[0] = entry.place.to_le_bytes();
        words[1] = entry.sum.to_le_bytes();
    }
    bytes
}

pub(crate) fn decode_node(bytes: &[u8; NODE_BYTES]) -> Node {
    let words = bytes.as_chunks::<8>().0;
    std::array::from_fn(|i| Entry {
        place: u64::from_le_bytes(words[2 * i]),
        sum: u64::from_le_bytes(words[2 * i + 1]),
    })
}

/// Level 0 holds the leaves. The node at `position` of a level is the parent of those from `position * FANOUT` below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Index {
    pub bytes: u64,
    pub root: Entry,
}

impl Index {
    pub fn zeros(bytes: u64) -> Self {
        Self { bytes, root: Entry::ZERO }
    }

    pub fn pages(&self) -> u64 {
        self.bytes / PAGE
    }

    /// The level of the root.
    pub fn top(&self) -> u32 {
        self.pages().saturating_sub(1).checked_ilog2().map_or(0, |bits| bits / FANOUT_BITS)
    }
}
