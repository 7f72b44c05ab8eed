//! Preview URLs: HTTP and WebSockets to one port of one sandbox, for whoever has the URL.
//!
//! The URL is the whole credential, so a browser has none to send unasked, and one sandbox's page can't name another's.
//! With the ticket in the host name, each preview is an origin of its own. With it in the path, all share the daemon's,
//! so those pages are served as having no origin at all.

mod settings;
mod ticket;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{Method, Request, Response, StatusCode, header, uri::Authority};
use sandtree_common::{Error, Reason, Result, bail, ensure};
use sandtree_guest_client::{
    http_proxy::{self, PATH_PREFIX, PreviewRequest, UrlForm},
    ports::Port,
};
use sandtree_node::{Node, observe::CallAudit};
use sandtree_store::SandboxId;
pub use settings::PreviewSettings;
pub use ticket::{Key, Ticket};
use tonic::body::Body;

use crate::auth::{Access, Connection, Credential, Group};

/// Browsers and curl resolve every name under it to loopback by themselves.
const LOCALHOST: &str = "localhost";
const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);

pub struct Previews {
    key: Key,
    scheme: String,
    authority: Authority,
    domain: Option<String>,
    max_lifetime: Duration,
}

pub struct Urls {
    pub best: String,
    pub by_path: String,
    pub expires: SystemTime,
}

impl Previews {
    pub fn new(settings: &PreviewSettings, key: Key, port: u16, tls: bool) -> anyhow::Result<Self> {
        settings.check()?;
        let public = settings.public_url()?.map(http::Uri::into_parts).and_then(|url| url.scheme.zip(url.authority));
        let (scheme, authority) = match public {
            Some((scheme, authority)) => (scheme.to_string(), authority),
            None => (if tls { "https" } else { "http" }.into(), format!("{LOCALHOST}:{port}").parse()?),
        };
        // No certificate covers the names under localhost.
        let local = scheme == "http" && [LOCALHOST, "127.0.0.1", "[::1]"].contains(&authority.host());
        let domain = settings.domain.as_deref().or(local.then_some(LOCALHOST)).map(str::to_ascii_lowercase);
        let max_lifetime = Duration::from_secs(settings.max_lifetime_seconds.into());
        Ok(Self { key, scheme, authority, domain, max_lifetime })
    }

    /// No URL outlives its `maker`, or `deadline`, which is when that expires.
    pub fn issue(
        &self,
        sandbox: SandboxId,
        port: Port,
        lifetime: Option<Duration>,
        maker: Option<&Credential>,
        deadline: Option<SystemTime>,
    ) -> Result<Urls> {
        let lifetime = lifetime.unwrap_or(DEFAULT_LIFETIME.min(self.max_lifetime));
        if lifetime < Duration::from_secs(1) || lifetime > self.max_lifetime {
            bail!(InvalidArgument, "a preview URL lasts from 1 to {} s", self.max_lifetime.as_secs());
        }
        let whole =
            |time: SystemTime| Duration::from_secs(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
        let wanted = whole(SystemTime::now() + lifetime) + Duration::from_secs(1);
        let expires = UNIX_EPOCH + deadline.map_or(wanted, |deadline| wanted.min(whole(deadline)));
        let (label, scheme) = (self.key.sign(&Ticket { sandbox, port, expires }, maker), &self.scheme);
        let by_path = format!("{scheme}://{}{PATH_PREFIX}{label}/", self.authority);
        let port = self.authority.port().map(|port| format!(":{port}")).unwrap_or_default();
        let by_host = self.domain.as_ref().map(|domain| format!("{scheme}://{label}.{domain}{port}/"));
        Ok(Urls { best: by_host.unwrap_or_else(|| by_path.clone()), by_path, expires })
    }

    /// Where a request has a ticket's label, whether or not that is a good one.
    fn find<B>(&self, request: &Request<B>) -> Option<(UrlForm, String)> {
        let named = || request.headers().get(header::HOST)?.to_str().ok()?.split(':').next();
        let by_host = request.uri().host().or_else(named).and_then(|host| {
            let (label, domain) = host.split_once('.')?;
            let ours =
                [LOCALHOST].into_iter().chain(self.domain.as_deref()).any(|ours| domain.eq_ignore_ascii_case(ours));
            ours.then(|| label.to_ascii_lowercase()).filter(|label| Ticket::unverified(label).is_some())
        });
        let by_path =
            || Some((UrlForm::Path, request.uri().path().strip_prefix(PATH_PREFIX)?.split('/').next()?.into()));
        by_host.map(|label| (UrlForm::Host, label)).or_else(by_path)
    }

    /// Gives the sandbox too. Its ticket is ours, and may have expired.
    pub fn visit<B>(
        &self,
        request: &Request<B>,
        makers: impl FnOnce(&str) -> Vec<Credential>,
    ) -> Result<(SandboxId, PreviewRequest)> {
        let (form, label) = self.find(request).unwrap_or((UrlForm::Path, String::new()));
        let (Ticket { sandbox, port, expires }, maker) = self.key.verify(&label, makers)?;
        let revoked = maker.map(|maker| maker.ended).unwrap_or_default();
        Ok((sandbox, PreviewRequest { port, expires, revoked, form, label }))
    }

    /// Whether a request is for a preview. It needs no token.
    pub fn claims<B>(&self, request: &Request<B>) -> bool {
        self.find(request).is_some()
    }

    pub async fn serve(&self, node: &Node, access: &Access, request: Request<Body>) -> Response<Body> {
        let audit = request.extensions().get::<CallAudit>().cloned().unwrap_or_default();
        audit.action("Preview");
        let served = async {
            let (id, visit) = self.visit(&request, |start| access.credentials(start))?;
            audit.sandbox(id.as_str());
            audit.target(format!("port {}", visit.port));
            let sandbox =
                node.sandbox_unchecked(&id).inspect(|sandbox| audit.caller(sandbox.tenant().as_str(), "preview"));
            ensure!(visit.expires > SystemTime::now(), PermissionDenied, "this preview URL has expired");
            let sandbox = sandbox?;
            if let Some(connection) = request.extensions().get::<Connection>() {
                connection.authenticated(&[Group::Previews(sandbox.tenant().clone())])?;
            }
            if request.method() == Method::CONNECT {
                bail!(InvalidArgument, "a preview is no proxy, and takes no CONNECT");
            }
            if let Some(response) = visit.local_response(&request) {
                return Ok(response);
            }
            let tunnel = sandbox.connect(visit.port, true).await?;
            http_proxy::relay(&visit, request, tunnel, |secret| access.known.contains(secret)).await
        };
        served.await.inspect_err(|error| audit.detail(&error.message)).unwrap_or_else(|error| refusal(&error))
    }
}

fn refusal(error: &Error) -> Response<Body> {
    let status = match error.reason {
        Reason::InvalidArgument => StatusCode::BAD_REQUEST,
        Reason::PermissionDenied => StatusCode::FORBIDDEN,
        Reason::SandboxNotFound => StatusCode::NOT_FOUND,
        Reason::LimitReached | Reason::QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
        Reason::WrongState | Reason::SandboxFailed | Reason::EpochEnded | Reason::HostFull | Reason::ShuttingDown => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        Reason::GuestUnresponsive => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::BAD_GATEWAY,
    };
    // A visitor has no token, and is told nothing of the host.
    let message = match error.reason {
        Reason::Internal | Reason::Damaged | Reason::Incompatible | Reason::SandboxFailed | Reason::HostFull => {
            "the sandbox can't be reached"
        }
        _ => &error.message,
    };
    let mut response = Response::new(Body::new(format!("sandtree: {message}\n")));
    *response.status_mut() = status;
    // The message may be the guest's.
    let plain = [("content-type", "text/plain; charset=utf-8"), ("x-content-type-options", "nosniff")];
    sandtree_proxy::headers::set(response.headers_mut(), plain);
    sandtree_proxy::headers::set(response.headers_mut(), [("cache-control", "no-store")]);
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn previews(domain: Option<&str>, public_url: Option<&str>, tls: bool) -> Previews {
        let (domain, public_url) = (domain.map(Into::into), public_url.map(Into::into));
        Previews::new(&PreviewSettings { domain, public_url, ..Default::default() }, Key::new(b"key"), 7070, tls)
            .unwrap()
    }

    fn issue(previews: &Previews, seconds: u64, deadline: Option<SystemTime>) -> Result<Urls> {
        previews.issue(SandboxId::random(), Port::MIN, Some(Duration::from_secs(seconds)), None, deadline)
    }

    #[test]
    fn a_url_has_a_host_name_of_its_own_wherever_one_would_resolve() {
        let public = Some("https://sandtree.example");
        for (previews, expected) in [
            (previews(None, None, false), "http://LABEL.localhost:7070/"),
            (previews(None, None, true), "https://localhost:7070/preview/LABEL/"),
            (previews(None, public, false), "https://sandtree.example/preview/LABEL/"),
            (previews(Some("Previews.example"), public, false), "https://LABEL.previews.example/"),
            (previews(Some("previews.example"), None, true), "https://LABEL.previews.example:7070/"),
        ] {
            let urls = issue(&previews, 60, None).unwrap();
            let visit = |url: &str| previews.visit(&Request::get(url).body(()).unwrap(), |_| Vec::new()).unwrap().1;
            assert_eq!(urls.best.replace(&visit(&urls.best).label, "LABEL"), expected);
            assert_eq!(visit(&urls.by_path).expires, urls.expires);
        }
    }

    #[test]
    fn the_daemons_own_names_and_paths_are_no_previews() {
        let previews = previews(Some("example"), None, false);
        let elsewhere = issue(&previews, 60, None).unwrap().best.replace(".example", ".test");
        for url in ["http://localhost/metrics", "http://sandtree.example/", "http://api.localhost/previews", &elsewhere]
        {
            assert!(previews.find(&Request::get(url).body(()).unwrap()).is_none(), "{url}");
        }
    }

    #[test]
    fn a_url_outlives_neither_the_operators_limit_nor_its_makers_token() {
        let (previews, week) = (previews(None, None, false), 7 * 24 * 3600);
        assert!(issue(&previews, week + 1, None).err().unwrap().message.contains("604800 s"));
        let deadline = SystemTime::now() + Duration::from_secs(100);
        assert!(issue(&previews, week, Some(deadline)).unwrap().expires <= deadline);
    }
}
