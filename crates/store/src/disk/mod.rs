//! Disks: sparse raw files that share blocks through reflinks, with their checksums in an index like memory's.

mod spares;

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

pub(crate) use self::spares::{ExtentLists, Spares};
use crate::blocks::{BlockSet, allocated_bytes};
use crate::error::Context;
use crate::extents::Extent;
use crate::files::{self, BATCH_BYTES, BATCH_PAGES, TempFile, is_zero};
use crate::index::IndexBuilder;
use crate::layer::LayerWriter;
use crate::layer_reader::LayerReader;
use crate::node::{Entry, Index, checksum};
use crate::{Error, PAGE, PAGE_SIZE, Result, extents, to_usize};

const READ_AHEAD_BYTES: i64 = 32 << 20;

/// Creates `to`, with mode 0600, as a clone of `from`. It is not synced. On failure there is no `to`.
pub fn clone_disk(from: &File, to: &Path) -> Result<File> {
    let target = TempFile::create(to.into())?;
    clone_into(from, &target)?;
    let file = target.file.try_clone().at("open", to)?;
    target.keep();
    Ok(file)
}

/// As [`clone_disk`], from a spare where there is one.
pub(crate) fn clone_from_spare(spares: &Spares, from: &File, to: &Path) -> Result<File> {
    match spares.take(from) {
        // A link replaces no file, and the spare's own name goes with it.
        Some((spare, _)) if std::fs::hard_link(&spare.path, to).is_ok() => {
            let opened = File::options().read(true).write(true).open(to).at("open", to);
            opened.inspect_err(|_| drop(std::fs::remove_file(to)))
        }
        _ => clone_disk(from, to),
    }
}

pub(crate) fn clone_into(from: &File, to: &TempFile) -> Result<()> {
    if files::reflink(from, to)? {
        return Ok(());
    }
    let len = from.metadata().doing("look at a disk")?.len();
    to.set_len(len)?;
    let mut buffer = vec![0; BATCH_BYTES];
    let mut next = 0;
    while let Some(run) = extents::next_data(from, next)? {
        next = run.end;
        for batch in batches(run) {
            let offset = batch.start * PAGE;
            let bytes = &mut buffer[..to_usize((batch.end * PAGE).min(len).saturating_sub(offset))];
            std::os::unix::fs::FileExt::read_exact_at(from, bytes, offset).doing("read a disk")?;
            to.write_at(bytes, offset)?;
        }
    }
    Ok(())
}

fn batches(run: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    run.clone().step_by(BATCH_PAGES).map(move |start| start..run.end.min(start + BATCH_PAGES as u64))
}

/// Calls `visit` with each page of `runs` whose checksum is not the one in `index`. `None` stands for zeros.
fn compare(
    layers: &LayerReader,
    (file, path): (&File, &Path),
    index: Index,
    runs: Vec<Range<u64>>,
    mut visit: impl FnMut(u64, Option<u64>) -> Result<()>,
) -> Result<()> {
    let mut buffer = Vec::new();
    for batch in runs.into_iter().flat_map(batches) {
        let len = to_usize(batch.end - batch.start) * PAGE_SIZE;
        if buffer.len() < len {
            buffer = vec![0; len];
        }
        files::read_stored(file, &mut buffer[..len], batch.start * PAGE, path)?;
        let entries = index.entries(layers, batch.clone())?;
        for ((page, bytes), entry) in batch.zip(buffer.chunks(PAGE_SIZE)).zip(entries) {
            let sum = (!is_zero(bytes)).then(|| checksum(bytes));
            if sum != (!entry.is_zero()).then_some(entry.sum) {
                visit(page, sum)?;
            }
        }
    }
    Ok(())
}

/// Nobody reads a snapshot's disk through the page cache again: clones have their own.
fn drop_cache(file: &File) {
    let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}

/// The space that a snapshot's disk takes.
#[derive(Clone, Copy)]
pub(crate) struct DiskUse {
    /// The blocks that it doesn't share with its parent's, whatever they hold.
    pub added_bytes: u64,
    /// Those that it shares.
    pub inherited_bytes: u64,
    /// Both, and the file system's list of its extents.
    pub allocated_bytes: u64,
}

impl DiskUse {
    /// `differing` is where the two lists differ. Most extents lie outside it, and are not looked up.
    fn of(file: &File, ours: &[Extent], theirs: &[Extent], differing: &[Range<u64>]) -> Result<Self> {
        let differs = |extent: &&Extent| {
            let next = differing.get(differing.partition_point(|run| run.end <= extent.pages.start));
            next.is_some_and(|run| run.start < extent.pages.end)
        };
        let written = || ours.iter().filter(|extent| !extent.is_unwritten);
        let mut candidates: BlockSet = written().filter(differs).collect();
        let added_bytes = written().filter(differs).map(Extent::bytes).sum::<u64>() - candidates.remove(theirs);
        let inherited_bytes = written().map(Extent::bytes).sum::<u64>() - added_bytes;
        Ok(Self { added_bytes, inherited_bytes, allocated_bytes: allocated_bytes(file)? })
    }
}

/// Indexes and measures a disk, reading only what it doesn't share with `parent`. `known` saves listing both disks.
pub(crate) fn index(
    layers: &LayerReader,
    disk: &TempFile,
    bytes: u64,
    parent: Option<(&File, Index)>,
    known: Option<ExtentLists>,
    out: &mut LayerWriter,
) -> Result<(Index, DiskUse)> {
    let (ours, theirs) = match (parent, known) {
        (Some(_), Some(ExtentLists { ours, theirs, .. })) => (ours, theirs),
        (Some((file, _)), None) => (extents::list(&disk.file)?, extents::list(file)?),
        (None, _) => (extents::list(&disk.file)?, Vec::new()),
    };
    let differing = extents::differing(&ours, &theirs, bytes / PAGE);
    let disk_use = DiskUse::of(&disk.file, &ours, &theirs, &differing)?;
    let (base, changed) = match parent.filter(|(_, index)| index.bytes == bytes) {
        Some((_, index)) => (index, differing),
        None => (Index::zeros(bytes), extents::differing(&ours, &[], bytes / PAGE)),
    };
    // Read-ahead would fetch shared blocks, which are not wanted.
    let _ = posix_fadvise(&disk.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
    // A clone has no page cache. Asked for all at once, its runs are read side by side.
    let mut asked_bytes = 0;
    for batch in changed.iter().cloned().flat_map(batches) {
        let [offset, len] = [batch.start, batch.end - batch.start].map(|pages| (pages * PAGE).cast_signed());
        let _ = posix_fadvise(&disk.file, offset, len, PosixFadviseAdvice::POSIX_FADV_WILLNEED);
        asked_bytes += len;
        if asked_bytes >= READ_AHEAD_BYTES {
            break;
        }
    }
    let mut builder = IndexBuilder::new(layers, base);
    compare(layers, (&disk.file, &disk.path), base, changed, |page, sum| {
        builder.set(page, sum.map_or(Entry::ZERO, |sum| Entry::new(out.number(), 0, sum)), out)
    })?;
    drop_cache(&disk.file);
    Ok((builder.finish(out)?, disk_use))
}

/// Checks every page that holds data or ought to, except those shared with `intact`: an ancestor's disk and its `seq`.
pub(crate) fn verify(
    layers: &LayerReader,
    file: &File,
    path: &Path,
    index: Index,
    intact: Option<(&File, u64)>,
) -> Result<()> {
    let len = file.metadata().at("look at", path)?.len();
    if len != index.bytes {
        return Err(Error::Damaged(format!("{} has {len} bytes instead of {}", path.display(), index.bytes)));
    }
    let mut expected = Vec::new();
    index.for_each_run_after(intact.map_or(0, |(_, seq)| seq), layers, BATCH_PAGES, |first, entries| {
        expected.push(Extent::at(first..first + entries.len() as u64));
        Ok(())
    })?;
    let theirs = intact.map_or(Ok(Vec::new()), |(file, _)| extents::list(file))?;
    let found: Vec<_> =
        extents::differing(&extents::list(file)?, &theirs, index.pages()).into_iter().map(Extent::at).collect();
    let runs = extents::differing(&found, &expected, index.pages());
    let result = compare(layers, (file, path), index, runs, |page, _| {
        Err(Error::Damaged(format!("{} fails its checksum at byte {}", path.display(), page * PAGE)))
    });
    drop_cache(file);
    result
}
