use std::io::{self, Read};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::export::write_envelope;
use super::*;
use crate::error::Context;
use crate::tests::*;
use crate::*;

/// The export of a child, with its image but not its program.
fn sample() -> (Vec<u8>, [Digest; 2]) {
    let (_folder, store) = new_store();
    let blobs = [add_blob(&store, b"image"), add_blob(&store, b"program")];
    let root = step(&store, None, &[(1, 1), (2, 1)], &[(1, 1)]);
    let adjust = |new: &mut NewSnapshot, _: &_| (new.blobs, new.meta) = (blobs.to_vec(), "theirs".into());
    let (_, child, _) = try_step(&store, Some(&root), &[(2, 0), (4199, 2)], &[(129, 2)], adjust).unwrap();
    assert_fails!(root.export(Vec::new(), String::new(), &blobs), Error::Invalid(_));
    (exported(&child, &blobs[..1]), blobs)
}

/// An export with a right checksum around any content.
fn sealed(body: &[u8]) -> Vec<u8> {
    sealed_as(1, body)
}

fn sealed_as(format: u32, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_envelope(&mut bytes, format, |out| out.write_all(body).doing("write")).unwrap();
    bytes
}

#[test]
fn an_import_is_whole_and_its_caller_has_the_last_word() {
    let (bytes, [image, program]) = sample();
    let (_folder, store) = new_store();
    drop(store.import(&bytes[..], IMPORT).unwrap());
    let mut import = store.import(&bytes[..], IMPORT).unwrap();
    import.blobs.push(program);
    assert_fails!(import.commit(), Error::NotFound { .. });
    assert_eq!(stored_files(&store), [""; 0]);

    let mut import = store.import(&bytes[..], IMPORT).unwrap();
    assert_eq!((import.meta.as_str(), import.named_blobs()), ("theirs", &[image, program][..]));
    import.meta = "ours".into();
    let (snapshot, pin) = import.commit().unwrap();
    assert_eq!((snapshot.meta.as_str(), snapshot.parent, snapshot.blobs), ("ours", None, vec![image]));
    assert_eq!((memory_of(&pin), disk_of(&pin)), ([(1, 1), (4199, 2)].into(), [(1, 1), (129, 2)].into()));
    assert_eq!(pin.artifacts().unwrap(), *STATE);
    assert_fails!(store.blob_size(&program), Error::NotFound { .. });
}

#[test]
fn long_runs_and_large_blobs_cross_whole() {
    let ((_from, store), (_to, other)) = (new_store(), new_store());
    let image: Vec<u8> = SmallRng::seed_from_u64(1).random_iter().take((2 << 20) + 1).collect();
    let blob = add_blob(&store, &image);
    let (_, pin, _) = try_step(&store, None, &fill(3..900, 1), &[], |new, _| new.blobs = vec![blob]).unwrap();
    let (_, copy) = other.import(&exported(&pin, &[blob])[..], IMPORT).unwrap().commit().unwrap();
    assert_eq!(memory_of(&copy), memory_of(&pin));
    assert!(std::fs::read(other.blob_path(&blob)).unwrap() == image);
}

#[test]
fn an_import_of_files_has_no_memory_and_can_be_exported_again() {
    let (_folder, store) = new_store();
    let options = ImportOptions { files_only: true, ..IMPORT };
    let (_, pin) = store.import(&sample().0[..], options).unwrap().commit().unwrap();
    let (_, again) = store.import(&exported(&pin, &[])[..], IMPORT).unwrap().commit().unwrap();
    for pin in [&pin, &again] {
        assert_eq!(
            (pin.memory_len(), pin.artifacts().unwrap(), disk_of(pin)),
            (0, Artifacts::new(), [(1, 1), (129, 2)].into())
        );
        assert_fails!(pin.flat_file(), Error::Invalid(_));
    }
    let (_, booted, _) = try_step(&store, Some(&pin), &[(5, 5)], &[], |new, _| new.booted = true).unwrap();
    delete(pin);
    store.collect().unwrap();
    assert_eq!(memory_of(&booted), [(5, 5)].into());
    assert!(store.fsck().unwrap().is_clean());
}

#[test]
fn an_export_that_is_cut_or_altered_anywhere_is_refused_and_leaves_nothing() {
    let bytes = sample().0;
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::open(folder.path()).unwrap();
    for at in 0..bytes.len() {
        assert_fails!(store.import(&bytes[..at], IMPORT), Error::Damaged(_));
        for bit in [0x01, 0x10] {
            let mut altered = bytes.clone();
            altered[at] ^= bit;
            assert_fails!(store.import(&altered[..], IMPORT), Error::Damaged(_) | Error::Invalid(_));
        }
    }
    assert_fails!(store.import(bytes.as_slice().chain(&[0][..]), IMPORT), Error::Damaged(_));
    assert_eq!(stored_files(&store), [""; 0]);
}

#[test]
fn an_export_that_lies_is_refused() {
    let (_folder, store) = new_store();
    let import = |changes: serde_json::Value, runs: &[(u64, u64)], tail: &[u8]| {
        let mut manifest = json!({"name": null, "labels": {}, "meta": "", "state_bytes": 0, "memory_bytes": 1 << 30,
                                  "disk_bytes": 4096, "blobs": [], "carried": []});
        manifest.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let json = manifest.to_string();
        let mut body = [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
        for &(first, count) in runs {
            body.extend([count, first].map(u64::to_le_bytes).as_flattened());
            body.extend(vec![1; to_usize(count.min(300) * PAGE)]);
        }
        store.import(&sealed(&[&body, &[0; 16][..], tail].concat())[..], IMPORT).map(drop)
    };
    let blob = json!({"digest": Digest::of(b"a"), "bytes": 1});
    import(json!({"carried": [blob], "from_a_later_version": 1}), &[(0, 1), (1, 256)], b"a").unwrap();
    for runs in
        [&[(1, 1), (0, 1)][..], &[(0, 2), (1, 1)], &[(1 << 18, 1)], &[(u64::MAX, 1)], &[(0, 257)], &[(0, u64::MAX)]]
    {
        assert_fails!(import(json!({}), runs, b""), Error::Damaged(_));
    }
    for size in ["state_bytes", "memory_bytes", "disk_bytes"] {
        assert_fails!(import(json!({size: 1_u64 << 62}), &[], b""), Error::Invalid(_));
    }
    assert_fails!(import(json!({"disk_bytes": 100}), &[], b""), Error::Invalid(_));
    assert_fails!(import(json!({"name": "../x"}), &[], b""), Error::Damaged(_));
    assert_fails!(import(json!({"carried": [blob]}), &[], b"b"), Error::Damaged(_));
    assert_fails!(import(json!({"carried": [blob, blob]}), &[], b"aa"), Error::Damaged(_));
    assert_fails!(import(json!({}), &[], b"more"), Error::Damaged(_));
    assert_fails!(store.import(&sealed(&u64::MAX.to_le_bytes())[..], IMPORT), Error::Invalid(_));
    assert_eq!(stored_files(&store), [""; 0]);
}

#[test]
fn any_content_under_a_right_checksum_is_refused_or_makes_a_sound_snapshot() {
    let bytes = sample().0;
    let body = zstd::decode_all(&bytes[24..bytes.len() - 16]).unwrap();
    // Pages may hold anything, so the changes go where the bytes vary: the manifest and the heads of runs.
    let targets: Vec<_> = (1..body.len()).filter(|&i| body[i] != body[i - 1] || body[i] == 0).collect();
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (store, mut rng) = (Store::open(folder.path()).unwrap(), SmallRng::seed_from_u64(2));
    for _ in 0..500 {
        let mut body = body.clone();
        body[targets[rng.random_range(0..targets.len())]] = rng.random();
        match store.import(&sealed(&body)[..], IMPORT) {
            Ok(import) => drop(import.commit().unwrap()),
            refused => assert_fails!(refused, Error::Damaged(_) | Error::Invalid(_)),
        }
    }
    let report = store.fsck().unwrap();
    assert!(report.is_clean() && (1..500).contains(&report.checked_snapshots), "{report:?}");
}

#[test]
fn an_import_is_bounded() {
    let (_folder, store) = new_store();
    let bytes = sample().0;
    assert_fails!(store.import(&bytes[..], ImportOptions { max_bytes: 4 * PAGE, ..IMPORT }), Error::Invalid(_));
    assert_fails!(store.import(&bytes[..], ImportOptions { reserve_bytes: u64::MAX, ..IMPORT }), Error::NoSpace(_));
    // A frame of empty blocks, which never ends and yields nothing.
    let start = [preamble(1), vec![0x28, 0xb5, 0x2f, 0xfd, 0, 0]].concat();
    let endless = start.as_slice().chain(io::repeat(0));
    assert_fails!(store.import(endless, ImportOptions { max_bytes: 1 << 20, ..IMPORT }), Error::Invalid(_));
}

#[test]
fn a_newer_export_and_a_failing_source_are_not_called_damage() {
    let (folder, store) = new_store();
    assert_fails!(store.import(&preamble(3)[..], IMPORT), Error::NewerFormat { found: 3, .. });
    let unreadable = std::fs::File::open(folder.path()).unwrap();
    assert_fails!(store.import(sample().0[..60].chain(unreadable), IMPORT), Error::Io { .. });
}

#[test]
fn an_export_with_a_bad_list_of_artifacts_is_refused() {
    let (_folder, store) = new_store();
    let field = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    let import = |list: &[&[u8]]| {
        let list = list.concat();
        let manifest = json!({"name": null, "labels": {}, "meta": "", "state_bytes": list.len(), "memory_bytes": 4096,
                              "disk_bytes": 4096, "blobs": [], "carried": []});
        let body = [field(manifest.to_string().as_bytes()), list, vec![0; 16]].concat();
        store.import(&sealed_as(2, &body)[..], IMPORT).map(drop)
    };
    let (name, content) = (&field(b"a")[..], &field(b"content")[..]);
    import(&[name, content]).unwrap();
    for list in [&[name][..], &[name, &content[..9]], &[name, &[0xff; 8]], &[name, content, name, content]] {
        assert_fails!(import(list), Error::Damaged(_));
    }
    assert_fails!(import(&[&field(b"../a"), content]), Error::Invalid(_));
}
