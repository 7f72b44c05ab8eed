//! The command line does the main job as the manual spells it.

use std::{fs, os::unix::fs::PermissionsExt};

use sandtree_tests::{TestBox, cli, cli_command, cli_failure, cli_with_input, client, random_bytes};
use serde_json::{Value, json};

fn create(args: &[&str]) -> TestBox {
    TestBox(client().sandbox(cli(&[&["create"], args].concat())))
}

#[tokio::test]
async fn exec_passes_arguments_environment_folder_user_and_input_and_keeps_the_streams_apart() {
    let sandbox = create(&["base", "--env", "A=from create", "--env", "B=hidden"]);
    let script = "printf '%s|' \"$1\" \"$A\" \"$B\" $PWD $(id -un); cat; printf '\\377' >&2; exit 7";
    let args = [
        "exec",
        sandbox.id(),
        "-i",
        "--env",
        "B=b=c",
        "--cwd",
        "/tmp",
        "--user",
        "root",
        "--",
        "sh",
        "-c",
        script,
        "-",
        "$(x) *",
    ];
    let output = cli_with_input(&args, b"\0\xfe\n");
    assert_eq!(output.stdout, b"$(x) *|from create|b=c|/tmp|root|\0\xfe\n");
    assert_eq!((output.stderr, output.status.code()), (vec![0xff], Some(7)));
    assert_eq!(
        cli(&["exec", sandbox.id(), "--", "sh", "-c", "echo $(id -un) $PWD $HOME"]),
        "user /home/user /home/user"
    );
}

#[tokio::test]
async fn exec_exits_as_docker_exec_and_timeout_do() {
    let sandbox = create(&[]);
    let code = |args: &[&str]| cli_failure(&[&["exec", sandbox.id()], args].concat()).0;
    assert_eq!(code(&["--", "sh", "-c", "kill -TERM $$"]), 143);
    assert_eq!(code(&["--timeout", "0.5", "--", "sleep", "1000"]), 124);
    assert_eq!(code(&["--user", "nobody-at-all", "--", "true"]), 125);
    assert_eq!(code(&["--", "/etc/passwd"]), 126);
    assert_eq!(code(&["--", "no-such-program"]), 127);
    let (code, said) = cli_failure(&["exec", "sb-nothere", "--", "true"]);
    assert!(code == 125 && said.contains("sb-nothere"), "{said}");
}

#[tokio::test]
async fn cp_copies_files_and_folders_both_ways_as_cp_does() {
    let (sandbox, temp) = (create(&[]), tempfile::tempdir().unwrap());
    let local = |name: &str| temp.path().join(name).to_str().unwrap().to_owned();
    let remote = |name: &str| format!("{}:{name}", sandbox.id());
    let content = random_bytes(3, 300_000);
    fs::create_dir_all(local("tree/inner")).unwrap();
    fs::write(local("tree/inner/tool"), &content).unwrap();
    fs::set_permissions(local("tree/inner/tool"), fs::Permissions::from_mode(0o750)).unwrap();

    cli(&["cp", &local("tree"), &remote("copy")]);
    cli(&["cp", &local("tree"), &remote("copy")]);
    cli(&["cp", &local("tree/inner/tool"), &remote("copy")]);
    assert_eq!(
        sandbox.sh("find copy -type f -printf '%p %m\\n' | sort").await,
        "copy/inner/tool 750\ncopy/tool 750\ncopy/tree/inner/tool 750"
    );

    cli(&["cp", &remote("copy"), &local("back")]);
    cli(&["cp", &remote("/home/user/copy/tool"), &local("one")]);
    assert!(fs::read(local("back/tree/inner/tool")).unwrap() == content && fs::read(local("one")).unwrap() == content);
}

#[tokio::test]
async fn snapshot_rollback_fork_ls_logs_and_rm_print_what_scripts_need() {
    let sandbox = create(&["--label", "test=cli"]);
    let id = sandbox.id();
    let snapshot = cli(&["snapshot", id, "--name", "cli-test"]);
    sandbox.sh("touch later").await;
    cli(&["rollback", id, "cli-test"]);
    let forks: Vec<_> = cli(&["fork", id, "-n", "2"]).lines().map(|fork| TestBox(client().sandbox(fork))).collect();
    assert_eq!(forks[1].sh("ls").await, "");

    let listed = || {
        let rows: Vec<Value> = serde_json::from_str(&cli(&["ls", "--json", "--label", "test=cli"])).unwrap();
        rows.iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(listed(), [id, forks[0].id(), forks[1].id()].map(String::from).into());
    assert!(cli(&["logs", id]).contains(&format!("rolled back to {snapshot}")));
    cli(&["rm", id, forks[0].id()]);
    assert_eq!(listed(), [forks[1].id().into()].into());
}

/// What a `sandtree` call printed with this variable set, or if it failed, why.
fn cli_as(variable: &str, value: &str, args: &[&str]) -> Result<String, String> {
    let output = cli_command(args).env(variable, value).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap().trim_end().to_owned();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[tokio::test]
async fn a_policy_its_secrets_and_the_limits_are_shown_as_they_were_given() {
    let put = cli_with_input(&["secrets", "put", "cli-key", "--host", "api.cli.test", "--bearer"], b"s3cret\n");
    assert!(put.status.success(), "{put:?}");
    let listed = cli(&["secrets", "ls"]) + &cli(&["secrets", "ls", "--json"]);
    assert!(listed.contains("api.cli.test") && !listed.contains("s3cret"), "{listed}");

    let flags = "--network *.cli.test:443,203.0.113.0/24 --secret cli-key --processes 64 --disk-rate 64M --max-wait 1m";
    let sandbox = create(&[flags.split(' ').collect(), vec!["--label", "test=cli-policy"]].concat());
    let id = sandbox.id();
    assert_eq!(cli(&["network", id]), "*.cli.test:443,203.0.113.0/24\nsecrets: cli-key");
    assert_eq!(
        parse(&cli(&["ls", "--json", "--label", "test=cli-policy"]))[0]["limits"],
        json!({"processes": 64, "disk_bytes_per_second": 64 << 20, "network_bytes_per_second": null})
    );
    let (code, said) = cli_failure(&["network", id, "cli.test:99999"]);
    assert!(code == 1 && said.contains("cli.test:99999"), "{said}");

    // A secret that has gone must not stand in the way of cutting the sandbox off.
    cli(&["secrets", "rm", "cli-key"]);
    cli(&["network", id, "none"]);
    assert_eq!(parse(&cli(&["network", id, "--json"]))["mode"], "none");
    let (code, said) = cli_failure(&["network", id, "--secret", "no-such-key"]);
    assert!(code == 1 && said.contains("`sandtree secrets ls`"), "{said}");
}

#[test]
fn a_token_is_made_used_listed_and_revoked_and_an_admin_acts_for_its_tenant() {
    let made = parse(&cli(&["tokens", "create", "--tenant", "cli", "--role", "viewer", "--lifetime", "1h", "--json"]));
    let id = made["id"].as_str().unwrap();
    let viewer = |args: &[&str]| cli_as("SANDTREE_TOKEN", made["secret"].as_str().unwrap(), args);
    assert_eq!(
        parse(&viewer(&["tokens", "whoami", "--json"]).unwrap()),
        json!({
            "subject": id, "tenant": "cli", "role": "viewer", "sandbox_id": "", "expire_time": made["expire_time"],
            "tenant_generation": 0,
        })
    );
    assert!(viewer(&["create"]).unwrap_err().contains("`sandtree tokens whoami`"));
    assert_eq!(parse(&cli(&["tokens", "ls", "--tenant", "cli", "--json"]))[0]["id"], id);
    let acting = parse(&cli_as("SANDTREE_TENANT", "cli", &["tokens", "whoami", "--json"]).unwrap());
    assert_eq!((&acting["tenant"], &acting["role"]), (&json!("cli"), &json!("admin")));
    cli(&["tokens", "revoke", id]);
    assert!(viewer(&["ls"]).unwrap_err().contains("SANDTREE_TOKEN"));
}

#[test]
fn a_template_is_shared_and_given_a_pool_without_being_copied() {
    let base_for = |tenant| {
        let templates = parse(&cli_as("SANDTREE_TENANT", tenant, &["templates", "ls", "--json"]).unwrap());
        templates.as_array().unwrap().iter().find(|template| template["name"] == "base").cloned()
    };
    let before = base_for("default").unwrap();
    cli(&["tenants", "create", "sharer"]);
    cli(&["templates", "unshare", "base"]);
    let hidden = base_for("sharer");
    cli(&["templates", "share", "base"]);
    cli_as("SANDTREE_TENANT", "sharer", &["templates", "pool", "base", "1"]).unwrap();
    let pooled = base_for("sharer").unwrap();
    cli(&["templates", "pool", "base", &before["warm_pool"].to_string()]);
    assert_eq!((hidden, &pooled["tenant"], &pooled["warm_pool"]), (None, &json!("default"), &json!(1)));
}

#[test]
fn doctor_tries_a_snapshot_a_rollback_and_a_fork_and_cleans_up() {
    let before = cli(&["ls", "--json"]);
    let report = cli(&["doctor", "--vm"]).to_lowercase();
    assert!(["snapshot", "roll", "fork"].iter().all(|step| report.contains(step)), "{report}");
    assert_eq!(cli(&["ls", "--json"]), before);
    let has_right_qemu = report.contains("delivers each interrupt once") || !sandtree_tests::is_emulated();
    assert!(has_right_qemu, "the tests' QEMU must be the patched one: {report}");
}

#[test]
fn up_and_doctor_say_that_an_edited_configuration_is_not_yet_in_force() {
    let warns = |command| {
        let output = cli_command(&[command]).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).contains("not yet in force")
    };
    let file = sandtree_tests::home().config_file();
    let before = fs::read_to_string(&file).unwrap_or_default();
    fs::write(&file, format!("{before}\n[gateway.execute]\nat_once = 3")).unwrap();
    let warned = ["up", "doctor"].map(warns);
    fs::write(&file, before).unwrap();
    assert_eq!((warned, warns("up")), ([true, true], false));
}

#[test]
fn what_stops_up_is_named_by_doctor_in_the_same_words() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for (file, text, words) in [
        ("config.toml", format!("[host]\nport = {port}"), "can't listen on port"),
        ("config.toml", format!("[gateway]\nport = {port}"), "the gateway can't listen on port"),
        ("config.toml", "[host]\nlisten = '::1'".into(), "needs an IPv4 address"),
        ("config.toml", "[host]\nkernel = 'absent'".into(), "correct `kernel`"),
        ("config.toml", "[daemon]\ndefault_memory_mib = 65536".into(), "correct the default size"),
        ("config.toml", "[daemon.admission]\nreserved_mib = 65536".into(), "lower `reserved_mib`"),
        ("config.toml", "[[agent.models]]\nname = 'm'\nkey_file = 'absent.key'".into(), "absent.key"),
        ("token", "short".into(), "delete it to get a new token"),
    ] {
        let home = tempfile::tempdir().unwrap();
        let with_engine = |text: &str| format!("[host]\nengine = 'emulated'\n{}", text.trim_start_matches("[host]\n"));
        fs::write(home.path().join("config.toml"), with_engine("")).unwrap();
        fs::write(home.path().join(file), if file == "token" { text.clone() } else { with_engine(&text) }).unwrap();
        for command in ["doctor", "up"] {
            let output = sandtree_tests::cli_command(&[command]).env("SANDTREE_HOME", home.path()).output().unwrap();
            let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(output.status.code() == Some(1) && said.contains(words), "{command} with {text}: {said}");
        }
        assert!(!home.path().join("state.img").exists(), "{text}");
    }
}

mod emulated {

    #[test]
    fn doctor_warns_of_the_distributions_qemu() {
        let output = sandtree_tests::cli_command(&["doctor"]).env("PATH", "/usr/bin").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("an interrupt twice"), "if QEMU has been fixed, remove scripts/qemu.sh: {report}");
    }
}
