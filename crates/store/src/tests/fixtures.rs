//! Every later version must open what `fixtures/` holds. Never make those files again: add new ones for a new format.

use super::*;

fn check_tip(pin: &Pin) {
    assert_eq!(memory_of(pin), Pages::from_iter([fill(0..4, 2), fill(4..8, 1), vec![(4199, 3)]].concat()));
    assert_eq!(disk_of(pin), Pages::from([(1, 1), (129, 2)]));
    assert_eq!(pin.artifacts().unwrap(), *STATE);
    let snapshot = pin.snapshot();
    assert_eq!((&snapshot.name, snapshot.meta.as_str()), (&Some(name("tip")), r#"{"cpus":1}"#));
    assert_eq!(snapshot.labels, Labels::from([("step".into(), "3".into())]));
    assert_eq!(fs::read(pin.store().blob_path(&snapshot.blobs[0])).unwrap(), b"image");
    assert!(pin.store().fsck().unwrap().is_clean());
}

/// It holds a shared template whose root another tenant reads, the rewritten layer of a collected snapshot, `tip`, a
/// sandbox and a request.
#[test]
fn a_store_of_format_1_opens() {
    let folder = tempfile::tempdir().unwrap();
    let archive = zstd::Decoder::new(&include_bytes!("../../fixtures/store-1.tar.zst")[..]).unwrap();
    tar::Archive::new(archive).unpack(folder.path()).unwrap();
    let store = Store::open(folder.path()).unwrap();
    let root =
        store.template_root(store.template(&owner(), &name("base")).unwrap().revision, "small").unwrap().unwrap();
    let tip = store.pin(store.sandboxes(0, 9).unwrap()[0].head.as_ref().unwrap()).unwrap();
    check_tip(&tip);
    let other = "other".parse().unwrap();
    assert_eq!(store.template(&other, &name("base")).unwrap().options, "options");
    assert_eq!(store.find_snapshot(&other, &root.id.clone().into()).unwrap(), root);
    assert!(store.stored_bytes(&owner()).unwrap() > root.memory_bytes);
    assert_eq!(tip.snapshot().parent, Some(root.id));
    assert_eq!(store.request(&owner(), "key").unwrap().as_deref(), Some("result"));
    assert_eq!(memory_of(&step(&store, Some(&tip), &[(9, 9)], &[])).len(), 10);
}

#[test]
fn an_export_of_format_1_imports() {
    let (_folder, store) = new_store();
    let bytes = include_bytes!("../../fixtures/export-1.sandtree");
    check_tip(&store.import(&bytes[..], IMPORT).unwrap().commit().unwrap().1);
}
