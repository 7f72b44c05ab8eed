//! The requests to one epoch's guest that have no answer yet, and how long that guest has run.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use sandtree_common::{Error, Reason, Result, TimeScale};
use tokio::{
    sync::{Notify, oneshot, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    errors::{guest_error, unexpected},
    wire::{self, request, response},
};

/// For a request that a healthy agent answers at once.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// A snapshot lets the workload run on for this long while its files are written, and then freezes it for the rest.
const SYNC_LIMIT: Duration = Duration::from_secs(1);
const FREEZE_LIMIT: Duration = Duration::from_secs(60);
/// How often a quiet guest is pinged while a client waits on it, and otherwise.
const PING_AWAITED: Duration = Duration::from_secs(5);
const PING_IDLE: Duration = Duration::from_secs(60);
/// A connection can die in silence with the guest agent's request to reconnect lost too, so an unanswered ping makes us dial again, first after this long.
const REDIAL_AFTER: Duration = Duration::from_secs(1);
const PING_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Link {
    pub time_scale: TimeScale,
    /// The workload never runs.
    always_frozen: bool,
    queue: Mutex<Queue>,
    pub(crate) queued: Notify,
    /// Told when the current connection may be dead.
    pub(crate) redial: Notify,
    health: watch::Sender<Health>,
    clock: watch::Sender<Clock>,
    /// The first thing that the current VM said.
    pub(crate) welcome: watch::Sender<Option<wire::Welcome>>,
    /// Read-locked for each command that has ended, until it is released.
    pub(crate) releasing: tokio::sync::RwLock<()>,
}

#[derive(Debug)]
struct Queue {
    /// 0 is each connection's Hello.
    last_id: u64,
    pending: BTreeMap<u64, Pending>,
    tasks: HashSet<u64>,
    frozen: bool,
    heard: Instant,
}

#[derive(Debug)]
struct Pending {
    message: Bytes,
    answer: Option<oneshot::Sender<response::Body>>,
}

#[derive(Debug, Default)]
struct Health {
    silent: bool,
    stalled: Option<Error>,
    ended: Option<Error>,
}

impl Health {
    fn error(&self) -> Option<Error> {
        let silence = || self.silent.then(|| unresponsive("has stopped answering"));
        self.ended.clone().or_else(|| self.stalled.clone()).or_else(silence)
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Clock {
    before: Duration,
    running_since: Option<Instant>,
}

impl Clock {
    fn now(self) -> Duration {
        self.before + self.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

/// Takes a request off the link when its caller stops waiting.
struct PendingRequest(Arc<Link>, u64);

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.0.queue.lock().pending.remove(&self.1);
    }
}

fn unresponsive(what: &str) -> Error {
    let message = format!("the guest {what}; if it doesn't recover, resume or roll the sandbox back");
    Error::new(Reason::GuestUnresponsive, message)
}

impl Link {
    pub fn new(time_scale: TimeScale) -> Arc<Self> {
        Self::with(time_scale, false)
    }

    /// A link that never thaws the workload. File calls still work.
    pub fn frozen(time_scale: TimeScale) -> Arc<Self> {
        Self::with(time_scale, true)
    }

    fn with(time_scale: TimeScale, always_frozen: bool) -> Arc<Self> {
        let queue =
            Queue { last_id: 0, pending: BTreeMap::new(), tasks: HashSet::new(), frozen: false, heard: Instant::now() };
        let (queued, redial, health, clock, welcome, releasing) = Default::default();
        Arc::new(Self {
            time_scale,
            always_frozen,
            queue: Mutex::new(queue),
            queued,
            redial,
            health,
            clock,
            welcome,
            releasing,
        })
    }

    fn enqueue(&self, body: request::Body, answer: Option<oneshot::Sender<response::Body>>) -> u64 {
        let mut queue = self.queue.lock();
        queue.last_id += 1;
        let id = queue.last_id;
        if self.health.borrow().ended.is_none() {
            let message = wire::Request { id, body: Some(body) }.encode_to_vec().into();
            queue.pending.insert(id, Pending { message, answer });
            self.queued.notify_one();
        }
        id
    }

    /// Queues a request now. The answer comes whenever the guest gives it, unless the link ends first.
    pub fn call(self: &Arc<Self>, body: request::Body) -> impl Future<Output = Result<response::Body>> + Send + use<> {
        let (sender, answer) = oneshot::channel();
        let request = PendingRequest(self.clone(), self.enqueue(body, Some(sender)));
        async move {
            let request = request;
            match answer.await {
                Ok(response::Body::Failure(failure)) => Err(guest_error(failure)),
                Ok(body) => Ok(body),
                Err(_) => Err(request.0.ended().unwrap_or_else(unexpected)),
            }
        }
    }

    /// Queues a request whose answer nobody needs.
    pub fn post(&self, body: request::Body) {
        self.enqueue(body, None);
    }

    /// Fails where [`Self::while_responsive`] would at once. It must come before a client's request is queued, or the guest
    /// would carry out later what the client was told had failed.
    pub fn check(&self) -> Result<()> {
        self.health.borrow().error().map_or(Ok(()), Err)
    }

    /// Runs `work` for a client, and gives up if the link ends or the guest falls silent.
    pub async fn while_responsive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut health = self.health.subscribe();
        let unhealthy = async {
            let now = health.wait_for(|now| now.error().is_some()).await;
            now.ok().and_then(|now| now.error()).unwrap_or_else(unexpected)
        };
        tokio::select! {
            biased;
            result = work => result,
            error = unhealthy => Err(error),
        }
    }

    /// As [`Self::while_responsive`], with a limit in running time.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            result = self.while_responsive(work) => result,
            () = self.sleep(limit) => Err(unresponsive(&format!("did not answer within {} s", self.time_scale.scale(limit).as_secs()))),
        }
    }

    pub async fn answered<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.within(ANSWER_LIMIT, work).await
    }

    /// Waits as long, in running time, as `on_hardware` is worth on this host.
    pub async fn sleep(&self, on_hardware: Duration) {
        self.until(self.running_time() + self.time_scale.scale(on_hardware)).await;
    }

    /// How long the workload has run in this epoch, under this daemon.
    pub fn running_time(&self) -> Duration {
        self.clock.borrow().now()
    }

    pub async fn until(&self, running_time: Duration) {
        let mut clock = self.clock.subscribe();
        loop {
            let now = *clock.borrow_and_update();
            let left = running_time.saturating_sub(now.now());
            if left.is_zero() {
                return;
            }
            tokio::select! {
                () = sleep(left), if now.running_since.is_some() => {}
                _ = clock.changed() => {}
            }
        }
    }

    pub fn set_running(&self, running: bool) {
        self.clock
            .send_modify(|clock| *clock = Clock { before: clock.now(), running_since: running.then(Instant::now) });
        let mut queue = self.queue.lock();
        queue.frozen = !running;
        queue.heard = Instant::now();
    }

    /// Syncs the files while the workload runs, if the guest will, so that [`Self::freeze`] has little left to do.
    pub async fn sync(self: &Arc<Self>) {
        let synced = self.while_responsive(self.call(request::Body::Sync(wire::Sync {})));
        let _ = timeout(self.time_scale.scale(SYNC_LIMIT), synced).await;
    }

    pub fn ping(self: &Arc<Self>) -> impl Future<Output = Result<response::Body>> + Send + use<> {
        // No task has the id 0, so this does nothing.
        self.call(request::Body::Release(wire::Release { task: 0 }))
    }

    /// Freezes the workload and syncs its files. The next connection thaws it.
    /// The answer has the commit of the first of `working_folders` that is in a git repository, or nothing.
    pub async fn freeze(self: &Arc<Self>, working_folders: Vec<String>) -> Result<wire::Frozen> {
        let limit = self.time_scale.scale(FREEZE_LIMIT);
        // The guest is not idle while it keeps the outcome of the command that its caller has just seen end.
        drop(timeout(limit, self.releasing.write()).await);
        self.set_running(false);
        let frozen = self.while_responsive(self.call(request::Body::Freeze(wire::Freeze { working_folders })));
        let late = |_| unresponsive(&format!("did not write its files to its disk within {} s", limit.as_secs()));
        let response::Body::Frozen(wire::Frozen { git_commit, idle }) =
            timeout(limit, frozen).await.map_err(late)??
        else {
            return Err(unexpected());
        };
        let is_hash = [40, 64].contains(&git_commit.len()) && git_commit.bytes().all(|digit| digit.is_ascii_hexdigit());
        Ok(wire::Frozen { git_commit: if is_hash { git_commit.to_ascii_lowercase() } else { String::new() }, idle })
    }

    /// While it is set, those who wait on the guest fail with it.
    pub fn set_stalled(&self, why: Option<Error>) {
        self.health.send_modify(|health| health.stalled = why);
    }

    pub fn stalled(&self) -> Option<Error> {
        self.health.borrow().stalled.clone()
    }

    /// Fails every request, now and later, with `why`.
    pub fn end(&self, why: Error) {
        let mut queue = self.queue.lock();
        self.health.send_modify(|health| {
            health.ended.get_or_insert(why);
        });
        queue.pending.clear();
    }

    pub fn ended(&self) -> Option<Error> {
        self.health.borrow().ended.clone()
    }

    pub async fn until_ended(&self) {
        // The sender is ours, so this can't fail.
        let _ = self.health.subscribe().wait_for(|health| health.ended.is_some()).await;
    }

    /// What the current VM said when it first answered. `None` if the link ends first.
    pub async fn welcome(&self) -> Option<wire::Welcome> {
        let mut welcome = self.welcome.subscribe();
        tokio::select! {
            welcome = welcome.wait_for(Option::is_some) => welcome.ok()?.clone(),
            () = self.until_ended() => None,
        }
    }

    pub fn is_silent(&self) -> bool {
        self.health.borrow().silent
    }

    pub(crate) fn claim(&self, task: u64) {
        self.queue.lock().tasks.insert(task);
    }

    pub(crate) fn release(&self, task: u64) {
        self.queue.lock().tasks.remove(&task);
        self.post(request::Body::Release(wire::Release { task }));
    }

    /// Releases the guest's tasks that belonged to another epoch, sandbox or daemon.
    pub fn release_unclaimed(&self, welcome: &wire::Welcome) {
        for state in &welcome.tasks {
            if !self.queue.lock().tasks.contains(&state.task) {
                self.release(state.task);
            }
        }
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.always_frozen || self.queue.lock().frozen
    }

    /// The oldest unanswered request after `id`, if there is one now.
    pub(crate) fn pending_after(&self, id: u64) -> Option<(u64, Bytes)> {
        self.queue.lock().pending.range(id + 1..).next().map(|(&id, pending)| (id, pending.message.clone()))
    }

    pub(crate) fn deliver(&self, response: wire::Response) {
        let mut queue = self.queue.lock();
        queue.heard = Instant::now();
        let answer = queue.pending.remove(&response.id).and_then(|pending| pending.answer);
        drop(queue);
        self.health.send_if_modified(|health| std::mem::take(&mut health.silent));
        if let Some((answer, body)) = answer.zip(response.body) {
            // The caller may have stopped waiting just now.
            let _ = answer.send(body);
        }
    }

    /// Notices a guest that hangs. Never returns.
    pub async fn heartbeat(self: &Arc<Self>) {
        let quiet = || self.queue.lock().heard.elapsed();
        let limit = self.time_scale.scale(PING_LIMIT);
        loop {
            sleep(PING_AWAITED).await;
            if quiet() < if self.health.receiver_count() > 0 { PING_AWAITED } else { PING_IDLE } {
                continue;
            }
            let mut ping = std::pin::pin!(self.ping());
            let mut wait = self.time_scale.scale(REDIAL_AFTER);
            while timeout(wait, &mut ping).await.is_err() {
                if quiet() >= wait {
                    self.redial.notify_waiters();
                }
                if quiet() >= limit {
                    self.health.send_if_modified(|health| !std::mem::replace(&mut health.silent, true));
                }
                wait = (wait * 2).min(limit / 3);
            }
        }
    }
}
