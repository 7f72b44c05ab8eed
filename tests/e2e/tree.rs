//! What a snapshot records, automatic checkpoints, pausing, and sandboxes that go by themselves.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use sandtree_client::{
    CommandOptions, CreateOptions, ErrorReason, SnapshotFilter, SnapshotOptions,
    proto::{CheckpointMode, EventKind, ExpiryAction, SandboxState, SnapshotKind},
};
use sandtree_tests::{Events, TestBox, assert_fails, cli, client, eventually, settle, vm_count};

async fn run(sandbox: &TestBox, argv: &[&str]) -> i32 {
    sandbox.run(CommandOptions::new(argv.iter().copied())).await.unwrap().exit_code()
}

async fn names(sandbox: &TestBox) -> String {
    let entries = sandbox.files().list(".").await.unwrap();
    let names =
        entries.iter().map(|entry| entry.path.rsplit('/').next().unwrap()).filter(|name| !name.starts_with('.'));
    names.collect::<Vec<_>>().join(" ")
}

async fn kinds_taken_by(id: &str) -> Vec<SnapshotKind> {
    client()
        .snapshots(SnapshotFilter::default().sandbox(id))
        .await
        .unwrap()
        .iter()
        .map(|snapshot| snapshot.kind())
        .collect()
}

async fn state(id: &str) -> Result<SandboxState, ErrorReason> {
    client().sandbox(id).info().await.map(|info| info.state()).map_err(|error| error.reason())
}

#[tokio::test]
async fn a_snapshot_records_its_parent_labels_commands_and_git_commit_and_the_tree_shows_them() {
    let sandbox = TestBox::with(CreateOptions::template("base").label("job", "tree")).await;
    let commit = sandbox.sh("git init -q . && git -c user.name=n -c user.email=n@example.com commit -q --allow-empty -m m && git rev-parse HEAD").await;
    let first = sandbox.snapshot(SnapshotOptions::named("first").label("step", "1")).await.unwrap();
    run(&sandbox, &["touch", "a"]).await;
    let inner = sandbox.snap().await;
    run(&sandbox, &["rm", "-r", ".git"]).await;
    let kept = sandbox.rollback_keeping("first", Some("left")).await.unwrap().kept.unwrap();

    assert_eq!((&first.git_commit, first.labels.len(), first.labels["job"].as_str()), (&commit, 2, "tree"));
    assert_eq!(
        (&kept.parent_id, kept.commands.join("; "), kept.git_commit.as_str()),
        (&inner, "rm -r .git".into(), "")
    );
    let found = client().snapshots(SnapshotFilter::default().git_commit(&commit[..7])).await.unwrap();
    assert_eq!(found.iter().map(|snapshot| &snapshot.id).collect::<Vec<_>>(), [&first.id, &inner]);

    client().delete_snapshot(&inner).await.unwrap();
    let kept = client().snapshot("left").await.unwrap();
    assert_eq!((&kept.parent_id, kept.commands.join("; ")), (&first.id, "touch a; rm -r .git".into()));
    let drawn = cli(&["tree", sandbox.id()]);
    assert!([&first.id, "left", "touch a", sandbox.id()].iter().all(|part| drawn.contains(part)), "{drawn}");
    assert!(cli(&["tree", "--dot"]).contains(&kept.id) && cli(&["tree", "--json"]).starts_with('['));
    assert_eq!(client().snapshot_files("left").stat("a").await.unwrap().size, 0);
    assert_fails(client().snapshot_files("left").write("a", "x").await, ErrorReason::InvalidArgument, "only be read");
}

#[tokio::test]
async fn checkpoints_before_each_command_undo_one_command_at_a_time_and_only_the_last_few_stay() {
    let sandbox = TestBox::with(CreateOptions::template("base").checkpoints(CheckpointMode::BeforeCommand, 2)).await;
    assert_fails(sandbox.undo().await, ErrorReason::WrongState, "no command");
    for name in ["a", "b", "c", "d"] {
        run(&sandbox, &["touch", name]).await;
    }
    eventually(vec![SnapshotKind::Automatic; 2], async || kinds_taken_by(sandbox.id()).await).await;
    let undone = sandbox.undo().await.unwrap();
    assert_eq!(undone.undone_commands, ["touch d"]);
    cli(&["undo", sandbox.id()]);
    assert_eq!(names(&sandbox).await, "a b");
    assert_fails(sandbox.undo().await, ErrorReason::WrongState, "keep more");
    sandbox.rollback(&undone.kept.unwrap().id).await.unwrap();
    assert_eq!(names(&sandbox).await, "a b c d");
    sandbox.delete().await.unwrap();
    eventually(vec![], async || kinds_taken_by(sandbox.id()).await).await;
}

#[tokio::test]
async fn checkpoints_after_success_skip_failed_commands() {
    let sandbox = TestBox::with(CreateOptions::template("base").checkpoints(CheckpointMode::AfterSuccess, 0)).await;
    assert_eq!(run(&sandbox, &["touch", "a"]).await, 0);
    assert_eq!(run(&sandbox, &["touch", "b", "/denied"]).await, 1);
    assert_eq!(run(&sandbox, &["touch", "c"]).await, 0);
    assert_eq!(kinds_taken_by(sandbox.id()).await, [SnapshotKind::Automatic; 2]);
    assert_eq!(sandbox.undo().await.unwrap().undone_commands, ["touch b /denied", "touch c"]);
    assert_eq!((names(&sandbox).await, sandbox.commands().await.unwrap()), ("a".into(), vec![]));
}

#[tokio::test]
async fn undo_takes_back_no_earlier_success_that_has_no_checkpoint() {
    let sandbox = TestBox::with(CreateOptions::template("base").checkpoints(CheckpointMode::AfterSuccess, 0)).await;
    assert_eq!(run(&sandbox, &["touch", "a"]).await, 0);
    // That leaves the same history as a checkpoint that failed.
    client().delete_snapshot(&sandbox.info().await.unwrap().snapshot_id).await.unwrap();
    assert_eq!(run(&sandbox, &["touch", "b"]).await, 0);
    assert_fails(sandbox.undo().await, ErrorReason::WrongState, r#""touch a" succeeded before the last command"#);
    assert_eq!(names(&sandbox).await, "a b");
}

#[tokio::test]
async fn each_fork_has_the_right_time_its_own_random_numbers_its_own_name_and_id_and_its_parents_labels() {
    let parent = TestBox::with(CreateOptions::template("base").label("family", "forks")).await;
    let copy_id = "cp /etc/machine-id /tmp; rm /etc/machine-id; mv /tmp/machine-id /etc; cat /etc/machine-id";
    // A container has its host's clock.
    if !sandtree_tests::has_containers() {
        parent.sh("sudo date -s 2001-01-01").await;
    }
    let mut ids = HashSet::from([parent.sh(&format!("sudo sh -ec '{copy_id}'")).await]);
    let mut numbers = Vec::new();
    let forks = parent.forks(2).await;
    for fork in &forks {
        let before = SystemTime::now();
        let written = SystemTime::try_from(fork.files().write("now", "").await.unwrap().modify_time.unwrap()).unwrap();
        // The guest's clock was set a moment before it thawed, from the emulated host's, which starts from a whole second.
        let slack = Duration::from_secs(30);
        assert!(before - slack < written && written < SystemTime::now() + slack, "{written:?}");
        assert_eq!(
            fork.files().read("/proc/sys/kernel/hostname").await.unwrap(),
            format!("{}\n", fork.id()).as_bytes()
        );
        numbers.push(fork.files().read("/proc/sys/kernel/random/uuid").await.unwrap());
        let id = String::from_utf8(fork.files().read("/etc/machine-id").await.unwrap()).unwrap();
        assert!(id.len() == 33 && ids.insert(id.trim().into()), "{id} {ids:?}");
    }
    assert_ne!(numbers[0], numbers[1]);
    cli(&["rm", "--label", "family=forks"]);
    assert_eq!(state(forks[1].id()).await, Err(ErrorReason::SandboxNotFound));
    eventually(vec![], async || kinds_taken_by(parent.id()).await).await;
}

#[tokio::test]
async fn an_idle_sandbox_pauses_to_no_process_and_a_call_wakes_it() {
    settle().await;
    let sandbox =
        TestBox::with(CreateOptions::template("base").idle_time(Duration::from_secs(1), ExpiryAction::Pause)).await;
    // A call that waits is use, however quiet.
    let slept = sandbox.sh("echo kept > /dev/shm/note; sleep 2; cat /proc/sys/kernel/hostname").await;
    assert_eq!(slept, sandbox.id());
    eventually(Ok(SandboxState::Paused), async || state(sandbox.id()).await).await;
    assert_eq!(vm_count(), 0);
    assert_eq!(sandbox.files().read("/dev/shm/note").await.unwrap(), b"kept\n");

    sandbox.set_lifecycle(sandtree_client::proto::Lifecycle { no_wake: true, ..Default::default() }).await.unwrap();
    sandbox.pause().await.unwrap();
    assert_fails(sandbox.files().read("/dev/shm/note").await, ErrorReason::WrongState, "resume it first");
    assert_eq!(sandbox.resume().await.unwrap().epoch, 1);
    assert_eq!(sandbox.files().read("/dev/shm/note").await.unwrap(), b"kept\n");
}

#[tokio::test]
async fn a_lifetime_can_be_renewed_and_takes_temporary_snapshots_with_it() {
    let hour = Duration::from_secs(3600);
    let sandbox = TestBox::with(CreateOptions::template("base").lifetime(hour, ExpiryAction::Delete)).await;
    let expiry = |info: sandtree_client::proto::Sandbox| SystemTime::try_from(info.expire_time.unwrap()).unwrap();
    let first = expiry(sandbox.info().await.unwrap());
    sandbox.snapshot(SnapshotOptions::default().temporary()).await.unwrap();
    let mut deletions = Events::of(&sandbox, &[EventKind::SnapshotDeleted]).await;
    let brief = sandbox.snapshot(SnapshotOptions::default().lifetime(Duration::from_millis(100))).await.unwrap();
    sandbox.snap().await;
    let deletion = deletions.next().await;
    assert_eq!((deletion.target, &*deletion.detail), (brief.id, "expired"));
    eventually(vec![SnapshotKind::Temporary, SnapshotKind::Requested], async || kinds_taken_by(sandbox.id()).await)
        .await;
    assert!(expiry(sandbox.renew(None).await.unwrap()) > first);

    sandbox.renew(Some(Duration::from_millis(100))).await.unwrap();
    eventually(Err(ErrorReason::SandboxNotFound), async || state(sandbox.id()).await).await;
    eventually(vec![SnapshotKind::Requested], async || kinds_taken_by(sandbox.id()).await).await;
}
