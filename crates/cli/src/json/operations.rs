//! The audit log, events, statistics and usage.

use sandtree_client::proto;
use serde_json::{Value, json};

use super::{sandbox_state, seconds, time, word};

pub fn audit_kind(kind: proto::AuditKind) -> String {
    word(kind.as_str_name(), "AUDIT_KIND_")
}

pub fn audit_outcome(outcome: proto::AuditOutcome) -> String {
    word(outcome.as_str_name(), "AUDIT_OUTCOME_")
}

pub fn event_kind(kind: proto::EventKind) -> String {
    word(kind.as_str_name(), "EVENT_KIND_")
}

pub fn audit_entry(entry: &proto::AuditEntry) -> Value {
    json!({
        "time": time(entry.time),
        "kind": audit_kind(entry.kind()),
        "tenant": entry.tenant,
        "subject": entry.subject,
        "peer": entry.peer,
        "sandbox_id": entry.sandbox_id,
        "action": entry.action,
        "target": entry.target,
        "detail": entry.detail,
        "outcome": audit_outcome(entry.outcome()),
        "result": entry.result,
        "duration_seconds": seconds(entry.duration),
        "sent_bytes": entry.sent_bytes,
        "received_bytes": entry.received_bytes,
        "left_out": entry.left_out,
    })
}

pub fn event(event: &proto::Event, cursor: &str) -> Value {
    json!({
        "time": time(event.time),
        "kind": event_kind(event.kind()),
        "tenant": event.tenant,
        "sandbox_id": event.sandbox_id,
        "labels": event.labels,
        "target": event.target,
        "detail": event.detail,
        "cursor": cursor,
    })
}

pub fn stats(stats: &proto::SandboxStats) -> Value {
    json!({
        "sandbox_id": stats.sandbox_id,
        "tenant": stats.tenant,
        "state": sandbox_state(stats.state()),
        "template": stats.template,
        "cpus": stats.cpus,
        "memory_limit_bytes": stats.memory_limit_bytes,
        "disk_limit_bytes": stats.disk_limit_bytes,
        "cpu_seconds": seconds(Some(stats.cpu_time.unwrap_or_default())),
        "memory_bytes": stats.memory_bytes,
        "disk_bytes": stats.disk_bytes,
        "sent_bytes": stats.sent_bytes,
        "received_bytes": stats.received_bytes,
    })
}

pub fn usage(usage: &proto::TenantUsage) -> Value {
    let holding = |holding: Option<proto::Holding>| {
        let holding = holding.unwrap_or_default();
        json!({"used": holding.used, "quota": holding.quota})
    };
    json!({
        "tenant": usage.tenant,
        "sandboxes": holding(usage.sandboxes),
        "memory_bytes": holding(usage.memory_bytes),
        "stored_bytes": holding(usage.stored_bytes),
        "running_seconds": usage.running_seconds,
        "cpu_seconds": usage.cpu_seconds,
        "memory_gib_seconds": usage.memory_gib_seconds,
        "calls": usage.calls,
        "sent_bytes": usage.sent_bytes,
        "received_bytes": usage.received_bytes,
    })
}
