//! What every part of a node uses: the store, the backend, the accounts, the network and the audit log.

mod gc;
mod load;
mod space;

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, path::PathBuf, sync::Arc, time::Duration};

pub use load::BusyCpu;
use procfs::Current;
use sandtree_backend::{Backend, Runtime, Size, SizeOptions};
use sandtree_common::{Error, Reason, Result, TimeScale, blocking, ensure};
use sandtree_store::{Pin, SnapshotId, Store};
pub use space::Space;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use crate::{
    model::SnapshotMeta,
    network::{NetworkSettings, Networks},
    observe::{AuditSettings, Observer},
    quota::{Accounts, AdmissionSettings, HostLimits, QuotaSettings, Quotas},
};

#[derive(Debug, Clone)]
pub struct NodeConfig {
    pub time_scale: TimeScale,
    pub memory_mib: u32,
    /// For a sandbox where neither the request nor the template gives one.
    pub default_size: Size,
    pub max_sandboxes: u32,
    /// Whether a backend whose sandboxes share the kernel may have more than one tenant.
    pub tenants_may_share_kernel: bool,
    pub image_cache_mib: u64,
    pub audit: AuditSettings,
    pub network: NetworkSettings,
    pub quota: QuotaSettings,
    pub admission: AdmissionSettings,
}

#[derive(Debug)]
pub struct Host {
    pub config: NodeConfig,
    pub store: Store,
    pub backend: Arc<dyn Backend>,
    pub quotas: Arc<Quotas>,
    pub observer: Arc<Observer>,
    pub networks: Networks,
    /// Holds a folder for each sandbox, and for each scratch guest.
    pub logs: PathBuf,
    /// Set while the node drains: no guest starts.
    pub draining: AtomicBool,
    pub space: watch::Sender<Space>,
    /// Counts the guests that exist.
    pub guests: TaskTracker,
    /// Guests that are being destroyed, with nobody waiting for that.
    pub destroying: TaskTracker,
    gc: gc::Background,
}

/// The host's memory in MiB: all of it, and what is available. The kernel makes that file from counters, so reading it
/// doesn't block.
pub fn host_memory() -> Result<(u32, u32)> {
    let info = procfs::Meminfo::current().map_err(|error| Error::of_host(&error))?;
    let mib = |bytes: u64| u32::try_from(bytes >> 20).unwrap_or(u32::MAX);
    Ok((mib(info.mem_total), mib(info.mem_available.unwrap_or(info.mem_free))))
}

impl Host {
    /// Blocks.
    pub fn open(config: NodeConfig, store: Store, backend: Arc<dyn Backend>) -> Result<Self> {
        let (admission, logs) = (&config.admission, store.root().join("logs"));
        let limits = HostLimits {
            memory_mib: admission.capacity_mib(config.memory_mib, config.time_scale),
            sandboxes: config.max_sandboxes.into(),
            waiting_calls: admission.max_waiting as usize,
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
        };
        tracing::info!(capacity_mib = limits.memory_mib, "memory for sandboxes");
        let wait = Duration::from_secs(admission.wait_seconds.into());
        let quotas = Quotas::new(Accounts::new(limits, config.quota.clone()), wait);
        fs::create_dir_all(&logs)?;
        let observer = Observer::open(config.audit.clone(), store.root())?;
        let networks = Networks::open(&config.network, quotas.clone(), store.root(), observer.clone())?;
        let (draining, space, guests, destroying, gc) = Default::default();
        Ok(Self { config, store, backend, quotas, observer, networks, logs, draining, space, guests, destroying, gc })
    }

    /// What a time on hardware is worth on this host.
    pub fn scale(&self, on_hardware: Duration) -> Duration {
        self.config.time_scale.scale(on_hardware)
    }

    /// Runs a call to the store off the async threads.
    pub async fn with_store<T: Send + 'static, E: Into<Error> + Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, E> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        blocking(move || work(&store)).await
    }

    /// Of any tenant, so the id must come from a stored row, and never from a request.
    pub async fn pin_unchecked(&self, id: SnapshotId) -> Result<Pin> {
        self.with_store(move |store| store.pin(&id)).await
    }

    pub fn resize(&self, size: Size, options: SizeOptions) -> Result<Size> {
        size.with(options, self.config.memory_mib)
    }

    /// The runtime that restores a snapshot's memory, or why none here can.
    pub fn runtime_for(&self, snapshot: &SnapshotMeta) -> Result<Runtime> {
        let saved = snapshot.runtime.as_ref().ok_or_else(|| Error::new(Reason::Incompatible, "it holds only files"));
        let gap =
            if snapshot.unsynced { "; its files lack what its guest had not yet written to its disk" } else { "" };
        let found = saved.and_then(|saved| self.backend.runtime_for(saved, snapshot.imported));
        found.map_err(|error| Error::new(error.reason, error.message + gap))
    }

    /// Fails if a snapshot's disk lacks files that restoring its memory would bring back.
    pub fn check_disk_is_whole(&self, snapshot: &SnapshotMeta) -> Result<()> {
        if snapshot.unsynced && self.runtime_for(snapshot).is_ok() {
            let message = "the snapshot's guest was paused before it had written all its files to its disk; \
                           resume the sandbox, and take another snapshot";
            return Err(Error::new(Reason::WrongState, message));
        }
        Ok(())
    }

    pub fn check_not_draining(&self) -> Result<()> {
        ensure!(
            !self.draining.load(Ordering::SeqCst),
            ShuttingDown,
            "the daemon is shutting down, and starts no sandbox"
        );
        Ok(())
    }

    pub async fn remove_logs(&self, name: &str) {
        let folder = self.logs.join(name);
        if let Err(error) = blocking(move || fs::remove_dir_all(folder)).await {
            tracing::warn!(name, %error, "could not remove logs");
        }
    }
}
