//! Tunnels, reverse ports and previews. Every sandbox here has the policy `none`.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::Duration,
};

use sandtree_client::{
    AuditFilter, CommandOptions, ErrorReason, PreviewOptions, TokenOptions, Tunnel, proto::SandboxState,
};
use sandtree_tests::{
    TIME_LIMIT, TestBox, assert_fails, cli, cli_command, client, eventually, home, random_bytes, restart_daemon,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tungstenite::{Message, WebSocket, client::IntoClientRequest};

async fn with_servers() -> TestBox {
    let sandbox = TestBox::new().await;
    sandbox.start(CommandOptions::new(["python3", "-Sc", include_str!("ports.py")]).background()).await.unwrap();
    eventually(6, async || sandbox.ports().await.unwrap().len()).await;
    sandbox
}

/// A running `sandtree forward`.
struct Forward {
    child: Child,
    announcement: String,
}

impl Forward {
    fn start(args: &[&str]) -> Self {
        let mut child = cli_command(&[&["forward"], args].concat()).stdout(Stdio::piped()).spawn().unwrap();
        let mut announcement = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut announcement).unwrap();
        assert!(announcement.starts_with("forwarding"), "{announcement:?}");
        Self { child, announcement }
    }

    fn connect(&self) -> TcpStream {
        patient(TcpStream::connect(self.announcement.split(' ').nth(1).unwrap()).unwrap())
    }
}

impl Drop for Forward {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn patient(socket: TcpStream) -> TcpStream {
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    socket
}

async fn assert_echoes(tunnel: &mut Tunnel) {
    tunnel.write_u64(0x5a4d).await.unwrap();
    assert_eq!(tunnel.read_u64().await.unwrap(), 0x5a4d);
}

async fn is_paused(sandbox: &TestBox) -> bool {
    sandbox.info().await.unwrap().state() == SandboxState::Paused
}

#[tokio::test]
async fn a_tunnel_reaches_each_address_outlives_a_snapshot_and_ends_with_a_rollback() {
    let sandbox = with_servers().await;
    let ports = sandbox.ports().await.unwrap();
    let listed: Vec<_> = ports.iter().map(|port| format!("{} {} {}", port.port, port.address, port.program)).collect();
    assert_eq!(listed[1..4], ["7001 127.0.0.1 python3", "7002 ::1 python3", "7003 169.254.0.2 python3"]);
    for port in 7001..=7003 {
        assert_echoes(&mut sandbox.connect(port).await.unwrap()).await;
    }
    assert_fails(sandbox.connect(7005).await, ErrorReason::PortClosed, "port 7005");

    let mut one_way = sandbox.connect(7004).await.unwrap();
    let mut words = String::new();
    one_way.read_to_string(&mut words).await.unwrap();
    one_way.write_all(words.to_uppercase().as_bytes()).await.unwrap();
    one_way.shutdown().await.unwrap();
    eventually("LAST WORDS".to_owned(), async || sandbox.sh("cat /tmp/heard || true").await).await;

    // The snapshot comes while data is on its way in both directions.
    let (mut reader, mut writer) = tokio::io::split(sandbox.connect(7001).await.unwrap());
    let (sent, mut echoed) = (random_bytes(1, 6 << 20), vec![0; 1 << 20]);
    let send = async {
        writer.write_all(&sent).await.unwrap();
        writer.shutdown().await.unwrap();
    };
    let mut open = sandbox.connect(7001).await.unwrap();
    let receive = async {
        reader.read_exact(&mut echoed).await.unwrap();
        tokio::join!(sandbox.snap(), async { reader.read_to_end(&mut echoed).await.unwrap() }).0
    };
    let ((), snapshot) = tokio::join!(send, receive);
    assert!(echoed == sent, "{} bytes came back, or other ones", echoed.len());

    sandbox.pause().await.unwrap();
    assert!(is_paused(&sandbox).await, "an idle tunnel woke the sandbox");
    assert_echoes(&mut open).await;

    let forward = Forward::start(&[sandbox.id(), "0:7002"]);
    let mut forwarded = forward.connect();
    forwarded.write_all(b"x").unwrap();
    forwarded.read_exact(&mut [0]).unwrap();
    sandbox.rollback(&snapshot).await.unwrap();
    let ended = open.read_u8().await.unwrap_err().downcast::<sandtree_client::Error>().unwrap();
    assert_eq!(ended.reason(), ErrorReason::EpochEnded);
    assert_eq!(forwarded.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    assert_eq!(sandbox.sh("ss -Htn state established").await, "", "the snapshot's connections are still open");
    let mut forwarded = forward.connect();
    forwarded.write_all(b"after").unwrap();
    forwarded.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(forwarded).unwrap(), "after");

    let entries = client().audit(AuditFilter::default().sandbox(sandbox.id())).await.unwrap();
    assert!(entries.iter().any(|entry| entry.action.ends_with("Tunnel") && entry.target == "port 7005"), "{entries:?}");
}

/// The response's head and body, in lower case.
fn curl(args: &[&str]) -> String {
    let mut curl = Command::new("curl");
    let output = curl.args(["-q", "-isS", "--noproxy", "*", "--max-time", "300"]).args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).to_lowercase()
}

#[track_caller]
fn assert_has(response: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| response.contains(part)), "not all of {parts:?} are in {response}");
}

fn websocket(url: &str) -> WebSocket<TcpStream> {
    let request = url.replacen("http", "ws", 1).into_client_request().unwrap();
    let socket = patient(TcpStream::connect(("127.0.0.1", request.uri().port_u16().unwrap())).unwrap());
    tungstenite::client(request, socket).unwrap().0
}

fn assert_shouts(socket: &mut WebSocket<TcpStream>) {
    socket.send(Message::text("hello")).unwrap();
    assert_eq!(socket.read().unwrap(), Message::text("HELLO"));
}

#[tokio::test]
async fn a_preview_carries_http_and_websockets_to_one_port_until_it_expires() {
    let sandbox = with_servers().await;
    let preview = sandbox.preview_url(8000, PreviewOptions::default()).await.unwrap();
    let (url, token) = (&preview.url, sandtree_client::Config::from_home(home().root()).unwrap().token);
    let (origin, label) = (url.trim_end_matches('/'), url["http://".len()..].split('.').next().unwrap());
    let (origin, bearer) = (format!("Origin: {origin}"), format!("Authorization: Bearer {token}"));
    let response = curl(&["-H", &origin, "-H", &bearer, "-b", "b=2", "-d", "the body", &format!("{url}app/x.js?y")]);
    let seen = ["post /app/x.js?y http/1.1", "host: localhost:8000", "origin: http://localhost:8000", "cookie: b=2"];
    assert_has(&response, &[&seen[..], &["\nthe body", "set-cookie: a=1\r\n"]].concat());
    assert!(!response.contains(label) && !response.contains("authorization"), "{response}");
    // The daemon's own paths are the server's here.
    assert_has(&curl(&["--http2-prior-knowledge", &format!("{url}metrics")]), &["http/2 200", "get /metrics http/1.1"]);
    let response = curl(&["-b", "b=2", &format!("{}app/x.js", preview.path_url)]);
    assert_has(&response, &["get /app/x.js http/1.1", "content-security-policy: sandbox "]);
    assert!(!response.contains("cookie"), "{response}");
    assert_has(&curl(&[&url.replacen("//8000-", "//7001-", 1)]), &[" 403 "]);

    let mut sockets = [websocket(url), websocket(&preview.path_url)];
    let snapshot = sandbox.snap().await;
    sockets.iter_mut().for_each(assert_shouts);
    sandbox.rollback(&snapshot).await.unwrap();
    sockets[0].read().unwrap_err();
    sandbox.pause().await.unwrap();
    assert_shouts(&mut websocket(url));

    let brief = sandbox.preview_url(8000, PreviewOptions::default().lifetime(Duration::from_secs(10))).await.unwrap();
    let mut socket = websocket(&brief.url);
    assert_shouts(&mut socket);
    assert!(matches!(socket.read(), Err(tungstenite::Error::Protocol(_))), "it outlived its URL");
    eventually(true, async || curl(&[&brief.url]).contains("has expired")).await;
    assert_has(&curl(&[url]), &[" 200 "]);

    assert_has(&curl(&[&cli(&["preview", sandbox.id(), "7001"])]), &[" 502 ", "no proper http response"]);
    let entries = client().audit(AuditFilter::default().sandbox(sandbox.id())).await.unwrap();
    assert!(entries.iter().any(|entry| entry.action == "Preview" && entry.target == "port 8000"), "{entries:?}");
    assert!(!format!("{entries:?}").contains(label));
}

#[tokio::test]
async fn a_preview_and_its_websockets_end_with_the_token_that_made_it() {
    let sandbox = with_servers().await;
    let made = client().create_token(TokenOptions::default()).await.unwrap();
    let theirs = client().with_token(&made.secret).unwrap().sandbox(sandbox.id());
    let theirs = theirs.preview_url(8000, PreviewOptions::default()).await.unwrap();
    let ours = sandbox.preview_url(8000, PreviewOptions::default()).await.unwrap();
    let mut socket = websocket(&theirs.url);
    assert_shouts(&mut socket);
    client().revoke_token(&made.token.id).await.unwrap();
    assert!(matches!(socket.read(), Err(tungstenite::Error::Protocol(_))), "it outlived its token");
    for url in [&theirs.url, &theirs.path_url] {
        assert_has(&curl(&[url]), &[" 403 ", "the token that made it has ended"]);
    }
    assert_has(&curl(&[&ours.url]), &[" 200 "]);
}

#[tokio::test]
async fn a_rollback_lists_what_the_guest_has_sent_through_reverse_ports() {
    let (sandbox, server) = (TestBox::new().await, TcpListener::bind("127.0.0.1:0").unwrap());
    let route = |port| format!("{}:{port}", server.local_addr().unwrap().port());
    let _forwards = [9000, 9001, 9002].map(|port| Forward::start(&[sandbox.id(), "--reverse", &route(port)]));
    let script = "mkfifo go; exec 3<>/dev/tcp/127.0.0.1/9000 4<>/dev/tcp/127.0.0.1/9001; read < go; echo old >&4
        exec 5<>/dev/tcp/127.0.0.1/9002; echo new >&5; sleep infinity";
    sandbox.background(script).await;
    let accept = || BufReader::new(patient(server.accept().unwrap().0));
    let open = [accept(), accept()];
    let snapshot = sandbox.snap().await;
    sandbox.sh("echo > go").await;
    assert_eq!(accept().lines().next().unwrap().unwrap(), "new");
    let has_data = |socket: &BufReader<TcpStream>| {
        socket.get_ref().set_nonblocking(true).and_then(|()| socket.get_ref().peek(&mut [0])).is_ok()
    };
    eventually(true, async || open.iter().any(has_data)).await;
    let effects = sandbox.rollback(&snapshot).await.unwrap().side_effects.connections;
    let effects: Vec<_> = effects.iter().map(|effect| format!("{}:{}", effect.host, effect.port)).collect();
    assert_eq!(effects, ["localhost:9001", "localhost:9002"]);
}

#[tokio::test]
async fn a_guest_is_ready_for_the_network_and_has_sent_nothing_unasked() {
    let sandbox = TestBox::new().await;
    let script = "awk '/eth0/ { print $11 }' /proc/net/dev; cat /etc/resolv.conf; ip -br address show eth0; ip route get 192.0.2.1";
    let shown = sandbox.sh(script).await.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(&shown, &["0 nameserver 169.254.0.1 eth0", " 169.254.0.2/30 192.0.2.1 via 169.254.0.1"]);
    assert!(shown.starts_with("0 "), "{shown}");
    // The certificate was there when the template's snapshot was taken, so no later diff has it.
    sandbox.sh("cmp $NODE_EXTRA_CA_CERTS <(tail -c $(stat -c %s $NODE_EXTRA_CA_CERTS) $REQUESTS_CA_BUNDLE)").await;
    let root = sandbox.info().await.unwrap().snapshot_id;
    let diff = cli(&["diff", &root, &sandbox.snap().await]);
    assert!(!diff.contains("certificates") && !diff.contains("resolv"), "{diff}");
}

mod full {
    use super::*;

    #[tokio::test]
    async fn a_reverse_port_is_one_sandboxs_through_rollbacks_pauses_and_a_restart() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let route = format!("{}:9000", server.local_addr().unwrap().port());
        std::thread::spawn(move || {
            for socket in server.incoming().flatten() {
                let line = BufReader::new(&socket).lines().next().and_then(Result::ok).unwrap_or_default();
                let _ = (&socket).write_all(line.to_uppercase().as_bytes());
            }
        });
        let ask = async |sandbox: &TestBox, host: &str| {
            sandbox.sh(&format!("(exec 3<>/dev/tcp/{host}/9000; echo model >&3; cat <&3) || echo refused")).await
        };
        let sandbox = TestBox::new().await;
        let before = sandbox.snap().await;
        let forward = Forward::start(&[sandbox.id(), "--reverse", &route]);
        assert_eq!([ask(&sandbox, "127.0.0.1").await, ask(&sandbox, "::1").await], ["MODEL"; 2]);
        assert_eq!(sandbox.ports().await.unwrap().iter().map(|port| port.reverse).collect::<Vec<_>>(), [true; 2]);
        assert_fails(sandbox.listen(9000).await, ErrorReason::PortTaken, "9000");

        let during = sandbox.snap().await;
        let child = sandbox.forks(1).await.remove(0);
        assert_eq!(ask(&child, "127.0.0.1").await, "refused");
        assert_eq!(child.ports().await.unwrap(), []);
        for snapshot in [&before, &during] {
            sandbox.rollback(snapshot).await.unwrap();
            assert_eq!(ask(&sandbox, "127.0.0.1").await, "MODEL");
        }
        sandbox.pause().await.unwrap();
        assert!(is_paused(&sandbox).await, "an open port woke the sandbox");
        assert_eq!(ask(&sandbox, "127.0.0.1").await, "MODEL");

        // The key that signed it is the next daemon's too, and the port leads out again once the client is back.
        let url = child.preview_url(9000, PreviewOptions::default()).await.unwrap().url;
        restart_daemon("TERM", "true".into()).await;
        eventually("MODEL".to_owned(), async || ask(&sandbox, "127.0.0.1").await).await;
        assert!(curl(&[&url]).contains("nothing in the sandbox listens on port 9000"));

        drop(forward);
        eventually(0, async || sandbox.ports().await.unwrap().len()).await;
        sandbox.rollback(&during).await.unwrap();
        assert_eq!(ask(&sandbox, "127.0.0.1").await, "refused");
    }

    #[tokio::test]
    async fn visitors_leave_room_for_tunnels_and_those_are_limited_too() {
        let sandbox = with_servers().await;
        let url = sandbox.preview_url(7000, PreviewOptions::default()).await.unwrap().path_url;
        let (authority, path) = url["http://".len()..].split_once('/').unwrap();
        let visit = || {
            let mut socket = patient(TcpStream::connect(authority.replace("localhost", "127.0.0.1")).unwrap());
            socket.write_all(format!("GET /{path} HTTP/1.1\r\nHost: {authority}\r\n\r\n").as_bytes()).unwrap();
            socket
        };
        let _visitors: Vec<_> = (0..192).map(|_| visit()).collect();
        eventually("192".to_owned(), async || sandbox.sh("ss -Htn dport = 7000 | wc -l").await).await;
        assert_has(&curl(&[&url]), &[" 429 ", "192 preview requests"]);
        let _tunnels = futures::future::try_join_all((0..64).map(|_| sandbox.connect(7000))).await.unwrap();
        assert_fails(sandbox.connect(7000).await, ErrorReason::LimitReached, "256 tunnels");
        cli(&["rm", sandbox.id()]);
        assert_has(&curl(&[&url]), &[" 404 "]);
    }
}
