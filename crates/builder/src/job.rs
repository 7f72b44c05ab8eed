//! One build's connection to its caller and to the daemon.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures::{Stream, StreamExt};
use sandtree_client::{
    Client, ErrorReason,
    proto::{self, build_template_response::Event},
};
use sandtree_proto::builder::v1::{Assignment, Order, Report, order, report};
use tempfile::{NamedTempFile, TempDir};
use tokio::{
    runtime::Handle,
    sync::{OwnedMutexGuard, SemaphorePermit, mpsc},
};
use tokio_util::sync::CancellationToken;

use crate::{error, limits, shared_state::SharedState, source::Source};

/// Messages that wait to be sent or read.
pub const QUEUED: usize = 4;
const PROGRESS_EVERY: Duration = Duration::from_millis(250);
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(120);

/// Receives the progress of slow work. Each call fails once the build is to stop.
pub trait Progress {
    fn step(&self, title: String) -> Result<()>;
    fn bytes(&self, done: u64, total: u64) -> Result<()>;
    fn sleep(&self, time: Duration) -> Result<()>;
}

pub struct Job {
    /// With this build's token.
    pub client: Client,
    pub spec: proto::BuildSpec,
    pub assignment: Assignment,
    pub shared: Arc<SharedState>,
    /// The names of the steps that this build has taken.
    pub steps: RefCell<HashSet<String>>,
    runtime: Handle,
    reports: mpsc::Sender<Report>,
    replies: RefCell<mpsc::Receiver<proto::SourceReply>>,
    cancelled: CancellationToken,
    last_progress: Cell<Instant>,
}

impl Job {
    pub fn new<E: Send>(
        client: Client,
        mut assignment: Assignment,
        shared: Arc<SharedState>,
        mut orders: impl Stream<Item = Result<Order, E>> + Unpin + Send + 'static,
        reports: mpsc::Sender<Report>,
    ) -> Self {
        let ((replied, replies), cancelled) = (mpsc::channel(QUEUED), CancellationToken::new());
        let (cancel, call) = (cancelled.clone().drop_guard(), reports.clone());
        tokio::spawn(async move {
            let listen = async {
                while let Some(Ok(Order { kind: Some(order::Kind::Reply(reply)) })) = orders.next().await {
                    let _ = replied.send(reply).await;
                }
            };
            tokio::select! {
                () = listen => {}
                () = call.closed() => {}
            }
            drop(cancel);
            // Dropping the orders could end the call before its last report.
            replied.closed().await;
        });
        Self {
            client,
            spec: assignment.spec.take().unwrap_or_default(),
            assignment,
            shared,
            steps: Default::default(),
            runtime: Handle::current(),
            reports,
            replies: replies.into(),
            cancelled,
            last_progress: Instant::now().into(),
        }
    }

    /// Waits for `work`, unless the caller goes first.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(self.cancelled.run_until_cancelled(work)).context("the build was cancelled")
    }

    pub fn call<T>(&self, call: impl Future<Output = sandtree_client::Result<T>>) -> Result<T> {
        Ok(self.wait(call)??)
    }

    /// `None` if there is no such image or snapshot.
    pub fn find<T>(&self, call: impl Future<Output = sandtree_client::Result<T>>) -> Result<Option<T>> {
        self.call_or_none(&[ErrorReason::ImageNotFound, ErrorReason::SnapshotNotFound], call)
    }

    pub fn find_file<T>(&self, call: impl Future<Output = sandtree_client::Result<T>>) -> Result<Option<T>> {
        self.call_or_none(&[ErrorReason::FileNotFound, ErrorReason::NotAFolder], call)
    }

    /// `None` if the call fails for one of these reasons.
    pub fn call_or_none<T>(
        &self,
        reasons: &[ErrorReason],
        call: impl Future<Output = sandtree_client::Result<T>>,
    ) -> Result<Option<T>> {
        match self.wait(call)? {
            Err(error) if reasons.contains(&error.reason()) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// Waits for `work` even if the caller has gone.
    pub fn clean_up(&self, work: impl Future) {
        let _ = self.runtime.block_on(async { tokio::time::timeout(CLEAN_UP_LIMIT, work).await });
    }

    /// Builds of one tenant that need the same thing run one at a time, so that the later ones find it made.
    pub fn lock(&self, key: &str) -> Result<OwnedMutexGuard<()>> {
        self.wait(self.shared.mutex(format!("{} {key}", self.assignment.tenant)).lock_owned())
    }

    pub fn conversion_permit(&self) -> Result<SemaphorePermit<'_>> {
        Ok(self.wait(self.shared.conversions.acquire())??)
    }

    pub fn scratch_file(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(&self.shared.scratch).context("the builder can't write to its folder")
    }

    pub fn scratch_folder(&self) -> Result<TempDir> {
        TempDir::new_in(&self.shared.scratch).context("the builder can't write to its folder")
    }

    fn send(&self, event: Event) -> Result<()> {
        let kind = Some(report::Kind::Response(proto::BuildTemplateResponse { event: Some(event) }));
        self.wait(self.reports.send(Report { kind }))?.ok().context("the daemon has gone")
    }

    pub fn output(&self, output: sandtree_client::Bytes) -> Result<()> {
        self.send(Event::Progress(proto::BuildProgress { output, ..Default::default() }))
    }

    /// Also fails if the builder's disk is nearly full. Call it between writes to that disk.
    pub fn check_cancelled(&self) -> Result<()> {
        ensure!(!self.cancelled.is_cancelled(), "the build was cancelled");
        self.shared.check_room(limits::RESERVE_BYTES)
    }

    /// Sends the last response, or the error.
    pub fn finish(&self, result: Result<Event>) {
        let kind = match result {
            Ok(last) => report::Kind::Response(proto::BuildTemplateResponse { event: Some(last) }),
            Err(error) => report::Kind::Failure(error::describe(&error)),
        };
        self.clean_up(async {
            let _ = self.reports.send(Report { kind: Some(kind) }).await;
            self.cancelled.cancelled().await;
        });
    }

    fn request_source(&self, request: Event, mut take: impl FnMut(proto::SourceReply) -> Result<()>) -> Result<()> {
        self.send(request)?;
        let mut replies = self.replies.borrow_mut();
        loop {
            let reply = self.wait(async { tokio::time::timeout(limits::SOURCE_IDLE, replies.recv()).await })?;
            let reply = reply.ok().flatten().context("the caller did not send the files that the build needs")?;
            if !reply.error.is_empty() {
                bail!(error::invalid(reply.error));
            }
            let last = reply.last;
            take(reply)?;
            if last {
                return Ok(());
            }
        }
    }
}

impl Progress for Job {
    fn step(&self, step: String) -> Result<()> {
        let step = step[..step.floor_char_boundary(1000)].into();
        self.send(Event::Progress(proto::BuildProgress { step, ..Default::default() }))
    }

    fn bytes(&self, done_bytes: u64, total_bytes: u64) -> Result<()> {
        self.check_cancelled()?;
        if self.last_progress.get().elapsed() < PROGRESS_EVERY {
            return Ok(());
        }
        self.last_progress.set(Instant::now());
        self.send(Event::Progress(proto::BuildProgress { done_bytes, total_bytes, ..Default::default() }))
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.wait(async { tokio::time::sleep(time).await })
    }
}

impl Source for Job {
    fn list(&self, paths: Vec<String>, take: &mut dyn FnMut(proto::SourceEntry) -> Result<()>) -> Result<()> {
        self.request_source(Event::List(proto::ListSource { paths }), |reply| {
            reply.entries.into_iter().try_for_each(&mut *take)
        })
    }

    fn read(&self, ranges: Vec<proto::SourceRange>, out: &mut dyn io::Write) -> Result<()> {
        let (total, mut done) = (ranges.iter().fold(0, |sum, range| range.length.saturating_add(sum)), 0);
        self.request_source(Event::Read(proto::ReadSource { ranges }), |reply| {
            done += reply.data.len() as u64;
            ensure!(done <= total, "the caller sent more than the {total} bytes that were asked for");
            out.write_all(&reply.data)?;
            self.bytes(done, total)
        })?;
        ensure!(done == total, "the caller sent {done} bytes, and {total} were asked for");
        Ok(())
    }
}
