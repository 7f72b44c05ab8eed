//! What a preview changes in a request and in its response. The server sees a visitor of `localhost`, as its
//! developer does, so it passes its own checks of host and origin and never sees the ticket.

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{self, AsHeaderName},
};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;

use super::{PATH_PREFIX, Ticket};

const HOP_BY_HOP: [&str; 6] = ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];
/// Here and below, a name stands for all that start with it. These are meant for us, or tell of a proxy before us.
const NOT_FOR_GUESTS: [&str; 6] = ["expect", "forwarded", "http2-settings", "proxy-", "sandtree-", "x-forwarded-"];
/// These would steer a proxy before us, or reach beyond the preview's own origin.
const NOT_FROM_GUESTS: [&str; 7] =
    ["alt-svc", "clear-site-data", "grpc-", "proxy-", "strict-transport-security", "x-accel-", "x-sendfile"];
/// All that may be said in the daemon's own origin. Others would set its cookies, or have reports of its URLs sent.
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
pub enum Form {
    Host,
    Path,
}

pub struct Visit {
    pub ticket: Ticket,
    /// Tells that the token which made the ticket has ended.
    pub revoked: CancellationToken,
    pub form: Form,
    pub label: String,
}

impl Visit {
    /// What every path of the server has in front of it.
    fn prefix(&self) -> String {
        match self.form {
            Form::Host => String::new(),
            Form::Path => format!("{PATH_PREFIX}{}", self.label),
        }
    }

    /// For what the path form needs and the server knows nothing of.
    pub fn answer_ourselves<B>(&self, request: &Request<B>) -> Option<Response<Body>> {
        if self.form == Form::Host {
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

    /// `is_credential` knows the daemon's tokens. The server's own pass.
    pub fn inward(&self, headers: &mut HeaderMap, is_credential: impl Fn(&str) -> bool) {
        let local = format!("localhost:{}", self.ticket.port);
        remove_hop_by_hop(headers);
        for name in [header::ORIGIN, header::REFERER] {
            rewrite(headers, name, |url| self.own_path(url).map(|path| format!("http://{local}{path}")));
        }
        // HTTP/2 splits them. In the path form they are the daemon's host's, and not the server's.
        let cookies =
            headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
        headers.remove(header::COOKIE);
        if let (Form::Host, Ok(cookies)) = (self.form, HeaderValue::from_bytes(&cookies))
            && !cookies.is_empty()
        {
            headers.insert(header::COOKIE, cookies);
        }
        let signature = self.label.rsplit('-').next().unwrap_or_default().as_bytes();
        retain(headers, |name, value| {
            let is_token = name == header::AUTHORIZATION
                && String::from_utf8_lossy(value.as_bytes()).split_whitespace().nth(1).is_some_and(&is_credential);
            let has_ticket =
                value.as_bytes().windows(signature.len().max(1)).any(|part| part.eq_ignore_ascii_case(signature));
            !is_token && !has_ticket && !is_among(name, &NOT_FOR_GUESTS)
        });
        set(headers, [("host", &*local)]);
    }

    /// The server's path in an origin or a URL of this preview.
    fn own_path<'a>(&self, url: &'a str) -> Option<&'a str> {
        if self.form == Form::Path && url == "null" {
            return Some("");
        }
        let (authority, path) = split_url(url)?;
        match self.form {
            Form::Host => (authority.split('.').next() == Some(&self.label)).then_some(path),
            Form::Path => path.strip_prefix(&self.prefix()),
        }
    }

    pub fn outward(&self, headers: &mut HeaderMap) {
        remove_hop_by_hop(headers);
        retain(headers, |name, _| {
            !is_among(name, &NOT_FROM_GUESTS) && (self.form == Form::Host || is_among(name, &SAFE_IN_SHARED_ORIGIN))
        });
        rewrite(headers, header::LOCATION, |url| Some(self.prefix() + &self.local_path(url)?));
        // A domain would give the cookie to every other preview.
        for (_, cookie) in headers.iter_mut().filter(|(name, _)| *name == header::SET_COOKIE) {
            let is_domain = |part: &[u8]| {
                part.split(|&byte| byte == b'=')
                    .next()
                    .is_some_and(|key| key.trim_ascii().eq_ignore_ascii_case(b"domain"))
            };
            let parts = cookie.as_bytes().split(|&byte| byte == b';').enumerate();
            let kept: Vec<_> =
                parts.filter(|(index, part)| *index == 0 || !is_domain(part)).map(|(_, part)| part).collect();
            *cookie = HeaderValue::from_bytes(&kept.join(&b';')).unwrap_or(HeaderValue::from_static(""));
        }
        // A shared cache would go on serving it after the URL has expired.
        headers.append(header::CACHE_CONTROL, HeaderValue::from_static("private"));
        // Other sites are not told the URL, and two previews can't become one origin through `document.domain`.
        set(headers, [("referrer-policy", "same-origin"), ("origin-agent-cluster", "?1")]);
        if self.form == Form::Path {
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
        (is_local && port.parse() == Ok(self.ticket.port)).then(|| format!("/{}", path.trim_start_matches('/')))
    }
}

pub fn set<'a>(headers: &mut HeaderMap, pairs: impl IntoIterator<Item = (&'static str, &'a str)>) {
    for (name, value) in pairs {
        if let Ok(value) = HeaderValue::from_str(value) {
            headers.insert(name, value);
        }
    }
}

pub fn names_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Its authority, and all after that.
fn split_url(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://"))?;
    Some(rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len())))
}

fn is_among(name: &HeaderName, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_str().starts_with(start))
}

fn rewrite(headers: &mut HeaderMap, name: impl AsHeaderName, change: impl Fn(&str) -> Option<String>) {
    if let Some(value) = headers.get_mut(name)
        && let Some(changed) = value.to_str().ok().and_then(change).and_then(|text| text.try_into().ok())
    {
        *value = changed;
    }
}

fn retain(headers: &mut HeaderMap, keep: impl Fn(&HeaderName, &HeaderValue) -> bool) {
    let kept = headers.iter().filter(|(name, value)| keep(name, value));
    *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    // The body was not framed by it, and must not be on the next hop.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> = named.flat_map(|value| value.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests;
