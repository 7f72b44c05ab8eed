//! Each goes to a limit, and just past it.

use std::os::unix::fs::symlink;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use wire::file_work::{Pack, Remove, Replace, Stat, Unpack, Watch};

use super::*;

const REPLACE: Kind = Kind::Replace(Replace { mode: None, expected_bytes: 0 });

fn succeeded(ended: Ended) -> bool {
    !matches!(ended.end, End::Failure(_))
}

#[test]
fn an_agent_holds_only_so_many_tasks() {
    let mut guest = Guest::new();
    // It fails at once, and stays until it is released.
    let work = || Work::File(wire::FileWork::default());
    let tasks: Vec<_> = (0..4096).map(|_| guest.start("", work())).collect();
    assert_eq!(reason(guest.call(start(9000, "", work()))), Reason::LimitReached);
    guest.release(tasks[1]);
    guest.start("", work());
}

#[test]
fn input_that_is_sent_ahead_of_its_answers_is_limited() {
    let mut input = crate::stream::Input::default();
    for mib in 0..8 {
        input.write(mib << 20, &vec![0; 1 << 20].into(), false).unwrap();
    }
    assert_eq!(input.write(8 << 20, &"x".into(), false).unwrap_err().reason(), Reason::LimitReached);
}

#[test]
fn a_transfer_past_the_limit_waits_its_turn() {
    let mut guest = Guest::new();
    let open: Vec<_> = (0..64).map(|number| guest.start_file(&format!("{number}"), REPLACE)).collect();
    let last = guest.start_file("last", REPLACE);
    guest.write(last, 0, b"x", true);
    guest.file("", Kind::Stat(Stat { follow_links: false })).info();
    assert!(!guest.home.join("last").exists());
    guest.release(open[0]);
    guest.finish(last).info();
}

#[test]
fn an_upload_that_cannot_fit_is_refused_before_its_data_comes() {
    let (mut guest, expected_bytes) = (Guest::new(), 1 << 60);
    guest.script("user", "echo old > old");
    let mut header = tar::Header::new_gnu();
    header.set_path("large").unwrap();
    header.set_mode(0o644);
    header.set_size(expected_bytes);
    header.set_cksum();
    for (path, kind, start) in [
        ("new", Kind::Replace(Replace { mode: None, expected_bytes }), &[][..]),
        ("old", Kind::Replace(Replace { mode: None, expected_bytes }), &[]),
        ("", Kind::Unpack(Unpack { keep_owners: false, expected_bytes }), &[]),
        ("", Kind::Unpack(Unpack::default()), header.as_bytes()),
    ] {
        let task = guest.start_file(path, kind);
        if !start.is_empty() {
            guest.write(task, 0, start, false);
        }
        let End::Failure(failure) = guest.finish(task).end else { panic!("{path:?} was written") };
        assert!(failure.reason() == Reason::NoSpace && failure.message.contains("MiB free"), "{failure:?}");
    }
}

#[test]
fn a_removal_goes_only_so_deep() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let mut guest = Guest::new();
    let removed = [1024, 1025].map(|depth| {
        guest.script("user", &format!("mkdir -p {0}; touch {0}file", "a/".repeat(depth)));
        succeeded(guest.file("a", Kind::Remove(Remove { recursive: true, ..Remove::default() })))
    });
    guest.script("user", "rm -rf a");
    assert_eq!(removed, [true, false]);
}

#[test]
fn a_write_follows_only_so_many_links() {
    let mut guest = Guest::new();
    (0..=40).for_each(|number| symlink(format!("{number}"), guest.home.join(format!("{}", number + 1))).unwrap());
    assert_eq!(["40", "41"].map(|name| succeeded(guest.upload(name, REPLACE, b"x"))), [true, false]);
}

#[test]
fn an_archives_entry_has_only_so_much_in_its_headers() {
    let mut guest = Guest::new();
    // With the extension's own header and the entry's, the first fills the limit.
    let unpacked = [(1 << 20) - 1024, (1 << 20) - 1023].map(|bytes| {
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_pax_extensions([("comment", &vec![b'x'; bytes - 17][..])]).unwrap();
        let mut header = tar::Header::new_ustar();
        header.set_size(0);
        header.set_mode(0o644);
        archive.append_data(&mut header, "file", io::empty()).unwrap();
        succeeded(guest.upload(
            "",
            Kind::Unpack(Unpack { keep_owners: false, expected_bytes: 0 }),
            &archive.into_inner().unwrap(),
        ))
    });
    assert_eq!(unpacked, [true, false]);
}

#[test]
fn hard_links_past_the_limit_are_packed_as_copies() {
    let mut guest = Guest::new();
    guest.script("user", "for n in $(seq 21); do touch a$n; ln a$n b$n; done");
    let packed = guest.file("", Kind::Pack(Pack::default())).done();
    let mut archive = tar::Archive::new(&packed[..]);
    let links = archive.entries().unwrap().filter(|entry| entry.as_ref().unwrap().header().entry_type().is_hard_link());
    assert_eq!(links.count(), 20);
}

#[test]
fn a_watch_has_only_so_many_folders() {
    let mut guest = Guest::new();
    let watched = [99, 100].map(|below| {
        guest.script("user", &format!("mkdir -p $(seq {below})"));
        let task = guest.start_file("", Kind::Watch(Watch { recursive: true }));
        guest.poll(task, 0, 0).outcome.is_none()
    });
    assert_eq!(watched, [true, false]);
}

#[test]
fn only_the_start_of_passwd_is_read() {
    let (mut guest, line) = (Guest::new(), "late:x:5:5::/:/bin/sh\n");
    let found = [(4 << 20) - line.len(), 4 << 20].map(|before| {
        fs::write(guest.top.path().join("passwd"), format!("{}\n{line}", "#".repeat(before - 1))).unwrap();
        matches!(guest.call(start(before as u64, "late", Work::Exec(exec(&["true"])))), Answer::Started(_))
    });
    assert_eq!(found, [true, false]);
}

#[test]
fn a_program_has_a_short_name_and_is_looked_for_in_only_so_many_folders() {
    let mut guest = Guest::new();
    let found = [1023, 1024].map(|before| {
        let env = [("PATH".into(), format!("{}/bin", "/absent:".repeat(before)))].into();
        let work = Work::Exec(wire::Exec { env, ..exec(&["true"]) });
        matches!(guest.call(start(before as u64, "", work)), Answer::Started(_))
    });
    assert_eq!(found, [true, false]);
    let named =
        [4096, 4097].map(|bytes| reason(guest.call(start(bytes as u64, "", Work::Exec(exec(&[&"x".repeat(bytes)]))))));
    assert_eq!(named, [Reason::ProgramNotFound, Reason::InvalidArgument]);
}
