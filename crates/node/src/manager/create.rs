//! Making sandboxes: reserving room for them, and restoring a snapshot as all of them or none.

use std::{sync::Arc, time::SystemTime};

use futures::future::join_all;
use sandtree_backend::Size;
use sandtree_common::{Result, ensure};
use sandtree_store::{Durability, Pin, SandboxId, Tenant};

use super::SandboxManager;
use crate::{
    model::{self, SandboxMeta, SnapshotKind, SnapshotMeta},
    quota::{Deadline, Resource},
    sandbox::{Reservations, Sandbox, SandboxActor, SandboxRecord},
};

/// From this many forks on, sharing one copy of their memory costs less than a copy of the pages in each.
const WIDE_FORK: usize = 8;

/// What new sandboxes are to be.
#[derive(Debug)]
pub struct CreateSpec {
    pub from: Pin,
    /// As [`SandboxMeta::new`] or [`SandboxMeta::for_fork`] gives it.
    pub meta: SandboxMeta,
    /// One for each.
    pub reservations: Vec<Reservations>,
}

impl SandboxManager {
    /// Room for `count` sandboxes in the tenant's quotas and on the host, for which it may wait. It is safe to cancel.
    pub async fn reserve(
        &self,
        tenant: &Tenant,
        count: u64,
        size: Size,
        until: &Deadline,
    ) -> Result<Vec<Reservations>> {
        let (quotas, memory_mib) = (&self.host.quotas, size.memory_mib.into());
        self.host.check_not_draining()?;
        let mut disks = quotas.charge(tenant, Resource::DiskBytes, count * size.disk_bytes());
        self.host.check_storage(tenant).await?;
        let mut places = quotas.reserve(Some(tenant), Resource::Sandboxes, count, until).await?;
        let mut memory = quotas.reserve(Some(tenant), Resource::MemoryMib, count * memory_mib, until).await?;
        let one = |_| Reservations {
            _count: places.split_off(1),
            memory: memory.split_off(memory_mib),
            disk: disks.split_off(size.disk_bytes()),
        };
        Ok((0..count).map(one).collect())
    }

    /// Makes all of them or none, and records their ids under `key`, as a JSON array. It must not be cancelled.
    pub async fn create(
        self: &Arc<Self>,
        tenant: &Tenant,
        spec: CreateSpec,
        key: Option<String>,
        deadline: &Deadline,
    ) -> Result<Vec<Arc<Sandbox>>> {
        let (_creating, CreateSpec { from, mut meta, mut reservations }) = (self.creating.read().await, spec);
        let (size, snapshot, free_bytes) = (meta.profile.size, SnapshotMeta::of(&from)?, self.host.check_room().await?);
        // A fork's parent may have been rolled back to another size while the fork waited for room.
        let has_grown = reservations.iter().any(|reserved| reserved.disk.amount() < size.disk_bytes());
        for Reservations { memory, disk, .. } in &mut reservations {
            memory.resize(size.memory_mib.into()).and_then(|()| disk.resize(size.disk_bytes()))?;
        }
        if has_grown {
            self.host.check_storage(tenant).await?;
        }
        meta.begin_epoch_at(from.id(), &snapshot);
        let is_popular = snapshot.kind == SnapshotKind::Template || reservations.len() >= WIDE_FORK;
        let start = async |reservations| {
            let meta = SandboxMeta { created: SystemTime::now(), ..meta.clone() };
            let (id, tenant, head) = (SandboxId::random(), tenant.clone(), from.clone());
            let record = SandboxRecord { id, tenant, meta, head, reservations };
            let mut actor = SandboxActor::open(self.host.clone(), record).await;
            let started =
                actor.start(&self.pools, &snapshot.running, is_popular && free_bytes >= from.memory_len()).await;
            (actor, started)
        };
        let (mut actors, started): (Vec<_>, Vec<_>) =
            join_all(reservations.into_iter().map(start)).await.into_iter().unzip();
        let committed = async {
            started.into_iter().collect::<Result<()>>()?;
            // Nobody would learn their ids. A caller that tries again gets new ones.
            ensure!(!deadline.hung_up.is_cancelled(), WrongState, "the caller has given up");
            let changes = actors.iter_mut().map(SandboxActor::first_row).collect::<Result<Vec<_>>>()?.concat();
            let result = model::encode(&actors.iter().map(|actor| &actor.sandbox.id).collect::<Vec<_>>())?;
            let result = key.map(|key| sandtree_store::Request { tenant: tenant.clone(), key, result });
            self.host
                .with_store(move |store| store.change_sandboxes(&changes, result.as_ref(), Durability::Synced))
                .await
        };
        if let Err(error) = committed.await {
            join_all(actors.iter_mut().map(SandboxActor::discard)).await;
            self.host.collect_soon();
            return Err(error);
        }
        let announce = |actor: SandboxActor| {
            let (created, sandbox) = (actor.created(), self.list(actor));
            // Only now, so that whoever hears of it finds it.
            self.host.observer.event(created);
            sandbox
        };
        Ok(actors.into_iter().map(announce).collect())
    }
}
