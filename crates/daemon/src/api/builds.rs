//! BuildService, and the builder's side of it.

use futures::StreamExt;
use sandtree_common::{Result, bail, limits};
use sandtree_net::Mode;
use sandtree_node::{Deadline, RequestContext};
use sandtree_proto::{
    builder::v1 as builder,
    v1::{
        self, build_spec::Source, build_template_request::Part, build_template_response::Event,
        prepare_template_response::Event as Prepared,
    },
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Call,
    handler::{Replies, Requests},
    network::{policy_from_wire, policy_to_wire},
    templates,
    upload::next_part,
};
use crate::builds::{Builder, Builders};

/// Messages on their way, in each direction.
const QUEUED: usize = 4;

/// Finds the mistakes that would otherwise show only after a long build, and narrows its network to the tenant's.
async fn prepare(context: &RequestContext, spec: &mut v1::BuildSpec) -> Result<()> {
    let template = templates::decode(spec.template.clone().unwrap_or_default())?;
    match &spec.source {
        None => bail!(InvalidArgument, "a build needs an image or a Dockerfile"),
        Some(Source::Dockerfile(text)) => limits::check_size("the Dockerfile", text.len(), limits::DOCKERFILE_BYTES)?,
        Some(Source::Image(name) | Source::LocalImage(name)) => {
            limits::check_text("the image's name", name, limits::PATH_BYTES)?
        }
        // The builder checks these before it does any work.
        Some(Source::Steps(_) | Source::Compose(_)) => {}
    }
    if !template.image.is_empty() || !template.snapshot.is_empty() || template.shared || template.options.warm_pool > 0
    {
        bail!(InvalidArgument, "a build's template has no image, snapshot, sharing or pool of its own");
    }
    limits::check_env(&spec.args, limits::DEFAULT_ENV_BYTES)?;
    let asked = policy_from_wire(spec.network.clone().unwrap_or_default())?;
    context.check_network(&asked, &[])?;
    // Its sandboxes get no more in any case, but the builder must know what its steps ran with. To the builder, a
    // policy of none says that the steps are meant to do without a network.
    let left = context.narrow_network(asked.clone());
    let is_taken_away = left.mode() == Mode::None && asked.mode() != left.mode();
    spec.network = (spec.network.is_some() && !is_taken_away).then(|| policy_to_wire(&left));
    context.check_template(&template)?;
    if !template.name.is_empty() {
        context.template_to_replace(&template.name).await?;
    }
    Ok(())
}

pub async fn build_template(
    Call { api, mut context }: Call,
    mut requests: Requests<v1::BuildTemplateRequest>,
) -> Result<Replies<v1::BuildTemplateResponse>> {
    let Some(Part::Spec(mut spec)) = next_part(&mut requests).await?.part else {
        bail!(InvalidArgument, "a build's first message is its `spec`");
    };
    prepare(&context, &mut spec).await?;
    // The gate's ends when this returns.
    context.deadline = Deadline::default();
    let (name, (events, stream)) = (spec.template.clone().unwrap_or_default().name, mpsc::channel(QUEUED));
    let replies =
        requests.map_while(|request| if let Some(Part::Reply(reply)) = request.part { Some(reply) } else { None });
    tokio::spawn(async move {
        let put = async {
            let mut built = match api.builds.build((&context, api.access.clone()), spec, replies, &events).await? {
                Event::Template(built) => templates::decode(built)?,
                other => return Ok(other),
            };
            if !name.is_empty() {
                let step = format!("Preparing the template {name}");
                let _ = events.send(Ok(Event::Progress(v1::BuildProgress { step, ..Default::default() }))).await;
                built.name = name;
            }
            let old = context.template_to_replace(&built.name).await?;
            (built.shared, built.options.warm_pool) =
                old.map_or((false, 0), |old| (old.template.shared, old.options.warm_pool));
            Ok(Event::Template(templates::encode(context.put_template(built).await?)))
        };
        let _ = events.send(put.await).await;
    });
    Ok(Replies::new(ReceiverStream::new(stream)).map(|event| v1::BuildTemplateResponse { event: Some(event) }))
}

pub async fn prepare_template(
    Call { api, context }: Call,
    request: v1::PrepareTemplateRequest,
) -> Result<Replies<v1::PrepareTemplateResponse>> {
    let missing = context.get_template(&request.name).await.err();
    let build = missing.map(|missing| api.builds.build_recipe(&context, &request.name, missing)).transpose()?;
    let events = Replies::unfold(Some((context, request.name, build)), |state| async move {
        let Some((context, name, mut build)) = state else { return Ok(None) };
        if let Some(running) = &mut build
            && let Some(progress) = running.next().await?
        {
            return Ok(Some((Prepared::Progress(progress), Some((context, name, build)))));
        }
        Ok(Some((Prepared::Template(templates::encode(context.get_template(&name).await?)), None)))
    });
    Ok(events.map(|event| v1::PrepareTemplateResponse { event: Some(event) }))
}

pub async fn take_build(call: Call, reports: Requests<builder::Report>) -> Result<Replies<builder::Order>> {
    Ok(add_builder(&call.api.builds.builders, reports))
}

pub async fn take_recipe(call: Call, reports: Requests<builder::Report>) -> Result<Replies<builder::Order>> {
    Ok(add_builder(&call.api.builds.recipes.builders, reports))
}

fn add_builder(builders: &Builders, reports: Requests<builder::Report>) -> Replies<builder::Order> {
    let (orders, stream) = mpsc::channel(QUEUED);
    builders.add(Builder { orders, reports: reports.map_while(|report| report.kind) });
    Replies::new(ReceiverStream::new(stream).map(Ok))
}
