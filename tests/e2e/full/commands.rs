//! Commands that flood, exhaust or outlast their sandbox's limits.

use std::time::{Duration, Instant};

use sandtree_client::{CommandOptions, ErrorReason, Event, OutputOptions, proto::EndReason};
use sandtree_tests::{TestBox, assert_fails, eventually, on_host};
use tokio::time::sleep;

use crate::commands::{bash, numbers, sleepers};

const KEPT_BYTES: usize = 8 << 20;

#[tokio::test]
async fn output_past_16_mib_keeps_its_start_and_its_end_and_counts_the_rest() {
    let sandbox = TestBox::new().await;
    let all = numbers(3_000_000).into_bytes();
    let command = sandbox.background("seq 3000000; head -c 16M /dev/zero >&2").await;
    // Read afterwards, so that it is the daemon that drops, not the client.
    command.wait().await.unwrap();
    let result = command.output(OutputOptions::default()).collect().await.unwrap();
    assert!(result.stdout.bytes == [&all[..KEPT_BYTES], &all[all.len() - KEPT_BYTES..]].concat());
    let dropped = (all.len() - 2 * KEPT_BYTES) as u64;
    assert_eq!((result.stdout.dropped_bytes, result.stdout.dropped_at), (dropped, Some(KEPT_BYTES)));
    assert_eq!(result.command.stdout_bytes, all.len() as u64);
    assert_eq!((result.stderr.bytes.len(), result.stderr.dropped_bytes), (16 << 20, 0));
}

#[tokio::test]
async fn a_lossless_reader_that_stalls_holds_its_command_back_and_loses_nothing() {
    let sandbox = TestBox::new().await;
    let (command, mut events) = sandbox.stream(bash("seq 7000000").lossless()).await.unwrap();
    let mut last = 0;
    eventually(true, async || {
        sleep(Duration::from_secs(2)).await;
        let now = command.info().await.unwrap().stdout_bytes;
        now > 4 << 20 && now == std::mem::replace(&mut last, now)
    })
    .await;
    assert_eq!(command.info().await.unwrap().result, None);
    assert_eq!(sandbox.sh("echo others go on").await, "others go on");

    let mut printed = Vec::new();
    while let Event::Stdout(output) = events.next().await.unwrap().unwrap() {
        assert_eq!(output.dropped_bytes, 0);
        printed.extend(output.data);
    }
    assert!(printed == numbers(7_000_000).as_bytes());
}

fn daemon_memory_mib() -> u64 {
    on_host("grep RssAnon /proc/$(daemon_pid)/status").split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn a_flood_that_nobody_reads_takes_bounded_memory_and_disk() {
    let sandbox = TestBox::new().await;
    let before = daemon_memory_mib();
    let (flood, mut stalled) = sandbox.stream(bash("cat /dev/zero").timeout(Duration::ZERO)).await.unwrap();
    for mib in [64, 128, 192, 256] {
        eventually(true, async || flood.info().await.unwrap().stdout_bytes >= mib << 20).await;
        let now = daemon_memory_mib();
        assert!(now < before + 64, "after {mib} MiB of output, the daemon went from {before} MiB to {now} MiB");
    }
    let total = flood.kill().await.unwrap().stdout_bytes;
    // By length, since XFS lends a growing file more blocks for a while.
    let stored = on_host(&format!("stat -c %s $STORE/logs/{}/*/*", sandbox.id()));
    assert_eq!(stored.lines().map(|bytes| bytes.parse::<u64>().unwrap()).sum::<u64>() >> 20, 16, "{stored}");

    let (mut read, mut dropped) = (0, 0);
    while let Event::Stdout(output) = stalled.next().await.unwrap().unwrap() {
        (read, dropped) = (read + output.data.len() as u64, dropped + output.dropped_bytes);
    }
    assert!(dropped > 0 && read + dropped == total, "{read} + {dropped} of {total}");
}

#[tokio::test]
async fn the_templates_time_out_ends_foreground_commands_only() {
    let sandbox = TestBox::new().await;
    let sleep = |seconds: &str| CommandOptions::new(["sleep", seconds]);
    for options in [
        sleep("1001").background(),
        sleep("1002").terminal(24, 80),
        sleep("1003").service("web"),
        sleep("1004").timeout(Duration::ZERO),
        sleep("1005").background().timeout(Duration::from_secs(1)),
        sleep("1006").service("brief").timeout(Duration::from_secs(1)),
    ] {
        sandbox.start(options).await.unwrap();
    }
    let result = sandbox.stream(sleep("1000")).await.unwrap().1.collect().await.unwrap();
    assert!(result.timed_out() && result.duration() >= Duration::from_secs(30), "{result:?}");
    assert_eq!(result.command.spec.unwrap().timeout.unwrap().seconds, 30);
    assert_eq!(sleepers(&sandbox).await, "1001 1002 1003 1004");
}

#[tokio::test]
async fn a_time_out_does_not_count_while_the_sandbox_is_paused() {
    let sandbox = TestBox::new().await;
    let (timeout, paused, began) = (Duration::from_secs(20), Duration::from_secs(10), Instant::now());
    let (_, events) = sandbox.stream(bash("sleep 1000").timeout(timeout)).await.unwrap();
    sandbox.pause().await.unwrap();
    sleep(paused).await;
    sandbox.resume().await.unwrap();
    let result = events.collect().await.unwrap();
    assert!(result.timed_out() && result.duration() >= timeout, "{result:?}");
    assert!(result.duration() + paused <= began.elapsed(), "{result:?}");
}

#[tokio::test]
async fn after_a_rollback_or_a_fork_a_command_has_the_time_that_it_had_left() {
    let sandbox = TestBox::new().await;
    let (timeout, used, began) = (Duration::from_secs(40), Duration::from_secs(20), Instant::now());
    let command = sandbox.start(bash("sleep 1000").timeout(timeout)).await.unwrap();
    sleep(used).await;
    let snapshot = sandbox.snap().await;
    let left_at_least = timeout - began.elapsed();
    let fork = sandbox.forks(1).await.remove(0);
    assert_eq!(command.wait().await.unwrap().reason(), EndReason::TimedOut);

    let rolled_back = Instant::now();
    sandbox.rollback(&snapshot).await.unwrap();
    for heir in [&sandbox, &fork] {
        let result =
            heir.command(command.id()).await.unwrap().output(OutputOptions::default()).collect().await.unwrap();
        // A time-out that began again would add `used` to the duration.
        assert!(result.timed_out() && (timeout..timeout + used).contains(&result.duration()), "{result:?}");
    }
    assert!(rolled_back.elapsed() >= left_at_least);
}

#[tokio::test]
async fn one_command_too_many_is_refused_until_another_ends() {
    let sandbox = TestBox::new().await;
    let sleep = || CommandOptions::new(["sleep", "10000"]).background();
    let first = sandbox.start(sleep()).await.unwrap();
    for _ in 1..512 {
        sandbox.start(sleep()).await.unwrap();
    }
    assert_fails(sandbox.start(sleep()).await, ErrorReason::LimitReached, "512");
    first.kill().await.unwrap();
    assert_eq!(sandbox.sh("pgrep -cx sleep").await, "511");
}

mod emulated {
    use super::*;

    #[tokio::test]
    async fn running_out_of_memory_is_reported_as_such_and_spares_other_commands() {
        let sandbox = TestBox::small().await;
        let bystander = sandbox.background("sleep 1000").await;
        let result = sandbox.run(bash("echo hungry; tail /dev/zero; exit $?")).await.unwrap();
        assert!(result.out_of_memory() && result.result.peak_memory_bytes > 64 << 20, "{result:?}");
        assert_eq!((&*result.stdout.text(), result.exit_code()), ("hungry\n", 137));
        assert_eq!(sandbox.run(bash("kill -9 $$")).await.unwrap().result.reason(), EndReason::Exited);
        assert_eq!(bystander.info().await.unwrap().result, None);
        sandbox.files().write("after", "usable").await.unwrap();
        assert_eq!(sandbox.sh("cat after").await, "usable");
    }

    #[tokio::test]
    async fn a_sandbox_is_usable_during_and_after_a_fork_bomb() {
        let sandbox = TestBox::small().await;
        let bomb = sandbox.background("bomb() { bomb | bomb & }; bomb; read -r <> <(:)").await;
        // Bash complains once it has hit the limit.
        eventually(true, async || bomb.info().await.unwrap().stderr_bytes > 0).await;
        sandbox.files().write("during", "usable").await.unwrap();
        assert_eq!(sandbox.sh("cat during").await, "usable");
        assert_eq!(bomb.kill().await.unwrap().result.unwrap().reason(), EndReason::Killed);
        eventually("0".into(), async || sandbox.sh("pgrep -cf 'bom[b]' || true").await).await;
    }
}
