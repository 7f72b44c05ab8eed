//! Charges and reported usage, against what the pool really holds.

use nix::fcntl::{FallocateFlags, fallocate};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::catalog::Sql;
use crate::tests::tenants::{step_of, tenant};

const MIB: u64 = 1 << 20;

fn in_pool(test: impl FnOnce(&Store) + Send) {
    in_data_folder(|data| test(&Store::open(&pool::prepare(data, 1).unwrap()).unwrap()));
}

/// By the file system's own count, without the catalog.
fn used_bytes(store: &Store) -> u64 {
    let root = File::open(store.root()).unwrap();
    nix::unistd::syncfs(&root).unwrap();
    files::wait_for_freed_space(&root).unwrap();
    let usage = store.disk_usage(&[]).unwrap();
    usage.total_bytes - usage.free_bytes - usage.catalog_bytes
}

#[track_caller]
fn assert_near(found: u64, expected: u64, tolerance: u64) {
    assert!(found.abs_diff(expected) <= tolerance, "{found} is not within {tolerance} of {expected}");
}

fn disk_charges(store: &Store) -> i64 {
    store.0.catalog.read(|db| db.value("SELECT coalesce(sum(disk_charge), 0) FROM snapshots", [])).unwrap().unwrap()
}

fn empty_disk(store: &Store, pages: u64) -> File {
    let disk = tempfile::tempfile_in(store.root()).unwrap();
    disk.set_len(pages * PAGE).unwrap();
    disk
}

#[test]
fn zeros_and_blocks_rewritten_with_the_same_bytes_are_charged() {
    in_pool(|store| {
        let (disk, mut pins) = (empty_disk(store, 4096), Vec::new());
        for (round, value) in (1..).zip([0, 0, 7, 7]) {
            write_pages(&disk, &fill(0..4096, value));
            pins.push(snapshot_of(store, pins.last(), &disk, &[]).unwrap());
            assert_eq!(pins.last().unwrap().snapshot().disk_bytes, 16 * MIB);
            assert_near(store.stored_bytes(&owner()).unwrap(), round * 16 * MIB, MIB / 2);
        }
        let _same = snapshot_of(store, pins.last(), &disk, &[]).unwrap();
        pins.into_iter().for_each(delete);
        store.collect().unwrap();
        assert_near(store.stored_bytes(&owner()).unwrap(), 16 * MIB, MIB / 2);
    });
}

#[test]
fn disk_blocks_count_for_as_long_as_any_snapshot_has_them() {
    in_pool(|store| {
        let ann = tenant("ann");
        let pages = || store.stored_bytes(&ann).unwrap() / PAGE;
        let free = |pin| {
            delete(pin);
            store.collect().unwrap();
        };
        let root = step(store, None, &[], &fill(100..130, 1));
        let large = step_of(&ann, store, Some(&root), &fill(0..100, 2));
        let [one, other] = [3, 4].map(|value| step_of(&ann, store, Some(&large), &[(0, value)]));
        // The rest is the layers' indexes.
        assert!((102..125).contains(&pages()), "{}", pages());
        for pin in [large, one] {
            free(pin);
            assert!((100..125).contains(&pages()), "{}", pages());
        }

        // Writing the same blocks again and again costs no more than the disk holds.
        let mut tip = other;
        for value in 5..10 {
            let next = step_of(&ann, store, Some(&tip), &fill(0..100, value));
            free(std::mem::replace(&mut tip, next));
        }
        assert!((100..160).contains(&pages()), "{}", pages());
        free(tip);
        assert_eq!(store.stored_bytes(&ann).unwrap(), 0);
    });
}

#[test]
fn each_tenant_pays_once_for_what_it_keeps_of_anothers_collected_root() {
    in_pool(|store| {
        let root = step(store, None, &[], &fill(0..100, 1));
        let [ann, bob] = ["ann", "bob"].map(tenant);
        let _pins = [(&ann, 0..10), (&ann, 0..20), (&bob, 0..50)]
            .map(|(who, pages)| step_of(who, store, Some(&root), &fill(pages, 2)));
        let stored = || [&ann, &bob].map(|who| store.stored_bytes(who).unwrap());
        let before = stored();
        delete(root);
        store.collect().unwrap();
        assert_eq!(stored(), [before[0] + 90 * PAGE, before[1] + 50 * PAGE]);
    });
}

fn random_step(store: &Store, pins: &mut Vec<Pin>, rng: &mut SmallRng) {
    let choice = rng.random_range(0..pins.len().max(1));
    match rng.random_range(0..20) {
        _ if pins.is_empty() => pins.push(snapshot_of(store, None, &empty_disk(store, 2048), &[]).unwrap()),
        0..6 => delete(pins.swap_remove(choice)),
        6 => pins.push(store.import(&exported(&pins[choice], &[])[..], IMPORT).unwrap().commit().unwrap().1),
        _ => {
            let disk = live_disk(&pins[choice]);
            if rng.random() {
                pins[choice].prepare_clone().unwrap();
            }
            for _ in 0..rng.random_range(0..5) {
                let (first, pages) = (rng.random_range(0..1700_u64), rng.random_range(1..300_u64));
                let [offset, length] = [first, pages].map(|pages| (pages * PAGE).cast_signed());
                let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                match rng.random_range(0..12) {
                    0 => fallocate(&disk, punch, offset, length).unwrap(),
                    1 => fallocate(&disk, FallocateFlags::empty(), offset, length).unwrap(),
                    2 => disk.set_len(disk.metadata().unwrap().len() + pages * PAGE).unwrap(),
                    3 => write_pages(&disk, &Vec::from_iter((first..first + pages).step_by(2).map(|page| (page, 1)))),
                    _ => write_pages(&disk, &fill(first..first + pages, rng.random_range(0..2))),
                }
            }
            pins.push(snapshot_of(store, Some(&pins[choice]), &disk, &[]).unwrap());
        }
    }
}

#[test]
fn the_charge_is_what_the_disks_take_after_any_snapshots_deletions_and_imports() {
    in_pool(|store| {
        let empty = used_bytes(store);
        for seed in 0..6 {
            let (mut rng, mut pins) = (SmallRng::seed_from_u64(seed), Vec::new());
            for step in 0..50 {
                random_step(store, &mut pins, &mut rng);
                if rng.random_ratio(1, 2) {
                    store.collect().unwrap();
                }
                let on_disk = store.disk_usage(&[]).unwrap().tenants.get(&owner()).map_or(0, |it| it.disk_bytes);
                assert_eq!(disk_charges(store), on_disk.cast_signed(), "seed {seed}, step {step}");
            }
            // The tolerance is for inodes, XFS's own trees, and the rest of each layer's last block.
            store.prune(|_| true).unwrap();
            assert_near(store.stored_bytes(&owner()).unwrap(), used_bytes(store) - empty, MIB / 4);
            while let Some(pin) = pins.pop() {
                delete(pin);
            }
            store.collect().unwrap();
            assert_eq!(store.stored_bytes(&owner()).unwrap(), 0);
        }
    });
}

#[test]
fn a_catalog_of_format_1_has_its_charges_counted_again() {
    in_data_folder(|data| {
        let root = pool::prepare(data, 1).unwrap();
        let (store, mut rng, mut pins) = (Store::open(&root).unwrap(), SmallRng::seed_from_u64(9), Vec::new());
        (0..60).for_each(|_| random_step(&store, &mut pins, &mut rng));
        store.collect().unwrap();
        let expected = disk_charges(&store);
        let as_format_1 = "UPDATE snapshots SET disk_charge = 0; PRAGMA user_version = 1;
            CREATE TRIGGER child_inherits AFTER DELETE ON snapshots BEGIN SELECT 1; END;
            CREATE TRIGGER sibling_inherits AFTER DELETE ON snapshots BEGIN SELECT 1; END;";
        store.0.catalog.write(Durability::Synced, |db| Ok(db.execute_batch(as_format_1)?)).unwrap();
        drop((pins, store));
        assert!(expected > 0);
        assert_eq!(disk_charges(&Store::open(&root).unwrap()), expected);
    });
}

#[test]
fn the_parts_of_the_usage_add_up_to_what_the_pool_has_lost_and_pruning_shows_at_once() {
    in_pool(|store| {
        let (empty, ann, bob) = (used_bytes(store), tenant("ann"), tenant("bob"));
        let blobs = [1, 2].map(|value| add_blob(store, &vec![value; usize::from(value) << 20]));
        store.add_image(&ann, &store.pin_blob(&blobs[1]).unwrap()).unwrap();
        store.image_drive(&blobs).unwrap();
        let disk = empty_disk(store, 4096);
        write_pages(&disk, &fill(0..2048, 1));
        let root = snapshot_of(store, None, &disk, &fill(0..4096, 1)).unwrap();
        let hers =
            step_of(&ann, store, Some(&root), &Vec::from_iter((0..8).flat_map(|i| fill(256 * i..256 * i + 128, 2))));
        hers.prepare_clone().unwrap();
        root.flat_file().unwrap();
        hers.flat_file().unwrap();
        let live = [(bob.clone(), live_disk(&root)), (owner(), disk)];
        write_pages(&live[0].1, &fill(1024..2304, 3));

        let used = used_bytes(store) - empty;
        let usage = store.disk_usage(&live).unwrap();
        let parts = |it: &TenantDiskUsage| [it.memory_bytes, it.disk_bytes, it.image_bytes, it.live_disk_bytes];
        let in_mib = |who| parts(&usage.tenants[who]).map(|bytes| (bytes + MIB / 2) / MIB);
        assert_eq!([&owner(), &ann, &bob].map(in_mib), [[16, 8, 0, 0], [0, 4, 2, 0], [0, 0, 0, 5]]);
        assert_near(usage.runtime_bytes, MIB, MIB / 16);
        assert_near(usage.cache_bytes, 16 * MIB, MIB / 16);
        let sum = usage.tenants.values().flat_map(parts).sum::<u64>() + usage.runtime_bytes + usage.cache_bytes;
        assert_near(sum, used, MIB / 8);
        assert!(usage.catalog_bytes > 0);

        drop((root, hers));
        store.prune(|_| true).unwrap();
        assert!(store.free_bytes().unwrap() >= usage.free_bytes + 16 * MIB - MIB / 8);
        assert!(store.disk_usage(&live).unwrap().cache_bytes < MIB / 16);
    });
}
