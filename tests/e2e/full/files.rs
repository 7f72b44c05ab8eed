//! File calls at their limits.

use futures::{TryStreamExt, future::try_join_all};
use sandtree_client::{ErrorReason, ReadOptions, WriteOptions};
use sandtree_tests::{TestBox, assert_fails, eventually, random_bytes};
use tokio::io::AsyncWriteExt;

use crate::{
    commands::bash,
    files::{local_sh, staged_bytes},
};

#[tokio::test]
async fn a_full_disk_fails_writes_whole_and_leaves_the_sandbox_usable() {
    let sandbox = TestBox::small().await;
    let (files, local) = (sandbox.files(), tempfile::tempdir().unwrap());
    sandbox.sh("echo old | tee kept linked; ln linked twin").await;
    assert_fails(files.write("kept", vec![1; 80 << 20]).await, ErrorReason::NoSpace, "kept");
    // There is room to stage this, but not to copy it in as well.
    assert_fails(files.write("linked", vec![1; 40 << 20]).await, ErrorReason::NoSpace, "linked");

    let filled = sandbox.run(bash("cat /dev/zero > filler")).await.unwrap();
    assert!(filled.exit_code() == 1 && filled.stderr.text().contains("No space left"), "{filled:?}");
    assert_fails(files.write("new/file", vec![1; 8 << 20]).await, ErrorReason::NoSpace, "new/file");
    local_sh(local.path(), "head -c 8M /dev/zero > kept");
    assert_fails(files.upload_folder(local.path(), ".").await, ErrorReason::NoSpace, "kept");
    assert_eq!(sandbox.sh("cat kept twin; ls | xargs").await, "old\nold\nfiller kept linked twin");
    sandbox.snap().await;

    files.remove("filler").await.unwrap();
    assert_eq!(files.write("kept", vec![1; 30 << 20]).await.unwrap().size, 30 << 20);
}

#[tokio::test]
async fn a_file_larger_than_the_sandboxs_memory_goes_in_and_comes_out() {
    let sandbox = TestBox::with(sandtree_client::CreateOptions::template("base").memory_mib(256)).await;
    let (files, content) = (sandbox.files(), random_bytes(6, 260 << 20));
    files.write_from("large", &content[..], WriteOptions::default()).await.unwrap();
    assert!(files.read("large").await.unwrap() == content);

    sandbox.sh("truncate -s 5G sparse; echo end >> sparse").await;
    let tail = files.read_stream("sparse", ReadOptions::default().offset(5 << 30)).await.unwrap();
    assert_eq!(tail.try_collect::<Vec<_>>().await.unwrap().concat(), b"end\n");
}

#[tokio::test]
async fn transfers_carry_on_across_a_pause_and_a_fork() {
    let sandbox = TestBox::new().await;
    let (files, content) = (sandbox.files(), random_bytes(7, 32 << 20));
    let (mut feed, source) = tokio::io::duplex(4 << 20);
    let feed = async {
        feed.write_all(&content[..2 << 20]).await.unwrap();
        eventually(true, async || staged_bytes(&sandbox).await >= 1 << 20).await;
        sandbox.forks(1).await;
        sandbox.pause().await.unwrap();
        feed.write_all(&content[2 << 20..]).await.unwrap();
        drop(feed);
    };
    tokio::join!(files.write_from("data", source, WriteOptions::default()), feed).0.unwrap();

    let mut read = files.read_stream("data", ReadOptions::default()).await.unwrap();
    let first = read.try_next().await.unwrap().unwrap();
    sandbox.pause().await.unwrap();
    let rest = read.try_collect::<Vec<_>>().await.unwrap().concat();
    assert!([&first[..], &rest].concat() == content);
}

#[tokio::test]
async fn transfers_past_their_limit_queue_and_watches_past_theirs_are_refused() {
    let sandbox = TestBox::new().await;
    let files = sandbox.files();
    try_join_all((0..200).map(async |seed| {
        let (path, content) = (format!("many/{seed}"), random_bytes(seed, 40_000));
        files.write(&path, content.clone()).await?;
        files.read(&path).await.map(|read| assert!(read == content, "{path}"))
    }))
    .await
    .unwrap();

    let mut watches = try_join_all((0..64).map(|_| files.watch("many", false))).await.unwrap();
    assert_fails(files.watch("many", false).await, ErrorReason::LimitReached, "64");
    watches.pop();
    eventually(true, async || files.watch("many", false).await.is_ok()).await;
}
