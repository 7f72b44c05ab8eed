//! What makes restores quick changes nothing that a sandbox sees.

use std::collections::HashSet;

use sandtree_client::{CreateOptions, proto};
use sandtree_tests::{
    TestBox, client, eventually, host_inventory, kill_newest_vm, on_host, restart_daemon, settle, vm_count,
};

#[tokio::test]
async fn memory_that_is_read_ahead_can_be_written_and_the_writes_are_in_the_next_snapshot() {
    let sandbox = TestBox::small().await;
    let sum = sandbox
        .sh("head -c 1M /dev/urandom > seed; for _ in {1..24}; do cat seed; done > /dev/shm/big; cksum /dev/shm/big")
        .await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    assert_eq!(sandbox.sh("cksum /dev/shm/big").await, sum);
    let change =
        "for block in {0..23}; do echo $block | dd of=/dev/shm/big bs=1M seek=$block conv=notrunc status=none; done
        cksum /dev/shm/big";
    let changed = sandbox.sh(change).await;
    assert_ne!(changed, sum);
    let verified = sandbox.verify_snapshot().await.unwrap();
    assert!(verified.differing_pages <= 2 && verified.differing_bytes <= 12, "{verified:?}");
    sandbox.rollback(&verified.snapshot.unwrap().id).await.unwrap();
    assert_eq!(sandbox.sh("cksum /dev/shm/big").await, changed);
}

mod full {
    use super::*;

    #[tokio::test]
    async fn a_warm_pool_hands_out_machines_of_their_own_and_is_filled_again() {
        let client = client();
        let base = client.template("base").await.unwrap();
        let size = Some(proto::Size { memory_mib: 128, ..Default::default() });
        let pooled = proto::Template { name: "pooled".into(), warm_script: String::new(), size, warm_pool: 2, ..base };
        let before = settle().await;
        client.put_template(pooled).await.unwrap();
        eventually(2, async || vm_count()).await;
        restart_daemon("KILL", "true".into()).await;
        eventually(2, async || vm_count()).await;
        host_inventory();

        // One of the three finds its machine dead, and one finds the pool empty.
        kill_newest_vm();
        let create = || TestBox::with(CreateOptions::template("pooled").cpus(0.9));
        let sandboxes = futures::future::join_all([create(), create(), create()]).await;
        let mut random = HashSet::new();
        for sandbox in &sandboxes {
            assert_eq!(sandbox.sh("cat /proc/sys/kernel/hostname; ls").await, sandbox.id());
            assert!(random.insert(sandbox.sh("touch mine; head -c 16 /dev/urandom | od -An -x").await));
            let snapshot = sandbox.snap().await;
            sandbox.sh("rm mine").await;
            sandbox.rollback(&snapshot).await.unwrap();
            assert_eq!(sandbox.sh("ls").await, "mine");
        }
        drop(sandboxes);
        eventually(2, async || vm_count()).await;

        // A pool's machines have run on since their snapshot, so they serve no rollback to it and no read of it.
        let sandbox = create().await;
        let root = sandbox.info().await.unwrap().snapshot_id;
        eventually(3, async || vm_count()).await;
        let vms = || on_host("ls -d $STORE/jails/firecracker/*/root/disk");
        let earlier = vms();
        sandbox.rollback(&root).await.unwrap();
        client.snapshot_files(&root).stat("/").await.unwrap();
        eventually(3, async || vm_count()).await;
        assert_eq!(vms().lines().filter(|vm| earlier.contains(vm)).count(), 2);
        drop(sandbox);
        client.delete_template("pooled").await.unwrap();
        eventually(0, async || vm_count()).await;
        assert_eq!(settle().await, before);
    }
}
