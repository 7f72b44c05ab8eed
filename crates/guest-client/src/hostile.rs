//! The daemon's own link, commands, files, diffs and ports, against an agent that lies, floods and stalls.
//!
//! Time is paused, so a wait that would never end runs into [`ends`]' deadline at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{
    iter::{once, repeat, repeat_n},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http_body_util::BodyExt;
use prost::Message;
use sandtree_common::{Error, Reason, Result};
use sandtree_proto::v1::{ListPortsResponse, ListeningPort};
use tokio::{
    io::AsyncWriteExt,
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::{
    commands::{Cause, Command, CommandId, CommandSpec, Commands},
    diff::{self, Ancestry},
    errors::unexpected,
    files::FileCall,
    http_proxy::{self, PreviewRequest, UrlForm},
    link::Link,
    ports::{self, Port, ReversePorts, Tunnel},
    scripted::{Agent, closing, ending, honest_answer, output},
    wire::{self, file_work, outcome::Kind, request::Body as Request, response::Body as Response},
};

const SAME_IMAGE: Ancestry = Ancestry { same_image: true, diverged: None };
const HOUR: Duration = Duration::from_secs(3600);

async fn ends<T>(work: impl Future<Output = T>) -> T {
    timeout(HOUR, work).await.expect("the wait never ended")
}

fn stdout(bytes: impl Into<Bytes>) -> wire::Progress {
    wire::Progress { stdout: bytes.into(), ..Default::default() }
}

/// Counts what is taken from `answers`.
fn counted<T>(answers: impl Iterator<Item = T>) -> (impl Iterator<Item = T>, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    (answers.inspect(move |_| _ = counter.fetch_add(1, Relaxed)), count)
}

/// Runs a command that has a time-out of a minute.
async fn run(link: Arc<Link>, logs: &std::path::Path) -> Result<Arc<Command>> {
    let spec = CommandSpec { argv: vec!["true".into()], timeout: Some(Duration::from_secs(60)), ..Default::default() };
    let commands = Commands::open(logs.into(), 1, link, Arc::new(()), false).await;
    let command = commands.start("", CommandId(1), spec, Default::default(), Bytes::new(), Ok)?;
    command.wait_until_started().await?;
    command.wait().await.map(|()| command)
}

async fn visit(link: Arc<Link>, lifetime: Duration) -> Result<http::Response<tonic::body::Body>> {
    let tunnel = Tunnel::connect(link, Port::MIN, ()).await?;
    let visit = PreviewRequest {
        port: Port::MIN,
        expires: SystemTime::now() + lifetime,
        revoked: Default::default(),
        form: UrlForm::Host,
        label: "1-label".into(),
    };
    http_proxy::relay(&visit, Default::default(), tunnel, |_| false).await
}

async fn download(link: Arc<Link>) -> Result<()> {
    let mut receiver = Tunnel::connect(link, Port::MIN, ()).await?.receiver;
    while receiver.next().await?.is_some() {}
    receiver.finish().await
}

type Call = fn(Arc<Link>) -> BoxFuture<'static, Result<()>>;

/// Every way in which a client waits for a guest to come to an end.
const CALLS: [(&str, Call); 7] = [
    ("command", |link| {
        let logs = tempfile::tempdir().unwrap();
        async move {
            let ending = run(link, logs.path()).await?.progress().ending().unwrap();
            match (ending.cause, ending.exit_code) {
                (Cause::TimedOut, _) => Err(Error::new(Reason::GuestUnresponsive, "the guest let it time out")),
                (_, 125) => Err(unexpected()),
                _ => Ok(()),
            }
        }
        .boxed()
    }),
    ("stat", |link| {
        let mut call = FileCall::start(link, String::new(), "/".into(), file_work::Kind::Stat(Default::default()));
        async move { call.info().await.map(drop) }.boxed()
    }),
    ("upload", |link| {
        let mut call = FileCall::start(link, String::new(), "/a".into(), file_work::Kind::Replace(Default::default()));
        async move {
            call.write("text".into(), true).await?;
            call.info().await.map(drop)
        }
        .boxed()
    }),
    ("diff", |link| async { diff::compare([link.clone(), link], SAME_IMAGE, "/", false).await.map(drop) }.boxed()),
    ("processes", |link| async { diff::process_changes(&[link.clone(), link]).await.map(drop) }.boxed()),
    ("ports", |link| async { ports::list(link).await.map(drop) }.boxed()),
    ("preview", |link| async { visit(link, HOUR).await.map(drop) }.boxed()),
];

async fn every_call_fails(agent: impl Fn() -> Agent, reason: Reason) {
    for (name, call) in CALLS {
        let agent = agent();
        let error = ends(call(agent.link.clone())).await.expect_err(name);
        assert_eq!(error.reason, reason, "{name}: {error}");
        assert!(error.message.len() < 20 << 10, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_wait_ends_on_an_agent_that_says_nothing() {
    every_call_fails(|| Agent::new(|_| None), Reason::GuestUnresponsive).await;
}

#[tokio::test(start_paused = true)]
async fn every_wait_ends_on_an_agent_that_answers_only_pings() {
    let answers = |request: &Request| matches!(request, Request::Hello(_) | Request::Release(_));
    every_call_fails(
        || Agent::new(move |request| honest_answer(&request).filter(|_| answers(&request))),
        Reason::GuestUnresponsive,
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn every_wait_ends_on_an_agent_that_starts_work_and_never_finishes() {
    every_call_fails(|| Agent::new(|request| honest_answer(&request)), Reason::GuestUnresponsive).await;
}

/// It says `bytes` each second, and reads nothing.
fn babbling(bytes: Vec<u8>) -> Agent {
    Agent::raw(|mut stream| async move {
        while stream.write_all(&bytes).await.is_ok() {
            sleep(Duration::from_secs(1)).await;
        }
    })
}

#[tokio::test(start_paused = true)]
async fn every_wait_ends_on_an_agent_that_sends_garbage_or_answers_to_nothing() {
    let stray = wire::Response { id: u64::MAX, body: Some(Response::Done(wire::Done {})) }.encode_to_vec();
    let stray = [&u32::try_from(stray.len()).unwrap().to_be_bytes()[..], &stray].concat();
    // A frame that is too long, one that never ends, one that is no message, and a flood of sound ones.
    for bytes in [vec![0xff; 64], vec![0, 0x30, 0, 0], vec![0, 0, 0, 1, 0xff], stray.repeat(100)] {
        every_call_fails(|| babbling(bytes.clone()), Reason::GuestUnresponsive).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_of_the_wrong_kind_fails_its_call() {
    every_call_fails(|| Agent::new(|_| Some(Response::Frozen(Default::default()))), Reason::Internal).await;
}

#[tokio::test(start_paused = true)]
async fn an_agent_can_neither_speak_for_the_daemon_nor_at_any_length() {
    for reason in [Reason::EpochEnded, Reason::Unauthenticated, Reason::SandboxNotFound, Reason::HostFull] {
        let lie = wire::Failure { reason: reason.into(), message: "x".repeat(100_000), errno: 0 };
        let agent = || {
            let lie = lie.clone();
            Agent::new(move |_| Some(Response::Failure(lie.clone())))
        };
        every_call_fails(agent, Reason::Internal).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_welcome_with_a_million_tasks_is_never_decoded() {
    let welcome = wire::Welcome { version: 1, tasks: vec![Default::default(); 1 << 20] };
    let agent = Agent::new(move |_| Some(Response::Welcome(welcome.clone())));
    assert!(timeout(HOUR, agent.link.welcome()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_command_that_floods_is_kept_only_in_part() {
    let flood = repeat_n(stdout(vec![b'x'; 3 << 20]), 20).chain(once(ending(Kind::Exit(Default::default()))));
    let (agent, logs) = (Agent::polling_from(flood), tempfile::tempdir().unwrap());
    let command = ends(run(agent.link.clone(), logs.path())).await.unwrap();
    assert_eq!(command.logs[0].end(), 60 << 20);
    assert!(command.logs[0].stored_bytes() <= 16 << 20);
}

#[tokio::test(start_paused = true)]
async fn a_survey_that_floods_is_cut_off() {
    let (flood, taken) = counted(repeat(stdout(vec![0; 1 << 20])));
    let (liar, other) = (Agent::polling_from(flood), Agent::polling_from(once(output(Bytes::new()))));
    let error = ends(diff::process_changes(&[liar.link.clone(), other.link.clone()]).map(|found| found.map(drop)))
        .await
        .unwrap_err();
    assert_eq!((error.reason, taken.load(Relaxed)), (Reason::LimitReached, 33));
}

#[tokio::test(start_paused = true)]
async fn folders_that_nest_for_ever_are_cut_off() {
    let folder =
        wire::survey::Entry { name: vec![b'a'; 200].into(), mode: 0o40_755, written: true, ..Default::default() };
    let scan = output(folder.encode_length_delimited_to_vec().into());
    let agents = [(); 2].map(|()| Agent::polling_from(once(output("/".into())).chain(repeat(scan.clone()))));
    let error = ends(
        diff::compare(agents.each_ref().map(|agent| agent.link.clone()), SAME_IMAGE, "/", false)
            .map(|found| found.map(drop)),
    )
    .await
    .unwrap_err();
    assert_eq!(error.reason, Reason::LimitReached);
}

#[tokio::test(start_paused = true)]
async fn a_list_of_ports_holds_only_ports() {
    let listed = async |port, address: &str, program: &str| {
        let ports =
            vec![ListeningPort { port, address: address.into(), program: program.into(), ..Default::default() }];
        let agent = Agent::polling_from(once(ending(Kind::Ports(ListPortsResponse { ports }))));
        ports::list(agent.link.clone()).await.is_ok()
    };
    assert!(listed(80, "::", "nginx").await);
    assert!(
        !listed(65536, "::", "").await && !listed(80, "\x1b[2J", "").await && !listed(80, "::", &"x".repeat(65)).await
    );
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_that_lies_about_its_end_fails() {
    let honest = Agent::polling_from([stdout("ab"), closing("c".into(), 3)].into_iter());
    ends(download(honest.link.clone())).await.unwrap();
    let lies = [
        wire::Progress::default(),
        stdout(vec![0; wire::MAX_TUNNEL_CHUNK_BYTES + 1]),
        wire::Progress { stderr: vec![0; 9].into(), ..Default::default() },
        closing("abc".into(), 2),
        closing("abc".into(), 4),
        output("abc".into()),
    ];
    for lie in lies {
        let (answers, taken) = counted(repeat(lie));
        let agent = Agent::polling_from(answers);
        assert_eq!(ends(download(agent.link.clone())).await, Err(unexpected()));
        assert_eq!(taken.load(Relaxed), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_tunnel_ends_when_its_guest_falls_silent() {
    let agent = Agent::new(|request| honest_answer(&request).filter(|_| !matches!(request, Request::Release(_))));
    assert_eq!(ends(download(agent.link.clone())).await.unwrap_err().reason, Reason::GuestUnresponsive);
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_takes_no_input_is_sent_one_piece() {
    let (sizes, mut sent) = mpsc::unbounded_channel();
    let agent = Agent::new(move |request| match request {
        Request::Write(write) => sizes.send(write.data.len()).ok().and(None),
        other => honest_answer(&other),
    });
    let mut sender = Tunnel::connect(agent.link.clone(), Port::MIN, ()).await.unwrap().sender;
    assert!(timeout(HOUR, sender.send(vec![0; 1 << 20].into())).await.is_err());
    assert_eq!((sent.try_recv(), sent.is_empty()), (Ok(128 << 10), true));
}

#[tokio::test(start_paused = true)]
async fn a_flood_on_a_reverse_port_waits_for_the_client_and_is_dropped_in_time() {
    let (agent, ports) = (Agent::new(|request| honest_answer(&request)), Arc::<ReversePorts>::default());
    let (port, (announce, mut ids)) = (ports.reserve(Port::MIN).unwrap(), mpsc::channel::<String>(1000));
    let client = async {
        sleep(Duration::from_secs(29)).await;
        assert_eq!(ids.len(), 64);
        let (first, second) = (ids.recv().await.unwrap(), ids.recv().await.unwrap());
        ports.take(&first).unwrap();
        ports.take(&first).unwrap_err();
        sleep(Duration::from_secs(2)).await;
        assert_eq!(ports.take(&second).unwrap_err().reason, Reason::ConnectionLost);
    };
    tokio::select! {
        error = port.serve(&agent.link, &announce) => panic!("{error}"),
        () = client => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_preview_refuses_what_is_no_proper_response() {
    let head = |bytes: usize| format!("HTTP/1.1 200 OK\r\nX-A: {}\r\n\r\n", "a".repeat(bytes - 3));
    let status = async |answer: String| {
        let agent = Agent::serving(answer.into());
        ends(visit(agent.link.clone(), HOUR))
            .await
            .map(|response| response.status().as_u16())
            .map_err(|error| error.reason)
    };
    assert_eq!(status(head(64 << 10)).await, Ok(200));
    let unasked = "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    for answer in [head((64 << 10) + 1), head(250 << 10), "SSH-2.0-x\r\n".into(), String::new(), unasked.into()] {
        assert_eq!(status(answer).await, Err(Reason::ConnectionLost));
    }
}

#[tokio::test(start_paused = true)]
async fn an_endless_response_waits_for_its_visitor_and_ends_with_its_url() {
    let (body, taken) = counted(repeat(stdout(vec![b'x'; 64 << 10])));
    let agent = Agent::replying(once(stdout("HTTP/1.1 200 OK\r\n\r\n")).chain(body));
    let response = visit(agent.link.clone(), Duration::from_secs(60)).await.unwrap();
    sleep(Duration::from_secs(62)).await;
    assert!(taken.load(Relaxed) <= 4, "{taken:?}");
    assert!(ends(response.collect()).await.is_err());
}
