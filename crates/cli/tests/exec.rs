//! `sandtree exec` as a process: its exit codes, signals, pipes and terminal, against scripted answers.
#![allow(clippy::unwrap_used)]

#[path = "../../client/tests/scripted/mod.rs"]
mod scripted;

use std::{
    fs::File,
    io::{Read, Write},
    process::{Child, Command, Output, Stdio},
    sync::{Arc, Mutex},
};

use futures::{Stream, StreamExt, stream};
use nix::{
    pty::{Winsize, openpty},
    sys::{
        signal::{Signal, kill},
        termios::{LocalFlags, tcgetattr},
    },
    unistd::Pid,
};
use sandtree_client::proto::{self, run_command_response::Event, *};
use scripted::{Script, Server, command, failure, stdout, wait_until};
use tonic::{Code, Status};

/// The calls that a server has had, in words.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<String>>>);

impl Calls {
    fn has(&self, call: &str) -> bool {
        self.0.lock().unwrap().iter().any(|seen| seen == call)
    }

    fn note<Q, A: Default>(&self, describe: fn(Q) -> String) -> impl Fn(Q) -> Result<A, Status> + use<Q, A> {
        let calls = self.clone();
        move |request| {
            calls.0.lock().unwrap().push(describe(request));
            Ok(A::default())
        }
    }
}

/// Every command starts, and then has these events.
fn serve<S>(events: impl Fn() -> S + Send + Sync + 'static) -> (Server, Calls)
where
    S: Stream<Item = Result<Event, Status>> + Send + 'static,
{
    let calls = Calls::default();
    let (kill, input) = (calls.note::<_, ()>(|_: KillCommandRequest| "kill".into()), calls.clone());
    let script = Script::default()
        .stream("RunCommand", move |request: RunCommandRequest| {
            assert!(request.lossless && request.spec.unwrap().timeout == Some(Default::default()));
            let events = stream::iter([Ok(Event::Started(command(None)))]).chain(events());
            events.map(|event| Ok(RunCommandResponse { event: Some(event?) }))
        })
        .unary("KillCommand", move |request| {
            kill(request).map(|()| KillCommandResponse { command: Some(command(None)) })
        })
        .unary(
            "SignalCommand",
            calls.note::<_, ()>(|request: SignalCommandRequest| format!("signal {}", request.signal)),
        )
        .unary(
            "ResizeTerminal",
            calls.note::<_, ()>(|request: ResizeTerminalRequest| format!("rows {}", request.size.unwrap().rows)),
        )
        .unary("WriteInput", move |request: WriteInputRequest| {
            let call = if request.close { "close".into() } else { format!("input {}", request.data.escape_ascii()) };
            input.0.lock().unwrap().push(call);
            Ok(WriteInputResponse { next_offset: request.offset() + request.data.len() as u64 })
        });
    (script.serve(), calls)
}

fn exec(server: &Server, flags: &[&str]) -> Command {
    let mut exec = Command::new(env!("CARGO_BIN_EXE_sandtree"));
    exec.env("SANDTREE_URL", server.url()).env("SANDTREE_TOKEN", "token");
    exec.args(["exec", "sb-1"]).args(flags).args(["--", "program"]);
    exec.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    exec
}

fn finish(mut child: Child) -> (i32, String) {
    wait_until("exec exits", || child.try_wait().unwrap().is_some());
    let Output { status, stderr, .. } = child.wait_with_output().unwrap();
    (status.code().unwrap(), String::from_utf8(stderr).unwrap())
}

fn ended(reason: EndReason, exit_code: i32) -> Result<Event, Status> {
    Ok(Event::Ended(command(Some(proto::CommandResult { reason: reason.into(), exit_code, ..Default::default() }))))
}

fn endless_output() -> impl Stream<Item = Result<Event, Status>> {
    stream::iter(0..).map(|chunk: u64| Ok(Event::Output(stdout(chunk << 16, vec![b'y'; 1 << 16]))))
}

fn send(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
}

#[test]
fn each_ending_has_its_exit_code_and_its_words() {
    for (last, code, words) in [
        (ended(EndReason::Exited, 7), 7, ""),
        (ended(EndReason::TimedOut, 137), 124, "timed out"),
        (ended(EndReason::OutOfMemory, 137), 137, "out of memory"),
        (Err(failure(Code::Aborted, "EPOCH_ENDED")), 125, "rolled back"),
        (Err(failure(Code::NotFound, "PROGRAM_NOT_FOUND")), 127, "program_not_found"),
        (Err(failure(Code::FailedPrecondition, "PROGRAM_NOT_EXECUTABLE")), 126, "program_not_executable"),
        (Err(Status::internal("\x1b[2J")), 125, "\\u{1b}[2J"),
    ] {
        let (server, _) = serve(move || stream::iter([last.clone()]));
        let (found, stderr) = finish(exec(&server, &[]).spawn().unwrap());
        assert!(found == code && stderr.contains(words) && stderr.is_empty() == words.is_empty(), "{found}: {stderr}");
    }
}

#[test]
fn reading_output_that_lost_its_middle_fails_after_printing_the_rest() {
    let after_gap = |offset| proto::Output { dropped_bytes: 7, ..stdout(offset, "z") };
    for (outputs, code, text) in [(vec![stdout(0, "a"), after_gap(8)], 1, "az"), (vec![after_gap(7)], 0, "z")] {
        let server = Script::default()
            .unary("GetCommand", |_: GetCommandRequest| Ok(GetCommandResponse { command: Some(command(None)) }))
            .stream("ReadOutput", move |_: ReadOutputRequest| {
                let events = outputs.clone().into_iter().map(read_output_response::Event::Output);
                stream::iter(events.map(|event| Ok(ReadOutputResponse { event: Some(event) })))
            })
            .serve();
        let mut read = Command::new(env!("CARGO_BIN_EXE_sandtree"));
        read.env("SANDTREE_URL", server.url()).env("SANDTREE_TOKEN", "token");
        let ran = read.args(["commands", "output", "sb-1", "c1"]).output().unwrap();
        assert_eq!((ran.status.code(), &ran.stdout[..]), (Some(code), text.as_bytes()), "{ran:?}");
    }
}

#[test]
fn a_usage_error_and_a_missing_daemon_are_our_failures() {
    let (mut server, _) = serve(stream::pending);
    assert_eq!(finish(exec(&server, &["--timeout", "soon"]).spawn().unwrap()).0, 125);
    server.stop();
    let (code, stderr) = finish(exec(&server, &[]).spawn().unwrap());
    assert!(code == 125 && stderr.contains("`sandtree up`"), "{code}: {stderr}");
}

#[test]
fn it_returns_when_the_command_ends_though_its_input_is_open() {
    let (server, _) = serve(|| stream::iter([ended(EndReason::Exited, 3)]));
    assert_eq!(finish(exec(&server, &["-i"]).stdin(Stdio::piped()).spawn().unwrap()).0, 3);
}

#[test]
fn input_that_cannot_be_read_kills_the_command_and_is_not_passed_off_as_its_end() {
    let (server, calls) = serve(stream::pending);
    let folder = tempfile::tempdir().unwrap();
    let (code, stderr) = finish(exec(&server, &["-i"]).stdin(File::open(&folder).unwrap()).spawn().unwrap());
    assert!(code == 125 && calls.has("kill") && !calls.has("close"), "{code}: {stderr}");
}

#[test]
fn a_signal_ends_the_command_even_while_nobody_reads_our_output() {
    for (signal, number) in [(Signal::SIGINT, 2), (Signal::SIGTERM, 15)] {
        let (server, calls) = serve(endless_output);
        let mut child = exec(&server, &[]).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        send(&child, signal);
        assert_eq!(finish(child), (128 + number, String::new()));
        assert!(calls.has(&format!("signal {number}")) && calls.has("kill"));
    }
}

#[test]
fn a_closed_output_ends_the_command_quietly() {
    let (server, calls) = serve(endless_output);
    let mut child = exec(&server, &[]).spawn().unwrap();
    drop(child.stdout.take());
    assert_eq!(finish(child), (141, String::new()));
    assert!(calls.has("kill"));
}

#[test]
fn a_terminal_is_raw_during_the_session_and_restored_however_it_ends() {
    for by_escape in [true, false] {
        let (server, calls) = serve(stream::pending);
        let terminal = openpty(&Winsize { ws_row: 33, ws_col: 99, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let (mut keyboard, line) = (File::from(terminal.master), terminal.slave);
        let before = tcgetattr(&line).unwrap();
        let child = exec(&server, &["-it"]).stdin(line.try_clone().unwrap()).spawn().unwrap();
        wait_until("its size is sent", || calls.has("rows 33"));
        assert!(!tcgetattr(&line).unwrap().local_flags.intersects(LocalFlags::ICANON | LocalFlags::ECHO));
        keyboard.write_all(b"\x03").unwrap();
        wait_until("Ctrl-C arrives as a key", || calls.has("input \\x03"));

        assert!(Command::new("stty").args(["rows", "44"]).stdin(line.try_clone().unwrap()).status().unwrap().success());
        send(&child, Signal::SIGWINCH);
        wait_until("its new size is sent", || calls.has("rows 44"));

        if by_escape {
            keyboard.write_all(b"\r~.").unwrap()
        } else {
            send(&child, Signal::SIGTERM)
        }
        assert_eq!(finish(child).0, if by_escape { 129 } else { 143 });
        assert!(calls.has("kill") && tcgetattr(&line).unwrap() == before);
    }
}
