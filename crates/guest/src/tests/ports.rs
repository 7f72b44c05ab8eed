use std::net::{Shutdown, TcpListener, TcpStream};

use super::*;

fn server(address: &str) -> (TcpListener, u16) {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn connect(port: u16) -> Work {
    Work::Connect(wire::Connect { port: port.into() })
}

fn listen(port: u16) -> Work {
    Work::Listen(wire::Listen { port: port.into() })
}

fn accept(listener: u64) -> Work {
    Work::Accept(wire::Accept { listener })
}

fn ports(guest: &mut Guest, port: u16) -> Vec<sandtree_proto::v1::ListeningPort> {
    let task = guest.start("", Work::ListPorts(wire::ListPorts {}));
    let End::Ports(list) = guest.finish(task).end else { panic!("no list") };
    list.ports.into_iter().filter(|entry| entry.port == u32::from(port)).collect()
}

#[test]
fn each_direction_of_a_connection_closes_by_itself_and_outlives_the_link() {
    let (mut guest, (listener, port)) = (Guest::new(), server("127.0.0.1"));
    let task = guest.start("", connect(port));
    let (mut peer, _) = listener.accept().unwrap();
    peer.write_all(b"hello").unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    eventually(|| !guest.poll(task, 0, 0).stderr.is_empty());
    guest.write(task, 0, b"still ", false);
    guest.redial();
    guest.write(task, 0, b"still heard", true);
    assert_eq!(io::read_to_string(peer).unwrap(), "still heard");
    let ended = guest.finish(task);
    assert_eq!(ended.stderr, 5u64.to_be_bytes());
    assert_eq!(ended.done(), b"hello");
}

#[test]
fn a_flood_arrives_whole_in_small_pieces() {
    let (mut guest, (listener, port)) = (Guest::new(), server("127.0.0.1"));
    let task = guest.start("", connect(port));
    let sender = std::thread::spawn(move || listener.accept().unwrap().0.write_all(&noise(3 << 20)).unwrap());
    let mut received = Vec::new();
    while received.len() < 3 << 20 {
        let piece = guest.poll(task, received.len(), 0).stdout;
        assert!(piece.len() <= wire::MAX_TUNNEL_CHUNK_BYTES);
        received.extend(piece);
    }
    sender.join().unwrap();
    assert!(received == noise(3 << 20));
}

#[test]
fn an_abandoned_connection_is_reset() {
    let (mut guest, (listener, port)) = (Guest::new(), server("127.0.0.1"));
    let task = guest.start("", connect(port));
    let (peer, _) = listener.accept().unwrap();
    guest.write(task, 0, b"half", false);
    guest.release(task);
    assert_eq!(io::read_to_string(peer).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_server_is_listed_and_reached_whichever_address_it_has() {
    let (mut guest, (listener, port)) = (Guest::new(), server("127.0.1.1"));
    let [entry] = &ports(&mut guest, port)[..] else { panic!("not listed once") };
    assert_eq!((entry.address.as_str(), entry.reverse), ("127.0.1.1", false));
    assert!(entry.pid != 0 && !entry.program.is_empty());
    guest.start("", connect(port));
    listener.accept().unwrap();
    assert_eq!(reason(guest.call(start(900, "", connect(0)))), Reason::InvalidArgument);
}

#[test]
fn a_reverse_port_passes_to_the_next_listener_and_closes_with_it() {
    let (mut guest, (taken, port)) = (Guest::new(), server("127.0.0.1"));
    assert_eq!(reason(guest.call(start(900, "", listen(port)))), Reason::PortTaken);
    drop(taken);
    // Another test's child may hold a copy of the socket until it runs its program.
    eventually(|| matches!(guest.call(start(900, "", listen(port))), Answer::Started(_)));
    assert!(ports(&mut guest, port)[0].reverse);
    let stale = guest.send(Some(start(901, "", accept(900))));
    let heir = guest.start("", listen(port));
    assert_eq!(reason(guest.receive(stale)), Reason::PortClosed);
    guest.release(900);

    let mut program = TcpStream::connect(("127.0.0.1", port)).unwrap();
    program.write_all(b"question").unwrap();
    let task = guest.start("", accept(heir));
    guest.expect(task, &mut 0, "question");
    guest.release(heir);
    guest.write(task, 0, b"answer", true);
    assert_eq!(io::read_to_string(program).unwrap(), "answer");
    eventually(|| ports(&mut guest, port).is_empty());
    assert_eq!(reason(guest.call(start(902, "", connect(port)))), Reason::PortClosed);
}
