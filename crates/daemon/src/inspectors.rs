//! Looking into snapshots. The host never parses a guest's file system, so each is restored with its workload
//! frozen, and its agent is asked. An inspector lingers a moment for the next call.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use sandtree_store::{Pin, SnapshotId};
use tokio::{sync::watch, time::sleep};

use crate::{
    admission::{Admission, Patience, Share},
    engine::{Engine, Origin, Scratch},
    error::{Error, Reason, Result, detached},
    guest::Link,
    keyed_lock::KeyedLock,
    limits,
    model::{self, Profile, SnapshotMeta},
    sandboxes::{Slot, Slots},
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
    engine: Arc<Engine>,
    admission: Arc<Admission>,
    open: Mutex<HashMap<SnapshotId, Weak<Inspector>>>,
    opening: KeyedLock,
    slots: Slots,
}

impl Inspectors {
    pub fn new(engine: Arc<Engine>, admission: Arc<Admission>) -> Arc<Self> {
        let slots = Slots::new(limits::INSPECTORS, "snapshots are being read");
        Arc::new(Self { engine, admission, open: Mutex::default(), opening: KeyedLock::default(), slots })
    }

    /// The VM stays as long as the result is held.
    pub async fn open(self: &Arc<Self>, snapshot: Pin) -> Result<Arc<Inspector>> {
        let this = self.clone();
        detached(async move {
            let _opening = this.opening.lock(snapshot.id().as_str()).await;
            let found = this.open.lock().get(snapshot.id()).and_then(Weak::upgrade);
            match found {
                Some(inspector) => {
                    inspector.used.send_replace(());
                    Ok(inspector)
                }
                None => this.start(snapshot).await,
            }
        })
        .await
    }

    async fn start(self: &Arc<Self>, snapshot: Pin) -> Result<Arc<Inspector>> {
        let engine = &self.engine;
        let slot = self.slots.take(&snapshot.snapshot().tenant, sleep(engine.pace.scale(QUEUE_LIMIT))).await?;
        let meta: SnapshotMeta = model::decode(&snapshot.snapshot().meta)?;
        let (tenant, mib) = (&snapshot.snapshot().tenant, meta.profile.size.memory_mib);
        if let Some(most) = engine.settings.quota.of(tenant).memory_mib.filter(|&most| u64::from(mib) > most) {
            let message = format!("reading {} takes {mib} MiB of memory, and the quota is {most} MiB", snapshot.id());
            return Err(Error::new(Reason::QuotaExceeded, message));
        }
        let patience = Patience::default().at_most(engine.pace.scale(QUEUE_LIMIT));
        let share = self.admission.lend(meta.profile.size.memory_mib, &patience).await?;
        let (cold, link) = (engine.runtime.to_restore(&meta).is_err(), Link::frozen(engine.pace));
        let origin = if cold { Origin::Files(&snapshot) } else { Origin::Memory(&snapshot) };
        let scratch = engine.scratch(meta.profile.clone(), link.clone(), origin).await?;
        let inspector = Arc::new(Inspector { link, profile: meta.profile, cold, used: watch::Sender::default() });
        self.open.lock().insert(snapshot.id().clone(), Arc::downgrade(&inspector));
        tokio::spawn(self.clone().keep(snapshot, inspector.clone(), scratch, (slot, share)));
        Ok(inspector)
    }

    async fn keep(
        self: Arc<Self>,
        snapshot: Pin,
        inspector: Arc<Inspector>,
        mut scratch: Scratch,
        _room: (Slot, Share),
    ) {
        let mut used = inspector.used.subscribe();
        let how = loop {
            let ended = tokio::select! {
                how = scratch.machine.ended() => Some(how),
                _ = used.changed() => continue,
                () = sleep(LINGER) => None,
            };
            // Under the lock, nobody can take a new reference.
            let mut open = self.open.lock();
            if ended.is_some() || Arc::strong_count(&inspector) == 1 {
                open.remove(snapshot.id());
                break ended;
            }
        };
        let why = match how {
            Some(how) => scratch.machine.explain(how).await,
            None => "it was no longer needed".into(),
        };
        scratch
            .destroy(
                &self.engine,
                Error::internal(why).context(format!("the VM that was reading {} ended", snapshot.id())),
            )
            .await;
        drop(snapshot);
        self.engine.garbage.notify_one();
    }
}
