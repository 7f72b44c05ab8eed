//! A sandbox keeps its files through a crash, and is paused before a host that is short of memory would kill it.

use sandtree_client::{
    CheckpointMode, CommandOptions, CreateOptions, ErrorReason, SnapshotOptions,
    proto::{CrashCause, EventKind, SandboxState},
};
use sandtree_tests::{Events, TestBox, assert_fails, cli_command, client, eventually, on_host, restart_daemon, settle};

fn as_root(script: &str) -> CommandOptions {
    CommandOptions::shell(script).user("root")
}

#[tokio::test]
async fn a_guest_that_panics_or_reboots_boots_on_its_files_when_it_is_resumed() {
    let before = settle().await;
    let sandbox = TestBox::new().await;
    assert_eq!(sandbox.sh("cat /sys/block/vdb/queue/write_cache").await, "write back");
    assert!(!sandbox.sh("cat /proc/fs/ext4/vdb/options").await.contains("noauto_da_alloc"));
    sandbox.background("sleep 100000").await;
    sandbox.sh("echo one > note; sync").await;
    let mut events = Events::of(&sandbox, &[EventKind::SandboxFailed, EventKind::SandboxResumed]).await;
    assert_fails(
        sandbox.run(as_root("echo c > /proc/sysrq-trigger")).await,
        ErrorReason::SandboxFailed,
        "Kernel panic",
    );
    assert_eq!(events.next().await.target, "guest");

    let resumed = cli_command(&["resume", sandbox.id()]).output().unwrap();
    let said = String::from_utf8_lossy(&resumed.stderr);
    assert!(resumed.status.success() && said.contains("Kernel panic") && said.contains("processes are gone"), "{said}");
    assert!(events.next().await.detail.contains("booted on its files"));
    assert_eq!(sandbox.sh("pgrep sleep || cat note; echo two >> note; sync").await, "one");

    // A daemon doesn't get the exit status of a VM that it has adopted, and the next one must not sweep the disk away.
    restart_daemon("TERM", "true".into()).await;
    assert_fails(sandbox.run(as_root("echo c > /proc/sysrq-trigger")).await, ErrorReason::SandboxFailed, "kept");
    restart_daemon("KILL", "true".into()).await;
    let info = sandbox.resume().await.unwrap();
    assert_eq!((info.epoch, info.crash.unwrap().cause()), (3, CrashCause::Guest));
    assert_eq!(sandbox.sh("cat note").await, "one\ntwo");
    assert_eq!(sandbox.resume().await.unwrap().crash, None);
    drop(sandbox);
    assert_eq!(settle().await, before);
}

#[tokio::test]
async fn writes_that_nobody_synced_reach_the_disk_by_themselves_and_an_undo_of_a_crash_keeps_them() {
    let sandbox = TestBox::with(CreateOptions::template("base").checkpoints(CheckpointMode::BeforeCommand, 0)).await;
    let crash = "echo late > /root/note; sleep 20; echo b > /proc/sysrq-trigger";
    assert_fails(sandbox.run(as_root(crash)).await, ErrorReason::SandboxFailed, "rebooted");
    let kept = sandbox.undo().await.unwrap().kept.unwrap();
    assert_eq!(sandbox.sh("sudo ls /root/note 2>/dev/null || echo undone").await, "undone");
    sandbox.rollback(&kept.id).await.unwrap();
    assert_eq!(sandbox.sh("sudo cat /root/note").await, "late");
}

#[tokio::test]
async fn a_guest_that_wrecks_its_disk_stays_failed_and_can_be_rolled_back() {
    let sandbox = TestBox::new().await;
    let snapshot = sandbox.snap().await;
    let wreck = "sync; dd if=/dev/zero of=/dev/vdb bs=4k count=1 oflag=direct; echo b > /proc/sysrq-trigger";
    assert_fails(sandbox.run(as_root(wreck)).await, ErrorReason::SandboxFailed, "rebooted");
    assert_fails(sandbox.resume().await, ErrorReason::SandboxFailed, "did not boot on its files");
    assert_eq!(sandbox.info().await.unwrap().state(), SandboxState::Failed);
    sandbox.rollback(&snapshot).await.unwrap();
    assert_eq!(sandbox.sh("echo fine").await, "fine");
}

#[tokio::test]
async fn a_hung_guest_gives_no_snapshot_that_lacks_files_and_can_be_resumed_or_rolled_back() {
    let sandbox = TestBox::new().await;
    let snapshot = sandbox.snap().await;
    sandbox.sh("echo kept > note; sync").await;
    let other = sandbox.forks(1).await.remove(0);
    let hang = || as_root("echo 0 > /proc/sys/kernel/panic; echo o > /proc/sysrq-trigger; sleep 1000");
    let hung = tokio::join!(sandbox.run(hang()), other.run(hang()));
    for result in [hung.0, hung.1] {
        assert_fails(result, ErrorReason::GuestUnresponsive, "roll the sandbox back");
    }
    assert_eq!(sandbox.info().await.unwrap().state(), SandboxState::Unresponsive);
    assert_fails(
        sandbox.snapshot(SnapshotOptions::default()).await,
        ErrorReason::GuestUnresponsive,
        "would lack files",
    );
    assert_eq!(sandbox.resume().await.unwrap().crash.unwrap().cause(), CrashCause::Guest);
    assert_eq!(sandbox.sh("cat note").await, "kept");

    // A pause must work, or such a guest would keep its host from stopping.
    let unsynced = other.pause().await.unwrap().snapshot_id;
    let folder = tempfile::tempdir().unwrap();
    assert_fails(
        client().export_snapshot(&unsynced, &folder.path().join("export")).await,
        ErrorReason::WrongState,
        "all its files",
    );
    assert_fails(
        client().create(CreateOptions::snapshot(&unsynced).cold()).await,
        ErrorReason::WrongState,
        "all its files",
    );
    assert_eq!(other.rollback(&snapshot).await.unwrap().sandbox.state(), SandboxState::Running);
    assert_eq!(other.sh("echo fine").await, "fine");
}

/// While it lives, the emulated host's kernel keeps most of its memory from use.
struct ScarceMemory {
    before: String,
}

impl ScarceMemory {
    fn leave_mib(mib: u32) -> Self {
        let this = Self { before: on_host("cat /proc/sys/vm/min_free_kbytes") };
        // Each KiB that is held back takes up to three from what counts as available.
        on_host(&format!(
            "for _ in $(seq 30); do
                more=$(awk '/MemAvailable/ {{ print int(($2 - {mib} * 1024) / 3) }}' /proc/meminfo)
                echo $(($(cat /proc/sys/vm/min_free_kbytes) + more)) > /proc/sys/vm/min_free_kbytes
            done"
        ));
        this
    }
}

impl Drop for ScarceMemory {
    fn drop(&mut self) {
        on_host(&format!("echo {} > /proc/sys/vm/min_free_kbytes", self.before));
    }
}

#[tokio::test]
async fn a_host_that_runs_short_of_memory_pauses_an_idle_sandbox_until_there_is_room() {
    settle().await;
    let fill = |mib: u32| format!("head -c {mib}M /dev/zero > /dev/shm/data; echo filled");
    let (idle, busy) = (TestBox::with(CreateOptions::template("base").no_wake()).await, TestBox::new().await);
    idle.sh(&format!("{}; echo kept > /dev/shm/note", fill(120))).await;
    let mut events = Events::of(&idle, &[EventKind::SandboxPaused]).await;
    // Sandtree keeps a sixteenth of the host's 6 GiB available, and room for a pause besides.
    let scarce = ScarceMemory::leave_mib(620);
    assert_eq!(idle.info().await.unwrap().state(), SandboxState::Running);
    assert_eq!(busy.sh(&fill(220)).await, "filled");
    assert_eq!(events.next().await.detail, "the host is short of memory");
    eventually(true, async || idle.info().await.unwrap().paused_for_memory).await;
    drop(scarce);
    eventually(SandboxState::Running, async || idle.info().await.unwrap().state()).await;
    assert_eq!(idle.sh("cat /dev/shm/note").await, "kept");
    assert_eq!([idle.info().await.unwrap().epoch, busy.info().await.unwrap().epoch], [1, 1]);
    // A pause that its owner asks for is not undone by a call.
    idle.pause().await.unwrap();
    assert_fails(idle.files().read("/dev/shm/note").await, ErrorReason::WrongState, "resume it first");
}
