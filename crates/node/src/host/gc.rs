//! The store's work that nobody waits for: collection, and cloning fragmented disks ahead of need.

use std::time::Duration;

use parking_lot::Mutex;
use sandtree_common::blocking;
use sandtree_store::{Pin, Snapshot, Store};
use tokio::sync::{Notify, watch};

use super::Host;
use crate::observe::Event;

/// Lets the call that freed something answer first, and many calls share one collection.
const COLLECT_DELAY: Duration = Duration::from_secs(1);
const COLLECT_AT_LEAST_EVERY: Duration = Duration::from_secs(10);
const QUEUED_CLONES: usize = 64;

#[derive(Debug, Default)]
pub struct Background {
    pub(super) busy_cpus: watch::Sender<usize>,
    garbage: Notify,
    clones: Mutex<Vec<Pin>>,
    clone_wanted: Notify,
}

impl Host {
    /// Call it whenever something may have stopped holding a snapshot.
    pub fn collect_soon(&self) {
        self.gc.garbage.notify_one();
    }

    /// Never returns.
    pub async fn collect_garbage(&self) {
        loop {
            match self.with_store(Store::collect).await {
                Ok(collected) => self.report_expired(&collected.expired),
                Err(error) => tracing::error!(%error, "collection failed"),
            }
            // The limit on commands' output goes by the last count of what each tenant stores.
            let tenants: Vec<_> = self.quotas.accounts().overrides.keys().cloned().collect();
            for tenant in tenants {
                let _ = self.check_storage(&tenant).await;
            }
            // Snapshots also expire with nobody there to say so.
            let _ = tokio::time::timeout(COLLECT_AT_LEAST_EVERY, self.gc.garbage.notified()).await;
            tokio::time::sleep(COLLECT_DELAY).await;
        }
    }

    pub fn report_expired(&self, snapshots: &[Snapshot]) {
        snapshots.iter().for_each(|gone| self.observer.event(Event::deletion_of(gone).detail("expired")));
    }

    /// For the snapshot that a guest has just saved or been restored from, whose disk its next snapshot or rollback
    /// would otherwise wait for.
    pub fn prepare_clone(&self, snapshot: &Pin) {
        let mut clones = self.gc.clones.lock();
        if clones.len() < QUEUED_CLONES {
            clones.push(snapshot.clone());
            self.gc.clone_wanted.notify_one();
        }
    }

    /// Never returns.
    pub async fn prepare_clones(&self) {
        loop {
            self.gc.clone_wanted.notified().await;
            self.wait_for_free_cpu().await;
            let snapshots = std::mem::take(&mut *self.gc.clones.lock());
            if let Err(error) = blocking(move || snapshots.iter().try_for_each(Pin::prepare_clone)).await {
                tracing::warn!(%error, "could not clone a disk ahead");
            }
            self.collect_soon();
        }
    }
}
