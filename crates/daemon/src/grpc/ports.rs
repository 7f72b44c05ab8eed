//! `PortService`.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use sandtree_proto::v1::{
    self, open_reverse_port_response as reverse_response,
    port_service_server::PortService,
    tunnel_request::{self, open::Target},
    tunnel_response,
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Replies, Reply, replies, upload, wire};
use crate::{
    error::{Error, Result},
    guest::Link,
    ports::{self, Ports, Receiver, ReversePort, Sender, Tunnel},
    sandbox::{Sandbox, deleted},
};

#[derive(Clone)]
pub struct PortApi {
    pub(super) api: Api,
    pub(super) ports: Arc<Ports>,
}

#[tonic::async_trait]
impl PortService for PortApi {
    type TunnelStream = Replies<v1::TunnelResponse>;
    type OpenReversePortStream = Replies<v1::OpenReversePortResponse>;

    async fn list_ports(&self, request: Request<v1::ListPortsRequest>) -> Reply<v1::ListPortsResponse> {
        let (api, request) = self.api.call(request)?;
        let sandbox = api.using(&request.sandbox_id)?;
        let link = sandbox.woken().await?.commands.link.clone();
        Ok(Response::new(v1::ListPortsResponse { ports: sandbox.awake(ports::list(link)).await? }))
    }

    async fn tunnel(&self, request: Request<Streaming<v1::TunnelRequest>>) -> Reply<Self::TunnelStream> {
        let (api, mut requests) = self.api.call(request)?;
        let Some(tunnel_request::Kind::Open(open)) = upload::next_part(&mut requests).await?.kind else {
            return Err(out_of_order().into());
        };
        let sandbox = api.using(&open.sandbox_id)?;
        let Tunnel { sender, receiver } = match open.target {
            Some(Target::Port(port)) => {
                api.note.target(format!("port {port}"));
                self.ports.connect(sandbox, ports::port(port)?).await?
            }
            Some(Target::ConnectionId(id)) => {
                let (port, tunnel) = self.ports.take(sandbox, &id)?;
                api.note.target(format!("reverse port {port}"));
                tunnel
            }
            None => return Err(Error::invalid("a tunnel needs a port or a connection's id").into()),
        };
        let download = Download { receiver, closed: false, failure: in_background(send_all(requests, sender)) };
        let opened = tunnel_response::Kind::Opened(tunnel_response::Opened {});
        let kinds = stream::iter([Ok(opened)]).chain(replies(download, Download::next));
        Ok(Response::new(kinds.map(|kind| kind.map(|kind| v1::TunnelResponse { kind: Some(kind) })).boxed()))
    }

    async fn open_reverse_port(
        &self,
        request: Request<v1::OpenReversePortRequest>,
    ) -> Reply<Self::OpenReversePortStream> {
        let (api, request) = self.api.call(request)?;
        let (sandbox, in_use) = (api.sandbox(&request.sandbox_id)?, api.using(&request.sandbox_id)?);
        api.note.target(format!("reverse port {}", request.port));
        let port = sandbox.reverse_ports.reserve(ports::port(request.port)?)?;
        let link = in_use.woken().await?.commands.link.clone();
        in_use.awake(link.promptly(port.listen(&link))).await?;

        let (announce, ids) = mpsc::channel(1);
        let failure = in_background(async move { serve(&sandbox, &port, link, &announce).await });
        let connections = replies((ids, failure), |(mut ids, mut failure)| async move {
            tokio::select! {
                Some(id) = ids.recv() => Ok(Some((reverse_response::Kind::ConnectionId(id), (ids, failure)))),
                error = &mut failure => Err(error),
            }
        });
        let listening = reverse_response::Kind::Listening(reverse_response::Listening {});
        let kinds = stream::iter([Ok(listening)]).chain(connections);
        Ok(Response::new(kinds.map(|kind| kind.map(|kind| v1::OpenReversePortResponse { kind: Some(kind) })).boxed()))
    }

    async fn create_preview_url(
        &self,
        request: Request<v1::CreatePreviewUrlRequest>,
    ) -> Reply<v1::CreatePreviewUrlResponse> {
        let (api, request) = self.api.call(request)?;
        let sandbox = api.sandbox(&request.sandbox_id)?;
        api.note.target(format!("port {}", request.port));
        // A negative one is refused as too short.
        let lifetime = request.lifetime.map(|lifetime| Duration::try_from(lifetime).unwrap_or_default());
        let urls = self.ports.preview_urls(&api.caller, sandbox.id.clone(), ports::port(request.port)?, lifetime)?;
        let expire_time = Some(urls.expires.into());
        Ok(Response::new(v1::CreatePreviewUrlResponse { url: urls.best, path_url: urls.by_path, expire_time }))
    }
}

fn out_of_order() -> Error {
    Error::invalid("a tunnel is `open`, any number of `data`, then `close`")
}

/// Runs `work` whether or not the client reads its responses, until this is dropped. It returns only a failure.
fn in_background(work: impl Future<Output = Result<()>> + Send + 'static) -> BoxFuture<'static, Error> {
    let work = AbortOnDropHandle::new(tokio::spawn(work));
    async move {
        match work.await.map_err(Error::from).flatten() {
            Ok(()) => std::future::pending().await,
            Err(error) => error,
        }
    }
    .boxed()
}

async fn send_all(mut requests: Streaming<v1::TunnelRequest>, mut sender: Sender) -> Result<()> {
    let unreadable =
        |status: Status| Error::invalid(format!("could not read the tunnel's requests: {}", status.message()));
    loop {
        match requests.message().await.map_err(unreadable)?.and_then(|request| request.kind) {
            Some(tunnel_request::Kind::Data(data)) => {
                wire::check_chunk(&data)?;
                sender.send(data).await?;
            }
            Some(tunnel_request::Kind::Close(_)) => return sender.close().await,
            _ => return Err(out_of_order()),
        }
    }
}

struct Download {
    receiver: Receiver,
    closed: bool,
    /// Of the other direction.
    failure: BoxFuture<'static, Error>,
}

impl Download {
    async fn next(mut self) -> Result<Option<(tunnel_response::Kind, Self)>> {
        let next = async {
            if self.closed {
                return self.receiver.finish().await.map(|()| None);
            }
            let data = self.receiver.next().await?;
            self.closed = data.is_none();
            Ok(Some(
                data.map_or(tunnel_response::Kind::Closed(tunnel_response::Closed {}), tunnel_response::Kind::Data),
            ))
        };
        let kind = tokio::select! {
            biased;
            error = &mut self.failure => return Err(error),
            kind = next => kind?,
        };
        Ok(kind.map(|kind| (kind, self)))
    }
}

/// Keeps a reverse port open in one epoch after another.
async fn serve(
    sandbox: &Sandbox,
    port: &ReversePort,
    mut link: Arc<Link>,
    announce: &mpsc::Sender<String>,
) -> Result<()> {
    let mut views = sandbox.views();
    loop {
        let error = port.serve(&link, announce).await;
        if link.ended().is_none() {
            return Err(error);
        }
        let next = views.wait_for(|view| !Arc::ptr_eq(&view.commands.link, &link)).await;
        link = next.map_err(|_| deleted(&sandbox.id))?.commands.link.clone();
    }
}
