//! Clones of fragmented disks, made ahead of need.
//!
//! A clone costs a transaction for each extent, and a disk gains extents with every snapshot. Listing extents is far
//! cheaper. So a spare clone of any near relative is made equal to the wanted disk, by cloning just the runs in which
//! the two differ. Which spare is near is only guessed; what differs is always asked of the file system.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use parking_lot::Mutex;

use crate::error::Context;
use crate::extents::{self, Extent};
use crate::files::{self, Layout, TempFile};
use crate::{PAGE, Result};

/// With fewer extents than this, a plain clone is about as quick.
const MIN_EXTENTS: usize = if cfg!(test) { 4 } else { 128 };
/// Beyond this many, the oldest go.
const MAX_SPARES: usize = 64;
const SAMPLES: usize = 32;

nix::ioctl_write_ptr!(clone_range, 0x94, 13, libc::file_clone_range);

#[derive(Default)]
pub(crate) struct Spares(Mutex<VecDeque<Spare>>);

struct Spare {
    /// The snapshot that it was cloned from.
    seq: u64,
    file: TempFile,
    bytes: u64,
    /// Some of its extents, evenly spread.
    samples: Vec<Extent>,
}

/// The extents of a clone, and those of the disk of the snapshot `since`.
pub(crate) struct ExtentLists {
    pub since: u64,
    pub ours: Vec<Extent>,
    pub theirs: Vec<Extent>,
}

impl Spare {
    fn samples_in(&self, list: &[Extent]) -> usize {
        let shared = |sample: &&Extent| {
            let at = list.get(list.partition_point(|extent| extent.pages.end <= sample.pages.start));
            at.is_some_and(|extent| extent.pages.start <= sample.pages.start && extent.shift == sample.shift)
        };
        self.samples.iter().filter(shared).count()
    }
}

impl Spares {
    /// Makes a spare of a snapshot's disk, which has `bytes`, if that is fragmented and has none.
    pub fn prepare(&self, layout: &Layout, seq: u64, bytes: u64) -> Result<()> {
        if self.has(seq) {
            return Ok(());
        }
        let disk = files::open_stored(&layout.disk(seq))?;
        let list = extents::list(&disk)?;
        if list.len() < MIN_EXTENTS {
            return Ok(());
        }
        let file = layout.temp_file()?;
        if files::reflink(&disk, &file)? {
            let samples = list.iter().step_by(list.len().div_ceil(SAMPLES)).cloned().collect();
            self.add(Spare { seq, file, bytes, samples });
        }
        Ok(())
    }

    /// A clone of `from`, which nothing may write to meanwhile. `None` if a plain clone is quicker.
    pub fn take(&self, from: &File) -> Option<(TempFile, ExtentLists)> {
        self.patch_nearest(from).unwrap_or_else(|error| {
            tracing::warn!(%error, "could not use a spare disk");
            None
        })
    }

    fn patch_nearest(&self, from: &File) -> Result<Option<(TempFile, ExtentLists)>> {
        if self.0.lock().is_empty() {
            return Ok(None);
        }
        let (bytes, wanted) = (from.metadata().doing("look at a disk")?.len(), extents::list(from)?);
        let Some(spare) = self.remove_nearest(bytes, &wanted) else { return Ok(None) };
        let theirs = extents::list(&spare.file.file)?;
        let runs = extents::differing(&wanted, &theirs, bytes / PAGE);
        // A run costs about as much as two extents of a plain clone.
        if 2 * runs.len() > wanted.len() {
            return Ok(None);
        }
        runs.into_iter().try_for_each(|run| clone_run(from, &spare.file, run))?;
        Ok(Some((spare.file, ExtentLists { since: spare.seq, ours: wanted, theirs })))
    }

    fn remove_nearest(&self, bytes: u64, wanted: &[Extent]) -> Option<Spare> {
        let mut spares = self.0.lock();
        let fitting = spares.iter().enumerate().filter(|(_, spare)| spare.bytes == bytes);
        let (shared, nearest) = fitting.map(|(i, spare)| (spare.samples_in(wanted), i)).max()?;
        let near = wanted.len() >= MIN_EXTENTS && 2 * shared > spares[nearest].samples.len();
        near.then(|| spares.remove(nearest))?
    }

    /// For a snapshot that is being freed, whose blocks its spare would keep.
    pub fn evict(&self, seq: u64) {
        let mut spares = self.0.lock();
        let gone: VecDeque<_>;
        (gone, *spares) = spares.drain(..).partition(|spare| spare.seq == seq);
        // Removing a file is too slow to do under the lock.
        drop(spares);
        drop(gone);
    }

    pub fn clear(&self) {
        let gone = std::mem::take(&mut *self.0.lock());
        drop(gone);
    }

    fn has(&self, seq: u64) -> bool {
        self.0.lock().iter().any(|spare| spare.seq == seq)
    }

    fn add(&self, spare: Spare) {
        let mut spares = self.0.lock();
        spares.push_back(spare);
        let oldest = if spares.len() > MAX_SPARES { spares.pop_front() } else { None };
        drop(spares);
        drop(oldest);
    }
}

/// A hole in `from` becomes one in `to`.
fn clone_run(from: &File, to: &TempFile, pages: Range<u64>) -> Result<()> {
    let (offset, src_length) = (pages.start * PAGE, (pages.end - pages.start) * PAGE);
    let range =
        libc::file_clone_range { src_fd: from.as_raw_fd().into(), src_offset: offset, src_length, dest_offset: offset };
    // SAFETY: both descriptors are open, and `range` outlives the call.
    unsafe { clone_range(to.file.as_raw_fd(), &raw const range) }.at("clone part of a disk to", &to.path).map(drop)
}
