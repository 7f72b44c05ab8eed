use wire::file_work::{List, MakeFolder, Move, Read, Remove, Replace, SetAttributes, Stat};

use super::*;

const READ: Kind = Kind::Read(Read { offset: 0, length: None });
const REPLACE: Kind = Kind::Replace(Replace { mode: None, expected_bytes: 0 });

#[test]
fn a_file_comes_back_as_it_was_written() {
    let (mut guest, data) = (Guest::new(), noise(5 << 20));
    let info = guest.upload("a/b/file", REPLACE, &data).info();
    assert_eq!((info.size, info.mode, &info.owner[..]), (5 << 20, 0o644, "user"));
    assert!(guest.file("a/b/file", READ).done() == data);
    assert_eq!(guest.file("a/b/file", Kind::Read(Read { offset: 7, length: Some(9) })).done(), data[7..16]);
    assert_eq!(guest.file("a/b/file", Kind::Read(Read { offset: u64::MAX, length: None })).done(), b"");
    assert!(guest.file("/proc/version", READ).done().starts_with(b"Linux"));
}

#[test]
fn errors_keep_their_kind_and_no_kind_of_file_hangs() {
    let mut guest = Guest::new();
    guest.script("", "mkfifo -m666 pipe; mkdir shut; echo x >secret; chmod 600 secret; ln -s loop loop");
    for (path, expected) in [
        ("pipe", Reason::NotARegularFile),
        ("/dev/zero", Reason::NotARegularFile),
        ("shut", Reason::IsAFolder),
        ("secret", Reason::FilePermission),
        ("secret/below", Reason::NotAFolder),
        ("loop", Reason::FileError),
    ] {
        let ended = guest.file(path, READ);
        assert!(format!("{:?}", ended.end).contains(path));
        assert_eq!(ended.reason(), expected, "{path}");
        assert_eq!(guest.upload(path, REPLACE, b"new").reason(), expected, "{path}");
    }
    assert_eq!(guest.file("absent", READ).reason(), Reason::FileNotFound);
    assert_eq!(guest.upload("shut/new", REPLACE, b"").reason(), Reason::FilePermission);
    assert_eq!(guest.upload("absent/", REPLACE, b"").reason(), Reason::IsAFolder);
}

#[test]
fn a_write_follows_links_and_keeps_what_the_file_had() {
    let mut guest = Guest::new();
    let script = format!(
        "mkdir shut; echo old >shut/file; chown 7:{TEAM} shut/file; chmod 4664 shut/file; ln -s shut/file link
         ln -s new/target dangling; echo a long old text >one; ln one two; chown {UID} one"
    );
    guest.script("", &script);
    let file = guest.home.join("shut/file");
    rustix::fs::setxattr(&file, "user.note", b"kept", rustix::fs::XattrFlags::empty()).unwrap();
    let info = guest.upload("link", REPLACE, b"1").info();
    assert_eq!((info.uid, info.gid, info.mode), (7, TEAM, 0o664));
    assert_eq!(rustix::fs::getxattr(&file, "user.note", &mut [0u8; 8]), Ok(4));
    let with_mode = Kind::Replace(Replace { mode: Some(0o777), expected_bytes: 0 });
    assert_eq!(guest.upload("link", with_mode.clone(), b"x").reason(), Reason::FilePermission);
    assert_eq!(guest.upload("dangling", with_mode, b"2").info().mode, 0o777);
    guest.upload("one", REPLACE, b"3").info();
    assert_eq!(guest.script("", "cat shut/file new/target two; ls -A shut; [ -L link -a -L dangling ]"), "123file\n");
}

#[test]
fn an_abandoned_write_leaves_no_trace_and_gives_up_its_turn() {
    let mut guest = Guest::new();
    guest.upload("file", REPLACE, b"old").info();
    for path in ["file", "new/file"].repeat(40) {
        let task = guest.start_file(path, REPLACE);
        guest.write(task, 0, b"half", false);
        guest.release(task);
    }
    assert_eq!(guest.file("file", READ).done(), b"old");
    assert_eq!(guest.script("", "ls -A"), "file\n");
}

#[test]
fn stalled_transfers_do_not_hold_up_other_calls() {
    let mut guest = Guest::new();
    let tasks: Vec<_> = (0..100).map(|number| guest.start_file(&format!("{number}"), REPLACE)).collect();
    assert_eq!(guest.file("", Kind::Stat(Stat { follow_links: false })).info().uid, UID);
    for task in tasks {
        guest.write(task, 0, b"x", true);
        assert_eq!(guest.finish(task).info().size, 1);
    }
}

#[test]
fn pages_list_each_entry_once_and_fit_in_a_frame() {
    let mut guest = Guest::new();
    let names: Vec<_> = (0..1200).map(|number| guest.home.join(format!("{number:04}"))).collect();
    names.iter().for_each(|name| std::os::unix::fs::symlink("x".repeat(4000), name).unwrap());
    for limit in [400, 7, u32::MAX] {
        let (mut listed, mut after) = (Vec::new(), Default::default());
        loop {
            let End::Listing(page) = guest.file("", Kind::List(List { after, limit })).end else { panic!() };
            listed.extend(page.entries.into_iter().map(|entry| PathBuf::from(entry.path)));
            after = page.cursor;
            if after.is_empty() {
                break;
            }
        }
        assert_eq!(listed, names);
    }
}

#[test]
fn folders_are_made_changed_and_removed() {
    let mut guest = Guest::new();
    let make = Kind::MakeFolder(MakeFolder { mode: Some(0o777) });
    assert_eq!(guest.file("a/b/c", make.clone()).info().mode, 0o777);
    guest.file("a/b/c", make.clone()).info();
    guest.script("user", "mkdir kept; touch kept/file a/b/file; ln -s ../../kept a/b/link; ln -s kept link");
    assert_eq!(guest.file("kept/file", make).reason(), Reason::FileExists);
    let set = |owner: &str| Kind::SetAttributes(SetAttributes { mode: Some(0o2750), owner: owner.into() });
    let info = guest.file("kept/file", set(":team")).info();
    assert_eq!((info.mode, &info.group[..]), (0o2750, "team"));
    assert_eq!(guest.file("kept/file", set("root")).reason(), Reason::FilePermission);
    assert_eq!(guest.file("kept/file", set("nobody")).reason(), Reason::UserNotFound);
    assert_eq!(guest.file("a", Kind::Remove(Remove::default())).reason(), Reason::FolderNotEmpty);
    for path in ["a", "link/"] {
        guest.file(path, Kind::Remove(Remove { recursive: true, ..Remove::default() })).done();
    }
    assert_eq!(guest.script("", "find ."), ".\n./kept\n./kept/file\n");
}

#[test]
fn a_move_crosses_file_systems_whole_or_not_at_all() {
    let mut guest = Guest::new();
    let other = tempfile::tempdir_in("/dev/shm").unwrap();
    fs::set_permissions(&other, fs::Permissions::from_mode(0o777)).unwrap();
    let to = |name| Kind::Move(Move { destination: other.path().join(name).to_str().unwrap().into() });
    let describe = "find . -printf '%p %y %m %T@ %l\\n' | sort; cat b/file";
    let script = "mkdir -p a/b bad; echo hi >a/b/file; ln -s b a/link; mkfifo a/pipe; touch bad/file; chmod 0 bad/file";
    let before = guest.script("user", &format!("{script}; cd a; {describe}"));
    guest.file("a", to("moved")).info();
    assert_eq!(guest.file("bad", to("bad")).reason(), Reason::FilePermission);
    let after = guest.script("user", &format!("ls -A; cd {:?}; ls -A; cd moved; {describe}", other.path()));
    assert_eq!(after, format!("bad\nmoved\n{before}"));
}
