//! One entry of the audit log. All text gets into it through here, where it is bounded and redacted.

use std::time::Duration;

use sandtree_common::redact;
use sandtree_proto::v1::{AuditEntry, AuditKind, AuditOutcome};

#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Entry(pub(super) AuditEntry);

impl Entry {
    pub(super) fn new(kind: AuditKind, tenant: &str, sandbox: &str, action: &str) -> Self {
        Self(AuditEntry {
            kind: kind.into(),
            tenant: tenant.into(),
            sandbox_id: redact::name(sandbox),
            action: action.into(),
            outcome: AuditOutcome::Ok.into(),
            ..AuditEntry::default()
        })
    }

    #[cfg(test)]
    pub fn call(tenant: &str, sandbox: &str, action: &'static str) -> Self {
        Self::new(AuditKind::Call, tenant, sandbox, action)
    }

    /// The protocol lists the actions.
    pub fn connection(tenant: &str, sandbox: &str, action: &'static str, target: &str) -> Self {
        Self::new(AuditKind::Connection, tenant, sandbox, action).target(target)
    }

    pub fn by(mut self, subject: &str) -> Self {
        self.0.subject = redact::name(subject);
        self
    }

    pub fn target(mut self, target: &str) -> Self {
        self.0.target = redact::name(target);
        self
    }

    pub fn detail(mut self, detail: &str) -> Self {
        self.0.detail = redact::detail(detail);
        self
    }

    pub fn refused(self, why: &str) -> Self {
        self.ended(AuditOutcome::Refused, why)
    }

    pub fn failed(self, why: &str) -> Self {
        self.ended(AuditOutcome::Failed, why)
    }

    pub(super) fn ended(mut self, outcome: AuditOutcome, result: &str) -> Self {
        (self.0.outcome, self.0.result) = (outcome.into(), redact::name(result));
        self
    }

    pub fn bytes(mut self, sent: u64, received: u64) -> Self {
        (self.0.sent_bytes, self.0.received_bytes) = (sent, received);
        self
    }

    /// For an entry that is read back. An earlier release hid less.
    pub(super) fn redact_stored(entry: &mut AuditEntry) {
        let is_command = entry.kind() == AuditKind::Command;
        entry.detail = if is_command {
            redact::stored_line(&entry.detail, redact::DETAIL_BYTES)
        } else {
            redact::detail(&entry.detail)
        };
        for text in [&mut entry.sandbox_id, &mut entry.target, &mut entry.result] {
            *text = redact::name(text);
        }
    }

    pub fn took(mut self, duration: Duration) -> Self {
        self.0.duration = duration.try_into().ok();
        self
    }
}
