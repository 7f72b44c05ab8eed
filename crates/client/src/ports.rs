//! TCP into and out of a sandbox. It goes through the API, so it works under every network policy.

use std::{convert::Infallible, fmt, net::SocketAddr, sync::Arc, time::Duration};

use futures::TryStreamExt;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    Error, ErrorReason, Result, Sandbox, Stream, Tunnel,
    connection::call,
    limits::MAX_FORWARDED,
    options::wire_duration,
    proto::{self, open_reverse_port_response::Kind, tunnel_request::open::Target},
};

/// After a failure to accept, which is most often for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// For [`Sandbox::preview_url`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PreviewOptions(proto::CreatePreviewUrlRequest);

impl PreviewOptions {
    /// An hour by default.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.0.lifetime = wire_duration(lifetime);
        self
    }
}

impl Sandbox {
    /// The TCP ports that the guest listens on. The guest chose the programs' names.
    pub async fn ports(&self) -> Result<Vec<proto::ListeningPort>> {
        let request = proto::ListPortsRequest { sandbox_id: self.id().into() };
        Ok(call!(self.connection, Idempotent, ports.list_ports(request)).await?.ports)
    }

    /// Connects to the server on this port, whichever of the guest's addresses it is bound to.
    pub async fn connect(&self, port: u16) -> Result<Tunnel> {
        Tunnel::open(&self.connection, self.id(), Target::Port(port.into())).await
    }

    /// Joins each connection to `listener` with the guest's `port`, 512 at a time. One that fails is reset, and its
    /// error goes to `on_failure`. This ends only when a connection finds the sandbox gone or the token refused.
    /// Dropping it resets the open connections.
    pub async fn forward(
        &self,
        listener: TcpListener,
        port: u16,
        mut on_failure: impl FnMut(Error),
    ) -> Result<Infallible> {
        let mut open = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if open.len() < MAX_FORWARDED => match accepted {
                    Ok((socket, _)) => drop(open.spawn(self.clone().relay_to_sandbox(socket, port))),
                    Err(source) => {
                        on_failure(Error::Local { action: "can't accept a connection".into(), source });
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
                Some(ended) = open.join_next() => if let Ok(Err(error)) = ended {
                    use ErrorReason::{PermissionDenied, SandboxNotFound, TenantNotFound, Unauthenticated};
                    if matches!(error.reason(), PermissionDenied | SandboxNotFound | TenantNotFound | Unauthenticated) {
                        return Err(error);
                    }
                    on_failure(error);
                },
            }
        }
    }

    async fn relay_to_sandbox(self, socket: TcpStream, port: u16) -> Result<()> {
        match self.connect(port).await {
            Ok(tunnel) => tunnel.relay(socket).await,
            Err(error) => {
                let _ = socket.set_zero_linger();
                Err(error)
            }
        }
    }

    /// Listens on the guest's loopback, and answers once its programs can connect.
    pub async fn listen(&self, port: u16) -> Result<ReversePort> {
        let request = proto::OpenReversePortRequest { sandbox_id: self.id().into(), port: port.into() };
        let mut messages = self.connection.resuming_stream(
            request,
            |raw, request| async move { raw.ports().open_reverse_port(request).await },
            |_, _| {},
        );
        match messages.try_next().await?.and_then(|message| message.kind) {
            Some(Kind::Listening(_)) => Ok(ReversePort { sandbox: self.clone(), messages }),
            _ => Err(Error::Protocol("it didn't say that the port was open".into())),
        }
    }

    /// A URL with which anybody can reach this port over HTTP and WebSockets, until it expires.
    pub async fn preview_url(&self, port: u16, options: PreviewOptions) -> Result<proto::CreatePreviewUrlResponse> {
        let request = proto::CreatePreviewUrlRequest { sandbox_id: self.id().into(), port: port.into(), ..options.0 };
        call!(self.connection, Idempotent, ports.create_preview_url(request)).await
    }
}

/// A port on a guest's loopback whose connections come to us. It lasts through pauses, rollbacks and restarts of the
/// daemon, until it is dropped.
pub struct ReversePort {
    sandbox: Sandbox,
    messages: Stream<proto::OpenReversePortResponse>,
}

impl ReversePort {
    /// The next connection from the guest. One that isn't accepted within 30 s is reset.
    pub async fn accept(&mut self) -> Result<Tunnel> {
        loop {
            let id = self.next_id().await?;
            match take(&self.sandbox, id).await {
                Err(error) if matches!(error.reason(), ErrorReason::ConnectionLost | ErrorReason::EpochEnded) => {}
                taken => return taken,
            }
        }
    }

    /// Joins each connection from the guest with the first of `server`'s addresses that answers, 512 at a time. One
    /// that fails is reset, and its error goes to `on_failure`. This ends only when the port does. Dropping it resets
    /// the open connections.
    pub async fn forward(mut self, server: &[SocketAddr], mut on_failure: impl FnMut(Error)) -> Result<Infallible> {
        let (server, mut open) = (Arc::<[SocketAddr]>::from(server), JoinSet::new());
        loop {
            tokio::select! {
                id = self.next_id(), if open.len() < MAX_FORWARDED => {
                    open.spawn(relay_from_sandbox(self.sandbox.clone(), id?, server.clone()));
                }
                Some(ended) = open.join_next() => if let Ok(Err(error)) = ended {
                    on_failure(error);
                },
            }
        }
    }

    /// Safe to cancel.
    async fn next_id(&mut self) -> Result<String> {
        while let Some(message) = self.messages.try_next().await? {
            if let Some(Kind::ConnectionId(id)) = message.kind {
                return Ok(id);
            }
        }
        Err(Error::Protocol("it closed the port and gave no reason".into()))
    }
}

async fn take(sandbox: &Sandbox, id: String) -> Result<Tunnel> {
    Tunnel::open(&sandbox.connection, sandbox.id(), Target::ConnectionId(id)).await
}

async fn relay_from_sandbox(sandbox: Sandbox, id: String, server: Arc<[SocketAddr]>) -> Result<()> {
    // The daemon logs a connection when it is taken. A server that saw it earlier could be missing from a rollback's
    // list of side effects.
    let tunnel = take(&sandbox, id).await?;
    match dial(&server).await {
        Ok(socket) => tunnel.relay(socket).await,
        Err(error) => {
            tunnel.reset();
            Err(error)
        }
    }
}

/// If none answers, the error is the first address's.
async fn dial(server: &[SocketAddr]) -> Result<TcpStream> {
    let mut failure = None;
    for address in server {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address));
        match connecting.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(socket) => return Ok(socket),
            Err(source) => {
                failure.get_or_insert(Error::Local { action: format!("can't connect to {address}"), source })
            }
        };
    }
    Err(failure.unwrap_or_else(|| Error::Invalid("there is no address to forward to".into())))
}

impl fmt::Debug for ReversePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReversePort").field("sandbox", &self.sandbox).finish_non_exhaustive()
    }
}
