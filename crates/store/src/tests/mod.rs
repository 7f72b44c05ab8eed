//! Tests of the store as a whole, and what they share. Only those in `as_root` need privileges.

mod artifacts;
mod as_root;
mod catalog;
mod collection;
pub(crate) mod crash;
mod damage;
mod fixtures;
mod folders;
mod model;
mod prune;
mod snapshots;
mod tenants;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::*;

/// A child briefly shares every descriptor, which would keep another test's mount or program busy.
pub(crate) static SPAWNING: Mutex<()> = Mutex::new(());

/// Enough for three levels of index.
pub(crate) const MEMORY_PAGES: u64 = 4200;
pub(crate) const DISK_PAGES: u64 = 130;
pub(crate) const IMPORT: ImportOptions = ImportOptions { files_only: false, max_bytes: 1 << 30, reserve_bytes: 0 };

pub(crate) static STATE: LazyLock<Artifacts> = LazyLock::new(|| [(VM_STATE.into(), b"state".into())].into());

/// Pages that aren't zero, each by the value that [`page`] makes it from.
pub(crate) type Pages = BTreeMap<u64, u8>;

/// Differs by position too, so that a page in the wrong place is noticed.
pub(crate) fn page(number: u64, value: u8) -> Vec<u8> {
    let mut bytes = vec![value; PAGE_SIZE];
    if value != 0 {
        bytes[100..108].copy_from_slice(&number.to_le_bytes());
    }
    bytes
}

pub(crate) fn write_pages(file: &File, writes: &[(u64, u8)]) {
    for &(number, value) in writes {
        file.write_all_at(&page(number, value), number * PAGE).unwrap();
    }
}

pub(crate) fn sparse_file(pages: u64, writes: &[(u64, u8)]) -> File {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len(pages * PAGE).unwrap();
    write_pages(&file, writes);
    file
}

pub(crate) fn fill(pages: std::ops::Range<u64>, value: u8) -> Vec<(u64, u8)> {
    pages.map(|number| (number, value)).collect()
}

/// Fails on any page that [`page`] didn't make.
fn recognise(first: u64, bytes: &[u8], found: &mut Pages) {
    for (number, bytes) in (first..).zip(bytes.chunks(PAGE_SIZE)).filter(|(_, bytes)| !files::is_zero(bytes)) {
        assert!(bytes == page(number, bytes[0]), "page {number} is garbled");
        found.insert(number, bytes[0]);
    }
}

pub(crate) fn memory_of(pin: &Pin) -> Pages {
    let (mut found, mut buffer) = (Pages::new(), vec![0xee; 50 * PAGE_SIZE]);
    for first in (0..pin.memory_len() / PAGE).step_by(50) {
        let part = &mut buffer[..to_usize(pin.memory_len() - first * PAGE).min(50 * PAGE_SIZE)];
        pin.read_pages(first, part).unwrap();
        recognise(first, part, &mut found);
    }
    found
}

pub(crate) fn pages_in(file: &File) -> Pages {
    let (mut found, mut next) = (Pages::new(), 0);
    while let Some(run) = extents::next_data(file, next).unwrap() {
        let mut bytes = vec![0; to_usize((run.end - run.start) * PAGE)];
        file.read_exact_at(&mut bytes, run.start * PAGE).unwrap();
        recognise(run.start, &bytes, &mut found);
        next = run.end;
    }
    found
}

/// A clone with no name.
pub(crate) fn live_disk(pin: &Pin) -> File {
    let path = pin.store().root().join(SandboxId::random().as_str());
    let file = pin.clone_disk_to(&path).unwrap();
    fs::remove_file(path).unwrap();
    file
}

pub(crate) fn disk_of(pin: &Pin) -> Pages {
    pages_in(&live_disk(pin))
}

pub(crate) fn new_store() -> (TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    (folder, store)
}

/// Snapshots `parent` after some writes to its memory and its disk.
pub(crate) fn try_step(
    store: &Store,
    parent: Option<&Pin>,
    memory: &[(u64, u8)],
    disk: &[(u64, u8)],
    adjust: impl FnOnce(&mut NewSnapshot, &SnapshotId),
) -> Result<(Snapshot, Pin, PackStats)> {
    let live = parent.map_or_else(|| sparse_file(DISK_PAGES, &[]), live_disk);
    write_pages(&live, disk);
    let mut draft = store.begin_snapshot(0)?;
    draft.clone_disk(&live)?;
    let diff = sparse_file(MEMORY_PAGES, memory);
    let mut new = NewSnapshot::new(parent, crate::Memory::Pages(&diff, MEMORY_PAGES * PAGE), &STATE);
    adjust(&mut new, draft.id());
    draft.commit(new)
}

pub(crate) fn step(store: &Store, parent: Option<&Pin>, memory: &[(u64, u8)], disk: &[(u64, u8)]) -> Pin {
    try_step(store, parent, memory, disk, |_, _| {}).unwrap().1
}

pub(crate) fn delete(pin: Pin) {
    pin.store().delete_snapshot(pin.id()).unwrap();
}

pub(crate) fn name(text: &str) -> Name {
    text.parse().unwrap()
}

/// Owns what a test makes, unless the test is about tenants.
pub(crate) fn owner() -> Tenant {
    Tenant::default()
}

pub(crate) fn template(called: &str, blobs: &[Digest], meta: &str) -> NewTemplate {
    let (blobs, meta) = (blobs.into(), meta.into());
    NewTemplate { tenant: owner(), name: name(called), blobs, meta, shared: false, options: String::new(), base: None }
}

pub(crate) fn request(key: &str, result: &str) -> Request {
    Request { tenant: owner(), key: key.into(), result: result.into() }
}

pub(crate) fn standing(id: &SandboxId, head: Option<&SnapshotId>, base: Option<&SnapshotId>) -> SandboxState {
    SandboxState { id: id.clone(), head: head.cloned(), base: base.cloned(), meta: String::new() }
}

pub(crate) fn add_blob(store: &Store, bytes: &[u8]) -> Digest {
    let mut writer = store.blob_writer().unwrap();
    writer.append(bytes).unwrap();
    writer.commit(Some(&Digest::of(bytes))).unwrap().digest()
}

pub(crate) fn listed(store: &Store) -> Vec<Snapshot> {
    store.snapshots(&owner(), &SnapshotFilter::default(), 0, limits::ROWS).unwrap()
}

pub(crate) fn collect_after(store: &Store, hours: u64) -> Collected {
    let now = SystemTime::now() + Duration::from_secs(hours * 3600);
    store.collect_with(CollectOptions { now, thorough: false }).unwrap()
}

pub(crate) fn exported(pin: &Pin, blobs: &[Digest]) -> Vec<u8> {
    let mut bytes = Vec::new();
    pin.export(&mut bytes, pin.snapshot().meta.clone(), blobs).unwrap();
    bytes
}

/// The size of each file, by its path within `root`.
pub(crate) fn files_in(root: &Path) -> BTreeMap<String, u64> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(root).unwrap().map(Result::unwrap) {
        let (name, metadata) = (entry.file_name().into_string().unwrap(), entry.metadata().unwrap());
        if metadata.is_dir() {
            found.extend(files_in(&entry.path()).into_iter().map(|(inner, len)| (format!("{name}/{inner}"), len)));
        } else {
            found.insert(name, metadata.len());
        }
    }
    found
}

/// All but the catalog and the lock.
pub(crate) fn stored_files(store: &Store) -> Vec<String> {
    files_in(store.root()).into_keys().filter(|path| path.contains('/')).collect()
}

macro_rules! assert_fails {
    ($result:expr, $pattern:pat) => {
        match $result {
            Err($pattern) => {}
            other => panic!("expected {}, got {:?}", stringify!($pattern), other.err()),
        }
    };
}
pub(crate) use assert_fails;
