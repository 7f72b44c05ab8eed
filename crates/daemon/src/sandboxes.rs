//! All of the daemon's sandboxes: making them, finding them, and taking them over at start-up.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::SystemTime,
};

use futures::future::join_all;
use parking_lot::Mutex;
use sandtree_store::{Durability, Pin, Request, SandboxChange, SandboxId};
use tokio::sync::RwLock;

use crate::{
    commands::Commands,
    engine::{CONSOLE, Engine, Guest, Started},
    error::{Error, Reason, Result, blocking},
    guest::Link,
    limits::Pairs,
    log::Log,
    model::{self, CheckpointPolicy, Lifecycle, Profile, SandboxMeta, SandboxState, SnapshotKind, SnapshotMeta},
    sandbox::{Condition, Driver, InUse, Order, Parts, Sandbox},
};

/// From this many forks on, one flat memory file costs less than a copy of the pages in each.
const WIDE_FORK: usize = 8;

/// What new sandboxes are to be.
#[derive(Debug)]
pub struct Brood {
    pub from: Pin,
    pub profile: Profile,
    pub labels: Pairs,
    pub lifecycle: Lifecycle,
    pub checkpoints: CheckpointPolicy,
    pub count: usize,
    /// The key under which their ids are recorded, as a JSON array.
    pub request: Option<String>,
}

#[derive(Debug)]
pub struct Sandboxes {
    engine: Arc<Engine>,
    by_id: Mutex<HashMap<SandboxId, Arc<Sandbox>>>,
    /// How many are being made.
    coming: AtomicUsize,
    /// Read while sandboxes are made, so that draining can wait for them.
    making: RwLock<()>,
}

impl Sandboxes {
    /// Adopts the VMs that the catalog names, and removes whatever else an earlier daemon left.
    pub async fn recover(engine: Arc<Engine>) -> Result<Arc<Self>> {
        let this =
            Arc::new(Self { engine, by_id: Mutex::default(), coming: AtomicUsize::new(0), making: RwLock::default() });
        let mut rows = Vec::<sandtree_store::Sandbox>::new();
        loop {
            let after = rows.last().map_or(0, |row| row.seq);
            match this.engine.with_store(move |store| store.sandboxes(after, 1000)).await? {
                page if page.is_empty() => break,
                page => rows.extend(page),
            }
        }
        // Every pager must run before any Firecracker is called.
        let mut found = Vec::new();
        for row in rows {
            let id = row.id.clone();
            found.push(
                this.find_again(row).await.map_err(|error| error.context(format!("could not load sandbox {id}")))?,
            );
        }
        this.sweep(&found).await?;
        let take_over = async |parts| {
            let (mut driver, sandbox) = Driver::new(this.engine.clone(), parts);
            driver.take_over().await;
            this.list(driver, sandbox);
        };
        join_all(found.into_iter().map(take_over)).await;
        Ok(this)
    }

    async fn find_again(&self, row: sandtree_store::Sandbox) -> Result<Parts> {
        let engine = &self.engine;
        let mut meta: SandboxMeta = model::decode(&row.meta)?;
        meta.allow_for_downtime();
        let pin = async |id: Option<_>| {
            let id = id.ok_or_else(|| Error::new(Reason::Damaged, "its row names no snapshot"))?;
            engine.with_store(move |store| store.pin(&id)).await
        };
        let (logs, link) = (engine.logs.join(row.id.as_str()), Link::new(engine.pace));
        let commands =
            Commands::open(logs.clone(), meta.epoch, link.clone(), matches!(meta.state, SandboxState::Running(_)))
                .await;
        let log = blocking(move || Ok::<_, Error>(Log::reopen(logs.join("console"), CONSOLE))).await?;
        let condition = match meta.state.clone() {
            SandboxState::Paused => Condition::Paused,
            SandboxState::Failed(why) => Condition::Failed(why),
            SandboxState::Running(record) => {
                let guest =
                    Guest { host_name: row.id.to_string(), profile: meta.profile.clone(), link, console: log.clone() };
                let base = pin(row.base).await?;
                match engine.adopt(guest, record, base.clone()).await {
                    Ok(Some(machine)) => Condition::Running { machine, base: base.id().clone() },
                    Ok(None) => Condition::Failed("its VM was lost while the daemon or the host was down".into()),
                    Err(error) => Condition::Failed(format!("its VM could not be adopted: {error}")),
                }
            }
        };
        Ok(Parts { id: row.id, meta, head: pin(row.head).await?, condition, commands, log })
    }

    async fn sweep(&self, found: &[Parts]) -> Result<()> {
        let vm_of = |parts: &Parts| match &parts.condition {
            Condition::Running { machine, .. } => Some(machine.record().id),
            _ => None,
        };
        let vms: HashSet<_> = found.iter().filter_map(vm_of).collect();
        let folders: HashSet<_> = found.iter().map(|parts| self.engine.logs.join(parts.id.as_str())).collect();
        let engine = self.engine.clone();
        blocking(move || {
            engine.host.sweep(&vms);
            let paths = std::fs::read_dir(&engine.logs)?.flatten().map(|entry| entry.path());
            for path in paths.filter(|path| !folders.contains(path)) {
                if let Err(error) = std::fs::remove_dir_all(&path) {
                    tracing::warn!(?path, %error, "could not remove old logs");
                }
            }
            Ok::<_, Error>(())
        })
        .await
    }

    fn list(self: &Arc<Self>, driver: Driver, sandbox: Sandbox) -> Arc<Sandbox> {
        let (this, id, sandbox) = (self.clone(), sandbox.id.clone(), Arc::new(sandbox));
        self.by_id.lock().insert(id.clone(), sandbox.clone());
        tokio::spawn(driver.run(move || drop(this.by_id.lock().remove(&id))));
        sandbox
    }

    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>> {
        let found = id.parse().ok().and_then(|id: SandboxId| self.by_id.lock().get(&id).cloned());
        found.ok_or_else(|| Error::new(Reason::SandboxNotFound, format!("there is no sandbox {id:?}")))
    }

    /// For a call that counts as use of the sandbox.
    pub fn using(&self, id: &str) -> Result<InUse> {
        self.get(id).map(InUse::new)
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.by_id.lock().values().cloned().collect()
    }

    /// Makes all of them, or none. It must not be cancelled.
    pub async fn create(self: &Arc<Self>, brood: Brood) -> Result<Vec<Arc<Sandbox>>> {
        let _making = self.making.read().await;
        let (count, most) = (brood.count, self.engine.settings.max_sandboxes as usize);
        let others = self.coming.fetch_add(count, Ordering::SeqCst) + self.by_id.lock().len();
        let created = match others + count <= most {
            true => self.create_within_limit(brood).await,
            false => Err(Error::new(
                Reason::LimitReached,
                format!("there are {others} sandboxes, and `max_sandboxes` is {most}"),
            )),
        };
        self.coming.fetch_sub(count, Ordering::SeqCst);
        self.engine.garbage.notify_one();
        created
    }

    async fn create_within_limit(self: &Arc<Self>, brood: Brood) -> Result<Vec<Arc<Sandbox>>> {
        self.engine.check_room().await?;
        let snapshot: SnapshotMeta = model::decode(&brood.from.snapshot().meta)?;
        let restored = join_all((0..brood.count).map(|_| self.restore(&brood, &snapshot))).await;
        let failure = restored.iter().find_map(|result| result.as_ref().err().cloned());
        let mut all: Vec<_> = restored.into_iter().flatten().collect();
        // From now, since the first may have waited long for the last.
        all.iter_mut().for_each(|parts| parts.meta.renew());
        let committed = match failure {
            Some(error) => Err(error),
            None => self.commit(&all, brood.request).await,
        };
        if let Err(error) = committed {
            join_all(all.into_iter().map(|parts| self.abandon(parts))).await;
            return Err(error);
        }
        join_all(all.iter().map(|parts| parts.note(format!("created from {}", brood.from.id())))).await;
        let drivers = all.into_iter().map(|parts| Driver::new(self.engine.clone(), parts));
        Ok(drivers.map(|(driver, sandbox)| self.list(driver, sandbox)).collect())
    }

    async fn restore(&self, brood: &Brood, snapshot: &SnapshotMeta) -> Result<Parts> {
        let (id, created, link) = (SandboxId::random(), SystemTime::now(), Link::new(self.engine.pace));
        let logs = self.engine.logs.join(id.as_str());
        let log = Log::new(logs.join("console"), CONSOLE);
        let commands = Commands::open(logs, 1, link.clone(), false).await;
        let guest = Guest { host_name: id.to_string(), profile: brood.profile.clone(), link, console: log.clone() };
        let shared = snapshot.kind == SnapshotKind::Template || brood.count >= WIDE_FORK;
        let Started { machine, welcome } = match self.engine.restore(guest, &brood.from, shared).await {
            Ok(started) => started,
            Err(error) => {
                self.engine.remove_logs(id.as_str()).await;
                return Err(error);
            }
        };
        commands.reconcile(&snapshot.running, &welcome);
        let state = SandboxState::Running(machine.record());
        let mut meta = SandboxMeta {
            profile: brood.profile.clone(),
            labels: brood.labels.clone(),
            epoch: 1,
            created,
            state,
            lifecycle: brood.lifecycle,
            expires: None,
            checkpoints: brood.checkpoints,
            kept_checkpoints: Vec::new(),
            kept_temporaries: Vec::new(),
            commands_counted: 0,
        };
        meta.begin_epoch_at(brood.from.id(), snapshot);
        let condition = Condition::Running { machine, base: brood.from.id().clone() };
        Ok(Parts { id, meta, head: brood.from.clone(), condition, commands, log })
    }

    async fn commit(&self, all: &[Parts], request: Option<String>) -> Result<()> {
        let insert = |parts: &Parts| {
            parts.changes(SandboxChange::Insert, &parts.meta, (parts.head.id(), Some(parts.head.id())), &[])
        };
        let changes = all.iter().map(insert).collect::<Result<Vec<_>>>()?.concat();
        let result = model::encode(&all.iter().map(|parts| &parts.id).collect::<Vec<_>>())?;
        let request = request.map(|key| Request { key, result });
        self.engine
            .with_store(move |store| store.change_sandboxes(&changes, request.as_ref(), Durability::Synced))
            .await
    }

    async fn abandon(&self, parts: Parts) {
        parts.commands.end(crate::sandbox::deleted(&parts.id)).await;
        if let Condition::Running { machine, .. } = parts.condition {
            machine.destroy().await;
        }
        self.engine.remove_logs(parts.id.as_str()).await;
    }

    /// Pauses every running sandbox, and returns how many. It must not be cancelled.
    pub async fn drain(&self) -> Result<usize> {
        let _no_new_ones = self.making.write().await;
        self.engine.draining.store(true, Ordering::SeqCst);
        let (mut paused, mut failure) = (0, None);
        // One at a time, since each needs the disk, and none can start again meanwhile.
        for sandbox in self.all() {
            let was_running = matches!(sandbox.view().meta.state, SandboxState::Running(_));
            match sandbox.order(Order::Pause).await {
                Ok(_) => paused += usize::from(was_running),
                Err(error) if matches!(error.reason, Reason::SandboxNotFound | Reason::SandboxFailed) => {}
                // The host may stop all the same, so the others must still be saved.
                Err(error) => failure = Some(error.context(format!("could not pause {}", sandbox.id))),
            }
        }
        self.engine.draining.store(failure.is_none(), Ordering::SeqCst);
        failure.map_or(Ok(paused), Err)
    }
}
