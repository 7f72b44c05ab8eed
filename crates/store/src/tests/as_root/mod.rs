//! Tests on a real XFS pool, each in a mount namespace of its own. They need root, loop devices and `mkfs.xfs`.

mod space;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};

use super::damage::{affected, rot};
use super::*;

/// Runs `test` with a data folder that has no reflinks. The mounts end with the thread.
fn in_data_folder(test: impl FnOnce(&Path) + Send) {
    let _alone = SPAWNING.lock();
    let folder = tempfile::tempdir().unwrap();
    let body = || {
        unshare(CloneFlags::CLONE_NEWNS).expect("this test needs root; leave it out with `--skip as_root`");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        if pool::has_reflinks(folder.path()).unwrap() {
            mount(Some("tmpfs"), folder.path(), Some("tmpfs"), MsFlags::empty(), Some("size=2g")).unwrap();
        }
        test(folder.path());
        pool::release(folder.path()).unwrap();
    };
    std::thread::scope(|scope| scope.spawn(body).join()).unwrap();
}

fn loop_devices(data: &Path) -> Vec<PathBuf> {
    let devices = fs::read_dir("/sys/block").unwrap().map(|entry| entry.unwrap().path());
    let backing = |device: &PathBuf| fs::read_to_string(device.join("loop/backing_file")).unwrap_or_default();
    devices.filter(|device| Path::new(backing(device).trim()).starts_with(data)).collect()
}

#[test]
fn a_pool_is_made_once_and_comes_back_with_its_store() {
    in_data_folder(|data| {
        fs::write(data.join("pool.new"), "what a crash in mkfs left").unwrap();
        assert_fails!(pool::prepare(data, 0), Error::Invalid(_));
        assert_fails!(pool::prepare(data, 1 << 20), Error::NoSpace(_));
        let root = pool::prepare(data, 1).unwrap();
        assert!(pool::has_reflinks(&root).unwrap() && !data.join("pool.new").exists());
        assert!(fs::metadata(data.join("pool.xfs")).unwrap().blocks() * 512 >= 1 << 30, "its space is reserved");
        assert_eq!(pool::prepare(data, 1).unwrap(), root);
        assert_eq!(loop_devices(data).len(), 1);
        assert_eq!(pool::prepare(&root.join("inner"), 1).unwrap(), root.join("inner"), "reflinks need no pool");

        let store = Store::open(&root).unwrap();
        let id = step(&store, None, &[(1, 1)], &[(2, 2)]).id().clone();
        assert_fails!(pool::release(data), Error::InUse(_));
        drop(store);
        pool::release(data).unwrap();
        let deadline = std::time::Instant::now() + Duration::from_secs(20);
        while !loop_devices(data).is_empty() {
            assert!(std::time::Instant::now() < deadline, "the loop device stays attached");
            std::thread::sleep(Duration::from_millis(10));
        }
        let store = Store::open(&pool::prepare(data, 1).unwrap()).unwrap();
        assert_eq!(disk_of(&store.pin(&id).unwrap()), Pages::from([(2, 2)]));
    });
}

#[test]
fn a_pool_that_is_still_in_use_elsewhere_is_not_attached_twice() {
    in_data_folder(|data| {
        let root = pool::prepare(data, 1).unwrap();
        let held_by_a_vm = File::create(root.join("disk")).unwrap();
        umount2(&root, MntFlags::MNT_DETACH).unwrap();
        pool::prepare(data, 1).unwrap();
        assert_eq!(loop_devices(data).len(), 1);
        held_by_a_vm.write_all_at(b"same", 0).unwrap();
        assert_eq!(fs::read(root.join("disk")).unwrap(), b"same");
    });
}

#[test]
fn the_store_agrees_with_the_model_on_reflinks() {
    in_data_folder(|data| model::play_random(&pool::prepare(data, 1).unwrap(), 3, 3, 60, false));
}

fn bytes_read_by_this_thread() -> u64 {
    let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
    counters.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

fn snapshot_of(store: &Store, parent: Option<&Pin>, disk: &File, memory: &[(u64, u8)]) -> Result<Pin> {
    let mut draft = store.begin_snapshot(0)?;
    draft.clone_disk(disk)?;
    Ok(draft
        .commit(NewSnapshot::new(
            parent,
            crate::Memory::Pages(&sparse_file(MEMORY_PAGES, memory), MEMORY_PAGES * PAGE),
            &Artifacts::new(),
        ))?
        .1)
}

#[test]
fn a_snapshot_reads_and_stores_only_the_blocks_that_changed() {
    in_data_folder(|data| {
        let store = Store::open(&pool::prepare(data, 1).unwrap()).unwrap();
        let disk = tempfile::tempfile_in(store.root()).unwrap();
        disk.set_len(2 << 30).unwrap();
        // More extents than one call lists.
        let mut writes: Vec<_> = (0..3000).map(|i| (2 * i, 1)).chain(fill(10_000..15_000, 1)).collect();
        write_pages(&disk, &writes);
        let root = snapshot_of(&store, None, &disk, &[]).unwrap();

        let changes = [(5998, 2), (12_000, 2), (12_001, 0), (500_000, 2)];
        write_pages(&disk, &changes);
        let (read, free) = (bytes_read_by_this_thread(), store.free_bytes().unwrap());
        let child = snapshot_of(&store, Some(&root), &disk, &[]).unwrap();
        assert!(bytes_read_by_this_thread() - read < 100 * PAGE);
        assert!(free.saturating_sub(store.free_bytes().unwrap()) < 2 << 20);
        assert_eq!(child.snapshot().disk_bytes, 4 * PAGE);
        writes.extend(changes);
        let mut expected = Pages::from_iter(writes);
        expected.retain(|_, value| *value != 0);
        assert_eq!(disk_of(&child), expected);
        assert_eq!(affected(&store), []);
        rot(&child.disk_path(), 11_000 * PAGE);
        assert_eq!(affected(&store), [child.id().clone()]);
    });
}

#[test]
fn a_clone_made_from_a_relatives_spare_is_exact_and_a_spare_goes_with_its_snapshot() {
    in_data_folder(|data| {
        let store = Store::open(&pool::prepare(data, 1).unwrap()).unwrap();
        let spares = || fs::read_dir(store.root().join("tmp")).unwrap().count();
        let scattered: Vec<_> = (0..60).map(|i| (2 * i, 1)).collect();
        let (root, stranger) = (step(&store, None, &[], &scattered), step(&store, None, &[], &scattered));
        let (live, changes) = (live_disk(&root), [(0, 2), (5, 2), (60, 2), (DISK_PAGES - 1, 2)]);
        root.prepare_clone().unwrap();
        root.prepare_clone().unwrap();
        disk_of(&stranger);
        assert_eq!(spares(), 1);

        // Not synced, so these blocks have no address yet.
        write_pages(&live, &changes);
        let child = snapshot_of(&store, Some(&root), &live, &[]).unwrap();
        write_pages(&live, &[(0, 3), (2, 3)]);
        assert_eq!(spares(), 0);
        assert_eq!(disk_of(&child), scattered.iter().copied().chain(changes).collect());

        // Back again, where the spare has data in the wanted disk's holes.
        child.prepare_clone().unwrap();
        assert_eq!(spares(), 1);
        assert_eq!((disk_of(&root), spares()), (Pages::from_iter(scattered), 0));
        assert_eq!(affected(&store), []);

        child.prepare_clone().unwrap();
        delete(child);
        store.collect().unwrap();
        assert_eq!(spares(), 0);
    });
}

#[test]
fn a_flat_file_is_made_from_a_relatives_by_reading_only_the_pages_that_differ() {
    in_data_folder(|data| {
        let store = Store::open(&pool::prepare(data, 1).unwrap()).unwrap();
        let flat = |pin: &Pin| pages_in(&File::open(pin.flat_file().unwrap()).unwrap());
        let root = step(&store, None, &fill(0..2000, 1), &[]);
        let sibling = step(&store, Some(&root), &[(7, 2), (4199, 2)], &[]);
        let child = step(&store, Some(&root), &[fill(64..128, 0), vec![(8, 3), (3000, 3)]].concat(), &[]);
        assert_eq!(flat(&sibling), memory_of(&sibling));
        let read = bytes_read_by_this_thread();
        child.flat_file().unwrap();
        assert!(bytes_read_by_this_thread() - read < 100 * PAGE);
        assert_eq!((flat(&child), flat(&sibling)), (memory_of(&child), memory_of(&sibling)));

        // Files that have been written to are no base.
        for pin in [&child, &sibling] {
            write_pages(&File::options().write(true).open(pin.flat_file().unwrap()).unwrap(), &[(500, 9)]);
        }
        assert_eq!(flat(&root), memory_of(&root));
    });
}

#[test]
fn a_full_pool_fails_the_snapshot_and_the_next_is_complete() {
    in_data_folder(|data| {
        let store = Store::open(&pool::prepare(data, 1).unwrap()).unwrap();
        let root = step(&store, None, &[(1, 1)], &[(1, 1)]);
        let (disk, before) = (live_disk(&root), stored_files(&store));
        let ballast = tempfile::tempfile_in(store.root()).unwrap();
        let size = store.free_bytes().unwrap() - (4 << 20);
        nix::fcntl::fallocate(&ballast, nix::fcntl::FallocateFlags::empty(), 0, size.cast_signed()).unwrap();
        assert_fails!(store.begin_snapshot(8 << 20), Error::NoSpace(_));
        assert_fails!(snapshot_of(&store, Some(&root), &disk, &fill(0..4000, 2)), Error::NoSpace(_));
        assert_eq!(stored_files(&store), before);
        ballast.set_len(0).unwrap();
        let child = snapshot_of(&store, Some(&root), &disk, &fill(0..4000, 2)).unwrap();
        assert_eq!(memory_of(&child), Pages::from_iter(fill(0..4000, 2)));
    });
}

#[test]
fn acknowledged_snapshots_survive_when_xfs_loses_all_that_was_not_synced() {
    nix::ioctl_read!(going_down, b'X', 125, u32);
    const WITHOUT_FLUSHING_THE_LOG: u32 = 2;
    in_data_folder(|data| {
        let store = Store::open(&pool::prepare(data, 1).unwrap()).unwrap();
        let root = step(&store, None, &fill(0..100, 1), &[(1, 1)]);
        let child = step(&store, Some(&root), &fill(0..50, 2), &[(2, 2)]);
        delete(root);
        assert_eq!(store.collect().unwrap().rewritten_layers, 1);
        let blob = add_blob(&store, b"image");
        let last = step(&store, Some(&child), &[(3, 3)], &[(3, 3)]);
        let expected = [child, last].map(|pin| (pin.id().clone(), memory_of(&pin), disk_of(&pin)));
        let (folder, mut how) = (File::open(store.root()).unwrap(), WITHOUT_FLUSHING_THE_LOG);
        // SAFETY: the request reads one `u32`, which outlives the call.
        unsafe { going_down(std::os::fd::AsRawFd::as_raw_fd(&folder), &raw mut how) }.unwrap();
        drop((folder, store));

        let store = Store::open(&pool::prepare(data, 1).unwrap()).unwrap();
        for (id, memory, disk) in expected {
            let pin = store.pin(&id).unwrap();
            assert_eq!((memory_of(&pin), disk_of(&pin)), (memory, disk));
        }
        store.verify_blob(&blob).unwrap();
        assert!(store.fsck().unwrap().is_clean());
    });
}
