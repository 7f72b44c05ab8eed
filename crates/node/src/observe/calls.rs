//! The audit log's record of each call, however it ends.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{collections::HashMap, fmt, sync::Arc, time::Instant};

use parking_lot::Mutex;
use sandtree_common::redact;
use sandtree_proto::v1::{AuditEntry, AuditKind, AuditOutcome};

use super::{Entry, Observer};

#[derive(Debug, Default)]
struct Details {
    entry: Mutex<(&'static str, AuditEntry)>,
    sent: AtomicU64,
    received: AtomicU64,
    is_answered: AtomicBool,
}

/// What is known of a call so far, for its entry.
#[derive(Debug, Clone, Default)]
pub struct CallAudit(Arc<Details>);

impl CallAudit {
    pub fn caller(&self, tenant: &str, subject: &str) {
        let entry = &mut self.0.entry.lock().1;
        (entry.tenant, entry.subject) = (tenant.into(), redact::name(subject));
    }

    pub fn peer(&self, address: impl fmt::Display) {
        self.0.entry.lock().1.peer = address.to_string();
    }

    /// For a request that is no gRPC call.
    pub fn action(&self, action: &'static str) {
        self.0.entry.lock().0 = action;
    }

    pub fn sandbox(&self, id: impl AsRef<str>) {
        self.0.entry.lock().1.sandbox_id = redact::name(id.as_ref());
    }

    pub fn target(&self, target: impl AsRef<str>) {
        self.0.entry.lock().1.target = redact::name(target.as_ref());
    }

    pub fn detail(&self, detail: impl AsRef<str>) {
        self.0.entry.lock().1.detail = redact::detail(detail.as_ref());
    }

    /// The last response has been given. A client may now hang up without reading the status, and has abandoned nothing.
    pub fn answered(&self) {
        self.0.is_answered.store(true, Ordering::Relaxed);
    }

    pub fn count_bytes(&self, sent: usize, received: usize) {
        self.0.sent.fetch_add(sent as u64, Ordering::Relaxed);
        self.0.received.fetch_add(received as u64, Ordering::Relaxed);
    }
}

/// The calls that have not ended, so that a stopping daemon can record them.
#[derive(Default)]
pub struct OpenCalls {
    pub by_number: HashMap<u64, (CallAudit, Option<AuditKind>, Instant)>,
    last: u64,
}

/// Records its call when it is dropped.
pub struct OpenCall {
    observer: Arc<Observer>,
    number: u64,
    /// The status code, the outcome and the result. An error's message is not kept, since it can quote the caller.
    pub ending: (&'static str, AuditOutcome, String),
}

impl Observer {
    /// A call of no `kind` is only counted in the metrics.
    pub fn begin_call(self: &Arc<Self>, audit: CallAudit, kind: Option<AuditKind>) -> OpenCall {
        let open = &mut *self.calls.lock();
        open.last += 1;
        open.by_number.insert(open.last, (audit, kind, Instant::now()));
        let ending = ("CANCELLED", AuditOutcome::Abandoned, "CANCELLED".into());
        OpenCall { observer: self.clone(), number: open.last, ending }
    }

    fn record_call(&self, number: u64, code: &'static str, outcome: AuditOutcome, result: &str) {
        let Some((CallAudit(details), kind, started)) = self.calls.lock().by_number.remove(&number) else { return };
        let (code, outcome, result) = match outcome {
            AuditOutcome::Abandoned if details.is_answered.load(Ordering::Relaxed) => ("OK", AuditOutcome::Ok, "OK"),
            _ => (code, outcome, result),
        };
        let ((action, entry), took) = (std::mem::take(&mut *details.entry.lock()), started.elapsed());
        self.metrics.count_call(action, code, took);
        let Some(kind) = kind else { return };
        self.usage.add(&entry.tenant, |totals| totals.calls += 1);
        let [sent, received] = [&details.sent, &details.received].map(|bytes| bytes.load(Ordering::Relaxed));
        let entry = Entry(AuditEntry { kind: kind.into(), action: action.into(), ..entry });
        self.audit(entry.bytes(sent, received).ended(outcome, result).took(took));
    }

    pub(super) fn forget_open_calls(&self, tenant: &str) {
        self.calls.lock().by_number.retain(|_, (audit, ..)| audit.0.entry.lock().1.tenant != tenant);
    }

    pub(super) fn end_open_calls(&self) {
        let open: Vec<_> = self.calls.lock().by_number.keys().copied().collect();
        open.into_iter()
            .for_each(|number| self.record_call(number, "UNAVAILABLE", AuditOutcome::Abandoned, "UNAVAILABLE"));
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.observer.record_call(self.number, self.ending.0, self.ending.1, &self.ending.2);
    }
}
