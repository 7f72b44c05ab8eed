use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

fn layer_bytes(store: &Store, seq: u64) -> u64 {
    fs::metadata(store.0.layout.layer(seq)).unwrap().len()
}

#[test]
fn deleting_a_branch_point_frees_what_no_child_uses() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &fill(0..1000, 1), &[(1, 1)]);
    let left = step(&store, Some(&root), &fill(0..600, 2), &[]);
    let right = step(&store, Some(&root), &fill(300..900, 3), &[]);
    let seq = root.seq();
    delete(root);
    assert_eq!(store.collect().unwrap(), Collected { freed_snapshots: 1, rewritten_layers: 1, ..Collected::default() });
    assert!((700 * PAGE..710 * PAGE).contains(&layer_bytes(&store, seq)));
    assert_eq!(memory_of(&left), Pages::from_iter([fill(0..600, 2), fill(600..1000, 1)].concat()));
    delete(left);
    store.collect().unwrap();
    assert!((400 * PAGE..410 * PAGE).contains(&layer_bytes(&store, seq)));
    assert_eq!(memory_of(&right), Pages::from_iter([fill(0..1000, 1), fill(300..900, 3)].concat()));
    assert_eq!(disk_of(&right), Pages::from([(1, 1)]));
}

#[test]
fn a_page_stays_while_any_one_of_many_siblings_uses_it() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[(1, 1)], &[]);
    let first = step(&store, Some(&root), &[], &[]);
    (0..20).for_each(|_| drop(step(&store, Some(&root), &[(1, 2)], &[])));
    let last = step(&store, Some(&root), &[], &[]);
    delete(root);
    store.collect().unwrap();
    delete(first);
    assert_eq!(store.collect().unwrap().removed_layers, 1);
    assert_eq!(memory_of(&last), Pages::from([(1, 1)]));
    delete(last);
    assert_eq!(store.collect().unwrap().removed_layers, 2);
}

#[test]
fn a_slightly_dead_layer_waits_for_a_thorough_collection() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &fill(0..100, 1), &[]);
    let _child = step(&store, Some(&root), &[(1, 2)], &[]);
    delete(root);
    assert_eq!(store.collect().unwrap().rewritten_layers, 0);
    let thorough = CollectOptions { thorough: true, ..CollectOptions::default() };
    assert_eq!([(); 2].map(|()| store.collect_with(thorough).unwrap().rewritten_layers), [1, 0]);
}

#[test]
fn sandbox_rows_hold_snapshots_across_a_restart() {
    let (folder, store) = new_store();
    let sandbox = SandboxId::random();
    let implicit = |value| try_step(&store, None, &[(1, value)], &[], |new, _| new.implicit = true).unwrap().0.id;
    let ids @ [head, base, kept] = &[1, 2, 3].map(implicit);
    let insert = SandboxChange::Insert(owner(), standing(&sandbox, Some(head), Some(base)));
    let keep = SandboxChange::Keep(sandbox.clone(), vec![kept.clone()]);
    store.change_sandboxes(&[insert, keep], None, Durability::Lazy).unwrap();
    store.delete_snapshot(base).unwrap();
    drop(store);

    let store = Store::open(folder.path()).unwrap();
    assert_eq!(store.collect().unwrap(), Collected::default());
    assert_eq!(ids.each_ref().map(|id| memory_of(&store.pin(id).unwrap())[&1]), [1, 2, 3]);
    assert_eq!(store.kept_snapshots(&sandbox).unwrap(), ids[2..]);
    store.delete_sandbox(&sandbox, Durability::Lazy).unwrap();
    assert_eq!(store.collect().unwrap().freed_snapshots, 3);
}

#[test]
fn a_snapshot_expires_but_its_pin_still_reads() {
    let (_folder, store) = new_store();
    let expires = Some(SystemTime::now() + Duration::from_secs(5400));
    let (_, pin, _) = try_step(&store, None, &[(1, 1)], &[], |new, _| new.expires = expires).unwrap();
    assert_eq!(collect_after(&store, 1), Collected::default());
    assert_eq!(collect_after(&store, 2), Collected { expired: vec![pin.snapshot().clone()], ..Collected::default() });
    assert_eq!((listed(&store), memory_of(&pin)), (vec![], Pages::from([(1, 1)])));
    drop(pin);
    assert_eq!(store.collect().unwrap().freed_snapshots, 1);
}

#[test]
fn a_blob_stays_while_it_is_new_pinned_or_named() {
    let (_folder, store) = new_store();
    let blobs @ [_, pinned, in_template, in_snapshot] = [0, 1, 2, 3].map(|byte| add_blob(&store, &[byte]));
    let pin = store.pin_blob(&pinned).unwrap();
    store.put_template(&template("t", &[in_template], "")).unwrap();
    let snapshot = try_step(&store, None, &[], &[], |new, _| new.blobs = vec![in_snapshot]).unwrap().1;
    store.delete_snapshot(snapshot.id()).unwrap();
    let left_after = |hours| {
        collect_after(&store, hours);
        blobs.map(|digest| store.blob_path(&digest).exists())
    };
    assert_eq!(left_after(0), [true; 4]);
    assert_eq!(left_after(2), [false, true, true, true]);
    drop((pin, snapshot));
    store.delete_template(&owner(), &name("t")).unwrap();
    assert_eq!(left_after(2), [false; 4]);
}

#[test]
fn after_everything_is_deleted_the_store_has_its_first_size() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::open(folder.path()).unwrap();
    let first = files_in(folder.path());
    let mut pins: Vec<Pin> = Vec::new();
    for i in 0..300 {
        let adjust = |new: &mut NewSnapshot, _: &_| new.meta = "m".repeat(500);
        pins.push(try_step(&store, pins.get(to_usize(i * 2 / 3)), &[(i, 1)], &[(1, 1)], adjust).unwrap().1);
    }
    pins[7].flat_file().unwrap();
    pins.into_iter().for_each(delete);
    assert_eq!(store.collect().unwrap().freed_snapshots, 300);
    assert_eq!(files_in(folder.path()), first);
    let open = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    assert_eq!(open.filter(|path| path.parent() == Some(&store.0.layout.data)).count(), 0);
}

#[test]
fn readers_and_writers_are_right_while_collection_runs() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::open(folder.path()).unwrap();
    let done = AtomicBool::new(false);
    let chain = |seed: u64| {
        let sandbox = SandboxId::random();
        store.insert_sandbox(&owner(), standing(&sandbox, None, None), Durability::Lazy).unwrap();
        let mut expected = Pages::from_iter(fill(0..128, 1));
        let mut pin = step(&store, None, &fill(0..128, 1), &[]);
        for value in 2..120 {
            let first = (seed + u64::from(value) * 37) % 100;
            let writes = fill(first..first + 20, value);
            expected.extend(writes.clone());
            let parent = pin;
            pin = step(&store, Some(&parent), &writes, &[]);
            // A snapshot on its way out is either held whole or not found.
            let id = parent.id().clone();
            delete(parent);
            match store.update_sandbox(standing(&sandbox, Some(&id), None), Durability::Lazy) {
                Ok(()) => assert_eq!(memory_of(&store.pin(&id).unwrap()).len(), 128),
                other => assert_fails!(other, Error::NotFound { .. }),
            }
            assert_eq!(memory_of(&pin), expected);
        }
    };
    let rewritten = std::thread::scope(|scope| {
        let collector = scope.spawn(|| {
            let mut rewritten = 0;
            while !done.load(Ordering::Relaxed) {
                rewritten += store.collect().unwrap().rewritten_layers;
                assert_eq!(store.fsck().unwrap().snapshots, []);
            }
            rewritten + store.collect().unwrap().rewritten_layers
        });
        let results = [1, 2, 3].map(|seed| scope.spawn(move || chain(seed))).map(|thread| thread.join());
        done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(Result::is_ok));
        collector.join().unwrap()
    });
    assert!(rewritten > 0);
    assert!(store.fsck().unwrap().is_clean());
}

#[test]
fn a_template_holds_its_base_though_that_is_deleted_and_eviction_frees_its_blobs_at_once() {
    let (_folder, store) = new_store();
    let (base, pin, _) = try_step(&store, None, &[(1, 1)], &[], |_, _| ()).unwrap();
    let blob = store.blob_writer().unwrap().commit(None).unwrap().digest();
    let new = crate::NewTemplate { base: Some(base.id.clone()), ..template("t", &[blob], "") };
    let revision = store.put_template(&new).unwrap().revision;
    drop(pin);
    store.delete_snapshot(&base.id).unwrap();
    assert_eq!(store.collect().unwrap(), Collected::default());
    assert_eq!(memory_of(&store.pin(&base.id).unwrap()), Pages::from([(1, 1)]));
    assert!(store.template_root_bytes(revision).unwrap() >= base.memory_bytes);

    store.evict_template(revision).unwrap();
    let collected = store.collect().unwrap();
    assert_eq!((collected.freed_snapshots, collected.removed_blobs), (1, 1));
}
