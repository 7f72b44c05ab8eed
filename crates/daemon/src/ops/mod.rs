//! What operators see: the audit log, events, usage and metrics.
//!
//! ```text
//! calls (a tower layer), commands, egress ─▶ queue ─▶ the writer's thread, twice a second ─▶ journal (audit.db)
//! meters (one for each VM) ────────────────▶ ledger ───────────┘
//! sandboxes, commands, egress ─────────────▶ events (in memory)
//! ```
//!
//! Recording takes a lock or two, and never waits or fails. Tenants and sandboxes are plain text here, and the
//! protocol's `AuditEntry` is also what is stored.

mod calls;
mod entry;
mod events;
mod journal;
mod ledger;
mod metrics;
mod queue;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    fmt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub use calls::{CallLayer, CallNote};
pub use entry::Entry;
pub use events::{Event, EventFilter, Watcher};
use journal::Journal;
pub use journal::Query;
pub use ledger::{Meter, Totals};
pub use metrics::{Scrape, Step};
use parking_lot::{Condvar, Mutex};
pub use sandtree_proto::v1::EventKind;
use sandtree_proto::v1::{self, AuditKind, AuditOutcome};
use serde::{Deserialize, Serialize};

use crate::{
    Config,
    error::{Error, Result, blocking},
    limits::Pairs,
    redact,
};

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

pub struct Ops {
    settings: AuditSettings,
    queue: Mutex<queue::Queue>,
    /// Tells the writer that the queue has its first entry, or that it is to stop.
    wake: Condvar,
    /// Taken before the queue or the ledger, and held while what they gave is written, so that it goes in in order.
    journal: Mutex<Journal>,
    /// Readers wait here, and not each on a thread.
    reading: Arc<tokio::sync::Mutex<()>>,
    calls: Mutex<calls::Open>,
    ledger: Arc<ledger::Ledger>,
    events: Arc<events::Hub>,
    metrics: metrics::Metrics,
}

impl fmt::Debug for Ops {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Ops").finish_non_exhaustive()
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

impl Ops {
    /// Blocks.
    pub fn open(config: &Config, store_root: &Path) -> Result<Arc<Self>> {
        Self::open_in(config.settings.audit.clone(), store_root)
    }

    fn open_in(settings: AuditSettings, folder: &Path) -> Result<Arc<Self>> {
        if settings.keep_days == 0 || settings.max_mib == 0 {
            return Err(Error::invalid("audit.keep_days and audit.max_mib must each be at least 1"));
        }
        let path = folder.join(FILE);
        let opened = Journal::open(&path).and_then(|journal| Self::with(settings, journal));
        opened.map_err(|error| error.context(format!("could not open the audit log {}", path.display())))
    }

    fn with(settings: AuditSettings, journal: Journal) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            settings,
            queue: Mutex::default(),
            wake: Condvar::new(),
            ledger: Arc::new(ledger::Ledger::new(journal.balance()?)),
            journal: Mutex::new(journal),
            reading: Arc::default(),
            calls: Mutex::default(),
            events: Arc::new(events::Hub::new()),
            metrics: metrics::Metrics::new(),
        }))
    }

    pub fn layer(self: &Arc<Self>) -> CallLayer {
        CallLayer::new(self.clone())
    }

    pub fn audit(&self, entry: Entry) {
        let entry = entry.0;
        if entry.kind() == AuditKind::Connection {
            self.metrics.count_connection(&entry);
            self.ledger.add(&entry.tenant, |totals| {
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
    pub fn labels(&self, sandbox: &str, labels: &Pairs) {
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

    pub fn took(&self, step: Step, duration: Duration) {
        self.metrics.time_step(step, duration);
    }

    /// Counts a VM in its tenant's usage. `cpu` gives all the CPU time that the VM has had, if it can still tell.
    pub fn meter(
        &self,
        tenant: &str,
        vm: &str,
        memory_bytes: u64,
        cpu: impl Fn() -> Option<Duration> + Send + Sync + 'static,
    ) -> Meter {
        self.ledger.meter(tenant, vm, memory_bytes, Arc::new(cpu), SystemTime::now())
    }

    /// A page of the audit log, with all that has been recorded so far.
    pub async fn list(self: &Arc<Self>, query: Query) -> Result<v1::ListAuditEntriesResponse> {
        let (ops, turn) = (self.clone(), self.reading.clone().lock_owned().await);
        blocking(move || {
            let (_turn, mut journal) = (turn, ops.journal.lock());
            ops.flush(&mut journal);
            let mut page = journal.list(&query)?;
            drop(journal);
            page.entries.iter_mut().for_each(Entry::redact_stored);
            Ok::<_, Error>(page)
        })
        .await
    }

    /// One tenant's totals up to now, or everybody's, oldest tenant first.
    pub async fn totals(&self, only: Option<String>) -> Result<Vec<(String, Totals)>> {
        let ledger = self.ledger.clone();
        blocking(move || {
            ledger.read_meters(only.as_deref(), SystemTime::now());
            let mut totals = ledger.totals();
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
        scrape.gauge("open_calls", "Calls that have not ended", self.calls.lock().len() as f64);
        scrape
    }
}

#[cfg(test)]
impl Ops {
    pub fn in_memory() -> Arc<Self> {
        Self::with(AuditSettings::default(), Journal::in_memory()).unwrap()
    }

    /// The whole audit log.
    pub fn recorded(&self) -> Vec<v1::AuditEntry> {
        let mut journal = self.journal.lock();
        self.flush(&mut journal);
        let (mut query, mut entries) = (Query { page_size: 1000, ..Query::default() }, Vec::new());
        loop {
            let page = journal.list(&query).unwrap();
            entries.extend(page.entries);
            let Ok(after) = page.next_page_token.parse() else { return entries };
            query.after = Some(after);
        }
    }
}
