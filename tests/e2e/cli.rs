//! The command line does the main job as the manual spells it.

use std::{fs, os::unix::fs::PermissionsExt};

use sandtree_tests::{TestBox, cli, cli_failure, cli_with_input, client, random_bytes};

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
        let rows: Vec<serde_json::Value> =
            serde_json::from_str(&cli(&["ls", "--json", "--label", "test=cli"])).unwrap();
        rows.iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(listed(), [id, forks[0].id(), forks[1].id()].map(String::from).into());
    assert!(cli(&["logs", id]).contains(&format!("rolled back to {snapshot}")));
    cli(&["rm", id, forks[0].id()]);
    assert_eq!(listed(), [forks[1].id().into()].into());
}

#[test]
fn doctor_tries_a_snapshot_a_rollback_and_a_fork_and_cleans_up() {
    let before = cli(&["ls", "--json"]);
    let report = cli(&["doctor", "--vm"]).to_lowercase();
    assert!(["snapshot", "roll", "fork"].iter().all(|step| report.contains(step)), "{report}");
    assert_eq!(cli(&["ls", "--json"]), before);
}
