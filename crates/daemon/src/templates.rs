//! Templates, the root snapshot that each has for every size that was asked of it, and cold boots.
//! A sandbox never boots: it restores the snapshot that a boot here has left.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use sandtree_store::{Name, PackStats, Pin, Template, TemplateRoot};

use crate::{
    commands::{CommandId, Commands, Spec},
    engine::{Engine, Origin, Past, Scratch},
    error::{Error, Result, blocking},
    guest::Link,
    keyed_lock::KeyedLock,
    model::{self, Profile, Size, SizeWish, SnapshotKind, TemplateMeta},
};

const WARM_LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Templates {
    engine: Arc<Engine>,
    /// Callers who need the same root at once share one boot.
    booting: KeyedLock,
}

impl Templates {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, booting: KeyedLock::default() }
    }

    pub async fn get(&self, name: Name) -> Result<Template> {
        self.engine.with_store(move |store| store.template(&name)).await
    }

    /// Boots first, so that a template that doesn't work never replaces one that does.
    pub async fn put(&self, name: Name, meta: TemplateMeta) -> Result<Template> {
        let (image, text) = (meta.profile.image, model::encode(&meta)?);
        let _image = self.engine.with_store(move |store| store.pin_blob(&image)).await?;
        let key = self.root_key(meta.profile.size);
        let _booting = self.booting.lock(&format!("{name} {key}")).await;
        let unchanged = self.get(name.clone()).await.is_ok_and(|old| old.meta == text);
        if !unchanged || self.find_root(&name, &key).await?.is_none() {
            let name = name.clone();
            let put = self.engine.with_store(move |store| Ok(store.put_template(&name, &[image], &text)?.revision));
            self.boot_root(&meta, meta.profile.size, key, put).await?;
            self.engine.garbage.notify_one();
        }
        self.get(name).await
    }

    /// The snapshot that a new sandbox of this template and size restores, and the sandbox's profile.
    pub async fn root(&self, name: Name, wish: SizeWish) -> Result<(Pin, Profile)> {
        let template = self.get(name.clone()).await?;
        let meta: TemplateMeta = model::decode(&template.meta)?;
        let size = self.engine.resize(meta.profile.size, wish)?;
        let key = self.root_key(size);
        let _booting = self.booting.lock(&format!("{name} {key}")).await;
        let root = match self.find_root(&name, &key).await? {
            Some(root) => root,
            None => self.boot_root(&meta, size, key, async { Ok(template.revision) }).await?,
        };
        // From the root itself, in case the template has been replaced meanwhile.
        let profile = model::decode::<model::SnapshotMeta>(&root.snapshot().meta)?.profile;
        Ok((root, Profile { size, ..profile }))
    }

    fn root_key(&self, size: Size) -> String {
        let (vcpus, memory_mib, disk_mib) = size.hardware();
        format!("{vcpus} {memory_mib} {disk_mib} {}", self.engine.runtime.fingerprint())
    }

    async fn find_root(&self, name: &Name, key: &str) -> Result<Option<Pin>> {
        let (name, key) = (name.clone(), key.to_owned());
        self.engine
            .with_store(move |store| store.template_root(&name, &key)?.map(|root| store.pin(&root.id)).transpose())
            .await
    }

    /// `revision` runs once the template has proved to work.
    async fn boot_root(
        &self,
        meta: &TemplateMeta,
        size: Size,
        key: String,
        revision: impl Future<Output = Result<u64>>,
    ) -> Result<Pin> {
        let engine = &self.engine;
        tracing::info!(template = meta.profile.template, ?size, "booting a template");
        let finish = async |scratch: &mut Scratch| {
            if !meta.warm_script.is_empty() {
                tokio::select! {
                    warmed = self.warm(&scratch.commands, meta) => warmed.map_err(|error| error.context("its warm script failed"))?,
                    how = scratch.machine.ended() => return Err(Error::invalid(scratch.machine.explain(how).await)),
                }
            }
            let capture = scratch.machine.capture(engine.begin_snapshot().await?, None, false).await?;
            let root = Some(TemplateRoot { revision: revision.await?, key });
            scratch
                .machine
                .commit(capture, None, SnapshotKind::Template, Past::default(), |new| new.template_root = root)
                .await
        };
        let root = self.boot_to_snapshot(Profile { size, ..meta.profile.clone() }, Origin::EmptyDisk, finish).await;
        let root = root.map_err(|error| error.context(format!("template {} did not start", meta.profile.template)))?;
        let flat = root.clone();
        blocking(move || flat.flat_file()).await?;
        Ok(root)
    }

    /// Boots a snapshot's files at another size, and gives the snapshot that a sandbox then restores.
    pub async fn boot_cold(&self, files: Pin, profile: Profile) -> Result<Pin> {
        let past =
            Past { history: model::decode::<model::SnapshotMeta>(&files.snapshot().meta)?.history, ..Past::default() };
        let (parent, labels) = (Some(files.clone()), files.snapshot().labels.clone());
        let finish = async |scratch: &mut Scratch| {
            let capture = scratch.machine.capture(self.engine.begin_snapshot().await?, None, false).await?;
            scratch
                .machine
                .commit(capture, parent, SnapshotKind::Boot, past, |new| (new.booted, new.labels) = (true, labels))
                .await
        };
        self.boot_to_snapshot(profile, Origin::Files(&files), finish).await
    }

    async fn boot_to_snapshot(
        &self,
        profile: Profile,
        origin: Origin<'_>,
        finish: impl AsyncFnOnce(&mut Scratch) -> Result<(Pin, PackStats)>,
    ) -> Result<Pin> {
        self.engine.check_room().await?;
        let mut scratch = self.engine.scratch(profile, Link::new(self.engine.pace), origin).await?;
        let finished = finish(&mut scratch).await;
        scratch.destroy(&self.engine, Error::internal("the boot is over")).await;
        Ok(finished?.0)
    }

    async fn warm(&self, commands: &Arc<Commands>, meta: &TemplateMeta) -> Result<()> {
        let spec = Spec {
            argv: ["/bin/sh", "-c", &meta.warm_script].map(String::from).into(),
            cwd: "/".into(),
            user: "0".into(),
            timeout: Some(self.engine.pace.scale(WARM_LIMIT)),
            ..Spec::default()
        };
        let env = meta.profile.defaults.env.clone();
        let command = commands.start(CommandId::for_request("", None), spec, env, Bytes::new(), Ok)?;
        command.wait().await?;
        match command.progress().ending().filter(|ending| ending.exit_code != 0) {
            None => Ok(()),
            Some(ending) => {
                let said = command.logs[1].last_text(500).await;
                Err(Error::invalid(format!(
                    "exit code {} ({:?}), after {:?}",
                    ending.exit_code,
                    ending.cause,
                    said.trim()
                )))
            }
        }
    }
}
