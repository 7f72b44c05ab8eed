//! The Model Context Protocol, on standard input and output or over streamable HTTP.

mod text;
mod tools;
mod workspace;

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
};

use axum::{Router, body::Body, extract::Request, middleware, routing::any};
use parking_lot::Mutex;
use rmcp::{
    ServiceExt,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use sandtree_client::{Client, CreateOptions, ExpiryAction};
pub use workspace::{Source, Workspace};

use crate::{
    caller::{self, Caller},
    limits,
    settings::McpSettings,
};

/// Until the client closes its end.
pub async fn serve_stdio(workspace: Arc<Workspace>) -> io::Result<()> {
    let running = tools::Tools(workspace).serve(rmcp::transport::stdio()).await.map_err(io::Error::other)?;
    running.waiting().await.map(drop).map_err(io::Error::other)
}

/// HTTP has no sessions. So each token has a sandbox, which is paused when unused, and found again by its label.
pub(crate) fn router(daemon: Client, settings: McpSettings) -> Router {
    let turns = Arc::new(Mutex::new(HashMap::<String, Weak<tokio::sync::Mutex<()>>>::new()));
    let handle = async move |Caller { client, who }: Caller, request: Request| {
        let turn = {
            let mut turns = turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&who.subject).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(who.subject.clone(), Arc::downgrade(&turn));
            turn
        };
        let options = CreateOptions::template(&settings.template).network(settings.network.clone());
        let source = match who.sandbox_id.is_empty() {
            true => Source::New(Box::new(options.idle_time(limits::SESSION_IDLE, ExpiryAction::Pause))),
            false => Source::Given(who.sandbox_id),
        };
        let workspace = Arc::new(Workspace::known_as(client, source, who.subject, turn));
        // A page that rebinds its name to this machine has no token.
        let config = StreamableHttpServerConfig::default().disable_allowed_hosts().with_legacy_session_mode(false);
        let config = config.with_max_request_body_bytes(limits::BODY_BYTES);
        let service = StreamableHttpService::new(
            move || Ok(tools::Tools(workspace.clone())),
            Arc::new(NeverSessionManager::default()),
            config,
        );
        service.handle(request).await.map(Body::new)
    };
    Router::new().route("/mcp", any(handle)).route_layer(middleware::from_fn_with_state(daemon, caller::admit))
}
