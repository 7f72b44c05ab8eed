//! The three ways to get a running VM: boot it, restore it, or adopt it.

use std::{
    collections::{HashSet, VecDeque},
    fs::File,
    os::fd::AsFd,
    path::PathBuf,
    sync::Arc,
};

use async_trait::async_trait;
use futures::future::join_all;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use sandtree_backend::{
    Backend, BootDisk, Capabilities, Instance, InstanceId, InstanceRecord, InstanceSpec, InstanceUsage, RestoreOptions,
    Runtime, Uids, format_disk,
};
use sandtree_common::{Error, Result, TimeScale, bail, blocking};
use sandtree_net::Namespace;
use sandtree_store::{Pin, SnapshotId, Store};

use tracing::{Instrument, debug_span};

use crate::{
    instance::{MicroVm, Pages},
    jails::{Jails, Launch},
    readahead::WorkingSet,
    runtime::{Installed, Programs},
    vm::{Boot, Memory, Vm},
};

const WORKING_SETS: usize = 256;

#[derive(Debug, Clone)]
pub struct FirecrackerConfig {
    /// Holds `firecracker`, `jailer`, `vmlinux`, `initramfs.cpio`, and the guests' `boot-args`.
    pub runtime_dir: PathBuf,
    pub time_scale: TimeScale,
    pub first_uid: u32,
    pub spare_jails: usize,
    pub allow_untested: bool,
}

#[derive(Debug)]
pub struct Firecracker {
    config: FirecrackerConfig,
    store: Store,
    jails: Arc<Jails>,
    installed: Installed,
    uids: Arc<Uids>,
    spares: Mutex<VecDeque<MicroVm>>,
    /// The pages that the latest restore in each tree needed first. Snapshots of one tree share a boot, so the kernel
    /// and the guest agent are in the same pages in all of them.
    working_sets: Cache<SnapshotId, WorkingSet>,
}

impl Firecracker {
    pub async fn open(store: Store, config: FirecrackerConfig) -> Result<Self> {
        let (root, time_scale) = (store.root().to_owned(), config.time_scale);
        let jails = blocking(move || Jails::prepare(&root, time_scale)).await?;
        if !sandtree_store::holes_are_exact(&jails.run)? {
            bail!(Internal, "the tmpfs does not keep page-sized holes, which snapshots need");
        }
        let installed = Installed::new(store.clone(), config.runtime_dir.clone(), time_scale).await?;
        installed.programs.release.check(config.allow_untested)?;
        let (uids, working_sets) = (Uids::new(config.first_uid, 1)?, Cache::new(WORKING_SETS));
        Ok(Self { config, store, jails, installed, uids, spares: Mutex::default(), working_sets })
    }

    #[tracing::instrument(level = "debug", skip_all)]
    async fn start_jail(&self, runtime: &Runtime) -> Result<MicroVm> {
        let (Programs { firecracker, jailer, release, .. }, lease) = (Programs::of(runtime)?, self.uids.lease()?);
        let (store, uid) = (self.store.clone(), lease.uid);
        let namespace = blocking(move || {
            // Only the first use of each since it changed reads it.
            [firecracker, jailer].iter().try_for_each(|program| store.verify_blob(program))?;
            Ok::<_, Error>(Namespace::new(uid)?)
        })
        .await?;
        let [firecracker, jailer] = [firecracker, jailer].map(|program| self.store.blob_path(&program));
        let network_namespace = namespace.as_fd().try_clone_to_owned()?;
        let launch = Launch { id: InstanceId(rand::random()), uid, firecracker, jailer, release, network_namespace };
        MicroVm::new(Vm::start(self.jails.clone(), launch).await?, runtime.clone(), lease, namespace)
    }

    /// A spare jail for this runtime, or else a new one.
    async fn take_jail(&self, runtime: &Runtime) -> Result<MicroVm> {
        let spare = || self.spares.lock().pop_front_if(|spare| spare.runtime == *runtime);
        while let Some(jail) = spare() {
            if !jail.vm.process.has_ended() {
                return Ok(jail);
            }
            jail.vm.destroy(false).await;
        }
        self.start_jail(runtime).await
    }

    /// Takes a jail, and has `run` boot or load a VM in it, given the image's drive. A failure leaves nothing.
    async fn start(
        &self,
        spec: &InstanceSpec,
        runtime: &Runtime,
        run: impl AsyncFnOnce(&mut MicroVm, PathBuf) -> Result<()>,
    ) -> Result<Box<dyn Instance>> {
        let (store, image) = (self.store.clone(), spec.image.clone());
        // Only the first use of a part since it changed reads it.
        let drive = blocking(move || store.image_drive(&image)).await?;
        let mut jail = Box::new(self.take_jail(runtime).await?);
        let started = match jail.assign(spec) {
            Ok(()) => run(&mut jail, drive).await,
            failed => failed,
        };
        let Err(error) = started else { return Ok(jail) };
        let error = jail.page_failure().unwrap_or(error);
        jail.destroy(false).await;
        Err(error)
    }
}

#[async_trait]
impl Backend for Firecracker {
    fn capabilities(&self) -> &Capabilities {
        &self.installed.capabilities
    }

    fn runtime_for(&self, saved: &Runtime, imported: bool) -> Result<Runtime> {
        self.installed.runtime_for(saved, imported)
    }

    async fn boot(&self, spec: &InstanceSpec, disk: BootDisk<'_>) -> Result<Box<dyn Instance>> {
        let (size, Installed { kernel, initramfs, boot_args, .. }) = (spec.size, &self.installed);
        let second_disk = matches!(disk, BootDisk::SnapshotAndEmpty(_));
        self.start(spec, &self.capabilities().runtime, async |MicroVm { vm, .. }, drive| {
            let (path, bytes, time_scale) = (vm.disk_path(), size.disk_bytes(), self.config.time_scale);
            match disk {
                BootDisk::Empty => blocking(move || format_disk(&path, bytes, time_scale)).await?,
                BootDisk::Snapshot(files) | BootDisk::SnapshotAndEmpty(files) => {
                    let files = files.clone();
                    // The guest agent grows the file system into the new space.
                    blocking(move || Ok::<_, Error>(files.clone_disk_to(&path)?.set_len(bytes)?)).await?;
                }
                BootDisk::LeftBy(id) => {
                    let kept = self.open_disk(id)?;
                    blocking(move || sandtree_store::clone_disk(&kept, &path)).await?;
                }
            }
            if second_disk {
                let path = vm.second_disk_path();
                blocking(move || format_disk(&path, bytes, time_scale)).await?;
            }
            vm.add_drives(drive, size).await?;
            let (kernel, initramfs, args) = (kernel.path(), initramfs.path(), boot_args.clone());
            vm.boot(Boot { kernel, initramfs, args, size, second_disk }).await
        })
        .await
    }

    async fn restore(&self, spec: &InstanceSpec, snapshot: &Pin, options: RestoreOptions) -> Result<Box<dyn Instance>> {
        self.start(spec, &options.runtime, async |MicroVm { vm, pages, .. }, drive| {
            let (pin, disk, shared) = (snapshot.clone(), vm.disk_path(), options.shared);
            let read = blocking(move || {
                pin.clone_disk_to(&disk)?;
                let flat = (shared || pin.has_flat_file()).then(|| pin.flat_file()).transpose()?;
                Ok::<_, Error>((pin.artifacts()?.remove(sandtree_store::VM_STATE).unwrap_or_default(), flat))
            });
            let (state, flat) = read.instrument(debug_span!("clone_disk")).await?;
            let memory = flat.map(Memory::Flat).unwrap_or_else(|| {
                let tree = &snapshot.snapshot().tree;
                let working_set = self.working_sets.get(tree).map(|last| last.successor()).unwrap_or_default();
                self.working_sets.insert(tree.clone(), working_set.clone());
                Memory::Paged(pages.insert(Pages::of(snapshot.clone())).clone(), working_set)
            });
            vm.add_drives(drive, spec.size).await?;
            vm.load(&state, memory).instrument(debug_span!("load")).await?;
            vm.limit_rates(spec.limits, options.had_rate_limits).await
        })
        .await
    }

    fn prepare_shared(&self, snapshot: &Pin) -> Result<()> {
        Ok(snapshot.flat_file().map(drop)?)
    }

    async fn adopt(&self, spec: &InstanceSpec, saved: &InstanceRecord, base: Pin) -> Result<Option<Box<dyn Instance>>> {
        let (jails, copy, release) = (self.jails.clone(), saved.clone(), Programs::of(&saved.runtime)?.release);
        let Some(vm) = blocking(move || Vm::adopt(&jails, &copy, release, Pages::of(base))).await? else {
            return Ok(None);
        };
        let pid = vm.process.pid.as_raw().cast_unsigned();
        let namespace = blocking(move || Namespace::of_process(pid)).await?;
        let mut adopted = MicroVm::new(vm, saved.runtime.clone(), self.uids.reclaim(saved.uid), namespace)?;
        adopted.assign(spec)?;
        Ok(Some(Box::new(adopted)))
    }

    fn sweep(&self, running: &HashSet<InstanceId>, crashed: &HashSet<InstanceId>) {
        self.jails.sweep(running, crashed);
    }

    fn detach(&self) {
        self.jails.detach();
    }

    fn usage(&self, id: InstanceId) -> InstanceUsage {
        self.jails.usage(id)
    }

    fn open_disk(&self, id: InstanceId) -> Result<File> {
        self.jails.open_disk(id)
    }

    fn remove_disk(&self, id: InstanceId) {
        self.jails.remove(id);
    }

    async fn add_spare(&self) -> Result<bool> {
        let is_missing = self.spares.lock().len() < self.config.spare_jails;
        if is_missing {
            let jail = self.start_jail(&self.capabilities().runtime).await?;
            self.spares.lock().push_back(jail);
        }
        Ok(is_missing)
    }

    async fn discard_spares(&self) {
        let spares = std::mem::take(&mut *self.spares.lock());
        join_all(spares.into_iter().map(|jail| jail.vm.destroy(false))).await;
    }
}
