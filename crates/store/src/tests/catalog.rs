use std::io::Write;
use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn ids_names_and_digests_are_checked() {
    let id = SandboxId::random();
    assert_eq!(serde_json::from_str::<SandboxId>(&serde_json::to_string(&id).unwrap()).unwrap(), id);
    for bad in ["", "sb-", "sn-a", "sb-A", "sb-../x", "sb-a-", &format!("sb-{}", "a".repeat(61))] {
        assert_fails!(bad.parse::<SandboxId>(), Error::Invalid(_));
    }
    for good in ["a", "0/b.c_D-e", "sbx", &"a".repeat(128)] {
        assert_eq!(good.parse::<SnapshotRef>().unwrap(), SnapshotRef::Name(name(good)));
    }
    for bad in ["", "-a", "/a", "a b", "é", "sb-a", "sn-a", &"a".repeat(129)] {
        assert_fails!(bad.parse::<Name>(), Error::Invalid(_));
    }
    let empty = "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    assert_eq!(empty.parse::<Digest>().unwrap(), Digest::of(b""));
    for bad in [&empty[7..], &empty[..69], &empty.replace('e', "E")] {
        assert_fails!(bad.parse::<Digest>(), Error::Invalid(_));
    }
}

#[test]
fn a_store_is_open_in_one_place_at_a_time() {
    let (folder, store) = new_store();
    assert_fails!(Store::open(folder.path()), Error::InUse(_));
    drop(store);
    Store::open(folder.path()).unwrap();
}

#[test]
fn opening_removes_leftovers_and_nothing_else() {
    let (folder, store) = new_store();
    step(&store, None, &[(1, 1)], &[]);
    fs::create_dir(folder.path().join("jails")).unwrap();
    fs::write(folder.path().join("jails/disk"), "theirs").unwrap();
    let before = stored_files(&store);
    drop(store);
    for leftover in ["tmp/x", "data/2.layer", "data/2.disk", "blobs/00", "flat/2.x"] {
        fs::write(folder.path().join(leftover), "half made").unwrap();
    }
    assert_eq!(stored_files(&Store::open(folder.path()).unwrap()), before);
    assert_eq!(fs::metadata(folder.path()).unwrap().mode() & 0o777, 0o700);
}

#[test]
fn a_store_that_lost_its_catalog_is_refused_and_not_emptied() {
    let (folder, store) = new_store();
    step(&store, None, &[(1, 1)], &[]);
    drop(store);
    fs::remove_file(folder.path().join("catalog.db")).unwrap();
    assert_fails!(Store::open(folder.path()), Error::Damaged(_));
    assert!(folder.path().join("data/1.layer").exists());
}

#[test]
fn a_blob_can_be_run_but_not_written() {
    let _alone = SPAWNING.lock();
    let (_folder, store) = new_store();
    let blob = store.add_blob_file(Path::new("/bin/sh")).unwrap();
    assert_eq!(blob.digest(), Digest::of(&fs::read("/bin/sh").unwrap()));
    assert_eq!(fs::metadata(blob.path()).unwrap().mode() & 0o777, 0o555);
    assert_eq!(std::process::Command::new(blob.path()).args(["-c", "exit 7"]).status().unwrap().code(), Some(7));
}

#[test]
fn a_blob_keeps_its_bytes_and_its_zeros_take_no_space() {
    let (_folder, store) = new_store();
    let bytes = [vec![1; 70_001], vec![0; 3 << 20], vec![2; 5], vec![0; 1 << 20]].concat();
    let mut writer = store.blob_writer().unwrap();
    bytes.chunks(333_333).for_each(|piece| writer.write_all(piece).unwrap());
    let blob = writer.commit(Some(&Digest::of(&bytes))).unwrap();
    assert!(fs::read(blob.path()).unwrap() == bytes);
    assert_eq!(store.blob_size(&blob.digest()).unwrap(), bytes.len() as u64);
    let first = fs::metadata(blob.path()).unwrap();
    assert!(first.blocks() * 512 < 1 << 20);
    add_blob(&store, &bytes);
    assert_eq!(fs::metadata(blob.path()).unwrap().ino(), first.ino());
}

#[test]
fn a_blob_with_the_wrong_digest_leaves_nothing() {
    let (_folder, store) = new_store();
    let mut writer = store.blob_writer().unwrap();
    writer.append(b"this").unwrap();
    assert_fails!(writer.commit(Some(&Digest::of(b"that"))), Error::Invalid(_));
    assert_fails!(store.pin_blob(&Digest::of(b"this")), Error::NotFound { .. });
    assert_eq!(stored_files(&store), [""; 0]);
}

#[test]
fn a_root_belongs_to_the_revision_of_the_template_that_it_was_made_from() {
    let (_folder, store) = new_store();
    let (base, blobs) = (name("base"), [add_blob(&store, b"b"), add_blob(&store, b"a")]);
    let first = store.put_template(&template("base", &blobs, "1")).unwrap();
    let make_root = || {
        let root = TemplateRoot { revision: first.revision, key: "small".into() };
        try_step(&store, None, &[], &[], |new, _| new.template_root = Some(root)).unwrap().0
    };
    let root = make_root();
    assert_eq!(store.put_template(&template("base", &blobs, "1")).unwrap(), first);
    store.collect().unwrap();
    assert_eq!(store.template_root(store.template(&owner(), &base).unwrap().revision, "small").unwrap(), Some(root));
    assert_eq!(store.template_root(store.template(&owner(), &base).unwrap().revision, "large").unwrap(), None);

    assert_fails!(store.put_template(&template("base", &[Digest::of(b"absent")], "2")), Error::NotFound { .. });
    assert_eq!(store.template(&owner(), &base).unwrap().blobs, blobs);
    store.put_template(&template("base", &blobs, "2")).unwrap();
    make_root();
    assert_eq!(store.template_root(store.template(&owner(), &base).unwrap().revision, "small").unwrap(), None);
    assert_eq!(store.collect().unwrap().freed_snapshots, 2);
}

#[test]
fn templates_are_listed_by_name_in_pages() {
    let (_folder, store) = new_store();
    let [c, a, b] = ["c", "a", "b"].map(|text| store.put_template(&template(text, &[], "")).unwrap());
    assert_eq!(store.templates(&owner(), None, 2).unwrap(), [a, b.clone()]);
    assert_eq!(store.templates(&owner(), Some(&b.name), 2).unwrap(), [c]);
    store.delete_template(&owner(), &b.name).unwrap();
    assert_fails!(store.template(&owner(), &b.name), Error::NotFound { .. });
    assert_fails!(store.delete_template(&owner(), &b.name), Error::NotFound { .. });
}

#[test]
fn changes_to_sandboxes_are_all_or_none() {
    let (_folder, store) = new_store();
    let root = step(&store, None, &[], &[]);
    let request = request("fork", "ids");
    let mut changes: Vec<_> = (0..64)
        .map(|_| SandboxChange::Insert(owner(), standing(&SandboxId::random(), Some(root.id()), None)))
        .collect();
    changes.push(SandboxChange::Insert(owner(), standing(&SandboxId::random(), None, Some(&SnapshotId::random()))));
    assert_fails!(store.change_sandboxes(&changes, Some(&request), Durability::Synced), Error::NotFound { .. });
    assert_eq!((store.sandboxes(0, 100).unwrap(), store.request(&owner(), "fork").unwrap()), (vec![], None));

    store.change_sandboxes(&changes[..64], Some(&request), Durability::Synced).unwrap();
    assert_fails!(store.change_sandboxes(&changes[..1], None, Durability::Lazy), Error::Invalid(_));
    let first = store.sandboxes(0, 60).unwrap();
    assert_eq!((first.len(), store.sandboxes(first[59].seq, 60).unwrap().len()), (60, 4));
    assert_eq!(store.sandbox(&first[0].id).unwrap().head.as_ref(), Some(root.id()));
    assert_eq!(store.request(&owner(), "fork").unwrap().as_deref(), Some("ids"));
}

#[test]
fn requests_are_bounded_in_number_and_age() {
    let (_folder, store) = new_store();
    let put = |db: &_, i: u64| crate::records::requests::put(db, &request(&i.to_string(), "ok"));
    store.0.catalog.write(Durability::Lazy, |db| (0..=limits::REQUESTS).try_for_each(|i| put(db, i))).unwrap();
    collect_after(&store, 23);
    assert_eq!(
        [store.request(&owner(), "0").unwrap(), store.request(&owner(), "1").unwrap()],
        [None, Some("ok".into())]
    );
    collect_after(&store, 25);
    assert_eq!(store.request(&owner(), &limits::REQUESTS.to_string()).unwrap(), None);
}

#[test]
fn snapshots_are_found_by_name_label_sandbox_and_tree() {
    let (_folder, store) = new_store();
    let sandbox = SandboxId::random();
    let labels = |pairs: &[(&str, &str)]| pairs.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect::<Labels>();
    let (a, pin, _) = try_step(&store, None, &[], &[], |new, _| new.labels = labels(&[("k", "' OR 1")])).unwrap();
    let (b, ..) = try_step(&store, Some(&pin), &[], &[], |new, _| {
        (new.name, new.sandbox) = (Some(name("b")), Some(sandbox.clone()));
        new.labels = labels(&[("k", "' OR 1"), ("x", "y")]);
    })
    .unwrap();
    let c = step(&store, None, &[], &[]).snapshot().clone();
    let all = SnapshotFilter::default;
    let find = |filter, after, limit| {
        Vec::from_iter(store.snapshots(&owner(), &filter, after, limit).unwrap().iter().map(|it| it.seq))
    };
    assert_eq!((find(all(), 0, 2), find(all(), b.seq, 2)), (vec![a.seq, b.seq], vec![c.seq]));
    assert_eq!(find(SnapshotFilter { labels: a.labels.clone(), ..all() }, 0, 9), [a.seq, b.seq]);
    assert_eq!(find(SnapshotFilter { labels: b.labels.clone(), ..all() }, 0, 9), [b.seq]);
    assert_eq!(find(SnapshotFilter { sandbox: Some(sandbox), ..all() }, 0, 9), [b.seq]);
    assert_eq!(find(SnapshotFilter { tree: Some(a.id), ..all() }, 0, 9), [a.seq, b.seq]);
    assert_eq!(store.find_snapshot(&owner(), &"b".parse().unwrap()).unwrap(), b);

    store.delete_snapshot(&b.id).unwrap();
    assert_fails!(store.snapshot(&b.id), Error::NotFound { .. });
    assert_fails!(store.pin(&b.id), Error::NotFound { .. });
    try_step(&store, None, &[], &[], |new, _| new.name = Some(name("b"))).unwrap();
}
