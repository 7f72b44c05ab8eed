//! What all sandboxes share: looking names up and dialling, from the daemon's own namespace.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::future::select_ok;
use nix::{
    setsockopt_impl, sockopt_impl,
    sys::socket::{setsockopt, sockopt},
};
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::{
    Authority, Ranges, UpstreamProxy,
    limits::{self, PATIENCE},
    resolver,
    rule::{Domain, Target},
    share::Shares,
};

const MOST_ADDRESSES: usize = 8;
/// How long one of a name's addresses is tried alone.
const HEAD_START: Duration = Duration::from_millis(300);
const KEEP_ALIVE_SECONDS: u32 = 120;
/// What may wait for a server that doesn't read. A fixed buffer would slow a distant one that does.
const UNSENT_BYTES: libc::c_int = 128 << 10;

sockopt_impl!(UnsentLimit, SetOnly, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, libc::c_int);

/// Why there is no connection, or no answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Denial {
    Refused(String),
    NoSuchName,
    Failed(String),
}

impl Denial {
    pub fn refused(why: impl Into<String>) -> Self {
        Self::Refused(why.into())
    }

    pub fn failed(why: impl fmt::Display) -> Self {
        Self::Failed(why.to_string())
    }
}

/// Where a name leads.
#[derive(Debug, Clone)]
pub enum Addresses {
    These(Arc<[IpAddr]>),
    /// The upstream proxy will look it up.
    Unknown,
}

type Resolver = dyn Fn(&str) -> Result<Vec<IpAddr>, Denial> + Send + Sync;

pub struct Outside {
    ranges: Ranges,
    upstream: Option<UpstreamProxy>,
    upstream_resolves: bool,
    pub(crate) authority: Authority,
    pub(crate) resolver: Arc<Resolver>,
    lookups: Arc<Semaphore>,
}

impl Outside {
    pub fn new(ranges: Ranges, authority: Authority) -> Self {
        let lookups = Arc::new(Semaphore::new(limits::DAEMON_LOOKUPS));
        Self {
            ranges,
            upstream: None,
            upstream_resolves: false,
            authority,
            resolver: Arc::new(resolver::look_up),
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
    pub(crate) async fn resolve(&self, name: &Domain, shares: &Shares) -> Result<Addresses, Denial> {
        if self.upstream_resolves {
            let local = !name.as_str().contains('.') || name.as_str().ends_with(".localhost");
            return if local { Err(Denial::refused("it is a local name")) } else { Ok(Addresses::Unknown) };
        }
        let (resolver, name) = (self.resolver.clone(), name.clone());
        let lookup = async {
            // The thread holds them, since it runs on after a time-out.
            let permits = (shares.lookup().await, self.lookups.clone().acquire_owned().await);
            let found = tokio::task::spawn_blocking(move || (resolver(name.as_str()), permits).0);
            found.await.map_err(Denial::failed)?
        };
        let found = timeout(PATIENCE, lookup).await.map_err(|_| Denial::failed("the lookup timed out"))??;
        Ok(Addresses::These(self.permitted(&found)?.into()))
    }

    fn permitted(&self, addresses: &[IpAddr]) -> Result<Vec<IpAddr>, Denial> {
        let mut denial = Denial::NoSuchName;
        let permitted = addresses.iter().copied().filter(|&address| {
            // The address stays out of the message: tenants read it, and it may describe the operator's network.
            self.ranges.check(address).map_err(|what| denial = Denial::refused(format!("it leads to {what}"))).is_ok()
        });
        let permitted: Vec<_> = permitted.take(MOST_ADDRESSES).collect();
        if permitted.is_empty() { Err(denial) } else { Ok(permitted) }
    }

    /// The only place that connects outwards. Also gives what it dialled, for the audit log.
    pub(crate) async fn dial(&self, target: &Target, addresses: &Addresses) -> Result<(TcpStream, String), Denial> {
        let attempts = async {
            let addresses = match (addresses, &self.upstream) {
                (Addresses::These(addresses), _) => self.permitted(addresses)?,
                (Addresses::Unknown, Some(proxy)) => {
                    let stream = proxy.connect(&target.to_string()).await.map_err(Denial::failed)?;
                    return Ok((stream, "looked up by the upstream proxy".into()));
                }
                (Addresses::Unknown, None) => return Err(Denial::NoSuchName),
            };
            let attempts = addresses.into_iter().zip(0..).map(|(address, place)| {
                Box::pin(async move {
                    if place > 0 {
                        sleep(HEAD_START * place).await;
                    }
                    self.connect((address, target.port).into()).await.map(|stream| (stream, address.to_string()))
                })
            });
            select_ok(attempts).await.map(|(connected, _)| connected).map_err(Denial::failed)
        };
        let (stream, dialled) =
            timeout(PATIENCE, attempts).await.map_err(|_| Denial::failed("the connection timed out"))??;
        tune(&stream).map_err(Denial::failed)?;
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
fn tune(stream: &TcpStream) -> io::Result<()> {
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &KEEP_ALIVE_SECONDS)?;
    setsockopt(stream, UnsentLimit, &UNSENT_BYTES)?;
    stream.set_nodelay(true)
}

impl fmt::Debug for Outside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outside")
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
        tune(&stream).unwrap();
        stream.writable().await.unwrap();
        while stream.try_write(&[0; 16 << 10]).is_ok() {}
        let mut unsent = 0;
        // SAFETY: the descriptor is open, and `unsent` outlives the call.
        unsafe { unsent_bytes(stream.as_raw_fd(), &raw mut unsent) }.unwrap();
        // The kernel fills its last packet past the limit.
        assert!((1..=UNSENT_BYTES + (64 << 10)).contains(&unsent), "{unsent}");
    }
}
