//! Templates, and the images that they are made from.

use std::time::Duration;

use bytes::Bytes;
use sandtree_backend::SizeOptions;
use sandtree_common::{Error, Reason, Result, StringMap, bail, blocking, detached, ensure, limits, redact};
use sandtree_store::{BlobWriter, Digest, Name, NewTemplate, Store, Template};

use super::RequestContext;
use crate::{
    caller::{Caller, Role},
    model::{self, Defaults, Profile, SnapshotMeta, Start, TemplateMeta, TemplateOptions},
    quota::{Reservation, Resource},
};

/// What a caller gives for a template. What is empty comes from its snapshot, or else from the defaults.
#[derive(Debug, Clone, Default)]
pub struct TemplateSpec {
    pub name: String,
    pub image: Vec<Digest>,
    pub snapshot: String,
    pub size: SizeOptions,
    pub user: String,
    pub cwd: String,
    pub env: StringMap,
    /// `Some(None)` is no time-out.
    pub timeout: Option<Option<Duration>>,
    pub start: Option<Start>,
    pub description: String,
    pub warm_script: String,
    pub shared: bool,
    pub options: TemplateOptions,
}

impl TemplateSpec {
    fn defaults(&self, under: &Defaults) -> Result<Defaults> {
        let (user, cwd) = (under.user_or(self.user.clone())?, under.resolve(&self.cwd)?);
        let (env, timeout) = (limits::merged(&under.env, self.env.clone()), self.timeout.unwrap_or(under.timeout));
        let defaults = Defaults { user, cwd, env, timeout };
        defaults.check().map(|()| defaults)
    }
}

#[derive(Debug)]
pub struct TemplateInfo {
    pub template: Template,
    pub meta: TemplateMeta,
    pub options: TemplateOptions,
}

impl TemplateInfo {
    /// A viewer gets no credentials. Nor does another tenant get those of the start commands, which hold a build's
    /// variables.
    fn for_caller(caller: &Caller, template: Template) -> Result<Self> {
        let (mut meta, is_viewer) = (model::decode::<TemplateMeta>(&template.meta)?, caller.role == Role::Viewer);
        if is_viewer {
            redact::environment(&mut meta.profile.defaults.env);
        }
        if let Some(start) = meta.start.as_mut().filter(|_| is_viewer || template.tenant != caller.tenant) {
            (start.argv, start.ready_argv) = (redact::arguments(&start.argv), redact::arguments(&start.ready_argv));
        }
        Ok(Self { options: TemplateOptions::decode(&template.options)?, meta, template })
    }
}

/// Text that is no valid name is the name of no template.
pub fn template_name(text: &str) -> Result<Name> {
    text.parse().map_err(|_| Error::new(Reason::TemplateNotFound, format!("there is no template {text:?}")))
}

fn check_image_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= limits::IMAGE_BYTES, InvalidArgument, "an image has at most {} GiB", limits::IMAGE_BYTES >> 30);
    Ok(())
}

/// An image on its way into the store. Dropping it leaves nothing.
pub struct ImageUpload {
    context: RequestContext,
    writer: BlobWriter,
    bytes: Reservation,
    _turn: Reservation,
}

impl ImageUpload {
    pub async fn append(mut self, data: Bytes) -> Result<Self> {
        let (host, bytes) = (self.context.host.clone(), self.bytes.amount() + data.len() as u64);
        check_image_size(bytes).and_then(|()| self.bytes.grow_to(bytes))?;
        host.check_storage(&self.context.caller.tenant).await?;
        blocking(move || {
            host.store.check_space(host.reserve_bytes()).and_then(|()| self.writer.append(&data)).map(|()| self)
        })
        .await
    }

    /// Fails unless the image has this digest. Gives its size.
    pub async fn commit(self, digest: Digest) -> Result<u64> {
        let add = move |this: &RequestContext| {
            Ok(this.host.store.add_image(&this.caller.tenant, &self.writer.commit(Some(&digest))?)?)
        };
        self.context.blocking(add).await?;
        self.context.image_size(digest).await
    }
}

impl RequestContext {
    /// For a file system that the caller has made. Mounting a hostile one would hand it the kernel.
    pub(super) fn check_may_supply(&self, action: &str) -> Result<()> {
        if self.host.backend.capabilities().features.shares_kernel && !self.caller.is_admin() {
            bail!(
                PermissionDenied,
                "on the container engine only an admin can {action}, since the host's kernel mounts it"
            );
        }
        Ok(())
    }

    pub async fn upload_image(&self, from_builder: bool) -> Result<ImageUpload> {
        if !from_builder {
            self.check_may_supply("upload an image")?;
        }
        let _turn = self.take_turn(Resource::Transfers, Duration::ZERO).await?;
        let writer = self.host.with_store(Store::blob_writer).await?;
        let bytes = self.host.quotas.charge(&self.caller.tenant, Resource::DiskBytes, 0);
        Ok(ImageUpload { context: self.clone(), writer, bytes, _turn })
    }

    pub async fn image_size(&self, digest: Digest) -> Result<u64> {
        self.audit.target(digest.to_string());
        self.blocking(move |this| Ok(this.host.store.image_size(&this.caller.tenant, &digest)?)).await
    }

    /// The tenant's own template of this name, or else the shared one.
    pub async fn get_template(&self, name: &str) -> Result<TemplateInfo> {
        self.audit.target(name);
        let template = self.node.templates.get(&self.caller.tenant, &template_name(name)?).await?;
        TemplateInfo::for_caller(&self.caller, template)
    }

    pub async fn list_templates(&self, after: Option<Name>, limit: usize) -> Result<Vec<TemplateInfo>> {
        let list = move |this: &Self| Ok(this.host.store.templates(&this.caller.tenant, after.as_ref(), limit)?);
        self.blocking(list)
            .await?
            .into_iter()
            .map(|template| TemplateInfo::for_caller(&self.caller, template))
            .collect()
    }

    /// A template that is shared or has a pool costs others something.
    fn check_may_change(&self, name: &str, shared: bool, options: TemplateOptions) -> Result<()> {
        if self.caller.is_admin() || !shared && options.warm_pool == 0 {
            return Ok(());
        }
        let why = if shared { "is shared" } else { "has a warm pool" };
        Err(Error::denied(format!("only an admin can put or delete a template that {why}: {name}")))
    }

    /// The tenant's own template of this name. It fails if the caller may not replace that.
    pub async fn template_to_replace(&self, name: &str) -> Result<Option<TemplateInfo>> {
        name.parse::<Name>()?;
        let old = self.get_template(name).await.ok().filter(|old| old.template.tenant == self.caller.tenant);
        old.iter().try_for_each(|old| self.check_may_change(name, old.template.shared, old.options)).map(|()| old)
    }

    /// Checks all but a template's name and what it is made from.
    pub fn check_template(&self, spec: &TemplateSpec) -> Result<()> {
        let (TemplateOptions { warm_pool, cached }, most) = (spec.options, limits::WARM_POOL);
        ensure!(warm_pool <= most, InvalidArgument, "a warm pool of {warm_pool} was asked for, and the most is {most}");
        if cached && (spec.shared || warm_pool > 0) {
            bail!(InvalidArgument, "a cached template can be evicted, so it has no pool and isn't shared");
        }
        limits::check_text("the description", &spec.description, limits::DESCRIPTION_BYTES)?;
        limits::check_text("the warm script", &spec.warm_script, limits::SCRIPT_BYTES)?;
        self.host.resize(self.host.config.default_size, spec.size)?;
        spec.defaults(&Defaults::default())?;
        spec.start.iter().try_for_each(Start::check)
    }

    /// It must not be cancelled.
    pub async fn put_template(&self, spec: TemplateSpec) -> Result<TemplateInfo> {
        self.audit.target(&spec.name);
        self.check_template(&spec)?;
        self.check_may_change(&spec.name, spec.shared, spec.options)?;
        let base = match self.template_to_replace(&spec.name).await?.and_then(|old| old.meta.snapshot) {
            _ if spec.snapshot.is_empty() => None,
            // It may have been deleted since.
            Some(old) if old.as_str() == spec.snapshot => Some(self.host.pin_unchecked(old).await?),
            _ => Some(self.snapshot(&spec.snapshot).await?.pin().clone()),
        };
        self.audit.target(&spec.name);
        let (template, size, defaults) = (spec.name.clone(), self.host.config.default_size, Defaults::default());
        let plain = Profile { template: String::new(), image: spec.image.clone(), size, defaults, start: None };
        let under = base.as_ref().map(SnapshotMeta::of).transpose()?.map_or(plain, |saved| saved.profile);
        if !spec.image.is_empty() && spec.image != under.image {
            bail!(InvalidArgument, "a template from a snapshot has that snapshot's image");
        }
        let (size, defaults) = (self.host.resize(under.size, spec.size)?, spec.defaults(&under.defaults)?);
        let profile =
            Profile { template, image: under.image, size, defaults, start: spec.start.clone().or(under.start) };
        profile.check()?;
        let TemplateSpec { name, description, warm_script, start, shared, options, .. } = spec;
        let (snapshot, blobs) = (base.as_ref().map(|base| base.id().clone()), profile.image.clone());
        let from = snapshot.as_ref().map_or_else(|| format!("image {}", blobs[blobs.len() - 1]), ToString::to_string);
        self.audit.detail(format!("{from}, shared {shared}, warm pool {}", options.warm_pool));
        let meta =
            model::encode(&TemplateMeta { profile, description, warm_script, start, snapshot: snapshot.clone() })?;
        let (tenant, name, options) = (self.caller.tenant.clone(), name.parse()?, options.encode()?);
        let new = NewTemplate { tenant, name, blobs, base: snapshot, meta, shared, options };
        TemplateInfo::for_caller(&self.caller, self.node.templates.put(new, &self.deadline).await?)
    }

    pub async fn delete_template(self, name: &str) -> Result<()> {
        let TemplateInfo { template: Template { tenant, name, shared, .. }, options, .. } =
            self.get_template(name).await?;
        self.check_may_change(name.as_str(), shared, options)?;
        // Even an admin must name the tenant, or deleting one's own template twice would take the shared one too.
        if tenant != self.caller.tenant {
            bail!(PermissionDenied, "the shared template {name} belongs to tenant {tenant}");
        }
        detached(async move { self.node.templates.delete(tenant, name).await }).await
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    /// A template of the tenant `own`, with a variable in its environment and in its start command.
    fn seen_by(role: Role, tenant: &str) -> TemplateMeta {
        let mut meta: TemplateMeta = model::decode(include_str!("../../fixtures/1/template.json")).unwrap();
        meta.profile.defaults.env = [("A".into(), "1".into())].into();
        meta.start =
            Some(Start { argv: Vec::new(), ready_argv: vec!["env".into(), "A=1".into()], ready_timeout: None });
        let template = Template {
            tenant: "own".parse().unwrap(),
            name: "a".parse().unwrap(),
            revision: 1,
            blobs: Vec::new(),
            meta: model::encode(&meta).unwrap(),
            shared: true,
            options: String::new(),
            created: UNIX_EPOCH,
        };
        TemplateInfo::for_caller(&Caller::new(tenant.parse().unwrap(), role, ""), template).unwrap().meta
    }

    #[test]
    fn only_its_own_tenants_users_see_the_variables_of_a_start_command() {
        let callers = [(Role::User, "own"), (Role::Viewer, "own"), (Role::User, "other")];
        let seen = callers.map(|(role, tenant)| seen_by(role, tenant).start.unwrap().ready_argv.join(" "));
        assert_eq!(seen, ["env A=1", "env A=***", "env A=***"]);
    }

    #[test]
    fn a_viewer_gets_only_the_names_in_a_templates_environment() {
        let seen = |role| seen_by(role, "own").profile.defaults.env["A"].clone();
        assert_eq!([Role::User, Role::Viewer].map(seen), ["1", "***"]);
    }

    #[test]
    fn an_image_a_byte_too_large_is_refused() {
        assert_eq!([0, 1].map(|more| check_image_size((64 << 30) + more).is_ok()), [true, false]);
    }
}
