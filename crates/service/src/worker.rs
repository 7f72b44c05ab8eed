//! Passes the front's requests to a worker: a process that holds what the front must not, and has no port.
//!
//! They go as HTTP/2, in which a worker can refuse a request without reading its body, and the refusal still arrives.
//! Each has a connection of its own, so a caller who doesn't read holds up no other.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use axum::{
    Json, Router,
    body::Body,
    extract::Request,
    http::{StatusCode, Uri, uri::Scheme},
    response::{IntoResponse, Response},
};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tokio::{
    net::UnixStream,
    time::{Instant, sleep},
};

use crate::{limits::WORKER_WAIT, request::host};

/// Sends every request to the worker that serves `socket`. The worker checks the caller's token itself, and finds in
/// the request's URI the scheme and the host that the caller used.
pub fn router(name: &'static str, socket: PathBuf, has_tls: bool) -> Router {
    Router::new().fallback(async move |mut request: Request| {
        if let Some(uri) = absolute_uri(&request, if has_tls { Scheme::HTTPS } else { Scheme::HTTP }) {
            *request.uri_mut() = uri;
        }
        forward(&socket, request).await.unwrap_or_else(|error| {
            let error = format!("the {name} does not answer ({error}); see Sandtree's logs");
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "error": error }))).into_response()
        })
    })
}

fn absolute_uri(request: &Request, scheme: Scheme) -> Option<Uri> {
    let path = request.uri().path_and_query()?.clone();
    Uri::builder().scheme(scheme).authority(host(request)?).path_and_query(path).build().ok()
}

async fn forward(socket: &Path, request: Request) -> io::Result<Response> {
    let stream = TokioIo::new(connect(socket).await?);
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await.map_err(io::Error::other)?.map(Body::new))
}

async fn connect(socket: &Path) -> io::Result<UnixStream> {
    let deadline = Instant::now() + WORKER_WAIT;
    loop {
        match UnixStream::connect(socket).await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(100)).await,
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::{body::to_bytes, routing::any};
    use futures::{StreamExt, stream};
    use tempfile::TempDir;
    use tokio::{net::UnixListener, sync::mpsc};
    use tower::ServiceExt;

    use super::*;
    use crate::server::serve_unix;

    fn front(worker: Router) -> (Router, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        tokio::spawn(serve_unix(UnixListener::bind(&socket).unwrap(), worker));
        (router("agent", socket, true), folder)
    }

    async fn call(front: &Router, request: Request) -> (StatusCode, String) {
        let (head, body) = front.clone().oneshot(request).await.unwrap().into_parts();
        (head.status, String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap())
    }

    #[tokio::test]
    async fn a_worker_sees_the_url_that_the_caller_used() {
        let (front, _folder) = front(Router::new().fallback(async |uri: Uri, body: String| format!("{uri} {body}")));
        let request = Request::post("/a?b").header("host", "box.test:7422").body("text".into()).unwrap();
        assert_eq!(call(&front, request).await.1, "https://box.test:7422/a?b text");
        assert_eq!(call(&front, Request::post("/a").body("no host".into()).unwrap()).await.1, "/a no host");
    }

    #[tokio::test]
    async fn a_refusal_arrives_while_the_body_is_still_being_sent() {
        let (front, _folder) = front(Router::new().fallback((StatusCode::PAYLOAD_TOO_LARGE, "too large")));
        let endless = Body::from_stream(stream::repeat_with(|| io::Result::Ok(vec![0; 1 << 16])));
        let answer = call(&front, Request::post("/").body(endless).unwrap()).await;
        assert_eq!(answer, (StatusCode::PAYLOAD_TOO_LARGE, "too large".into()));
    }

    #[tokio::test]
    async fn a_caller_who_hangs_up_leaves_no_body_that_looks_whole() {
        let (sender, mut bodies) = mpsc::unbounded_channel();
        let keep_body = async move |body: Body| {
            sender.send(body).unwrap();
            std::future::pending::<()>().await;
        };
        let (front, _folder) = front(Router::new().route("/", any(keep_body)));
        let half = Body::from_stream(stream::iter([io::Result::Ok("half")]).chain(stream::pending()));
        let caller = tokio::spawn(front.oneshot(Request::post("/").body(half).unwrap()));
        let body = bodies.recv().await.unwrap();
        caller.abort();
        let read = tokio::time::timeout(Duration::from_secs(60), to_bytes(body, usize::MAX)).await;
        assert!(read.unwrap().is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_waits_for_its_worker_and_then_fails() {
        let (folder, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let (status, text) = call(&router("agent", folder.path().join("absent"), false), Request::default()).await;
        assert_eq!((status, text.contains("the agent does not answer")), (StatusCode::SERVICE_UNAVAILABLE, true));
        assert!(start.elapsed() >= WORKER_WAIT);
    }
}
