//! Hands one of E2B's template builds to the builder, and logs its progress.

mod steps;

use sandtree_client::{BuildOptions, Client, proto};
use serde::Deserialize;

use super::{
    Api, UnknownOptions,
    snapshots::{found, own_name},
    templates::Build,
    uploads::BuildContext,
};
use crate::{
    caller::Caller,
    failure::{Failure, Result},
    limits::BUILD_TIME,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildRequest {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<RegistryLogin>,
    steps: Vec<steps::Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    /// Skips the cache for every step.
    force: Option<bool>,
    #[serde(flatten)]
    rest: UnknownOptions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RegistryLogin {
    r#type: String,
    username: String,
    password: String,
}

pub async fn run(api: &Api, caller: &Caller, build: &Build, request: BuildRequest) -> Result<()> {
    let hashes = request.steps.iter().map(|step| &*step.files_hash);
    let (client, context) = (&caller.client, api.uploads.take_for_build(&caller.tenant_key(), hashes)?);
    request.rest.refuse()?;
    let temporary_name = crate::new_id("e2b-base");
    let work = async {
        build.begin(steps::BASE, "Preparing the base");
        let (base, is_image) = base_template(client, build, &request, &temporary_name).await?;
        let options = options(build, &request, base, is_image, &context)?.network(api.settings.network.clone());
        client.build_template(options, |progress| log(build, &progress)).await?;
        Ok(())
    };
    let built = tokio::time::timeout(BUILD_TIME, work).await;
    if let Ok(temporary) = client.template(&temporary_name).await {
        // If this fails, it is evicted like any cached template.
        let _ = client.delete_template(&temporary.name).await;
    }
    built.map_err(|_| Failure::invalid(format!("the build took over {} s", BUILD_TIME.as_secs())))?
}

/// The template that the steps start from, and whether it is a bare image. A snapshot becomes `temporary_name`.
async fn base_template(
    client: &Client,
    build: &Build,
    request: &BuildRequest,
    temporary_name: &str,
) -> Result<(proto::Template, bool)> {
    let log = |progress: proto::BuildProgress| build.log(&progress.step);
    let name = match (request.from_template.as_deref(), request.from_image.as_deref()) {
        (Some(name), _) => own_name(name),
        (None, None | Some("e2bdev/base" | "e2bdev/base:latest")) => "base",
        (None, Some(image)) => {
            let options = pull_options(image, request.from_image_registry.as_ref())?;
            return Ok((client.build_template(options, log).await?, true));
        }
    };
    if let Some(template) = found(client.prepare_template(name, log).await)? {
        return Ok((template, false));
    }
    let snapshot = found(client.snapshot(name).await)?;
    let snapshot = snapshot.ok_or_else(|| Failure::not_found(format!("there is no template or snapshot {name:?}")))?.id;
    let template = proto::Template { name: temporary_name.into(), snapshot, cached: true, ..Default::default() };
    Ok((client.put_template(template).await?, false))
}

fn pull_options(image: &str, login: Option<&RegistryLogin>) -> Result<BuildOptions> {
    let options = BuildOptions::registry_image(image);
    let Some(login) = login else { return Ok(options) };
    if login.r#type != "registry" {
        return Err(Failure::unsupported("a cloud's registry login; use a name and a password"));
    }
    let host =
        image.split_once('/').map(|(host, _)| host).filter(|host| host.contains(['.', ':']) || *host == "localhost");
    Ok(options.login(host.unwrap_or("docker.io"), &login.username, &login.password))
}

fn options(
    build: &Build,
    request: &BuildRequest,
    base: proto::Template,
    is_image: bool,
    context: &BuildContext,
) -> Result<BuildOptions> {
    let mut translator = steps::Translator::new(base.defaults.unwrap_or_default(), is_image);
    for (number, step) in (1..).zip(&request.steps) {
        let added = translator.add(number, step, context.archive(&step.files_hash));
        added.inspect_err(|failure| build.begin(number, &failure.message))?;
    }
    let (steps, template) = translator.finish(request.start_cmd.as_deref(), request.ready_cmd.as_deref());
    let (name, description) = (build.name.clone(), "built by an E2B client".into());
    let options = BuildOptions::steps(proto::BuildSteps { template: base.name, steps }, context.folder())
        .template(proto::Template { name, description, size: Some(build.size), ..template });
    Ok(if request.force == Some(true) { options.no_cache() } else { options })
}

fn log(build: &Build, progress: &proto::BuildProgress) {
    if !progress.step.is_empty() {
        // What follows the steps has no label.
        build.begin(steps::label(&progress.step).unwrap_or(steps::FINALIZE), &progress.step);
    }
    build.log(&String::from_utf8_lossy(&progress.output));
}
