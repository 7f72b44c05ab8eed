//! HTTP faces for programs that were written against other sandboxes. The gateway has no token of its own: it makes each
//! call with its caller's. Only the Arrakis face, whose client sends none, is given one.

mod arrakis;
mod e2b;
mod execute;
mod limits;
pub mod mcp;
mod settings;

use std::{convert::Infallible, io, path::PathBuf};

use axum::{Router, extract::DefaultBodyLimit, middleware};
use sandtree_client::Client;
pub use sandtree_service::caller::e2b_key;
use sandtree_service::{caller, failure, json, new_id, request, server};
pub use settings::{ArrakisSettings, Settings};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// E2B, MCP and REST. `daemon` needs no token, and `folder` keeps what must outlast a restart.
pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    daemon: Client,
    settings: Settings,
    folder: PathBuf,
) -> io::Result<Infallible> {
    let e2b = e2b::Face::open(daemon.clone(), settings.e2b, listener.local_addr()?.port(), tls.is_some(), folder)?;
    let others = Router::new()
        .nest("/api/v1", execute::router(daemon.clone(), settings.execute))
        .merge(mcp::router(daemon, settings.mcp).route_layer(middleware::from_fn(json::limit)));
    Ok(server::serve(listener, tls, e2b::router(e2b, others).layer(DefaultBodyLimit::max(limits::BODY_BYTES))).await)
}

/// Every caller acts with `client`'s token.
pub async fn serve_arrakis(listener: TcpListener, client: Client, settings: ArrakisSettings) -> Infallible {
    server::serve(listener, None, arrakis::router(client, settings).layer(DefaultBodyLimit::max(limits::BODY_BYTES)))
        .await
}
