//! Builds a snapshot's flat file.

use std::fs::{self, File};
use std::path::PathBuf;

use crate::files::{self, BATCH_BYTES, BATCH_PAGES};
use crate::flat_cache::MAX_FLAT_FILES;
use crate::node::{Entry, Index};
use crate::{Error, PAGE, PAGE_SIZE, Pin, Result};

impl Pin {
    pub fn has_flat_file(&self) -> bool {
        let found = fs::metadata(self.store().0.flat.path(self.seq()));
        found.is_ok_and(|found| files::is_sealed(&found) && found.len() == self.memory_len())
    }

    /// The memory as one sparse file that all may read, built if need be from verified pages, over a clone of a near
    /// relative's file. It stays while the snapshot is pinned. Hard-link it; never change its mode or owner.
    pub fn flat_file(&self) -> Result<PathBuf> {
        if self.memory_len() == 0 {
            return Err(Error::Invalid(format!("{} holds only files, and no memory", self.id())));
        }
        let store = &self.store().0;
        let path = store.flat.path(self.seq());
        let building = store.flat.touch(self.seq());
        let _building = building.lock();
        if !self.has_flat_file() {
            store.flat.trim(&store.pins, MAX_FLAT_FILES)?;
            let mut file = store.layout.temp_file()?;
            file.set_len(self.memory_len())?;
            let nearest = self.nearest_flat_file()?;
            let base = match &nearest {
                Some((relative, theirs)) if files::reflink(theirs, &file)? => relative.record().memory,
                _ => Index::zeros(self.memory_len()),
            };
            let mut buffer = vec![0; BATCH_BYTES];
            self.record().memory.for_each_changed_run(&base, &store.layers, BATCH_PAGES, |first, entries| {
                let pages = &mut buffer[..entries.len() * PAGE_SIZE];
                store.layers.read(entries, pages)?;
                file.write_at(pages, first * PAGE)
            })?;
            file.set_mode(0o444)?;
            file.seal()?;
            file.rename(path.clone())?;
            file.keep();
        }
        Ok(path)
    }

    /// The relative whose flat file is cheapest to clone and correct, unless writing all of ours is about as cheap.
    fn nearest_flat_file(&self) -> Result<Option<(Pin, File)>> {
        let (store, memory) = (&self.store().0, self.record().memory);
        let changed_pages = |other: &Index| {
            let mut pages = 0;
            let count = |_, run: &[Entry]| {
                pages += run.len();
                Ok(())
            };
            memory.for_each_changed_run(other, &store.layers, BATCH_PAGES, count).map(|()| pages)
        };
        let open = |seq| {
            let relative = self.store().pin_number(seq).ok()??;
            let alike = relative.snapshot().tree == self.snapshot().tree && relative.memory_len() == self.memory_len();
            let file = (alike && relative.has_flat_file()).then(|| File::open(store.flat.path(seq)))?.ok()?;
            // A relative's damage need not be ours.
            Some((changed_pages(&relative.record().memory).ok()?, relative, file))
        };
        let nearest = store.flat.recent().into_iter().filter_map(open).min_by_key(|(pages, ..)| *pages);
        let Some((pages, relative, file)) = nearest else { return Ok(None) };
        // A clone starts with no page cache, so its first readers wait for the disk.
        Ok((4 * pages < changed_pages(&Index::zeros(memory.bytes))?).then_some((relative, file)))
    }
}
