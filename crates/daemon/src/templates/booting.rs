//! Machines that run only to be snapshotted: a template's root, and a cold boot.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use sandtree_store::{Pin, Store, TemplateRoot};

use super::{Asker, Root, Templates};
use crate::{
    commands::{Command, CommandId, Commands, Spec},
    engine::{Origin, Past, Scratch},
    error::{Error, Result, blocking},
    files::FileCall,
    guest::{Link, wire::file_work},
    history::History,
    model::{self, Defaults, Profile, SnapshotKind, SnapshotMeta, Start},
};

const WARM_LIMIT: Duration = Duration::from_secs(120);
/// Unless the template has its own.
const READY_LIMIT: Duration = Duration::from_secs(60);
const READY_AGAIN: Duration = Duration::from_millis(100);

impl Templates {
    /// `revision` runs once the template has proved to work.
    pub(super) async fn boot_root(
        &self,
        root: &Root,
        asker: Asker<'_>,
        revision: impl Future<Output = Result<u64>>,
    ) -> Result<Pin> {
        let booted = self.start_root(root, asker, revision).await;
        let name = &root.meta.profile.template;
        let booted = booted.map_err(|error| error.context(format!("template {name} did not start")))?;
        let flat = booted.clone();
        blocking(move || flat.flat_file()).await?;
        self.cache.changed.notify_one();
        Ok(booted)
    }

    async fn start_root(
        &self,
        root: &Root,
        asker: Asker<'_>,
        revision: impl Future<Output = Result<u64>>,
    ) -> Result<Pin> {
        let (engine, meta, size) = (&self.engine, &root.meta, root.size);
        let (owner, key) = (root.owner.clone(), root.key.clone());
        tracing::info!(template = meta.profile.template, ?size, "booting a template");
        // The template may be deleted or evicted meanwhile.
        let (image, base) = (meta.profile.image.clone(), meta.snapshot.clone());
        let pin = move |store: &Store| {
            let parts = image.iter().map(|part| store.pin_blob(part)).collect::<sandtree_store::Result<Vec<_>>>()?;
            Ok((parts, base.map(|id| store.pin(&id)).transpose()?))
        };
        let (_parts, mut base) = engine.with_store(pin).await?;
        // A template that release 0.1 stored names its build's own snapshot.
        if let Some(stored) = base.take() {
            base = Some(self.without_leftovers(stored, &owner, asker).await?);
        }
        let saved = base.as_ref().map(|base| model::decode::<SnapshotMeta>(&base.snapshot().meta)).transpose()?;
        let origin = match base.as_ref().zip(saved.as_ref()) {
            None => Origin::EmptyDisk,
            Some((_, saved)) if size.disk_mib < saved.profile.size.disk_mib => {
                let disk_mib = saved.profile.size.disk_mib;
                return Err(Error::invalid(format!("a disk can only grow, and its snapshot's has {disk_mib} MiB")));
            }
            Some((base, saved))
                if saved.profile.size.hardware() == size.hardware() && engine.runtime.to_restore(saved).is_ok() =>
            {
                Origin::Running(base, &saved.running)
            }
            Some((base, _)) => Origin::Files(base),
        };
        let booted = !matches!(origin, Origin::Running(..));
        // A restored snapshot's own start command is running still.
        let start = if booted { &meta.profile.start } else { &meta.start };

        let finish = async |scratch: &mut Scratch| {
            tokio::select! {
                prepared = self.prepare(&scratch.commands, &meta.warm_script, start, &meta.profile.defaults) => prepared?,
                how = scratch.machine.ended() => return Err(Error::invalid(scratch.machine.explain(how).await)),
            }
            let capture = scratch.machine.capture(engine.begin_snapshot().await?, None, false).await?;
            // With none of the base's history, since other tenants may come to read it.
            let past = Past { running: scratch.commands.running(), history: History::begin() };
            let root = Some(TemplateRoot { revision: revision.await?, key });
            let committed = scratch.machine.commit(capture, base.clone(), SnapshotKind::Template, past, move |new| {
                (new.tenant, new.template_root, new.booted) = (owner, root, booted)
            });
            Ok(committed.await?.0)
        };
        self.boot_to_snapshot(Profile { size, ..meta.profile.clone() }, origin, asker, finish).await
    }

    /// Boots a snapshot's files at another size, and gives the snapshot that a sandbox then restores.
    pub async fn boot_cold(&self, files: Pin, profile: Profile, asker: Asker<'_>) -> Result<Pin> {
        let past = Past { history: model::decode::<SnapshotMeta>(&files.snapshot().meta)?.history, ..Past::default() };
        let (parent, owner, labels) = (Some(files.clone()), asker.tenant.clone(), files.snapshot().labels.clone());
        let finish = async |scratch: &mut Scratch| {
            let capture = scratch.machine.capture(self.engine.begin_snapshot().await?, None, false).await?;
            let committed = scratch.machine.commit(capture, parent, SnapshotKind::Boot, past, |new| {
                (new.tenant, new.booted, new.labels) = (owner, true, labels)
            });
            Ok(committed.await?.0)
        };
        self.boot_to_snapshot(profile, Origin::Files(&files), asker, finish).await
    }

    pub(super) async fn boot_to_snapshot(
        &self,
        profile: Profile,
        origin: Origin<'_>,
        Asker { tenant, patience }: Asker<'_>,
        finish: impl AsyncFnOnce(&mut Scratch) -> Result<Pin>,
    ) -> Result<Pin> {
        let disk = self.sandboxes.storage.claim(tenant, profile.size.disk_bytes());
        disk.check().await?;
        let _share = self.sandboxes.admission.wake(tenant, profile.size.memory_mib, patience).await?;
        self.engine.check_room().await?;
        let mut scratch = self.engine.scratch(profile, Link::new(self.engine.pace), origin).await?;
        let finished = finish(&mut scratch).await;
        scratch.destroy(&self.engine, Error::internal("the boot is over")).await;
        finished
    }

    async fn prepare(
        &self,
        commands: &Arc<Commands>,
        warm_script: &str,
        start: &Option<Start>,
        defaults: &Defaults,
    ) -> Result<()> {
        let launch =
            |spec| commands.start("", CommandId::for_request("", None), spec, defaults.env.clone(), Bytes::new(), Ok);
        if !warm_script.is_empty() {
            let argv = ["/bin/sh", "-c", warm_script].map(String::from).into();
            let timeout = Some(self.engine.pace.scale(WARM_LIMIT));
            let script = launch(Spec { argv, cwd: "/".into(), user: "0".into(), timeout, ..Spec::default() })?;
            succeeded(&script).await.map_err(|error| error.context("its warm script failed"))?;
        }
        // As under Docker, an image need not have its own working folder.
        let make = file_work::Kind::MakeFolder(Default::default());
        let made = FileCall::start(commands.link.clone(), "0".into(), defaults.cwd.clone(), make).info().await;
        made.map_err(|error| error.context("its working folder can't be made"))?;
        let Some(start) = start else { return Ok(()) };
        let limit = start.ready_timeout.unwrap_or(self.engine.pace.scale(READY_LIMIT));
        let spec = |argv: &[String]| Spec {
            argv: argv.into(),
            cwd: defaults.cwd.clone(),
            user: defaults.user.clone(),
            background: true,
            ..Spec::default()
        };

        let failed = |error: Error| error.context("its start command failed");
        let started = (!start.argv.is_empty()).then(|| launch(spec(&start.argv))).transpose()?;
        if let Some(command) = &started {
            command.wait_until_started().await.map_err(failed)?;
        }
        let mut last = Error::invalid("it has not ended");
        let ready = async {
            while !start.ready_argv.is_empty() {
                match succeeded(&*launch(spec(&start.ready_argv))?).await {
                    Ok(()) => break,
                    Err(error) => last = error,
                }
                tokio::time::sleep(self.engine.pace.scale(READY_AGAIN)).await;
            }
            Ok(())
        };
        // One that ends well may have left a server behind.
        let died = async {
            if let Some(command) = &started {
                succeeded(command).await?;
            }
            std::future::pending().await
        };
        tokio::select! {
            ready = tokio::time::timeout(limit, ready) => if let Ok(ready) = ready {
                return ready;
            },
            died = died => return Result::map_err(died, failed),
        }
        Err(Error::invalid(format!("it was not ready within {} s; the last check: {last}", limit.as_secs_f64())))
    }
}

async fn succeeded(command: &Command) -> Result<()> {
    command.wait().await?;
    let Some(ending) = command.progress().ending().filter(|ending| ending.exit_code != 0) else { return Ok(()) };
    let said = [command.logs[0].last_text(250).await, command.logs[1].last_text(500).await].concat();
    Err(Error::invalid(format!("exit code {} ({:?}), after {:?}", ending.exit_code, ending.cause, said.trim())))
}
