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
use crate::files::{self, TempFile};
use crate::{PAGE, Pin, Result};

/// With fewer extents than this, a plain clone is about as quick.
const WORTH_A_SPARE: usize = if cfg!(test) { 4 } else { 128 };
/// Beyond this many, the oldest go.
const KEPT: usize = 64;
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

/// The runs of pages outside which a clone equals the disk of the snapshot `since`.
pub(crate) struct Changes {
    pub since: u64,
    pub runs: Vec<Range<u64>>,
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
    /// A clone of `from`, which nothing may write to meanwhile. `None` if a plain clone is quicker.
    pub fn take(&self, from: &File) -> Option<(TempFile, Changes)> {
        self.patch_nearest(from).unwrap_or_else(|error| {
            tracing::warn!(%error, "could not use a spare disk");
            None
        })
    }

    fn patch_nearest(&self, from: &File) -> Result<Option<(TempFile, Changes)>> {
        if self.0.lock().is_empty() {
            return Ok(None);
        }
        let (bytes, wanted) = (from.metadata().doing("look at a disk")?.len(), extents::list(from)?);
        let Some(spare) = self.remove_nearest(bytes, &wanted) else { return Ok(None) };
        let runs = extents::differing(&wanted, &extents::list(&spare.file.file)?, bytes / PAGE);
        // A run costs about as much as two extents of a plain clone.
        if 2 * runs.len() > wanted.len() {
            return Ok(None);
        }
        runs.iter().cloned().try_for_each(|run| clone_run(from, &spare.file, run))?;
        Ok(Some((spare.file, Changes { since: spare.seq, runs })))
    }

    fn remove_nearest(&self, bytes: u64, wanted: &[Extent]) -> Option<Spare> {
        let mut spares = self.0.lock();
        let fitting = spares.iter().enumerate().filter(|(_, spare)| spare.bytes == bytes);
        let (shared, nearest) = fitting.map(|(i, spare)| (spare.samples_in(wanted), i)).max()?;
        let near = wanted.len() >= WORTH_A_SPARE && 2 * shared > spares[nearest].samples.len();
        near.then(|| spares.remove(nearest))?
    }

    /// For a snapshot that is being freed, whose blocks its spare would keep.
    pub fn forget(&self, seq: u64) {
        let mut spares = self.0.lock();
        let gone: VecDeque<_>;
        (gone, *spares) = spares.drain(..).partition(|spare| spare.seq == seq);
        // Removing a file is too slow to do under the lock.
        drop(spares);
        drop(gone);
    }

    fn has(&self, seq: u64) -> bool {
        self.0.lock().iter().any(|spare| spare.seq == seq)
    }

    fn add(&self, spare: Spare) {
        let mut spares = self.0.lock();
        spares.push_back(spare);
        let oldest = if spares.len() > KEPT { spares.pop_front() } else { None };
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

impl Pin {
    /// If the disk is fragmented, does the slow part of the next clone of it or of a near relative: a sandbox's next
    /// snapshot or rollback. Call it after each of those, when nobody is waiting.
    pub fn prepare_clone(&self) -> Result<()> {
        let store = &self.store().0;
        if store.spares.has(self.seq()) {
            return Ok(());
        }
        let disk = files::open_stored(&self.disk_path())?;
        let list = extents::list(&disk)?;
        if list.len() < WORTH_A_SPARE {
            return Ok(());
        }
        let file = store.layout.temp_file()?;
        if super::reflink(&disk, &file)? {
            let samples = list.iter().step_by(list.len().div_ceil(SAMPLES)).cloned().collect();
            store.spares.add(Spare { seq: self.seq(), file, bytes: self.disk_len(), samples });
        }
        Ok(())
    }
}
