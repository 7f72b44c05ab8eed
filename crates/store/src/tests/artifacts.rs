//! Named artifacts, in layers and exports.

use super::*;

fn snapshot_with(store: &Store, artifacts: &Artifacts) -> Result<Pin> {
    let mut draft = store.begin_snapshot(0)?;
    draft.clone_disk(&sparse_file(1, &[]))?;
    Ok(draft.commit(NewSnapshot::new(None, crate::Memory::Pages(&sparse_file(1, &[]), PAGE), artifacts))?.1)
}

#[test]
fn artifacts_come_back_and_a_vm_state_alone_stays_in_format_1() {
    let (_folder, store) = new_store();
    let mut several = STATE.clone();
    several.extend([("core-1.img".into(), vec![7; 5000]), ("empty".into(), vec![])]);
    for (artifacts, format) in [(&Artifacts::new(), 1_u64), (&STATE, 1), (&several, 2)] {
        let pin = snapshot_with(&store, artifacts).unwrap();
        let (layer, export) = (fs::read(store.0.layout.layer(pin.seq())).unwrap(), exported(&pin, &[]));
        assert_eq!([&layer[8..16], &export[8..16]], [format.to_le_bytes(); 2]);
        if *artifacts == *STATE {
            assert_eq!(&layer[PAGE_SIZE..], b"state");
        }
        let (_, copy) = store.import(&export[..], IMPORT).unwrap().commit().unwrap();
        assert_eq!([&pin.artifacts().unwrap(), &copy.artifacts().unwrap()], [artifacts; 2]);
    }
    assert!(store.fsck().unwrap().is_clean());
}

#[test]
fn artifacts_past_their_limits_or_with_unsafe_names_are_refused() {
    let (_folder, store) = new_store();
    let many = |count: usize, bytes| (0..count).map(|i| (i.to_string(), vec![0; bytes])).collect::<Artifacts>();
    snapshot_with(&store, &many(limits::ARTIFACTS, 0)).unwrap().artifacts().unwrap();
    assert_fails!(snapshot_with(&store, &many(limits::ARTIFACTS + 1, 0)), Error::Invalid(_));
    assert_fails!(snapshot_with(&store, &many(2, limits::STATE_BYTES / 2)), Error::Invalid(_));
    for name in ["", "..", "a/b", &"a".repeat(129)] {
        assert_fails!(snapshot_with(&store, &[(name.into(), vec![])].into()), Error::Invalid(_));
    }
}
