//! State survives the daemon and the host.

use sandtree_client::{CommandOptions, proto::SandboxState};
use sandtree_tests::{TestBox, cli, cli_failure, client};

#[tokio::test]
async fn sandboxes_their_commands_and_snapshots_survive_down_and_up() {
    let sandbox = TestBox::new().await;
    sandbox.sh("echo first > /dev/shm/note").await;
    let snapshot = sandbox.snap().await;
    sandbox.sh("echo second > /dev/shm/note").await;
    let cat = sandbox.start(CommandOptions::new(["cat"]).background().open_stdin().stdin("before")).await.unwrap();
    cat.write_input(", ").await.unwrap();

    cli(&["down"]);
    assert!(cli_failure(&["ls"]).1.contains("sandtree up"));
    cli(&["up"]);

    // The port may have changed.
    let again = TestBox(client().sandbox(sandbox.id()));
    assert_eq!(again.info().await.unwrap().state(), SandboxState::Paused);
    // Before anything else wakes it.
    let cat = again.command(cat.id()).await.unwrap();
    cat.write_input("after").await.unwrap();
    cat.close_input().await.unwrap();
    assert_eq!(cat.output(Default::default()).collect().await.unwrap().stdout.text(), "before, after");
    assert_eq!(again.sh("cat /dev/shm/note").await, "second");
    again.rollback(&snapshot).await.unwrap();
    assert_eq!(again.sh("cat /dev/shm/note").await, "first");
}
