//! Snapshots, rollbacks and forks restore exactly what was there.

use std::time::Duration;

use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use sandtree_client::{CommandOptions, CreateOptions, Event, WriteOptions};
use sandtree_tests::{TIME_LIMIT, TestBox, client, eventually, random_bytes, sha256};
use tokio::io::AsyncWriteExt;

/// Adds each line of its input to a sum that only its memory holds, and writes the sum to a file in memory.
const ADDER: &str = "sum=0; while read -r n; do sum=$((sum + n)); echo $$ $sum > /dev/shm/sum; done";

async fn add(sandbox: &TestBox, adder: &str, number: u32, expected: &str) {
    sandbox.command(adder).await.unwrap().write_input(format!("{number}\n")).await.unwrap();
    let sum = async || String::from_utf8(sandbox.files().read("/dev/shm/sum").await.unwrap_or_default()).unwrap();
    eventually(format!("{expected}\n"), sum).await;
}

async fn start_adder(sandbox: &TestBox) -> (String, u32) {
    let adder = sandbox.start(CommandOptions::new(["bash", "-c", ADDER]).background().open_stdin()).await.unwrap();
    (adder.id().into(), adder.info().await.unwrap().pid)
}

#[tokio::test]
async fn a_rollback_brings_back_files_memory_and_process_ids_and_drops_later_changes() {
    let sandbox = TestBox::new().await;
    let (adder, pid) = start_adder(&sandbox).await;
    add(&sandbox, &adder, 40, &format!("{pid} 40")).await;
    sandbox.sh("echo old > changed; echo old > removed").await;
    let look = "tail changed removed; ls; ps -o pid=,comm= -u user | grep -w 'sleep\\|tail' || true";
    let before = sandbox.sh(look).await;
    let snapshot = sandbox.snap().await;

    add(&sandbox, &adder, 1000, &format!("{pid} 1040")).await;
    sandbox.sh(&format!("echo new > changed; rm removed; touch added; kill -9 {pid}; sleep 1000 & sync")).await;
    let after = sandbox.rollback(&snapshot).await.unwrap().sandbox;

    assert_eq!((after.id.as_str(), after.epoch, after.snapshot_id), (sandbox.id(), 2, snapshot));
    assert_eq!(sandbox.sh(look).await, before);
    add(&sandbox, &adder, 2, &format!("{pid} 42")).await;
}

#[tokio::test]
async fn forks_see_their_parent_and_not_one_another_and_outlive_it() {
    let parent = TestBox::new().await;
    let (adder, pid) = start_adder(&parent).await;
    add(&parent, &adder, 7, &format!("{pid} 7")).await;
    parent.sh("echo parent > story").await;
    let forks = parent.forks(3).await;
    for (number, fork) in (1..).zip(&forks) {
        fork.sh(&format!("echo fork {number} >> story; sync")).await;
    }
    assert_eq!(parent.sh("cat story").await, "parent");
    // With its snapshots, too.
    drop(parent);
    for (number, fork) in (1..).zip(&forks) {
        add(fork, &adder, number * 100, &format!("{pid} {}", number * 100 + 7)).await;
        assert_eq!(fork.sh("dd if=story iflag=direct status=none").await, format!("parent\nfork {number}"));
    }
}

#[tokio::test]
async fn a_snapshot_outlives_its_sandbox() {
    let sandbox = TestBox::with(CreateOptions::template("base").env("WORD", "kept")).await;
    sandbox.sh("echo memory > /dev/shm/note").await;
    let snapshot = sandbox.snap().await;
    sandbox.delete().await.unwrap();
    let again = TestBox::with(CreateOptions::snapshot(&snapshot)).await;
    assert_eq!(again.sh("echo $WORD; cat /dev/shm/note").await, "kept\nmemory");
}

/// Reads past the guest's cache, which a snapshot's memory holds: the disk must be right by itself.
const HASHES: &str = "sha256sum < /dev/shm/data; dd if=data bs=1M iflag=direct status=none | sha256sum";

/// Overwrites some old pages and adds some new ones, in memory and on disk. Returns the hashes and the snapshot.
async fn step(sandbox: &TestBox, number: usize) -> (String, String) {
    let write = format!("dd if=/dev/urandom bs=4k count=24 seek={} conv=notrunc status=none", number * 16 % 100);
    let hashes = sandbox
        .sh(&format!("{write} of=/dev/shm/data; {write} of=data; sha256sum < /dev/shm/data; sha256sum < data"))
        .await;
    (hashes, sandbox.snap().await)
}

#[tokio::test]
async fn numbered_output_crosses_ten_snapshots_with_no_byte_lost_or_repeated() {
    let sandbox = TestBox::new().await;
    let script = "n=0; until [ -e stop ]; do seq $((n + 1)) $((n += 2000)); done";
    let (_, mut events) =
        sandbox.stream(CommandOptions::new(["bash", "-c", script]).timeout(TIME_LIMIT).lossless()).await.unwrap();
    let mut printed = Vec::new();
    let mut read_on = async || match events.next().await.unwrap().unwrap() {
        Event::Stdout(output) => {
            assert_eq!(output.offset, printed.len() as u64);
            printed.extend(output.data);
            Some(printed.len() as u64)
        }
        Event::Ended(_) => None,
        other => panic!("{other:?}"),
    };
    for _ in 0..10 {
        sandbox.snap().await;
        // So that some output follows each snapshot.
        let so_far = sandbox.running_commands().await.unwrap()[0].stdout_bytes;
        while read_on().await.unwrap() <= so_far {}
    }
    sandbox.files().write("stop", "").await.unwrap();
    while read_on().await.is_some() {}

    let text = String::from_utf8(printed).unwrap();
    let count = text.lines().count();
    assert!(count.is_multiple_of(2000) && text == (1..=count).map(|number| format!("{number}\n")).collect::<String>());
}

mod full {
    use super::*;

    #[tokio::test]
    async fn any_snapshot_of_a_chain_of_twenty_and_of_its_branches_restores_exactly_in_any_order() {
        let sandbox = TestBox::new().await;
        let mut taken = Vec::new();
        for number in 0..20 {
            taken.push(step(&sandbox, number).await);
        }
        sandbox.rollback(&taken[6].1).await.unwrap();
        taken.push(step(&sandbox, 20).await);
        let fork = sandbox.forks(1).await.remove(0);
        taken.push(step(&fork, 21).await);

        let after_rollback = client().snapshot(&taken[20].1).await.unwrap();
        assert_eq!(after_rollback.parent_id, taken[6].1);
        // A step costs what it changed, not the 512 MiB of memory or the 2 GiB disk.
        let last = client().snapshot(&taken[19].1).await.unwrap();
        assert!(last.memory_bytes < 16 << 20 && last.disk_bytes < 1 << 20, "{last:?}");

        taken.shuffle(&mut StdRng::seed_from_u64(2));
        for (hashes, snapshot) in &taken {
            sandbox.rollback(snapshot).await.unwrap();
            assert_eq!(&sandbox.sh(HASHES).await, hashes, "{snapshot}");
        }
    }

    #[tokio::test]
    async fn an_upload_crosses_ten_snapshots_with_no_byte_lost_or_repeated() {
        let sandbox = TestBox::new().await;
        let content = random_bytes(1, 20 << 20);
        let (mut feed, source) = tokio::io::duplex(2 << 20);
        let files = sandbox.files();
        let feed = async {
            for part in content.chunks(2 << 20) {
                feed.write_all(part).await.unwrap();
                // Not a wait for anything: it makes the pause more likely to fall inside a write.
                tokio::time::sleep(Duration::from_millis(30)).await;
                sandbox.snap().await;
            }
            drop(feed);
        };
        let (written, ()) = tokio::join!(files.write_from("upload", source, WriteOptions::default()), feed);
        assert_eq!(written.unwrap().size, content.len() as u64);
        assert_eq!(sandbox.sh("sha256sum < upload").await, format!("{}  -", sha256(&content)));
    }
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn memory_rebuilt_from_layers_equals_a_full_snapshot_from_the_same_pause() {
        let sandbox = TestBox::small().await;
        sandbox.sh("head -c 4M /dev/urandom > /dev/shm/soon-zero").await;
        let memory = sandbox
            .background("while :; do dd if=/dev/urandom of=/dev/shm/busy bs=64k count=16 status=none; done")
            .await;
        let disk = "while :; do dd if=/dev/urandom of=busy bs=64k count=8 oflag=direct status=none; dd if=busy bs=64k iflag=direct status=none | cksum; done";
        let disk = sandbox.background(disk).await;
        let echo = sandbox.start(CommandOptions::new(["cat"]).background().open_stdin()).await.unwrap();
        let vsock = async {
            for seed in 0.. {
                echo.write_input(random_bytes(seed, 128 << 10)).await.unwrap();
            }
        };
        let verification = async {
            eventually(true, async || disk.info().await.unwrap().stdout_bytes > 0).await;
            for _ in 0..3 {
                sandbox.snap().await;
            }
            sandbox.sh("dd if=/dev/zero of=/dev/shm/soon-zero bs=1M count=4 conv=notrunc status=none").await;
            sandbox.verify_snapshot().await.unwrap()
        };
        let verification = tokio::select! {
            () = vsock => unreachable!(),
            verification = verification => verification,
        };
        assert_eq!(verification.compared_pages, 256 * 256);
        assert!(verification.zeroed_pages >= 1024, "{verification:?}");
        // The second snapshot's own vsock event: an index and an entry in the used ring.
        assert!(verification.differing_pages <= 2 && verification.differing_bytes <= 12, "{verification:?}");
        for load in [memory, disk, echo] {
            assert_eq!(load.info().await.unwrap().result, None);
        }
    }
}
