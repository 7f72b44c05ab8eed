//! TLS 1.3 to the daemon, and whom to trust.

use std::{fs, io, path::Path, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{Error, Result, error::TlsRefusal};

#[derive(Clone)]
pub(crate) struct Tls {
    connector: TlsConnector,
    name: ServerName<'static>,
}

impl Tls {
    pub fn new(host: &str, ca_file: Option<&Path>) -> Result<Self> {
        let name = ServerName::try_from(host.to_owned())
            .map_err(|_| Error::Invalid(format!("{host} is not a name that a certificate can have")))?;
        let pinned = ca_file.map(read_certificates).transpose()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            pinned.clone().unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
        );
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with no cmake")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let chains =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().map_err(|_| {
                Error::Invalid(match ca_file {
                    Some(file) => format!("{} holds no certificate in PEM", file.display()),
                    None => "this system trusts no certificate authority; set SANDTREE_CA_FILE".into(),
                })
            })?;
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(|error| Error::Invalid(format!("can't set up TLS: {error}")))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(PinningVerifier { chains, pinned: pinned.unwrap_or_default() }))
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Self { connector: Arc::new(config).into(), name })
    }

    pub async fn connect(self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.connector.connect(self.name, stream).await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
                Some(cause) => io::Error::other(TlsRefusal(explain(cause))),
                None => error,
            }
        })
    }
}

fn explain(error: &rustls::Error) -> String {
    use rustls::{
        CertificateError::{BadSignature, Other, UnknownIssuer},
        Error::{AlertReceived, InvalidCertificate, InvalidMessage, PeerIncompatible},
    };
    match error {
        InvalidCertificate(UnknownIssuer | BadSignature | Other(_)) => {
            "no trusted authority signed its certificate; set SANDTREE_CA_FILE to that certificate or to its \
             authority's"
                .into()
        }
        InvalidMessage(_) => "it doesn't speak TLS; its address may start with http://".into(),
        PeerIncompatible(_) | AlertReceived(_) => format!("it doesn't offer HTTP/2 over TLS 1.3 ({error})"),
        _ => error.to_string(),
    }
}

fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = fs::read(file).map_err(Error::local("read the certificates in", file))?;
    // An editor may have put a byte-order mark in front of the first line.
    CertificateDer::pem_slice_iter(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
        .collect::<Result<_, _>>()
        .map_err(|_| Error::Invalid(format!("{} is not well-formed PEM", file.display())))
}

/// The usual checks, and besides a server whose own certificate is in the CA file. A self-signed certificate is often
/// marked as an authority's, which the usual checks refuse in a server.
#[derive(Debug)]
struct PinningVerifier {
    chains: Arc<WebPkiServerVerifier>,
    pinned: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for PinningVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // The handshake's signature still has to show that the server holds this certificate's key.
        if self.pinned.contains(own) {
            return Ok(ServerCertVerified::assertion());
        }
        self.chains.verify_server_cert(own, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
