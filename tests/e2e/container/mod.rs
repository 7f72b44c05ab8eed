//! What is particular to the container engine.

mod emulated;
mod local;
mod processes;

use std::time::Duration;

use sandtree_client::{CommandOptions, CreateOptions, ErrorReason, Role, SnapshotOptions, proto};
use sandtree_tests::{
    TestBox, assert_fails, cli, cli_command, client, eventually, host_inventory, on_host, restart_daemon, settle,
    tenant_client,
};

/// Holds 64 MiB of random bytes. For each line of its input it changes 1 MiB of them, and prints their checksum.
const HOLDER: &str = "import os, sys, zlib
held = bytearray(os.urandom(64 << 20))
for line in sys.stdin:
    at = int(line) << 20
    if at: held[at:at + (1 << 20)] = os.urandom(1 << 20)
    with open('/tmp/sum.new', 'w') as file: print(line.strip(), zlib.crc32(held), file=file)
    os.rename('/tmp/sum.new', '/tmp/sum')";

async fn start_holder(sandbox: &TestBox) -> String {
    let options = CommandOptions::new(["python3", "-c", HOLDER]).background().open_stdin();
    sandbox.start(options).await.unwrap().id().into()
}

/// Changes the holder's MiB of this number, unless it is 0. Gives the checksum.
async fn change(sandbox: &TestBox, holder: &str, mib: u32) -> String {
    sandbox.sh("rm -f /tmp/sum").await;
    sandbox.command(holder).await.unwrap().write_input(format!("{mib}\n")).await.unwrap();
    sandbox.sh("until [ -e /tmp/sum ]; do sleep 0.01; done; cut -d' ' -f2 /tmp/sum").await
}

async fn snapshot(sandbox: &TestBox) -> proto::Snapshot {
    sandbox.snapshot(SnapshotOptions::default()).await.unwrap()
}

#[tokio::test]
async fn with_no_process_a_snapshot_needs_no_criu_and_loses_nothing_that_is_in_memory() {
    let sandbox = TestBox::new().await;
    let make = "cd /dev/shm; mkdir -m 710 folder; echo text > folder/file; ln folder/file twin; ln -s nowhere link; mkfifo pipe
        truncate -s 100G sparse; echo end >> sparse; sudo sh -ec 'echo 10.1.2.3 mine >> /etc/hosts; echo x > /run/note
        echo nameserver 10.9.9.9 > /etc/resolv.conf; rm -r /usr/local/share/ca-certificates /dev/full /root'";
    let look = "sudo find /dev /run -xdev ! -path '/dev/.sandtree*' ! -name pts ! -name mqueue -printf '%p %M %u %n %s %T@\\n' | sort
        cat /dev/shm/twin /etc/hosts /etc/resolv.conf /etc/machine-id; tail -c 4 /dev/shm/sparse; ls / /usr/local/share";
    sandbox.sh(make).await;
    let before = sandbox.sh(look).await;
    let taken = snapshot(&sandbox).await;
    // CRIU's images of the guest agent alone take several times as much.
    assert!(taken.memory_bytes < 64 << 10, "{taken:?}");
    sandbox.sh("rm -r /dev/shm/*").await;
    sandbox.rollback(&taken.id).await.unwrap();
    assert_eq!(sandbox.sh(look).await, before);
    for _ in 0..20 {
        sandbox.sh("true").await;
        let taken = snapshot(&sandbox).await;
        assert!(taken.memory_bytes < 64 << 10, "straight after a command: {taken:?}");
    }
    let pid = async || sandbox.sh("echo $$").await.parse::<u32>().unwrap();
    let last = pid().await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    assert!(pid().await > last, "an id is not given out again");

    let segment = "import ctypes; libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p
at = libc.shmat(libc.shmget(7, 4096, 0o1600), 0, 0); print(ctypes.string_at(at)); ctypes.memmove(at, b'shared', 6)";
    let swap = format!("python3 -c \"{segment}\"");
    assert_eq!(sandbox.sh(&swap).await, "b''");
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    assert_eq!(sandbox.sh(&swap).await, "b'shared'");
}

#[tokio::test]
async fn a_replaced_hosts_file_and_the_access_lists_of_files_in_memory_are_restored() {
    let sandbox = TestBox::new().await;
    sandbox.sh("sudo sh -ec 'mv /etc /old; cp -a /old /etc; echo 10.3.2.1 new >> /etc/hosts; touch /run/ping; chmod 755 /run/ping'").await;
    let allow = "import os, struct; entry = lambda tag, id: struct.pack('<HHi', tag, 7, id)
os.setxattr('/run/ping', 'system.posix_acl_access', struct.pack('<I', 2) + b''.join(map(entry, [1, 2, 4, 16, 32], [-1, 9, -1, -1, -1])))
os.setxattr('/run/ping', 'security.capability', struct.pack('<5I', 0x2000001, 1 << 13, 0, 0, 0))";
    sandbox.sh(&format!("sudo python3 -c \"{allow}\"")).await;
    let look = "tail -n 1 /etc/hosts; python3 -c \"import os; print([os.getxattr('/run/ping', name) for name in sorted(os.listxattr('/run/ping'))])\"";
    let before = sandbox.sh(look).await;
    for options in [SnapshotOptions::default(), SnapshotOptions::default().files_only()] {
        let taken = sandbox.snapshot(options).await.unwrap();
        let copy = TestBox::with(CreateOptions::snapshot(&taken.id)).await;
        assert_eq!(copy.sh(look).await, before);
    }
}

#[tokio::test]
async fn without_dev_null_a_snapshot_either_restores_or_is_refused() {
    let sandbox = TestBox::new().await;
    sandbox.sh("sudo rm /dev/null").await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    sandbox.background("sleep 1000").await;
    sandbox.snap().await;
    sandbox.sh("sudo rm /dev/null").await;
    assert_fails(sandbox.snapshot(SnapshotOptions::default()).await, ErrorReason::ProcessNotSaved, "trial restore");
}

#[tokio::test]
async fn loopback_connections_with_full_queues_are_restored_whole() {
    const SENDER: &str = "import os, socket, time
server = socket.create_server(('127.0.0.1', 0))
ends = [socket.create_connection(server.getsockname()), server.accept()[0]]
for end in ends: end.setblocking(False)
sent = [end.send(bytes(32 << 20)) for end in ends]
for end in ends: end.setblocking(True); end.shutdown(socket.SHUT_WR)
open('ready', 'w').close()
while not os.path.exists('go'): time.sleep(0.01)
received = [len(end.makefile('rb').read()) for end in reversed(ends)]
print(received == sent, min(sent) > 1 << 20, file=open('result', 'w'))";
    let sandbox = TestBox::new().await;
    sandbox.start(CommandOptions::new(["python3", "-c", SENDER]).background()).await.unwrap();
    sandbox.sh("until [ -e ready ]; do sleep 0.01; done").await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    assert_eq!(
        sandbox.sh("touch go; while pgrep python3 > /dev/null; do sleep 0.05; done; cat result").await,
        "True True"
    );
}

#[tokio::test]
async fn a_snapshot_stores_only_the_pages_that_differ() {
    let sandbox = TestBox::new().await;
    let holder = start_holder(&sandbox).await;
    let first = (change(&sandbox, &holder, 0).await, snapshot(&sandbox).await);
    assert!(first.1.memory_bytes > 64 << 20, "{first:?}");
    // A new process moves all that follows it in CRIU's images.
    sandbox.background("sleep 1000").await;
    let second = (change(&sandbox, &holder, 9).await, snapshot(&sandbox).await);
    assert!((1 << 20..3 << 20).contains(&second.1.memory_bytes), "{second:?}");
    client().delete_snapshot(&first.1.id).await.unwrap();
    change(&sandbox, &holder, 20).await;
    sandbox.rollback(&second.1.id).await.unwrap();
    assert_eq!(change(&sandbox, &holder, 0).await, second.0);
    let verified = sandbox.verify_snapshot().await.unwrap();
    assert!(verified.compared_pages > 64 << 8 && verified.differing_pages == 0, "{verified:?}");
    assert!(verified.snapshot.unwrap().memory_bytes < 1 << 20);
}

#[tokio::test]
async fn a_process_that_cannot_be_saved_is_named_and_the_files_alone_can_be() {
    let capabilities = client().daemon().await.unwrap().capabilities.unwrap();
    assert!(capabilities.backend == "container" && capabilities.shares_kernel && !capabilities.saves_every_process);
    let sandbox = TestBox::new().await;
    let debugger = "import ctypes, os, subprocess, time
child = subprocess.Popen(['sleep', '1000']); assert ctypes.CDLL(None).ptrace(0x4206, child.pid, 0, 0) == 0
os.symlink(str(child.pid), '/tmp/traced'); time.sleep(1000)";
    let debugger = sandbox.start(CommandOptions::new(["python3", "-c", debugger]).background()).await.unwrap();
    let traced = sandbox.sh("echo kept > note; until readlink /tmp/traced; do sleep 0.05; done").await;
    for failed in [sandbox.snapshot(SnapshotOptions::default()).await.map(drop), sandbox.pause().await.map(drop)] {
        assert_fails(failed, ErrorReason::ProcessNotSaved, &format!("process {traced} (sleep) can't be saved: "));
    }
    let said = cli_command(&["snapshot", sandbox.id()]).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&said).contains("--files-only"));

    let files = cli(&["snapshot", sandbox.id(), "--files-only"]);
    assert_eq!((debugger.info().await.unwrap().result, sandbox.sh("rm note; pgrep -x sleep").await), (None, traced));
    sandbox.rollback(&files).await.unwrap();
    assert_eq!(sandbox.sh("pgrep -x sleep || cat note").await, "kept");
    assert_eq!(sandbox.running_commands().await.unwrap(), []);

    // With no process, this too would otherwise be lost.
    sandbox.sh("touch /dev/mqueue/queue").await;
    assert_fails(sandbox.snapshot(SnapshotOptions::default()).await, ErrorReason::ProcessNotSaved, "mqueue");
}

#[tokio::test]
async fn processes_that_criu_saves_but_cannot_restore_fail_the_snapshot() {
    let sandbox = TestBox::new().await;
    // An orphan of another session, which a subreaper has adopted.
    let script = "import ctypes, os, time
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
if os.fork() == 0:
    os.setsid()
    if os.fork(): os._exit(0)
else:
    os.wait(); os.mkdir('/tmp/ready')
time.sleep(1000)";
    let reaper = sandbox.start(CommandOptions::new(["python3", "-c", script]).background()).await.unwrap();
    sandbox.sh("until [ -e /tmp/ready ]; do sleep 0.05; done").await;
    assert_fails(
        sandbox.snapshot(SnapshotOptions::default()).await,
        ErrorReason::ProcessNotSaved,
        "a trial restore failed",
    );
    reaper.kill().await.unwrap();
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
}

#[tokio::test]
async fn programs_see_their_own_cpus_and_memory_after_a_restore_too() {
    let sandbox = TestBox::small().await;
    let look = "echo $(nproc) $(getconf _NPROCESSORS_ONLN) $(grep -c ^processor /proc/cpuinfo) $(grep -c '^cpu[0-9]' /proc/stat) \
        $(python3 -c 'import os; print(os.cpu_count())') $(free -m | awk '/Mem/ { print $2 }')";
    assert_eq!(sandbox.sh(look).await, "1 1 1 1 1 256");
    let holder = start_holder(&sandbox).await;
    change(&sandbox, &holder, 0).await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    assert_eq!(sandbox.sh(look).await, "1 1 1 1 1 256");
    let used_mib = async || sandbox.sh("free -m | awk '/Mem/ { print $3 }'").await.parse::<u32>().unwrap();
    eventually(true, async || (64..128).contains(&used_mib().await)).await;
}

#[tokio::test]
async fn a_pause_uses_up_no_timer() {
    let sandbox = TestBox::new().await;
    let uptime = async || Duration::from_secs_f64(sandbox.sh("cut -d' ' -f1 /proc/uptime").await.parse().unwrap());
    for has_process in [false, true] {
        if has_process {
            sandbox.background("sleep 1000").await;
        }
        let (started, before) = (std::time::Instant::now(), uptime().await);
        sandbox.pause().await.unwrap();
        tokio::time::sleep(Duration::from_secs(2)).await;
        let counted = uptime().await - before;
        assert!(counted + Duration::from_millis(1900) < started.elapsed(), "{counted:?} of {:?}", started.elapsed());
    }
}

#[tokio::test]
async fn each_fork_runs_as_other_users_of_the_host() {
    settle().await;
    let parent = TestBox::new().await;
    parent.background("sleep 1000").await;
    let _forks = parent.forks(2).await;
    let users =
        on_host("for pid in $(cat $CGROUP/*/agent/cgroup.procs); do awk '/^Uid/ { print $2 }' /proc/$pid/status; done");
    let mut users: Vec<u32> = users.lines().map(|uid| uid.parse().unwrap()).collect();
    users.sort_unstable();
    assert!(
        users.len() == 3 && users[0] >= 1 << 16 && users.windows(2).all(|it| it[1] - it[0] >= 1 << 16),
        "{users:?}"
    );
}

#[tokio::test]
async fn only_an_admin_gives_the_host_a_file_system_to_mount() {
    let (sandbox, folder) = (TestBox::new().await, tempfile::tempdir().unwrap());
    let (user, export) = (tenant_client("default", Role::User).await, folder.path().join("export"));
    client().export_snapshot(&sandbox.snap().await, &export).await.unwrap();
    assert_fails(
        user.import_snapshot(&export, Default::default()).await,
        ErrorReason::PermissionDenied,
        "only an admin",
    );
    let digest = format!("sha256:{}", sandtree_tests::sha256(&std::fs::read(&export).unwrap()));
    assert_fails(user.import_image(&export, &digest, |_| ()).await, ErrorReason::PermissionDenied, "only an admin");
}

#[tokio::test]
async fn a_start_that_fails_half_way_leaves_nothing_and_a_rollback_loses_nothing() {
    settle().await;
    let sandbox = TestBox::new().await;
    let holder = start_holder(&sandbox).await;
    let sum = change(&sandbox, &holder, 0).await;
    let (snapshot, before) = (sandbox.snap().await, host_inventory());
    // crun and CRIU find no folder to mount the root on, though its disk is mounted by then.
    on_host("rmdir $STORE/run/shared/stage; touch $STORE/run/shared/stage");
    let failed =
        [sandbox.rollback(&snapshot).await.map(drop), client().create(CreateOptions::template("base")).await.map(drop)];
    on_host("rm $STORE/run/shared/stage; mkdir $STORE/run/shared/stage");
    failed.into_iter().for_each(|result| assert_fails(result, ErrorReason::Internal, "mount namespace"));
    assert_eq!((host_inventory(), change(&sandbox, &holder, 0).await), (before, sum));
}

#[tokio::test]
async fn a_daemon_killed_while_criu_holds_the_processes_loses_none_of_them() {
    let sandbox = TestBox::new().await;
    let holder = start_holder(&sandbox).await;
    let sum = change(&sandbox, &holder, 0).await;
    let is_traced = "grep -qs 'TracerPid:.[1-9]' $(sed 's|.*|/proc/&/status|' $CGROUP/*/workload/*/cgroup.procs)";
    let killed = tokio::spawn(restart_daemon("KILL", is_traced.into()));
    let mut taken = sandbox.snap().await;
    while !killed.is_finished() {
        taken = sandbox.snap().await;
    }
    killed.await.unwrap();
    assert_eq!(change(&sandbox, &holder, 0).await, sum);
    change(&sandbox, &holder, 1).await;
    sandbox.rollback(&taken).await.unwrap();
    assert_eq!(change(&sandbox, &holder, 0).await, sum);
}
