//! The HTTP/2 connection, its token, and when a call is tried again.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::{
    Request, Response, Status, Streaming,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};
use tonic_health::pb::health_client::HealthClient;

use crate::{
    Config, Error, Result, Stream,
    proto::{
        command_service_client::CommandServiceClient, daemon_service_client::DaemonServiceClient,
        diff_service_client::DiffServiceClient, file_service_client::FileServiceClient,
        sandbox_service_client::SandboxServiceClient, snapshot_service_client::SnapshotServiceClient,
        template_service_client::TemplateServiceClient,
    },
};

/// A stream that nobody reads holds at most its own window of the connection's, so it takes a thousand of them to
/// block the others.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// A daemon on one emulated CPU can be silent for a long time and still be well.
const PING_TIMEOUT: Duration = Duration::from_secs(120);
/// A page of a thousand long paths or command lines is more than tonic's default.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// A channel that adds the token to every call.
pub type Transport = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// The generated stubs, authenticated, with no retries: for what the rest of this crate doesn't offer.
#[derive(Clone)]
pub struct Raw(Transport);

macro_rules! stubs {
    ($($name:ident: $stub:ident),*) => {$(
        pub fn $name(&self) -> $stub<Transport> {
            $stub::new(self.0.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
        }
    )*};
}

impl Raw {
    stubs!(
        commands: CommandServiceClient, daemon: DaemonServiceClient, diffs: DiffServiceClient, files: FileServiceClient,
        health: HealthClient, sandboxes: SandboxServiceClient, snapshots: SnapshotServiceClient,
        templates: TemplateServiceClient
    );

    pub fn transport(&self) -> Transport {
        self.0.clone()
    }
}

#[derive(Clone)]
pub(crate) struct Connection {
    channel: Channel,
    bearer: Bearer,
    shared: Arc<Shared>,
}

struct Shared {
    url: String,
    retry_for: Duration,
    answered: AtomicBool,
}

/// What happens if the daemon gets a request twice.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Repeat {
    Harmless,
    /// Tried again only if it was never sent.
    Harmful,
}

/// Makes a call: `call!(connection, Harmless, stub.method(request))`. The request is built once, so that a retry
/// carries the same request id.
macro_rules! call {
    ($connection:expr, $repeat:ident, $stub:ident.$method:ident($request:expr)) => {
        $connection.call($crate::connection::Repeat::$repeat, $request, |raw, request| async move {
            raw.$stub().$method(request).await
        })
    };
}

/// Collects every page of a list.
macro_rules! list {
    ($connection:expr, $stub:ident.$method:ident($request:expr).$items:ident) => {{
        let mut request = $request;
        request.page_size = 1000;
        let mut items = Vec::new();
        loop {
            let page = $crate::connection::call!($connection, Harmless, $stub.$method(request.clone())).await?;
            let stuck = page.$items.is_empty() && page.next_page_token == request.page_token;
            items.extend(page.$items);
            if page.next_page_token.is_empty() {
                break Ok(items);
            }
            if stuck || items.len() > $crate::connection::MAX_LIST_ITEMS {
                break Err($crate::Error::Refused("a list that doesn't end within a million entries".into()));
            }
            request.page_token = page.next_page_token;
        }
    }};
}

pub(crate) use {call, list};

pub(crate) const MAX_LIST_ITEMS: usize = 1_000_000;

pub(crate) fn request_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

impl Connection {
    pub fn new(config: Config) -> Result<Self> {
        let Config { url, token, retry_for } = config;
        let bearer = bearer(&token)?;
        Ok(Self {
            channel: channel(&url)?,
            bearer,
            shared: Arc::new(Shared { url, retry_for, answered: false.into() }),
        })
    }

    pub fn with_token(&self, token: &str) -> Result<Self> {
        Ok(Self { bearer: bearer(token)?, ..self.clone() })
    }

    pub fn url(&self) -> &str {
        &self.shared.url
    }

    pub fn raw(&self) -> Raw {
        Raw(InterceptedService::new(self.channel.clone(), self.bearer.clone()))
    }

    /// Every result from the wire passes through here, to record that the daemon has answered.
    pub fn check<T>(&self, result: Result<T, Status>) -> Result<T> {
        let result = result.map_err(|status| Error::from_status(status, self.url()));
        if !matches!(result, Err(Error::Unreachable { .. })) {
            self.shared.answered.store(true, Ordering::Relaxed);
        }
        result
    }

    pub async fn call<Q: Clone, A, F>(&self, repeat: Repeat, request: Q, send: impl Fn(Raw, Q) -> F) -> Result<A>
    where
        F: Future<Output = Result<Response<A>, Status>>,
    {
        let mut retry = self.retry();
        loop {
            match self.check(send(self.raw(), request.clone()).await) {
                Ok(response) => return Ok(response.into_inner()),
                Err(error @ Error::Unreachable { sent: false, .. }) => retry.after(error).await?,
                Err(error) if repeat == Repeat::Harmless => retry.after(error).await?,
                Err(error) => return Err(error),
            }
        }
    }

    /// Runs `attempt` again from its start for as long as it fails transiently.
    pub async fn repeat<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let mut retry = self.retry();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => retry.after(error).await?,
            }
        }
    }

    pub fn stream<M: Send + 'static, T: 'static>(&self, messages: Streaming<M>, convert: fn(M) -> T) -> Stream<T> {
        let connection = self.clone();
        messages.map(move |message| connection.check(message)).map_ok(convert).boxed()
    }

    pub fn retry(&self) -> Retry {
        Retry { shared: self.shared.clone(), first_failure: None }
    }
}

/// The patience of one call.
pub(crate) struct Retry {
    shared: Arc<Shared>,
    first_failure: Option<Instant>,
}

impl Retry {
    /// Waits before the next attempt, or gives the error back if there should be none.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        let failing_for = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let answered = self.shared.answered.load(Ordering::Relaxed);
        if !error.is_transient() || !answered || failing_for >= self.shared.retry_for {
            return Err(error);
        }
        let pause = (failing_for / 2).clamp(Duration::from_millis(50), Duration::from_secs(1));
        tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
        Ok(())
    }

    /// The call made progress, so the next failure starts a new wait.
    pub fn reset(&mut self) {
        self.first_failure = None;
    }
}

fn bearer(token: &str) -> Result<Bearer> {
    let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| Error::Invalid("the token has characters that no token has".into()))?;
    value.set_sensitive(true);
    Ok(Bearer(value))
}

fn channel(url: &str) -> Result<Channel> {
    let invalid =
        || Error::Invalid(format!("the daemon's address must be http://HOST:PORT or unix:///PATH, not {url}"));
    if tokio::runtime::Handle::try_current().is_err() {
        return Err(Error::Invalid("a client must be made inside a tokio runtime".into()));
    }
    let tune = |endpoint: Endpoint| {
        endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
    };
    if let Some(path) = url.strip_prefix("unix://").filter(|path| path.starts_with('/')) {
        let path = PathBuf::from(path);
        let connector = tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        return Ok(tune(Endpoint::from_static("http://localhost")).connect_with_connector_lazy(connector));
    }
    let authority = url.strip_prefix("http://").ok_or_else(invalid)?.trim_end_matches('/');
    if authority.is_empty() || authority.contains(['/', '@', '?', '#']) {
        return Err(invalid());
    }
    Ok(tune(Endpoint::from_shared(format!("http://{authority}")).map_err(|_| invalid())?).connect_lazy())
}
