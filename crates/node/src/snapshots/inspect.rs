//! Looking into snapshots. The host never parses a guest's file system, so each is restored with its workload
//! frozen, and its agent is asked. An inspector lingers a moment for the next call.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use sandtree_backend::BootDisk;
use sandtree_common::{Error, Result, bail, detached};
use sandtree_guest_client::Link;
use sandtree_store::{Pin, SnapshotId, Tenant};
use tokio::sync::watch;

use crate::{
    guest::{Origin, Scratch},
    host::Host,
    keyed_lock::KeyedLock,
    model::{Profile, SnapshotMeta},
    quota::{Deadline, Reservation, Resource},
    visibility::SnapshotHandle,
};

const LINGER: Duration = Duration::from_secs(3);
const QUEUE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Inspector {
    pub link: Arc<Link>,
    pub profile: Profile,
    /// Its memory can't be restored here, so its files were booted, and its processes are unknown.
    pub cold: bool,
    /// Told of each new user.
    used: watch::Sender<()>,
}

#[derive(Debug)]
pub struct Inspectors {
    pub(super) host: Arc<Host>,
    open: Mutex<HashMap<SnapshotId, Weak<Inspector>>>,
    opening: KeyedLock,
}

impl Inspectors {
    pub fn new(host: Arc<Host>) -> Arc<Self> {
        Arc::new(Self { host, open: Mutex::default(), opening: KeyedLock::default() })
    }

    /// The guest stays as long as the result is held.
    pub async fn open(self: &Arc<Self>, tenant: &Tenant, snapshot: SnapshotHandle) -> Result<Arc<Inspector>> {
        let (this, tenant, snapshot) = (self.clone(), tenant.clone(), snapshot.pin().clone());
        detached(async move {
            let _opening = this.opening.lock(snapshot.id().as_str()).await;
            let found = this.open.lock().get(snapshot.id()).and_then(Weak::upgrade);
            match found {
                Some(inspector) => {
                    inspector.used.send_replace(());
                    Ok(inspector)
                }
                None => this.start(&tenant, snapshot).await,
            }
        })
        .await
    }

    async fn start(self: &Arc<Self>, tenant: &Tenant, snapshot: Pin) -> Result<Arc<Inspector>> {
        let (host, meta, deadline) =
            (&self.host, SnapshotMeta::of(&snapshot)?, Deadline::after(self.host.scale(QUEUE_LIMIT)));
        let (turn, mib) = (
            host.quotas.reserve(Some(tenant), Resource::Inspectors, 1, &deadline).await?,
            meta.profile.size.memory_mib.into(),
        );
        if let Some(most) = host.quotas.accounts().quota(tenant).memory_mib.filter(|&most| mib > most) {
            bail!(QuotaExceeded, "reading {} takes {mib} MiB of memory, and the quota is {most} MiB", snapshot.id());
        }
        // Against the host alone, so that a tenant at its quota can still read its snapshots.
        let memory = host.quotas.reserve(None, Resource::MemoryMib, mib, &deadline).await?;
        let (cold, link) = (host.runtime_for(&meta).is_err(), Link::frozen(host.config.time_scale));
        let origin = if cold { Origin::Boot(BootDisk::Snapshot(&snapshot)) } else { Origin::Memory(&snapshot) };
        let scratch = Scratch::start(host, tenant, meta.profile.clone(), link.clone(), origin).await?;
        let inspector = Arc::new(Inspector { link, profile: meta.profile, cold, used: watch::Sender::default() });
        self.open.lock().insert(snapshot.id().clone(), Arc::downgrade(&inspector));
        tokio::spawn(self.clone().keep(snapshot, inspector.clone(), scratch, [turn, memory]));
        Ok(inspector)
    }

    async fn keep(
        self: Arc<Self>,
        snapshot: Pin,
        inspector: Arc<Inspector>,
        mut scratch: Scratch,
        _reserved: [Reservation; 2],
    ) {
        let mut used = inspector.used.subscribe();
        let why = loop {
            let idle = async {
                while tokio::time::timeout(LINGER, used.changed()).await.is_ok() {}
                Ok(())
            };
            let ended = scratch.while_running(idle).await.err();
            // Under the lock, nobody can take a new reference.
            let mut open = self.open.lock();
            if ended.is_some() || Arc::strong_count(&inspector) == 1 {
                open.remove(snapshot.id());
                break ended.map_or_else(|| "it was no longer needed".into(), |error| error.message);
            }
        };
        scratch
            .destroy(Error::internal(why).context(format!("the guest that was reading {} ended", snapshot.id())))
            .await;
        drop(snapshot);
        self.host.collect_soon();
    }
}
