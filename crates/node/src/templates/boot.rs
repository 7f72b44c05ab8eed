//! Guests that run only to be snapshotted: a template's root, and a cold boot.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use sandtree_backend::BootDisk;
use sandtree_common::{Error, Result, bail, blocking};
use sandtree_guest_client::{
    FileCall,
    commands::{Command, CommandId, CommandSpec, Commands},
    history::History,
    wire::file_work,
};
use sandtree_store::{NewSnapshot, Pin, Store, TemplateRoot};

use super::{Requester, Root, Templates};
use crate::{
    guest::{Origin, Scratch},
    model::{Profile, SnapshotKind, SnapshotMeta, Start, TemplateMeta},
    quota::Resource,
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
        requester: Requester<'_>,
        revision: impl Future<Output = Result<u64>>,
    ) -> Result<Pin> {
        let failed = |error: Error| error.context(format!("template {} did not start", root.meta.profile.template));
        let booted = self.start_root(root, requester, revision).await.map_err(failed)?;
        let (backend, root) = (self.host.backend.clone(), booted.clone());
        blocking(move || backend.prepare_shared(&root)).await?;
        self.cache.changed.notify_one();
        Ok(booted)
    }

    async fn start_root(
        &self,
        root: &Root,
        requester: Requester<'_>,
        revision: impl Future<Output = Result<u64>>,
    ) -> Result<Pin> {
        let (host, meta, size) = (&self.host, &root.meta, root.size);
        let (owner, key) = (root.owner.clone(), root.key.clone());
        tracing::info!(template = meta.profile.template, ?size, "booting a template");
        // The template may be deleted or evicted meanwhile.
        let (image, base) = (meta.profile.image.clone(), meta.snapshot.clone());
        let pin = move |store: &Store| {
            let parts = image.iter().map(|part| store.pin_blob(part)).collect::<sandtree_store::Result<Vec<_>>>()?;
            Ok::<_, Error>((parts, base.map(|id| store.pin(&id)).transpose()?))
        };
        let (_parts, mut base) = host.with_store(pin).await?;
        // A template that release 0.1 stored names its build's own snapshot.
        if let Some(stored) = base.take() {
            base = Some(self.copy_of_files(stored, &owner, requester).await?);
        }
        let saved = base.as_ref().map(SnapshotMeta::of).transpose()?;
        let origin = match base.as_ref().zip(saved.as_ref()) {
            None => Origin::Boot(BootDisk::Empty),
            Some((_, saved)) if size.disk_mib < saved.profile.size.disk_mib => {
                let disk_mib = saved.profile.size.disk_mib;
                bail!(InvalidArgument, "a disk can only grow, and its snapshot's has {disk_mib} MiB");
            }
            Some((base, saved))
                if saved.profile.size.hardware() == size.hardware() && host.runtime_for(saved).is_ok() =>
            {
                Origin::Running(base, &saved.running)
            }
            Some((base, _)) => Origin::Boot(BootDisk::Snapshot(base)),
        };
        let booted = !matches!(origin, Origin::Running(..));
        // A restored snapshot's own start command is running still.
        let start = if booted { &meta.profile.start } else { &meta.start };

        let finish = async |scratch: &mut Scratch| {
            let commands = scratch.commands.clone();
            scratch.while_running(self.prepare(&commands, meta, start)).await?;
            let root = Some(TemplateRoot { revision: revision.await?, key });
            let describe =
                move |new: &mut NewSnapshot<'_>| (new.tenant, new.template_root, new.booted) = (owner, root, booted);
            // With none of the base's history, since other tenants may come to read it.
            scratch.snapshot(base.clone(), SnapshotKind::Template, History::begin(), describe).await
        };
        self.boot_to_snapshot(Profile { size, ..meta.profile.clone() }, origin, requester, finish).await
    }

    /// Boots a snapshot's files at another size, and gives the snapshot that a sandbox then restores.
    pub async fn boot_cold(&self, files: &Pin, profile: Profile, requester: Requester<'_>) -> Result<Pin> {
        let (history, described) =
            (SnapshotMeta::of(files)?.history, (requester.tenant.clone(), true, files.snapshot().labels.clone()));
        let finish = async |scratch: &mut Scratch| {
            let describe = move |new: &mut NewSnapshot<'_>| (new.tenant, new.booted, new.labels) = described;
            scratch.snapshot(Some(files.clone()), SnapshotKind::Boot, history, describe).await
        };
        self.boot_to_snapshot(profile, Origin::Boot(BootDisk::Snapshot(files)), requester, finish).await
    }

    pub(super) async fn boot_to_snapshot(
        &self,
        profile: Profile,
        origin: Origin<'_>,
        Requester { tenant, deadline }: Requester<'_>,
        finish: impl AsyncFnOnce(&mut Scratch) -> Result<Pin>,
    ) -> Result<Pin> {
        let _disk = self.host.quotas.charge(tenant, Resource::DiskBytes, profile.size.disk_bytes());
        self.host.check_storage(tenant).await?;
        let memory_mib = profile.size.memory_mib.into();
        let _memory = self.host.quotas.reserve(Some(tenant), Resource::MemoryMib, memory_mib, deadline).await?;
        Scratch::run(&self.host, tenant, profile, origin, finish).await
    }

    async fn prepare(&self, commands: &Arc<Commands>, meta: &TemplateMeta, start: &Option<Start>) -> Result<()> {
        let (warm_script, defaults) = (meta.warm_script.as_str(), &meta.profile.defaults);
        let launch =
            |spec| commands.start("", CommandId::for_request("", None), spec, defaults.env.clone(), Bytes::new(), Ok);
        if !warm_script.is_empty() {
            let argv = ["/bin/sh", "-c", warm_script].map(String::from).into();
            let timeout = Some(self.host.scale(WARM_LIMIT));
            let script =
                launch(CommandSpec { argv, cwd: "/".into(), user: "0".into(), timeout, ..CommandSpec::default() })?;
            succeeded(&script).await.map_err(|error| error.context("its warm script failed"))?;
        }
        // As under Docker, an image need not have its own working folder.
        let make = file_work::Kind::MakeFolder(Default::default());
        let made = FileCall::start(commands.link.clone(), "0".into(), defaults.cwd.clone(), make).info().await;
        made.map_err(|error| error.context("its working folder can't be made"))?;
        let Some(start) = start else { return Ok(()) };
        let limit = start.ready_timeout.unwrap_or(self.host.scale(READY_LIMIT));
        let spec = |argv: &[String]| CommandSpec {
            argv: argv.into(),
            cwd: defaults.cwd.clone(),
            user: defaults.user.clone(),
            background: true,
            ..CommandSpec::default()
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
                tokio::time::sleep(self.host.scale(READY_AGAIN)).await;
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
