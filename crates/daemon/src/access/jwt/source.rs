//! Fetches a JWKS.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::{Request, StatusCode, Uri, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::access::{ConfigFile, tls};

pub const MAX_JWKS_BYTES: usize = 256 << 10;
const DEADLINE: Duration = Duration::from_secs(20);

pub struct Source {
    pub url: Uri,
    host: String,
    tls: Option<TlsConnector>,
}

impl Source {
    pub fn new(url: &str, ca: Option<&ConfigFile>) -> Result<Self> {
        let url: Uri = url.parse().context("it is not a URL")?;
        let host = url.host().context("it names no host")?.trim_matches(['[', ']']).to_owned();
        let local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let tls = match url.scheme_str() {
            Some("https") => Some(connector(ca)?),
            Some("http") if local => None,
            _ => bail!("it must start with https://, or with http:// for loopback"),
        };
        Ok(Self { url, host, tls })
    }

    pub async fn fetch(&self) -> Result<String> {
        let fetch = async {
            let port = self.url.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
            let stream = TcpStream::connect((&*self.host, port)).await?;
            match &self.tls {
                Some(tls) => self.get(tls.connect(ServerName::try_from(self.host.clone())?, stream).await?).await,
                None => self.get(stream).await,
            }
        };
        tokio::time::timeout(DEADLINE, fetch).await.map_err(|_| anyhow!("no answer in {} s", DEADLINE.as_secs()))?
    }

    async fn get(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<String> {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let request = Request::get(self.url.path_and_query().map_or("/", |path| path.as_str()))
            .header(header::HOST, self.url.authority().map_or("", |authority| authority.as_str()))
            .header(header::USER_AGENT, "sandtree")
            .body(Empty::<Bytes>::new())?;
        let exchange = async {
            let response = sender.send_request(request).await?;
            ensure!(response.status() == StatusCode::OK, "the server answered {}", response.status());
            let body = Limited::new(response.into_body(), MAX_JWKS_BYTES).collect().await;
            let body = body.map_err(|error| anyhow!("can't read it, up to {} KiB: {error}", MAX_JWKS_BYTES >> 10))?;
            Ok(String::from_utf8(body.to_bytes().into())?)
        };
        tokio::select! {
            text = exchange => text,
            Err(error) = connection => Err(error.into()),
        }
    }
}

fn connector(ca: Option<&ConfigFile>) -> Result<TlsConnector> {
    let trusted = ca.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), tls::certificates)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted);
    let config = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
