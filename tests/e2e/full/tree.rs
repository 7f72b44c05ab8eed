//! Cold boots, and moving snapshots between daemons.

use std::{fs, process::Command};

use sandtree_client::{CreateOptions, ErrorReason};
use sandtree_tests::{TestBox, assert_fails, cli, cli_failure, client, settle, stored_files};

#[tokio::test]
async fn a_cold_boot_has_the_files_and_none_of_the_processes_at_another_size() {
    let sandbox = TestBox::small().await;
    sandbox.sh("echo on disk > note; echo in memory > /dev/shm/note; sleep 1000 &").await;
    let snapshot = sandbox.snap().await;
    let from = || CreateOptions::snapshot(&snapshot).cold();
    let cold = TestBox::with(from().memory_mib(128).disk_mib(256)).await;
    let look = "cat note; ls /dev/shm; pgrep -c sleep || true; echo $(($(df -m / | awk 'END { print $2 }') > 200)) $(($(free -m | awk '/Mem/ { print $2 }') <= 128))";
    assert_eq!(cold.sh(look).await, "on disk\n0\n1 1");

    let bigger = cold.snap().await;
    assert_fails(
        client().create(CreateOptions::snapshot(bigger).cold().disk_mib(64)).await,
        ErrorReason::InvalidArgument,
        "only grow",
    );
    assert_eq!(cold.rollback(&snapshot).await.unwrap().sandbox.size, sandbox.info().await.unwrap().size);
    assert_eq!(cold.sh("cat /dev/shm/note").await, "in memory");
}

#[tokio::test]
async fn an_export_runs_on_another_daemon_and_a_cut_or_altered_one_leaves_nothing() {
    let (sandbox, temp) = (TestBox::small().await, tempfile::tempdir().unwrap());
    let path = |name: &str| temp.path().join(name).to_str().unwrap().to_owned();
    let pid = sandbox.sh("echo on disk > note; echo in memory > /dev/shm/note; sleep 100000 & echo $!").await;
    cli(&["snapshots", "export", &sandbox.snap().await, &path("whole")]);
    drop(sandbox);

    let mut bytes = fs::read(path("whole")).unwrap();
    let middle = bytes.len() / 8;
    fs::write(path("cut"), &bytes[..middle]).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path("altered"), bytes).unwrap();
    let before = (settle().await, stored_files());
    for name in ["cut", "altered"] {
        let (code, said) = cli_failure(&["snapshots", "import", &path(name)]);
        assert!(code == 1 && said.contains("damaged"), "{said}");
    }
    assert_eq!((settle().await, stored_files()), before);

    let files = cli(&["snapshots", "import", "--files-only", &path("whole")]);
    assert_fails(client().create(CreateOptions::snapshot(&files)).await, ErrorReason::Incompatible, "cold boot");
    assert_eq!(client().snapshot_files(&files).read("note").await.unwrap(), b"on disk\n");
    client().delete_snapshot(&files).await.unwrap();

    let script = r#"box=$("$SANDTREE_BIN" create --from "$("$SANDTREE_BIN" snapshots import "$1")")
        "$SANDTREE_BIN" exec "$box" -- cat note /dev/shm/note "/proc/$2/comm""#;
    let elsewhere = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-host.sh"))
        .args(["sh", "-ec", script, "-", &path("whole"), &pid])
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&elsewhere.stdout).contains("on disk\nin memory\nsleep\n"), "{elsewhere:?}");
}
