//! TemplateService.

use sandtree_proto::v1::{self, import_image_request::Part, template_service_server::TemplateService};
use sandtree_store::{Digest, Name, NewTemplate, Template};
use tonic::{Request, Response, Streaming};

use super::{Api, Call, Reply, paging, upload::next_part, wire};
use crate::{
    access::Role,
    error::{Error, Reason, Result, detached},
    limits,
    model::{self, Defaults, Profile, SnapshotMeta, Start, TemplateMeta, TemplateOptions},
    redact,
};

/// Text that is no valid name is the name of no template.
pub fn existing_name(text: &str) -> Result<Name> {
    text.parse().map_err(|_| Error::new(Reason::TemplateNotFound, format!("there is no template {text:?}")))
}

fn describe(template: &Template) -> Result<v1::Template> {
    let TemplateMeta { profile, description, warm_script, start, snapshot } = model::decode(&template.meta)?;
    let TemplateOptions { warm_pool, cached } = TemplateOptions::decode(&template.options)?;
    Ok(v1::Template {
        name: template.name.to_string(),
        image_digests: profile.image.iter().map(Digest::to_string).collect(),
        description,
        size: Some(profile.size.into()),
        defaults: Some(profile.defaults.into()),
        warm_script,
        create_time: Some(template.created.into()),
        shared: template.shared,
        tenant: template.tenant.to_string(),
        warm_pool,
        snapshot: wire::text(&snapshot),
        start: start.map(|Start { argv, ready_argv, ready_timeout }| v1::Start {
            argv,
            ready_argv,
            ready_timeout: wire::from_duration(ready_timeout.unwrap_or_default()),
        }),
        cached,
    })
}

/// A viewer gets no credentials. Nor does another tenant get those of the start commands, which hold a build's variables.
fn shown_to(role: Role, tenant: &str, mut template: v1::Template) -> v1::Template {
    if role == Role::Viewer {
        template.defaults.iter_mut().for_each(|defaults| redact::environment(&mut defaults.env));
    }
    if let Some(start) = template.start.as_mut().filter(|_| role == Role::Viewer || template.tenant != tenant) {
        (start.argv, start.ready_argv) = (redact::arguments(&start.argv), redact::arguments(&start.ready_argv));
    }
    template
}

fn check_image_size(bytes: u64) -> Result<()> {
    if bytes > limits::IMAGE_BYTES {
        return Err(Error::invalid(format!("an image has at most {} GiB", limits::IMAGE_BYTES >> 30)));
    }
    Ok(())
}

/// `given` over `under`, or over root in `/`.
fn defaults(given: Option<v1::Defaults>, under: Option<Defaults>) -> Result<Defaults> {
    let root = || Defaults { user: "0".into(), cwd: "/".into(), env: Default::default(), timeout: None };
    let (given, under) = (given.unwrap_or_default(), under.unwrap_or_else(root));
    let timeout = given.timeout.map_or(Ok(under.timeout), |timeout| wire::duration("the time-out", timeout))?;
    let (user, cwd) = (under.user_or(given.user)?, under.resolve(&given.cwd)?);
    let defaults = Defaults { user, cwd, env: limits::merged(&under.env, given.env), timeout };
    defaults.check().map(|()| defaults)
}

fn start(given: Option<v1::Start>) -> Result<Option<Start>> {
    let v1::Start { argv, ready_argv, ready_timeout } = given.unwrap_or_default();
    let ready_timeout = wire::duration("the time to get ready", ready_timeout.unwrap_or_default())?;
    let start = Start { argv, ready_argv, ready_timeout };
    start.check().map(|()| Some(start).filter(|start| !(start.argv.is_empty() && start.ready_argv.is_empty())))
}

impl Call {
    /// Checks all but a template's name and what it is made from.
    pub(super) fn check_wish(&self, given: &v1::Template) -> Result<()> {
        if given.warm_pool > limits::WARM_POOL {
            let (asked, most) = (given.warm_pool, limits::WARM_POOL);
            return Err(Error::invalid(format!("a warm pool of {asked} was asked for, and the most is {most}")));
        }
        if given.cached && (given.shared || given.warm_pool > 0) {
            return Err(Error::invalid("a cached template can be evicted, so it has no pool and isn't shared"));
        }
        limits::check_text("the description", &given.description, limits::DESCRIPTION_BYTES)?;
        limits::check_text("the warm script", &given.warm_script, limits::SCRIPT_BYTES)?;
        self.engine.resize(self.engine.default_size()?, wire::size_wish(given.size))?;
        defaults(given.defaults.clone(), None).and(start(given.start.clone())).map(drop)
    }

    pub(super) async fn template(&self, name: &str) -> Result<v1::Template> {
        self.note.target(name);
        describe(&self.templates.get(&self.caller.tenant, &existing_name(name)?).await?)
    }

    /// The tenant's own template of this name. It fails if the caller may not replace that.
    pub(super) async fn replaced(&self, name: &Name) -> Result<Option<v1::Template>> {
        let old = self.templates.get(&self.caller.tenant, name).await.ok();
        let old = old.filter(|old| old.tenant == self.caller.tenant).as_ref().map(describe).transpose()?;
        old.iter().try_for_each(|old| self.check_may_change(old)).map(|()| old)
    }

    pub(super) async fn put(&self, given: v1::Template) -> Result<v1::Template> {
        self.note.target(&given.name);
        self.check_wish(&given)?;
        let name = given.name.parse()?;
        self.check_may_change(&given)?;
        let base = match self.replaced(&name).await? {
            _ if given.snapshot.is_empty() => None,
            // It may have been deleted since.
            Some(old) if old.snapshot == given.snapshot => {
                Some(self.engine.with_store(move |store| store.pin(&old.snapshot.parse()?)).await?)
            }
            _ => Some(self.pin(&given.snapshot).await?),
        };
        self.note.target(&given.name);
        let saved = base.as_ref().map(|base| model::decode::<SnapshotMeta>(&base.snapshot().meta)).transpose()?;
        let (saved, start) = (saved.map(|saved| saved.profile), start(given.start)?);
        let image = given.image_digests.iter().map(|part| Ok(part.parse()?)).collect::<Result<Vec<Digest>>>()?;
        if saved.as_ref().is_some_and(|saved| !image.is_empty() && image != saved.image) {
            return Err(Error::invalid("a template from a snapshot has that snapshot's image"));
        }
        let size = saved.as_ref().map_or_else(|| self.engine.default_size(), |saved| Ok(saved.size))?;
        let profile = Profile {
            template: given.name,
            image: saved.as_ref().map_or(image, |saved| saved.image.clone()),
            size: self.engine.resize(size, wire::size_wish(given.size))?,
            defaults: defaults(given.defaults, saved.as_ref().map(|saved| saved.defaults.clone()))?,
            start: start.clone().or(saved.and_then(|saved| saved.start)),
        };
        profile.check()?;
        let (snapshot, blobs) = (base.as_ref().map(|base| base.id().clone()), profile.image.clone());
        let from = snapshot.as_ref().map_or_else(|| format!("image {}", blobs[blobs.len() - 1]), ToString::to_string);
        self.note.detail(format!("{from}, shared {}, warm pool {}", given.shared, given.warm_pool));
        let (description, warm_script) = (given.description, given.warm_script);
        let new = NewTemplate {
            tenant: self.caller.tenant.clone(),
            name,
            blobs,
            base: snapshot.clone(),
            meta: model::encode(&TemplateMeta { profile, description, warm_script, start, snapshot })?,
            shared: given.shared,
            options: TemplateOptions { warm_pool: given.warm_pool, cached: given.cached }.encode()?,
        };
        describe(&self.templates.put(new, &self.caller.patience).await?)
    }

    /// A template that is shared or has a pool costs others something.
    fn check_may_change(&self, template: &v1::Template) -> Result<()> {
        if self.caller.is_admin() || !template.shared && template.warm_pool == 0 {
            return Ok(());
        }
        let why = if template.shared { "is shared" } else { "has a warm pool" };
        Err(Error::denied(format!("only an admin can put or delete a template that {why}: {}", template.name)))
    }

    async fn image(&self, digest: Digest) -> Result<v1::Image> {
        self.note.target(digest.to_string());
        let tenant = self.caller.tenant.clone();
        let size_bytes = self.engine.with_store(move |store| store.image_size(&tenant, &digest)).await?;
        Ok(v1::Image { digest: digest.to_string(), size_bytes })
    }
}

#[tonic::async_trait]
impl TemplateService for Api {
    async fn import_image(
        &self,
        request: Request<Streaming<v1::ImportImageRequest>>,
    ) -> Reply<v1::ImportImageResponse> {
        let (api, mut upload) = self.call(request)?;
        let _slot = api.transfer_slot().await?;
        let (tenant, mut claim) = (api.caller.tenant.clone(), self.sandboxes.storage.claim(&api.caller.tenant, 0));
        let mut writer = self.engine.with_store(|store| store.blob_writer()).await?;
        let (mut bytes, reserve) = (0, self.engine.reserve_bytes());
        let digest: Digest = loop {
            match next_part(&mut upload).await?.part {
                Some(Part::Data(data)) => {
                    wire::check_chunk(&data)?;
                    bytes += data.len() as u64;
                    check_image_size(bytes)?;
                    claim.set(bytes);
                    claim.check().await?;
                    let append = move |store: &sandtree_store::Store| {
                        store.check_space(reserve)?;
                        writer.append(&data).map(|()| writer)
                    };
                    writer = self.engine.with_store(append).await?;
                }
                Some(Part::Digest(digest)) => break digest.parse().map_err(Error::from)?,
                None => return Err(Error::invalid("a message of the upload is empty").into()),
            }
        };
        self.engine.with_store(move |store| store.add_image(&tenant, &writer.commit(Some(&digest))?)).await?;
        Ok(Response::new(v1::ImportImageResponse { image: Some(api.image(digest).await?) }))
    }

    async fn get_image(&self, request: Request<v1::GetImageRequest>) -> Reply<v1::GetImageResponse> {
        let (api, request) = self.call(request)?;
        let digest = request.digest.parse().map_err(Error::from)?;
        Ok(Response::new(v1::GetImageResponse { image: Some(api.image(digest).await?) }))
    }

    async fn put_template(&self, request: Request<v1::PutTemplateRequest>) -> Reply<v1::PutTemplateResponse> {
        let (api, request) = self.call(request)?;
        let template = detached(async move { api.put(request.template.unwrap_or_default()).await }).await?;
        Ok(Response::new(v1::PutTemplateResponse { template: Some(template) }))
    }

    async fn get_template(&self, request: Request<v1::GetTemplateRequest>) -> Reply<v1::GetTemplateResponse> {
        let (api, request) = self.call(request)?;
        let template = shown_to(api.caller.role, api.caller.tenant.as_str(), api.template(&request.name).await?);
        Ok(Response::new(v1::GetTemplateResponse { template: Some(template) }))
    }

    async fn list_templates(&self, request: Request<v1::ListTemplatesRequest>) -> Reply<v1::ListTemplatesResponse> {
        let (api, request) = self.call(request)?;
        let (after, rows) = (paging::after::<Name>(&request.page_token)?, paging::rows(request.page_size));
        let (role, tenant) = (api.caller.role, api.caller.tenant.to_string());
        let found =
            self.engine.with_store(move |store| store.templates(&api.caller.tenant, after.as_ref(), rows)).await?;
        let items = found.iter().map(|template| Ok((&template.name, shown_to(role, &tenant, describe(template)?))));
        let (templates, next_page_token) = paging::page(items, request.page_size)?;
        Ok(Response::new(v1::ListTemplatesResponse { templates, next_page_token }))
    }

    async fn delete_template(&self, request: Request<v1::DeleteTemplateRequest>) -> Reply<v1::DeleteTemplateResponse> {
        let (api, request) = self.call(request)?;
        api.note.target(&request.name);
        let template = self.templates.get(&api.caller.tenant, &existing_name(&request.name)?).await?;
        api.check_may_change(&describe(&template)?)?;
        let Template { tenant, name, .. } = template;
        // Even an admin must name the tenant, or deleting one's own template twice would take the shared one too.
        if tenant != api.caller.tenant {
            return Err(Error::denied(format!("the shared template {name} belongs to tenant {tenant}")).into());
        }
        detached(async move { api.templates.delete(tenant, name).await }).await?;
        Ok(Response::new(v1::DeleteTemplateResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_tenants_users_see_the_variables_of_a_start_command() {
        let start = v1::Start { ready_argv: vec!["env".into(), "A=1".into()], ..Default::default() };
        let template = v1::Template { tenant: "own".into(), start: Some(start), ..Default::default() };
        let callers = [(Role::User, "own"), (Role::Viewer, "own"), (Role::User, "other")];
        let seen =
            callers.map(|(role, tenant)| shown_to(role, tenant, template.clone()).start.unwrap().ready_argv.join(" "));
        assert_eq!(seen, ["env A=1", "env A=***", "env A=***"]);
    }

    #[test]
    fn a_viewer_gets_only_the_names_in_a_templates_environment() {
        let defaults = v1::Defaults { env: [("A".into(), "1".into())].into(), ..Default::default() };
        let template = v1::Template { defaults: Some(defaults), ..Default::default() };
        let seen = |role| shown_to(role, "", template.clone()).defaults.unwrap().env["A"].clone();
        assert_eq!([Role::User, Role::Viewer].map(seen), ["1", "***"]);
    }

    #[test]
    fn an_image_a_byte_too_large_is_refused() {
        assert_eq!([0, 1].map(|more| check_image_size((64 << 30) + more).is_ok()), [true, false]);
    }
}
