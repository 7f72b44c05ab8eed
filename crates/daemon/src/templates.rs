//! Templates, the root snapshot that each has for every size that was asked of it, and cold boots.
//! A sandbox never boots: it restores the snapshot that a boot here has left.
//!
//! All tenants share a shared template's root at its default size. A root at any other size is booted for the tenant
//! that asks, and is that tenant's: so nobody fills the store at another's cost, or learns what sizes others use.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use sandtree_store::{Name, NewTemplate, PackStats, Pin, Store, Template, TemplateRoot, Tenant};

use crate::{
    admission::Patience,
    commands::{CommandId, Commands, Spec},
    engine::{Engine, Origin, Past, Scratch},
    error::{Error, Result, blocking},
    guest::Link,
    keyed_lock::KeyedLock,
    model::{self, Profile, Size, SizeWish, SnapshotKind, TemplateMeta, TemplateOptions},
    sandboxes::Sandboxes,
};

const POOL_RETRY: Duration = Duration::from_secs(60);
const WARM_LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Templates {
    engine: Arc<Engine>,
    sandboxes: Arc<Sandboxes>,
    /// Callers who need the same root at once share one boot.
    booting: KeyedLock,
    /// So that a pool ends up as the last change of its template left it.
    pooling: KeyedLock,
}

/// Whom a boot is for. It counts against that tenant's quotas, and may wait for room on the host.
#[derive(Debug, Clone, Copy)]
pub struct Asker<'a> {
    pub tenant: &'a Tenant,
    pub patience: &'a Patience,
}

/// Which of a template's roots a tenant gets.
struct Root {
    meta: TemplateMeta,
    size: Size,
    owner: Tenant,
    key: String,
}

impl Root {
    fn of(engine: &Engine, template: (&Tenant, &str), asker: &Tenant, wish: SizeWish) -> Result<Self> {
        let (owner, meta) = (template.0, model::decode::<TemplateMeta>(template.1)?);
        let size = engine.resize(meta.profile.size, wish)?;
        let owner = if size.hardware() == meta.profile.size.hardware() { owner } else { asker };
        let (vcpus, memory_mib, disk_mib) = size.hardware();
        let key = format!("{owner} {vcpus} {memory_mib} {disk_mib} {}", engine.runtime.fingerprint());
        Ok(Self { meta, size, owner: owner.clone(), key })
    }

    fn lock_key(&self) -> String {
        format!("{} {}", self.meta.profile.template, self.key)
    }
}

fn pin_root(store: &Store, revision: u64, key: &str) -> sandtree_store::Result<Option<Pin>> {
    store.template_root(revision, key)?.map(|root| store.pin(&root.id)).transpose()
}

impl Templates {
    pub fn new(engine: Arc<Engine>, sandboxes: Arc<Sandboxes>) -> Self {
        Self { engine, sandboxes, booting: KeyedLock::default(), pooling: KeyedLock::default() }
    }

    /// The tenant's own template of this name, or else the shared one.
    pub async fn get(&self, tenant: &Tenant, name: &Name) -> Result<Template> {
        let (tenant, name) = (tenant.clone(), name.clone());
        self.engine.with_store(move |store| store.template(&tenant, &name)).await
    }

    /// Boots first, so that a template that doesn't work never replaces one that does.
    pub async fn put(&self, new: NewTemplate, patience: &Patience) -> Result<Template> {
        let (tenant, name) = (new.tenant.clone(), new.name.clone());
        let root = Root::of(&self.engine, (&tenant, &new.meta), &tenant, SizeWish::default())?;
        let (owner, image) = (tenant.clone(), root.meta.profile.image);
        let pin_image = move |store: &Store| store.image_size(&owner, &image).and_then(|_| store.pin_blob(&image));
        let _image = self.engine.with_store(pin_image).await?;

        let booting = self.booting.lock(&root.lock_key()).await;
        let same = self.get(&tenant, &name).await.ok().filter(|old| old.tenant == tenant && old.meta == new.meta);
        let booted = match same {
            Some(old) => self.find_root(old.revision, &root).await?.is_some(),
            None => false,
        };
        let put = self.engine.with_store(move |store| Ok(store.put_template(&new)?.revision));
        if booted {
            put.await?;
        } else {
            self.boot_root(&root, Asker { tenant: &tenant, patience }, put).await?;
        }
        drop(booting);
        self.fit_pool(&tenant, &name).await;
        self.get(&tenant, &name).await
    }

    pub async fn delete(&self, tenant: Tenant, name: Name) -> Result<()> {
        let which = (tenant.clone(), name.clone());
        self.engine.with_store(move |store| store.delete_template(&which.0, &which.1)).await?;
        self.fit_pool(&tenant, &name).await;
        Ok(())
    }

    /// Has the engine keep every template's pool, which may take a boot of its root.
    pub async fn fit_pools(self: Arc<Self>) {
        match self.engine.with_store(Store::templates_with_options).await {
            Ok(templates) => {
                for template in templates {
                    self.fit_pool(&template.tenant, &template.name).await;
                }
            }
            Err(error) => tracing::error!(%error, "could not read the templates' pools"),
        }
    }

    /// Fits the pools now, and again and again, since a root may not boot while the host is full.
    pub async fn keep_pools(self: Arc<Self>) {
        loop {
            self.clone().fit_pools().await;
            tokio::time::sleep(self.engine.pace.scale(POOL_RETRY)).await;
        }
    }

    async fn fit_pool(&self, tenant: &Tenant, name: &Name) {
        let key = format!("{tenant}/{name}");
        let _pooling = self.pooling.lock(&key).await;
        let wish = async {
            let own = self.get(tenant, name).await.ok().filter(|template| template.tenant == *tenant);
            let size = TemplateOptions::decode(own.as_ref().map_or("", |template| &template.options))?.warm_pool;
            if size == 0 {
                return Ok(None);
            }
            let asker = Asker { tenant, patience: &Patience::default() };
            let (root, profile) = self.root(name.clone(), SizeWish::default(), asker).await?;
            Ok::<_, Error>(Some((root, profile, size as usize)))
        };
        let wish = wish.await.inspect_err(|error| tracing::error!(template = key, %error, "could not keep a pool"));
        self.engine.keep_warm(key, wish.unwrap_or_default());
        self.engine.garbage.notify_one();
    }

    /// The snapshot that a new sandbox of this template and size restores, and the sandbox's profile.
    pub async fn root(&self, name: Name, wish: SizeWish, asker: Asker<'_>) -> Result<(Pin, Profile)> {
        let (engine, tenant) = (self.engine.clone(), asker.tenant.clone());
        let (revision, root, found) = blocking(move || {
            let template = engine.store.template(&tenant, &name)?;
            let root = Root::of(&engine, (&template.tenant, &template.meta), &tenant, wish)?;
            let found = pin_root(&engine.store, template.revision, &root.key)?;
            Ok::<_, Error>((template.revision, root, found))
        })
        .await?;
        let pin = match found {
            Some(pin) => pin,
            None => {
                let _booting = self.booting.lock(&root.lock_key()).await;
                match self.find_root(revision, &root).await? {
                    Some(pin) => pin,
                    None => self.boot_root(&root, asker, async { Ok(revision) }).await?,
                }
            }
        };
        Ok((pin, Profile { size: root.size, ..root.meta.profile }))
    }

    async fn find_root(&self, revision: u64, root: &Root) -> Result<Option<Pin>> {
        let key = root.key.clone();
        self.engine.with_store(move |store| pin_root(store, revision, &key)).await
    }

    /// `revision` runs once the template has proved to work.
    async fn boot_root(
        &self,
        root: &Root,
        asker: Asker<'_>,
        revision: impl Future<Output = Result<u64>>,
    ) -> Result<Pin> {
        let (engine, meta, size) = (&self.engine, &root.meta, root.size);
        let (owner, key) = (root.owner.clone(), root.key.clone());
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
                .commit(capture, None, SnapshotKind::Template, Past::default(), |new| {
                    (new.tenant, new.template_root) = (owner, root)
                })
                .await
        };
        let root =
            self.boot_to_snapshot(Profile { size, ..meta.profile.clone() }, Origin::EmptyDisk, asker, finish).await;
        let root = root.map_err(|error| error.context(format!("template {} did not start", meta.profile.template)))?;
        let flat = root.clone();
        blocking(move || flat.flat_file()).await?;
        Ok(root)
    }

    /// Boots a snapshot's files at another size, and gives the snapshot that a sandbox then restores.
    pub async fn boot_cold(&self, files: Pin, profile: Profile, asker: Asker<'_>) -> Result<Pin> {
        let past =
            Past { history: model::decode::<model::SnapshotMeta>(&files.snapshot().meta)?.history, ..Past::default() };
        let (parent, owner, labels) = (Some(files.clone()), asker.tenant.clone(), files.snapshot().labels.clone());
        let finish = async |scratch: &mut Scratch| {
            let capture = scratch.machine.capture(self.engine.begin_snapshot().await?, None, false).await?;
            scratch
                .machine
                .commit(capture, parent, SnapshotKind::Boot, past, |new| {
                    (new.tenant, new.booted, new.labels) = (owner, true, labels)
                })
                .await
        };
        self.boot_to_snapshot(profile, Origin::Files(&files), asker, finish).await
    }

    async fn boot_to_snapshot(
        &self,
        profile: Profile,
        origin: Origin<'_>,
        Asker { tenant, patience }: Asker<'_>,
        finish: impl AsyncFnOnce(&mut Scratch) -> Result<(Pin, PackStats)>,
    ) -> Result<Pin> {
        let disk = self.sandboxes.storage.claim(tenant, profile.size.disk_bytes());
        disk.check().await?;
        let _share = self.sandboxes.admission.wake(tenant, profile.size.memory_mib, patience).await?;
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
        let command = commands.start("", CommandId::for_request("", None), spec, env, Bytes::new(), Ok)?;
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
