//! File calls: each is one task in the guest, which does the work as the chosen user.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use sandtree_common::{Error, Reason, Result};
use sandtree_proto::v1::FileInfo;

use crate::{
    errors::{guest_error, unexpected},
    link::Link,
    task::Task,
    wire::{self, file_work, outcome},
};

/// How long a file task may go without a byte or an outcome. Removing a large folder shows neither.
const STALL_LIMIT: Duration = Duration::from_secs(300);

/// Dropping it abandons the work.
pub struct FileCall {
    task: Task,
    /// The next request follows the start without waiting for its answer, which saves a round trip.
    starting: Option<BoxFuture<'static, Result<u32>>>,
    written: u64,
    read: u64,
    outcome: Option<outcome::Kind>,
}

impl FileCall {
    pub fn start(link: Arc<Link>, user: String, path: String, kind: file_work::Kind) -> Self {
        let task = Task::new(link);
        let starting = task.start(user, wire::start::Work::File(wire::FileWork { path, kind: Some(kind) }));
        Self { task, starting: Some(starting.boxed()), written: 0, read: 0, outcome: None }
    }

    async fn answer<T>(&mut self, request: impl Future<Output = Result<T>>, limited: bool) -> Result<T> {
        let link = &self.task.link;
        if let Some(starting) = self.starting.take() {
            link.answered(starting).await?;
        }
        if limited { link.within(STALL_LIMIT, request).await } else { link.while_responsive(request).await }
    }

    pub async fn write(&mut self, data: Bytes, close: bool) -> Result<()> {
        match self.answer(self.task.write(self.written, data, close), true).await {
            Ok(end) => self.written = end,
            // The task has ended: it failed, or an archive ended before its padding did.
            Err(error) if error.reason == Reason::InputClosed => while self.read().await?.is_some() {},
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns, with the cause, once a rollback, a deletion or a failure has ended the call's epoch.
    pub fn cut_off(&self) -> impl Future<Output = Error> + Send + use<> {
        let link = self.task.link.clone();
        async move {
            link.until_ended().await;
            link.ended().unwrap_or_else(unexpected)
        }
    }

    /// The next output, or `None` once the task has succeeded.
    pub async fn read(&mut self) -> Result<Option<Bytes>> {
        self.next_output(true).await
    }

    /// As [`Self::read`], for a task that may rightly say nothing for ever.
    pub async fn read_when_ready(&mut self) -> Result<Option<Bytes>> {
        self.next_output(false).await
    }

    async fn next_output(&mut self, limited: bool) -> Result<Option<Bytes>> {
        if self.outcome.is_none() {
            let progress = self.answer(self.task.poll([self.read, 0], 0), limited).await?;
            self.outcome = progress.outcome.and_then(|outcome| outcome.kind);
            self.read += progress.stdout.len() as u64;
            if !progress.stdout.is_empty() {
                return Ok(Some(progress.stdout));
            }
        }
        match &self.outcome {
            Some(outcome::Kind::Failure(failure)) => Err(guest_error(failure.clone())),
            Some(_) => Ok(None),
            None => Err(unexpected()),
        }
    }

    /// The outcome of a task that has no output.
    pub async fn outcome(&mut self) -> Result<outcome::Kind> {
        match self.read().await? {
            None => self.outcome.take().ok_or_else(unexpected),
            Some(_) => Err(unexpected()),
        }
    }

    pub async fn info(&mut self) -> Result<FileInfo> {
        match self.outcome().await? {
            outcome::Kind::Info(info) => Ok(info),
            _ => Err(unexpected()),
        }
    }
}
