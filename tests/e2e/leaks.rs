//! Sandboxes are jailed, and leave nothing on the host.

use sandtree_client::{CreateOptions, ErrorReason, proto};
use sandtree_tests::{
    SPARE_JAILS, TestBox, VmLimit, assert_fails, await_spares, client, eventually, has_containers, host_inventory,
    on_host, settle, stored_files,
};

#[tokio::test]
async fn nothing_is_left_after_rm() {
    let (before, files) = (settle().await, stored_files());
    let sandbox = TestBox::new().await;
    sandbox.sh("seq 1000; sleep 1000 &").await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    let fork = sandbox.forks(1).await.remove(0);
    let during = host_inventory();
    let of_backend = match has_containers() {
        true => ["process", "/containers/vm-", "net:", "containers/vm-"],
        false => ["/comm", "pager", "userfaultfd", "jails/firecracker/vm-"],
    };
    for sign in ["/sandtree-", "run/vm-", "logs/sb-"].into_iter().chain(of_backend) {
        assert!(during.matches(sign).count() > before.matches(sign).count(), "{sign} in\n{during}\nand in\n{before}");
    }
    fork.pause().await.unwrap();
    drop((sandbox, fork));
    assert_eq!(host_inventory(), before);
    eventually(files, async || stored_files()).await;
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn nothing_is_left_after_a_failed_create() {
        let client = client();
        let base = client.template("base").await.unwrap();
        let warm_script = "grep -q 'MemTotal: *[0-9]\\{6\\} ' /proc/meminfo || { echo too small >&2; exit 3; }".into();
        let size = Some(proto::Size { memory_mib: 256, ..Default::default() });
        client.put_template(proto::Template { name: "choosy".into(), warm_script, size, ..base }).await.unwrap();
        let (before, files) = (settle().await, stored_files());

        // Its VM boots, and is then found wanting.
        let created = client.create(CreateOptions::template("choosy").memory_mib(128)).await;
        assert_fails(created, ErrorReason::InvalidArgument, "too small");
        assert_eq!(host_inventory(), before);

        // Its jail is half made.
        let crowded = VmLimit::allow(0);
        assert_fails(client.create(CreateOptions::template("choosy")).await, ErrorReason::Internal, "cgroup");
        drop(crowded);
        assert_eq!(host_inventory(), before);

        assert_eq!((stored_files(), client.sandboxes(Default::default()).await.unwrap()), (files, Vec::new()));
        client.delete_template("choosy").await.unwrap();
    }

    #[tokio::test]
    async fn every_vm_has_a_uid_a_cgroup_a_root_and_a_network_namespace_of_its_own() {
        settle().await;
        let _sandboxes = [TestBox::new().await, TestBox::new().await];
        await_spares();
        let found = on_host(
        "for pid in 1 $(pidof firecracker); do
            echo $(awk '/^Uid/ { print $2 }' /proc/$pid/status) $(cat /proc/$pid/cgroup) $(stat -Lc %d:%i /proc/$pid/root) $(readlink /proc/$pid/ns/net)
        done",
    );
        let facts: std::collections::HashSet<_> = found.split_whitespace().collect();
        assert_eq!((found.lines().count(), facts.len()), (3 + SPARE_JAILS, 4 * (3 + SPARE_JAILS)), "{found}");
    }

    #[tokio::test]
    async fn a_fork_that_fails_for_one_child_leaves_none() {
        settle().await;
        let parent = TestBox::new().await;
        let before = host_inventory();
        let crowded = VmLimit::allow(2);
        assert_fails(parent.fork(2).await, ErrorReason::Internal, "cgroup");
        drop(crowded);
        assert_eq!(host_inventory(), before);
        assert_eq!(parent.sh("echo fine").await, "fine");
    }
}
