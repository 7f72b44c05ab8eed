//! Turns a request's token into a client.

use axum::{
    extract::{FromRequestParts, Request, State},
    http::{HeaderMap, StatusCode, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sandtree_client::{Client, Role, proto};
use sandtree_proxy::{E2B_KEY_PREFIX, TOKEN_PREFIX};

use crate::{
    failure::{Failure, Result},
    tenants,
};

/// A caller whose token the daemon has accepted. Routes behind [`authenticate`] can extract it.
#[derive(Debug, Clone)]
pub struct Caller {
    pub client: Client,
    pub who: proto::GetCallerResponse,
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// A token in the form that E2B's clients accept: some refuse any key but `e2b_` and hex digits.
pub fn e2b_key(token: &str) -> String {
    change_prefix(token, TOKEN_PREFIX, E2B_KEY_PREFIX)
}

fn change_prefix(text: &str, old: &str, new: &str) -> String {
    text.strip_prefix(old).map_or_else(|| text.into(), |rest| format!("{new}{rest}"))
}

/// A layer that refuses a request with no good token before its body is read.
pub async fn authenticate(State(daemon): State<Client>, mut request: Request, next: Next) -> Response {
    match identify(&daemon, request.headers()).await {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(failure) if failure.status == StatusCode::UNAUTHORIZED => {
            ([(header::WWW_AUTHENTICATE, "Bearer")], failure).into_response()
        }
        Err(failure) => failure.into_response(),
    }
}

async fn identify(daemon: &Client, headers: &HeaderMap) -> Result<Caller> {
    let bearer = header(headers, "authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    let token = header(headers, "x-api-key").or(bearer).map(str::trim).filter(|token| !token.is_empty());
    let client = token.and_then(|token| daemon.with_token(&change_prefix(token, E2B_KEY_PREFIX, TOKEN_PREFIX)).ok());
    let client =
        client.ok_or_else(|| unauthorized("send a token as `Authorization: Bearer TOKEN` or as `X-API-Key`"))?;
    Ok(Caller { who: client.caller().await?, client })
}

pub fn unauthorized(message: &str) -> Failure {
    Failure::new(StatusCode::UNAUTHORIZED, message)
}

impl Caller {
    /// See [`tenants::key`].
    pub fn tenant_key(&self) -> String {
        tenants::key(&self.who.tenant, self.who.tenant_generation)
    }

    /// For what a service holds itself, where no call to the daemon would refuse.
    pub fn require(&self, least: Role) -> Result<()> {
        if self.who.role() < least || !self.who.sandbox_id.is_empty() {
            let role = if least == Role::Viewer { "viewer" } else { "user" };
            return Err(Failure::new(
                StatusCode::FORBIDDEN,
                format!("this needs a {role}'s token for the whole tenant"),
            ));
        }
        Ok(())
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(|| unauthorized("this route takes no token"))
    }
}
