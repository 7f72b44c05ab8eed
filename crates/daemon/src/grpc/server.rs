//! Puts the services behind the gate, and listens.

use std::{convert::Infallible, path::PathBuf, sync::Arc};

use anyhow::Context;
use futures::{FutureExt, future::join_all};
use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use sandtree_proto::builder::v1::builder_service_server::BuilderServiceServer;
use sandtree_proto::v1::{
    DESCRIPTOR, build_service_server::BuildServiceServer, code_service_server::CodeServiceServer,
    command_service_server::CommandServiceServer, daemon_service_server::DaemonServiceServer,
    desktop_service_server::DesktopServiceServer, diff_service_server::DiffServiceServer,
    file_service_server::FileServiceServer, operations_service_server::OperationsServiceServer,
    port_service_server::PortServiceServer, sandbox_service_server::SandboxServiceServer,
    secret_service_server::SecretServiceServer, snapshot_service_server::SnapshotServiceServer,
    template_service_server::TemplateServiceServer, token_service_server::TokenServiceServer,
};
use tonic::{body::Body, server::NamedService, service::Routes};
use tower::{Layer, ServiceExt, service_fn};

use super::{Api, builds::BuildApi, gate, ports::PortApi, tokens::TokenApi};
use crate::{
    Config,
    access::{
        Access,
        listener::{self, Answer, Listener},
        tls,
    },
    engine::Engine,
    ports::Ports,
    sandboxes::Sandboxes,
};

/// It needs no token, so a request must not be able to take much memory.
const HEALTH_REQUEST_BYTES: usize = 256;

async fn routes(api: &Api, access: &Arc<Access>, ports: &Arc<Ports>) -> anyhow::Result<Routes> {
    fn name<S: NamedService>(_: &S) -> &'static str {
        S::NAME
    }
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let mut routes = Routes::new(health.max_decoding_message_size(HEALTH_REQUEST_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    macro_rules! add {
        ($($service:expr),* $(,)?) => {$(
            let service = $service;
            reporter.set_service_status(name(&service), tonic_health::ServingStatus::Serving).await;
            routes = routes.add_service(service);
        )*};
    }
    let builds = BuildApi::new(api.clone(), access.clone());
    add!(
        BuildServiceServer::new(builds.clone()),
        BuilderServiceServer::new(builds),
        SandboxServiceServer::new(api.clone()),
        SnapshotServiceServer::new(api.clone()),
        CommandServiceServer::new(api.clone()),
        CodeServiceServer::new(api.clone()),
        DesktopServiceServer::new(api.clone()),
        FileServiceServer::new(api.clone()),
        DiffServiceServer::new(api.clone()),
        TemplateServiceServer::new(api.clone()),
        DaemonServiceServer::new(api.clone()),
        OperationsServiceServer::new(api.clone()),
        SecretServiceServer::new(api.clone()),
        PortServiceServer::new(PortApi { api: api.clone(), ports: ports.clone() }),
        TokenServiceServer::new(TokenApi { api: api.clone(), access: access.clone() }),
    );
    Ok(routes.prepare())
}

/// All that the listener serves.
struct Site {
    api: Api,
    access: Arc<Access>,
    ports: Arc<Ports>,
    routes: Routes,
}

impl Site {
    async fn answer(&self, request: Request<Body>) -> Response<Body> {
        if self.ports.claims(&request) {
            self.ports.preview(request).await
        } else if request
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
        {
            let call = |request| self.routes.clone().oneshot(request).map(|Ok(response)| response);
            gate::pass(&self.access, request, call).await
        } else if request.method() == Method::GET && request.uri().path() == gate::METRICS {
            gate::pass(&self.access, request, |_| self.api.metrics()).await
        } else {
            gate::plain(StatusCode::NOT_FOUND, "This is Sandtree's daemon. It serves gRPC, previews and /metrics.")
        }
    }
}

pub async fn serve(config: &Config, engine: Arc<Engine>, sandboxes: Arc<Sandboxes>) -> anyhow::Result<()> {
    let tls = tls::acceptor(config.settings.tls.as_ref(), config.exposed.ip())?;
    let known = sandboxes.clone();
    let exists = Box::new(move |id: &sandtree_store::SandboxId| known.get(id.as_str()).is_ok());
    let open = || Access::open(&config.settings, &config.token, engine.store.root(), exists);
    let access = Arc::new(tokio::task::block_in_place(open)?);
    let open = || Ports::open(config, engine.store.root(), sandboxes.clone(), access.clone());
    let ports = tokio::task::block_in_place(open)?;
    let stranger_deadline = engine.pace.scale(listener::STRANGER_DEADLINE);

    let api = Api::new(config, engine, sandboxes);
    let site = Arc::new(Site {
        api: api.clone(),
        routes: routes(&api, &access, &ports).await?,
        ports,
        access: access.clone(),
    });
    let recorded = api.engine.ops.layer().layer(service_fn(move |request| {
        let site = site.clone();
        async move { Ok::<_, Infallible>(site.answer(request).await) }
    }));
    let answer: Answer =
        Arc::new(move |request| recorded.clone().oneshot(request).map(|Ok(response)| response).boxed());

    let bind =
        |path: &PathBuf| listener::bind_unix(path).with_context(|| format!("could not listen on {}", path.display()));
    let sockets = config.sockets.iter().map(bind).collect::<anyhow::Result<Vec<_>>>()?;
    let tcp = listener::bind_tcp(config.listen).with_context(|| format!("could not listen on {}", config.listen))?;
    tracing::info!(listen = %config.listen, tls = tls.is_some(), sockets = ?config.sockets, "serving");
    let listener = Listener::new(answer, stranger_deadline);
    let unix = join_all(sockets.into_iter().map(|socket| listener.serve_unix(socket)));
    tokio::join!(unix, listener.serve_tcp(tcp, tls), access.run());
    Ok(())
}
