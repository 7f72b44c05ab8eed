//! Accepts connections: HTTP/1.1 and HTTP/2, with or without TLS.

use std::{
    convert::Infallible,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::Router;
use hyper::{Request, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use sandtree_proxy::RequestBody;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use crate::limits::{CONNECTIONS, HEADER_WAIT};

/// Serves one of the front's ports.
pub async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) -> Infallible {
    serve_within(listener, tls, router, CONNECTIONS, HEADER_WAIT).await
}

/// Serves a worker's socket, to which the front sends requests.
pub async fn serve_unix(listener: UnixListener, router: Router) -> Infallible {
    let serve = |(socket, _)| serve_connection(socket, router.clone(), HEADER_WAIT);
    accept_all(CONNECTIONS, || listener.accept(), serve).await
}

async fn serve_within(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    max_connections: usize,
    wait: Duration,
) -> Infallible {
    let serve = |(socket, _): (TcpStream, _)| {
        let _ = socket.set_nodelay(true);
        let (tls, router) = (tls.clone(), router.clone());
        async move {
            match tls {
                None => serve_connection(socket, router, wait).await,
                Some(tls) => {
                    if let Ok(Ok(socket)) = timeout(wait, tls.accept(socket)).await {
                        serve_connection(socket, router, wait).await;
                    }
                }
            }
        }
    };
    accept_all(max_connections, || listener.accept(), serve).await
}

async fn accept_all<S, A, C>(max_connections: usize, accept: impl Fn() -> A, serve: impl Fn(S) -> C) -> Infallible
where
    A: Future<Output = io::Result<S>>,
    C: Future<Output = ()> + Send + 'static,
{
    let permits = Arc::new(Semaphore::new(max_connections));
    loop {
        let permit = permits.clone().acquire_owned().await;
        let Ok(socket) = accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let connection = serve(socket);
        tokio::spawn(async move {
            connection.await;
            drop(permit);
        });
    }
}

async fn serve_connection(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    wait: Duration,
) {
    let has_request = AtomicBool::new(false);
    let service = service_fn(|request: Request<Incoming>| {
        has_request.store(true, Ordering::Relaxed);
        router.clone().oneshot(RequestBody::wrap(request))
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(wait);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(wait).keep_alive_timeout(wait);
    let silent = async {
        sleep(wait).await;
        if has_request.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = builder.serve_connection_with_upgrades(TokioIo::new(socket), service) => {}
        () = silent => {}
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_silent_connection_gives_its_place_to_the_next() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve_within(listener, None, Router::new(), 1, Duration::from_millis(300)));
        let (silent, mut next) =
            (TcpStream::connect(address).await.unwrap(), TcpStream::connect(address).await.unwrap());
        next.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        let mut answer = String::new();
        next.read_to_string(&mut answer).await.unwrap();
        assert!(answer.contains(" 404 "), "{answer}");
        assert_eq!(silent.into_std().unwrap().peek(&mut [0]).unwrap(), 0);
    }

    #[tokio::test]
    async fn a_client_that_sends_its_whole_body_before_it_reads_gets_an_early_refusal() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, None, Router::new()));
        let body = vec![0; 64 << 20];
        for (header, body) in
            [("connection: keep-alive", &*body), ("connection: close", &body), ("expect: 100-continue", &[])]
        {
            let (mut client, mut status) = (TcpStream::connect(address).await.unwrap(), [0; 12]);
            let head = format!("POST / HTTP/1.1\r\n{header}\r\ncontent-length: {}\r\n\r\n", 64 << 20);
            client.write_all(head.as_bytes()).await.unwrap();
            client.write_all(body).await.expect(header);
            client.read_exact(&mut status).await.unwrap();
            assert_eq!(&status, b"HTTP/1.1 404", "{header}");
        }
    }
}
