//! The latest events of each tenant, in memory. A watcher is only a place in them, so a slow one costs nothing.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use sandtree_proto::v1::{self, EventKind, WatchEventsResponse};
use sandtree_store::Snapshot;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::{next_id, queue::slot};
use crate::{
    error::{Error, Reason, Result},
    limits::Pairs,
    redact,
};

/// What is kept for one tenant, and for all. Past the second, the tenant with the most loses its oldest.
pub const TENANT_BYTES: usize = 2 << 20;
pub const ALL_BYTES: usize = 32 << 20;
/// What an event takes beside its text.
const EVENT_BYTES: usize = 300;
pub const WATCHERS_PER_TENANT: usize = 256;
pub const REFUSALS_PER_SECOND: u32 = 20;
/// A watcher takes this many at a time, and gives a new cursor after this many that didn't match.
const BATCH: usize = 256;
const RESPONSE_BYTES: usize = 64 << 10;

#[derive(Debug)]
#[must_use]
pub struct Event(v1::Event);

impl Event {
    pub fn new(kind: EventKind, tenant: &str, sandbox: &str) -> Self {
        Self(v1::Event { kind: kind.into(), tenant: tenant.into(), sandbox_id: sandbox.into(), ..v1::Event::default() })
    }

    pub fn deletion_of(snapshot: &Snapshot) -> Self {
        let sandbox = snapshot.sandbox.as_ref().map_or("", |id| id.as_str());
        Self::new(EventKind::SnapshotDeleted, snapshot.tenant.as_str(), sandbox).target(snapshot.id.as_str())
    }

    pub fn target(mut self, target: &str) -> Self {
        self.0.target = redact::name(target);
        self
    }

    pub fn detail(self, detail: &str) -> Self {
        self.redacted_detail(redact::detail(detail))
    }

    pub(super) fn redacted_detail(mut self, detail: String) -> Self {
        self.0.detail = detail;
        self
    }
}

/// What is empty matches everything.
#[derive(Debug, Clone, Default)]
pub struct EventFilter {
    pub tenant: Option<String>,
    pub sandbox: Option<String>,
    pub labels: Pairs,
    pub kinds: Vec<EventKind>,
}

impl EventFilter {
    fn matches(&self, kept: &Kept) -> bool {
        self.sandbox.as_ref().is_none_or(|sandbox| *sandbox == kept.event.sandbox_id)
            && self.labels.iter().all(|(key, value)| kept.labels.get(key) == Some(value))
            && (self.kinds.is_empty() || self.kinds.contains(&kept.event.kind()))
    }
}

struct Kept {
    id: i64,
    event: v1::Event,
    labels: Arc<Pairs>,
    bytes: usize,
}

struct Ring {
    events: VecDeque<Arc<Kept>>,
    bytes: usize,
    /// The id of the last that has gone.
    lost_through: i64,
    news: watch::Sender<()>,
    watchers: Arc<Semaphore>,
}

impl Default for Ring {
    fn default() -> Self {
        let watchers = Arc::new(Semaphore::new(WATCHERS_PER_TENANT));
        Self { events: VecDeque::new(), bytes: 0, lost_through: 0, news: watch::Sender::default(), watchers }
    }
}

impl Ring {
    /// Returns the bytes that it freed.
    fn shrink_to(&mut self, bytes: usize) -> usize {
        let before = self.bytes;
        while self.bytes > bytes
            && let Some(oldest) = self.events.pop_front()
        {
            (self.bytes, self.lost_through) = (self.bytes - oldest.bytes, oldest.id);
        }
        before - self.bytes
    }
}

#[derive(Default)]
struct Known {
    labels: Arc<Pairs>,
    /// The start of a second, and the refusals in it.
    refusals: Option<(Instant, u32)>,
}

impl Known {
    fn may_tell_of_refusal(&mut self) -> bool {
        let recent = self.refusals.filter(|(since, _)| since.elapsed() < Duration::from_secs(1));
        let (since, count) = recent.unwrap_or((Instant::now(), 0));
        self.refusals = Some((since, count.saturating_add(1)));
        count < REFUSALS_PER_SECOND
    }
}

#[derive(Default)]
struct State {
    rings: HashMap<String, Ring>,
    bytes: usize,
    last_id: i64,
    sandboxes: HashMap<String, Known>,
}

pub struct Hub {
    /// Tells this daemon's cursors from an earlier one's.
    run: u64,
    state: Mutex<State>,
    news: watch::Sender<()>,
}

impl Hub {
    pub fn new() -> Self {
        Self { run: rand::random(), state: Mutex::default(), news: watch::Sender::default() }
    }

    pub fn label(&self, sandbox: &str, labels: &Pairs) {
        let labels = Arc::new(labels.clone());
        slot(&mut self.state.lock().sandboxes, sandbox).labels = labels;
    }

    pub fn publish(&self, Event(mut event): Event) {
        let state = &mut *self.state.lock();
        let mut known = state.sandboxes.get_mut(&event.sandbox_id);
        if event.kind() == EventKind::ConnectionRefused
            && known.as_mut().is_some_and(|known| !known.may_tell_of_refusal())
        {
            return;
        }
        let labels = known.map(|known| known.labels.clone()).unwrap_or_default();
        if event.kind() == EventKind::SandboxDeleted {
            state.sandboxes.remove(&event.sandbox_id);
        }
        let now = SystemTime::now();
        event.time = Some(now.into());
        let text = labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        let bytes = EVENT_BYTES + text + event.target.len() + event.detail.len();

        let ring = slot(&mut state.rings, &event.tenant);
        ring.events.push_back(Arc::new(Kept { id: next_id(&mut state.last_id, now), event, labels, bytes }));
        ring.bytes += bytes;
        state.bytes = state.bytes + bytes - ring.shrink_to(TENANT_BYTES);
        // These fail where nobody watches.
        let _ = (ring.news.send(()), self.news.send(()));
        while state.bytes > ALL_BYTES
            && let Some(largest) = state.rings.values_mut().max_by_key(|ring| ring.bytes)
        {
            state.bytes -= largest.shrink_to(largest.bytes * 7 / 8);
        }
    }

    pub fn watch(self: &Arc<Self>, owner: &str, filter: EventFilter, cursor: &str) -> Result<Watcher> {
        let state = &mut *self.state.lock();
        let parsed =
            cursor.split_once('-').and_then(|(run, id)| u64::from_str_radix(run, 16).ok().zip(id.parse().ok()));
        let (after, missed) = match parsed {
            None if cursor.is_empty() => (next_id(&mut state.last_id, SystemTime::now()), false),
            Some((run, _)) if run != self.run => (0, true),
            Some((_, id)) if id <= state.last_id => (id, false),
            _ => return Err(Error::invalid("the cursor is not one that this stream gave")),
        };
        let place = slot(&mut state.rings, owner).watchers.clone().try_acquire_owned().map_err(|_| {
            Error::new(Reason::LimitReached, format!("a tenant can watch events {WATCHERS_PER_TENANT} times at once"))
        })?;
        let news = filter.tenant.as_ref().map_or(&self.news, |tenant| &slot(&mut state.rings, tenant).news).subscribe();
        Ok(Watcher { hub: self.clone(), filter, after, missed, has_answered: false, news, _place: place })
    }

    /// The next events after an id, and the id of the last that has gone.
    fn after(&self, tenant: Option<&str>, id: i64) -> (Vec<Arc<Kept>>, i64) {
        let (mut events, mut lost_through) = (Vec::new(), 0);
        let mut take = |ring: &Ring| {
            let first = ring.events.partition_point(|kept| kept.id <= id);
            events.extend(ring.events.range(first..).take(BATCH).cloned());
            lost_through = lost_through.max(ring.lost_through);
        };
        match tenant {
            Some(tenant) => self.state.lock().rings.get(tenant).into_iter().for_each(&mut take),
            None => self.state.lock().rings.values().for_each(&mut take),
        }
        events.sort_by_key(|kept| kept.id);
        events.truncate(BATCH);
        (events, lost_through)
    }
}

pub struct Watcher {
    hub: Arc<Hub>,
    filter: EventFilter,
    after: i64,
    missed: bool,
    has_answered: bool,
    news: watch::Receiver<()>,
    _place: OwnedSemaphorePermit,
}

impl Watcher {
    /// The first comes at once.
    pub async fn next(&mut self) -> WatchEventsResponse {
        let (mut events, mut examined, mut bytes) = (Vec::new(), 0, 0);
        loop {
            self.news.mark_unchanged();
            let (batch, lost_through) = self.hub.after(self.filter.tenant.as_deref(), self.after);
            self.missed |= lost_through > self.after;
            for kept in batch {
                (self.after, examined) = (kept.id, examined + 1);
                if self.filter.matches(&kept) {
                    events.push(v1::Event { labels: (*kept.labels).clone(), ..kept.event.clone() });
                    bytes += kept.bytes;
                }
                if bytes >= RESPONSE_BYTES {
                    break;
                }
            }
            if !events.is_empty() || self.missed || examined >= BATCH || !self.has_answered {
                self.has_answered = true;
                let cursor = format!("{:x}-{}", self.hub.run, self.after);
                return WatchEventsResponse { events, cursor, missed: std::mem::take(&mut self.missed) };
            }
            // The hub, which we hold, holds the sender.
            let _ = self.news.changed().await;
        }
    }
}
