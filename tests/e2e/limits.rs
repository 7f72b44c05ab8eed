//! A sandbox's own limits hold, and belong to it and not to its snapshots.
//!
//! A limiter only ever makes work slower, so these check that work took at least so long, which no busy machine breaks.

use std::time::{Duration, Instant};

use sandtree_client::{CreateOptions, ErrorReason, ForkOptions, proto};
use sandtree_tests::{TestBox, assert_fails, await_spares, client, eventually, on_host};

pub const RATE: u64 = 256 << 10;
pub const PROCESSES: u32 = 12;

/// Runs a script that moves four times [`RATE`]. One of those may go at once.
pub async fn assert_paced(sandbox: &TestBox, script: &str) {
    let timed = format!("start=$EPOCHREALTIME; {script}; echo $((${{EPOCHREALTIME/./}} - ${{start/./}}))");
    let took = Duration::from_micros(sandbox.sh(&timed).await.parse().unwrap());
    assert!(took > Duration::from_millis(2500), "{script} took {took:?}");
}

pub const WRITE: &str = "dd if=/dev/zero of=written bs=64k count=16 oflag=direct status=none";

/// How many children one process can have at once, up to twice [`PROCESSES`].
pub async fn children(sandbox: &TestBox) -> u32 {
    let most = 2 * PROCESSES;
    let script = format!(
        "exec perl -e 'pipe R, W; for (1..{most}) {{ $pid = fork; last unless defined $pid; if (!$pid) {{ close W; <R>; exit }} $n++ }}
        close W; 1 while wait > 0; print $n'"
    );
    sandbox.sh(&script).await.parse().unwrap()
}

/// How often the one VM with half a CPU has been held back, and the CPU time that it has had.
fn half_cpu_account() -> (u64, Duration) {
    let stat = on_host(
        "for vm in $CGROUP/vm-*; do
            v1=/sys/fs/cgroup/cpu/${vm#*/unified/}
            if cat $vm/cpu.max $v1/cpu.cfs_quota_us $v1/cpu.cfs_period_us 2> /dev/null | xargs | awk '{ exit $1 * 2 != $2 }'; then
                cat $v1/cpu.stat $vm/cpu.stat 2> /dev/null || true
            fi
        done",
    );
    let field = |name| stat.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap();
    (field("nr_throttled"), Duration::from_micros(field("usage_usec")))
}

#[tokio::test]
async fn an_impossible_limit_or_wait_is_refused() {
    let (base, too_long) = (|| CreateOptions::template("base"), Duration::from_secs(3601));
    for (options, words) in [
        (base().processes(7), "7 processes"),
        (base().disk_bytes_per_second(65_535), "for the disk"),
        (base().network_bytes_per_second((1 << 40) + 1), "for the network"),
        (base().max_wait(too_long), "0 to 3600 s"),
    ] {
        assert_fails(client().create(options).await, ErrorReason::InvalidArgument, words);
    }
    let sandbox = TestBox::with(base().max_wait(Duration::from_secs(3600))).await;
    let forks = sandbox.fork_with(1, ForkOptions::default().max_wait(too_long)).await;
    assert_fails(forks, ErrorReason::InvalidArgument, "0 to 3600 s");
}

mod full {
    use super::*;

    #[tokio::test]
    async fn cpu_processes_and_disk_bandwidth_are_limited_after_a_rollback_too() {
        let options = CreateOptions::template("base").cpus(0.5).processes(PROCESSES).disk_bytes_per_second(RATE);
        let sandbox = TestBox::with(options).await;
        let created = sandbox.info().await.unwrap();
        let limits = proto::Limits { processes: PROCESSES, disk_bytes_per_second: RATE, network_bytes_per_second: 0 };
        assert_eq!(created.limits, Some(limits));
        assert_eq!(children(&sandbox).await, PROCESSES - 1);
        assert_paced(&sandbox, WRITE).await;

        // The template's root was taken with no limit at all.
        assert_eq!(sandbox.rollback(&created.snapshot_id).await.unwrap().sandbox.limits, Some(limits));
        assert_eq!(children(&sandbox).await, PROCESSES - 1);
        assert_paced(&sandbox, WRITE).await;

        await_spares();
        sandbox.background("while :; do :; done").await;
        let (start, (held_back, used)) = (Instant::now(), half_cpu_account());
        eventually(true, async || half_cpu_account().0 >= held_back + 20).await;
        let share = (half_cpu_account().1 - used).div_duration_f64(start.elapsed());
        assert!(share < 0.65, "it had {share} of a CPU");
    }
}
