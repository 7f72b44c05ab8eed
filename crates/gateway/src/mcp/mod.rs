//! The Model Context Protocol, on standard input and output or over streamable HTTP.

mod delivery;
mod server;
mod text;
mod tools;
mod workspace;

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
};

use axum::{Router, body::Body, extract::Request, middleware, routing::any};
pub use delivery::Delivery;
use parking_lot::Mutex;
use rmcp::{
    ServiceExt,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use sandtree_client::{Client, CreateOptions};
pub use server::Server;
pub use workspace::Workspace;

use crate::{
    caller::{self, Caller},
    limits,
    settings::McpSettings,
};

/// For [`Workspace::own`].
pub fn new_key() -> String {
    crate::new_id("stdio")
}

/// Until the client closes its end.
pub async fn serve_stdio(server: Server) -> io::Result<()> {
    let running = server.serve(rmcp::transport::stdio()).await.map_err(io::Error::other)?;
    running.waiting().await.map(drop).map_err(io::Error::other)
}

/// HTTP has no sessions. So each token has a sandbox, which is paused when unused, and found again by its label.
pub(crate) fn router(daemon: Client, settings: McpSettings) -> Router {
    let creation_locks = Arc::new(Mutex::new(HashMap::<String, Weak<tokio::sync::Mutex<()>>>::new()));
    let handle = async move |Caller { client, who }: Caller, request: Request| {
        let creation_lock = {
            let mut creation_locks = creation_locks.lock();
            creation_locks.retain(|_, creation_lock| creation_lock.strong_count() > 0);
            let creation_lock = creation_locks.get(&who.subject).and_then(Weak::upgrade).unwrap_or_default();
            creation_locks.insert(who.subject.clone(), Arc::downgrade(&creation_lock));
            creation_lock
        };
        let options = CreateOptions::template(&settings.template).network(settings.network.clone());
        let mut workspace = match who.sandbox_id.is_empty() {
            true => Workspace::own(client, who.subject, options),
            false => Workspace::given(client, who.sandbox_id),
        };
        workspace.creation_lock = creation_lock;
        // A page that rebinds its name to this machine has no token.
        let config = StreamableHttpServerConfig::default().disable_allowed_hosts().with_legacy_session_mode(false);
        let config = config.with_max_request_body_bytes(limits::BODY_BYTES);
        let service = StreamableHttpService::new(
            move || {
                let workspace = workspace.clone();
                Ok(Server::new(Delivery::Attachment, move |_| Ok(workspace.clone())))
            },
            Arc::new(NeverSessionManager::default()),
            config,
        );
        service.handle(request).await.map(Body::new)
    };
    Router::new().route("/mcp", any(handle)).route_layer(middleware::from_fn_with_state(daemon, caller::authenticate))
}
