//! The store alone, with no VM: two chains, one ten times as long as the other, measured in turn.

use std::{fs::File, os::unix::fs::FileExt, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::{
    memfd::{MFdFlags, memfd_create},
    resource::{Resource, getrlimit, setrlimit},
};
use rand::{Rng, RngCore, SeedableRng, rngs::SmallRng};
use sandtree_store::{NewSnapshot, PAGE_SIZE, Pin, Store};

use crate::{
    Options, Report, Row, host, meter,
    report::say,
    stats::{Series, milliseconds},
    stop,
};

const PAGE: u64 = PAGE_SIZE as u64;
const MEMORY_PAGES: u64 = (512 << 20) / PAGE;
/// In each link of a chain. Few, so that it is quick to make, and scattered, so that its memory is in many layers.
const LINK_PAGES: usize = 16;
const STEP_RUNS: usize = 64;
const RUN_PAGES: u64 = 16;
const INDEXED_PAGES: usize = 256;
/// One look-up is too short to time well.
const LOOK_UPS: u32 = 100;
/// The store takes a quarter of the limit, and only half of that is sure to stay open.
const DESCRIPTORS_PER_LAYER: u64 = 8;
const OPERATIONS: [&str; 5] = ["pack a step", "index", "look up a snapshot", "look up a page", "free a deleted leaf"];

struct Chain {
    head: Option<Pin>,
    store: Store,
    length: u32,
    /// Every page that holds data. The others are found without reading.
    written: Vec<bool>,
    disk: File,
    rng: SmallRng,
    costs: [Series; 5],
    _folder: tempfile::TempDir,
}

fn timed<T>(series: &mut Series, times: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let result = work()?;
    series.samples_ms.push(milliseconds(start.elapsed() / times));
    Ok(result)
}

impl Chain {
    fn new(home: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("bench-").tempdir_in(home)?;
        let disk = tempfile::tempfile_in(folder.path())?;
        disk.set_len(2 << 30)?;
        Ok(Self {
            head: None,
            store: Store::open(folder.path())?,
            length: 0,
            written: vec![false; MEMORY_PAGES.try_into()?],
            disk,
            rng: SmallRng::seed_from_u64(1),
            costs: Default::default(),
            _folder: folder,
        })
    }

    /// A Diff with random data, or with zeroes, in these pages.
    fn diff(&mut self, pages: &[u64], random: bool) -> Result<File> {
        let diff = File::from(memfd_create("diff", MFdFlags::MFD_CLOEXEC)?);
        diff.set_len(MEMORY_PAGES * PAGE)?;
        let mut data = [0; PAGE_SIZE];
        for page in pages {
            if random {
                self.rng.fill_bytes(&mut data);
            }
            diff.write_all_at(&data, page * PAGE)?;
        }
        Ok(diff)
    }

    fn commit(&self, diff: &File) -> Result<Pin> {
        let mut draft = self.store.begin_snapshot(0)?;
        draft.clone_disk(&self.disk)?;
        let artifacts = [(sandtree_store::VM_STATE.into(), b"state".into())].into();
        Ok(draft
            .commit(NewSnapshot::new(
                self.head.as_ref(),
                sandtree_store::Memory::Pages(diff, MEMORY_PAGES * PAGE),
                &artifacts,
            ))?
            .1)
    }

    fn grow_to(&mut self, length: u32) -> Result<()> {
        while self.length < length {
            stop::check()?;
            let pages: Vec<_> = match self.length {
                // As a template's does, the root has data all over its memory.
                0 => (0..MEMORY_PAGES).step_by(64).collect(),
                _ => (0..LINK_PAGES).map(|_| self.rng.random_range(0..MEMORY_PAGES)).collect(),
            };
            for &page in &pages {
                self.written[usize::try_from(page)?] = true;
            }
            let diff = self.diff(&pages, true)?;
            self.head = Some(self.commit(&diff)?);
            self.length += 1;
        }
        // What the daemon would have done by now.
        Ok(self.store.collect().map(drop)?)
    }

    fn read_all(&self) -> Result<()> {
        let (head, mut run) = (self.head.as_ref().context("the chain is empty")?, vec![0; 256 * PAGE_SIZE]);
        (0..MEMORY_PAGES).step_by(256).try_for_each(|first| Ok(head.read_pages(first, &mut run)?))
    }

    fn written_pages(&mut self, count: usize) -> Vec<u64> {
        let any = std::iter::repeat_with(|| self.rng.random_range(0..self.written.len()));
        any.filter(|&page| self.written[page]).map(|page| page as u64).take(count).collect()
    }

    /// One run of each operation. It leaves the chain as it was.
    fn turn(&mut self) -> Result<()> {
        stop::check()?;
        let mut costs = std::mem::take(&mut self.costs);
        let [pack, index, find_snapshot, find_page, free] = &mut costs;

        let runs = [(); STEP_RUNS].map(|()| self.rng.random_range(0..MEMORY_PAGES / RUN_PAGES) * RUN_PAGES);
        let diff = self.diff(&runs.into_iter().flat_map(|first| first..first + RUN_PAGES).collect::<Vec<_>>(), true)?;
        let leaf = timed(pack, 1, || self.commit(&diff))?.id().clone();

        timed(find_snapshot, LOOK_UPS, || (0..LOOK_UPS).try_for_each(|_| Ok(self.store.pin(&leaf).map(drop)?)))?;

        let (pages, pin) = (self.written_pages(LOOK_UPS as usize), self.store.pin(&leaf)?);
        let mut data = [0; PAGE_SIZE];
        timed(find_page, LOOK_UPS, || pages.iter().try_for_each(|&page| Ok(pin.read_pages(page, &mut data)?)))?;
        ensure!(data != [0; PAGE_SIZE], "a page that was written reads as zero");
        drop(pin);

        timed(free, 1, || self.free(leaf))?;

        // A page that became zero changes the index and stores no data.
        let pages = self.written_pages(INDEXED_PAGES);
        let diff = self.diff(&pages, false)?;
        let leaf = timed(index, 1, || self.commit(&diff))?.id().clone();
        self.free(leaf)?;
        self.costs = costs;
        Ok(())
    }

    fn free(&self, leaf: sandtree_store::SnapshotId) -> Result<()> {
        self.store.delete_snapshot(&leaf)?;
        Ok(self.store.collect().map(drop)?)
    }
}

pub fn run(home: &Path, options: &Options, report: &mut Report) -> Result<()> {
    host::check_disk(home, 2)?;
    // As the daemon does. It decides how many layers stay open.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (few, many) = options.scale((1000, 10_000), (100, 1000));
    if most < DESCRIPTORS_PER_LAYER * u64::from(many) {
        say(format_args!("  a limit of {most} open files keeps the store from holding {many} layers open"));
    }
    let (mut short, mut long) = (Chain::new(home)?, Chain::new(home)?);
    let held_mib = || meter::field_mib("/proc/self/status", "RssAnon");
    long.grow_to(few)?;
    let before_mib = held_mib()?;
    long.grow_to(many)?;
    let rise_mib = held_mib()? - before_mib;
    short.grow_to(few)?;

    // As a sandbox that has run for a while has. The first read from a layer opens it, at any length of chain.
    short.read_all()?;
    long.read_all()?;
    // These runs are short, and a disk's flushes vary.
    for _ in 0..3 * options.runs() {
        short.turn()?;
        long.turn()?;
    }
    for (name, (short, long)) in OPERATIONS.iter().zip(short.costs.iter().zip(&long.costs)) {
        let (long, short) = (long.summary(&format!("at {many}")), short.summary(&format!("at {few}")));
        report.add(Row::ratio(format!("store: {name}"), long, short).at_most(1.5));
    }
    report.add(Row::new(format!("store: rise in memory from {few} to {many} snapshots"), rise_mib, "MiB").at_most(1.0));
    Ok(())
}
