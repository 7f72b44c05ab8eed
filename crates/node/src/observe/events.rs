//! The latest events of each tenant, in memory. A watcher is only a place in them, so a slow one costs nothing.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use sandtree_common::{Error, Result, StringMap, bail, limits, redact};
use sandtree_proto::v1::{self, EventKind, WatchEventsResponse};
use sandtree_store::Snapshot;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::next_id;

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
    pub labels: StringMap,
    pub kinds: Vec<EventKind>,
}

impl EventFilter {
    fn matches(&self, stored: &StoredEvent) -> bool {
        self.sandbox.as_ref().is_none_or(|sandbox| *sandbox == stored.event.sandbox_id)
            && limits::has_labels(&stored.labels, &self.labels)
            && (self.kinds.is_empty() || self.kinds.contains(&stored.event.kind()))
    }
}

struct StoredEvent {
    id: i64,
    event: v1::Event,
    labels: Arc<StringMap>,
    bytes: usize,
}

struct Ring {
    events: VecDeque<Arc<StoredEvent>>,
    bytes: usize,
    /// The id of the last that has gone.
    lost_through: i64,
    changed: watch::Sender<()>,
    watchers: Arc<Semaphore>,
}

impl Default for Ring {
    fn default() -> Self {
        let watchers = Arc::new(Semaphore::new(WATCHERS_PER_TENANT));
        Self { events: VecDeque::new(), bytes: 0, lost_through: 0, changed: watch::Sender::default(), watchers }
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
struct SandboxInfo {
    labels: Arc<StringMap>,
    /// The start of a second, and the refusals in it.
    refusals: Option<(Instant, u32)>,
}

impl SandboxInfo {
    fn may_report_refusal(&mut self) -> bool {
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
    sandboxes: HashMap<String, SandboxInfo>,
}

pub struct EventHub {
    /// Tells this daemon's cursors from an earlier one's.
    run: u64,
    state: Mutex<State>,
    changed: watch::Sender<()>,
}

impl EventHub {
    pub fn new() -> Self {
        Self { run: rand::random(), state: Mutex::default(), changed: watch::Sender::default() }
    }

    pub fn label(&self, sandbox: &str, labels: &StringMap) {
        let labels = Arc::new(labels.clone());
        self.state.lock().sandboxes.entry(sandbox.into()).or_default().labels = labels;
    }

    pub fn erase(&self, tenant: &str) {
        let state = &mut *self.state.lock();
        state.bytes -= state.rings.remove(tenant).map_or(0, |ring| ring.bytes);
    }

    pub fn publish(&self, Event(mut event): Event) {
        let state = &mut *self.state.lock();
        let mut known = state.sandboxes.get_mut(&event.sandbox_id);
        if event.kind() == EventKind::ConnectionRefused
            && known.as_mut().is_some_and(|known| !known.may_report_refusal())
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

        let ring = state.rings.entry(event.tenant.clone()).or_default();
        ring.events.push_back(Arc::new(StoredEvent { id: next_id(&mut state.last_id, now), event, labels, bytes }));
        ring.bytes += bytes;
        state.bytes = state.bytes + bytes - ring.shrink_to(TENANT_BYTES);
        // These fail where nobody watches.
        let _ = (ring.changed.send(()), self.changed.send(()));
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
            _ => bail!(InvalidArgument, "the cursor is not one that this stream gave"),
        };
        let place =
            state.rings.entry(owner.into()).or_default().watchers.clone().try_acquire_owned().map_err(|_| {
                Error::limit_reached(format!("a tenant can watch events {WATCHERS_PER_TENANT} times at once"))
            })?;
        let ring = filter.tenant.clone().map(|tenant| state.rings.entry(tenant).or_default());
        let changed = ring.map_or(&self.changed, |ring| &ring.changed).subscribe();
        Ok(Watcher { hub: self.clone(), filter, after, missed, has_answered: false, changed, _place: place })
    }

    /// The next events after an id, and the id of the last that has gone.
    fn after(&self, tenant: Option<&str>, id: i64) -> (Vec<Arc<StoredEvent>>, i64) {
        let (mut events, mut lost_through) = (Vec::new(), 0);
        let mut take = |ring: &Ring| {
            let first = ring.events.partition_point(|stored| stored.id <= id);
            events.extend(ring.events.range(first..).take(BATCH).cloned());
            lost_through = lost_through.max(ring.lost_through);
        };
        match tenant {
            Some(tenant) => self.state.lock().rings.get(tenant).into_iter().for_each(&mut take),
            None => self.state.lock().rings.values().for_each(&mut take),
        }
        events.sort_by_key(|stored| stored.id);
        events.truncate(BATCH);
        (events, lost_through)
    }
}

pub struct Watcher {
    hub: Arc<EventHub>,
    filter: EventFilter,
    after: i64,
    missed: bool,
    has_answered: bool,
    changed: watch::Receiver<()>,
    _place: OwnedSemaphorePermit,
}

impl Watcher {
    /// The first comes at once.
    pub async fn next(&mut self) -> WatchEventsResponse {
        let (mut events, mut examined, mut bytes) = (Vec::new(), 0, 0);
        loop {
            self.changed.mark_unchanged();
            let (batch, lost_through) = self.hub.after(self.filter.tenant.as_deref(), self.after);
            self.missed |= lost_through > self.after;
            for stored in batch {
                (self.after, examined) = (stored.id, examined + 1);
                if self.filter.matches(&stored) {
                    events.push(v1::Event { labels: (*stored.labels).clone(), ..stored.event.clone() });
                    bytes += stored.bytes;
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
            // The sender goes only when its tenant is deleted.
            if self.changed.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }
}
