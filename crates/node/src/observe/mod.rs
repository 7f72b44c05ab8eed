//! What operators see: the audit log, events, usage and metrics.
//!
//! ```text
//! calls, commands, egress ─▶ queue ─▶ the writer's thread, twice a second ─▶ audit.db
//! a meter for each guest ──▶ usage ─────────────┘
//! sandboxes, commands, egress ─▶ events (in memory)
//! ```
//!
//! Recording takes a lock or two, and never waits or fails. Tenants and sandboxes are plain text here, and the
//! protocol's `AuditEntry` is also what is stored.

mod calls;
mod database;
mod entry;
mod events;
mod metrics;
mod queue;
#[cfg(test)]
mod tests;
mod usage;
mod writer;

use std::{
    fmt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub use calls::{CallAudit, OpenCall};
use database::AuditDatabase;
pub use database::Query;
pub use entry::Entry;
pub use events::{Event, EventFilter, Watcher};
pub use metrics::Scrape;
use parking_lot::{Condvar, Mutex};
use sandtree_common::{Error, Result, StringMap, bail, blocking, redact};
pub use sandtree_proto::v1::EventKind;
use sandtree_proto::v1::{self, AuditKind, AuditOutcome};
use serde::{Deserialize, Serialize};
pub use usage::{Meter, Totals};

const FILE: &str = "audit.db";

/// The `[daemon.audit]` table of the configuration file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditSettings {
    /// Entries older than this are removed.
    pub keep_days: u32,
    /// Past this size, the tenant with the most in the log loses its oldest entries.
    pub max_mib: u32,
    /// Record a command's arguments, and not only its program.
    pub arguments: bool,
}

impl Default for AuditSettings {
    fn default() -> Self {
        Self { keep_days: 90, max_mib: 256, arguments: true }
    }
}

pub struct Observer {
    settings: AuditSettings,
    queue: Mutex<queue::Queue>,
    /// Tells the writer that the queue has its first entry, or that it is to stop.
    wake: Condvar,
    /// Taken before the queue or the usage, and held while what they gave is written, so that it goes in in order.
    database: Mutex<AuditDatabase>,
    /// Readers wait here, and not each on a thread.
    reading: Arc<tokio::sync::Mutex<()>>,
    calls: Mutex<calls::OpenCalls>,
    usage: Arc<usage::Usage>,
    events: Arc<events::EventHub>,
    metrics: metrics::Metrics,
}

impl fmt::Debug for Observer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Observer").finish_non_exhaustive()
    }
}

/// Since 1970, and zero before it.
fn micros(time: SystemTime) -> i64 {
    i64::try_from(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros()).unwrap_or(i64::MAX)
}

/// Ids are times that never repeat or go back. A count would tell each tenant how busy the others are.
fn next_id(last: &mut i64, time: SystemTime) -> i64 {
    *last = micros(time).max(*last + 1);
    *last
}

impl Observer {
    /// Blocks.
    pub fn open(settings: AuditSettings, folder: &Path) -> Result<Arc<Self>> {
        if settings.keep_days == 0 || settings.max_mib == 0 {
            bail!(InvalidArgument, "audit.keep_days and audit.max_mib must each be at least 1");
        }
        Self::with(settings, AuditDatabase::open(&folder.join(FILE))?)
    }

    fn with(settings: AuditSettings, database: AuditDatabase) -> Result<Arc<Self>> {
        let (queue, wake, reading, calls) = Default::default();
        let usage = Arc::new(usage::Usage::new(database.stored_usage()?));
        let (events, metrics) = (Arc::new(events::EventHub::new()), metrics::Metrics::new());
        Ok(Arc::new(Self {
            settings,
            queue,
            wake,
            database: Mutex::new(database),
            reading,
            calls,
            usage,
            events,
            metrics,
        }))
    }

    pub fn audit(&self, entry: Entry) {
        let entry = entry.0;
        if entry.kind() == AuditKind::Connection {
            self.metrics.count_connection(&entry);
            self.usage.add(&entry.tenant, |totals| {
                totals.sent_bytes = totals.sent_bytes.saturating_add(entry.sent_bytes);
                totals.received_bytes = totals.received_bytes.saturating_add(entry.received_bytes);
            });
            if entry.outcome() == AuditOutcome::Refused {
                let event = Event::new(EventKind::ConnectionRefused, &entry.tenant, &entry.sandbox_id);
                self.event(event.target(&entry.target).detail(&entry.result));
            }
        }
        let mut queue = self.queue.lock();
        if queue.is_empty() {
            self.wake.notify_one();
        }
        if !queue.push(entry) {
            self.metrics.left_out.inc();
        }
    }

    pub fn event(&self, event: Event) {
        self.events.publish(event);
    }

    /// Puts these labels on the sandbox's events, until the one that says that it was deleted.
    pub fn labels(&self, sandbox: &str, labels: &StringMap) {
        self.events.label(sandbox, labels);
    }

    pub fn command_started(&self, tenant: &str, sandbox: &str, subject: &str, command: &str, argv: &[String]) {
        let argv = if self.settings.arguments { argv } else { &argv[..argv.len().min(1)] };
        let line = redact::command_line(argv, redact::DETAIL_BYTES);
        let mut entry = Entry::new(AuditKind::Command, tenant, sandbox, "start").by(subject).target(command);
        entry.0.detail.clone_from(&line);
        self.audit(entry);
        self.event(Event::new(EventKind::CommandStarted, tenant, sandbox).target(command).redacted_detail(line));
    }

    pub fn command_ended(&self, tenant: &str, sandbox: &str, command: &str, ok: bool, result: &str, took: Duration) {
        let outcome = if ok { AuditOutcome::Ok } else { AuditOutcome::Failed };
        let entry = Entry::new(AuditKind::Command, tenant, sandbox, "end").target(command);
        self.audit(entry.ended(outcome, result).took(took));
        self.event(Event::new(EventKind::CommandEnded, tenant, sandbox).target(command).detail(result));
    }

    /// `step` is `boot`, `restore`, `snapshot`, or `snapshot_pause` for the part of that in which the guest stands still.
    pub fn took(&self, step: &'static str, duration: Duration) {
        self.metrics.time_step(step, duration);
    }

    /// Counts a guest in its tenant's usage. `cpu` gives all the CPU time that it has had, if it can still tell.
    pub fn meter(&self, tenant: &str, guest: &str, memory_bytes: u64, cpu: usage::Cpu) -> Meter {
        self.usage.meter(tenant, guest, memory_bytes, cpu, SystemTime::now())
    }

    /// A page of the audit log, with all that has been recorded so far.
    pub async fn list(self: &Arc<Self>, query: Query) -> Result<v1::ListAuditEntriesResponse> {
        let (observer, turn) = (self.clone(), self.reading.clone().lock_owned().await);
        blocking(move || {
            let (_turn, mut database) = (turn, observer.database.lock());
            observer.flush(&mut database);
            let mut page = database.list(&query)?;
            drop(database);
            page.entries.iter_mut().for_each(Entry::redact_stored);
            Ok::<_, Error>(page)
        })
        .await
    }

    /// Removes a tenant's entries, totals and events. Blocks.
    pub fn erase(&self, tenant: &str) -> Result<()> {
        self.forget_open_calls(tenant);
        let mut database = self.database.lock();
        self.flush(&mut database);
        self.usage.erase(tenant);
        self.events.erase(tenant);
        database.erase(tenant)
    }

    /// One tenant's totals up to now, or everybody's, oldest tenant first.
    pub async fn totals(&self, only: Option<String>) -> Result<Vec<(String, Totals)>> {
        let usage = self.usage.clone();
        blocking(move || {
            usage.read_meters(only.as_deref(), SystemTime::now());
            let mut totals = usage.totals();
            totals.retain(|(tenant, _)| only.as_ref().is_none_or(|only| only == tenant));
            Ok::<_, Error>(totals)
        })
        .await
    }

    /// `owner` is the tenant whose share of watchers this one takes.
    pub fn watch(&self, owner: &str, filter: EventFilter, cursor: &str) -> Result<Watcher> {
        self.events.watch(owner, filter, cursor)
    }

    /// The metrics that are counted here. The caller adds those that it reads.
    pub fn scrape(&self) -> Scrape {
        let mut scrape = self.metrics.scrape();
        scrape.gauge("open_calls", "Calls that have not ended", self.calls.lock().by_number.len() as f64);
        scrape
    }
}

#[cfg(test)]
impl Observer {
    pub fn in_memory() -> Arc<Self> {
        Self::with(AuditSettings::default(), AuditDatabase::in_memory()).unwrap()
    }

    /// The whole audit log.
    pub fn recorded(&self) -> Vec<v1::AuditEntry> {
        let mut database = self.database.lock();
        self.flush(&mut database);
        let (mut query, mut entries) = (Query { page_size: 1000, ..Query::default() }, Vec::new());
        loop {
            let page = database.list(&query).unwrap();
            entries.extend(page.entries);
            let Ok(after) = page.next_page_token.parse() else { return entries };
            query.after = Some(after);
        }
    }
}
