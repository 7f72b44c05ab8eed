//! Memory that comes as a folder of files.



use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};

use super::*;

fn commit(store: &Store, parent: Option<&Pin>, files: &[Vec<u8>]) -> (Pin, u64) {
    let folder = tempfile::tempdir().unwrap();
    (0..).zip(files).for_each(|(name, bytes)| fs::write(folder.path().join(format!("file-{name}")), bytes).unwrap());
    let mut draft = store.begin_snapshot(0).unwrap();
    draft.clone_disk(&sparse_file(1, &[])).unwrap();
    let (_, pin, stats) = draft.commit(NewSnapshot::new(parent, crate::Memory::Folder(folder.path()), &STATE)).unwrap();
    (pin, stats.stored_pages)
}

#[test]
fn files_come_back_exactly_and_a_page_that_only_moved_is_not_stored_again() {
    let ((_folder, store), mut random) = (new_store(), StdRng::seed_from_u64(1));
    let mut files = vec![vec![0; 5 << 20], vec![7; 3 * PAGE_SIZE + 1], Vec::new(), vec![0; 2 * PAGE_SIZE]];
    random.fill_bytes(&mut files[0]);
    let mut history = vec![(commit(&store, None, &files).0, files.clone())];
    for _ in 0..5 {
        files[0].rotate_left(random.random_range(0..1000) * PAGE_SIZE);
        random.fill_bytes(&mut files[0][..2 * PAGE_SIZE]);
        let (pin, stored_pages) = commit(&store, history.last().map(|(pin, _)| pin), &files);
        assert_eq!(stored_pages, 2);
        history.push((pin, files.clone()));
    }
    for (pin, files) in history {
        let out = tempfile::tempdir().unwrap();
        pin.write_memory_files(out.path()).unwrap();
        assert!((0..).zip(files).all(|(name, bytes)| fs::read(out.path().join(format!("file-{name}"))).unwrap() == bytes));
    }
}
