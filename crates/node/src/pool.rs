//! What is started ahead of need: the backend's spares, and the warm pools of templates.
//!
//! No catalog row names either, so the next daemon removes them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use sandtree_common::Result;
use sandtree_guest_client::{Link, Log};
use sandtree_store::Pin;
use tokio::sync::Notify;

use crate::{
    guest::{Guest, GuestSpec},
    host::{Host, Space},
    model::Profile,
    quota::{Deadline, Reservation, Resource},
};

const RETRY: Duration = Duration::from_millis(500);
const RETRY_AT_MOST: Duration = Duration::from_secs(60);

pub struct Pools {
    host: Arc<Host>,
    pools: Mutex<BTreeMap<String, Pool>>,
    changed: Notify,
    /// Held while a spare or a guest is being started.
    starting: tokio::sync::Mutex<()>,
}

struct Pool {
    root: Pin,
    profile: Profile,
    size: usize,
    ready: VecDeque<(Guest, Reservation)>,
}

impl Pools {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, pools: Mutex::default(), changed: Notify::new(), starting: Default::default() }
    }

    /// A guest for a new sandbox. It may come from a warm pool, so its processes may have run on since the snapshot.
    pub async fn restore(&self, spec: GuestSpec, snapshot: &Pin, shared: bool) -> Result<Guest> {
        self.host.check_not_draining()?;
        let take = || {
            let mut pools = self.pools.lock();
            pools.values_mut().filter(|pool| pool.root.id() == snapshot.id()).find_map(|pool| pool.ready.pop_front())
        };
        while let Some((guest, _memory)) = take() {
            match guest.assign(spec.clone()).await {
                Ok(guest) => return Ok(guest),
                Err(error) => tracing::warn!(%error, "a guest of a warm pool had failed"),
            }
        }
        Guest::restore(&self.host, spec, snapshot, shared).await
    }

    /// Keeps so many guests restored from a template's root, in place of those kept under `key` before.
    pub fn set(&self, key: String, wanted: Option<(Pin, Profile, usize)>) {
        let mut pools = self.pools.lock();
        let mut old = pools.remove(&key);
        if let Some((root, profile, size)) = wanted {
            let same = old.as_mut().filter(|old| old.root.id() == root.id());
            let ready = same.map(|old| old.ready.drain(..size.min(old.ready.len())).collect()).unwrap_or_default();
            pools.insert(key, Pool { root, profile, size, ready });
        }
        old.into_iter().flat_map(|old| old.ready).for_each(|(guest, _)| guest.destroy_later());
        self.changed.notify_one();
    }

    /// Replaces what has been used, and gives back the memory that sandboxes need. Never returns.
    pub async fn maintain(&self) {
        let (mut retry, mut accounts, mut space) = (RETRY, self.host.quotas.changes(), self.host.space.subscribe());
        loop {
            self.host.wait_for_free_cpu().await;
            match self.adjust().await {
                Ok(true) => retry = RETRY,
                // Each start that ends changes the accounts.
                Ok(false) => tokio::select! {
                    () = self.changed.notified() => {}
                    _ = accounts.changed() => {}
                    _ = space.changed() => {}
                },
                Err(error) => {
                    tracing::warn!(%error, "could not start a spare");
                    tokio::time::sleep(self.host.scale(retry)).await;
                    retry = (retry * 2).min(RETRY_AT_MOST);
                }
            }
        }
    }

    /// Adds or removes one. Returns false if there is nothing to do.
    async fn adjust(&self) -> Result<bool> {
        let (_starting, Host { quotas, backend, space, .. }) = (self.starting.lock().await, &*self.host);
        let fits = |mib: u32| quotas.accounts().has_spare_memory(mib.into());
        let surplus = (!fits(0)).then(|| self.pools.lock().values_mut().find_map(|pool| pool.ready.pop_back()));
        if let Some((guest, _memory)) = surplus.flatten() {
            guest.destroy().await;
            return Ok(true);
        }
        if self.host.check_not_draining().is_err() || *space.borrow() != Space::Enough {
            return Ok(false);
        }
        if backend.add_spare().await? {
            return Ok(true);
        }
        let lacking = self.pools.lock().iter().find_map(|(key, Pool { root, profile, size, ready })| {
            (ready.len() < *size && fits(profile.size.memory_mib)).then(|| (key.clone(), root.clone(), profile.clone()))
        });
        let Some((key, root, profile)) = lacking else { return Ok(false) };
        let memory =
            quotas.reserve(None, Resource::WarmMemoryMib, profile.size.memory_mib.into(), &Deadline::now()).await?;
        let shared = self.host.check_room().await? >= root.memory_len();
        let spec = GuestSpec::new(None, profile, Link::new(self.host.config.time_scale), Log::discarding());
        let mut guest = Guest::restore(&self.host, spec, &root, shared).await?;
        let ready = guest.stand_by().await;
        match self.pools.lock().get_mut(&key).filter(|pool| pool.root.id() == root.id() && pool.ready.len() < pool.size)
        {
            Some(pool) if ready.is_ok() => pool.ready.push_back((guest, memory)),
            _ => guest.destroy_later(),
        }
        ready.map(|()| true)
    }

    /// Ends all that was started ahead, and waits for the guests that are being destroyed. Unless the node is draining
    /// or has stopped, new ones follow.
    pub async fn empty(&self) {
        let _starting = self.starting.lock().await;
        for (guest, _) in self.pools.lock().values_mut().flat_map(|pool| pool.ready.drain(..)) {
            guest.destroy_later();
        }
        self.host.destroying.close();
        tokio::join!(self.host.backend.discard_spares(), self.host.destroying.wait());
        self.changed.notify_one();
    }
}

#[cfg(test)]
impl Pools {
    pub fn ready(&self) -> usize {
        self.pools.lock().values().map(|pool| pool.ready.len()).sum()
    }
}
