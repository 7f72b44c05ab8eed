//! Connections into and out of a sandbox. A sandbox with an open connection is not idle.

use std::sync::Arc;

use futures::future::BoxFuture;
use sandtree_common::{Error, Result, limits};
use sandtree_guest_client::{
    Link,
    ports::{self, Port, ReversePort, Tunnel, TunnelOwner},
};
use sandtree_net::Tracked;
use sandtree_proto::v1;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::SandboxHandle;
use crate::sandbox::{Sandbox, deleted};

/// What a reverse port is on, as the guest sees it.
const REVERSE_HOST: &str = "localhost";

struct OpenConnection {
    sandbox: SandboxHandle,
    /// For a connection that the guest opened, which a rollback lists as a side effect.
    outward: Option<Tracked>,
    _permits: Vec<OwnedSemaphorePermit>,
}

impl TunnelOwner for OpenConnection {
    fn awake<'a>(&'a self, work: BoxFuture<'a, Result<()>>) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.sandbox.awake(work))
    }

    fn guest_sent(&self) {
        self.outward.iter().for_each(Tracked::sent);
    }
}

/// Dropping it closes the port.
pub struct ReversePortHandle {
    sandbox: Arc<Sandbox>,
    port: ReversePort,
    link: Arc<Link>,
}

impl ReversePortHandle {
    /// Announces its connections by their ids, in one epoch after another. It is no use of the sandbox.
    pub async fn serve(mut self, announce: mpsc::Sender<String>) -> Result<()> {
        let mut views = self.sandbox.views.clone();
        loop {
            let error = self.port.serve(&self.link, &announce).await;
            if self.link.ended().is_none() {
                return Err(error);
            }
            let next = views.wait_for(|view| !Arc::ptr_eq(&view.commands.link, &self.link)).await;
            self.link = next.map_err(|_| deleted(&self.sandbox.id))?.commands.link.clone();
        }
    }
}

impl SandboxHandle {
    pub async fn listening_ports(&self) -> Result<Vec<v1::ListeningPort>> {
        self.awake(ports::list(self.link().await?)).await
    }

    fn open_connection(self, is_preview: bool) -> Result<OpenConnection> {
        let Sandbox { id, previews, connections, .. } = &*self.sandbox;
        let counted = [
            (previews, limits::PREVIEW_REQUESTS, "preview requests"),
            (connections, limits::TUNNELS, "tunnels and preview requests"),
        ];
        let permits = counted[usize::from(!is_preview)..].iter().map(|(free, most, what)| {
            Arc::clone(free)
                .try_acquire_owned()
                .map_err(|_| Error::limit_reached(format!("sandbox {id} has {most} {what} open already")))
        });
        Ok(OpenConnection { _permits: permits.collect::<Result<_>>()?, sandbox: self.in_use(), outward: None })
    }

    /// Wakes the sandbox.
    pub async fn connect(self, port: Port, is_preview: bool) -> Result<Tunnel> {
        let connection = self.open_connection(is_preview)?;
        Tunnel::connect(connection.sandbox.link().await?, port, connection).await
    }

    /// Takes a connection that one of the sandbox's reverse ports has announced.
    pub fn accept(self, connection_id: &str) -> Result<(Port, Tunnel)> {
        let (port, task) = self.sandbox.reverse_ports.take(connection_id)?;
        let mut connection = self.open_connection(false)?;
        connection.outward = Some(connection.sandbox.sandbox.egress.track(REVERSE_HOST, port.get()));
        Ok((port, Tunnel::new(task, connection)))
    }

    pub async fn open_reverse_port(&self, port: Port) -> Result<ReversePortHandle> {
        let (port, link) = (self.sandbox.reverse_ports.reserve(port)?, self.link().await?);
        self.awake(link.answered(port.listen(&link))).await?;
        Ok(ReversePortHandle { sandbox: self.sandbox.clone(), port, link })
    }
}
