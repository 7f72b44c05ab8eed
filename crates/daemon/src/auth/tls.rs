//! The listener's TLS, and the rule that only loopback may go without.

use std::{net::IpAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use sandtree_common::ConfigFile;
use tokio_rustls::TlsAcceptor;

use super::TlsSettings;

/// `exposed` is the address at which clients reach the listener.
pub fn acceptor(settings: Option<&TlsSettings>, exposed: IpAddr) -> Result<Option<TlsAcceptor>> {
    let Some(TlsSettings { certificate, key, ca }) = settings else {
        ensure!(
            exposed.to_canonical().is_loopback(),
            "listening on {exposed} without TLS would send tokens in the clear; \
             set `certificate` and `key` under [daemon.tls], or listen on 127.0.0.1"
        );
        return Ok(None);
    };
    ca.as_ref().map(certificates).transpose()?;
    let (chain, key_path) = (certificates(certificate)?, key.path().display());
    // The parser's own error can quote the file.
    let key = PrivateKeyDer::from_pem_slice(key.text().as_bytes()).ok();
    let key = key.with_context(|| format!("{key_path} holds no private key in PEM, or one that needs a password"))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| format!("can't use {key_path} as the key of {}", certificate.path().display()))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Some(Arc::new(config).into()))
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, as docs/security.md says")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn certificates(file: &ConfigFile) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(file.text().as_bytes()).collect::<Result<Vec<_>, _>>();
    let found = found.ok().filter(|found| !found.is_empty());
    found.with_context(|| format!("{} holds no certificate in PEM", file.path().display()))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A new certificate for 127.0.0.1.
    pub fn settings() -> TlsSettings {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
        TlsSettings { certificate: ConfigFile::new("c.pem", certificate), key: ConfigFile::new("k.pem", key), ca: None }
    }

    fn refusal(settings: Option<&TlsSettings>, address: &str) -> Option<String> {
        acceptor(settings, address.parse().unwrap()).err().map(|error| error.to_string())
    }

    #[test]
    fn only_loopback_goes_without_tls() {
        for address in ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"] {
            assert_eq!(refusal(None, address), None);
        }
        for address in ["0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1"] {
            assert!(refusal(None, address).unwrap().contains("without TLS"));
            assert_eq!(refusal(Some(&settings()), address), None);
        }
    }

    #[test]
    fn a_wrong_file_is_named() {
        let good = settings();
        for (bad, words) in [
            (TlsSettings { key: settings().key, ..good.clone() }, "can't use k.pem as the key of c.pem"),
            (TlsSettings { key: good.certificate.clone(), ..good.clone() }, "c.pem holds no private key"),
            (TlsSettings { certificate: good.key.clone(), ..good.clone() }, "k.pem holds no certificate"),
            (TlsSettings { ca: Some(ConfigFile::new("ca.pem", "")), ..good.clone() }, "ca.pem holds no certificate"),
        ] {
            assert!(refusal(Some(&bad), "::1").unwrap().contains(words), "{words}");
        }
    }
}
