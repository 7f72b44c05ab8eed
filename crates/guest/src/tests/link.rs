use super::*;

#[test]
fn the_agent_refuses_to_run_outside_a_guest() {
    assert_eq!(crate::main(), std::process::ExitCode::FAILURE);
}

#[test]
fn a_lost_connection_rings_and_a_replaced_one_does_not() {
    let mut guest = Guest::new();
    guest.hello(false);
    let mut old = guest.socket.try_clone().unwrap();
    guest.redial();
    assert_eq!(old.read_to_end(&mut Vec::new()).unwrap(), 0);
    assert!(guest.bell.accept().is_err());
    guest.socket.shutdown(std::net::Shutdown::Both).unwrap();
    eventually(|| guest.bell.accept().is_ok());
    assert_eq!(guest.redial().version, wire::VERSION);
}

#[test]
fn a_bad_frame_costs_only_the_connection() {
    let mut guest = Guest::new();
    for frame in [&[0xff; 4][..], &[0, 0, 0, 1, 0xff]] {
        guest.socket.write_all(frame).unwrap();
        eventually(|| guest.bell.accept().is_ok());
        guest.redial();
    }
}

#[test]
fn unknown_requests_and_tasks_are_refused() {
    let mut guest = Guest::new();
    let id = guest.send(None);
    assert_eq!(reason(guest.receive(id)), Reason::InvalidArgument);
    assert_eq!(reason(guest.call(Ask::Kill(wire::Kill { task: 7 }))), Reason::CommandNotFound);
    guest.release(7);
}

#[test]
fn output_crosses_cut_connections_with_no_byte_lost_or_repeated() {
    let mut guest = Guest::new();
    let task = guest.start("", Work::Exec(exec(&["seq", "1000000"])));
    let mut output = Vec::new();
    loop {
        // This answer is lost.
        guest.poll(task, output.len(), 0);
        assert_eq!(guest.redial().tasks[0].stdout_offset, output.len() as u64);
        let progress = guest.poll(task, output.len(), 0);
        output.extend(progress.stdout);
        if progress.outcome.is_some() {
            break;
        }
    }
    assert!(output == (1..=1_000_000).map(|number| format!("{number}\n")).collect::<String>().as_bytes());
}

#[test]
fn repeated_requests_take_effect_once() {
    let mut guest = Guest::new();
    let cat = start(1, "", Work::Exec(wire::Exec { input: "ab".into(), open_input: true, ..exec(&["cat"]) }));
    assert_eq!(guest.call(cat.clone()), guest.call(cat));
    for _ in 0..2 {
        assert_eq!(guest.write(1, 1, b"bcd", false), Answer::Written(wire::Written { next_offset: 4 }));
    }
    assert_eq!(reason(guest.write(1, 5, b"x", false)), Reason::InvalidArgument);
    assert_eq!(guest.redial().tasks[0].input_offset, 4);
    assert_eq!(guest.write(1, 4, b"e", true), guest.write(1, 4, b"e", true));
    assert_eq!(reason(guest.write(1, 5, b"f", false)), Reason::InputClosed);
    assert_eq!(guest.finish(1).stdout, b"abcde");
}

#[test]
fn a_start_waits_for_the_thaw_while_other_requests_go_on() {
    let mut guest = Guest::new();
    assert_eq!(guest.call(Ask::Freeze(wire::Freeze::default())), Answer::Frozen(wire::Frozen::default()));
    let marker = guest.home.join("ran");
    let waiting = guest.send(Some(start(100, "", Work::Exec(exec(&["touch", marker.to_str().unwrap()])))));
    guest.send(Some(start(101, "", Work::Exec(exec(&["true"])))));
    guest.call(Ask::Kill(wire::Kill { task: 101 }));
    assert!(guest.finish(101).exit().killed);
    assert_eq!(guest.file("ran", Kind::Stat(Default::default())).reason(), Reason::FileNotFound);
    guest.hello(true);
    assert!(!guest.answers.contains_key(&waiting));
    guest.hello(false);
    guest.finish(100);
    assert!(marker.exists());
}
