//! The connection, who the caller is, and when a call is tried again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use tonic::{
    Request, Response, Status, Streaming,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use crate::{Config, Error, Raw, Result, Stream, transport};

/// A channel that adds the token, and the tenant if there is one, to every call.
pub type Transport = InterceptedService<Channel, Credentials>;

#[derive(Clone)]
pub struct Credentials {
    bearer: Option<AsciiMetadataValue>,
    tenant: Option<AsciiMetadataValue>,
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in [("authorization", &self.bearer), ("sandtree-tenant", &self.tenant)] {
            if let Some(value) = value {
                request.metadata_mut().insert(name, value.clone());
            }
        }
        Ok(request)
    }
}

#[derive(Clone)]
pub(crate) struct Connection {
    channel: Channel,
    credentials: Credentials,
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
    /// Tried again only if it was never sent, or was turned away for its rate.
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
        request.page_size = $crate::connection::PAGE_SIZE;
        let mut items = Vec::new();
        loop {
            let page = $crate::connection::call!($connection, Harmless, $stub.$method(request.clone())).await?;
            let last = page.next_page_token.is_empty();
            let stuck = !last && page.$items.is_empty() && page.next_page_token == request.page_token;
            items.extend(page.$items);
            if stuck || items.len() > $crate::limits::MAX_LIST_ITEMS {
                break Err($crate::Error::Refused("a list that doesn't end within a million entries".into()));
            }
            if last {
                break Ok(items);
            }
            request.page_token = page.next_page_token;
        }
    }};
}

pub(crate) use {call, list};

pub(crate) const PAGE_SIZE: u32 = 1000;

pub(crate) fn request_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

impl Connection {
    pub fn new(config: Config) -> Result<Self> {
        let tenant = config.tenant.as_deref().map(tenant).transpose()?;
        Ok(Self {
            credentials: Credentials { bearer: bearer(&config.token)?, tenant },
            channel: transport::channel(&config)?,
            shared: Arc::new(Shared { url: config.url, retry_for: config.retry_for, answered: false.into() }),
        })
    }

    pub fn with_token(&self, token: &str) -> Result<Self> {
        Ok(Self { credentials: Credentials { bearer: bearer(token)?, tenant: None }, ..self.clone() })
    }

    pub fn with_tenant(&self, name: &str) -> Result<Self> {
        let mut connection = self.clone();
        connection.credentials.tenant = Some(tenant(name)?);
        Ok(connection)
    }

    pub fn url(&self) -> &str {
        &self.shared.url
    }

    pub fn raw(&self) -> Raw {
        Raw(self.clone())
    }

    pub fn transport(&self) -> Transport {
        InterceptedService::new(self.channel.clone(), self.credentials.clone())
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
                Err(error) if repeat == Repeat::Harmless || error.did_nothing() => retry.after(error).await?,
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

    /// A call's messages, across breaks: it makes the call again, with a request that `advance` has kept up to date.
    pub fn lasting<Q, M, F>(&self, request: Q, send: fn(Raw, Q) -> F, advance: fn(&mut Q, &M)) -> Stream<M>
    where
        Q: Clone + Send + 'static,
        M: Send + 'static,
        F: Future<Output = Result<Response<Streaming<M>>, Status>> + Send + 'static,
    {
        let start = (self.clone(), request, None::<Streaming<M>>);
        let messages = stream::try_unfold(start, move |(connection, mut request, mut open)| async move {
            let mut retry = connection.retry();
            loop {
                let next = match &mut open {
                    Some(messages) => messages.message().await,
                    None => match send(connection.raw(), request.clone()).await {
                        Ok(response) => open.insert(response.into_inner()).message().await,
                        Err(status) => Err(status),
                    },
                };
                match connection.check(next) {
                    Ok(None) => return Ok(None),
                    Ok(Some(message)) => {
                        advance(&mut request, &message);
                        return Ok(Some((message, (connection, request, open))));
                    }
                    Err(error) => {
                        open = None;
                        retry.after(error).await?;
                    }
                }
            }
        });
        messages.boxed()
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
        let left = self.shared.retry_for.saturating_sub(failing_for);
        // A delay that outlasts our patience is not worth starting.
        let asked = error.retry_after().unwrap_or_default();
        if !error.is_transient() || !answered || asked >= left {
            return Err(error);
        }
        // On top of what the daemon asked for, so that calls that were turned away together don't return together.
        let pause = (failing_for / 2).clamp(Duration::from_millis(50), Duration::from_secs(1));
        tokio::time::sleep(asked + pause.mul_f64(rand::random_range(0.5..1.0))).await;
        Ok(())
    }

    /// The call made progress, so the next failure starts a new wait.
    pub fn reset(&mut self) {
        self.first_failure = None;
    }
}

fn bearer(token: &str) -> Result<Option<AsciiMetadataValue>> {
    if token.is_empty() {
        return Ok(None);
    }
    let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| Error::Invalid("the token has characters that no token has".into()))?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// The daemon checks the name. This only keeps out what a header can't carry.
fn tenant(name: &str) -> Result<AsciiMetadataValue> {
    let fits = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic());
    name.parse().ok().filter(|_| fits).ok_or_else(|| Error::Invalid(format!("{name:?} is not a tenant's name")))
}
