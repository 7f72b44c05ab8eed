//! Asks the file system where a file's data is.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use crate::error::Context;
use crate::files::TempFile;
use crate::{PAGE, PAGE_SIZE, Result};

/// The first run of pages at or after `page` that is not a hole. Moves the file's offset.
pub(crate) fn next_data(file: &File, page: u64) -> Result<Option<Range<u64>>> {
    let start = match lseek(file, (page * PAGE).cast_signed(), Whence::SeekData) {
        Err(Errno::ENXIO) => return Ok(None),
        result => result.doing("find the data in a sparse file")?,
    };
    let end = lseek(file, start, Whence::SeekHole).doing("find the holes in a sparse file")?;
    Ok(Some(start.cast_unsigned() / PAGE..end.cast_unsigned().div_ceil(PAGE)))
}

/// Whether files in `folder` report their holes to the page. Where they don't, a Diff can't be read: unchanged pages
/// would look like zeros.
pub fn holes_are_exact(folder: &Path) -> Result<bool> {
    let probe = TempFile::create(folder.join(format!(".probe-{:016x}", rand::random::<u64>())))?;
    probe.set_len(2048 * PAGE)?;
    probe.write_at(&[1; PAGE_SIZE], 513 * PAGE)?;
    probe.write_at(&[0; PAGE_SIZE], 515 * PAGE)?;
    let found = [next_data(&probe.file, 0)?, next_data(&probe.file, 514)?, next_data(&probe.file, 516)?];
    Ok(found == [Some(513..514), Some(515..516), None])
}

/// A run of a file's pages.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub pages: Range<u64>,
    /// Address on the device less offset in the file, if that identifies the content.
    pub shift: Option<u64>,
    /// Identifies the block of its first page, if it has been given one. The others follow in order.
    first_block: Option<u128>,
    /// Whether any other file has these blocks.
    pub is_shared: bool,
    /// Reserved, but never written. A clone has a hole here.
    pub is_unwritten: bool,
}

impl Extent {
    /// Data of which only the position in the file is known.
    pub fn at(pages: Range<u64>) -> Self {
        Self { pages, shift: None, first_block: None, is_shared: false, is_unwritten: false }
    }

    pub fn bytes(&self) -> u64 {
        (self.pages.end - self.pages.start) * PAGE
    }

    /// Two files have the same numbers exactly where they share space on the device.
    pub fn blocks(&self) -> Option<Range<u128>> {
        self.first_block.map(|first| first..first + u128::from(self.pages.end - self.pages.start))
    }

    fn of(raw: &RawExtent) -> Self {
        let has = |flag| raw.flags & flag != 0;
        let aligned = raw.logical.is_multiple_of(PAGE) && raw.length.is_multiple_of(PAGE);
        let first_block = match u128::from(raw.physical / PAGE) {
            _ if has(EXTENT_UNKNOWN | EXTENT_NOT_ALIGNED) => None,
            // Compressed pages have no addresses of their own: all report that of their extent.
            address if has(EXTENT_ENCODED) => Some((address + 1) << 64 | u128::from(raw.logical / PAGE)),
            address => Some(address),
        };
        Self {
            pages: raw.logical / PAGE..(raw.logical + raw.length).div_ceil(PAGE),
            shift: (aligned && !has(!EXTENT_PLAIN)).then(|| raw.physical.wrapping_sub(raw.logical)),
            first_block,
            is_shared: has(EXTENT_SHARED),
            is_unwritten: has(EXTENT_UNWRITTEN),
        }
    }
}

const FIEMAP_BATCH: usize = 1024;
const FIEMAP_FLAG_SYNC: u32 = 1;
const EXTENT_LAST: u32 = 1;
const EXTENT_UNKNOWN: u32 = 0x2;
const EXTENT_ENCODED: u32 = 0x8;
const EXTENT_NOT_ALIGNED: u32 = 0x100;
const EXTENT_UNWRITTEN: u32 = 0x800;
const EXTENT_MERGED: u32 = 0x1000;
const EXTENT_SHARED: u32 = 0x2000;
/// With any other flag (delayed, compressed, inline, unwritten) an address says nothing about the content.
const EXTENT_PLAIN: u32 = EXTENT_LAST | EXTENT_MERGED | EXTENT_SHARED;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct RawExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved: [u64; 2],
    flags: u32,
    reserved_too: [u32; 3],
}

#[repr(C)]
struct Fiemap {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    capacity: u32,
    reserved: u32,
    extents: [RawExtent; FIEMAP_BATCH],
}

nix::ioctl_readwrite_bad!(fiemap, nix::request_code_readwrite!(b'f', 11, 32), Fiemap);

/// All of a file's data, in order. Writes out what is still in the page cache.
pub(crate) fn list(file: &File) -> Result<Vec<Extent>> {
    list_with(file, FIEMAP_FLAG_SYNC)
}

/// As [`list`], but pending writes may be missing or have no blocks yet.
pub(crate) fn list_without_sync(file: &File) -> Result<Vec<Extent>> {
    list_with(file, 0)
}

fn list_with(file: &File, flags: u32) -> Result<Vec<Extent>> {
    let mut found = Vec::new();
    let mut map = Fiemap {
        start: 0,
        length: u64::MAX,
        flags,
        mapped: 0,
        capacity: u32::try_from(FIEMAP_BATCH).unwrap_or(0),
        reserved: 0,
        extents: [RawExtent::default(); FIEMAP_BATCH],
    };
    loop {
        // SAFETY: `map` has the kernel's layout, and room for the `capacity` extents that it may write.
        match unsafe { fiemap(file.as_raw_fd(), &raw mut map) } {
            Err(Errno::EOPNOTSUPP | Errno::ENOTTY) => return list_by_seeking(file),
            result => result.doing("list a disk's extents")?,
        };
        let batch = &map.extents[..map.mapped as usize];
        found.extend(batch.iter().map(Extent::of));
        match batch.last() {
            Some(last) if last.flags & EXTENT_LAST == 0 => map.start = last.logical + last.length,
            _ => return Ok(found),
        }
    }
}

fn list_by_seeking(file: &File) -> Result<Vec<Extent>> {
    let mut found: Vec<Extent> = Vec::new();
    while let Some(pages) = next_data(file, found.last().map_or(0, |last| last.pages.end))? {
        found.push(Extent::at(pages));
    }
    Ok(found)
}

/// The runs below page `end` in which two files may differ: all but their common holes and the blocks that they share.
pub(crate) fn differing(mut a: &[Extent], mut b: &[Extent], end: u64) -> Vec<Range<u64>> {
    /// The extent that holds `page`, and the page at which that answer changes.
    fn look<'a>(extents: &mut &'a [Extent], page: u64) -> (Option<&'a Extent>, u64) {
        while extents.first().is_some_and(|first| first.pages.end <= page) {
            *extents = &extents[1..];
        }
        match extents.first() {
            Some(first) if first.pages.start <= page => (Some(first), first.pages.end),
            next => (None, next.map_or(u64::MAX, |next| next.pages.start)),
        }
    }

    let mut runs: Vec<Range<u64>> = Vec::new();
    let mut page = 0;
    while page < end {
        let ((in_a, a_until), (in_b, b_until)) = (look(&mut a, page), look(&mut b, page));
        let until = a_until.min(b_until).min(end);
        let same = match (in_a, in_b) {
            (None, None) => true,
            (Some(a), Some(b)) => a.shift.is_some() && a.shift == b.shift,
            _ => false,
        };
        match runs.last_mut() {
            _ if same => {}
            Some(last) if last.end == page => last.end = until,
            _ => runs.push(page..until),
        }
        page = until;
    }
    runs
}
