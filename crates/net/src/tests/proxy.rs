//! Who gets through, and who doesn't.

use std::io::ErrorKind;

use super::*;
use crate::UpstreamProxy;

#[tokio::test]
async fn each_mode_lets_through_what_it_names_and_no_more() {
    let (port, other_port) = (server(PUBLIC, echo).await, server(PUBLIC, echo).await);
    let targets = [("a.test", port), ("a.test", other_port), ("x.b.test", port), ("b.test", port), ("127.0.0.1", port)];
    for (policy, expected) in [
        (open(), [true; 5]),
        (Policy::default(), [false; 5]),
        (allow(&[]), [false; 5]),
        (allow(&[&format!("A.test:{port}"), "*.b.test"]), [true, false, true, false, false]),
        (allow(&["127.0.0.0/8"]), [false, false, false, false, true]),
    ] {
        let sandbox = Sandbox::new(policy.clone());
        for ((host, port), expected) in targets.into_iter().zip(expected) {
            assert_eq!(sandbox.reaches(host, port).await, expected, "{host}:{port} under {policy}");
            sandbox.assert_audited(host);
        }
    }
}

#[tokio::test]
async fn no_policy_opens_a_forbidden_address_by_number_or_by_name() {
    let port = server(FORBIDDEN, echo).await;
    for policy in [open(), allow(&["*.test", "127.0.0.2"])] {
        let permitted = Sandbox::behind(connector(&[PUBLIC, FORBIDDEN]), policy.clone());
        let sandbox = Sandbox::new(policy);
        for host in ["127.0.0.2", "inner.test", "both.test"] {
            assert!(permitted.reaches(host, port).await && !sandbox.reaches(host, port).await, "{host}");
        }
        sandbox.assert_audited("Resolve inner.test Refused(\"it leads to a loopback address");
    }
}

#[tokio::test]
async fn only_allowed_names_are_looked_up() {
    let sandbox = Sandbox::new(allow(&["a.test", "missing.test", "stalled.test"]));
    assert_eq!(sandbox.ask("A.Test", TYPE::A).await, sandbox.ask("a.test", TYPE::A).await);
    for (name, kind, code) in [
        ("data.a.test", TYPE::A, RCODE::NameError),
        ("data.b.test", TYPE::TXT, RCODE::NameError),
        ("0x7f000001", TYPE::A, RCODE::NameError),
        ("a.test", TYPE::AAAA, RCODE::NoError),
        ("a.test", TYPE::TXT, RCODE::NoError),
        ("missing.test", TYPE::A, RCODE::NameError),
        ("stalled.test", TYPE::A, RCODE::ServerFailure),
    ] {
        assert_eq!(sandbox.ask(name, kind).await, Err(code), "{name} {kind:?}");
    }
    assert_eq!(*sandbox.owner.lookups.lock(), ["a.test", "missing.test", "stalled.test"]);
    sandbox.assert_audited("Resolve data.b.test Refused");
}

#[tokio::test]
async fn a_tighter_policy_resets_the_connections_that_it_forbids_and_no_others() {
    let (port, sandbox) = (server(PUBLIC, echo).await, Sandbox::new(open()));
    let (mut kept, mut cut) =
        (sandbox.connect("a.test", port).await.unwrap(), sandbox.connect("b.test", port).await.unwrap());
    assert!(echoes(&mut kept).await && echoes(&mut cut).await);
    sandbox.egress.set_policy(allow(&["a.test"]));
    assert_eq!(cut.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(echoes(&mut kept).await);
    assert_eq!(sandbox.egress.bytes(), (15, 15));
    sandbox.assert_audited(&format!("Close b.test:{port} Closed {{ sent: 5, received: 5"));
}

#[tokio::test]
async fn a_server_does_not_take_a_cut_upload_for_a_whole_one() {
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let port = server(PUBLIC, move |mut stream: TcpStream| {
        let tell = tell.clone();
        async move {
            stream.write_all(b"!").await.unwrap();
            tell.send(stream.read_to_end(&mut Vec::new()).await.map_err(|error| error.kind())).unwrap();
        }
    });
    let sandbox = Sandbox::new(open());
    let mut guest = sandbox.connect("a.test", port.await).await.unwrap();
    guest.read_u8().await.unwrap();
    sandbox.egress.set_policy(allow(&["b.test"]));
    assert_eq!(told.recv().await, Some(Err(ErrorKind::ConnectionReset)));
}

#[tokio::test]
async fn a_server_may_speak_first_and_answer_after_the_guest_has_finished() {
    let port = server(PUBLIC, async |mut stream: TcpStream| {
        stream.write_all(b"hello ").await.unwrap();
        let count = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.unwrap();
        stream.write_all(count.to_string().as_bytes()).await.unwrap();
    });
    let sandbox = Sandbox::new(allow(&["a.test"]));
    let (mut guest, mut rest) = (sandbox.connect("a.test", port.await).await.unwrap(), String::new());
    guest.read_exact(&mut [0; 6]).await.unwrap();
    guest.write_all(&vec![0; 1 << 20]).await.unwrap();
    guest.shutdown().await.unwrap();
    guest.read_to_string(&mut rest).await.unwrap();
    assert_eq!(rest, "1048576");
}

#[tokio::test]
async fn an_address_from_another_sandbox_works_for_its_own_name_alone() {
    let port = server(PUBLIC, echo).await;
    let address = Sandbox::new(open()).ask("x.a.test", TYPE::A).await.unwrap().to_string();
    assert!(Sandbox::new(allow(&["x.a.test"])).reaches(&address, port).await);
    assert!(Sandbox::new(allow(&["y.a.test"])).connect(&address, port).await.is_none());
    for (rule, named, dialled) in
        [("*.a.test", "x.a.test", true), ("*.a.test", "y.a.test", false), ("*.b.test", "x.a.test", false)]
    {
        let fork = Sandbox::new(allow(&[rule]));
        let mut guest = fork.connect(&address, port).await.unwrap();
        guest.write_all(format!("GET / HTTP/1.1\r\nHost: {named}\r\n\r\n").as_bytes()).await.unwrap();
        head(&mut guest).await;
        assert_eq!(fork.egress.bytes().0 > 0, dialled, "{named} under {rule}");
    }
}

#[tokio::test]
async fn an_upstream_proxy_gets_checked_addresses_unless_it_is_to_look_names_up() {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let heard = asked.clone();
    let port = server(PUBLIC, move |mut stream| {
        let heard = heard.clone();
        async move {
            let head = head(&mut stream).await;
            heard.lock().push(head.split(' ').nth(1).unwrap().to_owned());
            let known = head.contains("\r\nProxy-Authorization: Basic bWU6cEBzcw==\r\n");
            stream
                .write_all(if known { b"HTTP/1.1 200 OK\r\n\r\n" } else { b"HTTP/1.1 407 No\r\n\r\n" })
                .await
                .unwrap();
            echo(stream).await;
        }
    });
    let port = port.await;
    let behind = |credentials: &str, resolves| {
        let proxy = UpstreamProxy::try_from(format!("http://{credentials}127.0.0.1:{port}")).unwrap();
        assert_eq!(format!("{proxy:?}"), format!("http://127.0.0.1:{port}"));
        Sandbox::behind(connector(&[PUBLIC]).through(proxy, resolves), open())
    };
    let (checking, trusting, stranger) = (behind("me:p%40ss@", false), behind("me:p@ss@", true), behind("", false));
    assert!(checking.reaches("a.test", 9).await && !checking.reaches("inner.test", 9).await);
    assert!(trusting.reaches("a.test", 9).await && trusting.owner.lookups.lock().is_empty());
    assert!(!trusting.reaches("127.0.0.2", 9).await && !trusting.reaches("localhost", 9).await);
    assert_eq!(*asked.lock(), ["127.0.0.1:9", "a.test:9"]);
    assert!(!stranger.reaches("a.test", 9).await);
    stranger.assert_audited("status 407");
}
