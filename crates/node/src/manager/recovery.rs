//! Taking the sandboxes over at start-up.

use std::{collections::HashSet, fs, path::PathBuf, sync::Arc};

use futures::future::join_all;
use sandtree_common::{Error, Reason, Result, blocking};
use sandtree_store::{Pin, Store};

use super::SandboxManager;
use crate::{
    host::Host,
    model::{self, SandboxMeta, SandboxState, SnapshotMeta},
    pool::Pools,
    quota::Resource,
    sandbox::{Reservations, SandboxActor, SandboxRecord},
};

/// Every tenant's, with those that could not be loaded. Blocks.
pub fn all_rows(store: &Store) -> Result<Vec<sandtree_store::Sandbox>> {
    let mut rows = store.sandboxes(0, 1000)?;
    while let Some(last) = rows.last()
        && let page = store.sandboxes(last.seq, 1000)?
        && !page.is_empty()
    {
        rows.extend(page);
    }
    Ok(rows)
}

impl SandboxManager {
    /// Adopts the instances that the catalog names, and removes whatever else an earlier daemon left.
    pub async fn recover(host: Arc<Host>) -> Result<Arc<Self>> {
        let (pools, (sandboxes, creating)) = (Pools::new(host.clone()), Default::default());
        let this = Arc::new(Self { host, pools, sandboxes, creating });
        let rows = this.host.with_store(all_rows).await?;
        let folders = rows.iter().map(|row| this.host.logs.join(row.id.as_str())).collect();
        let mut found = Vec::new();
        for row in rows {
            match this.load(&row).await {
                Ok(mut actor) => found.push((actor.adopt(row.base).await, actor)),
                Err(error) => tracing::error!(sandbox = %row.id, %error, "left out a sandbox that can't be loaded"),
            }
        }
        this.sweep(found.iter().map(|(_, actor)| actor).collect(), folders).await?;
        let take_over = async |(adopted, mut actor): (_, SandboxActor)| {
            this.host.observer.labels(actor.sandbox.id.as_str(), &actor.meta.labels);
            actor.take_over(adopted).await;
            this.list(actor);
        };
        join_all(found.into_iter().map(take_over)).await;
        Ok(this)
    }

    async fn load(&self, row: &sandtree_store::Sandbox) -> Result<SandboxActor> {
        let head = row.head.clone().ok_or_else(|| Error::new(Reason::Damaged, "its row names no snapshot"))?;
        let head = self.host.pin_unchecked(head).await?;
        let mut meta = model::decode(&row.meta).or_else(|error| salvage(row, &head, &error))?;
        meta.allow_for_downtime();
        let (size, is_running) = (meta.profile.size, matches!(meta.state, SandboxState::Running(_)));
        // Whatever the limits are now.
        let charge = |resource, amount| self.host.quotas.charge(&row.tenant, resource, amount);
        let reservations = Reservations {
            _count: charge(Resource::Sandboxes, 1),
            memory: charge(Resource::MemoryMib, if is_running { size.memory_mib.into() } else { 0 }),
            disk: charge(Resource::DiskBytes, size.disk_bytes()),
        };
        let record = SandboxRecord { id: row.id.clone(), tenant: row.tenant.clone(), meta, head, reservations };
        Ok(SandboxActor::open(self.host.clone(), record).await)
    }

    async fn sweep(&self, found: Vec<&SandboxActor>, folders: HashSet<PathBuf>) -> Result<()> {
        let running = found.iter().filter_map(|actor| Some(actor.guest.as_ref()?.id())).collect();
        let disk_of = |actor: &&SandboxActor| match &actor.meta.state {
            SandboxState::Running(record) => Some(record.id),
            _ => actor.meta.crashed_disk(),
        };
        let (disks, host) = (found.iter().filter_map(disk_of).collect(), self.host.clone());
        blocking(move || {
            host.backend.sweep(&running, &disks);
            let paths = fs::read_dir(&host.logs)?.flatten().map(|entry| entry.path());
            for path in paths.filter(|path| !folders.contains(path)) {
                if let Err(error) = fs::remove_dir_all(&path) {
                    tracing::warn!(?path, %error, "could not remove old logs");
                }
            }
            Ok::<_, Error>(())
        })
        .await
    }
}

/// A sandbox whose own facts are lost comes back failed and with no network, so that its owner can resume or delete it.
fn salvage(row: &sandtree_store::Sandbox, head: &Pin, error: &Error) -> Result<SandboxMeta> {
    tracing::error!(sandbox = %row.id, %error, "a sandbox's row is damaged");
    let profile = SnapshotMeta::of(head)?.profile;
    let state = SandboxState::Failed(format!("its policies and limits were lost to {error}"));
    Ok(SandboxMeta { created: row.created, state, ..SandboxMeta::new(profile, head.snapshot().labels.clone()) })
}
