//! `PortService`.

use std::time::Duration;

use futures::{FutureExt, future::BoxFuture};
use sandtree_common::{Error, Result, bail};
use sandtree_guest_client::ports::{self, Receiver, Sender, Tunnel};
use sandtree_proto::v1::{
    self, open_reverse_port_response as reverse_response,
    tunnel_request::{self, open::Target},
    tunnel_response,
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Call,
    handler::{Replies, Requests},
    upload, wire,
};

pub async fn list_ports(call: Call, request: v1::ListPortsRequest) -> Result<v1::ListPortsResponse> {
    Ok(v1::ListPortsResponse { ports: call.context.using(&request.sandbox_id)?.listening_ports().await? })
}

pub async fn tunnel(call: Call, mut requests: Requests<v1::TunnelRequest>) -> Result<Replies<v1::TunnelResponse>> {
    let Some(tunnel_request::Kind::Open(open)) = upload::next_part(&mut requests).await?.kind else {
        return Err(out_of_order());
    };
    let sandbox = call.context.using(&open.sandbox_id)?;
    let Tunnel { sender, receiver } = match open.target {
        Some(Target::Port(port)) => {
            call.context.audit.target(format!("port {port}"));
            sandbox.connect(ports::port(port)?, false).await?
        }
        Some(Target::ConnectionId(id)) => {
            let (port, tunnel) = sandbox.accept(&id)?;
            call.context.audit.target(format!("reverse port {port}"));
            tunnel
        }
        None => bail!(InvalidArgument, "a tunnel needs a port or a connection's id"),
    };
    let download = Download { receiver, closed: false, failure: in_background(send_all(requests, sender)) };
    let opened = tunnel_response::Kind::Opened(tunnel_response::Opened {});
    let replies = Replies::unfold(download, Download::next).starting_with(opened);
    Ok(replies.map(|kind| v1::TunnelResponse { kind: Some(kind) }))
}

pub async fn reverse(call: Call, request: v1::OpenReversePortRequest) -> Result<Replies<v1::OpenReversePortResponse>> {
    let sandbox = call.context.using(&request.sandbox_id)?;
    call.context.audit.target(format!("reverse port {}", request.port));
    let port = sandbox.open_reverse_port(ports::port(request.port)?).await?;

    let (announce, ids) = mpsc::channel(1);
    let failure = in_background(port.serve(announce));
    let connections = Replies::unfold((ids, failure), |(mut ids, mut failure)| async move {
        tokio::select! {
            Some(id) = ids.recv() => Ok(Some((reverse_response::Kind::ConnectionId(id), (ids, failure)))),
            error = &mut failure => Err(error),
        }
    });
    let listening = reverse_response::Kind::Listening(reverse_response::Listening {});
    Ok(connections.starting_with(listening).map(|kind| v1::OpenReversePortResponse { kind: Some(kind) }))
}

pub async fn preview_url(call: Call, request: v1::CreatePreviewUrlRequest) -> Result<v1::CreatePreviewUrlResponse> {
    let sandbox = call.context.sandbox(&request.sandbox_id)?;
    call.context.audit.target(format!("port {}", request.port));
    // A negative one is refused as too short.
    let lifetime = request.lifetime.map(|lifetime| Duration::try_from(lifetime).unwrap_or_default());
    let (caller, port) = (call.context.caller(), ports::port(request.port)?);
    let maker = call.api.access.credential(caller)?;
    let urls = call.api.previews.issue(sandbox.id().clone(), port, lifetime, maker.as_ref(), caller.expires)?;
    let expire_time = Some(urls.expires.into());
    Ok(v1::CreatePreviewUrlResponse { url: urls.best, path_url: urls.by_path, expire_time })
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

async fn send_all(mut requests: Requests<v1::TunnelRequest>, mut sender: Sender) -> Result<()> {
    loop {
        match requests.next().await?.and_then(|request| request.kind) {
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
