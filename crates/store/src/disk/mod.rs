//! Disks: sparse raw files that share blocks through reflinks, with their checksums in an index like memory's.

mod spares;

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

pub(crate) use self::spares::{Changes, Spares};
use crate::error::Context;
use crate::files::{self, BATCH_BYTES, BATCH_PAGES, TempFile, is_zero};
use crate::index::{Builder, Entry, Index, checksum};
use crate::layer::LayerWriter;
use crate::layers::Layers;
use crate::{Error, PAGE, PAGE_SIZE, Result, extents, to_usize};

const READ_AHEAD_BYTES: i64 = 32 << 20;

nix::ioctl_write_int!(ficlone, 0x94, 9);

/// Creates `to`, with mode 0600, as a clone of `from`. It is not synced. On failure there is no `to`.
pub fn clone_disk(from: &File, to: &Path) -> Result<File> {
    let target = TempFile::create(to.into())?;
    clone_into(from, &target)?;
    let file = target.file.try_clone().at("open", to)?;
    target.keep();
    Ok(file)
}

/// As [`clone_disk`], from a spare where there is one.
pub(crate) fn clone_quickly(spares: &Spares, from: &File, to: &Path) -> Result<File> {
    match spares.take(from) {
        // A link replaces no file, and the spare's own name goes with it.
        Some((spare, _)) if std::fs::hard_link(&spare.path, to).is_ok() => {
            let opened = File::options().read(true).write(true).open(to).at("open", to);
            opened.inspect_err(|_| drop(std::fs::remove_file(to)))
        }
        _ => clone_disk(from, to),
    }
}

/// False if the file system has no reflinks, or the files are on two.
pub(crate) fn reflink(from: &File, to: &TempFile) -> Result<bool> {
    // SAFETY: FICLONE takes a descriptor by value, and both are open.
    match unsafe { ficlone(to.file.as_raw_fd(), from.as_raw_fd().cast_unsigned().into()) } {
        Err(Errno::EOPNOTSUPP | Errno::EXDEV | Errno::ENOTTY | Errno::EINVAL) => Ok(false),
        result => result.at("clone a disk to", &to.path).map(|_| true),
    }
}

pub(crate) fn clone_into(from: &File, to: &TempFile) -> Result<()> {
    if reflink(from, to)? {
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
    layers: &Layers,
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

/// Indexes a disk, reading only what it doesn't share with `parent`. Also returns the bytes of new data.
/// `changed` is where it differs from the parent's, if that is known already.
pub(crate) fn index(
    layers: &Layers,
    disk: &TempFile,
    bytes: u64,
    parent: Option<(&File, Index)>,
    changed: Option<Vec<Range<u64>>>,
    out: &mut LayerWriter,
) -> Result<(Index, u64)> {
    let unlike = |theirs: &[_]| extents::list(&disk.file).map(|ours| extents::differing(&ours, theirs, bytes / PAGE));
    let (base, changed) = match (parent.filter(|(_, index)| index.bytes == bytes), changed) {
        (Some((_, index)), Some(changed)) => (index, changed),
        (Some((file, index)), None) => (index, unlike(&extents::list(file)?)?),
        (None, _) => (Index::zeros(bytes), unlike(&[])?),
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
    let mut builder = Builder::new(layers, base);
    let mut new_bytes = 0;
    compare(layers, (&disk.file, &disk.path), base, changed, |page, sum| {
        new_bytes += sum.map_or(0, |_| PAGE);
        builder.set(page, sum.map_or(Entry::ZERO, |sum| Entry::new(out.number(), 0, sum)), out)
    })?;
    drop_cache(&disk.file);
    Ok((builder.finish(out)?, new_bytes))
}

/// Checks every page that holds data or ought to, except those shared with `sound`: an ancestor's disk and its `seq`.
pub(crate) fn verify(
    layers: &Layers,
    file: &File,
    path: &Path,
    index: Index,
    sound: Option<(&File, u64)>,
) -> Result<()> {
    let len = file.metadata().at("look at", path)?.len();
    if len != index.bytes {
        return Err(Error::Damaged(format!("{} has {len} bytes instead of {}", path.display(), index.bytes)));
    }
    let unshared = |pages| extents::Extent { pages, shift: None };
    let mut expected = Vec::new();
    index.for_each_run_after(sound.map_or(0, |(_, seq)| seq), layers, BATCH_PAGES, |first, entries| {
        expected.push(unshared(first..first + entries.len() as u64));
        Ok(())
    })?;
    let theirs = sound.map_or(Ok(Vec::new()), |(file, _)| extents::list(file))?;
    let found: Vec<_> =
        extents::differing(&extents::list(file)?, &theirs, index.pages()).into_iter().map(unshared).collect();
    let runs = extents::differing(&found, &expected, index.pages());
    let result = compare(layers, (file, path), index, runs, |page, _| {
        Err(Error::Damaged(format!("{} fails its checksum at byte {}", path.display(), page * PAGE)))
    });
    drop_cache(file);
    result
}
