//! An HTTP proxy through which the operator sends every outside connection.

use std::{fmt, io, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::Invalid;

const REPLY_BYTES: usize = 8192;

/// `http://[USER:PASSWORD@]HOST[:PORT]`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct UpstreamProxy {
    url: String,
    address: String,
    /// A whole header line, or nothing.
    authorization: String,
}

impl UpstreamProxy {
    /// `to` is a checked name or an address, with a port.
    pub(crate) async fn connect(&self, to: &str) -> io::Result<TcpStream> {
        let failed = |error: io::Error| io::Error::other(format!("the upstream proxy failed: {error}"));
        let mut proxy = TcpStream::connect(&self.address).await.map_err(failed)?;
        let request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{}\r\n", self.authorization);
        proxy.write_all(request.as_bytes()).await.map_err(failed)?;
        // A byte at a time, since what follows the reply is the server's.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\r\n\r\n") && reply.len() < REPLY_BYTES {
            reply.push(proxy.read_u8().await.map_err(failed)?);
        }
        match status(&reply) {
            Some(200..300) => Ok(proxy),
            Some(status) => Err(io::Error::other(format!("the upstream proxy answered with status {status}"))),
            None => Err(io::Error::other("the upstream proxy's answer is not HTTP")),
        }
    }
}

pub(crate) fn status(reply: &[u8]) -> Option<u16> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(reply).ok().filter(httparse::Status::is_complete).and(response.code)
}

fn percent_decode(text: &str) -> Option<Vec<u8>> {
    let mut parts = text.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (code, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    Some(bytes)
}

fn parse(url: &str) -> Option<UpstreamProxy> {
    let rest = url.strip_prefix("http://")?;
    let rest = rest.strip_suffix('/').unwrap_or(rest);
    let (authorization, server) = match rest.rsplit_once('@') {
        Some((credentials, server)) => {
            let credentials = BASE64_STANDARD.encode(percent_decode(credentials)?);
            (format!("Proxy-Authorization: Basic {credentials}\r\n"), server)
        }
        None => (String::new(), rest),
    };
    let authority = http::uri::Authority::from_str(server).ok().filter(|authority| !authority.host().is_empty())?;
    let port = if authority.host() == server { 80 } else { authority.port_u16()? };
    Some(UpstreamProxy { url: url.into(), address: format!("{}:{port}", authority.host()), authorization })
}

impl TryFrom<String> for UpstreamProxy {
    type Error = Invalid;

    fn try_from(url: String) -> Result<Self, Invalid> {
        parse(&url).ok_or_else(|| Invalid("an upstream proxy is written as http://[USER:PASSWORD@]HOST[:PORT]".into()))
    }
}

impl From<UpstreamProxy> for String {
    fn from(proxy: UpstreamProxy) -> Self {
        proxy.url
    }
}

/// Without the password.
impl fmt::Debug for UpstreamProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.address)
    }
}
