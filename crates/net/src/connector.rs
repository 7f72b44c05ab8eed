//! What all sandboxes share: looking names up and dialling, from the daemon's own namespace.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::future::{BoxFuture, select_ok};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::{
    Authority, Ranges, UpstreamProxy,
    concurrency::SandboxLimits,
    error::Denial,
    limits::{self, SETUP_TIMEOUT},
    resolver,
    rule::{Domain, Target},
};

const MAX_ADDRESSES: usize = 8;
/// How long one of a name's addresses is tried alone.
const HEAD_START: Duration = Duration::from_millis(300);
const KEEP_ALIVE: Duration = Duration::from_secs(120);
/// What may wait for a server that doesn't read. A fixed buffer would slow a distant one that does.
const UNSENT_BYTES: u32 = 128 << 10;

/// Where a name leads.
#[derive(Debug, Clone)]
pub enum Addresses {
    Resolved(Arc<[IpAddr]>),
    /// The upstream proxy will look it up.
    Unknown,
}

type Resolver = dyn Fn(&str) -> BoxFuture<'static, Result<Vec<IpAddr>, Denial>> + Send + Sync;

pub struct Connector {
    ranges: Ranges,
    upstream: Option<UpstreamProxy>,
    upstream_resolves: bool,
    pub(crate) authority: Authority,
    pub(crate) resolver: Arc<Resolver>,
    lookups: Semaphore,
}

impl Connector {
    pub fn new(ranges: Ranges, authority: Authority) -> Self {
        let lookups = Semaphore::new(limits::DAEMON_LOOKUPS);
        Self {
            ranges,
            upstream: None,
            upstream_resolves: false,
            authority,
            resolver: Arc::new(|name| Box::pin(resolver::look_up(name.into()))),
            lookups,
        }
    }

    /// With `resolves` the proxy is given names, and it alone can keep them from leading to forbidden addresses.
    pub fn through(self, proxy: UpstreamProxy, resolves: bool) -> Self {
        Self { upstream: Some(proxy), upstream_resolves: resolves, ..self }
    }

    /// In PEM, for guests to trust.
    pub fn certificate(&self) -> &str {
        self.authority.certificate()
    }

    /// Gives only addresses that are not forbidden.
    pub(crate) async fn resolve(&self, name: &Domain, concurrency: &SandboxLimits) -> Result<Addresses, Denial> {
        if self.upstream_resolves {
            let local = !name.as_str().contains('.') || name.as_str().ends_with(".localhost");
            return if local { Err(Denial::refused("it is a local name")) } else { Ok(Addresses::Unknown) };
        }
        let lookup = async {
            let _permits = (concurrency.lookup().await, self.lookups.acquire().await);
            (self.resolver)(name.as_str()).await
        };
        let found = timeout(SETUP_TIMEOUT, lookup).await.map_err(|_| Denial::failed("the lookup timed out"))??;
        Ok(Addresses::Resolved(self.permitted(&found)?.into()))
    }

    fn permitted(&self, addresses: &[IpAddr]) -> Result<Vec<IpAddr>, Denial> {
        let mut denial = Denial::NoSuchName;
        let permitted = addresses.iter().copied().filter(|&address| {
            // The address stays out of the message: tenants read it, and it may describe the operator's network.
            self.ranges.check(address).map_err(|what| denial = Denial::refused(format!("it leads to {what}"))).is_ok()
        });
        let permitted: Vec<_> = permitted.take(MAX_ADDRESSES).collect();
        if permitted.is_empty() { Err(denial) } else { Ok(permitted) }
    }

    /// The only place that connects outwards. Also gives what it dialled, for the audit log.
    pub(crate) async fn dial(&self, target: &Target, addresses: &Addresses) -> Result<(TcpStream, String), Denial> {
        let attempts = async {
            let addresses = match (addresses, &self.upstream) {
                (Addresses::Resolved(addresses), _) => self.permitted(addresses)?,
                (Addresses::Unknown, Some(proxy)) => {
                    let stream = proxy.connect(&target.to_string()).await.map_err(Denial::failed)?;
                    return Ok((stream, "looked up by the upstream proxy".into()));
                }
                (Addresses::Unknown, None) => return Err(Denial::NoSuchName),
            };
            let attempts = addresses.into_iter().zip(0..).map(|(address, position)| {
                Box::pin(async move {
                    if position > 0 {
                        sleep(HEAD_START * position).await;
                    }
                    self.connect((address, target.port).into()).await.map(|stream| (stream, address.to_string()))
                })
            });
            select_ok(attempts).await.map(|(connected, _)| connected).map_err(Denial::failed)
        };
        let (stream, dialled) =
            timeout(SETUP_TIMEOUT, attempts).await.map_err(|_| Denial::failed("the connection timed out"))??;
        set_socket_options(&stream).map_err(Denial::failed)?;
        Ok((stream, dialled))
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        match &self.upstream {
            Some(proxy) => proxy.connect(&address.to_string()).await,
            None => TcpStream::connect(address).await,
        }
    }
}

/// A guest's own keep-alives end at the proxy, so a server that has vanished would hold its connection for ever.
fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE))?;
    socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
    stream.set_nodelay(true)
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("ranges", &self.ranges)
            .field("upstream", &self.upstream)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    nix::ioctl_read_bad!(unsent_bytes, libc::SIOCOUTQNSD, libc::c_int);

    #[tokio::test]
    async fn little_waits_for_a_server_that_does_not_read() {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(server.local_addr().unwrap()).await.unwrap();
        set_socket_options(&stream).unwrap();
        stream.writable().await.unwrap();
        while stream.try_write(&[0; 16 << 10]).is_ok() {}
        let mut unsent: libc::c_int = 0;
        // SAFETY: the descriptor is open, and `unsent` outlives the call.
        unsafe { unsent_bytes(stream.as_raw_fd(), &raw mut unsent) }.unwrap();
        // The kernel fills its last packet past the limit.
        assert!((1..=UNSENT_BYTES + (64 << 10)).contains(&unsent.cast_unsigned()), "{unsent}");
    }
}
