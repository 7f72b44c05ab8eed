//! TemplateService.

use sandtree_common::{Result, bail, detached};
use sandtree_node::{
    TemplateInfo, TemplateSpec,
    model::{Start, TemplateMeta, TemplateOptions},
};
use sandtree_proto::{v1, v1::import_image_request::Part};

use super::{Call, handler::Requests, paging, upload::next_part, wire};

pub fn encode(TemplateInfo { template, meta, options }: TemplateInfo) -> v1::Template {
    let TemplateMeta { profile, description, warm_script, start, snapshot } = meta;
    v1::Template {
        name: template.name.to_string(),
        image_digests: profile.image.iter().map(ToString::to_string).collect(),
        description,
        size: wire::from_size(profile.size),
        defaults: wire::from_defaults(profile.defaults),
        warm_script,
        create_time: Some(template.created.into()),
        shared: template.shared,
        tenant: template.tenant.to_string(),
        warm_pool: options.warm_pool,
        snapshot: wire::text(&snapshot),
        start: start.map(|Start { argv, ready_argv, ready_timeout }| v1::Start {
            argv,
            ready_argv,
            ready_timeout: wire::from_duration(ready_timeout.unwrap_or_default()),
        }),
        cached: options.cached,
    }
}

pub fn decode(given: v1::Template) -> Result<TemplateSpec> {
    let v1::Template { name, snapshot, description, warm_script, shared, warm_pool, cached, .. } = given;
    let v1::Defaults { user, cwd, env, timeout } = given.defaults.unwrap_or_default();
    let v1::Start { argv, ready_argv, ready_timeout } = given.start.unwrap_or_default();
    let ready_timeout = wire::duration("the time to get ready", ready_timeout.unwrap_or_default())?;
    let start =
        Some(Start { argv, ready_argv, ready_timeout }).filter(|it| !(it.argv.is_empty() && it.ready_argv.is_empty()));
    let timeout = timeout.map(|timeout| wire::duration("the time-out", timeout)).transpose()?;
    let image = given.image_digests.iter().map(|part| Ok(part.parse()?)).collect::<Result<_>>()?;
    let (size, options) = (wire::size_options(given.size), TemplateOptions { warm_pool, cached });
    Ok(TemplateSpec {
        name,
        image,
        snapshot,
        size,
        user,
        cwd,
        env,
        timeout,
        start,
        description,
        warm_script,
        shared,
        options,
    })
}

pub async fn import_image(call: Call, mut parts: Requests<v1::ImportImageRequest>) -> Result<v1::ImportImageResponse> {
    let from_builder = call.api.builds.tokens.lock().contains(&call.context.caller().subject);
    let mut upload = call.context.upload_image(from_builder).await?;
    loop {
        match next_part(&mut parts).await?.part {
            Some(Part::Data(data)) => {
                wire::check_chunk(&data)?;
                upload = upload.append(data).await?;
            }
            Some(Part::Digest(digest)) => {
                let size_bytes = upload.commit(digest.parse()?).await?;
                return Ok(v1::ImportImageResponse { image: Some(v1::Image { digest, size_bytes }) });
            }
            None => bail!(InvalidArgument, "a message of the upload is empty"),
        }
    }
}

pub async fn get_image(call: Call, request: v1::GetImageRequest) -> Result<v1::GetImageResponse> {
    let size_bytes = call.context.image_size(request.digest.parse()?).await?;
    Ok(v1::GetImageResponse { image: Some(v1::Image { digest: request.digest, size_bytes }) })
}

pub async fn put(call: Call, request: v1::PutTemplateRequest) -> Result<v1::PutTemplateResponse> {
    let spec = decode(request.template.unwrap_or_default())?;
    let template = detached(async move { call.context.put_template(spec).await }).await?;
    Ok(v1::PutTemplateResponse { template: Some(encode(template)) })
}

pub async fn get(call: Call, request: v1::GetTemplateRequest) -> Result<v1::GetTemplateResponse> {
    Ok(v1::GetTemplateResponse { template: Some(encode(call.context.get_template(&request.name).await?)) })
}

pub async fn list(call: Call, request: v1::ListTemplatesRequest) -> Result<v1::ListTemplatesResponse> {
    let found =
        call.context.list_templates(paging::after(&request.page_token)?, paging::rows(request.page_size)).await?;
    let (templates, next_page_token) =
        paging::page(found.into_iter().map(|it| (it.template.name.clone(), encode(it))), request.page_size);
    Ok(v1::ListTemplatesResponse { templates, next_page_token })
}

pub async fn delete(call: Call, request: v1::DeleteTemplateRequest) -> Result<v1::DeleteTemplateResponse> {
    call.context.delete_template(&request.name).await.map(|()| v1::DeleteTemplateResponse {})
}
