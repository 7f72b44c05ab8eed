//! State survives the daemon and the host.

use sandtree_client::{CommandOptions, CreateOptions, ErrorReason, proto::SandboxState};
use sandtree_tests::{TestBox, assert_fails, cli, cli_failure, client, with_settings};
use serde_json::json;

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

#[tokio::test]
async fn a_tenants_quota_survives_a_restart_and_wins_over_the_settings_until_it_is_reset() {
    cli(&["tenants", "create", "lasting", "--memory", "4096"]);
    cli(&["tenants", "update", "lasting", "--sandboxes", "0"]);
    let quota = json!({"tenants": {"lasting": {"sandboxes": 7, "stored_mib": 9000}}});
    let _restarted = with_settings(json!({ "quota": quota })).await;
    let tenant = client().with_tenant("lasting").unwrap();
    let quota = async || {
        let quota = tenant.tenant().await.unwrap().quota.unwrap();
        (quota.sandboxes, quota.memory_mib, quota.stored_mib)
    };
    assert_eq!(quota().await, (Some(0), Some(4096), Some(9000)));
    assert_fails(tenant.create(CreateOptions::template("base")).await, ErrorReason::QuotaExceeded, "quota is 0");
    cli(&["tenants", "update", "lasting", "--reset"]);
    assert_eq!(quota().await, (Some(7), None, Some(9000)));
    cli(&["tenants", "rm", "--yes", "lasting"]);
}
