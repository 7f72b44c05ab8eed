//! Taking the sandboxes over at start-up.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use futures::future::join_all;
use sandtree_store::{Pin, Sandbox as Row, SnapshotId};

use super::{Sandboxes, Storage};
use crate::{
    admission::Admission,
    engine::{CONSOLE, Engine},
    error::{Error, Reason, Result, blocking},
    guest::Link,
    log::Log,
    model::{self, Crash, CrashCause, SandboxMeta, SandboxState, SnapshotMeta},
    sandbox::{Condition, Driver, Failure, Holdings, Identity, Parts},
};

impl Sandboxes {
    /// Adopts the VMs that the catalog names, and removes whatever else an earlier daemon left.
    pub async fn recover(engine: Arc<Engine>, admission: Arc<Admission>) -> Result<Arc<Self>> {
        let storage = Storage::new(engine.clone());
        let this =
            Arc::new(Self { engine, admission, storage, listed: Default::default(), making: Default::default() });
        let mut rows = Vec::<Row>::new();
        loop {
            let after = rows.last().map_or(0, |row| row.seq);
            match this.engine.with_store(move |store| store.sandboxes(after, 1000)).await? {
                page if page.is_empty() => break,
                page => rows.extend(page),
            }
        }
        let folders = rows.iter().map(|row| this.engine.logs.join(row.id.as_str())).collect();
        // Every pager must run before any Firecracker is called.
        let mut found = Vec::new();
        for row in rows {
            match this.find_again(&row).await {
                Ok(parts) => found.push(parts),
                Err(error) => tracing::error!(sandbox = %row.id, %error, "left out a sandbox that can't be loaded"),
            }
        }
        this.sweep(&found, folders).await?;
        let take_over = async |parts| {
            let (mut driver, sandbox) = Driver::new(this.engine.clone(), this.admission.clone(), parts);
            driver.take_over().await;
            this.list(driver, sandbox);
        };
        join_all(found.into_iter().map(take_over)).await;
        Ok(this)
    }

    async fn pin(&self, id: Option<SnapshotId>) -> Result<Pin> {
        let id = id.ok_or_else(|| Error::new(Reason::Damaged, "its row names no snapshot"))?;
        self.engine.with_store(move |store| store.pin(&id)).await
    }

    async fn find_again(&self, row: &Row) -> Result<Parts> {
        let (engine, head) = (&self.engine, self.pin(row.head.clone()).await?);
        let mut meta = model::decode(&row.meta).or_else(|error| salvage(row, &head, &error))?;
        meta.allow_for_downtime();
        let (console, link) = (engine.logs.join(row.id.as_str()).join("console"), Link::new(engine.pace));
        let log = blocking(move || Ok::<_, Error>(Log::reopen(console, CONSOLE))).await?;
        let identity = Identity::new(engine, row.id.clone(), row.tenant.clone(), log, meta.network.clone());
        let ran_on = matches!(meta.state, SandboxState::Running(_));
        let commands = identity.open_commands(engine, meta.epoch, link.clone(), ran_on).await;
        let condition = match meta.state.clone() {
            SandboxState::Paused => {
                let saved = model::decode::<model::SnapshotMeta>(&head.snapshot().meta);
                commands.update_from(&saved.map(|saved| saved.running).unwrap_or_default());
                Condition::Paused
            }
            SandboxState::Failed(why) => Condition::Failed(Failure { why, crash: meta.crash }),
            SandboxState::Running(record) => {
                let (vm, size) = (record.id, meta.profile.size);
                let failed = |why| {
                    let crash = Crash { cause: CrashCause::Host, disk: engine.disk_left_by(vm, size) };
                    Condition::Failed(Failure { why, crash })
                };
                let adopt = async {
                    let base = self.pin(row.base.clone()).await?;
                    let machine = engine.adopt(identity.guest(&meta, link), record, base.clone()).await?;
                    Ok::<_, Error>(machine.map(|machine| Condition::Running { machine, base: base.id().clone() }))
                };
                match adopt.await {
                    Ok(Some(running)) => running,
                    Ok(None) => failed("its VM was lost while the daemon or the host was down".into()),
                    Err(error) => failed(format!("its VM could not be adopted: {error}")),
                }
            }
        };
        let size = meta.profile.size;
        let running_mib = matches!(condition, Condition::Running { .. }).then_some(size.memory_mib);
        let (seat, share) = self.admission.adopt(&row.tenant, running_mib);
        let holdings = Holdings::new(seat, share, self.storage.claim(&row.tenant, size.disk_bytes()));
        Ok(Parts { identity, meta, head, condition, commands, holdings })
    }

    async fn sweep(&self, found: &[Parts], folders: HashSet<PathBuf>) -> Result<()> {
        let vm_of = |parts: &Parts| match &parts.condition {
            Condition::Running { machine, .. } => Some(machine.record().id),
            _ => None,
        };
        let disk_of = |parts: &Parts| match &parts.condition {
            Condition::Failed(failure) => failure.crash.disk,
            _ => None,
        };
        let (running, crashed) = (found.iter().filter_map(vm_of).collect(), found.iter().filter_map(disk_of).collect());
        let engine = self.engine.clone();
        blocking(move || {
            engine.host.sweep(&running, &crashed);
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
}

/// A sandbox whose own facts are lost comes back failed and with no network, so that its owner can resume or delete it.
fn salvage(row: &Row, head: &Pin, error: &Error) -> Result<SandboxMeta> {
    tracing::error!(sandbox = %row.id, %error, "a sandbox's row is damaged");
    let profile = model::decode::<SnapshotMeta>(&head.snapshot().meta)?.profile;
    let state = SandboxState::Failed(format!("its policies and limits were lost to {error}"));
    Ok(SandboxMeta { created: row.created, state, ..SandboxMeta::new(profile, head.snapshot().labels.clone()) })
}
