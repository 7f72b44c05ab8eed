//! The public protocol. Its types stop here: handlers check them once and pass the daemon's own types on.

mod commands;
mod daemon;
mod files;
mod paging;
mod sandboxes;
mod server;
mod snapshots;
mod templates;
mod wire;

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
pub use server::serve;
use tonic::{Response, Status, Streaming};

use crate::{
    engine::Engine,
    error::{Error, Result, detached},
    keyed_lock::KeyedLock,
    limits,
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
    requests: Arc<KeyedLock>,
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

/// The next message of an upload. A client that hangs up looks like one that has finished, so uploads end with a
/// message of their own, and an end before that is an error.
async fn next_part<T>(upload: &mut Streaming<T>) -> std::result::Result<T, Status> {
    let idle = |_| Error::invalid(format!("the upload sent nothing for {} s", limits::UPLOAD_IDLE.as_secs()));
    let part = tokio::time::timeout(limits::UPLOAD_IDLE, upload.message()).await.map_err(idle)??;
    Ok(part.ok_or_else(|| Error::invalid("the upload stopped before its last message"))?)
}
