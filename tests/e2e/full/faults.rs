//! The faults that take long to stage or to notice.

use sandtree_client::{CommandOptions, ErrorReason, SnapshotFilter, SnapshotOptions, proto::SandboxState};
use sandtree_tests::{TestBox, assert_fails, client, restart_daemon};

#[tokio::test]
async fn a_daemon_killed_in_the_middle_of_a_snapshot_loses_no_page_and_the_retry_takes_it_once() {
    let sandbox = TestBox::small().await;
    // While Firecracker writes the Diff, and while the store packs it.
    let moments =
        ["[ -e /var/lib/sandtree/run/*/io/memory.unfinished ]", "[ -s /var/lib/sandtree/run/*/io/memory.diff ]"];
    for (number, when) in moments.into_iter().enumerate() {
        let hash = sandbox.sh("head -c 24M /dev/urandom | tee /dev/shm/data | sha256sum").await;
        // Until the host's script is surely watching.
        let snapshot = async {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            sandbox.snapshot(SnapshotOptions::default()).await.unwrap()
        };
        let (snapshot, ()) = tokio::join!(snapshot, restart_daemon("KILL", when.into()));
        assert_eq!(
            client().snapshots(SnapshotFilter::default().sandbox(sandbox.id())).await.unwrap().len(),
            number + 1
        );
        assert_eq!(sandbox.sh("sha256sum < /dev/shm/data").await, hash);
        sandbox.rollback(&snapshot.id).await.unwrap();
        assert_eq!(sandbox.sh("sha256sum < /dev/shm/data").await, hash);
    }
}

#[tokio::test]
async fn a_hung_guest_is_noticed_and_can_be_rolled_back() {
    let sandbox = TestBox::new().await;
    let snapshot = sandbox.snap().await;
    let hang =
        CommandOptions::shell("echo 0 > /proc/sys/kernel/panic; echo o > /proc/sysrq-trigger; sleep 1000").user("root");
    assert_fails(sandbox.run(hang).await, ErrorReason::GuestUnresponsive, "roll the sandbox back");
    assert_eq!(sandbox.info().await.unwrap().state(), SandboxState::Unresponsive);
    assert_eq!(sandbox.rollback(&snapshot).await.unwrap().state(), SandboxState::Running);
    assert_eq!(sandbox.sh("echo fine").await, "fine");
}
