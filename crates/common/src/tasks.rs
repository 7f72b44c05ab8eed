//! Running work outside the calling task.

use std::{any::Any, io, thread};

use futures::FutureExt;

use crate::error::{Error, Result};

/// Runs file or catalog work off the async threads.
pub async fn blocking<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T>
where
    T: Send + 'static,
    E: Into<Error> + Send + 'static,
{
    // With the types erased, tokio's task code is compiled once, and not for each of a hundred callers.
    let work: Box<dyn FnOnce() -> Box<dyn Any + Send> + Send> = Box::new(|| Box::new(work()));
    let result = tokio::task::spawn_blocking(work).await?.downcast::<Result<T, E>>();
    result.map_err(|_| Error::internal("a task returned the wrong type"))?.map_err(Into::into)
}

/// Runs work to its end even if the client hangs up, so that it never stops half way.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work.boxed()).await?
}

/// Runs `work` on a new thread and waits for it, so that namespaces or ids that it takes end with that thread.
pub fn on_own_thread<T: Send, E: From<io::Error> + Send>(work: impl FnOnce() -> Result<T, E> + Send) -> Result<T, E> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|_| Err(io::Error::other("a thread panicked").into()))
    })
}
