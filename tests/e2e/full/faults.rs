//! The faults that take long to stage or to notice.

use sandtree_client::{SnapshotFilter, SnapshotOptions};
use sandtree_tests::{TestBox, client, eventually, on_host, restart_daemon};

#[tokio::test]
async fn a_rollback_keeps_the_commands_that_it_restored_though_the_daemon_dies_before_saving_them() {
    let sandbox = TestBox::new().await;
    let sleeper = sandbox.background("sleep 100000").await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    // As if it had died just after the rollback's commit.
    let record = format!("$STORE/logs/{}/2/{}.json", sandbox.id(), sleeper.id());
    restart_daemon("KILL", format!("rm {record} 2>/dev/null")).await;
    eventually(1, async || sandbox.running_commands().await.unwrap().len()).await;
    assert_eq!(sandbox.sh("pgrep -c sleep").await, "1");
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn a_daemon_killed_in_the_middle_of_a_snapshot_loses_no_page_and_the_retry_takes_it_once() {
        let sandbox = TestBox::small().await;
        // While Firecracker writes the Diff, and while the store packs it.
        let moments = ["[ -e $STORE/run/*/io/memory.unfinished ]", "[ -s $STORE/run/*/io/memory.diff ]"];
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
}

mod emulated {
    use super::*;

    #[tokio::test]
    async fn a_daemon_that_fails_to_start_ends_no_sandbox() {
        let sandbox = TestBox::new().await;
        // The daemon adopts its VMs, and then can't listen. Its supervisor tries again until the folder is gone.
        let failures = "rm /run/sandtree/daemon.sock; mkdir /run/sandtree/daemon.sock; touch $STORE/logs/stray
        for attempt in 1 2; do
            pid=$(daemon_pid); [ $attempt = 2 ] || kill -9 $pid
            while [ \"$(daemon_pid)\" = $pid ]; do sleep 0.2; done
        done
        rmdir /run/sandtree/daemon.sock; rm $STORE/logs/stray";
        on_host(failures);
        eventually(true, async || client().health().await.unwrap_or(false)).await;
        assert_eq!((sandbox.sh("echo fine").await, sandbox.info().await.unwrap().epoch), ("fine".into(), 1));
    }
}
