//! Pruning, and erasing a tenant.

use super::tenants::{ids_of, step_of, tenant};
use super::*;

fn add_root(store: &Store, template: &Template, key: &str) -> Pin {
    let adjust = |new: &mut NewSnapshot, _: &_| {
        (new.tenant, new.blobs) = (template.tenant.clone(), template.blobs.clone());
        new.template_root = Some(TemplateRoot { revision: template.revision, key: key.into() });
    };
    try_step(store, None, &fill(0..8, 1), &[(1, 1)], adjust).unwrap().1
}

#[test]
fn pruning_frees_refused_roots_and_idle_caches_and_nothing_that_a_user_made() {
    let (_folder, store) = new_store();
    let (base, image) = (step(&store, None, &[(9, 9)], &[]), add_blob(&store, b"just uploaded"));
    let made = store.put_template(&NewTemplate { base: Some(base.id().clone()), ..template("t", &[], "") }).unwrap();
    let base_id = base.id().clone();
    delete(base);
    let [kept, stale, in_use] = ["kept", "stale", "in use"].map(|key| add_root(&store, &made, key));
    let child = step(&store, Some(&stale), &[(0, 2)], &[]).id().clone();
    store.insert_sandbox(&owner(), standing(&SandboxId::random(), Some(in_use.id()), None), Durability::Lazy).unwrap();
    let [idle_file, used_file] = [&kept, &in_use].map(|pin| pin.flat_file().unwrap());
    drop((kept, stale));

    assert_eq!(store.prune(|key| key == "kept").unwrap().freed_snapshots, 1);
    let has_root = |key| store.template_root(made.revision, key).unwrap().is_some();
    assert_eq!(["kept", "stale", "in use"].map(has_root), [true, false, false]);
    assert_eq!([idle_file.exists(), used_file.exists()], [false, true]);
    assert_eq!(memory_of(&store.pin(&child).unwrap()).len(), 8);
    assert_eq!(memory_of(&store.pin(&base_id).unwrap()), [(9, 9)].into());
    store.verify_blob(&image).unwrap();
    assert!(store.fsck().unwrap().is_clean());
}

fn is_in_any_file(store: &Store, text: &str) -> bool {
    let holds =
        |path: &String| fs::read(store.root().join(path)).unwrap().windows(text.len()).any(|it| it == text.as_bytes());
    files_in(store.root()).keys().any(holds)
}

#[test]
fn nothing_of_an_erased_tenant_stays_in_any_file() {
    let (_folder, store) = new_store();
    let [ann, bob] = ["erased-tenant", "bob"].map(tenant);
    let [own, common] =
        [&b"private image"[..], b"common image"].map(|bytes| store.pin_blob(&add_blob(&store, bytes)).unwrap());
    for (who, image) in [(&ann, &own), (&bob, &common), (&ann, &common)] {
        store.add_image(who, image).unwrap();
    }
    let [own, common] = [own, common].map(|pin| pin.digest());
    let his = step_of(&bob, &store, None, &[(1, 1)]);
    let made = store.put_template(&NewTemplate { tenant: ann.clone(), ..template("t", &[own], "private") }).unwrap();
    let adjust = |new: &mut NewSnapshot, _: &_| (new.tenant, new.meta) = (ann.clone(), "private".repeat(2000));
    try_step(&store, Some(&add_root(&store, &made, "small")), &[(3, 3)], &[(3, 3)], adjust).unwrap();
    store.put_request(&Request { tenant: ann.clone(), ..request("key", "private") }, Durability::Lazy).unwrap();
    let sandbox = SandboxId::random();
    let row = SandboxState { meta: "private".into(), ..standing(&sandbox, Some(his.id()), None) };
    store.insert_sandbox(&ann, row, Durability::Lazy).unwrap();
    assert_fails!(store.erase_tenant(&ann), Error::Invalid(_));
    assert_eq!(ids_of(&store, &ann).len(), 3);
    store.delete_sandbox(&sandbox, Durability::Lazy).unwrap();
    assert!(is_in_any_file(&store, "private"));

    store.erase_tenant(&ann).unwrap();
    assert!(!is_in_any_file(&store, "private") && !is_in_any_file(&store, ann.as_str()));
    assert_eq!(stored_files(&store), [format!("blobs/{}", common.hex()), "data/1.disk".into(), "data/1.layer".into()]);
    assert_eq!(store.image_size(&bob, &common).unwrap(), 12);
    assert_eq!((store.tenants().unwrap(), disk_of(&his)), (vec![bob], [(1, 1)].into()));
    step(&store, None, &[], &[]);
    assert!(store.fsck().unwrap().is_clean());
}

#[test]
fn an_erased_tenants_shared_root_stays_whole_for_those_who_use_it() {
    for erased in [tenant("ann"), owner()] {
        let ((_folder, store), bob) = (new_store(), tenant("bob"));
        let image = add_blob(&store, b"image");
        let shared = NewTemplate { tenant: erased.clone(), shared: true, ..template("t", &[image], "") };
        let root = add_root(&store, &store.put_template(&shared).unwrap(), "small");
        let (sandbox, root_id) = (SandboxId::random(), root.id().clone());
        store.insert_sandbox(&bob, standing(&sandbox, Some(&root_id), None), Durability::Lazy).unwrap();
        step_of(&erased, &store, Some(&root), &[(2, 2)]);
        let his = step_of(&bob, &store, Some(&root), &[(3, 3)]);
        drop(root);

        store.erase_tenant(&erased).unwrap();
        assert!(!store.tenants().unwrap().contains(&erased));
        assert_eq!((ids_of(&store, &erased), store.stored_bytes(&erased).unwrap()), (vec![], 0));
        assert_eq!(ids_of(&store, &bob), [root_id.clone(), his.id().clone()]);
        assert_eq!(memory_of(&store.pin(&root_id).unwrap()).len(), 8);
        store.verify_blob(&image).unwrap();

        store.delete_sandbox(&sandbox, Durability::Lazy).unwrap();
        store.collect().unwrap();
        assert_eq!((memory_of(&his).len(), disk_of(&his)), (8, [(1, 1), (3, 3)].into()));
        delete(his);
        store.collect().unwrap();
        assert_eq!((stored_files(&store), store.tenants().unwrap()), (vec![], vec![]));
    }
}
