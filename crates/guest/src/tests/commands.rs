use sandtree_proto::v1::TerminalSize;

use super::*;

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| !stat.contains(") Z "))
}

fn on_terminal(exec: wire::Exec) -> Work {
    Work::Exec(wire::Exec { terminal: Some(TerminalSize { rows: 30, columns: 100 }), ..exec })
}

#[test]
fn the_exit_comes_after_all_the_output() {
    let mut guest = Guest::new();
    for _ in 0..50 {
        let ended = guest.run("", shell("seq 100000; echo oops >&2; exit 3"));
        assert_eq!((ended.stdout.len(), &ended.stderr[..], ended.exit().code), (588_895, &b"oops\n"[..], 3));
    }
    assert_eq!(guest.run("", shell("kill -40 $$")).exit().signal, 40);
}

#[test]
fn no_input_means_end_of_file() {
    assert_eq!(Guest::new().script("user", "cat; cat /dev/stdin; echo done"), "done\n");
}

#[test]
fn a_large_input_arrives_whole() {
    let (mut guest, data) = (Guest::new(), noise(50 << 20));
    let path = guest.home.join("data");
    fs::write(&path, &data).unwrap();
    let compare = wire::Exec { open_input: true, ..exec(&["cmp", "/dev/stdin", path.to_str().unwrap()]) };
    let task = guest.start("user", Work::Exec(compare));
    for (index, chunk) in data.chunks(1 << 20).enumerate() {
        guest.write(task, index << 20, chunk, index == 49);
    }
    assert_eq!(guest.finish(task).exit().code, 0);
}

#[test]
fn unread_input_holds_the_writer_back_until_the_command_ends() {
    let mut guest = Guest::new();
    let task = guest.start("", Work::Exec(wire::Exec { open_input: true, ..exec(&["sleep", "100"]) }));
    guest.write(task, 0, &noise(1 << 20), false);
    let more = wire::Write { task, offset: 1 << 20, data: noise(1 << 20).into(), close: false };
    let waiting = guest.send(Some(Ask::Write(more)));
    guest.call(Ask::Kill(wire::Kill { task }));
    assert_eq!(reason(guest.receive(waiting)), Reason::InputClosed);
    let exit = guest.finish(task).exit();
    assert_eq!((exit.killed, exit.signal), (true, libc::SIGKILL));
}

#[test]
fn unread_output_holds_the_command_back() {
    let mut guest = Guest::new();
    let task = guest.start("", Work::Exec(exec(&["yes"])));
    for _ in 0..20 {
        guest.script("", "true");
    }
    guest.call(Ask::Kill(wire::Kill { task }));
    assert!(guest.finish(task).stdout.len() < 2 << 20);
}

#[test]
fn many_commands_run_at_once() {
    let mut guest = Guest::new();
    let cat = Work::Exec(wire::Exec { open_input: true, ..exec(&["cat"]) });
    let tasks: Vec<_> = (0..150).map(|_| guest.start("user", cat.clone())).collect();
    for task in tasks {
        guest.write(task, 0, &task.to_be_bytes(), true);
        assert_eq!(guest.finish(task).stdout, task.to_be_bytes());
    }
}

#[test]
fn a_background_child_outlives_the_release_and_may_keep_printing() {
    let mut guest = Guest::new();
    let script = "(until [ -e go ]; do sleep 0.01; done; seq 200000 && touch printed) &";
    let task = guest.start("", Work::Exec(wire::Exec { cwd: guest.home.to_str().unwrap().into(), ..shell(script) }));
    assert_eq!(guest.finish(task).exit().code, 0);
    guest.release(task);
    fs::write(guest.home.join("go"), "").unwrap();
    eventually(|| guest.home.join("printed").exists());
}

#[test]
fn kill_reaches_what_an_ended_command_left_and_release_kills_a_running_one() {
    let mut guest = Guest::new();
    let task = guest.start("", Work::Exec(shell("sleep 100 & echo $!")));
    let pid = String::from_utf8(guest.finish(task).stdout).unwrap();
    assert!(is_alive(&pid));
    guest.call(Ask::Kill(wire::Kill { task }));
    eventually(|| !is_alive(&pid));

    let task = guest.start("", Work::Exec(shell("echo $$; exec sleep 100")));
    let pid = guest.expect(task, &mut 0, "\n");
    guest.release(task);
    eventually(|| !is_alive(&pid));
}

#[test]
fn a_command_starts_clean_and_as_its_user() {
    let mut guest = Guest::new();
    let script = "id -u; id -G; echo $HOME $USER >/dev/stdout; ls /proc/$$/fd; [ $(cut -d' ' -f6 /proc/$$/stat) = $$ ]";
    assert_eq!(guest.script("user", script), format!("{UID}\n{UID} {TEAM}\n/home/user user\n0\n1\n2\n"));
    assert_eq!(guest.script("41999:team", "id -u; id -G"), format!("41999\n{TEAM}\n"));
    let status = guest.run("user", exec(&["grep", "-E", "^(SigBlk|CapEff)", "/proc/self/status"])).stdout;
    assert_eq!(String::from_utf8(status).unwrap(), "SigBlk:\t0000000000000000\nCapEff:\t0000000000000000\n");
    assert_eq!(guest.run("", shell("kill -PIPE $$")).exit().signal, libc::SIGPIPE);
}

#[test]
fn a_failure_to_start_keeps_its_kind_and_names_the_cause() {
    let mut guest = Guest::new();
    guest
        .script("", "echo hi >plain; echo hi >junk; echo '#!/nowhere' >orphan; chmod +x junk orphan; mkdir -m700 shut");
    let home = guest.home.to_str().unwrap().to_owned();
    let here =
        |program| wire::Exec { cwd: home.clone(), env: [("PATH".into(), "shut:.".into())].into(), ..exec(&[program]) };
    let cases = [
        ("user", here("true"), Reason::ProgramNotFound, "true"),
        ("user", here("./absent"), Reason::ProgramNotFound, "./absent"),
        ("user", here("plain"), Reason::ProgramNotExecutable, "plain"),
        ("user", here("junk"), Reason::ProgramNotExecutable, "junk"),
        ("user", here("orphan"), Reason::ProgramNotExecutable, "interpreter"),
        ("nobody", here("true"), Reason::UserNotFound, "nobody"),
        ("4294967295", here("true"), Reason::UserNotFound, "4294967295"),
        ("user:none", here("true"), Reason::UserNotFound, "none"),
        ("user", wire::Exec { cwd: format!("{home}/shut"), ..exec(&["true"]) }, Reason::BadWorkingFolder, "shut"),
        ("user", exec(&[]), Reason::InvalidArgument, "program"),
        ("user", exec(&["true", "\0"]), Reason::InvalidArgument, "NUL"),
        ("user", exec(&["true", &"x".repeat(1 << 20)]), Reason::InvalidArgument, "too long"),
    ];
    for (task, (user, exec, expected, word)) in (100..).zip(cases) {
        let answer = guest.call(start(task, user, Work::Exec(exec.clone())));
        assert_eq!(answer, guest.call(start(task, user, Work::Exec(exec))));
        assert!(format!("{answer:?}").contains(word), "{answer:?}");
        assert_eq!(reason(answer), expected, "{word}");
    }
}

#[test]
fn a_pipe_in_place_of_passwd_hangs_nothing() {
    let mut guest = Guest::new();
    guest.script("root", "rm ../passwd; mkfifo ../passwd");
    assert_eq!(guest.script("root", "id -u"), "0\n");
}

#[test]
fn a_signal_is_sent_once_for_each_nonce() {
    let mut guest = Guest::new();
    // No `sleep`: dash can lose a signal while it starts a program.
    let script = "trap 'echo got' USR1; echo ready; while :; do :; done";
    let (task, mut offset) = (guest.start("", Work::Exec(shell(script))), 0);
    guest.expect(task, &mut offset, "ready\n");
    guest.call(Ask::Signal(wire::Signal { task, signal: libc::SIGUSR1, nonce: 1 }));
    guest.expect(task, &mut offset, "got\n");
    guest.call(Ask::Signal(wire::Signal { task, signal: libc::SIGKILL, nonce: 1 }));
    guest.call(Ask::Signal(wire::Signal { task, signal: libc::SIGTERM, nonce: 2 }));
    assert_eq!(guest.finish_from(task, offset).exit().signal, libc::SIGTERM);
}

#[test]
fn a_terminal_is_the_users_own_and_can_be_resized_and_closed() {
    let mut guest = Guest::new();
    let script = "stty -echo; stty size </dev/tty >$(tty); read line; stty size; cat; echo $TERM >&2";
    let (task, mut offset) = (guest.start("user", on_terminal(shell(script))), 0);
    guest.expect(task, &mut offset, "30 100\r\n");
    guest.call(Ask::Resize(wire::Resize { task, size: Some(TerminalSize { rows: 5, columns: 6 }) }));
    guest.write(task, 0, b"\nhalf a line", true);
    assert_eq!(guest.finish_from(task, offset).stdout, b"5 6\r\nhalf a linexterm-256color\r\n");
}

#[test]
fn a_terminal_loses_no_output_at_the_end() {
    let mut guest = Guest::new();
    for _ in 0..20 {
        let task = guest.start("user", on_terminal(exec(&["seq", "10000"])));
        assert_eq!(guest.finish(task).stdout.len(), 58_894);
    }
}

#[test]
fn a_signal_on_a_terminal_goes_to_the_foreground() {
    let mut guest = Guest::new();
    let script = "set -m; sh -c 'echo ready; exec sleep 100' || echo survived $?";
    let (task, mut offset) = (guest.start("user", on_terminal(shell(script))), 0);
    guest.expect(task, &mut offset, "ready");
    guest.call(Ask::Signal(wire::Signal { task, signal: libc::SIGTERM, nonce: 1 }));
    guest.expect(task, &mut offset, "survived 143");
}

#[test]
fn a_service_restarts_without_its_leftovers_until_it_is_killed() {
    let mut guest = Guest::new();
    let service = wire::Exec { restart: true, ..shell("sleep 100 & echo $!") };
    let (task, mut offset) = (guest.start("", Work::Exec(service)), 0);
    let first = guest.expect(task, &mut offset, "\n");
    eventually(|| guest.poll(task, offset, 0).restarts >= 2);
    eventually(|| !is_alive(first.lines().next().unwrap()));
    guest.call(Ask::Kill(wire::Kill { task }));
    let ended = guest.finish_from(task, offset);
    assert!(ended.exit().killed);
}
