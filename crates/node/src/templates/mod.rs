//! Templates, the root snapshot that each has for every size that was asked of it, and cold boots.
//! A sandbox never boots: it restores the snapshot that a boot here has left.
//!
//! All tenants share a shared template's root at its default size. A root at any other size is booted for the tenant
//! that asks, and is that tenant's: so nobody fills the store at another's cost, or learns what sizes others use.

mod boot;
mod built_files;
mod cache;

use std::{sync::Arc, time::Duration};

use sandtree_backend::{Capabilities, Size, SizeOptions};
use sandtree_common::{Error, Result, blocking};
use sandtree_store::{Name, NewTemplate, Pin, Store, Template, Tenant};

use crate::{
    host::Host,
    keyed_lock::KeyedLock,
    manager::SandboxManager,
    model::{self, Profile, TemplateMeta, TemplateOptions},
    quota::Deadline,
};

const POOL_RETRY: Duration = Duration::from_secs(60);

pub struct Templates {
    host: Arc<Host>,
    sandboxes: Arc<SandboxManager>,
    /// Callers who need the same root at once share one boot.
    booting: KeyedLock,
    /// So that a pool ends up as the last change of its template left it.
    pooling: KeyedLock,
    cache: cache::Cache,
}

/// Whom a boot is for. It counts against that tenant's quotas, and may wait for room on the host.
#[derive(Debug, Clone, Copy)]
pub struct Requester<'a> {
    pub tenant: &'a Tenant,
    pub deadline: &'a Deadline,
}

/// Which of a template's roots a tenant gets.
struct Root {
    meta: TemplateMeta,
    size: Size,
    owner: Tenant,
    key: String,
}

impl Root {
    fn of(host: &Host, template: (&Tenant, &str), requester: &Tenant, options: SizeOptions) -> Result<Self> {
        let (owner, meta) = (template.0, model::decode::<TemplateMeta>(template.1)?);
        let size = host.resize(meta.profile.size, options)?;
        let owner = if size.hardware() == meta.profile.size.hardware() { owner } else { requester };
        let (vcpus, memory_mib, disk_mib) = size.hardware();
        let key = format!("{owner} {vcpus} {memory_mib} {disk_mib} {}", runtime_key(host));
        Ok(Self { meta, size, owner: owner.clone(), key })
    }

    fn lock_key(&self) -> String {
        format!("{} {}", self.meta.profile.template, self.key)
    }
}

/// Ends the key of each root that this backend would boot now.
pub fn runtime_key(host: &Host) -> String {
    let Capabilities { runtime, fingerprint, .. } = host.backend.capabilities();
    format!("{} {fingerprint}", runtime.backend)
}

fn pin_root(store: &Store, revision: u64, key: &str) -> sandtree_store::Result<Option<Pin>> {
    store.template_root(revision, key)?.map(|root| store.pin(&root.id)).transpose()
}

impl Templates {
    pub fn new(host: Arc<Host>, sandboxes: Arc<SandboxManager>) -> Self {
        let (booting, pooling, cache) = Default::default();
        Self { host, sandboxes, booting, pooling, cache }
    }

    /// The tenant's own template of this name, or else the shared one.
    pub async fn get(&self, tenant: &Tenant, name: &Name) -> Result<Template> {
        let (tenant, name) = (tenant.clone(), name.clone());
        self.host.with_store(move |store| store.template(&tenant, &name)).await
    }

    /// Boots first, so that a template that doesn't work never replaces one that does. A cached one boots when it is
    /// first used, which may be at another size.
    pub async fn put(&self, mut new: NewTemplate, deadline: &Deadline) -> Result<Template> {
        let (tenant, name) = (new.tenant.clone(), new.name.clone());
        let requester = Requester { tenant: &tenant, deadline };
        let _base = self.replace_base(&mut new, requester).await?;
        let root = Root::of(&self.host, (&tenant, &new.meta), &tenant, SizeOptions::default())?;
        let cached = TemplateOptions::decode(&new.options)?.cached;
        let (owner, image) = (tenant.clone(), root.meta.profile.image.clone());
        let pin_image = move |store: &Store| -> sandtree_store::Result<Vec<_>> {
            image.iter().map(|part| store.image_size(&owner, part).and_then(|_| store.pin_blob(part))).collect()
        };
        let _image = self.host.with_store(pin_image).await?;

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
        let put = self.host.with_store(move |store| store.put_template(&new).map(|put| put.revision));
        if let Some(kept) = kept {
            self.cache.touch(kept.revision);
        } else if booted || cached {
            put.await?;
            self.cache.changed.notify_one();
        } else {
            self.boot_root(&root, requester, put).await?;
        }
        drop(booting);
        self.fit_pool(&tenant, &name).await;
        self.get(&tenant, &name).await
    }

    /// Has a template from a build start from, and hold, only the build's files. The pin keeps those until it is put.
    async fn replace_base(&self, new: &mut NewTemplate, requester: Requester<'_>) -> Result<Option<Pin>> {
        let Some(given) = new.base.clone() else { return Ok(None) };
        let given = self.host.pin_unchecked(given).await?;
        let base = self.copy_of_files(given, &new.tenant, requester).await?;
        new.base = Some(base.id().clone());
        new.meta = model::encode(&TemplateMeta { snapshot: new.base.clone(), ..model::decode(&new.meta)? })?;
        Ok(Some(base))
    }

    pub async fn delete(&self, tenant: Tenant, name: Name) -> Result<()> {
        let which = (tenant.clone(), name.clone());
        self.host.with_store(move |store| store.delete_template(&which.0, &which.1)).await?;
        self.fit_pool(&tenant, &name).await;
        Ok(())
    }

    /// Keeps every template's pool, which may take a boot of its root.
    pub async fn fit_pools(&self) {
        let found = self.host.with_store(Store::templates_with_options).await;
        let found = found.inspect_err(|error| tracing::error!(%error, "could not read the templates' pools"));
        let pooled = |it: &&Template| TemplateOptions::decode(&it.options).is_ok_and(|it| it.warm_pool > 0);
        for template in found.unwrap_or_default().iter().filter(pooled) {
            self.fit_pool(&template.tenant, &template.name).await;
        }
    }

    /// Fits the pools now, and again and again, since a root may not boot while the host is full.
    pub async fn keep_pools(&self) {
        loop {
            self.fit_pools().await;
            tokio::time::sleep(self.host.scale(POOL_RETRY)).await;
        }
    }

    async fn fit_pool(&self, tenant: &Tenant, name: &Name) {
        let key = format!("{tenant}/{name}");
        let _pooling = self.pooling.lock(&key).await;
        let wanted = async {
            let own = self.get(tenant, name).await.ok().filter(|template| template.tenant == *tenant);
            let size = TemplateOptions::decode(own.as_ref().map_or("", |template| &template.options))?.warm_pool;
            if size == 0 {
                return Ok(None);
            }
            let requester = Requester { tenant, deadline: &Deadline::default() };
            let (root, profile) = self.root(name.clone(), SizeOptions::default(), requester).await?;
            Ok::<_, Error>(Some((root, profile, size as usize)))
        };
        let wanted = wanted.await.inspect_err(|error| tracing::error!(template = key, %error, "could not keep a pool"));
        self.sandboxes.pools.set(key, wanted.unwrap_or_default());
        self.host.collect_soon();
    }

    /// The snapshot that a new sandbox of this template and size restores, and the sandbox's profile.
    pub async fn root(&self, name: Name, options: SizeOptions, requester: Requester<'_>) -> Result<(Pin, Profile)> {
        let (host, tenant) = (self.host.clone(), requester.tenant.clone());
        let (revision, cached, root, found) = blocking(move || {
            let template = host.store.template(&tenant, &name)?;
            let root = Root::of(&host, (&template.tenant, &template.meta), &tenant, options)?;
            let found = pin_root(&host.store, template.revision, &root.key)?;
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
                    None => self.boot_root(&root, requester, async { Ok(revision) }).await?,
                }
            }
        };
        Ok((pin, Profile { size: root.size, ..root.meta.profile }))
    }

    async fn find_root(&self, revision: u64, root: &Root) -> Result<Option<Pin>> {
        let key = root.key.clone();
        self.host.with_store(move |store| pin_root(store, revision, &key)).await
    }
}
