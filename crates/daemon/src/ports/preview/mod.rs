//! Preview URLs: HTTP and WebSockets to one port of one sandbox, for whoever has the URL.
//!
//! The URL is the whole credential, so a browser has none to send unasked, and one sandbox's page can't name another's.
//! With the ticket in the host name, each preview is an origin of its own. With it in the path, all share the daemon's,
//! so those pages are served as having no origin at all.

mod headers;
mod relay;
mod ticket;

use std::{
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub use headers::{Form, Visit};
use http::{Method, Request, Response, StatusCode, header, uri::Authority};
pub use relay::relay;
use sandtree_store::SandboxId;
pub use ticket::{Key, Ticket};
use tonic::body::Body;

use super::{Port, Ports, PreviewSettings};
use crate::{
    access::{Caller, Visitor, tokens::Credential},
    error::{Error, Reason, Result},
    ops::CallNote,
    sandbox::InUse,
};

const PATH_PREFIX: &str = "/preview/";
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
    /// It blocks.
    pub fn open(settings: &PreviewSettings, store_root: &Path, port: u16, tls: bool) -> anyhow::Result<Self> {
        Self::new(settings, Key::open(store_root)?, port, tls)
    }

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
            return Err(Error::invalid(format!("a preview URL lasts from 1 to {} s", self.max_lifetime.as_secs())));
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
    fn find<B>(&self, request: &Request<B>) -> Option<(Form, String)> {
        let named = || request.headers().get(header::HOST)?.to_str().ok()?.split(':').next();
        let by_host = request.uri().host().or_else(named).and_then(|host| {
            let (label, domain) = host.split_once('.')?;
            let ours =
                [LOCALHOST].into_iter().chain(self.domain.as_deref()).any(|ours| domain.eq_ignore_ascii_case(ours));
            ours.then(|| label.to_ascii_lowercase()).filter(|label| Ticket::unverified(label).is_some())
        });
        let by_path = || Some((Form::Path, request.uri().path().strip_prefix(PATH_PREFIX)?.split('/').next()?.into()));
        by_host.map(|label| (Form::Host, label)).or_else(by_path)
    }

    /// Its ticket is ours, and may have expired.
    pub fn visit<B>(&self, request: &Request<B>, makers: impl FnOnce(&str) -> Vec<Credential>) -> Result<Visit> {
        let (form, label) = self.find(request).unwrap_or((Form::Path, String::new()));
        let (ticket, maker) = self.key.verify(&label, makers)?;
        Ok(Visit { ticket, revoked: maker.map(|maker| maker.ended).unwrap_or_default(), form, label })
    }
}

impl Ports {
    pub fn preview_urls(
        &self,
        caller: &Caller,
        sandbox: SandboxId,
        port: Port,
        lifetime: Option<Duration>,
    ) -> Result<Urls> {
        self.previews.issue(sandbox, port, lifetime, self.access.credential(caller)?.as_ref(), caller.expires)
    }

    /// Whether a request is for a preview. It needs no token.
    pub fn claims<B>(&self, request: &Request<B>) -> bool {
        self.previews.find(request).is_some()
    }

    pub async fn preview(&self, request: Request<Body>) -> Response<Body> {
        let note = request.extensions().get::<CallNote>().cloned().unwrap_or_default();
        note.action("Preview");
        self.try_preview(request, &note).await.unwrap_or_else(|error| {
            note.detail(&error.message);
            refusal(&error)
        })
    }

    async fn try_preview(&self, request: Request<Body>, note: &CallNote) -> Result<Response<Body>> {
        let visit = self.previews.visit(&request, |start| self.access.credentials(start))?;
        let Ticket { sandbox, port, expires } = &visit.ticket;
        note.sandbox(sandbox.as_str());
        note.target(format!("port {port}"));
        let sandbox = self.sandboxes.get(sandbox.as_str());
        if let Ok(sandbox) = &sandbox {
            note.caller(sandbox.tenant.as_str(), "preview");
        }
        if *expires <= SystemTime::now() {
            return Err(Error::new(Reason::PermissionDenied, "this preview URL has expired"));
        }
        let sandbox = sandbox?;
        if let Some(visitor) = request.extensions().get::<Visitor>() {
            visitor.welcome(Some(&sandbox.tenant))?;
        }
        if request.method() == Method::CONNECT {
            return Err(Error::invalid("a preview is no proxy, and takes no CONNECT"));
        }
        if let Some(response) = visit.answer_ourselves(&request) {
            return Ok(response);
        }
        let tunnel = self.connect_visitor(InUse::new(sandbox), *port).await?;
        relay(&visit, request, tunnel, |secret| self.access.is_credential(secret)).await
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
    headers::set(
        response.headers_mut(),
        [
            ("content-type", "text/plain; charset=utf-8"),
            ("x-content-type-options", "nosniff"),
            ("cache-control", "no-store"),
        ],
    );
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
            let visit = |url: &str| previews.visit(&Request::get(url).body(()).unwrap(), |_| Vec::new()).unwrap();
            assert_eq!(urls.best.replace(&visit(&urls.best).label, "LABEL"), expected);
            assert_eq!(visit(&urls.by_path).ticket.expires, urls.expires);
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
