//! Deleting snapshots, and damage to the store.

use sandtree_client::{ErrorReason, SnapshotOptions};
use sandtree_tests::{
    TestBox, assert_fails, cli, cli_failure, client, eventually, on_host, random_bytes, settle, stored_files,
};

fn layer_kib() -> u64 {
    on_host("cd $STORE/data && du -ck *.layer | tail -n 1 | cut -f1").parse().unwrap()
}

#[tokio::test]
async fn deleting_inner_snapshots_harms_nothing_and_gives_back_what_only_they_needed() {
    settle().await;
    let (files, empty) = (stored_files(), layer_kib());
    let (sandbox, lasting) = (TestBox::new().await, random_bytes(5, 1 << 20));
    sandbox.files().write("/dev/shm/lasting", lasting.clone()).await.unwrap();
    sandbox.sh("dd if=/dev/urandom of=/dev/shm/passing bs=1M count=8 status=none").await;
    let inner = sandbox.snap().await;
    sandbox.sh("dd if=/dev/zero of=/dev/shm/passing bs=1M count=8 conv=notrunc status=none").await;
    let leaf = sandbox.snap().await;
    let both = layer_kib();

    client().delete_snapshot(&inner).await.unwrap();
    eventually(true, async || layer_kib() + (8 << 10) <= both).await;
    sandbox.rollback(&leaf).await.unwrap();
    // Now its VM pages from a snapshot that is deleted too.
    client().delete_snapshot(&leaf).await.unwrap();
    assert!(sandbox.files().read("/dev/shm/lasting").await.unwrap() == lasting);
    drop(sandbox);
    eventually((files, empty), async || (stored_files(), layer_kib())).await;
}

#[tokio::test]
async fn damage_fails_a_rollback_before_a_guest_sees_it_and_fsck_names_the_snapshots() {
    let sandbox = TestBox::new().await;
    let newest = |kind: &str| format!("file=$STORE/data/$(ls $STORE/data | grep {kind} | sort -n | tail -n 1)");
    let sound = sandbox.snap().await;
    sandbox.snapshot(SnapshotOptions::named("bad-disk")).await.unwrap();
    on_host(&format!("{}; echo damage | dd of=$file bs=1 seek=1100 conv=notrunc", newest("disk")));
    sandbox.snapshot(SnapshotOptions::named("bad-memory")).await.unwrap();
    on_host(&format!(
        "{}; dd if=/dev/urandom of=$file bs=4k seek=2 count=$(($(stat -c %s $file) / 8192)) conv=notrunc",
        newest("layer")
    ));
    sandbox.files().write("note", "as it was").await.unwrap();

    for name in ["bad-disk", "bad-memory"] {
        assert_fails(sandbox.rollback(name).await, ErrorReason::Damaged, "damaged");
        assert_eq!(sandbox.files().read("note").await.unwrap(), b"as it was");
    }
    let checked = sandtree_tests::cli_command(&["fsck"]).output().unwrap();
    let named = String::from_utf8_lossy(&checked.stdout);
    assert!(
        !checked.status.success()
            && named.contains("bad-disk")
            && named.contains("bad-memory")
            && !named.contains(&sound),
        "{named}"
    );
    assert_eq!(cli_failure(&["snapshots", "rm", "bad-disk", "bad-memory"]).0, 0);
    cli(&["rollback", sandbox.id(), &sound]);
}
