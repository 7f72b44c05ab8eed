//! The limits, small enough to go past, and the tests that do.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../../tests/scripted/mod.rs"]
mod scripted;

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use scripted::{Script, Seen, Server, wait_until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{AuditFilter, Client, Config, Error, ReadOptions, Result, proto::*};

pub const MAX_MESSAGE_BYTES: usize = 50_000;
pub const MAX_LIST_ITEMS: usize = 100;
pub const MAX_READ_BYTES: u64 = 1000;
pub const MAX_DOWNLOAD_BYTES: u64 = 2000;
pub const MAX_DIFF_BYTES: usize = 3000;
pub const MAX_PATCH_BYTES: u64 = 4000;
pub const MAX_ENTRIES: usize = 20;
pub const MAX_NAMES_BYTES: usize = 10_000;
pub const MAX_FORWARDED: usize = 3;

fn client(server: &Server) -> Client {
    Client::new(Config::new(server.url(), "token")).unwrap()
}

/// `ask` gets a size, as the text that the script reads it from.
async fn assert_limit<T>(limit: impl TryInto<u64>, ask: impl AsyncFn(&str) -> Result<T>) -> Error {
    let limit = limit.try_into().ok().unwrap();
    ask(&limit.to_string()).await.unwrap();
    ask(&(limit + 1).to_string()).await.err().unwrap()
}

fn times<T: Clone>(item: T, count: &str) -> Vec<T> {
    vec![item; count.parse().unwrap()]
}

/// The first `build` of a longer and longer text that is `length` bytes on the wire.
fn of_length<M: Message>(length: &str, build: impl Fn(String) -> M) -> M {
    let length: usize = length.parse().unwrap();
    (length - 20..).map(|text| build("x".repeat(text))).find(|message| message.encoded_len() == length).unwrap()
}

#[tokio::test]
async fn a_message_past_the_limit_is_refused() {
    let answer = |request: GetSandboxRequest| {
        let build = |id| GetSandboxResponse { sandbox: Some(Sandbox { id, ..Default::default() }) };
        Ok(of_length(&request.sandbox_id, build))
    };
    let server = Script::default().unary("GetSandbox", answer).serve();
    let error = assert_limit(MAX_MESSAGE_BYTES, async |size| client(&server).sandbox(size).info().await).await;
    assert!(error.to_string().contains("too large"), "{error}");
}

#[tokio::test]
async fn a_list_past_the_limit_is_refused() {
    let server = Script::default()
        .unary("ListCommands", |request: ListCommandsRequest| {
            Ok(ListCommandsResponse { commands: times(Command::default(), &request.sandbox_id), ..Default::default() })
        })
        .unary("ListAuditEntries", |request: ListAuditEntriesRequest| {
            let entries = times(AuditEntry::default(), &request.sandbox_id);
            Ok(ListAuditEntriesResponse { entries, ..Default::default() })
        })
        .unary("DiffSnapshots", |request: DiffSnapshotsRequest| {
            Ok(DiffSnapshotsResponse { files: times(FileChange::default(), &request.path), processes: Vec::new() })
        })
        .serve();
    let client = client(&server);
    for error in [
        assert_limit(MAX_LIST_ITEMS, async |size| client.sandbox(size).commands().await).await,
        assert_limit(MAX_LIST_ITEMS, async |size| client.audit(AuditFilter::default().sandbox(size)).await).await,
        assert_limit(MAX_LIST_ITEMS, async |size| client.diff("a", "b", Some(size)).await).await,
    ] {
        assert!(error.to_string().contains("a million"), "{error}");
    }
}

#[tokio::test]
async fn a_read_a_download_a_diff_or_a_patch_past_its_limit_is_refused() {
    let server = Script::default()
        .unary("ReadFile", |request: ReadFileRequest| {
            Ok(ReadFileResponse { data: times(0, &request.file.unwrap().path).into() })
        })
        .unary("GetPatch", |request: GetPatchRequest| Ok(GetPatchResponse { data: times(0, &request.path).into() }))
        .unary("DiffSnapshots", |request: DiffSnapshotsRequest| {
            Ok(of_length(&request.path, |word| DiffSnapshotsResponse {
                processes: vec![ProcessChange { argv: vec![word], ..Default::default() }],
                files: Vec::new(),
            }))
        })
        .serve();
    let (client, drain) = (client(&server), async |chunks: crate::Stream<_>| chunks.try_collect::<Vec<_>>().await);
    let files = client.sandbox("sb-1").files();
    for error in [
        assert_limit(MAX_READ_BYTES, async |size| files.read(size).await).await,
        assert_limit(MAX_DOWNLOAD_BYTES, async |size| {
            drain(files.read_stream(size, ReadOptions::default()).await?).await
        })
        .await,
        assert_limit(MAX_DIFF_BYTES, async |size| client.diff("a", "b", Some(size)).await).await,
        assert_limit(MAX_PATCH_BYTES, async |size| drain(client.patch("a", "b", Some(size)).await?).await).await,
    ] {
        assert!(matches!(error, Error::Refused(_)), "{error:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forwarded_connection_past_the_limit_waits_for_another_to_end() {
    let seen = Seen::default();
    let noted = seen.clone();
    let server = Script::default()
        .duplex("Tunnel", move |requests: tonic::Streaming<TunnelRequest>| {
            let seen = noted.clone();
            stream::unfold(Some(requests), move |requests| {
                let seen = seen.clone();
                async move {
                    let mut requests = requests?;
                    let (word, kind) = match requests.next().await?.ok()?.kind? {
                        tunnel_request::Kind::Open(_) => ("open", tunnel_response::Kind::Opened(Default::default())),
                        tunnel_request::Kind::Data(data) => ("data", tunnel_response::Kind::Data(data)),
                        tunnel_request::Kind::Close(_) => ("close", tunnel_response::Kind::Closed(Default::default())),
                    };
                    seen.add(word);
                    Some((Ok(TunnelResponse { kind: Some(kind) }), (word != "close").then_some(requests)))
                }
            })
        })
        .serve();
    let (sandbox, listener) = (client(&server).sandbox("sb-1"), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (address, mut sockets) = (listener.local_addr().unwrap(), Vec::new());
    for _ in 0..=MAX_FORWARDED {
        sockets.push(TcpStream::connect(address).await.unwrap());
    }
    tokio::spawn(async move { sandbox.forward(listener, 80, drop).await });
    wait_until("the first ones are open", || seen.all().len() >= MAX_FORWARDED);
    // A round trip gives the last one time to get in, if it could.
    sockets[0].write_u8(1).await.unwrap();
    sockets[0].read_u8().await.unwrap();
    sockets[0].shutdown().await.unwrap();
    wait_until("the last one is open", || seen.all().len() == MAX_FORWARDED + 3);
    assert_eq!(seen.all()[MAX_FORWARDED..], ["data", "close", "open"]);
}
