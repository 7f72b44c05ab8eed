//! The builder's only way out. A tenant names the registry, and the registry names where to go next, so neither may
//! lead to the operator's own network unless the operator has said so. Only a private registry leads to private places.

use std::{
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use sandtree_net::Ranges;
use ureq::{
    Agent, Body, Proxy,
    config::Config,
    http::{Response, Uri},
    tls::{self, Certificate, PemItem, RootCerts, TlsConfig},
    unversioned::{
        resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver},
        transport::{DefaultConnector, NextTimeout},
    },
};

use crate::error::BuildError;

const TIMEOUT: Duration = Duration::from_secs(60);
const REDIRECTS: usize = 10;

static SYSTEM_ROOTS: LazyLock<Vec<Certificate<'static>>> = LazyLock::new(|| {
    rustls_native_certs::load_native_certs().certs.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
});

#[derive(Clone, Copy)]
pub enum Method {
    Get,
    Head,
}

pub struct HttpClient {
    direct: Agent,
    proxied: Option<(Proxy, Agent)>,
    only_public: Option<Ranges>,
}

/// Checks the very addresses that are dialled, so that a name can't change between the check and its use.
#[derive(Debug)]
struct PublicOnlyResolver(DefaultResolver, Ranges);

fn check(ranges: &Ranges, address: IpAddr) -> Result<(), BuildError> {
    ranges.check(address).map_err(|what| {
        let message =
            format!("it leads to {what}, which takes a registry in the daemon's settings, or an admin who names it");
        BuildError(sandtree_client::ErrorReason::PermissionDenied, message)
    })
}

impl Resolver for PublicOnlyResolver {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let found = self.0.resolve(uri, config, timeout)?;
        found.iter().try_for_each(|address| check(&self.1, address.ip())).map_err(io::Error::other)?;
        Ok(found)
    }
}

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn is_loopback(url: &Uri) -> bool {
    bare_host(url) == "localhost" || bare_host(url).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Of a name that can't be looked up here, nothing is known.
pub fn check_name(ranges: &Ranges, url: &Uri) -> Result<(), BuildError> {
    (bare_host(url), 0).to_socket_addrs().into_iter().flatten().try_for_each(|address| check(ranges, address.ip()))
}

impl HttpClient {
    /// It trusts the system's authorities, and those in the PEM text.
    pub fn new(only_public: Option<Ranges>, trusted_certificates: &str) -> Result<Self> {
        let mut roots = SYSTEM_ROOTS.clone();
        for item in tls::parse_pem(trusted_certificates.as_bytes()) {
            if let PemItem::Certificate(root) = item.context("the registry's trusted certificates are malformed")? {
                roots.push(root);
            }
        }
        let tls = TlsConfig::builder().root_certs(RootCerts::Specific(roots.into()));
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with no cmake")]
        let tls = tls.unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider())).build();
        let config = |proxy| {
            (Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(proxy).tls_config(tls.clone()))
                .user_agent(concat!("sandtree/", env!("CARGO_PKG_VERSION")))
                .timeout_resolve(Some(TIMEOUT))
                .timeout_connect(Some(TIMEOUT))
                .timeout_per_read(Some(TIMEOUT))
                .timeout_per_write(Some(TIMEOUT))
                .build()
        };
        let direct = match only_public.clone().map(|ranges| PublicOnlyResolver(DefaultResolver::default(), ranges)) {
            Some(resolver) => Agent::with_parts(config(None), DefaultConnector::default(), resolver),
            None => config(None).new_agent(),
        };
        let proxied = Proxy::try_from_env().map(|proxy| (proxy.clone(), config(Some(proxy)).new_agent()));
        Ok(Self { direct, proxied, only_public })
    }

    /// Follows redirects. `authorization` goes only to the URL's own server.
    pub fn request(
        &self,
        method: Method,
        url: &str,
        authorization: Option<&str>,
        headers: &[(&str, &str)],
    ) -> Result<Response<Body>> {
        let first: Uri = url.parse().with_context(|| format!("{url:?} is no URL"))?;
        let mut url = first.clone();
        for _ in 0..=REDIRECTS {
            let agent = self.agent_for(&url)?;
            let mut request = match method {
                Method::Get => agent.get(&url),
                Method::Head => agent.head(&url),
            };
            let is_same_server = (url.scheme(), url.authority()) == (first.scheme(), first.authority());
            let login = authorization.filter(|_| is_same_server).map(|value| ("authorization", value));
            for (name, value) in headers.iter().copied().chain(login) {
                request = request.header(name, value);
            }
            let response = request.call().map_err(|error| match error {
                ureq::Error::Io(error) => error.downcast::<BuildError>().map_or_else(Into::into, Into::into),
                error => anyhow::Error::from(error),
            });
            let response = response.with_context(|| format!("no answer from {}", bare_host(&url)))?;
            match response.headers().get("location").filter(|_| response.status().is_redirection()) {
                Some(location) => {
                    url = follow(&url, location.to_str()?).context("the registry's redirect is no URL, or drops TLS")?
                }
                // Its challenge would be answered with the registry's login.
                None if response.status() == 401 && !is_same_server => {
                    bail!("the registry redirects to a server that refuses")
                }
                None => return Ok(response),
            }
        }
        bail!("the registry redirects more than {REDIRECTS} times")
    }

    fn agent_for(&self, url: &Uri) -> Result<&Agent> {
        let proxied = self.proxied.as_ref().filter(|(proxy, _)| !is_loopback(url) && !proxy.is_no_proxy(url));
        let Some((_, agent)) = proxied else { return Ok(&self.direct) };
        // The proxy looks the name up again, so this is all that can be done here.
        self.only_public.iter().try_for_each(|ranges| check_name(ranges, url))?;
        Ok(agent)
    }
}

fn follow(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, server) = (from.scheme_str()?, from.authority()?);
    let whole = match location {
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{server}{location}"),
        _ => location.into(),
    };
    whole.parse().ok().filter(|url: &Uri| [Some(scheme), Some("https")].contains(&url.scheme_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_keeps_tls() {
        let to = |from: &str, location| follow(&from.parse().unwrap(), location).map(|url| url.to_string());
        assert_eq!(to("https://a.test/b", "/c").unwrap(), "https://a.test/c");
        assert_eq!(to("http://a.test/b", "https://c.test/").unwrap(), "https://c.test/");
        assert_eq!([to("https://a.test/b", "http://a.test/b"), to("http://a.test/b", "ftp://a.test/b")], [None, None]);
    }
}
