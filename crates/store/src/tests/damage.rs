use std::os::unix::fs::PermissionsExt;

use super::*;

fn for_writing(path: &Path) -> File {
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    File::options().read(true).write(true).open(path).unwrap()
}

pub(super) fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (for_writing(path), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}

/// As a failing disk would: the file's times stay.
pub(super) fn rot(path: &Path, offset: u64) {
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    flip(path, offset);
    for_writing(path).set_modified(modified).unwrap();
}

pub(super) fn affected(store: &Store) -> Vec<SnapshotId> {
    store.fsck().unwrap().snapshots.into_iter().map(|snapshot| snapshot.id).collect()
}

#[test]
fn a_bad_page_is_never_served_and_fsck_names_all_who_have_it() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[(1, 1), (2, 1)], &[]);
    let heir = step(&store, Some(&root), &[(2, 2)], &[]);
    let _overwrote_it = step(&store, Some(&root), &[(1, 2)], &[]);
    flip(&store.0.layout.layer(root.seq()), PAGE + 9);
    assert_fails!(heir.read_pages(1, &mut [0; PAGE_SIZE]), Error::Damaged(_));
    assert_fails!(heir.flat_file(), Error::Damaged(_));
    assert_fails!(heir.export(Vec::new(), String::new(), &[]), Error::Damaged(_));
    heir.read_pages(2, &mut [0; PAGE_SIZE]).unwrap();
    // A VM that still has the page writes it anew, although its checksum is the parent's.
    assert_eq!(memory_of(&step(&store, Some(&heir), &[(1, 1)], &[])), Pages::from([(1, 1), (2, 2)]));
    assert_eq!(affected(&store), [root.id().clone(), heir.id().clone()]);
}

#[test]
fn fsck_notices_a_change_to_any_part_of_a_layer() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[(1, 1)], &[(1, 1)]);
    let path = store.0.layout.layer(root.seq());
    let len = fs::metadata(&path).unwrap().len();
    for offset in (0..144).step_by(8).chain((PAGE..len).step_by(512)) {
        flip(&path, offset);
        assert_eq!(affected(&store), [root.id().clone()], "at byte {offset}");
        flip(&path, offset);
    }
    assert_eq!(affected(&store), []);
    for_writing(&path).set_len(len - 1).unwrap();
    assert_fails!(root.artifacts(), Error::Damaged(_));
    fs::remove_file(&path).unwrap();
    assert_eq!(affected(&store), [root.id().clone()]);
}

#[test]
fn a_bad_disk_is_never_cloned() {
    let punch = |path: &Path| {
        use nix::fcntl::{FallocateFlags as Flags, fallocate};
        fallocate(for_writing(path), Flags::FALLOC_FL_PUNCH_HOLE | Flags::FALLOC_FL_KEEP_SIZE, 4096, 4096).unwrap();
    };
    let harms: [&dyn Fn(&Path); 5] = [
        &|path| flip(path, PAGE),
        &|path| flip(path, 9 * PAGE),
        &punch,
        &|path| for_writing(path).set_len(2 * PAGE).unwrap(),
        &|path| fs::remove_file(path).unwrap(),
    ];
    for harm in harms {
        let (folder, store) = new_store();
        let root = step(&store, None, &[], &[(1, 1)]);
        let live = live_disk(&root);
        harm(&root.disk_path());
        assert_fails!(root.clone_disk_to(&folder.path().join("clone")), Error::Damaged(_));
        assert!(!folder.path().join("clone").exists());
        // A sandbox that was running already can still be snapshotted.
        let mut draft = store.begin_snapshot(0).unwrap();
        draft.clone_disk(&live).unwrap();
        draft
            .commit(NewSnapshot::new(
                Some(&root),
                crate::Memory::Pages(&sparse_file(MEMORY_PAGES, &[]), root.memory_len()),
                &Artifacts::new(),
            ))
            .unwrap();
        assert_eq!(affected(&store), [root.id().clone()]);
    }
}

#[test]
fn disks_and_blobs_are_read_once_per_process_and_always_by_fsck() {
    let (folder, store) = new_store();
    let blob = add_blob(&store, b"image");
    let template = store.put_template(&template("t", &[blob], "")).unwrap();
    let (root, pin, _) = try_step(&store, None, &[], &[(1, 1)], |new, _| new.blobs = vec![blob]).unwrap();
    rot(&pin.disk_path(), PAGE);
    rot(&store.blob_path(&blob), 0);
    pin.verify_disk().and(store.verify_blob(&blob)).unwrap();
    let report = store.fsck().unwrap();
    assert_eq!((report.snapshots[0].problems.len(), report.templates), (2, vec![template.name]));
    assert_fails!(pin.verify_disk(), Error::Damaged(_));
    assert_fails!(store.verify_blob(&blob), Error::Damaged(_));
    drop((pin, store));

    let store = Store::open(folder.path()).unwrap();
    assert_fails!(store.pin(&root.id).unwrap().verify_disk(), Error::Damaged(_));
    assert_fails!(store.verify_blob(&blob), Error::Damaged(_));
    add_blob(&store, b"image");
    store.verify_blob(&blob).unwrap();
    flip(&store.blob_path(&blob), 0);
    assert_fails!(store.verify_blob(&blob), Error::Damaged(_));
}

#[test]
fn a_bad_flat_file_is_built_again() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[(1, 1)], &[]);
    flip(&root.flat_file().unwrap(), PAGE);
    assert_eq!(pages_in(&File::open(root.flat_file().unwrap()).unwrap()), Pages::from([(1, 1)]));
    rot(&root.flat_file().unwrap(), PAGE);
    assert_eq!(store.fsck().unwrap().removed_flat_files, 1);
    assert_eq!(pages_in(&File::open(root.flat_file().unwrap()).unwrap()), Pages::from([(1, 1)]));
}

#[test]
fn damaged_snapshots_can_be_deleted_and_harm_nobody() {
    let (folder, store) = new_store();
    let root = step(&store, None, &fill(0..9, 1), &[]);
    let bad = step(&store, Some(&root), &[(1, 2)], &[]);
    let good = step(&store, Some(&root), &[(2, 2)], &[]);
    let [root, bad, good] = [root, bad, good].map(|pin| pin.snapshot().clone());
    fs::remove_file(store.0.layout.layer(bad.seq)).unwrap();
    drop(store);
    let store = Store::open(folder.path()).unwrap();
    for snapshot in [root, bad] {
        store.delete_snapshot(&snapshot.id).unwrap();
        assert_eq!(store.collect().unwrap().freed_snapshots, 1);
    }
    assert_eq!(affected(&store), []);
    store.delete_snapshot(&good.id).unwrap();
    store.collect().unwrap();
    assert_eq!(stored_files(&store), [""; 0]);
}

#[test]
fn a_newer_catalog_or_layer_is_refused() {
    let (folder, store) = new_store();
    let root = step(&store, None, &[(1, 1)], &[]);
    let (file, mut header) = (for_writing(&store.0.layout.layer(root.seq())), [0; 136]);
    file.read_exact_at(&mut header, 0).unwrap();
    header[8] = 3;
    file.write_all_at(&[&header[..], &node::checksum(&header).to_le_bytes()].concat(), 0).unwrap();
    assert_fails!(root.artifacts(), Error::NewerFormat { found: 3, known: 2, .. });
    drop((root, store));
    let catalog = rusqlite::Connection::open(folder.path().join("catalog.db")).unwrap();
    catalog.execute_batch("PRAGMA user_version = 3").unwrap();
    drop(catalog);
    let before = files_in(folder.path());
    assert_fails!(Store::open(folder.path()), Error::NewerFormat { found: 3, known: 2, .. });
    assert_eq!(files_in(folder.path()), before);
}
