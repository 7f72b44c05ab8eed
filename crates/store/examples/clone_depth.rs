//! Measures what a chain of snapshots does to disk clones, on an XFS pool of its own. Needs root.
//!
//! `cargo run -p sandtree-store --example clone_depth -- FOLDER random|run DEPTH [COWEXTSIZE_KIB]`

use std::error::Error;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use sandtree_store::{NewSnapshot, Store, pool};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BLOCK: u64 = 4096;
const DISK_BLOCKS: u64 = (2 << 30) / BLOCK;
const STEP_BLOCKS: u64 = 256;
const REPORTED_DEPTHS: [u64; 4] = [5, 50, 200, 500];
/// Each figure is the median of this many steps, the last of which is the reported one.
const SAMPLES: usize = 5;

/// The kernel's `fsxattr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    flags: u32,
    extent_size: u32,
    extents: u32,
    project: u32,
    cow_extent_size: u32,
    padding: [u8; 8],
}

const HAS_COW_EXTENT_SIZE: u32 = 0x1_0000;
nix::ioctl_read!(get_attributes, b'X', 31, Attributes);
nix::ioctl_write_ptr!(set_attributes, b'X', 32, Attributes);

fn attributes(file: &File) -> Result<Attributes> {
    let mut found = Attributes::default();
    // SAFETY: `found` has the kernel's layout and outlives the call.
    unsafe { get_attributes(file.as_raw_fd(), &raw mut found) }?;
    Ok(found)
}

fn set_hint(file: &File, kib: u32) -> Result<()> {
    let mut wanted = attributes(file)?;
    wanted.flags |= HAS_COW_EXTENT_SIZE;
    wanted.cow_extent_size = kib << 10;
    // SAFETY: `wanted` has the kernel's layout and outlives the call.
    unsafe { set_attributes(file.as_raw_fd(), &raw const wanted) }?;
    Ok(())
}

/// The first block and the length of each write in one step.
fn writes(random: bool, step: u64, rng: &mut SmallRng) -> Vec<(u64, u64)> {
    if random {
        return (0..STEP_BLOCKS).map(|_| (rng.random_range(0..DISK_BLOCKS), 1)).collect();
    }
    // As ext4 writes a new file: its data, then superblock, descriptors, bitmaps, inode and folder, and the journal.
    let metadata = [(0, 1), (1, 1), (257, 1), (273, 1), (289 + step / 16, 1), (8481, 1), (262_144 + step * 8, 8)];
    [(32_768 + step * STEP_BLOCKS, STEP_BLOCKS)].into_iter().chain(metadata).collect()
}

fn timed<T, E>(times: &mut Vec<f64>, work: impl FnOnce() -> std::result::Result<T, E>) -> std::result::Result<T, E> {
    let start = Instant::now();
    work().inspect(|_| times.push(start.elapsed().as_secs_f64() * 1e3))
}

fn recent_median(times: &[f64]) -> f64 {
    let mut recent = times[times.len() - SAMPLES..].to_vec();
    recent.sort_by(f64::total_cmp);
    recent[SAMPLES / 2]
}

fn measure(root: &Path, random: bool, depth: u64, hint_kib: Option<u32>) -> Result<()> {
    let store = Store::open(root)?;
    let disk = File::create_new(root.join("live"))?;
    disk.set_len(DISK_BLOCKS * BLOCK)?;
    hint_kib.map_or(Ok(()), |kib| set_hint(&disk, kib))?;
    let memory = File::create_new(root.join("memory"))?;
    memory.set_len(BLOCK)?;
    let mut rng = SmallRng::seed_from_u64(1);
    let ([mut clones, mut prepared, mut commits], mut parent) = (<[Vec<f64>; 3]>::default(), None);
    let free_at_first = store.free_bytes()?;
    println!("| depth | clone ahead, ms | clone in the pause, ms | commit, ms | extents | space, MiB |");
    for step in 1..=depth {
        for (block, count) in writes(random, step, &mut rng) {
            let mut data = vec![0; usize::try_from(count * BLOCK)?];
            rng.fill_bytes(&mut data);
            disk.write_all_at(&data, block * BLOCK)?;
        }
        // The guest syncs its files before the pause.
        disk.sync_data()?;
        let mut draft = store.begin_snapshot(0)?;
        timed(&mut clones, || draft.clone_disk(&disk))?;
        let artifacts = sandtree_store::Artifacts::new();
        let new = NewSnapshot::new(parent.as_ref(), sandtree_store::Memory::Pages(&memory, BLOCK), &artifacts);
        let pin = timed(&mut commits, || draft.commit(new))?.1;
        timed(&mut prepared, || pin.prepare_clone())?;
        parent = Some(pin);
        if REPORTED_DEPTHS.contains(&step) {
            let [ahead, clone, commit] = [&prepared, &clones, &commits].map(|times| recent_median(times));
            let used = (free_at_first - store.free_bytes()?) >> 20;
            println!("| {step} | {ahead:.1} | {clone:.1} | {commit:.1} | {} | {used} |", attributes(&disk)?.extents);
        }
    }
    let (compact, copied_mib) = compacted(&disk, &root.join("compact"))?;
    for _ in 0..SAMPLES {
        let mut draft = store.begin_snapshot(0)?;
        timed(&mut clones, || draft.clone_disk(&compact))?;
    }
    println!("| compacted | | {:.1} | | {} | +{copied_mib} |", recent_median(&clones), attributes(&compact)?.extents);
    Ok(())
}

/// A copy of `disk` in which every MiB that holds any data is written whole and in order. Also counts those MiB.
fn compacted(disk: &File, path: &Path) -> Result<(File, u64)> {
    let copy = File::create_new(path)?;
    copy.set_len(DISK_BLOCKS * BLOCK)?;
    let (mut chunk, mut copied) = (vec![0; 1 << 20], 0);
    for offset in (0..DISK_BLOCKS * BLOCK).step_by(chunk.len()) {
        disk.read_exact_at(&mut chunk, offset)?;
        if chunk.iter().any(|byte| *byte != 0) {
            copy.write_all_at(&chunk, offset)?;
            copied += 1;
        }
    }
    copy.sync_data()?;
    Ok((copy, copied))
}

fn main() -> Result<()> {
    let usage = "usage: clone_depth FOLDER random|run DEPTH [COWEXTSIZE_KIB]";
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [folder, pattern, depth, hint @ ..] = args.as_slice() else { return Err(usage.into()) };
    if pattern != "random" && pattern != "run" {
        return Err(usage.into());
    }
    let hint = hint.first().map(|kib| kib.parse()).transpose()?;
    // The mount then goes with this process, however that ends.
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    let data = tempfile::tempdir_in(folder)?;
    let result = measure(&pool::prepare(data.path(), 8)?, pattern == "random", depth.parse()?, hint);
    pool::release(data.path())?;
    result
}
