//! From an address to an HTTP/2 channel: over a Unix socket, TCP or TLS.

use std::{io, net::IpAddr, path::PathBuf, time::Duration};

use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tonic::transport::{Channel, Endpoint, Uri};

use crate::{Config, Error, Result, proto::MAX_CHUNK_BYTES, tls::Tls};

/// A stream that nobody reads holds at most its own window of the connection's, so it takes five hundred of them to
/// block the others.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;
/// The largest chunk and its headers travel as one frame. HTTP/2's default would make 65 of them, and as many writes.
const FRAME_BYTES: u32 = 2 << 20;
const _: () = assert!(FRAME_BYTES as usize > MAX_CHUNK_BYTES);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// A daemon on one emulated CPU can be silent for a long time and still be well.
const PING_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
enum Address {
    Unix(PathBuf),
    Tcp { uri: Uri, host: String, port: u16, tls: bool },
}

impl Address {
    fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let (tls, default_port) = match scheme {
            "unix" => return rest.starts_with('/').then(|| Self::Unix(rest.into())),
            "http" => (false, 80),
            "https" => (true, 443),
            _ => return None,
        };
        let authority = Some(rest.trim_end_matches('/')).filter(|text| !text.contains(['/', '@', '?', '#']))?;
        let uri: Uri = format!("{scheme}://{authority}").parse().ok()?;
        let host = uri.host().filter(|host| !host.is_empty())?;
        // `Uri` reads a port that is out of range as none.
        let port = if host == authority { default_port } else { uri.port_u16()? };
        Some(Self::Tcp { host: host.trim_matches(['[', ']']).into(), uri, port, tls })
    }
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// Connects at the first call, and again whenever the connection has broken.
pub(crate) fn channel(config: &Config) -> Result<Channel> {
    let url = &config.url;
    let address = Address::parse(url).ok_or_else(|| {
        Error::Invalid(format!(
            "the daemon's address must be https://HOST:PORT, http://HOST:PORT or unix:///PATH, not {url}"
        ))
    })?;
    if tokio::runtime::Handle::try_current().is_err() {
        return Err(Error::Invalid("a client must be made inside a tokio runtime".into()));
    }
    Ok(match address {
        Address::Unix(path) => lazy(Uri::from_static("http://localhost"), move || UnixStream::connect(path.clone())),
        Address::Tcp { uri, host, port, tls: true } => {
            let tls = Tls::new(&host, config.ca_file.as_deref())?;
            lazy(uri, move || {
                let (tls, stream) = (tls.clone(), tcp(host.clone(), port));
                async move { tls.connect(stream.await?).await }
            })
        }
        Address::Tcp { uri, host, port, .. } if config.allow_cleartext || is_loopback(&host) => {
            lazy(uri, move || tcp(host.clone(), port))
        }
        Address::Tcp { .. } => {
            return Err(Error::Invalid(format!(
                "{url} is not on this machine, and the token would cross the network in clear text; use https://, or \
                 set SANDTREE_ALLOW_CLEARTEXT=1 if the way there is private"
            )));
        }
    })
}

async fn tcp(host: String, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host.as_str(), port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn lazy<S, F>(origin: Uri, connect: impl Fn() -> F + Send + 'static) -> Channel
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = io::Result<S>> + Send + 'static,
{
    // The deadline is inside the connector, so that tonic marks its passing as a request that was never sent.
    let connector = tower::service_fn(move |_| {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, connect());
        async move { connecting.await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map(TokioIo::new) }
    });
    // With its own TLS compiled in, tonic would want to handle an https address itself.
    Endpoint::from_static("http://localhost")
        .origin(origin)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect_with_connector_lazy(connector)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_scheme_a_host_and_at_most_a_port() {
        let parts = |url| match Address::parse(url) {
            Some(Address::Tcp { host, port, tls, .. }) => (host, port, tls),
            other => panic!("{url}: {other:?}"),
        };
        assert_eq!(parts("https://example.test/"), ("example.test".into(), 443, true));
        assert_eq!(parts("http://[::1]:7070"), ("::1".into(), 7070, false));
        assert_eq!(parts("http://[::1]"), ("::1".into(), 80, false));
        for bad in ["", "host:1", "ftp://h", "http://", "http://:1", "http://h:65536", "http://h:x", "unix://s"] {
            assert_eq!(Address::parse(bad), None, "{bad}");
        }
        for bad in ["https://h/path", "https://localhost@h", "https://h?localhost", "https://h h"] {
            assert_eq!(Address::parse(bad), None, "{bad}");
        }
    }

    /// A channel connects only at its first call, and none is made here.
    #[tokio::test]
    async fn clear_text_stays_on_this_machine_unless_allowed() {
        for near in ["localhost:1", "127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            assert!(channel(&Config::new(format!("http://{near}"), "token")).is_ok(), "{near}");
        }
        for far in ["192.0.2.1:1", "localhost.test:1", "127.0.0.1.test:1", "[2001:db8::1]:1"] {
            let mut config = Config::new(format!("http://{far}"), "token");
            assert!(channel(&config).unwrap_err().to_string().contains("clear text"), "{far}");
            config.allow_cleartext = true;
            assert!(channel(&config).is_ok(), "{far}");
        }
    }
}
