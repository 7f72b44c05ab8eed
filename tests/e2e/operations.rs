//! The audit log, events, statistics, usage and metrics tell what really happened.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc,
};

use futures::TryStreamExt;
use sandtree_client::{
    AuditFilter, AuditKind, AuditOutcome, Client, CommandOptions, CreateOptions, ErrorReason, EventFilter, Network,
    Role, StatsFilter, TokenOptions, UsageFilter,
};
use sandtree_tests::{
    TIME_LIMIT, TestBox, assert_fails, cli, cli_command, client, eventually, home, random_bytes, restart_daemon,
};
use serde_json::{Value, json};

fn rows(args: &[&str]) -> Vec<Value> {
    serde_json::from_str(&cli(args)).unwrap()
}

fn has(row: &Value, fields: &Value) -> bool {
    fields.as_object().unwrap().iter().all(|(key, value)| row[key] == *value)
}

/// The first row that has these fields.
#[track_caller]
fn find(rows: &[Value], fields: Value) -> Value {
    rows.iter().find(|row| has(row, &fields)).unwrap_or_else(|| panic!("no {fields} in {rows:#?}")).clone()
}

async fn with_token(options: TokenOptions) -> (Client, String, String) {
    let made = client().create_token(options).await.unwrap();
    (client().with_token(&made.secret).unwrap(), made.token.id, made.secret)
}

/// `sandtree events --json`, once it is watching.
struct Events(Child, mpsc::Receiver<Value>);

impl Events {
    fn watch(args: &[&str]) -> Self {
        let mut command = cli_command(&[&["events", "--json"], args].concat());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, events)) = (BufReader::new(child.stdout.take().unwrap()).lines(), mpsc::channel());
        std::thread::spawn(move || {
            lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).try_for_each(|event| sender.send(event))
        });
        let (mut this, mut said) = (Self(child, events), String::new());
        BufReader::new(this.0.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
        assert!(said.contains("watching"), "{said}");
        this
    }

    fn until_deleted(&self) -> Vec<Value> {
        let mut events: Vec<Value> = Vec::new();
        while events.last().is_none_or(|last| last["kind"] != "sandbox_deleted") {
            events.push(self.1.recv_timeout(TIME_LIMIT).unwrap_or_else(|error| panic!("{error} after {events:#?}")));
        }
        events
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[tokio::test]
async fn the_log_and_the_events_tell_a_sandboxs_story_after_a_rollback_and_its_end() {
    let events = Events::watch(&["--label", "test=story"]);
    let sandbox = TestBox::with(CreateOptions::template("base").label("test", "story").env("A", "private-1")).await;
    let (id, snapshot) = (sandbox.id(), sandbox.snap().await);
    let (limited, subject, token) = with_token(TokenOptions::default().role(Role::User).sandbox(id)).await;
    let (stranger, ..) = with_token(TokenOptions::default().role(Role::User).tenant("ops-stranger")).await;

    sandbox.set_network(Network::allow(["allowed.test"])).await.unwrap();
    let script = CommandOptions::new(["sh", "-c", &format!("B=private-2 getent hosts refused.test # {token}")]);
    limited.sandbox(id).run(script.env("C", "private-3").timeout(TIME_LIMIT)).await.unwrap();
    sandbox.files().write("note", random_bytes(1, 100_000)).await.unwrap();
    assert_fails(sandbox.files().read("absent").await, ErrorReason::FileNotFound, "absent");
    assert_fails(stranger.sandbox(id).info().await, ErrorReason::SandboxNotFound, id);
    assert_fails(client().with_token("private-4").unwrap().sandbox(id).info().await, ErrorReason::Unauthenticated, "");
    drop(limited.events(EventFilter::default()).await.unwrap());
    let abandoned = AuditFilter::default().subject(&subject).outcome(AuditOutcome::Abandoned);
    eventually(1, async || limited.audit(abandoned.clone()).await.unwrap().len()).await;
    sandbox.rollback(&snapshot).await.unwrap();

    // Each reads only its own.
    assert!(limited.audit(AuditFilter::default()).await.unwrap().iter().all(|entry| entry.sandbox_id == id));
    let strangers = stranger.audit(AuditFilter::default().sandbox(id)).await.unwrap();
    let strangers: Vec<_> = strangers.iter().map(|entry| (entry.action.as_str(), entry.result.as_str())).collect();
    assert_eq!(strangers, [("GetSandbox", "SANDBOX_NOT_FOUND")]);
    assert_fails(stranger.audit(AuditFilter::default().all_tenants()).await, ErrorReason::PermissionDenied, "admin");
    assert!(stranger.stats(StatsFilter::default()).await.unwrap().stats.is_empty());
    assert_eq!(stranger.usage(UsageFilter::default()).await.unwrap().len(), 1);
    cli(&["rm", id]);

    let log = rows(&["audit", "--sandbox", id, "--json"]);
    assert!(log.iter().all(|entry| has(entry, &json!({"tenant": "default", "sandbox_id": id}))), "{log:#?}");
    for action in ["CreateSandbox", "CreateSnapshot", "UpdateSandbox", "RollbackSandbox", "DeleteSandbox"] {
        let entry = find(&log, json!({"kind": "call", "action": action, "subject": "operator", "outcome": "ok"}));
        assert_ne!(entry["peer"], "");
    }
    let line = "sh -c 'B=*** getent hosts refused.test # ***'";
    let start = find(&log, json!({"kind": "command", "action": "start", "subject": subject, "detail": line}));
    find(&log, json!({"kind": "command", "action": "end", "target": start["target"], "result": "exit 2"}));
    find(&log, json!({"kind": "connection", "target": "refused.test", "outcome": "refused"}));
    let write = find(&log, json!({"kind": "transfer", "action": "WriteFile", "outcome": "ok"}));
    assert!(write["detail"].as_str().unwrap().contains("note") && write["sent_bytes"].as_u64().unwrap() > 100_000);
    find(&log, json!({"kind": "transfer", "action": "ReadFile", "outcome": "failed", "result": "FILE_NOT_FOUND"}));
    let everybodys = rows(&["audit", "--all-tenants", "-n", "200", "--json"]);
    find(&everybodys, json!({"tenant": "", "action": "GetSandbox", "outcome": "refused", "result": "UNAUTHENTICATED"}));
    assert!(cli(&["audit", "--sandbox", id, "--kind", "command"]).contains("getent hosts"));

    let told = events.until_deleted();
    let mut kinds: Vec<_> = told.iter().map(|event| event["kind"].as_str().unwrap()).collect();
    kinds.dedup();
    let expected = "sandbox_created snapshot_created policy_changed command_started connection_refused command_ended \
        sandbox_rolled_back sandbox_deleted";
    assert_eq!(kinds.join(" "), expected);
    let cursor = find(&told, json!({"kind": "sandbox_rolled_back", "target": snapshot}))["cursor"].clone();
    let rest = Events::watch(&["--sandbox", id, "--cursor", cursor.as_str().unwrap()]).until_deleted();
    assert!(rest.iter().all(|event| event["kind"] != "sandbox_created"), "{rest:#?}");

    let everything = json!([everybodys, told]).to_string();
    assert!(!everything.contains("private-") && !everything.contains(&token), "{everything}");
}

/// The status and the body of `GET /metrics`.
fn scrape(token: Option<&str>) -> (String, String) {
    let config: Value = serde_json::from_slice(&std::fs::read(home().root().join("client.json")).unwrap()).unwrap();
    let header = format!("authorization: Bearer {}", token.unwrap_or(config["token"].as_str().unwrap()));
    let url = format!("{}/metrics", config["url"].as_str().unwrap());
    let options = ["-q", "-sS", "--noproxy", "*", "--max-time", "300", "-w", "%{http_code}", "-H", &header, &url];
    let mut body = String::from_utf8(Command::new("curl").args(options).output().unwrap().stdout).unwrap();
    (body.split_off(body.len() - 3), body)
}

/// Its complaints, if it fails.
fn promtool(metrics: &str) -> Result<(), String> {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/tool.sh"));
    command.arg("promtool");
    let mut child = command.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

mod full {
    use sandtree_client::proto::Secret;

    use super::*;

    /// As the manual spells it.
    #[tokio::test]
    async fn a_lost_home_comes_back_from_its_backup_with_sandboxes_tokens_secrets_and_the_log() {
        let sandbox = TestBox::new().await;
        sandbox.sh("echo in memory > /dev/shm/note; echo on disk > note").await;
        let (_, _, token) = with_token(TokenOptions::default().role(Role::User)).await;
        let secret = Secret { name: "backed-up".into(), hosts: vec!["a.test".into()], ..Secret::default() };
        client().put_secret(Secret { header: "x-key".into(), ..secret }, "value").await.unwrap();

        cli(&["down"]);
        let script = r#"[ ! -e "$1/data/pool.xfs" ] || umount -R "$1/data/pool"
            tar -C "$1" --sparse --exclude=./run -cf "$2/backup.tar" .
            rm -r --one-file-system "$1"
            mkdir -m 700 "$1" && tar -C "$1" -xf "$2/backup.tar""#;
        let elsewhere = tempfile::tempdir().unwrap();
        let copied = Command::new("sh").args(["-ec", script, "-"]).arg(home().root()).arg(elsewhere.path()).status();
        assert!(copied.unwrap().success());
        cli(&["up"]);

        cli(&["fsck"]);
        let user = client().with_token(&token).unwrap();
        let before = user.audit(AuditFilter::default().sandbox(sandbox.id()).kind(AuditKind::Command)).await.unwrap();
        assert!(before[0].detail.contains("echo in memory"));
        assert_eq!(TestBox(user.sandbox(sandbox.id())).sh("cat /dev/shm/note note").await, "in memory\non disk");
        user.delete_secret("backed-up").await.unwrap();
    }

    #[tokio::test]
    async fn top_usage_and_metrics_show_a_sandboxs_work_and_the_totals_survive_the_daemon() {
        let usage = || find(&rows(&["usage", "--all-tenants", "--json"]), json!({"tenant": "default"}));
        let number = |row: &Value, key: &str| row[key].as_f64().unwrap_or_else(|| panic!("no {key} in {row}"));
        let before = usage();
        let sandbox = TestBox::new().await;
        let top = || find(&rows(&["top", "--json"]), json!({"sandbox_id": sandbox.id()}));
        let (snapshot, idle) = (sandbox.snap().await, top());
        sandbox.sh("head -c 8M /dev/zero | tr '\\0' x > big; sync big").await;
        let busy = top();
        assert!(has(&busy, &json!({"state": "running", "memory_limit_bytes": 512 << 20})), "{busy}");
        for (key, growth) in [("cpu_seconds", 0.0), ("memory_bytes", 4e6), ("disk_bytes", 4e6)] {
            assert!(number(&busy, key) > number(&idle, key) + growth, "{key}: {idle} {busy}");
        }

        // The VM that did the work goes before anyone has asked for the usage.
        sandbox.rollback(&snapshot).await.unwrap();
        let after = usage();
        let grown = |key| number(&after, key) - number(&before, key);
        assert!(grown("cpu_seconds") >= number(&busy, "cpu_seconds") && grown("calls") >= 6.0, "{before} {after}");
        assert!(grown("running_seconds") > 0.0 && grown("memory_gib_seconds") > 0.0, "{before} {after}");
        assert!(number(&after["memory_bytes"], "used") >= f64::from(512 << 20), "{after}");
        assert!(number(&after["stored_bytes"], "used") > 0.0);

        sandbox.pause().await.unwrap();
        let (status, metrics) = scrape(None);
        assert_eq!(status, "200", "{metrics}");
        assert_eq!(promtool(&metrics), Ok(()), "{metrics}");
        assert!(promtool(&metrics.replace("_total", "")).unwrap_err().contains("_total"));
        for series in [
            r#"calls_total{method="RollbackSandbox",code="OK"}"#,
            r#"call_duration_seconds_sum{method="CreateSandbox"}"#,
            r#"vm_step_duration_seconds_sum{step="snapshot"}"#,
            r#"vm_step_duration_seconds_sum{step="restore"}"#,
            r#"sandboxes{state="paused"}"#,
            r#"tenant_cpu_seconds_total{tenant="default"}"#,
            "store_free_bytes",
            "admission_capacity_bytes",
        ] {
            let value = metrics.lines().find_map(|line| line.strip_prefix(&format!("sandtree_{series} ")));
            assert!(value.is_some_and(|value| value.parse::<f64>().unwrap() > 0.0), "{series} in {metrics}");
        }
        let (_, _, users) = with_token(TokenOptions::default().role(Role::User)).await;
        assert_eq!([scrape(Some(&users)).0, scrape(Some("wrong")).0], ["403", "401"]);

        let cursor = client().events(EventFilter::default()).await.unwrap().try_next().await.unwrap().unwrap().cursor;
        let last = usage();
        restart_daemon("TERM", "true".into()).await;
        let again = usage();
        assert!(number(&again, "calls") > number(&last, "calls"), "{last} {again}");
        assert!(number(&again, "cpu_seconds") >= number(&last, "cpu_seconds") - 1e-6, "{last} {again}");
        assert!(has(&top(), &json!({"state": "paused", "memory_bytes": 0})));
        let calls = client().audit(AuditFilter::default().sandbox(sandbox.id()).kind(AuditKind::Call)).await.unwrap();
        assert_eq!(calls.last().unwrap().action, "PauseSandbox");
        let mut events = client().events(EventFilter::default().cursor(cursor)).await.unwrap();
        assert!(events.try_next().await.unwrap().unwrap().missed);
    }
}
