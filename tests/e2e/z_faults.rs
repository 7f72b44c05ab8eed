//! An acknowledged snapshot is never lost, and a daemon restart ends no sandbox.

use std::time::Duration;

use sandtree_client::{
    CommandOptions, ErrorReason, OutputOptions, SnapshotFilter, SnapshotOptions,
    proto::{EventKind, SandboxState},
};
use sandtree_tests::{
    Events, FullDisk, TestBox, VmLimit, assert_fails, client, eventually, host_inventory, kill_newest_vm, power_cut,
    random_bytes, restart_daemon, settle,
};

async fn note(sandbox: &TestBox) -> String {
    String::from_utf8(sandbox.files().read("/dev/shm/note").await.unwrap()).unwrap()
}

async fn write_note(sandbox: &TestBox, text: &'static str) {
    sandbox.files().write("/dev/shm/note", text).await.unwrap();
}

#[tokio::test]
async fn a_killed_or_replaced_daemon_ends_no_sandbox_and_output_continues() {
    let sandbox = TestBox::new().await;
    let unread = random_bytes(6, 1 << 20);
    sandbox.files().write("/dev/shm/unread", unread.clone()).await.unwrap();
    // From here on the VM's memory comes through a pager, which dies with the daemon.
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    let script = "n=0; until [ -e stop ]; do echo $((++n)); read -t 0.2 <> <(:); done";
    let counter = sandbox.background(script).await;
    let output = tokio::spawn(counter.output(OutputOptions::default()).collect());
    for signal in ["KILL", "TERM"] {
        let so_far = counter.info().await.unwrap().stdout_bytes;
        restart_daemon(signal, "true".into()).await;
        eventually(true, async || counter.info().await.unwrap().stdout_bytes > so_far).await;
    }
    sandbox.files().write("stop", "").await.unwrap();
    let text = output.await.unwrap().unwrap().stdout.text().into_owned();
    assert_eq!(text, (1..=text.lines().count()).map(|number| format!("{number}\n")).collect::<String>());
    assert!(sandbox.files().read("/dev/shm/unread").await.unwrap() == unread);
    assert_eq!(sandbox.info().await.unwrap().epoch, 2);
}

#[tokio::test]
async fn a_killed_instance_is_the_hosts_fault_and_the_sandbox_resumes_on_its_files() {
    let sandbox = TestBox::new().await;
    sandbox.sh("echo in no snapshot > note; sync").await;
    let sleeper = sandbox.background("sleep 1000").await;
    kill_newest_vm();
    let error = sleeper.wait().await.unwrap_err();
    assert_eq!(error.metadata("cause").as_deref(), Some("host"));
    assert_fails(
        Err::<(), _>(error),
        ErrorReason::SandboxFailed,
        if sandtree_tests::has_containers() { "killed" } else { "SIGKILL" },
    );
    assert_eq!(sandbox.resume().await.unwrap().epoch, 2);
    assert_eq!(sandbox.sh("pgrep sleep || cat note").await, "in no snapshot");
}

#[tokio::test]
async fn a_nearly_full_disk_fails_a_snapshot_and_a_full_one_stalls_writers_and_nothing_is_lost() {
    let sandbox = TestBox::new().await;
    write_note(&sandbox, "before the disk filled").await;
    let disk = FullDisk;
    disk.leave_mib(400);
    assert_fails(sandbox.snapshot(SnapshotOptions::default()).await, ErrorReason::HostFull, "MiB free");
    let script = "set -e; until [ -e stop ]; do dd if=/dev/zero of=written bs=64k count=1 oflag=direct,append conv=notrunc status=none; done";
    let writer = sandbox.background(script).await;

    let mut events = Events::of(&sandbox, &[EventKind::SandboxStalled, EventKind::SandboxResumed]).await;
    disk.leave_mib(200);
    assert_eq!(events.next().await.kind(), EventKind::SandboxStalled);
    assert_eq!(sandbox.info().await.unwrap().state(), SandboxState::Stalled);
    assert_fails(sandbox.files().stat("written").await, ErrorReason::HostFull, "stalled");
    assert_fails(sandbox.run(CommandOptions::shell("touch refused")).await, ErrorReason::HostFull, "stalled");
    assert_fails(writer.kill().await, ErrorReason::HostFull, "stalled");
    assert_fails(writer.wait().await, ErrorReason::HostFull, "has started, and goes on");
    let doctor = String::from_utf8(sandtree_tests::cli_command(&["doctor"]).output().unwrap().stdout).unwrap();
    assert!(doctor.contains("the store is full"), "{doctor}");
    drop(disk);
    assert_eq!(events.next().await.kind(), EventKind::SandboxResumed);
    assert_eq!(sandbox.info().await.unwrap().state(), SandboxState::Running);
    sandbox.files().write("stop", "").await.unwrap();
    assert_eq!(writer.wait().await.unwrap().exit_code, 0);
    assert_eq!(sandbox.commands().await.unwrap().len(), 1);
    assert_fails(sandbox.files().stat("refused").await, ErrorReason::FileNotFound, "refused");

    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    assert_eq!(note(&sandbox).await, "before the disk filled");
}

#[tokio::test]
async fn racing_calls_and_clients_that_hang_up_end_in_a_valid_state() {
    let (before, client) = (settle().await, client());
    let sandbox = TestBox::new().await;
    write_note(&sandbox, "first").await;
    let first = sandbox.snap().await;
    let wish = || sandbox.snapshot(SnapshotOptions::default().request_id("hung up"));
    // Whether or not it has finished by then, its repeat must not take a second snapshot.
    let _ = tokio::time::timeout(Duration::from_millis(40), wish()).await;
    wish().await.unwrap();
    assert_eq!(client.snapshots(SnapshotFilter::default().sandbox(sandbox.id())).await.unwrap().len(), 2);

    let (snapshot, rollback, forks, deleted) =
        tokio::join!(wish(), sandbox.rollback(&first), sandbox.fork(1), client.delete_snapshot(&first));
    assert!(snapshot.is_ok() && deleted.is_ok());
    assert!(
        rollback.as_ref().err().is_none_or(|error| error.reason() == ErrorReason::SnapshotNotFound),
        "{rollback:?}"
    );
    let fork = TestBox(forks.unwrap().remove(0));
    assert_eq!([note(&sandbox).await, note(&fork).await], ["first"; 2]);

    let (snapshot, deleted, paused) =
        tokio::join!(fork.snapshot(SnapshotOptions::default()), fork.delete(), fork.pause());
    deleted.unwrap();
    let errors = [snapshot.err(), paused.err()];
    assert!(errors.iter().flatten().all(|error| error.reason() == ErrorReason::SandboxNotFound), "{errors:?}");
    drop((sandbox, fork));
    assert_eq!(settle().await, before);
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn a_failed_rollback_leaves_the_sandbox_and_its_commands_as_they_were() {
        settle().await;
        let sandbox = TestBox::new().await;
        let snapshot = sandbox.snap().await;
        let cat =
            sandbox.start(CommandOptions::new(["cat"]).open_stdin().background().stdin("before, ")).await.unwrap();
        let (info, inventory) = (sandbox.info().await.unwrap(), host_inventory().matches("vm-").count());
        let crowded = VmLimit::allow(1);
        assert_fails(sandbox.rollback(&snapshot).await, ErrorReason::Internal, "cgroup");
        drop(crowded);
        cat.write_input("after").await.unwrap();
        cat.close_input().await.unwrap();
        assert_eq!(cat.output(OutputOptions::default()).collect().await.unwrap().stdout.text(), "before, after");
        assert_eq!((sandbox.info().await.unwrap(), host_inventory().matches("vm-").count()), (info, inventory));
    }
}

mod z_emulated {
    use super::*;

    #[tokio::test]
    async fn z_after_a_power_cut_every_acknowledged_snapshot_restores_and_running_sandboxes_have_the_files_that_they_synced()
     {
        let sandbox = TestBox::new().await;
        let mut taken = Vec::new();
        for word in ["one", "two"] {
            sandbox.sh(&format!("echo {word} | tee /dev/shm/note > note")).await;
            taken.push((sandbox.snap().await, format!("{word}\n{word}")));
        }
        sandbox.sh("echo three > note; sync note").await;
        power_cut();

        let again = TestBox(client().sandbox(sandbox.id()));
        let info = again.info().await.unwrap();
        assert!(info.state() == SandboxState::Failed && info.failure.contains("lost"), "{info:?}");
        let look = "cat /dev/shm/note; dd if=note bs=4k iflag=direct status=none";
        again.resume().await.unwrap();
        assert_eq!(again.sh("cat note").await, "three");
        for (snapshot, notes) in &taken {
            again.rollback(snapshot).await.unwrap();
            assert_eq!(&again.sh(look).await, notes);
        }
    }
}
