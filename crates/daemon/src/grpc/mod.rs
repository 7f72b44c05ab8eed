//! The public protocol. Its types stop here: handlers check them once and pass the daemon's own types on.

mod builds;
mod call;
mod code;
mod commands;
mod creating;
mod daemon;
mod desktop;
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

use call::{Attempt, Call};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
pub use server::serve;
use tonic::{Response, Status};

use crate::{
    Config,
    engine::Engine,
    error::Result,
    inspectors::Inspectors,
    keyed_lock::KeyedLock,
    limits,
    recipes::Recipes,
    sandboxes::{Sandboxes, Slots},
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
    recipes: Arc<Recipes>,
    inspectors: Arc<Inspectors>,
    requests: Arc<KeyedLock>,
    /// Each export, import and check of the store holds a thread.
    transfers: Arc<Slots>,
    emulated: bool,
}

impl Api {
    fn new(config: &Config, engine: Arc<Engine>, sandboxes: Arc<Sandboxes>) -> Self {
        let templates = Arc::new(Templates::new(engine.clone(), sandboxes.clone()));
        tokio::spawn(templates.clone().keep_pools());
        tokio::spawn(templates.clone().keep_cache());
        Self {
            inspectors: Inspectors::new(engine.clone(), sandboxes.admission.clone()),
            engine,
            sandboxes,
            templates,
            recipes: Arc::default(),
            requests: Arc::default(),
            transfers: Arc::new(Slots::new(
                limits::TRANSFERS,
                "exports, imports and checks of the store are under way",
            )),
            emulated: config.emulated,
        }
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
