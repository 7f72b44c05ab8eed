//! The headers that never cross between a caller and a guest.

use http::{HeaderMap, HeaderName, HeaderValue, header};

const HOP_BY_HOP: [&str; 6] = ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];
/// In these two lists, a name stands for all that start with it. These are meant for us, or tell of a proxy before us.
const NOT_FOR_GUESTS: [&str; 6] = ["expect", "forwarded", "http2-settings", "proxy-", "sandtree-", "x-forwarded-"];
/// These would steer a proxy before us, or reach beyond the guest's own origin.
const NOT_FROM_GUESTS: [&str; 7] =
    ["alt-svc", "clear-site-data", "grpc-", "proxy-", "strict-transport-security", "x-accel-", "x-sendfile"];
/// Those in which the daemon or the front takes a token.
const CREDENTIAL_HEADERS: [&str; 3] = ["authorization", "x-access-token", "x-api-key"];

/// `is_credential` knows the daemon's tokens. Those of the guest's own server pass.
pub fn filter_request(headers: &mut HeaderMap, is_credential: impl Fn(&str) -> bool) {
    remove_hop_by_hop(headers);
    retain(headers, |name, value| {
        let has_credential = CREDENTIAL_HEADERS.contains(&name.as_str())
            && String::from_utf8_lossy(value.as_bytes()).split_whitespace().any(&is_credential);
        !has_credential && !is_among(name, &NOT_FOR_GUESTS)
    });
    // HTTP/2 splits them.
    let cookies =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
    headers.remove(header::COOKIE);
    if let Ok(cookies) = HeaderValue::from_bytes(&cookies)
        && !cookies.is_empty()
    {
        headers.insert(header::COOKIE, cookies);
    }
}

pub fn filter_response(headers: &mut HeaderMap) {
    remove_hop_by_hop(headers);
    retain(headers, |name, _| !is_among(name, &NOT_FROM_GUESTS));
    // A domain would give the cookie to every other sandbox.
    for (_, cookie) in headers.iter_mut().filter(|(name, _)| *name == header::SET_COOKIE) {
        let is_domain = |part: &[u8]| {
            part.split(|&byte| byte == b'=').next().is_some_and(|key| key.trim_ascii().eq_ignore_ascii_case(b"domain"))
        };
        let parts = cookie.as_bytes().split(|&byte| byte == b';').enumerate();
        let kept: Vec<_> =
            parts.filter(|(index, part)| *index == 0 || !is_domain(part)).map(|(_, part)| part).collect();
        *cookie = HeaderValue::from_bytes(&kept.join(&b';')).unwrap_or(HeaderValue::from_static(""));
    }
}

pub fn set<'a>(headers: &mut HeaderMap, pairs: impl IntoIterator<Item = (&'static str, &'a str)>) {
    for (name, value) in pairs {
        if let Ok(value) = HeaderValue::from_str(value) {
            headers.insert(name, value);
        }
    }
}

pub(crate) fn names_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Whether the name starts with any of these.
pub fn is_among(name: &HeaderName, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_str().starts_with(start))
}

pub fn retain(headers: &mut HeaderMap, keep: impl Fn(&HeaderName, &HeaderValue) -> bool) {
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
