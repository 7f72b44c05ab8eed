//! Templates, the root snapshot that each has for every size that was asked of it, and cold boots.
//! A sandbox never boots: it restores the snapshot that a boot here has left.
//!
//! All tenants share a shared template's root at its default size. A root at any other size is booted for the tenant
//! that asks, and is that tenant's: so nobody fills the store at another's cost, or learns what sizes others use.

mod booting;
mod built_files;
mod cache;

use std::{sync::Arc, time::Duration};

use sandtree_store::{Name, NewTemplate, Pin, Store, Template, Tenant};

use crate::{
    admission::Patience,
    engine::Engine,
    error::{Error, Result, blocking},
    keyed_lock::KeyedLock,
    model::{self, Profile, Size, SizeWish, TemplateMeta, TemplateOptions},
    sandboxes::Sandboxes,
};

const POOL_RETRY: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Templates {
    engine: Arc<Engine>,
    sandboxes: Arc<Sandboxes>,
    /// Callers who need the same root at once share one boot.
    booting: KeyedLock,
    /// So that a pool ends up as the last change of its template left it.
    pooling: KeyedLock,
    cache: cache::Cache,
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
        Self {
            engine,
            sandboxes,
            booting: KeyedLock::default(),
            pooling: KeyedLock::default(),
            cache: Default::default(),
        }
    }

    /// The tenant's own template of this name, or else the shared one.
    pub async fn get(&self, tenant: &Tenant, name: &Name) -> Result<Template> {
        let (tenant, name) = (tenant.clone(), name.clone());
        self.engine.with_store(move |store| store.template(&tenant, &name)).await
    }

    /// Boots first, so that a template that doesn't work never replaces one that does. A cached one boots when it is
    /// first used, which may be at another size.
    pub async fn put(&self, mut new: NewTemplate, patience: &Patience) -> Result<Template> {
        let (tenant, name) = (new.tenant.clone(), new.name.clone());
        let asker = Asker { tenant: &tenant, patience };
        let _base = self.replace_base(&mut new, asker).await?;
        let root = Root::of(&self.engine, (&tenant, &new.meta), &tenant, SizeWish::default())?;
        let cached = TemplateOptions::decode(&new.options)?.cached;
        let (owner, image) = (tenant.clone(), root.meta.profile.image.clone());
        let pin_image = move |store: &Store| -> sandtree_store::Result<Vec<_>> {
            image.iter().map(|part| store.image_size(&owner, part).and_then(|_| store.pin_blob(part))).collect()
        };
        let _image = self.engine.with_store(pin_image).await?;

        let booting = self.booting.lock(&root.lock_key()).await;
        let old = self.get(&tenant, &name).await.ok().filter(|old| old.tenant == tenant);
        let booted = match &old {
            Some(old) if old.meta == new.meta => self.find_root(old.revision, &root).await?.is_some(),
            _ => false,
        };
        // An image that has two names is still one image.
        let is_same = |old: &Template| {
            let description = root.meta.description.clone();
            let meta = model::decode(&old.meta).map(|meta| TemplateMeta { description, ..meta });
            old.options == new.options && meta.is_ok_and(|meta| meta == root.meta)
        };
        let kept = old.filter(|old| cached && is_same(old));
        let put = self.engine.with_store(move |store| Ok(store.put_template(&new)?.revision));
        if let Some(kept) = kept {
            self.cache.touch(kept.revision);
        } else if booted || cached {
            put.await?;
            self.cache.changed.notify_one();
        } else {
            self.boot_root(&root, asker, put).await?;
        }
        drop(booting);
        self.fit_pool(&tenant, &name).await;
        self.get(&tenant, &name).await
    }

    /// Has a template from a build start from, and hold, only the build's files. The pin keeps those until it is put.
    async fn replace_base(&self, new: &mut NewTemplate, asker: Asker<'_>) -> Result<Option<Pin>> {
        let Some(given) = new.base.clone() else { return Ok(None) };
        let given = self.engine.with_store(move |store| store.pin(&given)).await?;
        let base = self.without_leftovers(given, &new.tenant, asker).await?;
        new.base = Some(base.id().clone());
        new.meta = model::encode(&TemplateMeta { snapshot: new.base.clone(), ..model::decode(&new.meta)? })?;
        Ok(Some(base))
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
                let pooled = |it: &&Template| TemplateOptions::decode(&it.options).is_ok_and(|it| it.warm_pool > 0);
                for template in templates.iter().filter(pooled) {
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
        let (revision, cached, root, found) = blocking(move || {
            let template = engine.store.template(&tenant, &name)?;
            let root = Root::of(&engine, (&template.tenant, &template.meta), &tenant, wish)?;
            let found = pin_root(&engine.store, template.revision, &root.key)?;
            Ok::<_, Error>((template.revision, TemplateOptions::decode(&template.options)?.cached, root, found))
        })
        .await?;
        if cached {
            self.cache.touch(revision);
        }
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
}
