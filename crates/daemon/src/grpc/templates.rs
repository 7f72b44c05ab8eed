//! TemplateService.

use sandtree_proto::v1::{self, import_image_request::Part, template_service_server::TemplateService};
use sandtree_store::{Digest, Name, NewTemplate, Template};
use tonic::{Request, Response, Streaming};

use super::{Api, Call, Reply, paging, upload::next_part, wire};
use crate::{
    error::{Error, Reason, Result, detached},
    limits,
    model::{self, Defaults, Profile, TemplateMeta, TemplateOptions},
};

/// Text that is no valid name is the name of no template.
pub fn existing_name(text: &str) -> Result<Name> {
    text.parse().map_err(|_| Error::new(Reason::TemplateNotFound, format!("there is no template {text:?}")))
}

fn describe(template: &Template) -> Result<v1::Template> {
    let TemplateMeta { profile, description, warm_script } = model::decode(&template.meta)?;
    Ok(v1::Template {
        name: template.name.to_string(),
        image_digest: profile.image.to_string(),
        description,
        size: Some(profile.size.into()),
        defaults: Some(profile.defaults.into()),
        warm_script,
        create_time: Some(template.created.into()),
        shared: template.shared,
        tenant: template.tenant.to_string(),
        warm_pool: TemplateOptions::decode(&template.options)?.warm_pool,
    })
}

fn check_image_size(bytes: u64) -> Result<()> {
    if bytes > limits::IMAGE_BYTES {
        return Err(Error::invalid(format!("an image has at most {} GiB", limits::IMAGE_BYTES >> 30)));
    }
    Ok(())
}

fn defaults(given: v1::Defaults) -> Result<Defaults> {
    limits::check_env(&given.env, limits::DEFAULT_ENV_BYTES)?;
    let timeout = wire::duration("the time-out", given.timeout.unwrap_or_default())?;
    let root = Defaults { user: "0".into(), cwd: "/".into(), env: given.env, timeout };
    Ok(Defaults { user: root.user_or(given.user)?, cwd: root.resolve(&given.cwd)?, ..root })
}

impl Call {
    fn new_template(&self, given: v1::Template) -> Result<NewTemplate> {
        self.note.target(&given.name);
        if given.warm_pool > limits::WARM_POOL {
            let (asked, most) = (given.warm_pool, limits::WARM_POOL);
            return Err(Error::invalid(format!("a warm pool of {asked} was asked for, and the most is {most}")));
        }
        limits::check_text("the description", &given.description, limits::DESCRIPTION_BYTES)?;
        limits::check_text("the warm script", &given.warm_script, limits::SCRIPT_BYTES)?;
        let name = given.name.parse()?;
        let profile = Profile {
            template: given.name,
            image: given.image_digest.parse()?,
            size: self.engine.resize(self.engine.default_size()?, wire::size_wish(given.size))?,
            defaults: defaults(given.defaults.unwrap_or_default())?,
        };
        self.note.detail(format!("image {}, shared {}, warm pool {}", profile.image, given.shared, given.warm_pool));
        Ok(NewTemplate {
            tenant: self.caller.tenant.clone(),
            name,
            blobs: vec![profile.image],
            meta: model::encode(&TemplateMeta {
                profile,
                description: given.description,
                warm_script: given.warm_script,
            })?,
            shared: given.shared,
            options: TemplateOptions { warm_pool: given.warm_pool }.encode()?,
        })
    }

    /// A template that is shared or has a pool costs others something.
    fn check_may_change(&self, name: &Name, shared: bool, options: &str) -> Result<()> {
        if self.caller.is_admin() || !shared && options.is_empty() {
            return Ok(());
        }
        let why = if shared { "is shared" } else { "has a warm pool" };
        Err(Error::denied(format!("only an admin can put or delete a template that {why}: {name}")))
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
        let new = api.new_template(request.template.unwrap_or_default())?;
        api.check_may_change(&new.name, new.shared, &new.options)?;
        if let Some(old) = self.templates.get(&new.tenant, &new.name).await.ok().filter(|old| old.tenant == new.tenant)
        {
            api.check_may_change(&old.name, old.shared, &old.options)?;
        }
        let template = detached(async move { api.templates.put(new, &api.caller.patience).await }).await?;
        Ok(Response::new(v1::PutTemplateResponse { template: Some(describe(&template)?) }))
    }

    async fn get_template(&self, request: Request<v1::GetTemplateRequest>) -> Reply<v1::GetTemplateResponse> {
        let (api, request) = self.call(request)?;
        api.note.target(&request.name);
        let template = self.templates.get(&api.caller.tenant, &existing_name(&request.name)?).await?;
        Ok(Response::new(v1::GetTemplateResponse { template: Some(describe(&template)?) }))
    }

    async fn list_templates(&self, request: Request<v1::ListTemplatesRequest>) -> Reply<v1::ListTemplatesResponse> {
        let (api, request) = self.call(request)?;
        let (after, rows) = (paging::after::<Name>(&request.page_token)?, paging::rows(request.page_size));
        let found =
            self.engine.with_store(move |store| store.templates(&api.caller.tenant, after.as_ref(), rows)).await?;
        let items = found.iter().map(|template| Ok((&template.name, describe(template)?)));
        let (templates, next_page_token) = paging::page(items, request.page_size)?;
        Ok(Response::new(v1::ListTemplatesResponse { templates, next_page_token }))
    }

    async fn delete_template(&self, request: Request<v1::DeleteTemplateRequest>) -> Reply<v1::DeleteTemplateResponse> {
        let (api, request) = self.call(request)?;
        api.note.target(&request.name);
        let Template { tenant, name, shared, options, .. } =
            self.templates.get(&api.caller.tenant, &existing_name(&request.name)?).await?;
        api.check_may_change(&name, shared, &options)?;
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
    fn an_image_a_byte_too_large_is_refused() {
        assert_eq!([0, 1].map(|more| check_image_size((64 << 30) + more).is_ok()), [true, false]);
    }
}
