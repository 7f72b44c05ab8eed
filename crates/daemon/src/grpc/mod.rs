//! The public protocol. Its types stop here: handlers check them once and pass the daemon's own types on.

mod commands;
mod daemon;
mod diffs;
mod files;
mod gate;
mod network;
mod operations;
mod paging;
mod policies;
mod ports;
mod sandboxes;
mod server;
mod snapshots;
mod templates;
mod tokens;
mod upload;
mod wire;

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
pub use server::serve;
use tonic::{Response, Status};

use crate::{
    engine::Engine,
    error::{Result, detached},
    inspectors::Inspectors,
    keyed_lock::KeyedLock,
    sandboxes::Sandboxes,
    templates::Templates,
};

type Reply<T> = std::result::Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, std::result::Result<T, Status>>;

/// Implements every service.
#[derive(Debug, Clone)]
struct Api {
    engine: Arc<Engine>,
    sandboxes: Arc<Sandboxes>,
    templates: Arc<Templates>,
    inspectors: Arc<Inspectors>,
    requests: Arc<KeyedLock>,
    /// Each export, import and check of the store holds a thread.
    transfers: Arc<tokio::sync::Semaphore>,
    emulated: bool,
}

/// Whether a call with a request id has been made before.
enum Attempt {
    /// The work must record its result under this key, in the transaction that commits it.
    First(Option<String>),
    Repeat(String),
}

impl Api {
    /// Runs `work` to its end even if the client hangs up. Repeats of one request wait for each other.
    async fn once<T, F>(
        &self,
        scope: String,
        request_id: &str,
        work: impl FnOnce(Self, Attempt) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let (api, key) = (self.clone(), wire::request_id(request_id)?.map(|id| format!("{scope}/{id}")));
        detached(async move {
            let Some(key) = key else { return work(api, Attempt::First(None)).await };
            let _turn = api.requests.lock(&key).await;
            let looked_up = key.clone();
            let earlier = api.engine.with_store(move |store| store.request(&looked_up)).await?;
            work(api, earlier.map_or(Attempt::First(Some(key)), Attempt::Repeat)).await
        })
        .await
    }
}

/// A stream of what `next` gives, until it gives `None` or an error.
fn replies<S, T, F>(state: S, next: impl FnMut(S) -> F + Send + 'static) -> Replies<T>
where
    S: Send + 'static,
    T: Send + 'static,
    F: Future<Output = Result<Option<(T, S)>>> + Send + 'static,
{
    futures::stream::try_unfold(state, next).map_err(Status::from).boxed()
}
