//! E2B's three servers on one port: the API, and in each sandbox "envd" and the code interpreter.
//! `docs/compatibility.md` lists the calls.

mod build;
mod code;
mod connect;
mod files;
mod filesystem;
mod grants;
mod login;
mod network;
mod processes;
mod proxy;
mod sandboxes;
mod snapshots;
mod templates;
mod uploads;
mod watches;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::{Request, State},
    http::{HeaderMap, StatusCode},
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use sandtree_client::{Client, ErrorReason, Sandbox};
use sandtree_proxy::DaemonCredentials;
use sandtree_service::tenants::Deletions;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tower::ServiceExt;

use crate::{
    caller::{self, header, unauthorized},
    failure::{self, Failure, Result},
    request::host,
    settings::E2bSettings,
};

const SWEEP_EVERY: Duration = Duration::from_secs(600);
const ENVD_PORT: u16 = 49983;
const CODE_PORT: u16 = 49999;
const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

pub struct Api {
    daemon: Client,
    credentials: DaemonCredentials,
    settings: E2bSettings,
    scheme: &'static str,
    grants: grants::Grants,
    watchers: watches::Watchers,
    builds: templates::Builds,
    uploads: uploads::Uploads,
}

type Shared = State<Arc<Api>>;
/// The sandbox that a call to envd or the code interpreter is for, with the caller's token.
type Target = Extension<Sandbox>;

impl Api {
    pub fn open(
        daemon: Client,
        credentials: DaemonCredentials,
        mut settings: E2bSettings,
        port: u16,
        tls: bool,
        folder: PathBuf,
    ) -> io::Result<Arc<Self>> {
        if settings.domain.as_deref() == Some("localhost") {
            settings.domain = Some(format!("localhost:{port}"));
        }
        let (grants, uploads) = (grants::Grants::open(folder.join("e2b-tokens"))?, uploads::Uploads::open(folder)?);
        let (scheme, watchers, builds) = (if tls { "https" } else { "http" }, Default::default(), Default::default());
        Ok(Arc::new(Self { daemon, credentials, settings, scheme, grants, watchers, builds, uploads }))
    }

    /// Forgets the tokens of sandboxes that have ended by themselves or with their tenants, and their watchers.
    pub async fn sweep_tokens(self: Arc<Self>, deletions: Deletions) {
        let mut deleted = deletions.changes();
        loop {
            let _ = tokio::time::timeout(SWEEP_EVERY, deleted.changed()).await;
            self.watchers.forget(&self.grants.sweep(&self.daemon).await);
        }
    }

    /// Forgets those tenants' builds, and removes their uploads.
    pub fn erase(&self, is_deleted: impl Fn(&str) -> bool) {
        self.builds.erase(&is_deleted);
        self.uploads.erase(&is_deleted);
    }

    /// The sandbox and the port that the request's headers or its host name ask for.
    fn destination(&self, request: &Request) -> Option<(String, u16)> {
        let by_name = || {
            let domain = self.settings.domain.as_deref()?.split(':').next()?;
            let host = host(request)?.split(':').next()?.to_ascii_lowercase();
            let (port, id) = host.strip_suffix(domain)?.strip_suffix('.')?.split_once('-')?;
            Some((id.to_owned(), port.parse().ok()?))
        };
        let by_headers = || {
            let (headers, token) = (request.headers(), header(request.headers(), ACCESS_TOKEN));
            let port = header(headers, "e2b-sandbox-port").map_or(Some(ENVD_PORT), |port| port.parse().ok())?;
            // Some clients name the sandbox in the API's `connect`, and not in the calls to envd that follow it.
            if port == ENVD_PORT && token.is_none() && headers.contains_key("x-api-key") {
                return None;
            }
            Some((header(headers, "e2b-sandbox-id").or_else(|| grants::sandbox(token?))?.to_owned(), port))
        };
        by_name().or_else(by_headers)
    }

    /// The access token opens everything. The traffic token opens the guest's own ports, and the calls on contexts.
    async fn authorize(&self, id: &str, port: u16, path: &str, headers: &HeaderMap) -> Result<Sandbox> {
        // A guest's own server may use that header too.
        let is_ours = |token: &&str| matches!(port, ENVD_PORT | CODE_PORT) || grants::secret(token, id).is_ok();
        let secret = match (header(headers, ACCESS_TOKEN).filter(is_ours), port) {
            (Some(token), _) => {
                let secret = grants::secret(token, id)?;
                // Before any body is read.
                if !self.grants.has(secret) {
                    self.daemon.with_token(secret)?.caller().await?;
                }
                secret.to_owned()
            }
            (None, CODE_PORT) if path.starts_with("/contexts") => {
                self.grants.for_traffic(id, header(headers, TRAFFIC_TOKEN), false)?
            }
            (None, ENVD_PORT | CODE_PORT) => return Err(unauthorized("this needs the sandbox's access token")),
            (None, _) => self.grants.for_traffic(id, header(headers, TRAFFIC_TOKEN), self.settings.domain.is_some())?,
        };
        Ok(self.daemon.with_token(&secret)?.sandbox(id))
    }
}

/// `others` shares the port with the API.
pub fn router(api: Arc<Api>, others: Router) -> Router {
    let with_api_key = Router::new()
        .merge(sandboxes::routes())
        .merge(snapshots::routes())
        .merge(templates::routes())
        .route("/sandboxes/{id}/network", put(network::update))
        .fallback(unsupported)
        .method_not_allowed_fallback(unsupported)
        .layer(middleware::from_fn(crate::json::limit))
        .layer(middleware::from_fn_with_state(api.daemon.clone(), caller::authenticate))
        .route("/uploads/{ticket}", put(uploads::receive))
        .layer(middleware::map_response(|response| failure::format_error(response, |failure| api_error(failure))));
    let signed = Router::new()
        .route("/files", files::routes())
        .route_layer(middleware::from_fn_with_state(api.clone(), files::check_signature));
    let signed = signed.layer(middleware::map_response(|response| failure::format_error(response, sandbox_error)));
    let control = with_api_key.merge(signed).with_state(api.clone()).merge(others);

    let envd = Router::new()
        .route("/health", get(health))
        .route("/files", files::routes())
        .route("/process.Process/{method}", post(processes::call))
        .route("/filesystem.Filesystem/{method}", post(filesystem::call));
    let [envd, code] = [envd, code::routes()].map(|routes| routes.fallback(unsupported).with_state(api.clone()));

    Router::new().fallback(async move |mut request: Request| {
        let is_signed = request.uri().path() == "/files" && !request.headers().contains_key(ACCESS_TOKEN);
        let Some((id, port)) = api.destination(&request).filter(|&(_, port)| !(is_signed && port == ENVD_PORT)) else {
            return control.oneshot(request).await.into_response();
        };
        let (path, headers) = (request.uri().path(), request.headers());
        let authorized = api.authorize(&id, port, path, headers).await;
        let response = match (authorized, port) {
            (Err(failure), _) => failure.into_response(),
            (Ok(sandbox), ENVD_PORT | CODE_PORT) => {
                request.extensions_mut().insert(sandbox);
                if port == ENVD_PORT { envd } else { code }.oneshot(request).await.into_response()
            }
            (Ok(sandbox), port) => match proxy::forward(&api.credentials, &sandbox, port, request).await {
                Ok(guests_own) => return guests_own,
                Err(failure) => failure.into_response(),
            },
        };
        failure::format_error(response, sandbox_error).await
    })
}

async fn unsupported(request: Request) -> Failure {
    Failure::unsupported(format_args!("E2B's {} {}", request.method(), request.uri().path()))
}

async fn health(Extension(sandbox): Target) -> Result<Response> {
    let info = sandbox.info().await?;
    use sandtree_client::proto::SandboxState::{Failed, Paused};
    let stays_paused = info.lifecycle.unwrap_or_default().no_wake && !info.paused_for_memory;
    if info.state() == Failed || info.state() == Paused && stays_paused {
        return Err(Failure { reason: ErrorReason::WrongState, ..Failure::invalid("it is not running") });
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn api_error(failure: &Failure) -> Value {
    json!({"code": failure.status.as_u16(), "message": failure.message})
}

/// The clients take a 502 with these words for a sandbox that has gone. Its token goes with it.
fn sandbox_error(failure: &mut Failure) -> Value {
    use ErrorReason::*;
    if matches!(failure.reason, SandboxNotFound | SandboxFailed | WrongState | Unauthenticated) {
        *failure =
            Failure::new(StatusCode::BAD_GATEWAY, format!("the sandbox was not found running ({})", failure.message));
    }
    json!({"code": connect::code(failure.status), "message": failure.message})
}

/// A body's other keys. Each asks for something that we would otherwise pass over in silence.
#[derive(Debug, Default, Deserialize)]
struct UnknownOptions(Map<String, Value>);

impl UnknownOptions {
    fn refuse(&self) -> Result<()> {
        let is_unset = |value: &Value| [Value::Null, json!({}), json!([]), json!("")].contains(value);
        match self.0.iter().find(|(_, value)| !is_unset(value)) {
            Some((key, _)) => Err(Failure::unsupported(format_args!("E2B's option {key}"))),
            None => Ok(()),
        }
    }
}

/// One page of `items`, which are in the order of their keys, and the header that leads to the next.
fn page(items: Vec<(String, Value)>, backwards: bool, limit: Option<usize>, after: Option<&str>) -> Result<Response> {
    let limit = limit.unwrap_or(100);
    if !(1..=1000).contains(&limit) {
        return Err(Failure::invalid("the limit must be from 1 to 1000"));
    }
    let mut items = items;
    items.sort_by(|a, b| if backwards { b.0.cmp(&a.0) } else { a.0.cmp(&b.0) });
    items.retain(|(key, _)| after.is_none_or(|after| if backwards { key[..] < *after } else { key[..] > *after }));
    let next = (items.len() > limit).then(|| [("x-next-token", items[limit - 1].0.clone())]);
    Ok((next, axum::Json(items.into_iter().take(limit).map(|(_, item)| item).collect::<Vec<_>>())).into_response())
}

fn page_key(time: Option<prost_types::Timestamp>, id: &str) -> String {
    let time = time.unwrap_or_default();
    format!("{:012}{:09}{id}", time.seconds, time.nanos)
}
