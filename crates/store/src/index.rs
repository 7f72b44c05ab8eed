//! The page index: an immutable radix tree that shares its unchanged nodes with its parent's.
//!
//! Every entry carries the checksum of what it names, so the root in the catalog vouches for all below it. An entry is
//! only ever inherited from the parent, at the same position. Collection depends on that.

use crate::layer::LayerWriter;
use crate::layer_reader::LayerReader;
use crate::node::{Entry, FANOUT, FANOUT_BITS, Index, Node, encode_node};
use crate::{Result, to_usize};

fn within_node(position: u64) -> usize {
    to_usize(position % FANOUT as u64)
}

impl Index {
    /// The entry that names the node at `position` of `level`.
    pub fn find(&self, layers: &LayerReader, level: u32, position: u64) -> Result<Entry> {
        let mut entry = self.root;
        for below in (level..self.top()).rev() {
            if entry.is_zero() {
                break;
            }
            entry = layers.node(entry)?[within_node(position >> (FANOUT_BITS * (below - level)))];
        }
        Ok(entry)
    }

    /// The entries of `pages`. Neighbours share one descent.
    pub fn entries(&self, layers: &LayerReader, pages: impl IntoIterator<Item = u64>) -> Result<Vec<Entry>> {
        let mut last = None;
        let look_up = |page: u64| {
            let position = page >> FANOUT_BITS;
            let leaf = match last.take() {
                Some((at, leaf)) if at == position => leaf,
                _ => layers.node(self.find(layers, 0, position)?)?,
            };
            Ok(last.insert((position, leaf)).1[within_node(page)])
        };
        pages.into_iter().map(look_up).collect()
    }

    /// Calls `visit` with each run of pages that aren't zero, in order, at most `limit` pages at a time.
    pub fn for_each_run(
        &self,
        layers: &LayerReader,
        limit: usize,
        visit: impl FnMut(u64, &[Entry]) -> Result<()>,
    ) -> Result<()> {
        self.for_each_run_after(0, layers, limit, visit)
    }

    /// As [`Self::for_each_run`], but leaves out what is inherited from the snapshot `ancestor`.
    pub fn for_each_run_after(
        &self,
        ancestor: u64,
        layers: &LayerReader,
        limit: usize,
        visit: impl FnMut(u64, &[Entry]) -> Result<()>,
    ) -> Result<()> {
        self.runs(layers, Entry::ZERO, &|ours, _| ours.layer() <= ancestor, limit, visit)
    }

    /// As [`Self::for_each_run`], for the pages that may differ from those of `other`, which has the same size.
    /// Some of them may be zero.
    pub fn for_each_changed_run(
        &self,
        other: &Self,
        layers: &LayerReader,
        limit: usize,
        visit: impl FnMut(u64, &[Entry]) -> Result<()>,
    ) -> Result<()> {
        self.runs(layers, other.root, &|ours, theirs| ours == theirs, limit, visit)
    }

    fn runs(
        &self,
        layers: &LayerReader,
        other_root: Entry,
        skip: &impl Fn(Entry, Entry) -> bool,
        limit: usize,
        mut visit: impl FnMut(u64, &[Entry]) -> Result<()>,
    ) -> Result<()> {
        let (mut first, mut run) = (0, Vec::new());
        walk(layers, skip, [self.root, other_root], self.top(), 0, &mut |page, entry| {
            if !run.is_empty() && (run.len() == limit || page != first + run.len() as u64) {
                visit(first, &run)?;
                run.clear();
            }
            if run.is_empty() {
                first = page;
            }
            run.push(entry);
            Ok(())
        })?;
        if run.is_empty() { Ok(()) } else { visit(first, &run) }
    }
}

/// Descends two indexes side by side, and visits the first one's pages. `skip` gets their entries at each position.
fn walk(
    layers: &LayerReader,
    skip: &impl Fn(Entry, Entry) -> bool,
    nodes: [Entry; 2],
    level: u32,
    position: u64,
    visit: &mut impl FnMut(u64, Entry) -> Result<()>,
) -> Result<()> {
    let (ours, theirs) = (layers.node(nodes[0])?, layers.node(nodes[1])?);
    for (below, (&ours, &theirs)) in (position << FANOUT_BITS..).zip(ours.iter().zip(theirs.iter())) {
        match level {
            _ if skip(ours, theirs) => {}
            0 => visit(below, ours)?,
            _ => walk(layers, skip, [ours, theirs], level - 1, below, visit)?,
        }
    }
    Ok(())
}

/// Makes an index from a base and changes in ascending order, holding one node per level.
pub(crate) struct IndexBuilder<'a> {
    layers: &'a LayerReader,
    index: Index,
    /// For each level: the position of the node that is being changed, if any, and that node.
    open: Vec<(Option<u64>, Node)>,
}

impl<'a> IndexBuilder<'a> {
    pub fn new(layers: &'a LayerReader, base: Index) -> Self {
        Self { layers, index: base, open: vec![(None, [Entry::ZERO; FANOUT]); base.top() as usize + 1] }
    }

    pub fn set(&mut self, page: u64, entry: Entry, out: &mut LayerWriter) -> Result<()> {
        self.node(0, page >> FANOUT_BITS, out)?[within_node(page)] = entry;
        Ok(())
    }

    pub fn finish(mut self, out: &mut LayerWriter) -> Result<Index> {
        for level in 0..self.open.len() {
            self.close(level, out)?;
        }
        Ok(self.index)
    }

    fn node(&mut self, level: usize, position: u64, out: &mut LayerWriter) -> Result<&mut Node> {
        if self.open[level].0 != Some(position) {
            // The old node goes into its parent before the parent moves on.
            self.close(level, out)?;
            let entry = if level + 1 == self.open.len() {
                self.index.root
            } else {
                self.node(level + 1, position >> FANOUT_BITS, out)?[within_node(position)]
            };
            self.open[level] = (Some(position), *self.layers.node(entry)?);
        }
        Ok(&mut self.open[level].1)
    }

    fn close(&mut self, level: usize, out: &mut LayerWriter) -> Result<()> {
        let Some(position) = self.open[level].0.take() else { return Ok(()) };
        let node = self.open[level].1;
        let mut entry = Entry::ZERO;
        if node.iter().any(|entry| !entry.is_zero()) {
            entry = out.add_node(&encode_node(&node))?;
            // The next snapshot will most likely start from this node.
            self.layers.cache_node(entry, node);
        }
        let place = match self.open.get_mut(level + 1) {
            Some((_, parent)) => &mut parent[within_node(position)],
            None => &mut self.index.root,
        };
        // Or a chain would fill the cache with the nodes of snapshots that nobody uses.
        self.layers.evict_node(std::mem::replace(place, entry));
        Ok(())
    }
}
