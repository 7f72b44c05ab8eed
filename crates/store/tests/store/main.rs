use sandtree_store::*;
use std::os::unix::fs::FileExt;
#[test]
fn a_snapshot_reads_back_after_reopening() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let blob = store.add_blob_file("/bin/true".as_ref()).unwrap().digest();
    let name: Name = "base".parse().unwrap();
    let template = store.put_template(&name, &[blob], "{}").unwrap();
    let sb = SandboxId::random();
    store
        .insert_sandbox(SandboxState { id: sb.clone(), head: None, base: None, meta: "".into() }, Durability::Lazy)
        .unwrap();
    let disk = tempfile::tempfile().unwrap();
    disk.set_len(1 << 30).unwrap();
    let mut parent = None;
    for i in 1..4_u8 {
        let memory = tempfile::tempfile().unwrap();
        memory.set_len(512 << 20).unwrap();
        memory.write_all_at(&[i; 8192], u64::from(i) << 24).unwrap();
        disk.write_all_at(&[i; 8192], u64::from(i) << 24).unwrap();
        let mut draft = store.begin_snapshot(0).unwrap();
        draft.clone_disk(&disk).unwrap();
        let mut new = NewSnapshot::new(parent.as_ref(), &memory, 512 << 20, b"state");
        new.advance =
            Some(SandboxState { id: sb.clone(), head: Some(draft.id().clone()), base: None, meta: "x".into() });
        new.template_root = (i == 1).then(|| TemplateRoot { revision: template.revision, key: "k".into() });
        new.request = Some(Request { key: "r".into(), result: "s".into() });
        new.blobs = vec![blob];
        parent = Some(draft.commit(new).unwrap().1);
    }
    drop((parent, store));
    let store = Store::open(dir.path()).unwrap();
    assert!(store.template_root(&name, "k").unwrap().is_some());
    assert_eq!(store.snapshots(&SnapshotFilter::default(), 0, 10).unwrap().len(), 3);
    let pin = store.pin(&store.sandbox(&sb).unwrap().head.unwrap()).unwrap();
    let mut page = [0; 4096];
    pin.read_pages(2 << 12, &mut page).unwrap();
    assert_eq!(page, [2; 4096]);
    assert_eq!(pin.state().unwrap(), b"state");
    pin.clone_disk_to(&dir.path().join("d")).unwrap();
    assert!(pin.flat_file().unwrap().exists());
}
