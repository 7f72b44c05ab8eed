//! REST, for callers who only want to run a snippet.

mod model;
mod registry;
mod socket;
mod work;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::StatusCode,
    middleware,
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use sandtree_client::{Client, Role};
use serde::Deserialize;
use serde_json::json;
use utoipa::{
    IntoParams, IntoResponses, OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};

pub use self::registry::Registry;
use self::{
    model::{Accepted, Execution, Logs, Refusal, Run, Status},
    registry::Entry,
    work::Target,
};
use crate::{
    caller::{self, Caller},
    failure::{self, Failure, Result},
    request::refuse_query,
};

type Shared = State<Arc<Registry>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Sandtree's REST execution", description = "Runs code in microVMs. `/api/v1/execute/stream` is a WebSocket."),
    paths(run, interactive, status, logs, cancel),
    components(schemas(Refusal)),
    security(("token" = []))
)]
struct Document;

#[derive(IntoResponses)]
#[allow(dead_code, reason = "only the document has these")]
enum Refusals {
    /// The request is malformed, or past a limit.
    #[response(status = 400)]
    Invalid(Refusal),
    /// The token is missing or unknown.
    #[response(status = 401)]
    Unauthorized(Refusal),
    /// The token's role doesn't allow it.
    #[response(status = 403)]
    Forbidden(Refusal),
    /// There is no such execution or session.
    #[response(status = 404)]
    Missing(Refusal),
    /// The body is too large.
    #[response(status = 413)]
    TooLarge(Refusal),
    /// The body is not JSON.
    #[response(status = 415)]
    NotJson(Refusal),
    /// The tenant's queue is full.
    #[response(status = 429)]
    Full(Refusal),
    /// The daemon doesn't answer.
    #[response(status = 503)]
    Down(Refusal),
}

pub fn router(daemon: Client, registry: Arc<Registry>) -> Router {
    let mut document = Document::openapi();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let authenticate = || middleware::from_fn_with_state(daemon.clone(), caller::authenticate);
    Router::new()
        .route("/execute/status/{id}", get(status).route_layer(authenticate()))
        .route("/execute/logs/{id}", get(logs).route_layer(authenticate()))
        .route("/execute/cancel/{id}", delete(cancel).route_layer(authenticate()))
        .route("/execute/stream", get(socket::upgrade).route_layer(authenticate()))
        .route_layer(middleware::from_fn(refuse_query))
        .route("/execute/run", post(run).route_layer(authenticate()))
        .route("/execute/interactive", post(interactive).route_layer(authenticate()))
        .route_layer(middleware::from_fn(crate::json::limit))
        .route("/openapi.json", get(Json(document)))
        .fallback(async || Failure::not_found("there is no such route; /api/v1/openapi.json lists them"))
        .layer(middleware::map_response(|response| {
            failure::format_error(response, |failure| json!(Refusal { error: failure.message.clone() }))
        }))
        .with_state(registry)
}

/// The work goes on when the caller hangs up.
async fn submit(registry: &Arc<Registry>, caller: &Caller, run: Run, otherwise: Target) -> Result<Arc<Entry>> {
    caller.require(Role::User).and(run.check())?;
    let target = match &run.session_id {
        Some(id) => Target::Session(work::session(&caller.client, id).await?),
        None => otherwise,
    };
    let (entry, registry, caller) = (registry.add(&caller.tenant_key())?, registry.clone(), caller.clone());
    let own = entry.clone();
    tokio::spawn(async move {
        work::execute(&caller.client, &own, &run, target).await;
        registry.mark_ended(&caller.tenant_key(), own);
    });
    Ok(entry)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct WaitQuery {
    /// Answer with the result.
    wait: Option<bool>,
}

/// Run code in a fresh sandbox with no network.
#[utoipa::path(post, path = "/api/v1/execute/run", request_body = Run, params(WaitQuery), responses(
    (status = 200, body = Execution, description = "With `wait`, the result."),
    (status = 202, body = Accepted, description = "It is running, or waiting for its turn."),
    Refusals,
))]
async fn run(
    State(registry): Shared,
    caller: Caller,
    Query(WaitQuery { wait }): Query<WaitQuery>,
    Json(run): Json<Run>,
) -> Result<Response> {
    let entry = submit(&registry, &caller, run, Target::Fresh).await?;
    Ok(match wait.unwrap_or(false) {
        true => Json(entry.ended().await).into_response(),
        false => (StatusCode::ACCEPTED, Json(Accepted { execution_id: entry.id.clone(), status: Status::Running }))
            .into_response(),
    })
}

/// Run code in a lasting context, and wait for the result.
///
/// With no `session_id` it makes a session, which ends when it is cancelled or has been unused for 15 minutes.
#[utoipa::path(post, path = "/api/v1/execute/interactive", request_body = Run, responses((status = 200, body = Execution, description = "The result."), Refusals))]
async fn interactive(
    State(registry): Shared,
    caller: Caller,
    Query(WaitQuery { wait }): Query<WaitQuery>,
    Json(run): Json<Run>,
) -> Result<Json<Execution>> {
    if wait == Some(false) {
        return Err(Failure::invalid("this route always waits; send the `session_id` to /run, which need not"));
    }
    Ok(Json(submit(&registry, &caller, run, Target::NewSession).await?.ended().await))
}

/// An execution as it stands.
#[utoipa::path(get, path = "/api/v1/execute/status/{id}", params(("id" = String, Path)), responses((status = 200, body = Execution, description = "Its state."), Refusals))]
async fn status(State(registry): Shared, caller: Caller, Path(id): Path<String>) -> Result<Json<Execution>> {
    caller.require(Role::Viewer)?;
    Ok(Json(registry.find(&caller.tenant_key(), &id)?.current()))
}

/// What an execution has printed so far.
#[utoipa::path(get, path = "/api/v1/execute/logs/{id}", params(("id" = String, Path)), responses((status = 200, body = Logs, description = "Its output."), Refusals))]
async fn logs(registry: Shared, caller: Caller, id: Path<String>) -> Result<Json<Logs>> {
    let Execution { execution_id, status, stdout, stderr, .. } = status(registry, caller, id).await?.0;
    Ok(Json(Logs { execution_id, status, stdout, stderr }))
}

/// End an execution, or a session.
#[utoipa::path(delete, path = "/api/v1/execute/cancel/{id}", params(("id" = String, Path)), responses(
    (status = 200, body = Execution, description = "The execution has ended. One that had already keeps its status."),
    (status = 204, description = "The session has ended."),
    Refusals,
))]
async fn cancel(State(registry): Shared, caller: Caller, Path(id): Path<String>) -> Result<Response> {
    caller.require(Role::User)?;
    if id.starts_with("sb-") {
        work::session(&caller.client, &id).await?.delete().await?;
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let entry = registry.find(&caller.tenant_key(), &id)?;
    entry.cancel.cancel();
    Ok(Json(entry.ended().await).into_response())
}
