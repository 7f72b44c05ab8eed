//! One request, on a connection of its own, so that no response can be mistaken for another caller's.

use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper::{body::Bytes, client::conn::http1, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};

use crate::headers::{filter_request, filter_response, names_websocket, set};

/// The names and values of a response's headers together.
const MAX_HEAD_BYTES: usize = 64 << 10;
const UPGRADE: [(&str, &str); 2] = [("connection", "upgrade"), ("upgrade", "websocket")];

/// What differs between the proxy's users.
pub trait Policy {
    /// Whether it is a credential of the daemon's, which the guest must not see.
    fn is_credential(&self, secret: &str) -> bool;

    /// Runs after [`filter_request`].
    fn edit_request(&self, headers: &mut HeaderMap);

    /// Runs after [`filter_response`].
    fn edit_response(&self, _headers: &mut HeaderMap) {}

    /// Runs a task that carries a body or a WebSocket. Dropping it cuts that off.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(task);
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request has no path")]
    NoPath,
    #[error("the server in the sandbox gave no proper HTTP response: {0}")]
    Http(#[from] hyper::Error),
    #[error("the server in the sandbox sent over {MAX_HEAD_BYTES} bytes of headers")]
    HeadTooLarge,
    #[error("the server in the sandbox switched protocols unasked")]
    UnaskedUpgrade,
}

/// Sends the request over `guest` as HTTP/1.1. Of upgrades, only WebSockets pass. The connection to the guest ends when
/// the response, or the wait for it, is dropped.
pub async fn forward<B, S>(
    mut request: Request<B>,
    guest: S,
    policy: &impl Policy,
) -> Result<Response<UnsyncBoxBody<Bytes, hyper::Error>>, Error>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let caller = names_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
    let (head, body) = request.into_parts();
    let mut request = Request::new(body);
    *request.uri_mut() = head.uri.path_and_query().ok_or(Error::NoPath)?.clone().into();
    (*request.method_mut(), *request.headers_mut()) = (head.method, head.headers);
    let headers = request.headers_mut();
    filter_request(headers, |secret| policy.is_credential(secret));
    // HTTP/2 has it in the URI.
    if let Some(host) = head.uri.authority().filter(|_| !headers.contains_key(header::HOST)) {
        set(headers, [("host", host.as_str())]);
    }
    policy.edit_request(headers);
    match caller {
        Some(_) => set(headers, UPGRADE),
        None => set(headers, [("connection", "close")]),
    }

    // Some small servers know headers only as browsers write them.
    let handshake =
        http1::Builder::new().max_buf_size(2 * MAX_HEAD_BYTES).title_case_headers(true).handshake(TokioIo::new(guest));
    let (mut sender, connection) = handshake.await?;
    policy.spawn(async { drop(connection.with_upgrades().await) });
    let mut response = sender.send_request(request).await?;
    if response.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>() > MAX_HEAD_BYTES
    {
        return Err(Error::HeadTooLarge);
    }

    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches {
        let caller = caller.filter(|_| names_websocket(response.headers())).ok_or(Error::UnaskedUpgrade)?;
        policy.spawn(splice(caller, hyper::upgrade::on(&mut response)));
    }
    let (mut head, body) = response.into_parts();
    filter_response(&mut head.headers);
    policy.edit_response(&mut head.headers);
    if switches {
        set(&mut head.headers, UPGRADE);
    }
    // Trailers would pass by the filters.
    let mut response =
        Response::new(body.map_frame(|frame| Frame::data(frame.into_data().unwrap_or_default())).boxed_unsync());
    (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
    Ok(response)
}

async fn splice(caller: OnUpgrade, guest: OnUpgrade) {
    if let Ok((caller, guest)) = tokio::try_join!(caller, guest) {
        let _ = copy_bidirectional_with_sizes(&mut TokioIo::new(caller), &mut TokioIo::new(guest), 32 << 10, 32 << 10)
            .await;
    }
}
