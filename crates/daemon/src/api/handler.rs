//! Makes a gRPC method out of an async function from a request, or a stream of them, to a response or a stream.

use std::{
    sync::{Arc, OnceLock},
    task::Poll,
};

use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use prost::Message;
use sandtree_common::{Error, Result};
use tonic::{Status, Streaming, body::Body};

use super::{Call, status::to_status};

pub type Handler = Box<dyn Fn(Call, http::Request<Body>) -> BoxFuture<'static, http::Response<Body>> + Send + Sync>;

/// A client's stream.
pub struct Requests<T> {
    stream: Streaming<T>,
    /// Why the stream broke, which is then the call's status.
    failure: Arc<OnceLock<Status>>,
}

impl<T: Send + 'static> Requests<T> {
    pub async fn next(&mut self) -> Result<Option<T>> {
        self.stream.message().await.map_err(|status| {
            let status = self.failure.get_or_init(|| status);
            Error::invalid(format!("could not read the requests: {}", status.message()))
        })
    }

    /// The parts that `part` finds, until it finds none or the stream ends or breaks.
    pub fn map_while<U: Send + 'static>(self, part: fn(T) -> Option<U>) -> BoxStream<'static, U> {
        tokio_stream::StreamExt::map_while(self.stream, move |message| part(message.ok()?)).fuse().boxed()
    }
}

pub struct Replies<T>(BoxStream<'static, Result<T>>);

impl<T: Send + 'static> Replies<T> {
    pub fn new(stream: impl futures::Stream<Item = Result<T>> + Send + 'static) -> Self {
        Self(stream.boxed())
    }

    /// What `next` gives, until it gives `None` or an error.
    pub fn unfold<S: Send + 'static, F>(state: S, next: impl FnMut(S) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Option<(T, S)>>> + Send + 'static,
    {
        Self::new(futures::stream::try_unfold(state, next))
    }

    pub fn starting_with(self, first: T) -> Self {
        Self::new(futures::stream::iter([Ok(first)]).chain(self.0))
    }

    pub fn map<U: Send + 'static>(self, change: fn(T) -> U) -> Replies<U> {
        Replies::new(self.0.map_ok(change))
    }
}

pub trait Input: Sized + Send + 'static {
    type Message: Message + Default + 'static;

    fn read(requests: Requests<Self::Message>) -> impl Future<Output = Result<Self>> + Send;
}

impl<T: Message + Default + 'static> Input for T {
    type Message = T;

    async fn read(mut requests: Requests<T>) -> Result<T> {
        let request = requests.next().await?.ok_or_else(|| Error::invalid("the call has no request"))?;
        // To its end, or answering would reset the stream.
        requests.next().await?.map_or(Ok(request), |_| Err(Error::invalid("the call takes one request")))
    }
}

impl<T: Message + Default + 'static> Input for Requests<T> {
    type Message = T;

    async fn read(requests: Self) -> Result<Self> {
        Ok(requests)
    }
}

pub trait Output: 'static {
    type Message: Message + 'static;

    fn into_replies(self) -> Replies<Self::Message>;
}

impl<T: Message + 'static> Output for T {
    type Message = T;

    fn into_replies(self) -> Replies<T> {
        Replies::new(futures::stream::iter([Ok(self)]))
    }
}

impl<T: Message + 'static> Output for Replies<T> {
    type Message = T;

    fn into_replies(self) -> Self {
        self
    }
}

pub fn handler<I: Input, O: Output, F>(handle: fn(Call, I) -> F) -> Handler
where
    F: Future<Output = Result<O>> + Send + 'static,
{
    Box::new(move |call, request| {
        let service = tower::service_fn(move |request: tonic::Request<Streaming<I::Message>>| {
            let (call, failure) = (call.clone(), Arc::<OnceLock<Status>>::default());
            let requests = Requests { stream: request.into_inner(), failure: failure.clone() };
            let status = move |error| failure.get().cloned().unwrap_or_else(|| to_status(error));
            async move {
                let input = I::read(requests).await.map_err(&status)?;
                let audit = call.context.audit.clone();
                let output = handle(call, input).await.map_err(&status)?;
                // tonic asks for the next response before it sends one, and for none after an error.
                let end = futures::stream::poll_fn(move |_| {
                    audit.answered();
                    Poll::Ready(None)
                });
                Ok(tonic::Response::new(output.into_replies().0.chain(end).map_err(status).boxed()))
            }
            .boxed()
        });
        async move { tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).streaming(service, request).await }
            .boxed()
    })
}
