//! Listens, and lets in only callers with the token.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use sandtree_proto::v1::{
    DESCRIPTOR, command_service_server::CommandServiceServer, daemon_service_server::DaemonServiceServer,
    diff_service_server::DiffServiceServer, file_service_server::FileServiceServer,
    sandbox_service_server::SandboxServiceServer, snapshot_service_server::SnapshotServiceServer,
    template_service_server::TemplateServiceServer,
};
use sha2::{Digest, Sha256};
use tokio::{net::UnixListener, sync::Semaphore};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    Request, Status,
    server::NamedService,
    service::{Interceptor, Routes, interceptor::InterceptedService},
    transport::{Server, server::TcpIncoming},
};

use super::Api;
use crate::{
    Config,
    engine::Engine,
    error::{Error, Reason},
    inspectors::Inspectors,
    limits,
    sandboxes::Sandboxes,
    templates::Templates,
};

const STREAMS_PER_CONNECTION: u32 = 2048;
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// Far above one stream's, so that uploads into programs that don't read can't stall a connection's other calls.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
/// A client that has vanished must not hold a command back for ever.
const KEEP_ALIVE: Duration = Duration::from_secs(300);

/// Holds the token's hash. Comparing hashes tells a caller nothing by its timing.
#[derive(Clone)]
struct Gate([u8; 32]);

impl Interceptor for Gate {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").and_then(|header| header.to_str().ok());
        let token = header
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let problem = match token {
            Some((_, token)) if Sha256::digest(token.trim())[..] == self.0 => return Ok(request),
            Some(_) => "the token is wrong",
            None => "the call has no token: send the header `authorization: Bearer TOKEN`",
        };
        Err(Error::new(Reason::Unauthenticated, problem).into())
    }
}

async fn routes(api: Api, gate: Gate) -> anyhow::Result<Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let mut routes = Routes::new(health)
        .add_service(InterceptedService::new(reflection().build_v1()?, gate.clone()))
        .add_service(InterceptedService::new(reflection().build_v1alpha()?, gate.clone()));
    macro_rules! add {
        ($($server:ident),*) => {$(
            routes = routes.add_service($server::with_interceptor(api.clone(), gate.clone()));
            reporter.set_service_status($server::<Api>::NAME, tonic_health::ServingStatus::Serving).await;
        )*};
    }
    add!(
        SandboxServiceServer,
        SnapshotServiceServer,
        CommandServiceServer,
        FileServiceServer,
        DiffServiceServer,
        TemplateServiceServer,
        DaemonServiceServer
    );
    Ok(routes)
}

/// Goes through the folder's descriptor, since a socket address holds only about 107 bytes.
fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
    fs::create_dir_all(folder)?;
    let folder = File::open(folder)?;
    let short = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
    // The store's lock has shown that no other daemon serves here. Any error shows again in `bind`.
    let _ = fs::remove_file(&short);
    let listener = UnixListener::bind(&short)?;
    // The token is what admits a caller, here as on loopback.
    fs::set_permissions(&short, Permissions::from_mode(0o666))?;
    Ok(listener)
}

pub async fn serve(config: &Config, engine: Arc<Engine>, sandboxes: Arc<Sandboxes>) -> anyhow::Result<()> {
    let templates = Arc::new(Templates::new(engine.clone()));
    let (inspectors, transfers) = (Inspectors::new(engine.clone()), Arc::new(Semaphore::new(limits::TRANSFERS)));
    let api = Api {
        engine,
        sandboxes,
        templates,
        inspectors,
        requests: Arc::default(),
        transfers,
        emulated: config.emulated,
    };
    let routes = routes(api, Gate(Sha256::digest(&config.token).into())).await?;
    let unix = bind_unix(&config.socket).with_context(|| format!("could not listen on {}", config.socket.display()))?;
    let tcp = TcpIncoming::bind(config.listen).with_context(|| format!("could not listen on {}", config.listen))?;
    let server = || {
        Server::builder()
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .http2_max_pending_accept_reset_streams(Some(STREAMS_PER_CONNECTION as usize))
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(STREAM_WINDOW_BYTES / 4)
            .http2_keepalive_interval(Some(KEEP_ALIVE))
            .http2_keepalive_timeout(Some(KEEP_ALIVE))
            .add_routes(routes.clone())
    };
    tracing::info!(listen = %config.listen, socket = ?config.socket, "serving");
    tokio::try_join!(
        server().serve_with_incoming(UnixListenerStream::new(unix)),
        server().serve_with_incoming(tcp.with_nodelay(Some(true))),
    )?;
    Ok(())
}
