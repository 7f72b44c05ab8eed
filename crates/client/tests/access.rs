//! Whom the client trusts, who it says it is, and how it takes being turned away.
#![allow(clippy::unwrap_used)]

mod scripted;

use std::{fs, sync::Arc, time::Duration};

use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use rustls::{
    ServerConfig, SupportedProtocolVersion,
    pki_types::PrivateKeyDer,
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use sandtree_client::{Client, Code, Config, Error, ErrorReason, Fault, TokenOptions, proto::*};
use scripted::{Script, Seen, Server, failure, rate_limited};
use tokio::{
    io::{AsyncWriteExt, copy, copy_bidirectional, sink},
    net::{TcpListener, UnixStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

const DEADLINE: Duration = Duration::from_secs(30);

fn daemon() -> Server {
    let answer = |_: GetDaemonRequest| Ok(GetDaemonResponse { version: "9".into(), ..Default::default() });
    Script::default().unary("GetDaemon", answer).serve()
}

fn client(server: &Server, token: &str) -> Client {
    Client::new(Config::new(server.url(), token)).unwrap()
}

struct Identity {
    certificate: rcgen::Certificate,
    parameters: CertificateParams,
    key: KeyPair,
}

impl Identity {
    /// Self-signed, and marked as an authority, as `openssl req -x509` makes them.
    fn authority() -> Self {
        let (mut parameters, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { certificate: parameters.self_signed(&key).unwrap(), parameters, key }
    }

    fn issue(&self, name: &str) -> Self {
        let (parameters, key) = (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
        let certificate = parameters.signed_by(&key, &Issuer::from_params(&self.parameters, &self.key)).unwrap();
        Self { certificate, parameters, key }
    }
}

/// Ends TLS in front of `server`, and gives its address.
async fn front(server: &Server, shown: &Identity, version: &'static SupportedProtocolVersion) -> String {
    #[allow(deprecated, reason = "as in the client")]
    let provider = rustls::crypto::ring::default_provider();
    let key = provider.key_provider.load_private_key(PrivateKeyDer::Pkcs8(shown.key.serialize_der().into())).unwrap();
    let identity = SingleCertAndKey::from(CertifiedKey::new(vec![shown.certificate.der().clone()], key));
    let builder = ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(&[version]).unwrap();
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(identity));
    config.alpn_protocols = vec![b"h2".into()];
    let (acceptor, socket) = (TlsAcceptor::from(Arc::new(config)), server.socket());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        loop {
            if let Ok(mut outer) = acceptor.accept(listener.accept().await.unwrap().0).await {
                let mut inner = UnixStream::connect(&socket).await.unwrap();
                tokio::spawn(async move { copy_bidirectional(&mut outer, &mut inner).await });
            }
        }
    });
    url
}

async fn ask(url: &str, trusted: &str) -> Result<(), Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, trusted).unwrap();
    let mut config = Config::new(url, "token");
    config.ca_file = Some(file.path().into());
    timeout(DEADLINE, Client::new(config)?.daemon()).await.unwrap().map(drop)
}

#[tokio::test]
async fn a_server_is_trusted_through_its_authority_or_by_its_own_certificate() {
    let (server, authority) = (daemon(), Identity::authority());
    let pem = authority.certificate.pem();
    ask(&front(&server, &authority.issue("127.0.0.1"), &TLS13).await, &pem).await.unwrap();
    let self_signed = front(&server, &authority, &TLS13).await;
    ask(&self_signed, &pem).await.unwrap();
    ask(&self_signed, &format!("\u{feff}{}", pem.trim_end().replace('\n', "\r\n"))).await.unwrap();
}

#[tokio::test]
async fn the_token_reaches_no_server_that_fails_the_handshake() {
    let (server, authority) = (daemon(), Identity::authority());
    let pem = authority.certificate.pem();
    let without_the_key = Identity { certificate: authority.certificate.clone(), ..Identity::authority() };
    for (shown, version, words) in [
        (Identity::authority().issue("127.0.0.1"), &TLS13, "SANDTREE_CA_FILE"),
        (Identity::authority(), &TLS13, "SANDTREE_CA_FILE"),
        (without_the_key, &TLS13, "certificate"),
        (authority.issue("other.test"), &TLS13, "other.test"),
        (authority.issue("127.0.0.1"), &TLS12, "TLS 1.3"),
    ] {
        let error = ask(&front(&server, &shown, version).await, &pem).await.unwrap_err();
        assert!(matches!(error, Error::Tls { .. }) && error.to_string().contains(words), "{words}: {error:?}");
        assert_eq!(error.fault(), Fault::Caller);
    }
    assert_eq!(server.header("authorization"), []);
}

#[tokio::test]
async fn a_server_without_tls_and_a_file_without_certificates_are_named_as_such() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let mut socket = listener.accept().await.unwrap().0;
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        copy(&mut socket, &mut sink()).await
    });
    let pem = Identity::authority().certificate.pem();
    for (trusted, words) in [(&pem[..], "doesn't speak TLS"), ("", "no certificate"), (&pem[..90], "not well-formed")] {
        let error = ask(&url, trusted).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_tenant_goes_with_its_token_and_not_with_another() {
    let server = daemon();
    let acting = client(&server, "admin").with_tenant("acme").unwrap();
    for client in [&acting, &acting.with_token("user").unwrap(), &acting.with_token("").unwrap()] {
        client.daemon().await.unwrap();
    }
    assert_eq!(server.header("authorization"), [Some("Bearer admin".into()), Some("Bearer user".into()), None]);
    assert_eq!(server.header("sandtree-tenant"), [Some("acme".into()), None, None]);
    assert!(["", "a b", "a\nb", "é"].iter().all(|name| acting.with_tenant(name).is_err()));
}

#[tokio::test]
async fn a_call_over_the_rate_waits_and_is_sent_again_even_if_it_is_unsafe_to_repeat() {
    let (seen, delay) = (Seen::default(), Duration::from_millis(100));
    let times = seen.clone();
    let server = Script::default()
        .unary("CreateToken", move |_: CreateTokenRequest| match times.add(Some(std::time::Instant::now())) {
            1 => Err(rate_limited(delay)),
            _ => Ok(CreateTokenResponse { token: Some(Token::default()), secret: "s3cret".into() }),
        })
        .serve();
    let made = client(&server, "token").create_token(TokenOptions::default()).await.unwrap();
    assert!(made.secret == "s3cret" && !format!("{made:?}").contains("s3cret"));
    let [Some(first), Some(second)] = seen.all()[..] else { panic!("{:?}", seen.all()) };
    assert!(second - first >= delay);
}

#[tokio::test]
async fn a_delay_beyond_the_retry_time_is_handed_to_the_caller() {
    let hour = Duration::from_secs(3600);
    let server =
        Script::default().unary("GetDaemon", move |_: GetDaemonRequest| Err::<(), _>(rate_limited(hour))).serve();
    let error = timeout(DEADLINE, client(&server, "token").daemon()).await.unwrap().unwrap_err();
    assert_eq!((error.reason(), error.retry_after()), (ErrorReason::RateLimited, Some(hour)));
}

#[tokio::test]
async fn a_delete_that_was_turned_away_does_not_pass_for_one_that_worked() {
    let seen = Seen::default();
    let server = Script::default()
        .unary("DeleteSecret", move |_: DeleteSecretRequest| match seen.add(()) {
            1 => Err::<(), _>(rate_limited(Duration::ZERO)),
            _ => Err(failure(Code::NotFound, "SECRET_NOT_FOUND")),
        })
        .serve();
    assert_eq!(client(&server, "token").delete_secret("a").await.unwrap_err().reason(), ErrorReason::SecretNotFound);
}

#[tokio::test]
async fn a_raw_call_goes_by_its_path() {
    let server = daemon();
    let raw = client(&server, "token").raw();
    let answers = raw.call("/sandtree.v1.DaemonService/GetDaemon", Default::default()).await.unwrap();
    assert_eq!(GetDaemonResponse::decode(&answers.concat()[..]).unwrap().version, "9");
    assert_eq!(raw.call("/a/Nothing", Default::default()).await.unwrap_err().code(), Code::Unimplemented);
    assert_eq!(raw.call("no path", Default::default()).await.unwrap_err().code(), Code::InvalidArgument);
}
