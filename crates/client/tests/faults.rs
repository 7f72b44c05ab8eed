//! What the client does when the daemon, the connection or a local reader fails.
#![allow(clippy::unwrap_used)]

mod scripted;

use std::{
    fs, io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream};
use sandtree_client::{
    Bytes, Client, Code, CodeOptions, CommandOptions, Config, CreateOptions, Error, ErrorReason, Event, Fault,
    ReadOptions, WriteOptions, proto::*,
};
use scripted::{Script, Server, command, failure, stdout, wait_until};
use tokio::time::timeout;
use tokio_util::io::StreamReader;

const DEADLINE: Duration = Duration::from_secs(30);

fn client(server: &Server) -> Client {
    Client::new(Config::new(server.url(), "token")).unwrap()
}

fn answers_get_daemon() -> Script {
    Script::default().unary("GetDaemon", |_: GetDaemonRequest| Ok(GetDaemonResponse::default()))
}

#[tokio::test]
async fn a_daemon_that_never_answered_is_not_waited_for() {
    let mut server = Script::default().serve();
    server.stop();
    let mut config = Config::new(server.url(), "token");
    config.retry_for = Duration::MAX;
    let error = timeout(DEADLINE, Client::new(config).unwrap().daemon()).await.unwrap().unwrap_err();
    assert!(matches!(error, Error::Unreachable { sent: false, .. }), "{error:?}");
    assert!(error.to_string().contains("`sandtree up`"));
}

#[tokio::test]
async fn a_daemon_that_stays_away_is_given_up_on() {
    let mut server = answers_get_daemon().serve();
    let mut config = Config::new(server.url(), "token");
    config.retry_for = Duration::from_millis(200);
    let client = Client::new(config).unwrap();
    client.daemon().await.unwrap();
    server.stop();
    assert_eq!(timeout(DEADLINE, client.daemon()).await.unwrap().unwrap_err().fault(), Fault::Sandtree);
}

#[tokio::test]
async fn a_retry_repeats_its_request_id_and_a_new_call_does_not() {
    let ids = Arc::new(Mutex::new(Vec::new()));
    let seen = ids.clone();
    let server = Script::default()
        .unary("CreateSandbox", move |request: CreateSandboxRequest| {
            let mut seen = seen.lock().unwrap();
            seen.push(request.request_id);
            match seen.len() {
                1 => Err(failure(Code::Unavailable, "SHUTTING_DOWN")),
                _ => Ok(CreateSandboxResponse { sandbox: Some(Default::default()) }),
            }
        })
        .serve();
    for _ in 0..2 {
        client(&server).create(CreateOptions::default()).await.unwrap();
    }
    let ids = ids.lock().unwrap();
    assert!(ids.len() == 3 && ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_signal_whose_answer_was_lost_is_not_sent_again() {
    let count = Arc::new(Mutex::new(0));
    let counted = count.clone();
    let mut server = answers_get_daemon()
        .stream("SignalCommand", move |_: SignalCommandRequest| {
            *counted.lock().unwrap() += 1;
            stream::pending::<Result<SignalCommandResponse, _>>()
        })
        .serve();
    let client = client(&server);
    client.daemon().await.unwrap();
    let signal = tokio::spawn(async move { client.sandbox("sb-1").command_in_epoch(1, "c1").signal(10).await });
    wait_until("the signal arrives", || *count.lock().unwrap() == 1);
    server.stop();
    server.start();
    let error = timeout(DEADLINE, signal).await.unwrap().unwrap().unwrap_err();
    assert!(matches!(error, Error::Unreachable { sent: true, .. }), "{error:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn output_carries_on_from_its_offset_and_epoch_across_a_restart() {
    let mut server = Script::default()
        .stream("RunCommand", |_: RunCommandRequest| {
            use run_command_response::Event;
            let events = [Event::Started(command(None)), Event::Output(stdout(0, "one "))];
            stream::iter(events.map(|event| Ok(RunCommandResponse { event: Some(event) }))).chain(stream::pending())
        })
        .stream("ReadOutput", |request: ReadOutputRequest| {
            use read_output_response::Event;
            assert!(request.lossless && request.command == command(None).r#ref);
            let rest = &"one two"[request.stdout_offset.try_into().unwrap()..];
            let events =
                [Event::Output(stdout(request.stdout_offset, rest)), Event::Ended(command(Some(Default::default())))];
            stream::iter(events.map(|event| Ok(ReadOutputResponse { event: Some(event) })))
        })
        .serve();
    let sandbox = client(&server).sandbox("sb-1");
    let (_, mut events) = sandbox.stream(CommandOptions::new(["count"]).lossless()).await.unwrap();
    assert_eq!(events.next().await.unwrap(), Some(Event::Stdout(stdout(0, "one "))));
    server.stop();
    let rest = tokio::spawn(events.collect());
    // Lets some attempts find nobody there.
    tokio::time::sleep(Duration::from_millis(100)).await;
    server.start();
    assert_eq!(rest.await.unwrap().unwrap().stdout.text(), "two");
}

/// A sandbox in which every command prints `output`, and ends for `reason`.
fn running(output: Output, reason: EndReason) -> (Server, sandtree_client::Sandbox) {
    let script = Script::default().stream("RunCommand", move |_: RunCommandRequest| {
        use run_command_response::Event;
        let ended = command(Some(CommandResult { reason: reason.into(), ..Default::default() }));
        let events = [Event::Started(command(None)), Event::Output(output.clone()), Event::Ended(ended)];
        stream::iter(events.map(|event| Ok(RunCommandResponse { event: Some(event) })))
    });
    let server = script.serve();
    let sandbox = client(&server).sandbox("sb-1");
    (server, sandbox)
}

#[tokio::test]
async fn output_that_was_cut_is_an_error_unless_the_caller_allows_it() {
    let (_server, sandbox) = running(Output { dropped_bytes: 7, ..stdout(7, "end") }, EndReason::Exited);
    let error = sandbox.run(CommandOptions::new(["print"])).await.unwrap_err();
    assert!(matches!(error, Error::OutputCut { exit_code: 0, dropped_bytes: 7, .. }), "{error}");
    let ran = sandbox.run(CommandOptions::new(["print"]).allow_cut()).await.unwrap();
    assert_eq!(ran.stdout.text(), "\n[7 bytes are missing here]\nend");
}

#[tokio::test]
async fn a_commands_time_out_is_an_error_unless_the_caller_chose_it() {
    let (_server, sandbox) = running(stdout(0, "half"), EndReason::TimedOut);
    let error = sandbox.run(CommandOptions::new(["slow"])).await.unwrap_err();
    assert!(matches!(error, Error::TimedOut) && error.fault() == Fault::Workload, "{error}");
    assert!(sandbox.run(CommandOptions::new(["slow"]).timeout(DEADLINE)).await.unwrap().timed_out());
}

#[tokio::test]
async fn a_cells_time_out_is_an_error_unless_the_caller_chose_it() {
    let script = Script::default().stream("RunCode", |_: RunCodeRequest| {
        use run_code_response::Event;
        let end = CellEnd { status: CellStatus::TimedOut.into(), ..Default::default() };
        let events = [Event::Started(CommandRef::default()), Event::Ended(end)];
        stream::iter(events.map(|event| Ok(RunCodeResponse { event: Some(event), offset: 0 })))
    });
    let server = script.serve();
    let sandbox = client(&server).sandbox("sb-1");
    assert!(matches!(sandbox.run_code("slow").await, Err(Error::TimedOut)));
    let ran = sandbox.run_code(CodeOptions::new("slow").timeout(DEADLINE)).await.unwrap();
    assert_eq!(ran.end.status(), CellStatus::TimedOut);
}

#[tokio::test]
async fn errors_keep_their_reason_and_say_whose_fault_they_are() {
    let server = Script::default()
        .unary("GetSandbox", |request: GetSandboxRequest| {
            Err::<GetSandboxResponse, _>(failure(Code::DataLoss, &request.sandbox_id))
        })
        .serve();
    for (name, reason, fault) in [
        ("SANDBOX_NOT_FOUND", ErrorReason::SandboxNotFound, Fault::Caller),
        ("PROGRAM_NOT_FOUND", ErrorReason::ProgramNotFound, Fault::Workload),
        ("NO_SPACE", ErrorReason::NoSpace, Fault::Workload),
        ("HOST_FULL", ErrorReason::HostFull, Fault::Sandtree),
        ("FROM_THE_FUTURE", ErrorReason::Unspecified, Fault::Sandtree),
    ] {
        let error = client(&server).sandbox(name).info().await.unwrap_err();
        assert_eq!((error.reason(), error.fault()), (reason, fault));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_ends_with_its_total_only_if_all_of_it_was_read() {
    let totals = Arc::new(Mutex::new(Vec::new()));
    let seen = totals.clone();
    let server = Script::default()
        .duplex("WriteFile", move |parts: tonic::Streaming<WriteFileRequest>| {
            let seen = seen.clone();
            parts.filter_map(move |part| {
                let total = part.ok().and_then(|part| part.part);
                std::future::ready(match total {
                    Some(write_file_request::Part::TotalBytes(total)) => {
                        seen.lock().unwrap().push(total);
                        Some(Ok(WriteFileResponse { info: Some(Default::default()) }))
                    }
                    _ => None,
                })
            })
        })
        .serve();
    let files = client(&server).sandbox("sb-1").files();
    let broken = StreamReader::new(stream::iter([Ok(Bytes::from("start")), Err(io::Error::other("bad sector"))]));
    let error = files.write_from("f", broken, WriteOptions::default()).await.unwrap_err();
    assert!(matches!(error, Error::Local { .. }), "{error:?}");
    // Spawned, which also shows that the future is `Send`.
    tokio::spawn(async move { files.write("f", vec![0; 5 << 20]).await }).await.unwrap().unwrap();
    assert_eq!(*totals.lock().unwrap(), [5 << 20]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_of_any_length_goes_there_and_back_whole() {
    let stored = Arc::new(Mutex::new(Vec::new()));
    let (written, read) = (stored.clone(), stored.clone());
    let info = || Some(FileInfo { mode: 0o600, ..Default::default() });
    let server = Script::default()
        .duplex("WriteFile", move |parts: tonic::Streaming<WriteFileRequest>| {
            let written = written.clone();
            stream::once(async move {
                *written.lock().unwrap() = parts.map(|part| part.unwrap().part).collect().await;
                Ok(WriteFileResponse { info: info() })
            })
        })
        .unary("StatFile", move |_: StatFileRequest| Ok(StatFileResponse { info: info() }))
        .stream("ReadFile", move |_: ReadFileRequest| {
            stream::iter(read.lock().unwrap().clone().into_iter().filter_map(|part| match part {
                Some(write_file_request::Part::Data(data)) => Some(Ok(ReadFileResponse { data })),
                _ => None,
            }))
        })
        .serve();
    let (files, folder) = (client(&server).sandbox("sb-1").files(), tempfile::tempdir().unwrap());
    let (there, back) = (folder.path().join("there"), folder.path().join("back"));
    for length in [0, 1, (1 << 20) - 1, 1 << 20, (3 << 20) + 1] {
        let content: Vec<u8> = (0..=250).cycle().take(length).collect();
        fs::write(&there, &content).unwrap();
        files.upload_file(&there, "f").await.unwrap();
        files.download_file("f", &back).await.unwrap();
        assert!(fs::read(&back).unwrap() == content, "{length}");
    }
    let error = files.download_file("f", &folder.path().join("missing/f")).await.unwrap_err();
    assert!(matches!(error, Error::Local { .. }), "{error:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_that_fails_leaves_the_old_file_and_nothing_else() {
    let server = Script::default()
        .unary("StatFile", |_: StatFileRequest| Ok(StatFileResponse { info: Some(Default::default()) }))
        .stream("ReadFile", |_: ReadFileRequest| {
            stream::iter([Ok(ReadFileResponse { data: "new".into() }), Err(failure(Code::Aborted, "EPOCH_ENDED"))])
        })
        .serve();
    let folder = tempfile::tempdir().unwrap();
    let local = folder.path().join("f");
    fs::write(&local, "old").unwrap();
    let error = client(&server).sandbox("sb-1").files().download_file("f", &local).await.unwrap_err();
    assert_eq!(error.reason(), ErrorReason::EpochEnded);
    assert_eq!((fs::read(&local).unwrap(), folder.path().read_dir().unwrap().count()), (b"old".into(), 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_that_fails_leaves_no_file() {
    let server = Script::default()
        .stream("ExportSnapshot", |_: ExportSnapshotRequest| {
            stream::iter([Ok(ExportSnapshotResponse { data: "half".into() }), Err(failure(Code::DataLoss, "DAMAGED"))])
        })
        .serve();
    let folder = tempfile::tempdir().unwrap();
    let error = client(&server).export_snapshot("sn-1", &folder.path().join("f")).await.unwrap_err();
    assert_eq!((error.reason(), folder.path().read_dir().unwrap().count()), (ErrorReason::Damaged, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_that_may_have_arrived_is_not_sent_again() {
    let arrived = Arc::new(Mutex::new(0));
    let count = arrived.clone();
    let server = Script::default()
        .duplex("ImportSnapshot", move |parts: tonic::Streaming<ImportSnapshotRequest>| {
            let count = count.clone();
            stream::once(async move {
                parts.count().await;
                *count.lock().unwrap() += 1;
                Err::<ImportSnapshotResponse, _>(failure(Code::Unavailable, "SHUTTING_DOWN"))
            })
        })
        .serve();
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = client(&server).import_snapshot(file.path(), Default::default()).await.unwrap_err();
    assert_eq!((error.code(), *arrived.lock().unwrap()), (Code::Unavailable, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_that_nobody_reads_do_not_block_another() {
    let server = Script::default()
        .stream("ReadFile", |_: ReadFileRequest| stream::repeat(Ok(ReadFileResponse { data: vec![0; 1 << 18].into() })))
        .serve();
    let files = client(&server).sandbox("sb-1").files();
    let mut stalled = Vec::new();
    for _ in 0..20 {
        stalled.push(files.read_stream("endless", ReadOptions::default()).await.unwrap());
    }
    // Reaching the limit shows that this one kept flowing, and that an endless file can't fill our memory.
    let error = timeout(DEADLINE, files.limit_bytes(64 << 20).read("endless")).await.unwrap().unwrap_err();
    assert!(matches!(error, Error::Refused(_)), "{error:?}");
}

/// The gateway and the agent spawn these.
#[allow(dead_code)]
fn futures_are_send(client: Client, path: &std::path::Path) -> impl Send {
    async move {
        let (sandbox, files) = (client.sandbox(""), client.sandbox("").files());
        let _ = (sandbox.run(CommandOptions::shell("")).await, sandbox.delete().await, sandbox.commands().await);
        let _ = (files.upload_folder(path, "").await, files.download_folder("", path).await, files.read("").await);
        let _ = (files.upload_file(path, "").await, files.download_file("", path).await, files.watch("", true).await);
        let _ = (client.import_image(path, "", drop).await, sandbox.command_in_epoch(0, "").wait().await);
        let _ = (client.export_snapshot("", path).await, client.import_snapshot(path, Default::default()).await);
        let _ = (client.diff("", "", None).await, client.patch("", "", None).await, sandbox.undo().await);
        let _ = (client.audit(Default::default()).await, client.events(Default::default()).await);
        let _ = (client.stats(Default::default()).await, client.share_template("", true).await);
    }
}
