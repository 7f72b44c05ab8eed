//! One request of a preview, on a connection of its own, so that no response can be mistaken for another visitor's.

use std::{
    io,
    time::{Duration, SystemTime},
};

use futures::TryFutureExt;
use http::{Request, Response, StatusCode};
use hyper::{client::conn::http1, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout_at};
use tonic::body::Body;

use super::{
    Visit,
    headers::{names_websocket, set},
};
use crate::{
    error::{Error, Reason, Result},
    ports::{Pipe, Tunnel},
};

/// The names and values of a response's headers together.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Until they have come. A long poll takes less.
const HEAD_LIMIT: Duration = Duration::from_secs(300);
const UPGRADE: [(&str, &str); 2] = [("connection", "upgrade"), ("upgrade", "websocket")];

/// All that it starts ends when the ticket expires or is revoked.
pub async fn relay(
    visit: &Visit,
    mut request: Request<Body>,
    tunnel: Tunnel,
    is_credential: impl Fn(&str) -> bool,
) -> Result<Response<Body>> {
    let expiry = Instant::now() + visit.ticket.expires.duration_since(SystemTime::now()).unwrap_or_default();
    let visitor = names_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
    let (head, body) = request.into_parts();
    let mut request = Request::new(body);
    *request.uri_mut() = visit.target(&head.uri).ok_or_else(|| Error::invalid("the request has no path"))?;
    (*request.method_mut(), *request.headers_mut()) = (head.method, head.headers);
    visit.inward(request.headers_mut(), is_credential);
    match visitor {
        Some(_) => set(request.headers_mut(), UPGRADE),
        None => set(request.headers_mut(), [("connection", "close")]),
    }

    let pipe = TokioIo::new(Pipe::from(tunnel));
    // Some small servers know headers only as browsers write them.
    let handshake = http1::Builder::new().max_buf_size(2 * MAX_HEAD_BYTES).title_case_headers(true).handshake(pipe);
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    // It also ends when the response, or the wait for it, is dropped.
    tokio::spawn(visit.revoked.clone().run_until_cancelled_owned(timeout_at(expiry, connection.with_upgrades())));
    let late = |_| Error::new(Reason::GuestUnresponsive, "the server in the sandbox did not answer in time");
    let response = timeout_at(Instant::now() + HEAD_LIMIT, sender.send_request(request)).await.map_err(late)?;
    let mut response = response.map_err(broken)?;
    if response.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>() > MAX_HEAD_BYTES
    {
        let message = format!("the server in the sandbox sent over {MAX_HEAD_BYTES} bytes of headers");
        return Err(Error::new(Reason::ConnectionLost, message));
    }

    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches {
        let unasked = || Error::new(Reason::ConnectionLost, "the server in the sandbox switched protocols unasked");
        let visitor = visitor.filter(|_| names_websocket(response.headers())).ok_or_else(unasked)?;
        let spliced = timeout_at(expiry, splice(visitor, hyper::upgrade::on(&mut response)));
        tokio::spawn(visit.revoked.clone().run_until_cancelled_owned(spliced));
    }
    let (mut head, body) = response.into_parts();
    visit.outward(&mut head.headers);
    if switches {
        set(&mut head.headers, UPGRADE);
    }
    // Trailers would pass by the rules for headers.
    let body =
        http_body_util::BodyExt::map_frame(body, |frame| http_body::Frame::data(frame.into_data().unwrap_or_default()));
    let mut response = Response::new(Body::new(body));
    (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
    Ok(response)
}

async fn splice(visitor: OnUpgrade, server: OnUpgrade) -> io::Result<()> {
    let (mut visitor, mut server) =
        tokio::try_join!(visitor.map_ok(TokioIo::new), server.map_ok(TokioIo::new)).map_err(io::Error::other)?;
    tokio::io::copy_bidirectional_with_sizes(&mut visitor, &mut server, 32 << 10, 32 << 10).await.map(drop)
}

fn broken(error: hyper::Error) -> Error {
    let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<io::Error>()?.get_ref());
    cause.and_then(|cause| cause.downcast_ref::<Error>()).cloned().unwrap_or_else(|| {
        Error::new(Reason::ConnectionLost, format!("the server in the sandbox gave no proper HTTP response: {error}"))
    })
}
