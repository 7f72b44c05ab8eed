use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn only_pages_that_differ_from_the_parents_are_stored() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &fill(0..600, 1), &fill(0..4, 1));
    let writes = [fill(0..500, 1), vec![(500, 2), (501, 0), (700, 0), (4199, 3)]].concat();
    let (snapshot, child, stats) =
        try_step(&store, Some(&root), &writes, &[(0, 1), (1, 2), (2, 0)], |_, _| {}).unwrap();
    assert_eq!(stats, PackStats { stored_pages: 2, zeroed_pages: 1, unchanged_pages: 501 });
    assert!(snapshot.memory_bytes < 6 * PAGE, "{snapshot:?}");
    // Every block that was written takes room, and without reflinks every other does too.
    assert_eq!(snapshot.disk_bytes, if pool::has_reflinks(store.root()).unwrap() { 3 * PAGE } else { 4 * PAGE });
    let expected = [fill(0..500, 1), fill(502..600, 1), vec![(500, 2), (4199, 3)]].concat();
    assert_eq!(memory_of(&child), Pages::from_iter(expected));
    assert_eq!(disk_of(&child), Pages::from([(0, 1), (1, 2), (3, 1)]));
    assert_eq!(memory_of(&root), Pages::from_iter(fill(0..600, 1)));
}

#[test]
fn a_full_file_costs_no_more_than_a_diff() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[(1, 1), (2, 1)], &[]);
    let full = [fill(0..MEMORY_PAGES, 0), vec![(1, 1), (3, 1)]].concat();
    let (_, child, stats) = try_step(&store, Some(&root), &full, &[], |_, _| {}).unwrap();
    assert_eq!((stats.stored_pages, stats.zeroed_pages), (1, 1));
    assert_eq!(memory_of(&child), Pages::from([(1, 1), (3, 1)]));
}

#[test]
fn memory_of_every_size_up_to_the_limit_is_indexed() {
    let (_folder, store) = new_store();
    let take = |pages: u64| {
        let mut draft = store.begin_snapshot(0)?;
        draft.clone_disk(&sparse_file(1, &[]))?;
        draft.commit(NewSnapshot::new(
            None,
            crate::Memory::Pages(&sparse_file(pages, &[(0, 1), (pages - 1, 2)]), pages * PAGE),
            &Artifacts::new(),
        ))
    };
    let largest = limits::MEMORY_BYTES / PAGE;
    for pages in [1, 2, 64, 65, 4096, 4097, largest] {
        let (_, pin, _) = take(pages).unwrap();
        let mut last = [0; PAGE_SIZE];
        pin.read_pages(pages - 1, &mut last).unwrap();
        assert_eq!(last[..], page(pages - 1, 2));
        assert_eq!(pages_in(&File::open(pin.flat_file().unwrap()).unwrap()), Pages::from([(0, 1), (pages - 1, 2)]));
        assert_fails!(pin.read_pages(pages, &mut last), Error::Invalid(_));
        assert_fails!(pin.read_pages(u64::MAX, &mut last), Error::Invalid(_));
        assert_fails!(pin.read_pages(0, &mut last[1..]), Error::Invalid(_));
    }
    assert_fails!(take(largest + 1), Error::Invalid(_));
}

#[test]
fn a_booted_child_may_change_size_and_inherits_no_memory() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[(1, 1)], &[(1, 1)]);
    let take = |booted| {
        let disk = live_disk(&root);
        disk.set_len(5000 * PAGE).unwrap();
        let mut draft = store.begin_snapshot(0)?;
        draft.clone_disk(&disk)?;
        draft.commit(NewSnapshot {
            booted,
            ..NewSnapshot::new(
                Some(&root),
                crate::Memory::Pages(&sparse_file(9, &[(2, 2)]), 9 * PAGE),
                &Artifacts::new(),
            )
        })
    };
    assert_fails!(take(false), Error::Invalid(_));
    let (_, child, _) = take(true).unwrap();
    delete(root);
    store.collect().unwrap();
    assert_eq!((memory_of(&child), disk_of(&child)), (Pages::from([(2, 2)]), Pages::from([(1, 1)])));
    assert!(store.fsck().unwrap().is_clean());
}

#[test]
fn a_dropped_or_refused_snapshot_leaves_nothing() {
    let (_folder, store) = new_store();
    let root = try_step(&store, None, &[(1, 1)], &[], |new, _| new.name = Some(name("taken"))).unwrap().1;
    let before = stored_files(&store);
    let mut draft = store.begin_snapshot(0).unwrap();
    draft.clone_disk(&live_disk(&root)).unwrap();
    drop(draft);
    assert_fails!(store.begin_snapshot(u64::MAX), Error::NoSpace(_));

    let attempt = |adjust: &dyn Fn(&mut NewSnapshot)| {
        try_step(&store, Some(&root), &[(1, 2)], &[(1, 2)], |new, _| {
            new.request = Some(request("key", "done"));
            adjust(new);
        })
    };
    assert_fails!(attempt(&|new| new.name = Some(name("taken"))), Error::NameTaken(_));
    assert_fails!(attempt(&|new| new.blobs = vec![Digest::of(b"absent")]), Error::NotFound { kind: "blob", .. });
    let stranger = standing(&SandboxId::random(), None, None);
    assert_fails!(attempt(&|new| new.advance = Some(stranger.clone())), Error::NotFound { kind: "sandbox", .. });
    let lengthen = |new: &mut crate::NewSnapshot<'_>| {
        if let crate::Memory::Pages(_, bytes) = &mut new.memory {
            *bytes += PAGE;
        }
    };
    assert_fails!(attempt(&lengthen), Error::Invalid(_));
    assert_fails!(attempt(&|new| new.meta = "x".repeat(limits::META_BYTES + 1)), Error::Invalid(_));
    let labels: Labels = (0..=limits::LABELS).map(|i| (i.to_string(), String::new())).collect();
    assert_fails!(attempt(&|new| new.labels = labels.clone()), Error::Invalid(_));
    assert_eq!(
        (stored_files(&store), listed(&store).len(), store.request(&owner(), "key").unwrap()),
        (before, 1, None)
    );
    attempt(&|_| {}).unwrap();
    assert_eq!(store.request(&owner(), "key").unwrap().as_deref(), Some("done"));
}

#[test]
fn reading_pages_does_not_wait_for_the_catalog() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[(1, 1)], &[]);
    // Either would deadlock here if it needed the lock that is held.
    let while_writing = |_: &_| Ok(store.pin(root.id())?.id().clone());
    assert_eq!(&store.0.catalog.write(Durability::Synced, while_writing).unwrap(), root.id());
    let while_both = |_: &_| store.0.catalog.read(|_| Ok(memory_of(&root)));
    assert_eq!(store.0.catalog.write(Durability::Synced, while_both).unwrap(), Pages::from([(1, 1)]));
}

#[test]
fn a_deep_chain_is_read_through_a_bounded_number_of_descriptors() {
    let (_folder, store) = new_store();
    let last = (0..40).fold(None, |parent, i| Some(step(&store, parent.as_ref(), &[(i, 1)], &[]))).unwrap();
    assert_eq!(memory_of(&last), Pages::from_iter(fill(0..40, 1)));
    let open = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let layers = open.filter(|path| path.parent() == Some(&store.0.layout.data)).count();
    assert!((1..=4).contains(&layers), "{layers} layers are open");
}

#[test]
fn callers_who_ask_at_once_share_one_flat_file() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &fill(100..700, 1), &[]);
    assert!(!root.has_flat_file());
    let files: Vec<_> = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| File::open(root.flat_file().unwrap()).unwrap()));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let found = fs::metadata(root.flat_file().unwrap()).unwrap();
    assert!(files.iter().all(|file| file.metadata().unwrap().ino() == found.ino()));
    assert_eq!((found.mode() & 0o777, found.len()), (0o444, root.memory_len()));
    assert!(found.blocks() * 512 < 700 * PAGE);
    assert_eq!(pages_in(&files[0]), memory_of(&root));
}

#[test]
fn a_flat_file_outlives_the_process_but_not_the_boot() {
    let (folder, store) = new_store();
    let id = step(&store, None, &[(1, 1)], &[]).id().clone();
    let path = store.pin(&id).unwrap().flat_file().unwrap();
    drop(store);
    assert!(Store::open(folder.path()).unwrap().pin(&id).unwrap().has_flat_file());
    fs::rename(&path, path.with_extension("an-earlier-boot")).unwrap();
    assert!(!Store::open(folder.path()).unwrap().pin(&id).unwrap().has_flat_file());
    assert!(files_in(path.parent().unwrap()).is_empty());
}

#[test]
fn flat_files_are_bounded_but_a_pinned_one_stays() {
    let (folder, store) = new_store();
    let root = step(&store, None, &[(1, 1)], &[]);
    root.flat_file().unwrap();
    let paths: Vec<_> = (0..20).map(|_| step(&store, Some(&root), &[], &[]).flat_file().unwrap()).collect();
    assert_eq!(files_in(&folder.path().join("flat")).len(), 16);
    assert!(root.has_flat_file() && !paths[0].exists() && paths[19].exists());
}

#[test]
fn tmpfs_reports_holes_to_the_page() {
    assert!(holes_are_exact(Path::new("/dev/shm")).unwrap());
}
