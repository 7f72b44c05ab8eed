//! Fetches a JWKS.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::Uri;
use sandtree_common::ConfigFile;
use ureq::tls::{Certificate, TlsConfig};

use crate::auth::tls;

pub const MAX_JWKS_BYTES: usize = 256 << 10;
const DEADLINE: Duration = Duration::from_secs(20);

pub struct Source {
    pub url: Uri,
    client: ureq::Agent,
}

impl Source {
    pub fn new(url: &str, ca: Option<&ConfigFile>) -> Result<Self> {
        let url: Uri = url.parse().context("it is not a URL")?;
        let host = url.host().context("it names no host")?.trim_matches(['[', ']']);
        let local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let trusted = match url.scheme_str() {
            Some("https") => {
                ca.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), tls::certificates)?
            }
            Some("http") if local => Vec::new(),
            _ => bail!("it must start with https://, or with http:// for loopback"),
        };
        let trusted = trusted.iter().map(|certificate| Certificate::from_der(certificate).to_owned());
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(tls::provider()).root_certs(trusted.into());
        let config =
            ureq::Agent::config_builder().tls_config(tls.build()).proxy(None).max_redirects(0).user_agent("sandtree");
        Ok(Self { url, client: config.timeout_global(Some(DEADLINE)).build().into() })
    }

    pub async fn fetch(&self) -> Result<String> {
        let request = self.client.get(&self.url);
        tokio::task::spawn_blocking(move || {
            let mut response = request.call()?;
            ensure!(response.status() == http::StatusCode::OK, "the server answered {}", response.status());
            let text = response.body_mut().with_config().limit(MAX_JWKS_BYTES as u64).read_to_string();
            text.with_context(|| format!("can't read it, up to {} KiB", MAX_JWKS_BYTES >> 10))
        })
        .await?
    }
}
