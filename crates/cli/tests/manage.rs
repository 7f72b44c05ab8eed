//! What the commands for the network, tenants and operations send and print, against scripted answers.
#![allow(clippy::unwrap_used)]

#[path = "../../client/tests/scripted/mod.rs"]
mod scripted;

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    process::{Command, Stdio},
};

use futures::{StreamExt, stream};
use nix::{
    pty::openpty,
    sys::termios::{LocalFlags, tcgetattr},
};
use sandtree_client::{Network, proto::*};
use scripted::{Script, Seen, Server, wait_until};
use serde_json::{Value, json};

const HOSTILE: &str = "\x1b[2J\u{9b}\nforged";

fn command(server: &Server, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandtree"));
    command.env_clear().env("SANDTREE_URL", server.url()).env("SANDTREE_TOKEN", "token").args(line.split(' '));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The exit code, the standard output and the standard error.
fn finish(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    for text in [&stdout, &stderr] {
        assert!(
            !text.contains(['\x1b', '\u{9b}']) && !text.lines().any(|line| line.trim().starts_with("forged")),
            "{text:?}"
        );
    }
    (output.status.code().unwrap(), stdout, stderr)
}

fn run(server: &Server, line: &str) -> (String, String) {
    let (code, stdout, stderr) = finish(&mut command(server, line));
    assert_eq!(code, 0, "{line}: {stderr}");
    (stdout, stderr)
}

fn run_json(server: &Server, line: &str) -> Value {
    serde_json::from_str(&run(server, line).0).unwrap()
}

/// Answers a call with one message, and notes its requests.
fn noting<Q, A>(script: Script, method: &'static str, answer: A) -> (Script, Seen<Q>)
where
    Q: prost::Message + Default + Clone + 'static,
    A: prost::Message + Clone + 'static,
{
    let seen = Seen::default();
    let noted = seen.clone();
    let answer = move |request| {
        noted.add(request);
        Ok(answer.clone())
    };
    (script.unary(method, answer), seen)
}

#[test]
fn create_sends_its_policy_its_limits_and_its_tenant() {
    let answer = CreateSandboxResponse { sandbox: Some(Sandbox::default()) };
    let (script, seen) = noting::<CreateSandboxRequest, _>(Script::default(), "CreateSandbox", answer);
    let server = script.serve();
    let line = "create --network a.test,*.b.test:443 --secret key --processes 9 --disk-rate 1M --network-rate 64K --max-wait 2m";
    assert_eq!(finish(command(&server, line).env("SANDTREE_TENANT", "acme")).0, 0);
    for bad in ["--secret key", "--network open,a.test", "--network=", "--processes 0", "--disk-rate fast"] {
        assert_eq!(finish(&mut command(&server, &format!("create {bad}"))).0, 2, "{bad}");
    }
    let [request] = &seen.all()[..] else { panic!("{:?}", seen.all()) };
    assert_eq!(request.network, Some(Network::allow(["a.test", "*.b.test:443"]).secret("key").into()));
    let limits = Limits { processes: 9, disk_bytes_per_second: 1 << 20, network_bytes_per_second: 64 << 10 };
    assert_eq!((request.limits, request.max_wait.unwrap().seconds), (Some(limits), 120));
    assert_eq!(server.header("sandtree-tenant"), [Some("acme".into())]);
}

#[test]
fn network_changes_only_what_it_is_told() {
    let seen = Seen::default();
    let noted = seen.clone();
    let server = Script::default()
        .unary("GetSandbox", |_: GetSandboxRequest| {
            let network = Some(Network::allow(["a.test", "b.test:1"]).secret("kept").into());
            Ok(GetSandboxResponse { sandbox: Some(Sandbox { network, ..Default::default() }) })
        })
        .unary(
            "UpdateSandbox",
            move |UpdateSandboxRequest { network, keep_network_rules, keep_network_secrets, .. }| {
                noted.add((network.clone().unwrap(), keep_network_rules, keep_network_secrets));
                Ok(UpdateSandboxResponse { sandbox: Some(Sandbox { network, ..Default::default() }) })
            },
        )
        .serve();
    assert_eq!(run(&server, "network sb-1").0, "a.test,b.test:1\nsecrets: kept\n");
    assert_eq!(run_json(&server, "network sb-1 none --json"), json!({"mode": "none", "allow": [], "secrets": []}));
    run(&server, "network sb-1 --secret new");
    run(&server, "network sb-1 open --no-secrets");
    let only_secrets = NetworkPolicy { secrets: vec!["new".into()], ..Default::default() };
    let expected =
        [(Network::none().into(), false, true), (only_secrets, true, false), (Network::open().into(), false, false)];
    assert_eq!(seen.all(), expected);
}

#[test]
fn a_rollback_and_an_undo_say_what_they_could_not_take_back() {
    let effect = |host: &str, count| SideEffect { host: host.into(), port: 443, count, ..Default::default() };
    let side_effects =
        Some(SideEffects { connections: vec![effect("a.test", 2), effect(HOSTILE, 1)], truncated: true });
    let sandbox = Some(Sandbox::default());
    let undone = UndoCommandResponse {
        sandbox: sandbox.clone(),
        undone_commands: vec!["curl".into()],
        kept: Some(sandtree_client::proto::Snapshot { id: "sn-left".into(), ..Default::default() }),
        side_effects: side_effects.clone(),
    };
    let server = noting::<(), _>(Script::default(), "UndoCommand", undone)
        .0
        .unary("RollbackSandbox", move |request: RollbackSandboxRequest| {
            let side_effects = side_effects.clone().filter(|_| request.snapshot != "calm");
            Ok(RollbackSandboxResponse { sandbox: sandbox.clone(), side_effects, kept: None })
        })
        .serve();
    for (line, printed) in [("rollback sb-1 busy", ""), ("undo sb-1", "curl\n")] {
        let (stdout, stderr) = run(&server, line);
        assert!(
            stdout == printed && stderr.contains("a.test:443  2 connections") && stderr.contains("more"),
            "{stderr}"
        );
        assert_eq!(run_json(&server, &format!("{line} --json"))["side_effects"]["connections"][1]["host"], HOSTILE);
    }
    assert!(run(&server, "undo sb-1").1.contains("sandtree rollback sb-1 sn-left"));
    assert_eq!(run(&server, "rollback sb-1 calm"), Default::default());
}

#[test]
fn a_secret_comes_from_a_pipe_a_file_a_variable_or_a_keyboard_and_is_never_shown() {
    let answer = PutSecretResponse { secret: Some(Secret::default()) };
    let (script, seen) = noting::<PutSecretRequest, _>(Script::default(), "PutSecret", answer);
    let (server, file) = (script.serve(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "k3y\r\n").unwrap();
    let put = |flags: &str| command(&server, &format!("secrets put key --host a.test,b.test {flags}"));
    let silent = (0, String::new(), String::new());
    assert_eq!(finish(put("--bearer").stdin(file.reopen().unwrap())), silent);
    assert_eq!(finish(put("--file").arg(file.path())), silent);
    assert_eq!(finish(put("--from-env KEY").env("KEY", "k3y")), silent);
    for (flags, words) in [("--bearer", "empty"), ("--from-env k3y", "not set"), ("--file /", "can't read /")] {
        let (code, _, stderr) = finish(&mut put(flags));
        assert!(code == 1 && stderr.contains(words) && !stderr.contains("k3y"), "{stderr}");
    }

    let terminal = openpty(None, None).unwrap();
    let (mut keyboard, line) = (File::from(terminal.master), terminal.slave);
    let echoes = || tcgetattr(&line).unwrap().local_flags.contains(LocalFlags::ECHO);
    for (typed, fits) in [("k3y".into(), true), ("k".repeat(4095), false)] {
        let mut child = put("--header x-key").stdin(line.try_clone().unwrap()).spawn().unwrap();
        wait_until("typing is hidden", || !echoes());
        keyboard.write_all((typed + "\n").as_bytes()).unwrap();
        assert!(child.wait().unwrap().success() == fits && echoes());
    }

    let values: Vec<_> = seen.all().into_iter().map(|request| request.value).collect();
    assert_eq!(values, ["Bearer k3y", "k3y", "k3y", "k3y"]);
    let secret = seen.all().remove(3).secret.unwrap();
    assert_eq!((secret.header, secret.hosts), ("x-key".into(), vec!["a.test".into(), "b.test".into()]));
}

#[test]
fn an_unset_shell_variable_makes_no_wider_token_and_a_token_is_not_taken_for_its_id() {
    let server = Script::default().serve();
    for line in ["tokens create --sandbox=", "tokens create --tenant=", "tokens create --role root"] {
        assert_eq!(finish(&mut command(&server, line)).0, 2, "{line}");
    }
    let (code, _, stderr) = finish(&mut command(&server, "tokens revoke sandtree_k3y"));
    assert!(code == 1 && !stderr.contains("k3y"), "{stderr}");
    assert_eq!(server.header("authorization"), []);
}

#[test]
fn the_audit_log_is_one_array_or_one_table_however_many_pages_it_has() {
    let server = Script::default()
        .unary("ListAuditEntries", |request: ListAuditEntriesRequest| {
            let mut pages = [&["a"][..], &[], &["b"], &["c"]];
            if request.newest_first {
                pages.reverse();
            }
            let page = request.page_token.len();
            let actions = pages[page].iter().filter(|_| request.kinds != [i32::from(AuditKind::Transfer)]);
            let entry =
                |action: &&str| AuditEntry { action: (*action).into(), detail: HOSTILE.into(), ..Default::default() };
            Ok(ListAuditEntriesResponse {
                entries: actions.map(entry).collect(),
                next_page_token: if page < 3 { request.page_token + "x" } else { String::new() },
                pushed_out_entries: 17,
                ..Default::default()
            })
        })
        .serve();
    for (flags, expected) in [("--since 1h", "abc"), ("-n 2", "bc"), ("--kind transfer", "")] {
        let entries = run_json(&server, &format!("audit --json {flags}"));
        let actions = entries.as_array().unwrap().iter().map(|entry| entry["action"].as_str().unwrap());
        assert_eq!(actions.collect::<String>(), expected);
        let (table, stderr) = run(&server, &format!("audit {flags}"));
        assert!(table.starts_with("TIME") && table.lines().count() == 1 + expected.len(), "{table}");
        assert!(stderr.contains("17"), "{stderr}");
    }
}

#[test]
fn going_on_from_any_events_cursor_skips_none_after_it() {
    let server = Script::default()
        .stream("WatchEvents", |_: WatchEventsRequest| {
            let batch = |(count, cursor): (usize, &str)| {
                let events = vec![Event { detail: HOSTILE.into(), ..Default::default() }; count];
                Ok(WatchEventsResponse { events, cursor: cursor.into(), missed: count == 1 })
            };
            stream::iter([(0, "start"), (2, "two"), (1, "three")].map(batch)).chain(stream::pending())
        })
        .serve();
    let mut child = command(&server, "events --json").spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().take(3);
    let cursors: Vec<_> =
        lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["cursor"].take()).collect();
    child.kill().unwrap();
    let mut stderr = String::new();
    child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
    child.wait().unwrap();
    assert_eq!(cursors, ["start", "two", "three"]);
    assert_eq!(stderr.matches("missed").count(), 1);
}

#[test]
fn a_shared_template_is_changed_in_its_owners_tenant() {
    let template = Template { name: "t".into(), tenant: "acme".into(), shared: true, ..Default::default() };
    let script =
        noting::<(), _>(Script::default(), "GetTemplate", GetTemplateResponse { template: Some(template.clone()) }).0;
    let answer = PutTemplateResponse { template: Some(template.clone()) };
    let (script, seen) = noting::<PutTemplateRequest, _>(script, "PutTemplate", answer);
    let server = script.serve();
    run(&server, "templates pool t 4");
    assert_eq!(seen.all()[0].template, Some(Template { warm_pool: 4, ..template }));
    assert_eq!(server.header("sandtree-tenant"), [None, Some("acme".into())]);
}

#[test]
fn rm_takes_the_ids_that_top_prints_for_all_tenants() {
    let stats = vec![SandboxStats { tenant: "acme".into(), sandbox_id: "sb-1".into(), ..Default::default() }];
    let reading = ListSandboxStatsResponse { stats, ..Default::default() };
    let script = noting::<(), _>(Script::default(), "ListSandboxStats", reading).0;
    let (script, seen) = noting::<DeleteSandboxRequest, _>(script, "DeleteSandbox", ());
    let server = script.serve();
    let table = run(&server, "top --all-tenants --interval 0.1s").0;
    let id = table.lines().nth(1).unwrap().split(' ').next().unwrap();
    run(&server, &format!("rm {id} sb-2"));
    assert_eq!(seen.all().iter().map(|request| &request.sandbox_id).collect::<Vec<_>>(), ["sb-1", "sb-2"]);
    assert_eq!(server.header("sandtree-tenant")[2..], [Some("acme".into()), None]);
}

/// The words of each line.
fn cells(table: &str) -> Vec<String> {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn an_update_of_a_tenant_sends_only_the_quotas_that_it_names() {
    let quota =
        Quota { sandboxes: Some(0), stored_mib: Some(2048), network: Some(HOSTILE.into()), ..Default::default() };
    let tenant = Some(Tenant { name: "acme".into(), quota: Some(quota), ..Default::default() });
    let (script, seen) =
        noting::<UpdateTenantRequest, _>(Script::default(), "UpdateTenant", UpdateTenantResponse { tenant });
    let server = script.serve();
    for bad in ["", " --json", " --requests-per-second 0", " --network=", " --memory 1G"] {
        assert_eq!(finish(&mut command(&server, &format!("tenants update acme{bad}"))).0, 2, "{bad}");
    }
    let table = run(&server, "tenants update acme --sandboxes 0 --stored 2048").0;
    assert!(cells(&table)[1].starts_with("acme - 0 - 2.00 GiB - - "), "{table}");
    let printed = run_json(&server, "tenants update acme --reset --json");
    assert_eq!((&printed["quota"]["sandboxes"], &printed["quota"]["memory_mib"]), (&json!(0), &Value::Null));
    let sent: Vec<_> = seen.all().into_iter().map(|request| (request.quota.unwrap(), request.reset)).collect();
    let named = Quota { sandboxes: Some(0), stored_mib: Some(2048), ..Default::default() };
    assert_eq!(sent, [(named, false), (Quota::default(), true)]);
}

#[test]
fn a_tenant_is_erased_only_after_a_yes() {
    let (script, seen) = noting::<DeleteTenantRequest, _>(Script::default(), "DeleteTenant", ());
    let server = script.serve();
    let (code, _, stderr) = finish(&mut command(&server, "tenants rm unasked"));
    assert!(code == 1 && stderr.contains("--yes"), "{stderr}");
    let terminal = openpty(None, None).unwrap();
    let (mut keyboard, line) = (File::from(terminal.master), terminal.slave);
    for (name, typed, expected) in [("enter", "\n", 1), ("no", "n\n", 1), ("end", "\x04", 1), ("agreed", "Y\n", 0)] {
        keyboard.write_all(typed.as_bytes()).unwrap();
        let (code, _, stderr) =
            finish(command(&server, &format!("tenants rm {name}")).stdin(line.try_clone().unwrap()));
        assert!(code == expected && stderr.contains(&format!("erases {name}")), "{stderr}");
    }
    run(&server, "tenants rm --yes one two");
    assert_eq!(seen.all().iter().map(|request| &request.name).collect::<Vec<_>>(), ["agreed", "one", "two"]);
}

#[test]
fn usage_and_df_keep_apart_what_is_stored_reserved_and_free() {
    let stored_bytes = Some(Holding { used: 17 << 30, quota: Some(20 << 30) });
    let usage =
        vec![TenantUsage { tenant: "acme".into(), stored_bytes, reserved_bytes: 16 << 30, ..Default::default() }];
    let tenant = |name: &str| TenantDiskUsage {
        tenant: name.into(),
        memory_bytes: 1,
        disk_bytes: 2,
        image_bytes: 4,
        live_disk_bytes: 8,
        output_bytes: 16,
    };
    let disk = GetDiskUsageResponse {
        total_bytes: 1000,
        free_bytes: 838,
        tenants: vec![tenant("a"), tenant("b")],
        runtime_bytes: 10,
        cache_bytes: 20,
        catalog_bytes: 30,
        other_bytes: 40,
    };
    let script = noting::<(), _>(Script::default(), "ListUsage", ListUsageResponse { usage, ..Default::default() }).0;
    let server = noting::<(), _>(script, "GetDiskUsage", disk).0.serve();
    let table = cells(&run(&server, "usage").0);
    assert!(table[0].contains("STORED RESERVED CHARGED"), "{table:?}");
    assert!(table[1].contains(" 1.00 GiB 16.00 GiB 17.00 GiB of 20.00 GiB "), "{table:?}");
    let printed = &run_json(&server, "usage --json")[0];
    assert_eq!([&printed["stored_bytes"]["used"], &printed["reserved_bytes"]], [17u64 << 30, 16 << 30]);
    let table = cells(&run(&server, "df").0);
    assert_eq!([&table[1], &table[5]], ["a 1 B 2 B 4 B 8 B 16 B 31 B", "62 B 10 B 20 B 30 B 40 B 838 B 1000 B"]);
}
