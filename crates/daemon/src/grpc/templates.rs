//! TemplateService.

use sandtree_proto::v1::{self, import_image_request::Part, template_service_server::TemplateService};
use sandtree_store::{Digest, Name, Template};
use tonic::{Request, Response, Streaming};

use super::{Api, Reply, paging, upload::next_part, wire};
use crate::{
    error::{Error, Reason, Result, detached},
    limits,
    model::{self, Defaults, Profile, TemplateMeta},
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
        ..Default::default()
    })
}

fn defaults(given: v1::Defaults) -> Result<Defaults> {
    limits::check_env(&given.env, limits::DEFAULT_ENV_BYTES)?;
    let timeout = wire::duration("the time-out", given.timeout.unwrap_or_default())?;
    let root = Defaults { user: "0".into(), cwd: "/".into(), env: given.env, timeout };
    Ok(Defaults { user: root.user_or(given.user)?, cwd: root.resolve(&given.cwd)?, ..root })
}

impl Api {
    fn template_meta(&self, given: v1::Template) -> Result<(Name, TemplateMeta)> {
        limits::check_text("the description", &given.description, limits::DESCRIPTION_BYTES)?;
        limits::check_text("the warm script", &given.warm_script, limits::SCRIPT_BYTES)?;
        let name = given.name.parse()?;
        let profile = Profile {
            template: given.name,
            image: given.image_digest.parse()?,
            size: self.engine.resize(self.engine.default_size()?, wire::size_wish(given.size))?,
            defaults: defaults(given.defaults.unwrap_or_default())?,
        };
        Ok((name, TemplateMeta { profile, description: given.description, warm_script: given.warm_script }))
    }

    async fn image(&self, digest: Digest) -> Result<v1::Image> {
        let size_bytes = self.engine.with_store(move |store| store.blob_size(&digest)).await?;
        Ok(v1::Image { digest: digest.to_string(), size_bytes })
    }
}

#[tonic::async_trait]
impl TemplateService for Api {
    async fn import_image(
        &self,
        request: Request<Streaming<v1::ImportImageRequest>>,
    ) -> Reply<v1::ImportImageResponse> {
        let mut upload = request.into_inner();
        let mut writer = self.engine.with_store(|store| store.blob_writer()).await?;
        let (mut bytes, reserve) = (0, self.engine.reserve_bytes());
        let digest: Digest = loop {
            match next_part(&mut upload).await?.part {
                Some(Part::Data(data)) => {
                    wire::check_chunk(&data)?;
                    bytes += data.len() as u64;
                    if bytes > limits::IMAGE_BYTES {
                        return Err(
                            Error::invalid(format!("an image has at most {} GiB", limits::IMAGE_BYTES >> 30)).into()
                        );
                    }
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
        let _image = self.engine.with_store(move |_| writer.commit(Some(&digest))).await?;
        Ok(Response::new(v1::ImportImageResponse { image: Some(self.image(digest).await?) }))
    }

    async fn get_image(&self, request: Request<v1::GetImageRequest>) -> Reply<v1::GetImageResponse> {
        let digest = request.get_ref().digest.parse().map_err(Error::from)?;
        Ok(Response::new(v1::GetImageResponse { image: Some(self.image(digest).await?) }))
    }

    async fn put_template(&self, request: Request<v1::PutTemplateRequest>) -> Reply<v1::PutTemplateResponse> {
        let (name, meta) = self.template_meta(request.into_inner().template.unwrap_or_default())?;
        let templates = self.templates.clone();
        let template = detached(async move { templates.put(name, meta).await }).await?;
        Ok(Response::new(v1::PutTemplateResponse { template: Some(describe(&template)?) }))
    }

    async fn get_template(&self, request: Request<v1::GetTemplateRequest>) -> Reply<v1::GetTemplateResponse> {
        let template = self.templates.get(existing_name(&request.get_ref().name)?).await?;
        Ok(Response::new(v1::GetTemplateResponse { template: Some(describe(&template)?) }))
    }

    async fn list_templates(&self, request: Request<v1::ListTemplatesRequest>) -> Reply<v1::ListTemplatesResponse> {
        let request = request.into_inner();
        let (after, rows) = (paging::after::<Name>(&request.page_token)?, paging::rows(request.page_size));
        let found = self.engine.with_store(move |store| store.templates(after.as_ref(), rows)).await?;
        let items = found.iter().map(|template| Ok((&template.name, describe(template)?)));
        let (templates, next_page_token) = paging::page(items, request.page_size)?;
        Ok(Response::new(v1::ListTemplatesResponse { templates, next_page_token }))
    }

    async fn delete_template(&self, request: Request<v1::DeleteTemplateRequest>) -> Reply<v1::DeleteTemplateResponse> {
        let name = existing_name(&request.get_ref().name)?;
        self.engine.with_store(move |store| store.delete_template(&name)).await?;
        self.engine.garbage.notify_one();
        Ok(Response::new(v1::DeleteTemplateResponse {}))
    }
}
