//! Builds. The daemon only passes messages between a caller and a builder.

mod builders;
mod recipes;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use builders::{Builder, Builders, ImageSettings};
use futures::{StreamExt, stream::BoxStream};
pub use recipes::{RecipeBuild, Recipes};
use sandtree_common::{Error, Reason, Result, bail, blocking, limits};
use sandtree_node::{RequestContext, Resource, Role};
use sandtree_proto::{
    builder::v1::{self as builder, order, report},
    v1,
    v1::build_template_response::Event,
};
use tokio::sync::mpsc;

use crate::auth::{Access, Grant};

/// For a builder to remove its sandboxes, once its caller has gone.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Builds {
    pub builders: Builders,
    pub recipes: Arc<Recipes>,
    pub settings: ImageSettings,
    pub denied_ranges: Vec<String>,
    /// The ids of the tokens that builders hold. Images that come with one are of our own packing.
    pub tokens: parking_lot::Mutex<std::collections::HashSet<String>>,
}

impl Builds {
    /// For a template that was not found: the build of its recipe, or else `missing`.
    pub fn build_recipe(&self, context: &RequestContext, name: &str, missing: Error) -> Result<RecipeBuild> {
        if missing.reason != Reason::TemplateNotFound || !v1::RECIPES.contains(&name) {
            return Err(missing);
        }
        if !self.settings.build_recipes {
            let message = format!("{missing}; the operator can build it with `sandtree up --recipe {name}`");
            return Err(Error { message, ..missing });
        }
        Ok(self.recipes.build(name, context.time_scale()))
    }

    /// Has a builder make what `spec` needs, with a token that lasts as long as that takes. Gives its last event.
    pub async fn build(
        &self,
        (context, access): (&RequestContext, Arc<Access>),
        spec: v1::BuildSpec,
        replies: BoxStream<'static, v1::SourceReply>,
        events: &mpsc::Sender<Result<Event>>,
    ) -> Result<Event> {
        let (caller, time_scale) = (context.caller().clone(), context.time_scale());
        let hung_up = || Error::new(Reason::WrongState, "the caller has given up");
        let waiting = async {
            let turn = context.take_turn(Resource::Builds, limits::WAIT).await?;
            self.builders.take(time_scale).await.map(|builder| (turn, builder))
        };
        let (_turn, mut builder) = tokio::select! {
            found = waiting => found?,
            () = events.closed() => return Err(hung_up()),
        };
        let (tenant, by_admin) = (&caller.tenant, caller.is_admin());
        let expires = Some(SystemTime::now() + limits::BUILD);
        let description = "for a build that is under way".into();
        let grant = Grant { tenant: tenant.clone(), role: Role::User, sandbox: None, description, expires };
        let (token, secret) = tokio::task::block_in_place(|| access.tokens.create(&caller, grant))?;
        context.audit.detail(format!("as {}", token.id));
        self.tokens.lock().insert(token.id.clone());
        let (registries, denied_ranges) = (self.settings.for_builder(), self.denied_ranges.clone());
        let (spec, tenant) = (Some(spec), tenant.to_string());
        let assignment = builder::Assignment { spec, tenant, token: secret, by_admin, registries, denied_ranges };
        let built = tokio::select! {
            built = relay(&mut builder, assignment, replies, events) => Ok(built),
            () = events.closed() => Err(hung_up()),
            () = tokio::time::sleep(limits::BUILD) => {
                Err(Error::new(Reason::BuildFailed, format!("a build takes at most {} s", limits::BUILD.as_secs())))
            }
        };
        if built.is_err() {
            let Builder { orders, reports } = &mut builder;
            let ended = async { while let Some(report::Kind::Response(_)) = reports.next().await {} };
            let cancelled = futures::future::join(orders.send(order(order::Kind::Cancel(true))), ended);
            let _ = tokio::time::timeout(time_scale.scale(CLEAN_UP_LIMIT), cancelled).await;
        }
        self.tokens.lock().remove(&token.id);
        // It is gone already if the caller's own token is.
        let _ = blocking(move || access.tokens.revoke(&caller, &token.id)).await;
        built?
    }
}

fn order(kind: order::Kind) -> builder::Order {
    builder::Order { kind: Some(kind) }
}

async fn relay(
    Builder { orders, reports }: &mut Builder,
    assignment: builder::Assignment,
    mut replies: BoxStream<'static, v1::SourceReply>,
    events: &mpsc::Sender<Result<Event>>,
) -> Result<Event> {
    // If the builder has gone, its reports say so.
    let to_builder = async {
        let _ = orders.send(order(order::Kind::Assignment(assignment))).await;
        while let Some(reply) = replies.next().await {
            let _ = orders.send(order(order::Kind::Reply(reply))).await;
        }
        let error = "the caller has stopped answering for its files".into();
        let _ = orders.send(order(order::Kind::Reply(v1::SourceReply { error, ..Default::default() }))).await;
        std::future::pending().await
    };
    let to_caller = async {
        loop {
            match reports.next().await {
                Some(report::Kind::Response(response)) => match response.event {
                    Some(event @ (Event::Progress(_) | Event::List(_) | Event::Read(_))) => {
                        drop(events.send(Ok(event)).await)
                    }
                    last => return last.ok_or_else(|| Error::internal("the builder sent an empty response")),
                },
                Some(report::Kind::Failure(failure)) => return Err(Error::new(failure.reason(), failure.message)),
                None => bail!(Internal, "the builder ended in the middle of the build"),
            }
        }
    };
    tokio::select! {
        built = to_caller => built,
        built = to_builder => built,
    }
}
