//! One entry of the audit log. All text gets into it through here, where it is bounded and scrubbed.

use std::time::Duration;

use sandtree_proto::v1::{AuditEntry, AuditKind, AuditOutcome};

use super::text;

#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Entry(pub(super) AuditEntry);

impl Entry {
    pub(super) fn new(kind: AuditKind, tenant: &str, sandbox: &str, action: &str) -> Self {
        Self(AuditEntry {
            kind: kind.into(),
            tenant: tenant.into(),
            sandbox_id: text::name(sandbox),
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
        self.0.subject = text::name(subject);
        self
    }

    pub fn target(mut self, target: &str) -> Self {
        self.0.target = text::name(target);
        self
    }

    pub fn detail(mut self, detail: &str) -> Self {
        self.0.detail = text::detail(detail);
        self
    }

    pub fn refused(self, why: &str) -> Self {
        self.ended(AuditOutcome::Refused, why)
    }

    pub fn failed(self, why: &str) -> Self {
        self.ended(AuditOutcome::Failed, why)
    }

    pub(super) fn ended(mut self, outcome: AuditOutcome, result: &str) -> Self {
        (self.0.outcome, self.0.result) = (outcome.into(), text::name(result));
        self
    }

    pub fn bytes(mut self, sent: u64, received: u64) -> Self {
        (self.0.sent_bytes, self.0.received_bytes) = (sent, received);
        self
    }

    pub fn took(mut self, duration: Duration) -> Self {
        self.0.duration = duration.try_into().ok();
        self
    }
}
