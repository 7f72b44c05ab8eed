//! What every call passes: its token, its tenant, its rate, its role, and its deadline.

mod expiry;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use expiry::CallLimit;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header, request::Parts};
use sandtree_common::{Error, Result, bail};
use sandtree_node::{Caller, Deadline, Node, RequestContext, observe::CallAudit};
use sandtree_proto::v1;
use sandtree_store::Tenant;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, body::Body};
use tonic_types::{ErrorDetails, StatusExt};

use super::{
    methods::{self, METHODS, METRICS, Method, Scope},
    status::to_status,
};
use crate::auth::{Access, BUILDER, Connection, ERASER, Group, LocalUser};

const TENANT_HEADER: &str = "sandtree-tenant";

/// Has `serve` answer the request, or refuses it.
pub async fn pass<F: Future<Output = Response<Body>>>(
    access: &Access,
    node: &Arc<Node>,
    request: Request<Body>,
    serve: impl FnOnce(&Method, RequestContext, Request<Body>) -> F,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    let refuse = if head.uri.path() == METRICS { plain_refusal } else { Status::into_http };
    let (timeout, hung_up) = (timeout(&head.headers), CancellationToken::new());
    let _hang_up = hung_up.clone().drop_guard();
    // A little early, so that the caller hears why there was no room, and not only that time ran out.
    let until = timeout.and_then(|all| Instant::now().checked_add(all - (all / 10).min(Duration::from_secs(1))));
    let (method, context, expiry) = match check(access, node, &head, Deadline { until, hung_up }).await {
        Ok(admitted) => admitted,
        Err(status) => return refuse(status),
    };
    tokio::select! {
        biased;
        response = serve(method, context, Request::from_parts(head, expiry.request(body))) => response.map(|body| expiry.response(body)),
        error = expiry.clone().end() => refuse(to_status(error)),
        () = tokio::time::sleep(timeout.unwrap_or_default()), if timeout.is_some() => {
            refuse(Status::deadline_exceeded("the call's deadline passed"))
        }
    }
}

async fn check(
    access: &Access,
    node: &Arc<Node>,
    head: &Parts,
    deadline: Deadline,
) -> Result<(&'static Method, RequestContext, CallLimit), Status> {
    let audit = head.extensions.get::<CallAudit>().cloned().unwrap_or_default();
    let (caller, revoked) = identify(access, node, head, &audit).await.map_err(to_status)?;
    // Before the other refusals, so that they count too.
    if let Some(rate) = node.quota(&caller.tenant).requests_per_second {
        access.rates.count(&caller, rate).map_err(|wait| too_fast(&caller.tenant, rate.get(), wait))?;
    }
    let (path, expires) = (head.uri.path(), caller.expires);
    let context = named_tenant(&caller, &head.headers)
        .and_then(|tenant| RequestContext::new(node, Caller { tenant, ..caller }, deadline, audit));
    let (context, method) = (context.map_err(to_status)?, METHODS.get(path));
    context.audit.caller(context.caller().tenant.as_str(), &context.caller().subject);
    let method = method.ok_or_else(|| Status::unimplemented("the daemon has no such call"))?;
    authorize(context.caller(), path, method).map_err(to_status)?;
    // A token that revokes itself must hear that it has, and the operator's tenant is never deleted.
    let revoked = revoked.filter(|_| path != methods::REVOKE_TOKEN);
    let tenant_deleted = (context.caller().tenant != Tenant::default()).then(|| context.tenant_deleted().clone());
    Ok((method, context, CallLimit { revoked, tenant_deleted, expires }))
}

/// Who is calling and, if their token can be revoked, what tells of that.
async fn identify(
    access: &Access,
    node: &Arc<Node>,
    head: &Parts,
    audit: &CallAudit,
) -> Result<(Caller, Option<CancellationToken>)> {
    let (caller, revoked) = match head.extensions.get::<LocalUser>() {
        Some(user) if !head.headers.contains_key(header::AUTHORIZATION) => (user.caller().await?, None),
        _ => access.authenticate(&head.headers)?,
    };
    audit.caller(caller.tenant.as_str(), &caller.subject);
    caller.sandbox.iter().for_each(|id| audit.sandbox(id.as_str()));
    if let Some(connection) = head.extensions.get::<Connection>() {
        connection.authenticated(&Group::of(&caller))?;
    }
    // A stored token's tenant was made with it, but a JWT may be the first to name one.
    if revoked.is_none() {
        node.ensure_tenant(&caller.tenant).await?;
    }
    Ok((caller, revoked))
}

fn named_tenant(caller: &Caller, headers: &HeaderMap) -> Result<Tenant> {
    let Some(name) = headers.get(TENANT_HEADER).filter(|name| !name.is_empty()) else {
        return Ok(caller.tenant.clone());
    };
    let named = String::from_utf8_lossy(name.as_bytes()).parse()?;
    if named != caller.tenant && !caller.is_admin() {
        bail!(PermissionDenied, "the token is tenant {}'s, and only an admin can name another", caller.tenant);
    }
    Ok(named)
}

fn authorize(caller: &Caller, path: &str, &Method { least_role, scope, .. }: &Method) -> Result<()> {
    let name = path.rsplit('/').next().unwrap_or(path);
    if caller.role < least_role {
        bail!(PermissionDenied, "{name} needs the role {least_role}, and the token has {}", caller.role);
    }
    // The builder sees every tenant's logins, and is given their tokens.
    if (caller.subject == BUILDER) != matches!(path, methods::TAKE_BUILD | methods::TAKE_RECIPE) {
        bail!(PermissionDenied, "the builder's token takes builds, and no other token does");
    }
    if (caller.subject == ERASER) != (path == methods::WATCH_DELETIONS) {
        return Err(Error::denied("the eraser's token watches deletions, and no other token does"));
    }
    if let (Some(id), Scope::WholeTenant) = (&caller.sandbox, scope) {
        bail!(PermissionDenied, "{name} is not for a token that is limited to sandbox {id}");
    }
    Ok(())
}

fn too_fast(tenant: &Tenant, rate: u32, wait: Duration) -> Status {
    let mut details = ErrorDetails::with_error_info("RATE_LIMITED", v1::ERROR_DOMAIN, HashMap::new());
    details.set_retry_info(Some(wait));
    let message = format!("tenant {tenant} is past its quota of {rate} requests a second");
    Status::with_error_details(Code::ResourceExhausted, message, details)
}

/// For a client that speaks no gRPC.
fn plain_refusal(status: Status) -> Response<Body> {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::BAD_REQUEST,
    };
    let mut response = plain(code, status.message());
    response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    response
}

pub fn plain(code: StatusCode, text: &str) -> Response<Body> {
    let mut response = Response::new(Body::new(format!("{text}\n")));
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

/// gRPC writes it as up to eight digits and a unit.
fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}
