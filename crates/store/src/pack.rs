//! Turns changed memory into a layer's pages and a new page index.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::error::Context;
use crate::files::{BATCH_BYTES, BATCH_PAGES, is_zero};
use crate::index::IndexBuilder;
use crate::layer::LayerWriter;
use crate::layer_reader::LayerReader;
use crate::node::{Entry, Index, checksum};
use crate::{PAGE, PAGE_SIZE, Result, extents, to_usize};

/// What became of the pages in a memory file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PackStats {
    pub stored_pages: u64,
    /// Zero now, and not in the parent.
    pub zeroed_pages: u64,
    /// Written, but equal to the parent's.
    pub unchanged_pages: u64,
}

pub(crate) struct Packer<'a> {
    layers: &'a LayerReader,
    base: Index,
    builder: IndexBuilder<'a>,
    /// The pages that wait in `buffer`.
    pages: Vec<u64>,
    buffer: Vec<u8>,
    scratch: Vec<u8>,
    stats: PackStats,
}

impl<'a> Packer<'a> {
    pub fn new(layers: &'a LayerReader, base: Index) -> Self {
        Self {
            layers,
            base,
            builder: IndexBuilder::new(layers, base),
            pages: Vec::with_capacity(BATCH_PAGES),
            buffer: vec![0; BATCH_BYTES],
            scratch: Vec::new(),
            stats: PackStats::default(),
        }
    }

    /// Adds all but the holes of `file`.
    pub fn add_file(&mut self, file: &File, out: &mut LayerWriter) -> Result<()> {
        let mut next = 0;
        while let Some(run) = extents::next_data(file, next)? {
            next = run.end;
            let run = run.start..run.end.min(self.base.pages());
            self.add(run, out, |page, buffer| file.read_exact_at(buffer, page * PAGE).doing("read the memory file"))?;
        }
        Ok(())
    }

    /// Adds a run that lies after all earlier ones. `read` fills a buffer from a given page on.
    pub fn add(
        &mut self,
        mut run: std::ops::Range<u64>,
        out: &mut LayerWriter,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        while !run.is_empty() {
            let waiting = self.pages.len();
            let count = to_usize(run.end - run.start).min(BATCH_PAGES - waiting);
            read(run.start, &mut self.buffer[waiting * PAGE_SIZE..][..count * PAGE_SIZE])?;
            self.pages.extend(run.by_ref().take(count));
            if self.pages.len() == BATCH_PAGES {
                self.flush(out)?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self, out: &mut LayerWriter) -> Result<(Index, PackStats)> {
        self.flush(out)?;
        Ok((self.builder.finish(out)?, self.stats))
    }

    fn flush(&mut self, out: &mut LayerWriter) -> Result<()> {
        let old = self.base.entries(self.layers, self.pages.iter().copied())?;
        let contents = self.buffer.chunks(PAGE_SIZE).take(old.len());
        let sums: Vec<_> = contents.map(|page| (!is_zero(page)).then(|| checksum(page))).collect();
        let unchanged = self.unchanged(&old, &sums);
        let mut stored = 0;
        for (i, &page) in self.pages.iter().enumerate() {
            let entry = match sums[i] {
                _ if unchanged[i] => {
                    self.stats.unchanged_pages += 1;
                    continue;
                }
                None => {
                    self.stats.zeroed_pages += 1;
                    Entry::ZERO
                }
                Some(sum) => {
                    if stored != i {
                        self.buffer.copy_within(i * PAGE_SIZE..(i + 1) * PAGE_SIZE, stored * PAGE_SIZE);
                    }
                    stored += 1;
                    Entry::new(out.number(), out.next_page_slot() + stored as u64 - 1, sum)
                }
            };
            self.builder.set(page, entry, out)?;
        }
        self.stats.stored_pages += stored as u64;
        self.pages.clear();
        out.add_pages(&self.buffer[..stored * PAGE_SIZE])
    }

    /// Equal checksums only nominate a page: xxh3 collisions can be made on purpose, so the bytes decide.
    fn unchanged(&mut self, old: &[Entry], sums: &[Option<u64>]) -> Vec<bool> {
        let mut unchanged: Vec<_> = old.iter().zip(sums).map(|(old, sum)| old.is_zero() && sum.is_none()).collect();
        let alike = old.iter().enumerate().filter(|(i, old)| !old.is_zero() && sums[*i] == Some(old.sum));
        let (places, entries): (Vec<usize>, Vec<Entry>) = alike.unzip();
        if self.scratch.len() < entries.len() * PAGE_SIZE {
            self.scratch = vec![0; BATCH_BYTES];
        }
        // If the parent's pages can't be read, storing ours again is the right thing to do.
        if self.layers.read_unverified(&entries, &mut self.scratch).is_ok() {
            for (i, theirs) in places.into_iter().zip(self.scratch.chunks(PAGE_SIZE)) {
                unchanged[i] = theirs == &self.buffer[i * PAGE_SIZE..][..PAGE_SIZE];
            }
        }
        unchanged
    }
}
