//! The container's boundary. If it were broken, these would hurt the host, so they run only in an emulated one.

use sandtree_client::{CommandOptions, ErrorReason, SnapshotOptions};
use sandtree_tests::{TIME_LIMIT, TestBox, assert_fails, client, on_host, settle, with_settings};
use serde_json::json;

/// As it boots, and as CRIU has restored it.
async fn new_and_restored() -> [TestBox; 2] {
    let sandbox = TestBox::small().await;
    sandbox.background("sleep 1000").await;
    [sandbox.forks(1).await.remove(0), sandbox]
}

#[tokio::test]
async fn root_in_a_sandbox_can_do_nothing_to_the_hosts_kernel() {
    for sandbox in new_and_restored().await {
        let options =
            CommandOptions::new(["python3", "-c", include_str!("probes.py")]).user("root").timeout(TIME_LIMIT);
        let result = sandbox.run(options).await.unwrap();
        assert_eq!(result.stdout.text(), "every probe was refused\n", "{}", result.stderr.text());
    }
}

#[tokio::test]
async fn a_sandbox_sees_no_device_file_socket_or_process_of_the_host() {
    settle().await;
    for sandbox in new_and_restored().await {
        let devices =
            sandbox.sh("sudo find / -path /proc -prune -o \\( -type b -o -type c \\) -print | sort | xargs").await;
        assert_eq!(devices, "/dev/full /dev/null /dev/pts/ptmx /dev/random /dev/tty /dev/urandom /dev/zero");
        assert_eq!(
            sandbox.sh("ps -eo comm= | grep -vx 'ps\\|grep\\|sort\\|xargs\\|bash' | sort | xargs").await,
            "init sleep"
        );
        assert_eq!(sandbox.sh("awk 'NR > 1 && $8 { print $8 }' /proc/net/unix | sort -u").await, "@sandtree-agent");
        // The guest agent's own folders are the roots of their mounts.
        let above = "for fd in 3 4; do sudo stat -Lc %d:%i /proc/1/fd/$fd/{.,../..} | uniq | wc -l; done
            sudo touch /proc/1/fd/3/file /proc/1/fd/4/file /sys/sandtree/file 2>&1 | grep -c 'Read-only\\|denied' || true";
        assert_eq!(sandbox.sh(above).await, "1\n1\n3");
    }
}

#[tokio::test]
async fn links_in_a_sandboxs_files_lead_the_host_nowhere() {
    let sandbox = TestBox::small().await;
    on_host("mkdir -p /outside; echo secret > /outside/file");
    sandbox.sh("sudo sh -ec 'ln -s /outside /dev/shm/link; mv /etc /moved; ln -s /outside /etc; mv /tmp /tmp2; ln -s /outside /tmp'").await;
    let files = sandbox.snapshot(SnapshotOptions::default().files_only()).await.unwrap().id;
    let cold = TestBox::with(sandtree_client::CreateOptions::snapshot(&files).cold()).await;
    sandbox.rollback(&files).await.unwrap();
    for restored in [&sandbox, &cold] {
        assert_fails(restored.files().user("0").read("/etc/file").await, ErrorReason::FileNotFound, "");
    }
    assert_eq!(on_host("ls /outside; cat /outside/file; rm -r /outside"), "file\nsecret");
}

#[tokio::test]
async fn a_sandbox_that_fills_its_memory_or_its_disk_is_still_saved() {
    let sandbox = TestBox::small().await;
    let filled =
        sandbox.sh("for file in /dev/shm/all all; do ! yes 2> /dev/null > $file; stat -c %s $file; done").await;
    assert!(
        filled.starts_with("13") && filled.lines().all(|bytes| bytes.parse::<u32>().unwrap() <= 128 << 20),
        "{filled}"
    );
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    assert_eq!(sandbox.sh("stat -c %s /dev/shm/all all").await, filled);
}

#[tokio::test]
async fn a_second_tenant_needs_the_operators_consent() {
    for tenant in client().tenants().await.unwrap().into_iter().filter(|tenant| tenant.name != "default") {
        client().delete_tenant(&tenant.name).await.unwrap();
    }
    let _default = with_settings(json!({ "tenants_may_share_kernel": false })).await;
    let token = client().create_token(sandtree_client::TokenOptions::default().tenant("second")).await;
    for refused in [client().create_tenant("second", Default::default()).await.map(drop), token.map(drop)] {
        assert_fails(refused, ErrorReason::PermissionDenied, "tenants_may_share_kernel");
    }
}
