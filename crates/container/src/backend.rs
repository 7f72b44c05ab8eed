//! The backend: what it can do, and the disk that each start begins with.

use std::{
    collections::HashSet,
    fs::{self, File},
    path::PathBuf,
    sync::Arc,
    thread,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use sandtree_backend::{
    Backend, BootDisk, Capabilities, Features, Instance, InstanceId, InstanceRecord, InstanceSpec, InstanceUsage,
    RestoreOptions, Runtime, format_disk,
};
use sandtree_common::{Error, Reason, Result, Step, TimeScale, blocking};
use sandtree_store::{Digest, Pin, Store};
use tracing::debug_span;

use crate::{
    disk,
    host::Host,
    instance::Container,
    monitor,
    programs::{Build, Programs},
    saved::{self, Saved},
    start::{Running, Spare},
    tmpfs::Scratch,
};

#[derive(Debug, Clone)]
pub struct ContainerConfig {
    /// Holds `container-tools.tar` and `container-agent.tar`.
    pub runtime_dir: PathBuf,
    pub time_scale: TimeScale,
    pub first_uid: u32,
    pub spares: usize,
}

#[derive(Debug)]
pub struct Containers {
    host: Arc<Host>,
    installed: Programs,
    capabilities: Capabilities,
    spares: Mutex<Vec<Spare>>,
    wanted_spares: usize,
}

impl Containers {
    /// Blocks.
    pub fn open(store: Store, config: &ContainerConfig) -> Result<Self> {
        let host = Arc::new(Host::prepare(store, config.first_uid, config.time_scale)?);
        let installed = host.archives.install(&config.runtime_dir, host.hierarchies.describe());
        let installed = installed.map_err(|error| {
            error.context(format!("could not read the runtime in {}", config.runtime_dir.display()))
        })?;
        let build = &installed.build;
        let capabilities = Capabilities {
            runtime: Build::runtime(Some(build)),
            version: build.version.clone(),
            programs: vec![build.tools, build.agent],
            fingerprint: Digest::of(&serde_json::to_vec(build)?).hex(),
            features: Features {
                shares_kernel: true,
                saves_every_process: false,
                limits_buffered_writes: !host.hierarchies.is_hybrid(),
            },
        };
        let watched = Arc::downgrade(&host);
        thread::Builder::new().name("monitor".into()).spawn(move || {
            while let Some(host) = watched.upgrade() {
                host.monitor.update();
                host.images.close_unused();
                drop(host);
                thread::sleep(monitor::PERIOD);
            }
        })?;
        Ok(Self { host, installed, capabilities, spares: Mutex::default(), wanted_spares: config.spares })
    }

    /// A snapshot with no processes runs on the installed build.
    fn build_for(&self, runtime: &Runtime) -> Result<Build> {
        Ok(Build::of(runtime)?.unwrap_or_else(|| self.installed.build.clone()))
    }

    /// Runs `start` off the async threads, with a spare and the programs of `runtime`.
    async fn start(
        &self,
        spec: &InstanceSpec,
        runtime: &Runtime,
        start: impl FnOnce(Spare, &InstanceSpec, Programs) -> Result<Running> + Send + 'static,
    ) -> Result<Box<dyn Instance>> {
        let (host, own_spec, span) = (self.host.clone(), spec.clone(), tracing::Span::current());
        let (build, spare) = (self.build_for(runtime)?, self.spares.lock().pop());
        let run = move || start(spare.map_or_else(|| Spare::new(&host), Ok)?, &own_spec, host.archives.open(build)?);
        Container::boxed(blocking(move || span.in_scope(run)).await?, spec)
    }
}

#[async_trait]
impl Backend for Containers {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn runtime_for(&self, saved: &Runtime, imported: bool) -> Result<Runtime> {
        Build::of(saved)?.map_or(Ok(()), |build| self.installed.build.check(&build, imported)).map(|()| saved.clone())
    }

    async fn boot(&self, spec: &InstanceSpec, disk: BootDisk<'_>) -> Result<Box<dyn Instance>> {
        let (files, left) = match disk {
            BootDisk::Empty => (None, None),
            BootDisk::Snapshot(files) => (Some(files.clone()), None),
            BootDisk::LeftBy(id) => (None, Some(self.open_disk(id)?)),
            BootDisk::SnapshotAndEmpty(_) => return Err(Error::internal("a container has no second disk")),
        };
        let boot = move |spare: Spare, spec: &InstanceSpec, programs| {
            let (host, bytes) = (&spare.owner.host, spec.size.disk_bytes());
            let path = host.disk_file(spare.owner.id);
            match (files, left) {
                (Some(files), _) => drop(files.clone_disk_to(&path)?),
                (_, Some(left)) => drop(sandtree_store::clone_disk(&left, &path)?),
                _ => format_disk(&path, bytes, host.time_scale)?,
            }
            disk::grow(&path, bytes, host.time_scale)?;
            Running::start(spare, spec, programs, None)
        };
        self.start(spec, &self.capabilities.runtime, boot).await
    }

    async fn restore(&self, spec: &InstanceSpec, snapshot: &Pin, options: RestoreOptions) -> Result<Box<dyn Instance>> {
        let snapshot = snapshot.clone();
        let restore = move |spare: Spare, spec: &InstanceSpec, programs| {
            debug_span!("clone_disk")
                .in_scope(|| snapshot.clone_disk_to(&spare.owner.host.disk_file(spare.owner.id)))?;
            let files = Scratch::new(saved::max_bytes(spec.size)).step("make a tmpfs for the snapshot")?;
            debug_span!("read_memory").in_scope(|| snapshot.write_memory_files(&files.path()))?;
            let running = Running::start(spare, spec, programs, Some((&Saved::of(&snapshot)?, &files)));
            files.drop_in_background();
            running.map_err(|error| match error.reason {
                Reason::ProcessNotSaved => Error::internal(format!("CRIU could not restore the processes: {error}")),
                _ => error,
            })
        };
        self.start(spec, &options.runtime, restore).await
    }

    fn copy_files(&self, snapshot: &Pin) -> Result<Option<File>> {
        // Each has a folder and a disk that are removed with it, even by the next daemon.
        let (host, spares) = (&self.host, [Spare::new(&self.host)?, Spare::new(&self.host)?]);
        let [from, to] = spares.each_ref().map(|spare| spare.owner.id);
        snapshot.clone_disk_to(&host.disk_file(from))?;
        format_disk(&host.disk_file(to), snapshot.disk_len(), host.time_scale)?;
        [from, to].into_iter().try_for_each(|id| disk::mount(&host.disk_file(id), &host.disk(id)))?;
        sandtree_rootfs::copy_disk(&host.disk(from).join("upper"), &host.disk(to), || Ok(())).step("copy the files")?;
        let copy = host.disk_file(from);
        fs::remove_file(&copy)?;
        disk::while_frozen(&host.disk(to), || Ok(Some(sandtree_store::clone_disk(&host.open_disk(to)?, &copy)?)))
    }

    fn prepare_shared(&self, _: &Pin) -> Result<()> {
        Ok(())
    }

    async fn adopt(&self, spec: &InstanceSpec, record: &InstanceRecord, _: Pin) -> Result<Option<Box<dyn Instance>>> {
        let (host, own_spec, record) = (self.host.clone(), spec.clone(), record.clone());
        let build = self.build_for(&record.runtime)?;
        let adopted = blocking(move || Running::adopt(&host, &own_spec, &record, host.archives.open(build)?)).await?;
        adopted.map(|running| Container::boxed(running, spec)).transpose()
    }

    fn sweep(&self, running: &HashSet<InstanceId>, crashed: &HashSet<InstanceId>) {
        self.host.sweep(running, crashed);
    }

    fn detach(&self) {
        self.host.detach();
    }

    fn usage(&self, id: InstanceId) -> InstanceUsage {
        self.host.usage(id)
    }

    fn open_disk(&self, id: InstanceId) -> Result<File> {
        self.host.open_disk(id)
    }

    fn remove_disk(&self, id: InstanceId) {
        self.host.remove(id, false);
    }

    async fn add_spare(&self) -> Result<bool> {
        let (is_missing, host) = (self.spares.lock().len() < self.wanted_spares, self.host.clone());
        if is_missing {
            let spare = blocking(move || Spare::new(&host)).await?;
            self.spares.lock().push(spare);
        }
        Ok(is_missing)
    }

    async fn discard_spares(&self) {
        let spares = std::mem::take(&mut *self.spares.lock());
        let _ = tokio::task::spawn_blocking(move || drop(spares)).await;
    }
}
