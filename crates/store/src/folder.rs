//! Memory that comes as a folder of files, in which a page can be anywhere: CRIU's images.
//!
//! The files' pages are kept in the same index as a VM's memory, but found by their content. A page that the parent has
//! keeps its position, wherever it now lies in the files, and a new page takes a free position. An artifact lists each
//! file's positions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use parking_lot::Mutex;

use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::files::{BATCH_BYTES, BATCH_PAGES, is_zero};
use crate::index::IndexBuilder;
use crate::layer::LayerWriter;
use crate::layer_reader::LayerReader;
use crate::node::{Entry, Index, checksum};
use crate::{Error, PAGE, PAGE_SIZE, PackStats, Pin, Result, artifacts, extents, limits, to_usize};

/// The artifact that holds the [`Listing`], as compressed JSON.
pub(crate) const LISTING: &str = "memory-files";
const MAX_LISTING_BYTES: u64 = 256 << 20;

/// A file of this size is written by several threads. More than a few would only wait for its lock.
const PARALLEL_BYTES: u64 = 4 << 20;
const MAX_THREADS: usize = 4;

type Listing = BTreeMap<String, ListedFile>;

#[derive(Serialize, Deserialize)]
struct ListedFile {
    bytes: u64,
    /// What no run covers is zero.
    runs: Vec<Run>,
}

/// A page of the file, how many pages follow from it on, the first one's position in the index, and the step from one
/// position to the next: 1, or 0 for a page that is repeated.
#[derive(Serialize, Deserialize)]
struct Run(u64, u64, u64, u64);

/// Where a page of a file is stored.
#[derive(Clone, Copy)]
enum Place {
    /// At this position, by the parent.
    Kept(u64),
    /// As the new layer's page of this number.
    New(usize),
}

struct FolderPacker<'a> {
    layers: &'a LayerReader,
    out: &'a mut LayerWriter,
    /// The parent's pages, by checksum.
    inherited: HashMap<u64, (u64, Entry)>,
    kept: HashSet<u64>,
    added: Vec<Entry>,
    added_by_sum: HashMap<u64, usize>,
    theirs: Vec<u8>,
}

impl FolderPacker<'_> {
    /// `None` is a page of zeros. Equal checksums only nominate a page, as in a VM's memory: the bytes decide.
    fn add(&mut self, pages: &[u8]) -> Result<Vec<Option<Place>>> {
        let sums: Vec<_> = pages.chunks(PAGE_SIZE).map(|page| (!is_zero(page)).then(|| checksum(page))).collect();
        let alike: Vec<_> = sums.iter().map(|sum| self.inherited.get(sum.as_ref()?).copied()).collect();
        let entries: Vec<_> = alike.iter().flatten().map(|(_, entry)| *entry).collect();
        // If the parent's pages can't be read, storing ours again is the right thing to do.
        let is_readable = self.layers.read_unverified(&entries, &mut self.theirs).is_ok();
        let (mut theirs, mut places) = (self.theirs.chunks(PAGE_SIZE), Vec::new());
        let (first_new, mut new, mut earlier) = (self.added.len(), Vec::new(), [0; PAGE_SIZE]);
        for ((page, sum), alike) in pages.chunks(PAGE_SIZE).zip(sums).zip(alike) {
            let Some(sum) = sum else {
                places.push(None);
                continue;
            };
            if let Some((position, _)) = alike.filter(|_| theirs.next() == Some(page) && is_readable) {
                self.kept.insert(position);
                places.push(Some(Place::Kept(position)));
                continue;
            }
            let twin = match self.added_by_sum.get(&sum).copied() {
                Some(number) if number >= first_new => {
                    Some(number).filter(|_| &new[(number - first_new) * PAGE_SIZE..][..PAGE_SIZE] == page)
                }
                Some(number) => {
                    self.out.read_page(self.added[number].slot(), &mut earlier)?;
                    Some(number).filter(|_| earlier == page)
                }
                None => None,
            };
            places.push(Some(Place::New(twin.unwrap_or(self.added.len()))));
            if twin.is_none() {
                let slot = self.out.next_page_slot() + (self.added.len() - first_new) as u64;
                self.added_by_sum.insert(sum, self.added.len());
                self.added.push(Entry::new(self.out.number(), slot, sum));
                new.extend_from_slice(page);
            }
        }
        self.out.add_pages(&new).map(|()| places)
    }

    fn add_file(&mut self, path: &Path, buffer: &mut [u8]) -> Result<(u64, Vec<(u64, Place)>)> {
        let file = File::open(path).at("open", path)?;
        let (bytes, mut places, mut next) = (file.metadata().at("look at", path)?.len(), Vec::new(), 0);
        while let Some(run) = extents::next_data(&file, next)? {
            next = run.end;
            for first in run.step_by(BATCH_PAGES) {
                let pages = &mut buffer[..to_usize(next - first).min(BATCH_PAGES) * PAGE_SIZE];
                let (data, padding) = pages.split_at_mut(to_usize(bytes - first * PAGE).min(pages.len()));
                file.read_exact_at(data, first * PAGE).at("read", path)?;
                padding.fill(0);
                places.extend((first..).zip(self.add(pages)?).filter_map(|(page, place)| Some((page, place?))));
            }
        }
        Ok((bytes, places))
    }
}

/// Adds the files in `folder` to `out`. Gives their index, and the artifact that lists them.
pub(crate) fn pack(
    layers: &LayerReader,
    base: Index,
    folder: &Path,
    out: &mut LayerWriter,
) -> Result<(Index, PackStats, Vec<u8>)> {
    let (mut inherited, mut used) = (HashMap::new(), Vec::new());
    base.for_each_run(layers, BATCH_PAGES, |first, entries| {
        inherited.extend((first..).zip(entries).map(|(position, entry)| (entry.sum, (position, *entry))));
        used.extend(first..first + entries.len() as u64);
        Ok(())
    })?;
    let (kept, added, added_by_sum) = Default::default();
    let mut packer = FolderPacker { layers, out, inherited, kept, added, added_by_sum, theirs: vec![0; BATCH_BYTES] };
    let (mut files, mut buffer) = (Vec::new(), vec![0; BATCH_BYTES]);
    let mut names = names_in(folder)?;
    names.sort();
    for name in names {
        files.push((packer.add_file(&folder.join(&name), &mut buffer)?, name));
    }

    let FolderPacker { kept, added, .. } = packer;
    limits::check("the size of the saved memory", (kept.len() + added.len()) as u64 * PAGE, base.bytes)?;
    let positions: Vec<u64> = (0..).filter(|position| !kept.contains(position)).take(added.len()).collect();
    let dropped = used.into_iter().filter(|position| !kept.contains(position));
    let mut changes: BTreeMap<u64, Entry> = dropped.map(|position| (position, Entry::ZERO)).collect();
    changes.extend(positions.iter().copied().zip(added));
    let (stored_pages, unchanged_pages) = (positions.len() as u64, kept.len() as u64);
    let stats = PackStats { stored_pages, zeroed_pages: changes.len() as u64 - stored_pages, unchanged_pages };
    let mut builder = IndexBuilder::new(layers, base);
    changes.into_iter().try_for_each(|(position, entry)| builder.set(position, entry, out))?;

    let list = |((bytes, places), name)| (name, ListedFile { bytes, runs: runs_of(places, &positions) });
    let json = serde_json::to_vec(&files.into_iter().map(list).collect::<Listing>()).doing("list saved memory")?;
    Ok((builder.finish(out)?, stats, zstd::encode_all(&json[..], 1).doing("list saved memory")?))
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name_of = |entry: std::io::Result<fs::DirEntry>| {
        let name = entry.at("list", folder)?.file_name().to_string_lossy().into_owned();
        artifacts::check_name(&name).map(|()| name)
    };
    fs::read_dir(folder).at("list", folder)?.map(name_of).collect()
}

fn runs_of(places: Vec<(u64, Place)>, new_positions: &[u64]) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (page, place) in places {
        let position = match place {
            Place::Kept(position) => position,
            Place::New(number) => new_positions[number],
        };
        match runs.last_mut().filter(|Run(first, count, ..)| first + count == page) {
            Some(Run(_, count, start, step)) if position == *start + *count * *step => *count += 1,
            Some(Run(_, count @ 1, start, step)) if position == *start => (*count, *step) = (2, 0),
            _ => runs.push(Run(page, 1, position, 1)),
        }
    }
    runs
}

impl Pin {
    /// Writes the files of [`crate::Memory::Folder`] into `folder`, verified.
    pub fn write_memory_files(&self, folder: &Path) -> Result<()> {
        let damaged = || Error::Damaged(format!("the list of the saved memory of {} is malformed", self.id()));
        let compressed = self.artifacts()?.remove(LISTING).ok_or_else(damaged)?;
        let mut json = Vec::new();
        let read =
            zstd::Decoder::new(&compressed[..]).and_then(|all| all.take(MAX_LISTING_BYTES).read_to_end(&mut json));
        let listing: Listing = read.ok().and_then(|_| serde_json::from_slice(&json).ok()).ok_or_else(damaged)?;
        let index = self.record().memory;
        for (name, ListedFile { bytes, runs }) in listing {
            artifacts::check_name(&name)?;
            let path = folder.join(name);
            let file = File::create_new(&path).at("create", &path)?;
            let fits = |Run(page, count, start, step): &Run| {
                *step <= 1
                    && *count > 0
                    && page.saturating_add(*count) <= bytes.div_ceil(PAGE)
                    && start.saturating_add((count - 1) * step) < index.pages()
            };
            if !runs.iter().all(fits) {
                return Err(damaged());
            }
            let batches = runs.iter().flat_map(|&Run(page, count, start, step)| {
    let batch = move |done: u64| Run(page + done, (count - done).min(BATCH_PAGES as u64), start + done * step, step);
    (0..count).step_by(BATCH_PAGES).map(batch)
});
let batches = Mutex::new(batches);
let write = || self.write_batches(&file, &path, || batches.lock().next());
let helpers = if bytes < PARALLEL_BYTES { 0 } else { thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) - 1 };
thread::scope(|scope| {
    let helpers: Vec<_> = (0..helpers).map(|_| scope.spawn(write)).collect();
    write()?;
    helpers.into_iter().try_for_each(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
})?;
file.set_len(bytes).at("write", &path)?;
}
Ok(())
}

fn write_batches(&self, file: &File, path: &Path, next: impl Fn() -> Option<Run>) -> Result<()> {
let (index, layers, mut buffer) = (self.record().memory, &self.store().0.layers, Vec::new());
while let Some(Run(page, count, start, step)) = next() {
    let entries = index.entries(layers, (0..count).map(|number| start + number * step))?;
    buffer.resize(entries.len() * PAGE_SIZE, 0);
    layers.read(&entries, &mut buffer)?;
    file.write_all_at(&buffer, page * PAGE).at("write", path)?;
}
Ok(())
}
}
