//! Takes a frozen container's disk, files in memory and processes, and stores them.

use std::{
    fs::{self, File},
    io::{self, Read},
    sync::Arc,
};

use sandtree_backend::{Size,Capture, CaptureOptions, Committed, Describe, InstanceSpec, Runtime, Verification};
use sandtree_common::{Reason, Result, Step};
use sandtree_store::{Draft, Memory, NewSnapshot, PAGE_SIZE, Pin};
use tracing::debug_span;

use crate::{init::{status, status_numbers}, last_pid, mounts::COVERS,
    disk,
    dump::{self, ALL_PROCESSES, not_saved},
    programs::Build,
    saved::{self, Saved},
    start::{Running, Spare},
    tmpfs::{self, Scratch},
};

pub struct ContainerCapture {
    container: Arc<Running>,
    spec: InstanceSpec,
    draft: Draft,
    saved: Saved,
    files: Scratch,
    /// With a clone of the disk, for processes that have yet to prove that they can be restored.
    trial: Option<Spare>,
    verify: bool,
}

/// Pages that processes share may come back as a copy for each, and then not fit.
fn may_outgrow(pids: &[i32], size: Size) -> bool {
    let kib: i64 = pids.iter().flat_map(|&pid| status_numbers(&status(pid), "RssAnon")).map(i64::from).sum();
    kib.unsigned_abs() << 10 > size.memory_bytes()
}

/// Blocks.
pub fn capture(
    container: Arc<Running>,
    spec: InstanceSpec,
    mut draft: Draft,
    options: CaptureOptions,
) -> Result<ContainerCapture> {
    let Running { host, id, init, .. } = &*container;
    let files = Scratch::new(saved::max_bytes(spec.size)).step("make a tmpfs for the snapshot")?;
    let (uptime, pids) = (init.uptime().step("read the container's clock")?, host.cgroups(*id).pids());
    let last_pid = last_pid::get(init).step("read the container's last process id")?;
let covers = dump::covers_in_place(init).step("list the container's mounts")?;
let is_idle = options.idle && pids == [init.pid] && covers.len() == COVERS.len();
let shape = (!(options.files_only || is_idle)).then(|| dump::shape(&pids));
let is_unproven = shape.as_ref().is_some_and(|shape| options.verify || *shape != *container.restorable.lock() || may_outgrow(&pids, spec.size));
    let trial = is_unproven.then(|| Spare::new(host)).transpose()?;
    let mut take_files = || {
        let in_memory = tmpfs::save(&host.memory(*id), &files.path(), container.owner.lease.uid);
        in_memory.step("save the files in memory")?;
        let (file, _span) = (host.open_disk(*id)?, debug_span!("clone_disk").entered());
        disk::while_frozen(&host.disk(*id), || {
            trial
                .iter()
                .try_for_each(|trial| sandtree_store::clone_disk(&file, &host.disk_file(trial.owner.id)).map(drop))?;
            Ok(draft.clone_disk(&file)?)
        })
    };
    let processes = match shape {
        Some(shape) => Some(debug_span!("criu_dump").in_scope(|| dump::dump(&container, &files, shape, take_files))?),
        None => take_files().map(|()| None)?,
    };
    let (saved, verify) = (Saved { uptime, last_pid, covers, processes }, options.verify);
    Ok(ContainerCapture { container, spec, draft, saved, files, trial, verify })
}

impl ContainerCapture {
    fn build(&self) -> Option<&Build> {
        self.saved.processes.as_ref().map(|_| &self.container.programs.build)
    }

    /// CRIU saves a few things that it then can't restore. The copy's workload never runs, and it has no network.
    #[tracing::instrument(level = "debug", skip_all)]
    fn try_restoring(&self, spare: Spare) -> Result<()> {
        let spec = InstanceSpec { egress: None, ..self.spec.clone() };
        let copy = Running::start(spare, &spec, self.container.programs.clone(), Some((&self.saved, &self.files)));
        let copy = copy.map_err(|error| match error.reason {
            Reason::ProcessNotSaved => not_saved(ALL_PROCESSES, format_args!("a trial restore failed: {error}")),
            _ => error,
        })?;
        *copy.owner.destroy.lock() = Some(false);
        self.container.restorable.lock().clone_from(&copy.restorable.lock());
        Ok(())
    }
}

impl Capture for ContainerCapture {
    fn runtime(&self) -> Runtime {
        Build::runtime(self.build())
    }

    fn commit(mut self: Box<Self>, parent: Option<&Pin>, describe: Describe) -> Result<Committed> {
        self.trial.take().map_or(Ok(()), |spare| self.try_restoring(spare))?;
        let (artifacts, folder) = (self.saved.artifacts()?, self.files.path());
        let mut new = NewSnapshot::new(parent, Memory::Folder(&folder), &artifacts);
        describe(&mut new);
        new.blobs.extend(self.build().into_iter().flat_map(|build| [build.tools, build.agent]));
        let (_, snapshot, stats) = self.draft.commit(new)?;
        let verification = self.verify.then(|| {
            let stored = Scratch::new(saved::max_bytes(self.spec.size)).step("make a tmpfs for the snapshot")?;
            snapshot.write_memory_files(&stored.path())?;
            let compared = compare(&self.files, &stored).step("compare the saved memory")?;
            Ok(Verification { zeroed_pages: stats.zeroed_pages, ..compared })
        });
        self.files.drop_in_background();
Ok(Committed { snapshot, verification })
    }
}

/// Compares the files that the store gives back with those that it was given.
fn compare(given: &Scratch, stored: &Scratch) -> io::Result<Verification> {
    let mut verification = Verification::default();
    for entry in fs::read_dir(given.path())? {
        let name = entry?.file_name();
        let mut files = [File::open(given.path().join(&name))?, File::open(stored.path().join(&name))?];
        loop {
            let mut pages = [Vec::new(), Vec::new()];
            for (file, page) in files.iter_mut().zip(&mut pages) {
                file.take(PAGE_SIZE as u64).read_to_end(page)?;
            }
            let [one, other] = pages;
            if one.is_empty() && other.is_empty() {
                break;
            }
            let differing = (0..one.len().max(other.len())).filter(|&at| one.get(at) != other.get(at)).count() as u64;
            verification.compared_pages += 1;
            verification.differing_pages += u64::from(differing > 0);
            verification.differing_bytes += differing;
        }
    }
    Ok(verification)
}
