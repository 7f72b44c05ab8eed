//! Measures the store alone at the end of a chain of 1,000 and of 10,000 snapshots.
//!
//! `cargo run -p sandtree-store --example scale -- FOLDER`

use std::error::Error;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use sandtree_store::{NewSnapshot, PAGE_SIZE, Pin, Store};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PAGE: u64 = PAGE_SIZE as u64;
const MEMORY_PAGES: u64 = (512 << 20) / PAGE;
/// Few, so that the cost of the catalog and of the chain is not hidden behind that of the pages.
const STEP_PAGES: usize = 16;
const SAMPLES: usize = 101;

fn milliseconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

fn step(store: &Store, parent: Option<&Pin>, disk: &File, rng: &mut SmallRng) -> Result<(Pin, f64)> {
    let diff = tempfile::tempfile_in("/dev/shm")?;
    diff.set_len(MEMORY_PAGES * PAGE)?;
    let mut page = [0; PAGE_SIZE];
    for _ in 0..STEP_PAGES {
        rng.fill_bytes(&mut page);
        diff.write_all_at(&page, rng.random_range(0..MEMORY_PAGES) * PAGE)?;
    }
    milliseconds(|| {
        let mut draft = store.begin_snapshot(0)?;
        draft.clone_disk(disk)?;
        Ok(draft.commit(NewSnapshot::new(parent, &diff, MEMORY_PAGES * PAGE, b"state"))?.1)
    })
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir_in(std::env::args().nth(1).ok_or("usage: scale FOLDER")?)?;
    let store = Store::open(folder.path())?;
    let disk = tempfile::tempfile_in(folder.path())?;
    disk.set_len(2 << 30)?;
    let mut rng = SmallRng::seed_from_u64(1);
    let mut head = step(&store, None, &disk, &mut rng)?.0;
    println!("| snapshots | take, ms | pin, ms | read one page, ms | delete and free a leaf, ms |");
    for count in 2..=10_000 {
        head = step(&store, Some(&head), &disk, &mut rng)?.0;
        if count != 1000 && count != 10_000 {
            continue;
        }
        let mut samples = [const { Vec::new() }; 4];
        for _ in 0..SAMPLES {
            let (leaf, take) = step(&store, Some(&head), &disk, &mut rng)?;
            let id = leaf.id().clone();
            drop(leaf);
            let (_, pin) = milliseconds(|| Ok(store.pin(&id)?))?;
            // Only stored pages count: a zero page is found without reading.
            let mut page = [0; PAGE_SIZE];
            let read = loop {
                let ((), read) = milliseconds(|| Ok(head.read_pages(rng.random_range(0..MEMORY_PAGES), &mut page)?))?;
                if page != [0; PAGE_SIZE] {
                    break read;
                }
            };
            let (_, free) = milliseconds(|| Ok(store.delete_snapshot(&id.into()).and_then(|()| store.collect())?))?;
            samples.iter_mut().zip([take, pin, read, free]).for_each(|(samples, time)| samples.push(time));
        }
        let medians = samples.map(|mut times| {
            times.sort_by(f64::total_cmp);
            format!("{:.3}", times[SAMPLES / 2])
        });
        println!("| {count} | {} |", medians.join(" | "));
    }
    Ok(())
}
