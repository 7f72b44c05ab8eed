//! Commands: their output, input, ends and failures, and what rollbacks and forks do to those in flight.

use std::time::Duration;

use futures::future::join_all;
use sandtree_client::{
    Code, Command, CommandOptions, ErrorReason, Event, Fault, OutputOptions, RunResult,
    proto::{self, EndReason},
};
use sandtree_tests::{TIME_LIMIT, TestBox, assert_fails, client, eventually, random_bytes, sha256};

pub fn bash(script: &str) -> CommandOptions {
    CommandOptions::new(["bash", "-c", script]).timeout(TIME_LIMIT)
}

/// What `seq` prints.
pub fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// The arguments of the `sleep` processes that are alive.
pub async fn sleepers(sandbox: &TestBox) -> String {
    sandbox.sh("ps -eo args= | sed -n 's/^sleep //p' | sort | xargs").await
}

pub async fn until_printed(command: &Command, bytes: u64) {
    eventually(bytes, async || command.info().await.unwrap().stdout_bytes).await;
}

/// Has `cat` print `old`, and then a space. The guest forgets output when the daemon asks for more, so a snapshot that is
/// taken now has none of `old`, and may have the space.
async fn print_before_snapshot(cat: &Command, old: &str) {
    cat.write_input(old.to_owned()).await.unwrap();
    until_printed(cat, old.len() as u64).await;
    cat.write_input(" ").await.unwrap();
    until_printed(cat, old.len() as u64 + 1).await;
}

/// What a restored copy of such a command prints must be `new`, after a gap for `old`.
async fn assert_gap_then(copy: &Command, old: &str, new: &str) {
    let output = collect(copy).await.stdout;
    let with_gap = |bytes, rest| format!("\n[{bytes} bytes are missing here]\n{rest}{new}");
    assert!([with_gap(old.len(), " "), with_gap(old.len() + 1, "")].contains(&output.text().into()), "{output:?}");
}

async fn collect(command: &Command) -> RunResult {
    command.output(OutputOptions::default()).collect().await.unwrap()
}

#[tokio::test]
async fn input_is_empty_unless_opened_and_both_ways_carry_any_bytes() {
    let sandbox = TestBox::new().await;
    let nothing = sandbox.run(CommandOptions::new(["cat"])).await.unwrap();
    assert!(nothing.success() && nothing.stdout.bytes.is_empty(), "{nothing:?}");

    let bytes = random_bytes(4, 300_000);
    let both = sandbox.run(bash("tee /dev/stderr").stdin(bytes.clone())).await.unwrap();
    assert!(both.stdout.bytes == bytes && both.stderr.bytes == bytes);

    let cat = sandbox.start(CommandOptions::new(["cat"]).background().stdin("one ").open_stdin()).await.unwrap();
    cat.write_input("two ").await.unwrap();
    until_printed(&cat, 8).await;
    let write_at = async |offset, data: &'static str| {
        let command = Some(cat.reference().clone());
        let request = proto::WriteInputRequest { command, offset: Some(offset), data: data.into(), close: false };
        let answer = client().raw().commands().write_input(request).await;
        answer.map(|answer| answer.into_inner().next_offset).map_err(|status| status.code())
    };
    assert_eq!(write_at(4, "two three").await, Ok(13), "a retry skips what was taken");
    assert_eq!(write_at(14, "gap").await, Err(Code::InvalidArgument));
    let cat = sandbox.command(cat.id()).await.unwrap();
    cat.close_input().await.unwrap();
    assert_eq!(collect(&cat).await.stdout.text(), "one two three");
    assert_fails(cat.write_input("late").await, ErrorReason::InputClosed, "");

    let unread = sandbox.run(bash("head -c 3").stdin(vec![b'x'; 12 << 20])).await.unwrap();
    assert_eq!((&*unread.stdout.text(), unread.exit_code()), ("xxx", 0));
}

#[tokio::test]
async fn a_time_out_ends_children_that_ignore_sigterm_or_call_setsid_and_returns_the_output_so_far() {
    let sandbox = TestBox::new().await;
    let script = "(trap '' TERM HUP; exec sleep 1001) & (setsid sleep 1002 &)
        until [ $(pgrep -cx sleep) = 2 ]; do :; done; echo started; trap '' TERM; sleep 1003";
    let result = sandbox.run(bash(script).timeout(Duration::from_secs(8))).await.unwrap();
    assert!(result.timed_out() && result.duration() >= Duration::from_secs(8), "{result:?}");
    assert_eq!((&*result.stdout.text(), result.exit_code()), ("started\n", 137));
    assert_eq!(sleepers(&sandbox).await, "");
}

#[tokio::test]
async fn a_command_returns_while_its_background_children_live_on() {
    let sandbox = TestBox::new().await;
    // The second child holds the output open, and prints more than a pipe takes once nobody reads it.
    let script =
        "sleep 1000 & (until [ -e go ]; do read -t 0.1 <> <(:); done; seq 50000 && exec sleep 1001) & echo left";
    let result = sandbox.run(bash(script)).await.unwrap();
    assert!(result.success() && result.stdout.text() == "left\n", "{result:?}");
    sandbox.files().write("go", "").await.unwrap();
    eventually("1000 1001".into(), async || sleepers(&sandbox).await).await;

    let parent = sandbox.command(&result.command.r#ref.unwrap().command_id).await.unwrap();
    let killed = parent.kill().await.unwrap();
    assert_eq!((killed.stdout_bytes, killed.result), (5, Some(result.result)));
    eventually(String::new(), async || sleepers(&sandbox).await).await;
}

#[tokio::test]
async fn background_commands_are_listed_signalled_awaited_and_killed() {
    let sandbox = TestBox::new().await;
    let polite = sandbox.background("trap 'echo bye; exit 7' USR1; echo up; sleep 1000 & wait").await;
    let plain = sandbox.start(CommandOptions::new(["sleep", "1001"]).background()).await.unwrap();
    let tree = sandbox.background("setsid sleep 1002 & sleep 1003").await;
    let ids = |list: Vec<proto::Command>| list.into_iter().map(|it| it.r#ref.unwrap().command_id).collect::<Vec<_>>();
    assert_eq!(ids(sandbox.running_commands().await.unwrap()), [polite.id(), plain.id(), tree.id()]);
    eventually("1000 1001 1002 1003".into(), async || sleepers(&sandbox).await).await;

    polite.signal(10).await.unwrap();
    let ended = collect(&polite).await;
    assert_eq!((&*ended.stdout.text(), ended.exit_code()), ("up\nbye\n", 7));
    assert_fails(plain.signal(65).await, ErrorReason::InvalidArgument, "1 to 64");
    plain.signal(15).await.unwrap();
    let ended = plain.wait().await.unwrap();
    assert_eq!((ended.reason(), ended.exit_code, ended.signal), (EndReason::Exited, 143, 15));
    let killed = tree.kill().await.unwrap().result.unwrap();
    assert_eq!((killed.reason(), killed.exit_code), (EndReason::Killed, 137));

    assert_eq!(sleepers(&sandbox).await, "");
    assert_eq!(plain.kill().await.unwrap().result, Some(ended), "a kill after the end changes nothing");
    assert_eq!(sandbox.running_commands().await.unwrap(), []);
    assert_eq!(ids(sandbox.commands().await.unwrap())[..3], [polite.id(), plain.id(), tree.id()]);
    assert_fails(sandbox.command("nobody").await, ErrorReason::CommandNotFound, "nobody");
}

#[tokio::test]
async fn a_client_can_hang_up_and_another_read_on_from_its_offsets() {
    let sandbox = TestBox::new().await;
    let script = "echo early >&2; seq 1000; read; seq 1001 50000; echo late >&2; exit 3";
    let (first, mut events) = client().sandbox(sandbox.id()).stream(bash(script).open_stdin()).await.unwrap();
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while stdout.is_empty() || stderr.is_empty() {
        match events.next().await.unwrap().unwrap() {
            Event::Stdout(output) => stdout.extend(output.data),
            Event::Stderr(output) => stderr.extend(output.data),
            other => panic!("{other:?}"),
        }
    }
    let id = first.id().to_owned();
    drop((first, events));

    let command = sandbox.command(&id).await.unwrap();
    let from = |stdout, stderr| command.output(OutputOptions::default().offsets(stdout, stderr));
    assert_fails(from(1 << 30, 0).next().await, ErrorReason::InvalidArgument, "past");
    command.write_input("\n").await.unwrap();
    assert_eq!(command.wait().await.unwrap().exit_code, 3);
    let rest = from(stdout.len() as u64, stderr.len() as u64).collect().await.unwrap();
    assert!([stdout, rest.stdout.bytes].concat() == numbers(50_000).as_bytes());
    assert_eq!([stderr, rest.stderr.bytes].concat(), b"early\nlate\n");
}

#[tokio::test]
async fn a_request_id_runs_once_even_across_a_rollback() {
    let sandbox = TestBox::new().await;
    let before = sandbox.snap().await;
    let request = || bash("echo ran >> count; echo $RANDOM $$").request_id("once");
    let racing = join_all((0..4).map(|_| sandbox.run(request()))).await;
    let later = sandbox.run(request()).await.unwrap();
    assert!(racing.into_iter().all(|result| result.unwrap().stdout == later.stdout));
    assert_eq!(sandbox.sh("cat count").await, "ran");
    assert_fails(sandbox.run(bash("true").request_id("once")).await, ErrorReason::InvalidArgument, "different");

    sandbox.rollback(&before).await.unwrap();
    let error = sandbox.run(request()).await.unwrap_err();
    assert_eq!((error.code(), error.reason()), (Code::Aborted, ErrorReason::EpochEnded));
    assert_eq!(sandbox.sh("ls").await, "");
}

#[tokio::test]
async fn a_result_has_the_duration_cpu_time_and_peak_memory_of_its_whole_tree() {
    let sandbox = TestBox::new().await;
    let cpu = |result: &RunResult| Duration::try_from(result.result.cpu_time.unwrap()).unwrap();
    let idle = sandbox.run(CommandOptions::new(["sleep", "2"])).await.unwrap();
    assert!(idle.duration() >= Duration::from_secs(2), "{idle:?}");
    assert!(cpu(&idle) + Duration::from_secs(1) < idle.duration(), "{idle:?}");
    assert!((1..8 << 20).contains(&idle.result.peak_memory_bytes), "{idle:?}");
    // The kernel ends the loop after a second of CPU time, however long that takes.
    let script = "(ulimit -t 1; while :; do :; done); dd if=/dev/zero of=/dev/null bs=16M count=1; true";
    let busy = sandbox.run(bash(script)).await.unwrap();
    // That limit counts whole ticks, which a busy CPU shares with other processes.
    assert!(cpu(&busy) >= Duration::from_millis(500), "{busy:?}");
    assert!((16 << 20..32 << 20).contains(&busy.result.peak_memory_bytes), "{busy:?}");
}

#[tokio::test]
async fn a_failure_to_start_keeps_its_kind_and_is_never_an_exit_code() {
    use ErrorReason::*;
    let sandbox = TestBox::new().await;
    sandbox.sh("touch plain; echo '#!/no/such' > orphan; printf '\\0\\1' > junk; chmod +x orphan junk").await;
    let program = |name: &str| CommandOptions::new([name]);
    for (options, reason, words, fault) in [
        (program("no-such"), ProgramNotFound, "no-such", Fault::Workload),
        (program("./plain"), ProgramNotExecutable, "plain", Fault::Workload),
        (program("./junk"), ProgramNotExecutable, "junk", Fault::Workload),
        (program("/tmp"), ProgramNotExecutable, "/tmp", Fault::Workload),
        (program("./orphan"), ProgramNotExecutable, "interpreter", Fault::Workload),
        (program("true").user("nemo"), UserNotFound, "nemo", Fault::Workload),
        (program("true").cwd("nowhere"), BadWorkingFolder, "/home/user/nowhere", Fault::Workload),
        (program("true").cwd("/root"), BadWorkingFolder, "/root", Fault::Workload),
        (program(""), InvalidArgument, "no program", Fault::Caller),
        (program("a\0b"), InvalidArgument, "NUL", Fault::Caller),
        (program("true").env("A", "x".repeat(128 << 10)), InvalidArgument, "131071", Fault::Caller),
    ] {
        let result = sandbox.run(options).await;
        assert_eq!(result.as_ref().err().map(sandtree_client::Error::fault), Some(fault), "{words}");
        assert_fails(result, reason, words);
    }
    assert_eq!(sandbox.commands().await.unwrap().len(), 1);
    assert_eq!(sandbox.run(bash("no-such")).await.unwrap().exit_code(), 127);
}

#[tokio::test]
async fn a_rollback_aborts_every_call_on_a_command_and_its_heir_reports_the_gap() {
    let sandbox = TestBox::new().await;
    let cat = sandbox.start(CommandOptions::new(["cat"]).background().open_stdin()).await.unwrap();
    print_before_snapshot(&cat, "before").await;
    let snapshot = sandbox.snap().await;
    cat.write_input("undone ").await.unwrap();
    until_printed(&cat, 14).await;
    let mut reader = cat.output(OutputOptions::default());
    reader.next().await.unwrap();
    let (deaf, run) = sandbox.stream(bash("sleep 1000").open_stdin()).await.unwrap();

    let rollback = async {
        eventually(true, async || deaf.info().await.unwrap().stdin_bytes > 0).await;
        sandbox.rollback(&snapshot).await.unwrap();
    };
    let write = async {
        deaf.write_input("taken").await?;
        deaf.write_input(vec![0; 32 << 20]).await
    };
    let (read, ran, waited, wrote, ()) = tokio::join!(reader.collect(), run.collect(), cat.wait(), write, rollback);
    for error in [read.err(), ran.err(), waited.err(), wrote.err(), cat.kill().await.err()].map(Option::unwrap) {
        assert_eq!((error.code(), error.reason()), (Code::Aborted, ErrorReason::EpochEnded), "{error}");
    }

    assert_fails(sandbox.command(deaf.id()).await, ErrorReason::CommandNotFound, deaf.id());
    let heir = sandbox.command(cat.id()).await.unwrap();
    assert_eq!((heir.reference().epoch, heir.info().await.unwrap().stdin_bytes), (2, 7));
    heir.write_input("after").await.unwrap();
    heir.close_input().await.unwrap();
    assert_gap_then(&heir, "before", "after").await;
}

#[tokio::test]
async fn a_fork_or_a_pause_disturbs_no_reader_and_each_fork_has_its_own_copy_of_the_command() {
    let parent = TestBox::new().await;
    let (cat, reader) = parent.stream(bash("cat").open_stdin()).await.unwrap();
    print_before_snapshot(&cat, "shared").await;
    for (name, fork) in ["left", "right"].into_iter().zip(parent.forks(2).await) {
        let copy = fork.command(cat.id()).await.unwrap();
        copy.write_input(name).await.unwrap();
        copy.close_input().await.unwrap();
        assert_gap_then(&copy, "shared", name).await;
    }
    parent.pause().await.unwrap();
    assert_eq!(cat.info().await.unwrap().result, None);
    assert_eq!(parent.info().await.unwrap().state(), proto::SandboxState::Paused);
    // This wakes it.
    cat.write_input("parent").await.unwrap();
    cat.close_input().await.unwrap();
    assert_eq!(reader.collect().await.unwrap().stdout.text(), "shared parent");

    let (_, orphaned) = parent.stream(bash("sleep 1000")).await.unwrap();
    parent.delete().await.unwrap();
    assert_fails(orphaned.collect().await, ErrorReason::SandboxNotFound, parent.id());
}

#[tokio::test]
async fn a_service_restarts_until_it_is_killed_and_does_so_after_a_rollback_too() {
    let sandbox = TestBox::new().await;
    let web = || CommandOptions::shell("setsid sleep 1000 & echo up; exec sleep 1001").service("web");
    let crash = async |runs: u32| {
        let service = sandbox.command("web").await.unwrap();
        let pid = service.info().await.unwrap().pid;
        service.signal(9).await.unwrap();
        until_printed(&service, 3 * u64::from(runs)).await;
        eventually(runs - 1, async || service.info().await.unwrap().restarts).await;
        assert_ne!(service.info().await.unwrap().pid, pid);
        // Nothing is left of the run before.
        eventually("1000 1001".into(), async || sleepers(&sandbox).await).await;
    };
    until_printed(&sandbox.start(web()).await.unwrap(), 3).await;
    assert_fails(sandbox.start(web()).await, ErrorReason::NameTaken, "web");
    crash(2).await;
    let snapshot = sandbox.snap().await;

    let killed = sandbox.command("web").await.unwrap().kill().await.unwrap();
    assert_eq!((killed.result.unwrap().reason(), &*sleepers(&sandbox).await), (EndReason::Killed, ""));
    sandbox.start(CommandOptions::new(["sleep", "1002"]).service("web")).await.unwrap();
    sandbox.rollback(&snapshot).await.unwrap();
    crash(3).await;
}

mod full {
    use super::*;

    #[tokio::test]
    async fn a_hundred_and_fifty_commands_run_at_once_on_one_connection() {
        let sandbox = TestBox::new().await;
        // None can end before all have started.
        let start = |number| CommandOptions::shell(format!("read word; echo $word {number}")).open_stdin();
        let all = join_all((0..150).map(|number| sandbox.stream(start(number).timeout(TIME_LIMIT)))).await;
        assert_eq!(sandbox.running_commands().await.unwrap().len(), 150);
        join_all(all.into_iter().enumerate().map(async |(number, started)| {
            let (command, events) = started.unwrap();
            command.write_input(format!("in-{number}\n")).await.unwrap();
            assert_eq!(events.collect().await.unwrap().stdout.text(), format!("in-{number} {number}\n"));
        }))
        .await;
    }

    #[tokio::test]
    async fn seq_100000_gives_exactly_588895_bytes_fifty_times_in_a_row() {
        let sandbox = TestBox::new().await;
        let expected = numbers(100_000);
        for round in 0..50 {
            let result = sandbox.run(CommandOptions::new(["seq", "100000"])).await.unwrap();
            assert_eq!((result.stdout.bytes.len(), result.exit_code()), (588_895, 0), "round {round}");
            assert!(result.stdout.bytes == expected.as_bytes(), "round {round}");
        }
    }

    #[tokio::test]
    async fn fifty_mib_go_through_standard_input_into_sha256sum() {
        let sandbox = TestBox::new().await;
        let input = random_bytes(3, 50 << 20);
        let expected = format!("{}  -\n", sha256(&input));
        let result = sandbox.run(bash("sha256sum").stdin(input)).await.unwrap();
        assert_eq!((&*result.stdout.text(), result.command.stdin_bytes), (&*expected, 50 << 20));
    }
}
