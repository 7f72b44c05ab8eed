//! HTTP and WebSockets to one of a guest's own ports. Its server sees the host name that the caller used, as at E2B.

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, StatusCode},
    response::Response,
};
use sandtree_client::{ErrorReason, Sandbox};
use sandtree_proxy::{DaemonCredentials, Policy};

use super::TRAFFIC_TOKEN;
use crate::failure::{Failure, Result, unless};

struct E2bPolicy<'a>(&'a DaemonCredentials);

impl Policy for E2bPolicy<'_> {
    fn is_credential(&self, secret: &str) -> bool {
        // An access token is a sandbox's id, a dot and a token.
        self.0.contains(secret) || secret.split_once('.').is_some_and(|(_, token)| self.0.contains(token))
    }

    fn edit_request(&self, headers: &mut HeaderMap) {
        headers.remove(TRAFFIC_TOKEN);
    }
}

fn bad_gateway(why: impl ToString) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, why)
}

pub async fn forward(
    credentials: &DaemonCredentials,
    sandbox: &Sandbox,
    port: u16,
    request: Request,
) -> Result<Response> {
    let tunnel = unless(ErrorReason::PortClosed, sandbox.connect(port).await)?;
    let tunnel =
        tunnel.ok_or_else(|| bad_gateway(format!("the sandbox is running, but its port is not open: {port}")))?;
    match sandtree_proxy::forward(request, tunnel, &E2bPolicy(credentials)).await {
        Ok(response) => Ok(response.map(Body::new)),
        Err(error @ sandtree_proxy::Error::NoPath) => Err(Failure::invalid(error)),
        Err(error) => Err(bad_gateway(error)),
    }
}
