//! Serves HTTP/2, and HTTP/1.1 with upgrades, on each connection. tonic's own server can't upgrade.

#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    fs::{self, File, Permissions},
    io,
    net::SocketAddr,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use http::{Extensions, Request, Response};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use sandtree_proxy::RequestBody;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, UnixListener, unix::UCred},
};
use tokio_rustls::TlsAcceptor;
use tonic::{body::Body, transport::server::Connected};
use tower::BoxError;

use super::{LocalUser, connection_limits::ConnectionLimits};

const STREAMS_PER_CONNECTION: u32 = 2048;
const HEADER_BYTES: u32 = 64 << 10;
/// Room for a client's chunk in one frame. A client with no token can make the daemon hold this much.
const FRAME_BYTES: u32 = 512 << 10;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Far above one stream's, so that uploads into programs that don't read can't stall a connection's other calls.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
/// A client that has vanished must not hold a command back for ever.
const KEEP_ALIVE: Duration = Duration::from_secs(300);
/// For the handshakes, and a request with a good token.
pub const UNAUTHENTICATED_DEADLINE: Duration = Duration::from_secs(30);
const BACKLOG: u32 = 1024;

/// Answers a request. Its extensions hold the [`Connection`](super::Connection), tonic's description of the peer and, on a
/// Unix socket, the [`LocalUser`].
pub type Answer = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

#[derive(Clone)]
pub struct Listener {
    answer: Answer,
    http: Arc<Builder<TokioExecutor>>,
    limits: Arc<ConnectionLimits>,
    unauthenticated_deadline: Duration,
}

impl Listener {
    pub fn new(answer: Answer, unauthenticated_deadline: Duration) -> Self {
        let mut http = Builder::new(TokioExecutor::new());
        http.http1()
            .timer(TokioTimer::new())
            .header_read_timeout(unauthenticated_deadline)
            .max_buf_size(HEADER_BYTES as usize);
        http.http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .max_pending_accept_reset_streams(STREAMS_PER_CONNECTION as usize)
            .max_header_list_size(HEADER_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE);
        Self { answer, http: Arc::new(http), limits: Arc::default(), unauthenticated_deadline }
    }

    /// It never returns.
    pub async fn serve_tcp(&self, listener: TcpListener, tls: Option<TlsAcceptor>) {
        loop {
            let (stream, _) = accept(|| listener.accept()).await;
            // It fails only on a connection that has ended already.
            let _ = stream.set_nodelay(true);
            self.spawn(stream, tls.clone(), None);
        }
    }

    /// It never returns.
    pub async fn serve_unix(&self, listener: UnixListener) {
        loop {
            let (stream, _) = accept(|| listener.accept()).await;
            let credentials = stream.peer_cred().ok();
            self.spawn(stream, None, credentials);
        }
    }

    fn spawn(&self, stream: impl Stream + Connected, tls: Option<TlsAcceptor>, credentials: Option<UCred>) {
        let (this, connection, mut peer) = (self.clone(), self.limits.enter(), Extensions::new());
        peer.insert(connection.clone());
        peer.insert(stream.connect_info());
        if let Some(credentials) = credentials {
            peer.insert(LocalUser::new(credentials.uid(), credentials.gid()));
        }
        tokio::spawn(async move {
            let serve = async {
                match tls {
                    Some(tls) => this.serve_connection(tls.accept(stream).await?, peer).await,
                    None => this.serve_connection(stream, peer).await,
                }
            };
            tokio::select! {
                result = serve => drop(result.inspect_err(|error| tracing::debug!(%error, "a connection failed"))),
                () = connection.until_evicted(this.unauthenticated_deadline) => {}
            }
        });
    }

    fn serve_connection(&self, stream: impl Stream, peer: Extensions) -> BoxFuture<'static, Result<(), BoxError>> {
        let answer = self.answer.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().extend(peer.clone());
            answer(RequestBody::wrap(request).map(Body::new)).map(Ok::<_, Infallible>)
        });
        self.http.serve_connection_with_upgrades(TokioIo::new(stream), service).into_owned().boxed()
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// Running out of descriptors passes, and must neither end the daemon nor make it spin.
async fn accept<T, F: Future<Output = io::Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!(%error, "could not accept a connection"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

pub fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Goes through the folder's descriptor, since a socket address holds only about 107 bytes.
pub fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
    fs::create_dir_all(folder)?;
    let folder = File::open(folder)?;
    let short = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
    // The store's lock has shown that no other daemon serves here. Any error shows again in `bind`.
    let _ = fs::remove_file(&short);
    let listener = UnixListener::bind(&short)?;
    // The gate admits callers, so that a new member of the group need not log in again, and others are told why not.
    fs::set_permissions(&short, Permissions::from_mode(0o666))?;
    Ok(listener)
}
