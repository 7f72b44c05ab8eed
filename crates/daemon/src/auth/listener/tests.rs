use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicU32, Ordering},
};

use hyper::client::conn::http2;
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion, version};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use super::*;
use crate::auth::{Connection, tls};

/// Welcomes who asks for `/known`, and never answers `/hang`, but counts it.
fn listener() -> (Listener, Arc<AtomicU32>) {
    let hanging = Arc::new(AtomicU32::new(0));
    let count = hanging.clone();
    let answer: Answer = Arc::new(move |request| {
        if request.uri().path() != "/" {
            request.extensions().get::<Connection>().unwrap().authenticated(&[]).unwrap();
        }
        if request.uri().path() == "/hang" {
            count.fetch_add(1, Ordering::SeqCst);
            return std::future::pending().boxed();
        }
        async { Response::default() }.boxed()
    });
    (Listener::new(answer, UNAUTHENTICATED_DEADLINE), hanging)
}

fn connect(listener: &Listener, tls: Option<TlsAcceptor>) -> DuplexStream {
    let (ours, theirs) = tokio::io::duplex(4096);
    listener.spawn(theirs, tls, None);
    ours
}

async fn connect_h2(listener: &Listener) -> http2::SendRequest<Body> {
    let stream = TokioIo::new(connect(listener, None));
    let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn get(path: &str, padding: usize) -> Request<Body> {
    Request::get(format!("http://daemon{path}")).header("padding", "x".repeat(padding)).body(Body::empty()).unwrap()
}

/// The start of the answer to an HTTP/1.1 request of this length.
async fn status_line(mut stream: impl Stream, bytes: usize) -> String {
    let start = "GET / HTTP/1.1\r\npadding: ";
    // The daemon hangs up on one that is too long.
    let _ = stream.write_all(format!("{start}{}\r\n\r\n", "x".repeat(bytes - start.len() - 4)).as_bytes()).await;
    let mut line = [0; 12];
    stream.read_exact(&mut line).await.unwrap();
    String::from_utf8_lossy(&line).into()
}

#[tokio::test]
async fn tls_1_3_is_served_and_1_2_and_plain_text_are_not() {
    let (settings, socket) = (tls::tests::settings(), bind_tcp((Ipv4Addr::LOCALHOST, 0).into()).unwrap());
    let address = socket.local_addr().unwrap();
    let acceptor = tls::acceptor(Some(&settings), address.ip()).unwrap();
    tokio::spawn(async move { listener().0.serve_tcp(socket, acceptor).await });
    let handshake = async |version: &'static SupportedProtocolVersion| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(tls::certificates(&settings.certificate).unwrap());
        let config = ClientConfig::builder_with_provider(tls::provider()).with_protocol_versions(&[version]).unwrap();
        let connector = TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
        connector.connect(address.ip().into(), TcpStream::connect(address).await.unwrap()).await
    };
    assert_eq!(status_line(handshake(&version::TLS13).await.unwrap(), 100).await, "HTTP/1.1 200");
    assert!(handshake(&version::TLS12).await.unwrap_err().to_string().contains("ProtocolVersion"));

    let (mut plain, mut answer) = (TcpStream::connect(address).await.unwrap(), Vec::new());
    plain.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    let _ = plain.read_to_end(&mut answer).await;
    assert!(!answer.starts_with(b"HTTP"));
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_shows_no_token_is_closed_at_its_deadline() {
    let (listener, _) = listener();
    let acceptor = tls::acceptor(Some(&tls::tests::settings()), Ipv4Addr::LOCALHOST.into()).unwrap();
    let silent = [connect(&listener, None), connect(&listener, acceptor)];
    let (mut stranger, mut known) = (connect_h2(&listener).await, connect_h2(&listener).await);
    known.send_request(get("/known", 0)).await.unwrap();
    tokio::time::sleep(UNAUTHENTICATED_DEADLINE - Duration::from_secs(1)).await;
    stranger.send_request(get("/", 0)).await.unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(stranger.is_closed());
    for mut stream in silent {
        assert_eq!(stream.read(&mut [0]).now_or_never().unwrap().unwrap(), 0);
    }
    known.send_request(get("/", 0)).await.unwrap();
}

#[tokio::test]
async fn headers_past_their_limit_are_refused_on_both_protocols() {
    let ((listener, _), most) = (listener(), HEADER_BYTES as usize);
    assert_eq!(status_line(connect(&listener, None), most - 1).await, "HTTP/1.1 200");
    // hyper looks at the length between reads.
    assert_eq!(status_line(connect(&listener, None), most + 4097).await, "HTTP/1.1 431");
    let mut sender = connect_h2(&listener).await;
    // HTTP/2 counts 32 bytes more for each header.
    assert_eq!(sender.send_request(get("/", most - 300)).await.unwrap().status(), 200);
    assert!(!sender.send_request(get("/", most)).await.is_ok_and(|response| response.status() == 200));
}

#[tokio::test(start_paused = true)]
async fn a_call_past_a_connections_limit_waits_its_turn() {
    let (listener, hanging) = listener();
    let mut sender = connect_h2(&listener).await;
    sender.send_request(get("/known", 0)).await.unwrap();
    let mut calls: Vec<_> = (0..=STREAMS_PER_CONNECTION).map(|_| sender.send_request(get("/hang", 0))).collect();
    for expected in [STREAMS_PER_CONNECTION, STREAMS_PER_CONNECTION + 1] {
        // The paused clock moves only when nothing else can.
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(hanging.load(Ordering::SeqCst), expected);
        drop(calls.swap_remove(0));
    }
}

#[tokio::test]
async fn a_body_that_the_answer_did_not_need_can_still_be_sent() {
    let mut stream = connect(&listener().0, None);
    stream.write_all(b"POST / HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n").await.unwrap();
    stream.write_all(&vec![0; 1_000_000]).await.unwrap();
    assert_eq!(status_line(stream, 100).await, "HTTP/1.1 200");
}
