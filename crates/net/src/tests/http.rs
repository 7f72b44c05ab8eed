//! What the proxy does inside a connection: checking its host, and adding secrets.

use std::io;

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::*;
use crate::{authority::provider, limits, rule::Domain, stream::Stream};

const VALUE: &str = "Bearer kept-from-the-guest";

/// Sends back each request's head as its reply's body. After `/upgrade` it echoes, and for `/stream` it echoes one
/// chunk of the body at a time.
async fn reflect(mut stream: impl Stream) -> io::Result<()> {
    loop {
        let head = head(&mut stream).await;
        let switch = match head.split(' ').nth(1) {
            None => return Ok(()),
            Some("/upgrade") => "HTTP/1.1 101 Yes\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n",
            Some("/stream") => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
            Some(path) => {
                stream
                    .write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{head}", head.len()).as_bytes())
                    .await?;
                if path == "/last" {
                    return stream.shutdown().await;
                }
                continue;
            }
        };
        stream.write_all(switch.as_bytes()).await?;
        let (mut from, mut to) = tokio::io::split(stream);
        return tokio::io::copy(&mut from, &mut to).await.map(drop);
    }
}

async fn plain_server() -> u16 {
    server(PUBLIC, async |stream| drop(reflect(stream).await)).await
}

async fn tls_server(signer: &Authority, name: &str) -> u16 {
    let acceptor = signer.acceptor(&Domain::parse(name).unwrap()).unwrap();
    server(PUBLIC, move |stream| {
        let accept = acceptor.accept(stream);
        async move {
            if let Ok(stream) = accept.await {
                let _ = reflect(stream).await;
            }
        }
    })
    .await
}

async fn tls(stream: TcpStream, name: &str, trusted: &str) -> io::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(trusted.as_bytes()).unwrap()).unwrap();
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    let connector = TlsConnector::from(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()));
    connector.connect(name.to_owned().try_into().unwrap(), stream).await
}

/// The reply's status, and the head that the server saw.
async fn send(guest: &mut impl Stream, request: &str) -> (String, String) {
    guest.write_all(format!("{request}\r\n\r\n").as_bytes()).await.unwrap();
    let status = head(guest).await.split(' ').nth(1).unwrap_or_default().to_owned();
    (status, head(guest).await)
}

/// A sandbox with a secret for api.test on this port, whose daemon trusts `signer`.
fn with_secret(signer: &Authority, port: u16) -> Sandbox {
    let mut connector = connector(&[PUBLIC]);
    connector.authority.trust(signer.certificate()).unwrap();
    let sandbox = Sandbox::behind(connector, Policy::new(Mode::Open, &[""; 0], vec!["key".into()]).unwrap());
    sandbox.put_secret(port, VALUE);
    sandbox
}

impl Sandbox {
    fn put_secret(&self, port: u16, value: &str) {
        let secret = Secret::new(&[format!("api.test:{port}")], "Authorization", value).unwrap();
        self.owner.secrets.lock().insert("key".into(), secret.into());
    }

    async fn intercepted(&self, port: u16) -> TlsStream<TcpStream> {
        tls(self.connect("api.test", port).await.unwrap(), "api.test", self.egress.connector.certificate())
            .await
            .unwrap()
    }
}

#[tokio::test]
async fn an_allowed_name_does_not_open_another_on_its_server_by_tls() {
    let signer = authority();
    let port = tls_server(&signer, "b.test").await;
    let handshake = async |sandbox: &Sandbox, host| {
        tls(sandbox.connect(host, port).await.unwrap(), "b.test", signer.certificate()).await
    };
    assert!(handshake(&Sandbox::new(open()), "a.test").await.is_ok());
    assert!(handshake(&Sandbox::new(allow(&["b.test"])), "b.test").await.is_ok());
    let sandbox = Sandbox::new(allow(&["a.test"]));
    assert!(handshake(&sandbox, "a.test").await.is_err());
    assert_eq!(sandbox.egress.bytes(), (0, 0));
}

#[tokio::test]
async fn every_request_of_a_plain_connection_must_name_its_host() {
    let (port, sandbox) = (plain_server().await, Sandbox::new(allow(&["a.test"])));
    for wrong in [
        "GET / HTTP/1.1\r\nHost: b.test",
        "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test",
        "GET / HTTP/1.1\r\nHost: a.test:80@b.test",
        "GET http://b.test/ HTTP/1.1\r\nHost: a.test",
        "CONNECT a.test:22 HTTP/1.1\r\nHost: a.test",
    ] {
        let mut guest = sandbox.connect("a.test", port).await.unwrap();
        let right = "GET /x?y HTTP/1.1\r\nHost: A.test:80\r\nX-odd-CASE: 1";
        assert_eq!(send(&mut guest, right).await, ("200".into(), format!("{right}\r\n\r\n")));
        assert_eq!(send(&mut guest, wrong).await.0, "403", "{wrong}");
    }
    let mut guest = sandbox.connect("a.test", port).await.unwrap();
    assert!(!send(&mut guest, "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: h2c").await.1.contains("h2c"));
}

#[tokio::test]
async fn a_guest_that_is_still_sending_its_body_gets_the_refusal() {
    let (port, sandbox) = (plain_server().await, Sandbox::new(allow(&["a.test"])));
    let (mut guest, body) = (sandbox.connect("a.test", port).await.unwrap(), vec![0; 64 << 20]);
    send(&mut guest, "GET / HTTP/1.1\r\nHost: a.test").await;
    let wrong = format!("POST / HTTP/1.1\r\nHost: b.test\r\nContent-Length: {}\r\n\r\n", body.len());
    guest.write_all(&[wrong.as_bytes(), &body].concat()).await.unwrap();
    assert!(head(&mut guest).await.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn a_head_past_its_limit_is_refused() {
    let (port, sandbox) = (plain_server().await, Sandbox::new(allow(&["a.test"])));
    for (bytes, status) in [(limits::HEAD_BYTES - 1000, "200"), (limits::HEAD_BYTES + 1, "")] {
        let start = "GET /stream HTTP/1.1\r\nHost: a.test\r\nX: ";
        let mut guest = sandbox.connect("a.test", port).await.unwrap();
        let _ = guest.write_all(format!("{start}{}\r\n\r\n", "x".repeat(bytes - start.len() - 4)).as_bytes()).await;
        assert_eq!(head(&mut guest).await.split(' ').nth(1).unwrap_or_default(), status);
    }
}

#[tokio::test]
async fn each_request_gets_the_secret_as_it_is_now_in_place_of_the_guests_header() {
    let signer = authority();
    let port = tls_server(&signer, "api.test").await;
    let sandbox = with_secret(&signer, port);
    let mut guest = sandbox.intercepted(port).await;
    let request = "GET / HTTP/1.1\r\nHost: api.test\r\nAuthorization: one\r\nAuthorization: two";
    let seen = |value| format!("GET / HTTP/1.1\r\nHost: api.test\r\nAuthorization: {value}\r\n\r\n");
    assert_eq!(send(&mut guest, request).await.1, seen(VALUE));
    sandbox.put_secret(port, "rotated");
    assert_eq!(send(&mut guest, request).await.1, seen("rotated"));
    sandbox.egress.set_policy(open());
    assert_eq!(send(&mut guest, request).await.1, format!("{request}\r\n\r\n"));
    sandbox.assert_audited("Intercept");
    assert!(!format!("{:?} {:?}", sandbox.egress, sandbox.owner).contains("rotated"));

    // The server's hanging up is passed on.
    send(&mut guest, "GET /last HTTP/1.1\r\nHost: api.test").await;
    assert_eq!(guest.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_secret_goes_to_no_other_host_no_impostor_and_no_plain_connection() {
    let (signer, request) = (authority(), "GET / HTTP/1.1\r\nHost: api.test");
    let port = tls_server(&signer, "api.test").await;
    let sandbox = with_secret(&signer, port);
    for wrong in ["GET / HTTP/1.1\r\nHost: b.test", "GET / HTTP/1.0", "TRACE / HTTP/1.1\r\nHost: api.test"] {
        assert_eq!(send(&mut sandbox.intercepted(port).await, wrong).await.0, "403", "{wrong}");
    }
    // Another name, or another port, is not intercepted: the guest sees the server's own certificate.
    for (host, port) in [("b.test", port), ("api.test", tls_server(&signer, "api.test").await)] {
        let mut guest =
            tls(sandbox.connect(host, port).await.unwrap(), "api.test", signer.certificate()).await.unwrap();
        assert_eq!(send(&mut guest, request).await.1, format!("{request}\r\n\r\n"));
    }
    for impostor in [tls_server(&authority(), "api.test").await, tls_server(&signer, "b.test").await] {
        let (status, body) = send(&mut with_secret(&signer, impostor).intercepted(impostor).await, request).await;
        assert!(status == "502" && body.contains("could not be verified"), "{status} {body}");
    }
    let port = plain_server().await;
    let mut guest = with_secret(&signer, port).connect("api.test", port).await.unwrap();
    assert_eq!(send(&mut guest, request).await.1, format!("{request}\r\n\r\n"));
}

#[tokio::test]
async fn bodies_stream_both_ways_and_upgrades_work_with_a_secret() {
    let signer = authority();
    let port = tls_server(&signer, "api.test").await;
    let sandbox = with_secret(&signer, port);
    for (request, reply) in [
        ("POST /stream HTTP/1.1\r\nTransfer-Encoding: chunked", "200"),
        ("GET /upgrade HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: echo", "101 Yes\r\nConnection: upgrade"),
    ] {
        let mut guest = sandbox.intercepted(port).await;
        guest.write_all(format!("{request}\r\nHost: api.test\r\n\r\n").as_bytes()).await.unwrap();
        assert!(head(&mut guest).await.contains(reply));
        for chunk in [b"3\r\none\r\n", b"3\r\ntwo\r\n"] {
            let mut heard = [0; 8];
            guest.write_all(chunk).await.unwrap();
            guest.read_exact(&mut heard).await.unwrap();
            assert_eq!(heard, *chunk);
        }
    }
}
