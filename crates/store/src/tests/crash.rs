//! Records, at every step of every write, what each kind of crash would leave.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::durable::Step;
use crate::{Durability, clone_disk};

const FOLDERS: [&str; 4] = ["data", "blobs", "flat", "tmp"];
const CATALOG: [&str; 2] = ["catalog.db", "catalog.db-wal"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// The process dies, and all that it wrote stays.
    Kill,
    /// A power cut that spares the catalog's latest writes, but no other that wasn't synced.
    CatalogAhead,
    /// A power cut that spares the latest renames and removals, but no content that wasn't synced.
    NamesAhead,
}

pub struct Image {
    pub folder: TempDir,
    pub crash: Crash,
}

struct Recorder {
    root: PathBuf,
    /// The synced content of each file, named by its inode, and the synced catalog.
    synced: TempDir,
    /// The synced entries of each folder.
    names: HashMap<&'static str, Vec<(PathBuf, u64)>>,
    /// Open, so that no inode number is used twice.
    seen: HashMap<u64, File>,
    images: Vec<Image>,
}

thread_local!(static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) });

fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

fn copy(from: &File, to: &Path) {
    let _ = fs::remove_file(to);
    clone_disk(from, to).unwrap().set_modified(from.metadata().unwrap().modified().unwrap()).unwrap();
}

fn copy_catalog(from: &Path, to: &Path) {
    for name in CATALOG {
        fs::copy(from.join(name), to.join(name)).unwrap();
    }
}

impl Recorder {
    fn entries(&mut self, folder: &str) -> Vec<(PathBuf, u64)> {
        let entry = |entry: std::io::Result<fs::DirEntry>| {
            let path = entry.unwrap().path();
            let inode = fs::metadata(&path).unwrap().ino();
            self.seen.entry(inode).or_insert_with(|| File::open(&path).unwrap());
            (path.strip_prefix(&self.root).unwrap().to_owned(), inode)
        };
        fs::read_dir(self.root.join(folder)).unwrap().map(entry).collect()
    }

    fn note(&mut self, step: &Step) {
        match step {
            Step::Synced(file) => {
                let inode = file.metadata().unwrap().ino();
                match FOLDERS.into_iter().find(|name| fs::metadata(self.root.join(name)).unwrap().ino() == inode) {
                    Some(folder) => {
                        let entries = self.entries(folder);
                        self.names.insert(folder, entries);
                    }
                    None => copy(file, &self.synced.path().join(inode.to_string())),
                }
            }
            Step::Committed(Durability::Synced) => copy_catalog(&self.root, self.synced.path()),
            Step::Committed(Durability::Lazy) | Step::Moved => {}
        }
    }

    fn capture(&mut self) {
        for crash in [Crash::Kill, Crash::CatalogAhead, Crash::NamesAhead] {
            let image = scratch();
            copy_catalog(if crash == Crash::NamesAhead { self.synced.path() } else { &self.root }, image.path());
            for folder in FOLDERS {
                fs::create_dir(image.path().join(folder)).unwrap();
                let entries = match crash {
                    Crash::CatalogAhead => self.names.get(folder).cloned().unwrap_or_default(),
                    _ => self.entries(folder),
                };
                for (name, inode) in entries {
                    let to = image.path().join(name);
                    if crash == Crash::Kill {
                        copy(&self.seen[&inode], &to);
                    } else if fs::hard_link(self.synced.path().join(inode.to_string()), &to).is_err() {
                        File::create(to).unwrap();
                    }
                }
            }
            self.images.push(Image { folder: image, crash });
        }
    }
}

pub(crate) fn passed(step: Step<'_>) {
    if let Some(mut recorder) = RECORDER.take() {
        recorder.note(&step);
        recorder.capture();
        RECORDER.set(Some(recorder));
    }
}

/// Starts to watch this thread's writes to a store that is open and empty.
pub fn watch(root: &Path) {
    let synced = scratch();
    copy_catalog(root, synced.path());
    RECORDER.set(Some(Recorder {
        root: root.into(),
        synced,
        names: HashMap::new(),
        seen: HashMap::new(),
        images: vec![],
    }));
}

pub fn stop_watching() {
    RECORDER.take();
}

/// Hands `check` the images made since the last call, and then those of a crash right now.
pub fn inspect(mut check: impl FnMut(&Image, bool)) {
    if let Some(mut recorder) = RECORDER.take() {
        recorder.images.drain(..).for_each(|image| check(&image, false));
        recorder.capture();
        recorder.images.drain(..).for_each(|image| check(&image, true));
        RECORDER.set(Some(recorder));
    }
}
