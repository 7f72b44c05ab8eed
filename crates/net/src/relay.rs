//! Passes HTTP/1 on request by request, so that each one's host is checked and gets the secrets.

use std::{convert::Infallible, mem, pin::pin, sync::Arc};

use bytes::Bytes;
use futures::{FutureExt, future::FusedFuture};
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{Either, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{self as client, SendRequest},
    server::conn::http1 as server,
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sandtree_proxy::RequestBody;
use tokio::time::timeout;

use crate::{
    Action, Egress,
    error::Denial,
    limits::{HEAD_BYTES, SETUP_TIMEOUT},
    rule::{Domain, Target},
    stream::{Stream, splice},
};

type Reply = Response<Either<Incoming, Full<Bytes>>>;

/// The one host that a connection's requests may ask for.
#[derive(Debug)]
pub struct Origin {
    pub egress: Arc<Egress>,
    pub target: Target,
    pub name: Domain,
    /// Whether the server has proved its name, and so may have secrets.
    pub secure: bool,
}

#[derive(Default)]
enum Upgrade {
    #[default]
    None,
    Asked,
    Agreed {
        guest: OnUpgrade,
        server: OnUpgrade,
    },
}

struct Relay {
    origin: Origin,
    server: tokio::sync::Mutex<SendRequest<RequestBody>>,
    upgrade: Mutex<Upgrade>,
}

impl Origin {
    fn check<B>(&self, request: &Request<B>) -> Result<(), &'static str> {
        let in_headers = request.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
        let mut hosts = in_headers.chain(request.uri().authority().map(|authority| authority.as_str()));
        if !hosts.all(|host| Domain::of_authority(host).as_ref() == Some(&self.name)) {
            return Err("the request names another host than its connection does");
        }
        if !request.headers().contains_key(header::HOST) {
            return Err("the request names no host");
        }
        let method = request.method().as_str().to_ascii_uppercase();
        match method.as_str() {
            "CONNECT" => Err("a tunnel could lead to any host"),
            "TRACE" | "TRACK" if self.secure => Err("the server would send it back, with the secrets"),
            _ => Ok(()),
        }
    }
}

fn error_reply(status: StatusCode, why: &str) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(format!("Sandtree did not send this request: {why}\n"))));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    reply
}

impl Relay {
    /// An error resets the guest's connection, as the server has done to ours.
    async fn pass(self: Arc<Self>, mut request: Request<RequestBody>) -> hyper::Result<Reply> {
        let Origin { egress, target, secure, .. } = &self.origin;
        if let Err(why) = self.origin.check(&request) {
            egress.deny(Action::Request, target, &Denial::refused(why));
            return Ok(error_reply(StatusCode::FORBIDDEN, why));
        }
        // In HTTP/2 the guest could name any host unseen. The server goes on in HTTP/1.
        let is_http_2 = |value: &HeaderValue| value.as_bytes().windows(2).any(|part| part.eq_ignore_ascii_case(b"h2"));
        if request.headers().get_all(header::UPGRADE).iter().any(is_http_2) {
            request.headers_mut().remove(header::UPGRADE);
        }
        if *secure {
            for (_, secret) in egress.secrets(target) {
                request.headers_mut().insert(secret.header.clone(), secret.value.clone());
            }
        }
        let guest = request.headers().contains_key(header::UPGRADE).then(|| upgrade::on(&mut request));
        *self.upgrade.lock() = if guest.is_some() { Upgrade::Asked } else { Upgrade::None };
        let mut server = self.server.lock().await;
        server.ready().await?;
        let mut reply = server.send_request(request).await?;
        *self.upgrade.lock() = match guest.filter(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS) {
            Some(guest) => Upgrade::Agreed { guest, server: upgrade::on(&mut reply) },
            None => Upgrade::None,
        };
        Ok(reply.map(Either::Left))
    }
}

fn guest_side() -> server::Builder {
    let mut builder = server::Builder::new();
    // Allowing a half-close would hide from us that the guest has given up on a silent server.
    builder.preserve_header_case(true).auto_date_header(false).half_close(false).max_buf_size(HEAD_BYTES);
    builder
}

/// It serves both sides in this one task, so that dropping it ends the whole connection.
pub async fn forward(origin: Origin, guest: impl Stream, server: impl Stream) {
    let handshake =
        client::Builder::new().preserve_header_case(true).max_buf_size(HEAD_BYTES).handshake(TokioIo::new(server));
    let Ok((sender, sending)) = handshake.await else { return };
    let relay = Arc::new(Relay { origin, server: sender.into(), upgrade: Mutex::default() });
    let shared = relay.clone();
    let service = service_fn(move |request| shared.clone().pass(RequestBody::wrap(request)));
    let mut serving = pin!(guest_side().serve_connection(TokioIo::new(guest), service).with_upgrades());
    let mut sending = pin!(sending.with_upgrades().fuse());
    let served = tokio::select! {
        served = &mut serving => served,
        _ = &mut sending => {
            // The server has hung up, unless it has switched protocols.
            if matches!(*relay.upgrade.lock(), Upgrade::None) {
                serving.as_mut().graceful_shutdown();
            }
            serving.await
        }
    };
    let upgrade = mem::take(&mut *relay.upgrade.lock());
    if let (Ok(()), Upgrade::Agreed { guest, server }) = (served, upgrade) {
        if !sending.is_terminated() {
            let _ = sending.await;
        }
        if let (Ok(guest), Ok(server)) = (guest.await, server.await) {
            splice(TokioIo::new(guest), TokioIo::new(server)).await;
        }
    }
}

/// Answers the guest's first request with why it goes nowhere.
pub async fn reply_with_error(guest: impl Stream, why: &str) {
    let why = why.to_owned();
    let service = service_fn(move |request| {
        drop(RequestBody::wrap(request));
        std::future::ready(Ok::<_, Infallible>(error_reply(StatusCode::BAD_GATEWAY, &why)))
    });
    let _ = timeout(SETUP_TIMEOUT, guest_side().serve_connection(TokioIo::new(guest), service)).await;
}
