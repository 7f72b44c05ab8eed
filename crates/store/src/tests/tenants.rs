//! What one tenant has, another doesn't find.

use super::*;

pub(super) fn tenant(name: &str) -> Tenant {
    name.parse().unwrap()
}

pub(super) fn step_of(owner: &Tenant, store: &Store, parent: Option<&Pin>, disk: &[(u64, u8)]) -> Pin {
    try_step(store, parent, &[], disk, |new, _| new.tenant = owner.clone()).unwrap().1
}

pub(super) fn ids_of(store: &Store, tenant: &Tenant) -> Vec<SnapshotId> {
    store.snapshots(tenant, &SnapshotFilter::default(), 0, 9).unwrap().into_iter().map(|it| it.id).collect()
}

#[test]
fn a_tenant_is_a_dns_label() {
    for good in ["a", "0", "a-b", &"a".repeat(63)] {
        assert_eq!(tenant(good).as_str(), good);
    }
    for bad in ["", "-a", "a-", "A", "a.b", "a/b", "é", &"a".repeat(64)] {
        assert_fails!(bad.parse::<Tenant>(), Error::Invalid(_));
    }
}

#[test]
fn snapshots_and_their_names_are_each_tenants_own() {
    let (_folder, store) = new_store();
    let [ann, bob] = ["ann", "bob"].map(tenant);
    let named = |owner: &Tenant| {
        try_step(&store, None, &[], &[], |new, _| (new.tenant, new.name) = (owner.clone(), Some(name("n"))))
    };
    let hers = named(&ann).unwrap().0;
    assert_fails!(store.find_snapshot(&bob, &"n".parse().unwrap()), Error::NotFound { .. });
    assert_fails!(store.find_snapshot(&bob, &hers.id.clone().into()), Error::NotFound { .. });
    let of_her_tree = SnapshotFilter { tree: Some(hers.id.clone()), ..SnapshotFilter::default() };
    assert_eq!(store.snapshots(&bob, &of_her_tree, 0, 9).unwrap(), []);

    let his = named(&bob).unwrap().0;
    assert_fails!(named(&bob), Error::NameTaken(_));
    assert_eq!(store.find_snapshot(&ann, &"n".parse().unwrap()).unwrap(), hers);
    assert_eq!([ids_of(&store, &ann), ids_of(&store, &bob)], [[hers.id], [his.id]]);
    assert_eq!(store.tenants().unwrap(), [ann, bob]);
}

#[test]
fn a_tenant_sees_anothers_root_once_its_sandbox_has_started_from_it() {
    let (_folder, store) = new_store();
    let [ann, bob, eve] = ["ann", "bob", "eve"].map(tenant);
    let root = step_of(&ann, &store, None, &[]);
    let hers = step_of(&ann, &store, Some(&root), &[]);
    assert!(!store.has_readers(root.id()).unwrap());

    store.insert_sandbox(&bob, standing(&SandboxId::random(), Some(root.id()), None), Durability::Lazy).unwrap();
    let his = step_of(&bob, &store, Some(&root), &[]);
    assert!(store.has_readers(root.id()).unwrap());
    assert_eq!(store.find_snapshot(&bob, &root.id().clone().into()).unwrap().tenant, ann);
    assert_eq!(ids_of(&store, &bob), [root.id().clone(), his.id().clone()]);
    assert_eq!(ids_of(&store, &ann), [root.id().clone(), hers.id().clone()]);
    assert_eq!(ids_of(&store, &eve), []);
    assert_eq!(store.snapshots(&bob, &SnapshotFilter::default(), 0, 1).unwrap(), [root.snapshot().clone()]);
}

#[test]
fn a_tenants_own_template_wins_over_a_shared_one() {
    let (_folder, store) = new_store();
    let [ann, bob] = ["ann", "bob"].map(tenant);
    let put = |owner: &Tenant, shared| {
        store.put_template(&NewTemplate { tenant: owner.clone(), shared, ..template("t", &[], "") })
    };
    let private = put(&ann, false).unwrap();
    assert_fails!(store.template(&bob, &name("t")), Error::NotFound { .. });
    assert_eq!(store.templates(&bob, None, 9).unwrap(), []);

    let shared = put(&ann, true).unwrap();
    assert_eq!(shared.revision, private.revision);
    assert_eq!(store.templates(&bob, None, 9).unwrap(), [shared]);
    assert_fails!(store.delete_template(&bob, &name("t")), Error::NotFound { .. });
    assert_fails!(put(&bob, true), Error::NameTaken(_));

    let his = put(&bob, false).unwrap();
    assert_eq!(store.templates(&bob, None, 9).unwrap(), [his]);
    assert_eq!(store.template(&ann, &name("t")).unwrap().tenant, ann);
}

#[test]
fn a_digest_gives_a_tenant_no_image() {
    let (_folder, store) = new_store();
    let [ann, bob] = ["ann", "bob"].map(tenant);
    let image = add_blob(&store, b"image");
    store.add_image(&ann, &store.pin_blob(&image).unwrap()).unwrap();
    let share =
        |shared| store.put_template(&NewTemplate { tenant: ann.clone(), shared, ..template("t", &[image], "") });
    share(false).unwrap();
    assert_eq!(store.image_size(&ann, &image).unwrap(), 5);
    assert_fails!(store.image_size(&bob, &image), Error::NotFound { .. });
    share(true).unwrap();
    assert_eq!(store.image_size(&bob, &image).unwrap(), 5);
    assert_eq!([&ann, &bob].map(|tenant| store.stored_bytes(tenant).unwrap()), [5, 0]);

    // An hour on, it is hers only as long as she uses it.
    store.0.catalog.write(Durability::Lazy, |db| Ok(db.execute("UPDATE images SET added = 0", [])?)).unwrap();
    assert_eq!(store.stored_bytes(&ann).unwrap(), 5);
    store.delete_template(&ann, &name("t")).unwrap();
    assert_fails!(store.image_size(&ann, &image), Error::NotFound { .. });
    assert_eq!(store.stored_bytes(&ann).unwrap(), 0);
}

#[test]
fn an_import_and_its_image_belong_to_the_importer() {
    let (_folder, store) = new_store();
    let (bob, image) = (tenant("bob"), add_blob(&store, b"image"));
    let (_, pin, _) = try_step(&store, None, &[], &fill(0..8, 1), |new, _| new.blobs = vec![image]).unwrap();
    let mut import = store.import(&exported(&pin, &[image])[..], IMPORT).unwrap();
    import.tenant = bob.clone();
    let expected = import.bytes();
    let (copy, _) = import.commit().unwrap();
    assert_eq!(ids_of(&store, &bob), [copy.id]);
    assert_eq!(store.stored_bytes(&bob).unwrap(), copy.memory_bytes + 8 * PAGE + 5);
    assert!((8 * PAGE..9 * PAGE).contains(&expected), "{expected}");
}

#[test]
fn an_import_stops_a_byte_past_its_room_and_skipped_memory_takes_none() {
    let (_folder, store) = new_store();
    let export = exported(&step(&store, None, &fill(0..50, 1), &fill(0..8, 1)), &[]);
    for (files_only, pages) in [(false, 58), (true, 8)] {
        let within = |room| store.import_within(&export[..], ImportOptions { files_only, ..IMPORT }, room);
        let bytes = within(u64::MAX).unwrap().bytes();
        assert_eq!(bytes / PAGE, pages);
        within(bytes).unwrap();
        assert_fails!(within(bytes - 1), Error::OverQuota { .. });
    }
}

#[test]
fn a_tenants_requests_neither_show_nor_push_out_anothers() {
    let (_folder, store) = new_store();
    let [ann, bob] = ["ann", "bob"].map(tenant);
    store.put_request(&Request { tenant: ann.clone(), ..request("key", "hers") }, Durability::Lazy).unwrap();
    assert_eq!(store.request(&bob, "key").unwrap(), None);
    let put = |db: &_, i: u64| {
        crate::records::requests::put(db, &Request { tenant: bob.clone(), ..request(&i.to_string(), "his") })
    };
    store.0.catalog.write(Durability::Lazy, |db| (0..=limits::REQUESTS).try_for_each(|i| put(db, i))).unwrap();
    assert_eq!([store.request(&bob, "0").unwrap(), store.request(&ann, "key").unwrap()], [None, Some("hers".into())]);
}

#[test]
fn a_tenants_snapshots_are_listed_through_an_index() {
    use crate::catalog::Sql;
    use crate::records::snapshots::OWN;
    let (_folder, store) = new_store();
    let sql =
        format!("EXPLAIN QUERY PLAN SELECT seq FROM snapshots WHERE {OWN} AND seq > 0 AND NOT deleted ORDER BY seq");
    let plan: Vec<String> = store.0.catalog.read(|db| db.all(&sql, ["ann"], |row| row.get(3))).unwrap();
    assert!(matches!(&plan[..], [step] if step.contains("snapshots_by_tenant (tenant=? AND seq>?)")), "{plan:?}");
}
