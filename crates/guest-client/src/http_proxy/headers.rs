//! What a preview changes in a request and in its response, after the proxy's own filters. The server sees a visitor of
//! `localhost`, as its developer does, so it passes its own checks of host and origin and never sees the ticket.

use std::time::SystemTime;

use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{self, AsHeaderName},
};
use sandtree_proxy::headers::{is_among, retain, set};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;

use crate::ports::Port;

pub const PATH_PREFIX: &str = "/preview/";
/// All that may be said in the daemon's own origin. Others would set its cookies, or have reports of its URLs sent.
/// A name stands for all that start with it.
const SAFE_IN_SHARED_ORIGIN: [&str; 13] = [
    "accept-ranges",
    "allow",
    "cache-control",
    "content-",
    "date",
    "etag",
    "expires",
    "last-modified",
    "location",
    "retry-after",
    "sec-websocket-",
    "vary",
    "x-",
];
/// Without `allow-same-origin`.
const NO_ORIGIN: &str =
    "sandbox allow-downloads allow-forms allow-modals allow-pointer-lock allow-popups allow-scripts";
/// Which a page with no origin needs to read its own server. Whoever has the URL may read it anyway.
const READABLE: [(&str, &str); 2] = [("access-control-allow-origin", "*"), ("access-control-expose-headers", "*")];

/// Where the URL has its ticket.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum UrlForm {
    Host,
    Path,
}

pub struct PreviewRequest {
    pub port: Port,
    pub expires: SystemTime,
    /// Tells that the token which made the ticket has ended.
    pub revoked: CancellationToken,
    pub form: UrlForm,
    pub label: String,
}

impl PreviewRequest {
    /// What every path of the server has in front of it.
    fn prefix(&self) -> String {
        match self.form {
            UrlForm::Host => String::new(),
            UrlForm::Path => format!("{PATH_PREFIX}{}", self.label),
        }
    }

    /// For what the path form needs and the server knows nothing of.
    pub fn local_response<B>(&self, request: &Request<B>) -> Option<Response<Body>> {
        if self.form == UrlForm::Host {
            return None;
        }
        let mut response = Response::new(Body::empty());
        if request.uri().path() == self.prefix() {
            let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
            set(response.headers_mut(), [("location", &*format!("{}/{query}", self.prefix()))]);
            *response.status_mut() = StatusCode::PERMANENT_REDIRECT;
        } else if request.method() == Method::OPTIONS
            && request.headers().contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
        {
            let any = [("access-control-allow-methods", "*"), ("access-control-allow-headers", "*, authorization")];
            set(response.headers_mut(), READABLE.into_iter().chain(any));
            *response.status_mut() = StatusCode::NO_CONTENT;
        } else {
            return None;
        }
        Some(response)
    }

    pub fn target(&self, url: &Uri) -> Option<Uri> {
        let target = url.path_and_query()?.as_str().strip_prefix(&self.prefix())?;
        target.parse().ok().filter(|_| target.starts_with('/'))
    }

    pub fn rewrite_request(&self, headers: &mut HeaderMap) {
        let local = format!("localhost:{}", self.port);
        for name in [header::ORIGIN, header::REFERER] {
            rewrite(headers, name, |url| self.own_path(url).map(|path| format!("http://{local}{path}")));
        }
        // They are the daemon's host's, and not the server's.
        if self.form == UrlForm::Path {
            headers.remove(header::COOKIE);
        }
        let signature = self.label.rsplit('-').next().unwrap_or_default().as_bytes();
        retain(headers, |_, value| {
            !value.as_bytes().windows(signature.len().max(1)).any(|part| part.eq_ignore_ascii_case(signature))
        });
        set(headers, [("host", &*local)]);
    }

    /// The server's path in an origin or a URL of this preview.
    fn own_path<'a>(&self, url: &'a str) -> Option<&'a str> {
        if self.form == UrlForm::Path && url == "null" {
            return Some("");
        }
        let (authority, path) = split_url(url)?;
        match self.form {
            UrlForm::Host => (authority.split('.').next() == Some(&self.label)).then_some(path),
            UrlForm::Path => path.strip_prefix(&self.prefix()),
        }
    }

    pub fn rewrite_response(&self, headers: &mut HeaderMap) {
        retain(headers, |name, _| self.form == UrlForm::Host || is_among(name, &SAFE_IN_SHARED_ORIGIN));
        rewrite(headers, header::LOCATION, |url| Some(self.prefix() + &self.local_path(url)?));
        // A shared cache would go on serving it after the URL has expired.
        headers.append(header::CACHE_CONTROL, HeaderValue::from_static("private"));
        // Other sites are not told the URL, and two previews can't become one origin through `document.domain`.
        set(headers, [("referrer-policy", "same-origin"), ("origin-agent-cluster", "?1")]);
        if self.form == UrlForm::Path {
            headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(NO_ORIGIN));
            set(headers, READABLE);
        }
    }

    /// The path, if the server means one of its own.
    fn local_path(&self, url: &str) -> Option<String> {
        if url.starts_with('/') && !url.starts_with("//") {
            return Some(url.into());
        }
        let (authority, path) = split_url(url)?;
        let (host, port) = authority.rsplit_once(':').unwrap_or((authority, "80"));
        let is_local = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]"].contains(&host);
        (is_local && port.parse() == Ok(self.port)).then(|| format!("/{}", path.trim_start_matches('/')))
    }
}

/// Its authority, and all after that.
fn split_url(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://"))?;
    Some(rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len())))
}

fn rewrite(headers: &mut HeaderMap, name: impl AsHeaderName, change: impl Fn(&str) -> Option<String>) {
    if let Some(value) = headers.get_mut(name)
        && let Some(changed) = value.to_str().ok().and_then(change).and_then(|text| text.try_into().ok())
    {
        *value = changed;
    }
}

#[cfg(test)]
mod tests;
