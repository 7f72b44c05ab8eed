//! A tunnel ends as a TCP connection does: cleanly only if every byte arrived.
#![allow(clippy::unwrap_used)]

mod scripted;

use std::{future::ready, io::ErrorKind, net::SocketAddr};

use futures::{StreamExt, stream};
use sandtree_client::{
    Client, Code, Config, Error, ErrorReason, Sandbox,
    proto::{
        open_reverse_port_response as reverse,
        tunnel_request::{Kind as Request, open::Target},
        tunnel_response::Kind as Response,
        *,
    },
};
use scripted::{Script, Seen, Server, failure, wait_until};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::mpsc,
    task::JoinHandle,
};

const ECHO: u16 = 7;
const CLOSED: u16 = 8;
const GONE: u16 = 9;

/// A guest that echoes, is rolled back when it reads "undo", and takes "quiet" with no answer. It notes what it gets.
fn guest() -> (Server, Sandbox, Seen<String>) {
    let seen = Seen::default();
    let (noted, opened) = (seen.clone(), Seen::default());
    let server = Script::default()
        .duplex("Tunnel", move |mut requests: tonic::Streaming<TunnelRequest>| {
            let (seen, (sender, receiver)) = (noted.clone(), mpsc::channel(1));
            tokio::spawn(async move {
                while let Ok(Some(TunnelRequest { kind: Some(request) })) = requests.message().await {
                    let response = match request {
                        Request::Open(open) => match open.target.unwrap() {
                            Target::Port(port) if port == u32::from(CLOSED) => {
                                Err((Code::FailedPrecondition, "PORT_CLOSED"))
                            }
                            Target::Port(port) if port == u32::from(GONE) => Err((Code::NotFound, "SANDBOX_NOT_FOUND")),
                            Target::ConnectionId(id) if id == "lost" => Err((Code::Aborted, "CONNECTION_LOST")),
                            _ => Ok(Response::Opened(Default::default())),
                        },
                        Request::Data(data) if data == "undo" => Err((Code::Aborted, "EPOCH_ENDED")),
                        Request::Data(data) if data == "quiet" => {
                            seen.add("quiet".to_owned());
                            continue;
                        }
                        Request::Data(data) => Ok(Response::Data(data)),
                        Request::Close(_) => Ok(Response::Closed(Default::default())),
                    };
                    let last = matches!(response, Err(_) | Ok(Response::Closed(_)));
                    let response = response.map_err(|(code, reason)| failure(code, reason));
                    let closed = last && response.is_ok();
                    let _ = sender.send(response.map(|kind| TunnelResponse { kind: Some(kind) })).await;
                    if last {
                        return seen.add(if closed { "closed" } else { "failed" }.into());
                    }
                }
                seen.add("reset".into())
            });
            tokio_stream::wrappers::ReceiverStream::new(receiver)
        })
        .stream("OpenReversePort", move |_: OpenReversePortRequest| {
            let ids = if opened.add(()) == 1 { vec!["lost", "first"] } else { vec!["later"] };
            let ids = stream::iter(ids).map(|id| reverse::Kind::ConnectionId(id.into()));
            let kinds = stream::once(ready(reverse::Kind::Listening(Default::default()))).chain(ids);
            kinds.map(|kind| Ok(OpenReversePortResponse { kind: Some(kind) })).chain(stream::pending())
        })
        .serve();
    let sandbox = Client::new(Config::new(server.url(), "token")).unwrap().sandbox("sb-1");
    (server, sandbox, seen)
}

/// Sends more than any window holds, closes its direction, and reads on to the end.
async fn assert_echoes(stream: impl AsyncRead + AsyncWrite) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (sent, mut received) = ((0..=250).cycle().take(6 << 20).collect::<Vec<u8>>(), Vec::new());
    let write = async {
        writer.write_all(&sent).await?;
        writer.shutdown().await
    };
    tokio::try_join!(write, reader.read_to_end(&mut received)).unwrap();
    assert!(received == sent);
}

async fn assert_reset(mut socket: TcpStream) {
    assert_eq!(socket.read_to_end(&mut Vec::new()).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

async fn forward(sandbox: &Sandbox, port: u16) -> (SocketAddr, Seen<ErrorReason>, JoinHandle<Error>) {
    let (listener, failures) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Seen::default());
    let (address, sandbox, noted) = (listener.local_addr().unwrap(), sandbox.clone(), failures.clone());
    let note = move |error: Error| _ = noted.add(error.reason());
    (address, failures, tokio::spawn(async move { sandbox.forward(listener, port, note).await.unwrap_err() }))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tunnel_carries_both_ways_and_each_way_closes_by_itself() {
    let (_server, sandbox, _) = guest();
    assert_echoes(sandbox.connect(ECHO).await.unwrap()).await;
    assert_echoes(TcpStream::connect(forward(&sandbox, ECHO).await.0).await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_read_says_why_and_never_turns_into_an_end_of_file() {
    let (_server, sandbox, _) = guest();
    assert_eq!(sandbox.connect(CLOSED).await.unwrap_err().reason(), ErrorReason::PortClosed);
    let mut tunnel = sandbox.connect(ECHO).await.unwrap();
    tunnel.write_all(b"undo").await.unwrap();
    let error = tunnel.read_u8().await.unwrap_err().downcast::<Error>().unwrap();
    assert_eq!(error.reason(), ErrorReason::EpochEnded);
    assert!(tunnel.read(&mut [0]).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_tunnel_delivers_what_was_written_and_a_reset_one_does_not_close() {
    let (_server, sandbox, seen) = guest();
    sandbox.connect(ECHO).await.unwrap().write_all(b"quiet").await.unwrap();
    wait_until("the first has ended", || seen.all().len() == 2);
    sandbox.connect(ECHO).await.unwrap().reset();
    wait_until("the second has ended", || seen.all().len() == 3);
    assert_eq!(seen.all(), ["quiet", "closed", "reset"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_on_either_side_of_a_forward_resets_the_other_and_spares_the_rest() {
    let (_server, sandbox, seen) = guest();
    let (address, failures, forwarding) = forward(&sandbox, ECHO).await;
    let connect = async || {
        let mut socket = TcpStream::connect(address).await.unwrap();
        socket.write_u8(1).await.unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), 1);
        socket
    };
    let (mut rolled_back, broken, spared) = (connect().await, connect().await, connect().await);
    rolled_back.write_all(b"undo").await.unwrap();
    assert_reset(rolled_back).await;
    wait_until("the rollback is reported", || failures.all() == [ErrorReason::EpochEnded]);
    broken.set_zero_linger().unwrap();
    drop(broken);
    wait_until("the guest sees the reset", || seen.all().contains(&"reset".into()));
    assert_echoes(spared).await;

    let open = connect().await;
    forwarding.abort();
    assert_reset(open).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forward_outlasts_a_closed_port_but_not_its_sandbox() {
    let (_server, sandbox, _) = guest();
    let (address, failures, _forwarding) = forward(&sandbox, CLOSED).await;
    // The reset can come before the connection is reported as made.
    for _ in 0..2 {
        if let Ok(socket) = TcpStream::connect(address).await {
            assert_reset(socket).await;
        }
    }
    wait_until("both are reported", || failures.all() == [ErrorReason::PortClosed; 2]);
    let (address, _, forwarding) = forward(&sandbox, GONE).await;
    let _socket = TcpStream::connect(address).await;
    assert_eq!(forwarding.await.unwrap().reason(), ErrorReason::SandboxNotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reverse_port_skips_a_lost_connection_and_outlasts_a_restart() {
    let (mut server, sandbox, _) = guest();
    let mut port = sandbox.listen(80).await.unwrap();
    assert_echoes(port.accept().await.unwrap()).await;
    server.stop();
    server.start();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (dead, dead_address) = refusing();
    let addresses = [dead_address, listener.local_addr().unwrap()];
    tokio::spawn(async move { port.forward(&addresses, drop).await });
    assert_echoes(listener.accept().await.unwrap().0).await;
    drop(dead);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_local_server_sees_only_connections_that_the_daemon_has_handed_over() {
    let (_server, sandbox, _) = guest();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, address, failures) =
        (sandbox.listen(80).await.unwrap(), listener.local_addr().unwrap(), Seen::default());
    let noted = failures.clone();
    tokio::spawn(async move { port.forward(&[address], move |error| _ = noted.add(error.reason())).await });
    wait_until("the lost one is reported", || failures.all() == [ErrorReason::ConnectionLost]);
    assert_echoes(listener.accept().await.unwrap().0).await;
    assert_eq!(listener.into_std().unwrap().accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_guest_is_told_at_once_that_the_local_server_is_down() {
    let (_server, sandbox, seen) = guest();
    let (port, (_dead, address), failures) = (sandbox.listen(80).await.unwrap(), refusing(), Seen::default());
    let noted = failures.clone();
    tokio::spawn(async move { port.forward(&[address], move |error| _ = noted.add(error.to_string())).await });
    wait_until("the guest sees the reset", || seen.all().contains(&"reset".into()));
    wait_until("it is reported", || failures.all().contains(&format!("can't connect to {address}")));
}

/// A port that is ours, and where nothing listens.
fn refusing() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}
