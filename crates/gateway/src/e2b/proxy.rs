//! HTTP and WebSockets to one of a guest's own ports.

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, Uri, Version, header},
    response::Response,
};
use hyper_util::rt::TokioIo;
use sandtree_client::{ErrorReason, Sandbox};

use crate::failure::{Failure, Result, unless};

fn bad_gateway(why: impl ToString) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, why)
}

pub async fn forward(sandbox: &Sandbox, port: u16, mut request: Request) -> Result<Response> {
    let tunnel = unless(ErrorReason::PortClosed, sandbox.connect(port).await)?;
    let tunnel =
        tunnel.ok_or_else(|| bad_gateway(format!("the sandbox is running, but its port is not open: {port}")))?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(tunnel)).await.map_err(bad_gateway)?;
    tokio::spawn(connection.with_upgrades());

    if let Some(host) = super::host(&request).and_then(|host| HeaderValue::from_str(host).ok()) {
        request.headers_mut().insert(header::HOST, host);
    }
    request.headers_mut().remove(super::TRAFFIC_TOKEN);
    let access = crate::caller::header(request.headers(), super::ACCESS_TOKEN);
    if access.is_some_and(|token| super::grants::secret(token, sandbox.id()).is_ok()) {
        request.headers_mut().remove(super::ACCESS_TOKEN);
    }
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let callers_side = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(bad_gateway)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let guests_side = hyper::upgrade::on(&mut response);
        tokio::spawn(async {
            if let Ok((caller, guest)) = tokio::try_join!(callers_side, guests_side) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(guest)).await;
            }
        });
    }
    Ok(response.map(Body::new))
}
