//! TLS for the hosts of secrets: the daemon's own authority towards the guest, and the system's towards the server.

use std::{fmt, io, sync::Arc};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::Resumption,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
};
use tokio::sync::OnceCell;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Error, Invalid, rule::Domain};

const HTTP_1: &[u8] = b"http/1.1";

/// What must be kept, both in PEM: snapshots hold guests that trust this certificate.
pub struct AuthorityKeys {
    pub certificate: String,
    pub private_key: String,
}

impl AuthorityKeys {
    pub fn generate() -> Result<Self, Error> {
        let key = KeyPair::generate()?;
        Ok(Self { certificate: own_parameters().self_signed(&key)?.pem(), private_key: key.serialize_pem() })
    }
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn named(common_name: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name
}

/// Kept certificates bear this name, so it must never change. None expires, whatever a guest's clock says.
fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = named("Sandtree egress proxy");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
    extra_roots: RootCertStore,
    /// Reading the system's roots is slow, and most daemons never need them.
    client: OnceCell<Arc<ClientConfig>>,
}

impl Authority {
    pub fn new(keys: AuthorityKeys) -> Result<Self, Error> {
        let issuer = Issuer::new(own_parameters(), KeyPair::from_pem(&keys.private_key)?);
        Ok(Self { certificate: keys.certificate, issuer, extra_roots: RootCertStore::empty(), client: OnceCell::new() })
    }

    /// Accepts servers that these authorities have signed for, besides the system's.
    pub fn trust(&mut self, pem: &str) -> Result<(), Invalid> {
        let damaged = |error: &dyn fmt::Display| Invalid(format!("a certificate in it is damaged: {error}"));
        for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
            self.extra_roots.add(certificate.map_err(|error| damaged(&error))?).map_err(|error| damaged(&error))?;
        }
        if self.extra_roots.is_empty() { Err(Invalid("it holds no certificate in PEM".into())) } else { Ok(()) }
    }

    /// In PEM, for guests to trust.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A key and a signature take well under a millisecond, so nothing is cached.
    pub(crate) fn acceptor(&self, name: &Domain) -> Result<TlsAcceptor, Error> {
        let mut parameters = CertificateParams::new([name.as_str().to_owned()])?;
        parameters.distinguished_name = named("A host of a Sandtree secret");
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 insists on it.
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![HTTP_1.into()], 0);
        Ok(Arc::new(config).into())
    }

    pub(crate) async fn connector(&self) -> io::Result<TlsConnector> {
        let config = self.client.get_or_try_init(async || {
            let mut roots = self.extra_roots.clone();
            roots.add_parsable_certificates(
                tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?.certs,
            );
            let mut config = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .map_err(io::Error::other)?
                .with_root_certificates(roots)
                .with_no_client_auth();
            // A resumed session would tell a server which tenants share this daemon.
            (config.alpn_protocols, config.resumption) = (vec![HTTP_1.into()], Resumption::disabled());
            io::Result::Ok(Arc::new(config))
        });
        Ok(config.await?.clone().into())
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority").finish_non_exhaustive()
    }
}
