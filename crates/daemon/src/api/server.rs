//! Sends each request to the previews or through the gate, and listens.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use futures::{FutureExt, future::join_all};
use http::{Request, Response};
use sandtree_node::Node;
use sandtree_proto::v1;
use sandtree_store::SandboxId;
use tonic::body::Body;
use tower::ServiceExt;

use super::{
    Api, Call, audit, gate,
    methods::{self, METHODS, METRICS, Method},
};
use crate::{
    auth::{Access, Answer, Listener, listener, tls},
    builds::Builds,
    config::Config,
    previews::{Key, Previews},
};

/// It needs no token, so a request must not be able to take much memory.
const HEALTH_REQUEST_BYTES: usize = 256;

async fn standard_services() -> anyhow::Result<tonic::service::Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    for (service, _) in
        METHODS.keys().filter(|path| path.starts_with("/sandtree.")).filter_map(|path| path[1..].split_once('/'))
    {
        reporter.set_service_status(service, tonic_health::ServingStatus::Serving).await;
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = tonic::service::Routes::new(health.max_decoding_message_size(HEALTH_REQUEST_BYTES));
    Ok(routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?).prepare())
}

async fn answer(api: Arc<Api>, request: Request<Body>) -> Response<Body> {
    let (path, is_grpc) = (request.uri().path(), audit::is_grpc(request.headers()));
    if api.previews.claims(&request) {
        api.previews.serve(&api.node, &api.access, request).await
    } else if is_grpc && methods::is_open(path) {
        api.standard.clone().oneshot(request).map(|Ok(response)| response).await
    } else if is_grpc || request.method() == http::Method::GET && path == METRICS {
        let handle = |method: &Method, context, request| (method.handler)(Call { api: api.clone(), context }, request);
        gate::pass(&api.access, &api.node, request, handle).await
    } else {
        gate::plain(http::StatusCode::NOT_FOUND, "This is Sandtree's daemon. It serves gRPC, previews and /metrics.")
    }
}

/// `folder` holds the tokens and the previews' key.
pub async fn serve(config: &Config, node: Arc<Node>, folder: &Path) -> anyhow::Result<()> {
    let (settings, known) = (&config.settings, node.clone());
    let tls = tls::acceptor(settings.tls.as_ref(), config.exposed.ip())?;
    let exists = Box::new(move |id: &SandboxId| known.sandbox_unchecked(id).is_ok());
    let access = Arc::new(Access::open(settings.jwt.as_ref(), &config.token, folder, exists)?);
    // Release 0.1 kept no list of tenants.
    for tenant in access.tokens.tenants() {
        node.ensure_tenant(&tenant).await?;
    }
    let previews = Previews::new(&settings.previews, Key::open(folder)?, config.exposed.port(), tls.is_some())?;
    let denied_ranges = config.network().deny_ranges.iter().map(ToString::to_string).collect();
    let builds = Builds { settings: settings.images.clone(), denied_ranges, ..Default::default() };
    let api = Arc::new(Api { node, access: access.clone(), builds, previews, standard: standard_services().await? });
    let recorded: Answer = Arc::new(move |request| {
        let api = api.clone();
        async move { audit::record(api.node.observer(), request, |request| answer(api.clone(), request)).await }.boxed()
    });

    let bind =
        |path: &PathBuf| listener::bind_unix(path).with_context(|| format!("could not listen on {}", path.display()));
    let sockets = config.sockets.iter().map(bind).collect::<anyhow::Result<Vec<_>>>()?;
    let tcp = listener::bind_tcp(config.listen).with_context(|| format!("could not listen on {}", config.listen))?;
    tracing::info!(listen = %config.listen, tls = tls.is_some(), sockets = ?config.sockets, "serving");
    let listener = Listener::new(recorded, config.time_scale().scale(listener::UNAUTHENTICATED_DEADLINE));
    let unix = join_all(sockets.into_iter().map(|socket| listener.serve_unix(socket)));
    tokio::join!(unix, listener.serve_tcp(tcp, tls), access.run());
    Ok(())
}
