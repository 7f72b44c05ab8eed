//! Making sandboxes: finding room for them, and restoring a snapshot as all of them or none.

use std::{sync::Arc, time::SystemTime};

use futures::future::join_all;
use sandtree_store::{Durability, Pin, Request, SandboxChange, SandboxId, Tenant};

use super::Sandboxes;
use crate::{
    admission::Patience,
    engine::{CONSOLE, Started},
    error::{Error, Reason, Result},
    guest::Link,
    log::Log,
    model::{self, SandboxMeta, SandboxState, Size, SnapshotKind, SnapshotMeta},
    ops::EventKind,
    sandbox::{Condition, Driver, Holdings, Identity, Parts, Sandbox},
};

/// From this many forks on, one flat memory file costs less than a copy of the pages in each.
const WIDE_FORK: usize = 8;

/// What new sandboxes are to be.
#[derive(Debug)]
pub struct Brood {
    pub from: Pin,
    /// As [`SandboxMeta::new`] or [`SandboxMeta::for_fork`] gives it.
    pub meta: SandboxMeta,
    /// One for each.
    pub room: Vec<Holdings>,
}

/// Whom they are for.
#[derive(Debug)]
pub struct Maker<'a> {
    pub tenant: &'a Tenant,
    pub patience: &'a Patience,
    /// The key under which their ids are recorded, as a JSON array.
    pub request: Option<String>,
}

impl Sandboxes {
    /// Room for `count` sandboxes in the tenant's quotas and on the host, for which it may wait. It is safe to cancel.
    pub async fn find_room(
        &self,
        tenant: &Tenant,
        count: usize,
        size: Size,
        patience: &Patience,
    ) -> Result<Vec<Holdings>> {
        self.engine.check_not_draining()?;
        let disks: Vec<_> = (0..count).map(|_| self.storage.claim(tenant, size.disk_bytes())).collect();
        self.storage.check(tenant).await?;
        let admitted = self.admission.admit(tenant, count, size.memory_mib, patience).await?;
        Ok(admitted
            .into_iter()
            .zip(disks)
            .map(|((seat, share), disk)| Holdings::new(seat, Some(share), disk))
            .collect())
    }

    /// Makes all of them, or none. It must not be cancelled.
    pub async fn create(self: &Arc<Self>, brood: Brood, maker: Maker<'_>) -> Result<Vec<Arc<Sandbox>>> {
        let _making = self.making.read().await;
        let created = self.hatch(brood, maker).await;
        self.engine.garbage.notify_one();
        created
    }

    async fn hatch(self: &Arc<Self>, brood: Brood, maker: Maker<'_>) -> Result<Vec<Arc<Sandbox>>> {
        self.engine.check_room().await?;
        let Brood { from, mut meta, mut room } = brood;
        // A fork's parent may have been rolled back to another size while the fork waited for room.
        let grown = room.iter().any(|holdings| holdings.disk_bytes() < meta.profile.size.disk_bytes());
        room.iter_mut().try_for_each(|holdings| holdings.fit(meta.profile.size))?;
        if grown {
            self.storage.check(maker.tenant).await?;
        }
        let snapshot: SnapshotMeta = model::decode(&from.snapshot().meta)?;
        meta.begin_epoch_at(from.id(), &snapshot);
        let shared = snapshot.kind == SnapshotKind::Template || room.len() >= WIDE_FORK;
        let restore = |holdings| self.restore(maker.tenant, (&from, &snapshot, shared), meta.clone(), holdings);
        let restored = join_all(room.into_iter().map(restore)).await;
        let failure = restored.iter().find_map(|result| result.as_ref().err().cloned());
        let mut all: Vec<_> = restored.into_iter().flatten().collect();
        // From now, since the first may have waited long for the last.
        all.iter_mut().for_each(|parts| parts.meta.renew());
        let committed = match failure {
            Some(error) => Err(error),
            None => self.commit(&all, maker).await,
        };
        if let Err(error) = committed {
            join_all(all.into_iter().map(|parts| self.abandon(parts))).await;
            return Err(error);
        }
        let announce = |parts| {
            let (driver, sandbox) = Driver::new(self.engine.clone(), self.admission.clone(), parts);
            let identity = sandbox.identity.clone();
            identity.note(format!("created from {}", from.id()));
            let sandbox = self.list(driver, sandbox);
            // Only now, so that whoever hears of it finds it.
            self.engine.ops.event(identity.event(EventKind::SandboxCreated).target(from.id().as_str()));
            sandbox
        };
        Ok(all.into_iter().map(announce).collect())
    }

    async fn restore(
        &self,
        tenant: &Tenant,
        (from, snapshot, shared): (&Pin, &SnapshotMeta, bool),
        meta: SandboxMeta,
        holdings: Holdings,
    ) -> Result<Parts> {
        let (engine, id, created) = (&self.engine, SandboxId::random(), SystemTime::now());
        let (log, link) = (Log::new(engine.logs.join(id.as_str()).join("console"), CONSOLE), Link::new(engine.pace));
        let identity = Identity::new(engine, id, tenant.clone(), log, meta.network.clone());
        let commands = identity.open_commands(engine, 1, link.clone(), false).await;
        let Started { machine, welcome } = match engine.restore_new(identity.guest(&meta, link), from, shared).await {
            Ok(started) => started,
            Err(error) => {
                engine.remove_logs(identity.id.as_str()).await;
                return Err(error);
            }
        };
        commands.reconcile(&snapshot.running, &welcome);
        let meta = SandboxMeta { created, state: SandboxState::Running(machine.record()), ..meta };
        let condition = Condition::Running { machine, base: from.id().clone() };
        Ok(Parts { identity, meta, head: from.clone(), condition, commands, holdings })
    }

    async fn commit(&self, all: &[Parts], Maker { tenant, patience, request }: Maker<'_>) -> Result<()> {
        // Nobody would learn their ids. A caller that tries again gets new ones.
        if patience.hung_up.as_ref().is_some_and(|hung_up| hung_up.is_cancelled()) {
            return Err(Error::new(Reason::WrongState, "the caller has given up"));
        }
        let insert = |parts: &Parts| {
            let write = |row| SandboxChange::Insert(tenant.clone(), row);
            parts.changes(write, &parts.meta, (parts.head.id(), Some(parts.head.id())), &[])
        };
        let changes = all.iter().map(insert).collect::<Result<Vec<_>>>()?.concat();
        let result = model::encode(&all.iter().map(|parts| &parts.id).collect::<Vec<_>>())?;
        let request = request.map(|key| Request { tenant: tenant.clone(), key, result });
        self.engine
            .with_store(move |store| store.change_sandboxes(&changes, request.as_ref(), Durability::Synced))
            .await
    }

    async fn abandon(&self, parts: Parts) {
        let id = parts.id.clone();
        parts.commands.end(crate::sandbox::deleted(&id)).await;
        if let Condition::Running { machine, .. } = parts.condition {
            machine.destroy().await;
        }
        self.engine.remove_logs(id.as_str()).await;
    }
}
