//! What every call passes: its token, its role, its tenant's rate, and its deadline.

mod methods;
#[cfg(test)]
mod tests;
mod until;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header, request::Parts};
pub use methods::METRICS;
use methods::Scope;
use sandtree_proto::v1::ERROR_DOMAIN;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, body::Body};
use tonic_types::{ErrorDetails, StatusExt};
use until::Life;

use crate::{
    access::{Access, BUILDER, Caller, LocalUser, Visitor},
    admission::Patience,
    error::Error,
    ops::CallNote,
};

const TENANT_HEADER: &str = "sandtree-tenant";

/// Has `serve` answer the request, with a [`Caller`] in its extensions, or refuses it.
pub async fn pass<F>(access: &Access, request: Request<Body>, serve: impl FnOnce(Request<Body>) -> F) -> Response<Body>
where
    F: Future<Output = Response<Body>>,
{
    if methods::is_open(request.uri().path()) {
        return serve(request).await;
    }
    let (mut head, body) = request.into_parts();
    let refuse = if head.uri.path() == METRICS { plain_refusal } else { Status::into_http };
    let (mut caller, life) = match check(access, &head).await {
        Ok(admitted) => admitted,
        Err(status) => return refuse(status),
    };
    let (timeout, hung_up) = (timeout(&head.headers), CancellationToken::new());
    let _hang_up = hung_up.clone().drop_guard();
    // A little early, so that the caller hears why there was no room, and not only that time ran out.
    let until = timeout.and_then(|all| Instant::now().checked_add(all - (all / 10).min(Duration::from_secs(1))));
    caller.patience = Patience { until, hung_up: Some(hung_up) };
    head.extensions.insert(caller);
    tokio::select! {
        biased;
        response = serve(Request::from_parts(head, life.request(body))) => response.map(|body| life.response(body)),
        error = life.clone().end() => refuse(error.into()),
        () = tokio::time::sleep(timeout.unwrap_or_default()), if timeout.is_some() => {
            refuse(Status::deadline_exceeded("the call's deadline passed"))
        }
    }
}

async fn check(access: &Access, head: &Parts) -> Result<(Caller, Life), Status> {
    let (mut caller, revoked) = match head.extensions.get::<LocalUser>() {
        Some(user) if !head.headers.contains_key(header::AUTHORIZATION) => (user.caller().await?, None),
        _ => access.authenticate(&head.headers)?,
    };
    let acted = act_in(&mut caller, &head.headers);
    if let Some(note) = head.extensions.get::<CallNote>() {
        note.caller(caller.tenant.as_str(), &caller.subject);
        caller.sandbox.iter().for_each(|id| note.sandbox(id.as_str()));
    }
    if let Some(visitor) = head.extensions.get::<Visitor>() {
        visitor.welcome_caller(&caller)?;
    }
    // Before the other refusals, so that they count too.
    access.spend(&caller).map_err(too_fast)?;
    acted?;

    let path = head.uri.path();
    let (least, scope) = methods::rule(path).ok_or_else(|| Status::unimplemented("the daemon has no such call"))?;
    let name = path.rsplit('/').next().unwrap_or(path);
    if caller.role < least {
        return Err(Error::denied(format!("{name} needs the role {least}, and the token has {}", caller.role)).into());
    }
    // The builder sees every tenant's logins, and is given their tokens.
    if (caller.subject == BUILDER) != matches!(path, methods::TAKE_BUILD | methods::TAKE_RECIPE) {
        return Err(Error::denied("the builder's token takes builds, and no other token does").into());
    }
    if let (Some(id), Scope::WholeTenant) = (&caller.sandbox, scope) {
        return Err(Error::denied(format!("{name} is not for a token that is limited to sandbox {id}")).into());
    }
    // A token that revokes itself must hear that it has.
    let life = Life { revoked: revoked.filter(|_| path != methods::REVOKE_TOKEN), expires: caller.expires };
    Ok((caller, life))
}

fn act_in(caller: &mut Caller, headers: &HeaderMap) -> Result<(), Error> {
    let Some(name) = headers.get(TENANT_HEADER).filter(|name| !name.is_empty()) else { return Ok(()) };
    let named = String::from_utf8_lossy(name.as_bytes()).parse()?;
    if named != caller.tenant && !caller.is_admin() {
        return Err(Error::denied(format!(
            "the token is tenant {}'s, and only an admin can name another",
            caller.tenant
        )));
    }
    caller.tenant = named;
    Ok(())
}

fn too_fast((error, wait): (Error, Duration)) -> Status {
    let mut details = ErrorDetails::with_error_info("RATE_LIMITED", ERROR_DOMAIN, HashMap::new());
    details.set_retry_info(Some(wait));
    Status::with_error_details(Code::ResourceExhausted, error.message, details)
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
