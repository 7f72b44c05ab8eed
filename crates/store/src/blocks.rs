//! Sets of blocks on the device, with which space that files share is counted once.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rangemap::RangeSet;

use crate::error::Context;
use crate::extents::{self, Extent};
use crate::{PAGE, Result};

/// What a file takes, shared or not: its data, and the file system's list of its extents.
pub(crate) fn allocated_bytes(file: &File) -> Result<u64> {
    Ok(file.metadata().doing("measure a file")?.blocks() * 512)
}

fn bytes_in(blocks: Range<u128>) -> u64 {
    u64::try_from(blocks.end - blocks.start).unwrap_or(u64::MAX).saturating_mul(PAGE)
}

#[derive(Clone, Default)]
pub(crate) struct BlockSet(RangeSet<u128>);

impl<'a> FromIterator<&'a Extent> for BlockSet {
    fn from_iter<I: IntoIterator<Item = &'a Extent>>(extents: I) -> Self {
        Self(extents.into_iter().filter_map(Extent::blocks).collect())
    }
}

impl BlockSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many of the extent's bytes are in the set.
    pub fn overlap(&self, extent: &Extent) -> u64 {
        let Some(blocks) = extent.blocks() else { return 0 };
        self.0.overlapping(&blocks).map(|it| bytes_in(it.start.max(blocks.start)..it.end.min(blocks.end))).sum()
    }

    /// Returns how many bytes left the set.
    pub fn remove(&mut self, extents: &[Extent]) -> u64 {
        let remove = |extent: &Extent| {
            let bytes = self.overlap(extent);
            extent.blocks().into_iter().filter(|_| bytes > 0).for_each(|blocks| self.0.remove(blocks));
            bytes
        };
        extents.iter().map(remove).sum()
    }

    /// Returns the space that the file takes beyond what was in the set.
    pub fn add_file(&mut self, file: &File) -> Result<u64> {
        let mut known_bytes = 0;
        for extent in extents::list_without_sync(file)? {
            known_bytes += self.overlap(&extent);
            self.0.extend(extent.blocks());
        }
        Ok(allocated_bytes(file)?.saturating_sub(known_bytes))
    }
}
