//! BuildService, and the builder's side of it. The daemon only passes messages between the two, and puts the result.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::StreamExt;
use sandtree_proto::{
    builder::v1::{self as builder, builder_service_server::BuilderService, order, report},
    v1::{
        self, build_service_server::BuildService, build_spec::Source, build_template_request::Part,
        build_template_response::Event, prepare_template_response::Event as Prepared,
    },
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Call, Replies, Reply, replies, upload::next_part};
use crate::{
    access::{Access, Role, tokens::Grant},
    admission::Patience,
    builders::{Builder, Builders},
    error::{Error, Reason, Result, blocking},
    limits, network,
    recipes::Watcher,
    sandboxes::Slots,
};

/// Messages on their way, in each direction.
const QUEUED: usize = 4;
/// For a builder to remove its sandboxes, once its caller has gone.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(30);

type Responses = mpsc::Sender<std::result::Result<v1::BuildTemplateResponse, Status>>;

#[derive(Clone)]
pub struct BuildApi {
    api: Api,
    access: Arc<Access>,
    builders: Arc<Builders>,
    slots: Arc<Slots>,
}

impl BuildApi {
    pub(super) fn new(api: Api, access: Arc<Access>) -> Self {
        Self {
            api,
            access,
            builders: Arc::default(),
            slots: Arc::new(Slots::new(limits::BUILDS, "builds are under way")),
        }
    }

    /// Has a builder make what the template needs, with a token that lasts as long as that takes.
    async fn build(
        &self,
        call: &Call,
        mut spec: v1::BuildSpec,
        requests: Streaming<v1::BuildTemplateRequest>,
        responses: &Responses,
    ) -> Result<v1::Template> {
        let tenant = &call.caller.tenant;
        // Its sandboxes get no more in any case, but the builder must know what its steps ran with.
        if let Some(asked) = spec.network.take() {
            let asked = network::policy_from_wire(asked)?;
            let left = call.engine.networks.ceiling(tenant).narrow(asked.clone());
            // To the builder, a policy of none says that the steps are meant to do without a network.
            let is_taken_away = left.mode() == sandtree_net::Mode::None && asked.mode() != left.mode();
            spec.network = (!is_taken_away).then(|| network::policy_to_wire(&left));
        }
        let waiting = async {
            let slot = self.slots.take(tenant, tokio::time::sleep(limits::WAIT)).await?;
            Ok::<_, Error>((slot, self.builders.take(call.engine.pace).await?))
        };
        let (_slot, mut builder) = tokio::select! {
            found = waiting => found?,
            () = responses.closed() => return Err(hung_up()),
        };
        let grant = Grant {
            tenant: tenant.clone(),
            role: Role::User,
            sandbox: None,
            description: "for a build that is under way".into(),
            expires: Some(SystemTime::now() + limits::BUILD),
        };
        let (access, caller) = (self.access.clone(), call.caller.clone());
        let (token, secret) = blocking(move || access.tokens.create(&caller, grant)).await?;
        call.note.detail(format!("as {}", token.id));
        let assignment = builder::Assignment {
            spec: Some(spec),
            tenant: tenant.to_string(),
            token: secret,
            by_admin: call.caller.is_admin(),
            registries: call.engine.settings.images.for_builder(),
            denied_ranges: call.engine.settings.network.deny_ranges.iter().map(ToString::to_string).collect(),
        };
        let built = tokio::select! {
            built = relay(&mut builder, assignment, requests, responses) => Ok(built),
            () = responses.closed() => Err(hung_up()),
            () = tokio::time::sleep(limits::BUILD) => {
                Err(Error::new(Reason::BuildFailed, format!("a build takes at most {} s", limits::BUILD.as_secs())))
            }
        };
        if built.is_err() {
            let _ = timeout(call.engine.pace.scale(CLEAN_UP_LIMIT), cancel(builder)).await;
        }
        let (access, caller) = (self.access.clone(), call.caller.clone());
        // It is gone already if the caller's own token is.
        let _ = blocking(move || access.tokens.revoke(&caller, &token.id)).await;
        built?
    }
}

fn hung_up() -> Error {
    Error::new(Reason::WrongState, "the caller has given up")
}

fn order(kind: order::Kind) -> builder::Order {
    builder::Order { kind: Some(kind) }
}

async fn relay(
    Builder { orders, reports }: &mut Builder,
    assignment: builder::Assignment,
    mut requests: Streaming<v1::BuildTemplateRequest>,
    responses: &Responses,
) -> Result<v1::Template> {
    // If the builder has gone, its reports say so.
    let inwards = async {
        let _ = orders.send(order(order::Kind::Assignment(assignment))).await;
        while let Ok(Some(v1::BuildTemplateRequest { part: Some(Part::Reply(reply)) })) = requests.message().await {
            let _ = orders.send(order(order::Kind::Reply(reply))).await;
        }
        let error = "the caller has stopped answering for its files".into();
        let _ = orders.send(order(order::Kind::Reply(v1::SourceReply { error, ..Default::default() }))).await;
        std::future::pending().await
    };
    let outwards = async {
        loop {
            match reports.message().await.ok().flatten().and_then(|report| report.kind) {
                Some(report::Kind::Response(v1::BuildTemplateResponse { event: Some(Event::Template(built)) })) => {
                    return Ok(built);
                }
                Some(report::Kind::Response(response)) => drop(responses.send(Ok(response)).await),
                Some(report::Kind::Failure(failure)) => return Err(Error::new(failure.reason(), failure.message)),
                None => return Err(Error::internal("the builder ended in the middle of the build")),
            }
        }
    };
    tokio::select! {
        built = outwards => built,
        built = inwards => built,
    }
}

async fn cancel(Builder { orders, mut reports }: Builder) {
    let ended = async {
        while let Ok(Some(builder::Report { kind: Some(report::Kind::Response(_)) })) = reports.message().await {}
    };
    let _ = tokio::join!(orders.send(order(order::Kind::Cancel(true))), ended);
}

impl Call {
    /// For a template that was not found: the build of its recipe, or else `missing`.
    pub(super) fn build_recipe(&self, name: &str, missing: Error) -> Result<Watcher> {
        if missing.reason != Reason::TemplateNotFound || !v1::RECIPES.contains(&name) {
            return Err(missing);
        }
        if !self.engine.settings.images.build_recipes {
            let message = format!("{missing}; the operator can build it with `sandtree up --recipe {name}`");
            return Err(Error { message, ..missing });
        }
        Ok(self.recipes.build(name, self.engine.pace))
    }

    /// Finds the mistakes that would otherwise show only after a long build.
    async fn check_spec(&self, spec: &v1::BuildSpec) -> Result<()> {
        let wish = spec.template.clone().unwrap_or_default();
        match &spec.source {
            None => return Err(Error::invalid("a build needs an image or a Dockerfile")),
            Some(Source::Dockerfile(text)) => {
                limits::check_size("the Dockerfile", text.len(), limits::DOCKERFILE_BYTES)?
            }
            Some(Source::Image(name) | Source::LocalImage(name)) => {
                limits::check_text("the image's name", name, limits::PATH_BYTES)?;
            }
        }
        if !wish.image_digests.is_empty() || !wish.snapshot.is_empty() || wish.shared || wish.warm_pool > 0 {
            return Err(Error::invalid("a build's template has no image, snapshot, sharing or pool of its own"));
        }
        limits::check_env(&spec.args, limits::DEFAULT_ENV_BYTES)?;
        self.network_policy(spec.network.clone().unwrap_or_default(), &Default::default())?;
        self.check_wish(&wish)?;
        if !wish.name.is_empty() {
            self.note.target(&wish.name);
            self.replaced(&wish.name.parse()?).await?;
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl BuildService for BuildApi {
    type BuildTemplateStream = Replies<v1::BuildTemplateResponse>;

    async fn build_template(
        &self,
        request: Request<Streaming<v1::BuildTemplateRequest>>,
    ) -> Reply<Self::BuildTemplateStream> {
        let (mut call, mut requests) = self.api.call(request)?;
        let Some(Part::Spec(spec)) = next_part(&mut requests).await?.part else {
            return Err(Error::invalid("a build's first message is its `spec`").into());
        };
        call.check_spec(&spec).await?;
        // The gate's ends when this returns.
        call.caller.patience = Patience::default();
        let (this, (responses, stream)) = (self.clone(), mpsc::channel(QUEUED));
        let name = spec.template.as_ref().map(|wish| wish.name.clone()).unwrap_or_default();
        tokio::spawn(async move {
            let put = async {
                let mut built = this.build(&call, spec, requests, &responses).await?;
                if !name.is_empty() {
                    let step = format!("Preparing the template {name}");
                    let event = Some(Event::Progress(v1::BuildProgress { step, ..Default::default() }));
                    let _ = responses.send(Ok(v1::BuildTemplateResponse { event })).await;
                    built.name = name;
                }
                let old = call.replaced(&built.name.parse()?).await?.unwrap_or_default();
                call.put(v1::Template { shared: old.shared, warm_pool: old.warm_pool, ..built }).await
            };
            let last = put.await.map(|template| v1::BuildTemplateResponse { event: Some(Event::Template(template)) });
            let _ = responses.send(last.map_err(Status::from)).await;
        });
        Ok(Response::new(ReceiverStream::new(stream).boxed()))
    }

    type PrepareTemplateStream = Replies<v1::PrepareTemplateResponse>;

    async fn prepare_template(
        &self,
        request: Request<v1::PrepareTemplateRequest>,
    ) -> Reply<Self::PrepareTemplateStream> {
        let (call, v1::PrepareTemplateRequest { name }) = self.api.call(request)?;
        let build = call.template(&name).await.err().map(|missing| call.build_recipe(&name, missing)).transpose()?;
        Ok(Response::new(replies(Some((call, name, build)), |state| async move {
            let Some((call, name, mut build)) = state else { return Ok(None) };
            let news = match &mut build {
                Some(build) => build.next().await?,
                None => None,
            };
            let (event, state) = match news {
                Some(news) => (Prepared::Progress(news), Some((call, name, build))),
                None => (Prepared::Template(call.template(&name).await?), None),
            };
            Ok(Some((v1::PrepareTemplateResponse { event: Some(event) }, state)))
        })))
    }
}

#[tonic::async_trait]
impl BuilderService for BuildApi {
    type TakeBuildStream = Replies<builder::Order>;

    async fn take_build(&self, request: Request<Streaming<builder::Report>>) -> Reply<Self::TakeBuildStream> {
        Ok(enlist(&self.builders, self.api.call(request)?.1))
    }

    type TakeRecipeStream = Replies<builder::Order>;

    async fn take_recipe(&self, request: Request<Streaming<builder::Report>>) -> Reply<Self::TakeRecipeStream> {
        Ok(enlist(&self.api.recipes.builders, self.api.call(request)?.1))
    }
}

fn enlist(builders: &Builders, reports: Streaming<builder::Report>) -> Response<Replies<builder::Order>> {
    let (orders, stream) = mpsc::channel(QUEUED);
    builders.add(Builder { orders, reports });
    Response::new(ReceiverStream::new(stream).map(Ok).boxed())
}
