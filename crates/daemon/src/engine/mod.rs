//! Joins the store to VMs: boots, restores and snapshots machines. It knows no sandbox's state.

mod capture;
mod clones;
mod console;
mod guest;
mod jail;
mod laps;
mod machine;
mod runtime;
mod scratch;
mod space;
mod spares;
mod start;
mod turns;
mod uids;
mod verify;
mod working_sets;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub use capture::{Capture, Past};
pub use console::CONSOLE;
pub use guest::{Caps, Guest};
pub use machine::Machine;
pub use runtime::Runtime;
use sandtree_store::{Draft, Store};
use sandtree_vm::{Host, Pace, Usage, VmId};
pub use scratch::{Origin, Scratch};
pub use space::Space;
pub use start::Started;
use tokio::sync::{Notify, watch};
use tokio_util::task::TaskTracker;
pub use uids::Uids;
pub use verify::{Verification, verify};

use crate::{
    Config, Settings,
    error::{Error, Reason, Result, blocking},
    model::{Size, SizeWish},
    network::Networks,
    ops::{Event, Ops},
};

/// Lets the call that freed something answer first, and many calls share one collection.
const COLLECT_DELAY: Duration = Duration::from_secs(1);
const COLLECT_AT_LEAST_EVERY: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Engine {
    pub store: Store,
    pub host: Arc<Host>,
    pub ops: Arc<Ops>,
    pub networks: Arc<Networks>,
    pub runtime: Runtime,
    pub pace: Pace,
    pub settings: Settings,
    /// Holds a folder for each sandbox, and for each scratch machine.
    pub logs: PathBuf,
    /// Set while the daemon drains: no VM starts.
    pub draining: AtomicBool,
    /// Told whenever something may have stopped holding a snapshot.
    pub garbage: Notify,
    pub space: watch::Sender<Space>,
    memory_mib: u32,
    uids: Arc<Uids>,
    starts: Arc<turns::Turns>,
    spares: spares::Spares,
    clones: clones::Clones,
    working_sets: working_sets::WorkingSets,
    /// VMs that are being destroyed, with nobody waiting for that.
    leaving: TaskTracker,
}

/// The kernel makes that file from counters, so reading it doesn't block.
pub fn meminfo_mib(field: &str) -> Result<u32> {
    let info = std::fs::read_to_string("/proc/meminfo")?;
    let kib = info.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<u64>().ok());
    kib.and_then(|kib| u32::try_from(kib >> 10).ok())
        .ok_or_else(|| Error::internal(format!("/proc/meminfo has no {field}")))
}

impl Engine {
    pub async fn open(config: &Config) -> Result<Arc<Self>> {
        let pace = if config.emulated { Pace::Emulated } else { Pace::Native };
        if config.settings.spare_jails > spares::MOST_JAILS {
            return Err(Error::invalid(format!("`spare_jails` is at most {}", spares::MOST_JAILS)));
        }
        let copy = config.clone();
        let (store, host, ops, networks) = blocking(move || {
            let store = Store::open(&sandtree_store::pool::prepare(&copy.data_dir, copy.settings.pool_gib.into())?)?;
            let host = Host::prepare(store.root(), pace)?;
            if !sandtree_store::holes_are_exact(host.tmpfs())? {
                return Err(Error::internal("the tmpfs does not keep page-sized holes, which snapshots need"));
            }
            std::fs::create_dir_all(store.root().join("logs"))?;
            let ops = Ops::open(&copy, store.root())?;
            let networks =
                Networks::open(&copy.settings.network, copy.settings.quota.clone(), store.root(), ops.clone())?;
            Ok((store, host, ops, networks))
        })
        .await?;
        let engine = Self {
            runtime: Runtime::install(&store, config, pace).await?,
            logs: store.root().join("logs"),
            store,
            host,
            ops,
            networks,
            pace,
            settings: config.settings.clone(),
            draining: AtomicBool::new(false),
            garbage: Notify::new(),
            space: watch::Sender::new(Space::Enough),
            memory_mib: meminfo_mib("MemTotal")?,
            uids: Uids::new(config.settings.first_uid)?,
            starts: Arc::new(turns::Turns::new()),
            spares: Default::default(),
            clones: clones::Clones::new(),
            working_sets: Default::default(),
            leaving: TaskTracker::new(),
        };
        engine.default_size().map_err(|error| error.context("the configured default size"))?;
        Ok(Arc::new(engine))
    }

    /// Runs a call to the store off the async threads.
    pub async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> sandtree_store::Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        blocking(move || work(&store)).await
    }

    /// Fails where the disk is too full for another snapshot.
    pub async fn begin_snapshot(&self) -> Result<Draft> {
        let reserve = self.reserve_bytes();
        self.with_store(move |store| store.begin_snapshot(reserve)).await
    }

    /// Blocks.
    pub fn usage(&self, vm: VmId) -> Usage {
        self.host.usage(vm)
    }

    /// Gives `vm` if it has left a disk of this size. After a power cut, one that was never flushed may be missing.
    pub fn disk_left_by(&self, vm: VmId, size: Size) -> Option<VmId> {
        let bytes = self.host.open_disk(vm).ok()?.metadata().ok()?.len();
        (bytes == size.disk_bytes()).then_some(vm)
    }

    pub async fn remove_kept_disk(&self, vm: VmId) {
        let host = self.host.clone();
        // It logs its own failure.
        let _ = tokio::task::spawn_blocking(move || host.remove(vm)).await;
    }

    pub fn default_size(&self) -> Result<Size> {
        self.settings.default_size(self.memory_mib)
    }

    pub fn resize(&self, size: Size, wish: SizeWish) -> Result<Size> {
        size.with(wish, self.memory_mib)
    }

    pub fn check_not_draining(&self) -> Result<()> {
        if self.draining.load(Ordering::SeqCst) {
            return Err(Error::new(Reason::ShuttingDown, "the daemon is shutting down, and starts no VM"));
        }
        Ok(())
    }

    /// Refuses one more sandbox where it would harm those that run.
    pub async fn check_room(&self) -> Result<()> {
        let available = meminfo_mib("MemAvailable")?;
        if available < self.memory_mib / 20 {
            return Err(Error::new(Reason::HostFull, format!("the host has only {available} MiB of memory left")));
        }
        let reserve = self.reserve_bytes();
        self.with_store(move |store| store.check_space(reserve)).await
    }

    /// Gives back the space that nothing needs, soon after it comes free. Never returns.
    pub async fn collect_garbage(&self) {
        loop {
            match self.with_store(Store::collect).await {
                Ok(collected) => {
                    collected
                        .expired
                        .iter()
                        .for_each(|gone| self.ops.event(Event::deletion_of(gone).detail("expired")));
                }
                Err(error) => tracing::error!(%error, "collection failed"),
            }
            // Snapshots also expire with nobody there to say so.
            let _ = tokio::time::timeout(COLLECT_AT_LEAST_EVERY, self.garbage.notified()).await;
            tokio::time::sleep(COLLECT_DELAY).await;
        }
    }

    pub async fn remove_logs(&self, name: &str) {
        let folder = self.logs.join(name);
        if let Err(error) = blocking(move || std::fs::remove_dir_all(folder)).await {
            tracing::warn!(name, %error, "could not remove logs");
        }
    }
}
