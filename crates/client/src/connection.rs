//! Calls with retries: single ones, lists, and streams that resume.

use std::time::Duration;

use futures::{StreamExt, stream};
use tonic::{Code, Response, Status, Streaming};

use crate::{Config, Raw, Result, Stream, retry::Retry};

#[derive(Clone)]
pub(crate) struct Connection {
    raw: Raw,
    retry_for: Duration,
}

/// What happens if the daemon gets a request twice.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Idempotence {
    Idempotent,
    /// Tried again only if it was never sent, or was turned away for its rate.
    NotIdempotent,
}

/// Makes a call: `call!(connection, Idempotent, stub.method(request))`. The request is built once, so that a retry
/// carries the same request id.
macro_rules! call {
    ($connection:expr, $idempotence:ident, $stub:ident.$method:ident($request:expr)) => {
        $connection.call($crate::connection::Idempotence::$idempotence, $request, |raw, request| async move {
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
            let page = $crate::connection::call!($connection, Idempotent, $stub.$method(request.clone())).await?;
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
        Ok(Self { raw: Raw::new(&config)?, retry_for: config.retry_for })
    }

    pub fn with_token(&self, token: &str) -> Result<Self> {
        Ok(Self { raw: self.raw.with_token(token)?, ..*self })
    }

    pub fn with_tenant(&self, name: &str) -> Result<Self> {
        Ok(Self { raw: self.raw.with_tenant(name)?, ..*self })
    }

    pub fn url(&self) -> &str {
        self.raw.url()
    }

    pub fn raw(&self) -> Raw {
        self.raw.clone()
    }

    pub fn check<T>(&self, result: Result<T, Status>) -> Result<T> {
        self.raw.check(result)
    }

    pub async fn call<Q: Clone, A, F>(
        &self,
        idempotence: Idempotence,
        request: Q,
        send: impl Fn(Raw, Q) -> F,
    ) -> Result<A>
    where
        F: Future<Output = Result<Response<A>, Status>>,
    {
        let mut retry = self.retry();
        loop {
            match self.check(send(self.raw(), request.clone()).await) {
                Ok(response) => return Ok(response.into_inner()),
                Err(error) if idempotence == Idempotence::Idempotent || error.had_no_effect() => {
                    retry.after(error).await?
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Runs `attempt` again from its start for as long as it fails transiently.
    pub async fn retrying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let mut retry = self.retry();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => retry.after(error).await?,
            }
        }
    }

    pub fn stream<M: Send + 'static, T: 'static>(&self, messages: Streaming<M>, convert: fn(M) -> T) -> Stream<T> {
        self.raw.stream(messages, convert)
    }

    /// A call's messages, across breaks: it makes the call again, with a request that `advance` has kept up to date.
    pub fn resuming_stream<Q, M, F>(&self, request: Q, send: fn(Raw, Q) -> F, advance: fn(&mut Q, &M)) -> Stream<M>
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

    /// If a repeated delete finds nothing, the attempt whose answer was lost did the work.
    pub async fn delete<A, F>(&self, send: impl FnOnce(Raw) -> F + Clone) -> Result<()>
    where
        F: Future<Output = Result<A, tonic::Status>>,
    {
        let (mut retry, mut sent_before) = (self.retry(), false);
        loop {
            let Err(error) = self.check(send.clone()(self.raw()).await) else { return Ok(()) };
            if sent_before && error.code() == Code::NotFound {
                return Ok(());
            }
            sent_before |= !error.had_no_effect();
            retry.after(error).await?;
        }
    }

    pub fn retry(&self) -> Retry {
        Retry::new(self.raw(), self.retry_for)
    }
}
