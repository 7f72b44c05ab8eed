//! HTTP APIs for programs that were written against other sandboxes, as routers for the front to serve. The gateway has
//! no token of its own: it makes each call with its caller's. Only the Arrakis API, whose client sends none, is given one.

mod arrakis;
mod e2b;
mod execute;
mod limits;
pub mod mcp;
mod settings;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use axum::{Router, extract::DefaultBodyLimit, middleware};
use sandtree_client::Client;
pub use sandtree_proxy::DaemonCredentials;
pub use sandtree_service::caller::e2b_key;
use sandtree_service::{caller, failure, json, new_id, request, tenants::Deletions};
pub use settings::{ArrakisSettings, Settings};

/// A request that began before its tenant's deletion can add something after it, so erasing once would not do.
const ERASE_EVERY: Duration = Duration::from_secs(1);

/// E2B, MCP and REST. `daemon` needs no token, and `folder` keeps what must outlast a restart.
/// `port` and `has_tls` are for the URLs that it gives out. Call it inside a tokio runtime.
pub fn router(
    daemon: Client,
    deletions: Deletions,
    credentials: DaemonCredentials,
    settings: Settings,
    port: u16,
    has_tls: bool,
    folder: PathBuf,
) -> io::Result<Router> {
    let e2b = e2b::Api::open(daemon.clone(), credentials, settings.e2b, port, has_tls, folder)?;
    let executions = Arc::new(execute::Registry::new(settings.execute.at_once.get().into()));
    tokio::spawn(e2b.clone().sweep_tokens(deletions.clone()));
    tokio::spawn(erase_deleted_tenants(deletions, e2b.clone(), executions.clone()));
    let others = Router::new()
        .nest("/api/v1", execute::router(daemon.clone(), executions))
        .merge(mcp::router(daemon, settings.mcp).route_layer(middleware::from_fn(json::limit)));
    Ok(e2b::router(e2b, others).layer(DefaultBodyLimit::max(limits::BODY_BYTES)))
}

async fn erase_deleted_tenants(deletions: Deletions, e2b: Arc<e2b::Api>, executions: Arc<execute::Registry>) {
    let is_deleted = |tenant: &str| deletions.contains(tenant);
    loop {
        tokio::time::sleep(ERASE_EVERY).await;
        e2b.erase(is_deleted);
        executions.erase(is_deleted);
    }
}

/// Every caller acts with `client`'s token.
pub fn arrakis_router(client: Client, settings: ArrakisSettings) -> Router {
    arrakis::router(client, settings).layer(DefaultBodyLimit::max(limits::BODY_BYTES))
}
