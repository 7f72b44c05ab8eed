use prost_types::{Duration, Timestamp};
use sandtree_client::proto::*;

use super::{Value, json, message, word};

/// Keys may be added, so only the expected ones are compared.
fn assert_has(printed: Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(printed.get(key), Some(value), "{key}");
    }
}

#[test]
fn numbers_stay_numbers_and_enums_times_and_durations_are_readable() {
    let entry = AuditEntry {
        time: Some(Timestamp { seconds: 86_400, nanos: 5_000_000 }),
        kind: AuditKind::Transfer.into(),
        outcome: 99,
        duration: Some(Duration { seconds: 1, nanos: 500_000_000 }),
        sent_bytes: u64::MAX,
        ..Default::default()
    };
    let expected = json!({
        "time": "1970-01-02T00:00:00.005Z", "kind": "transfer", "outcome": "unspecified", "duration_seconds": 1.5,
        "sent_bytes": u64::MAX, "received_bytes": 0, "tenant": "",
    });
    assert_has(message(&entry), expected);
    let event = Event {
        kind: EventKind::SandboxRolledBack.into(),
        labels: [("a".into(), "b".into())].into(),
        ..Default::default()
    };
    assert_has(message(&event), json!({"kind": "sandbox_rolled_back", "labels": {"a": "b"}, "time": null}));
    assert_eq!(word(event.kind()), "sandbox_rolled_back");
    let result = CodeResult { formats: [("image/png".into(), "png".into())].into(), ..Default::default() };
    assert_has(message(&result), json!({"formats": {"image/png": "cG5n"}, "table": null}));
}

#[test]
fn what_a_sandbox_leaves_unset_is_printed_as_it_acts() {
    let lifecycle = Lifecycle { lifetime: Some(Duration::default()), ..Default::default() };
    let expected = json!({
        "crash": null,
        "checkpoints": null,
        "size": {"cpus": 0.0, "memory_mib": 0, "disk_mib": 0},
        "defaults": {"user": "", "cwd": "", "env": {}, "timeout_seconds": null},
        "network": {"mode": "none", "allow": [], "secrets": []},
        "limits": {"processes": null, "disk_bytes_per_second": null, "network_bytes_per_second": null},
        "lifecycle": {
            "lifetime_seconds": null, "after_lifetime": "delete", "idle_time_seconds": null, "after_idle_time": "pause",
            "no_wake": false,
        },
    });
    assert_has(message(&Sandbox { lifecycle: Some(lifecycle), ..Default::default() }), expected);
    assert_has(message(&NetworkPolicy { mode: 99, ..Default::default() }), json!({"mode": "unknown"}));
}

#[test]
fn a_command_is_one_flat_object_without_its_environment() {
    let command = Command {
        r#ref: Some(CommandRef { sandbox_id: "sb-1".into(), epoch: 2, command_id: "c".into() }),
        spec: Some(CommandSpec {
            argv: vec!["true".into()],
            env: [("KEY".into(), "secret".into())].into(),
            terminal: Some(TerminalSize::default()),
            ..Default::default()
        }),
        result: Some(CommandResult { reason: EndReason::TimedOut.into(), exit_code: 137, ..Default::default() }),
        ..Default::default()
    };
    let expected = json!({
        "id": "c", "sandbox_id": "sb-1", "epoch": 2, "state": "timed_out", "argv": ["true"], "terminal": true,
        "result": {"exit_code": 137, "signal": 0, "duration_seconds": null, "cpu_seconds": null, "peak_memory_bytes": 0},
    });
    assert_has(message(&command), expected);
    assert!(!message(&command).to_string().contains("secret"));
    assert_has(message(&Command::default()), json!({"id": "", "state": "running", "terminal": false, "result": null}));
}

#[test]
fn an_unset_quota_is_null_and_an_unchosen_subject_is_empty() {
    let usage = TenantUsage { sandboxes: Some(Holding { used: 1, quota: Some(0) }), ..Default::default() };
    assert_has(
        message(&usage),
        json!({"sandboxes": {"used": 1, "quota": 0}, "stored_bytes": {"used": 0, "quota": null}}),
    );
    let damage = Damage { subject: Some(damage::Subject::Template("base".into())), ..Default::default() };
    assert_has(message(&damage), json!({"template": "base", "snapshot_id": "", "file_digest": ""}));
}
