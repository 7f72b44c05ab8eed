use sandtree_proto::v1::{FileEventKind as Event, WatchFolderResponse};
use sha2::{Digest, Sha256};
use tar::EntryType;
use wire::file_work::{Pack, Remove, Replace, Unpack, Watch};

use super::*;

const UNPACK: Kind = Kind::Unpack(Unpack { keep_owners: false, expected_bytes: 0 });

/// Entries of a kind, a name, and a link's target or a file's content.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let (target, content) = if is_link { (text, "") } else { ("", text) };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

#[test]
fn a_folder_survives_packing_and_unpacking() {
    let mut guest = Guest::new();
    let script = "mkdir -p from/shut/empty; cd from; long=$(printf %0200d 1); seq 99999 >shut/$long; ln shut/$long hard
        echo x >$(printf 'odd\\377'); chmod 751 odd*; ln -s /$long far; ln -s ./a//b near; mkfifo pipe
        find . -exec touch -hd @1000000000 {} +; chmod 555 shut";
    guest.script("user", script);
    let packed = guest.file("from", Kind::Pack(Pack::default())).done();
    // The second time, everything is in the way.
    for _ in 0..2 {
        guest.upload("new/to", UNPACK, &packed).done();
        let describe = "find . -mindepth 1 ! -name pipe -printf '%p %y %m %U %n %T@ %l\\n' | sort; cat hard odd*";
        assert_eq!(
            guest.script("", &format!("cd new/to; {describe}")),
            guest.script("", &format!("cd from; {describe}"))
        );
    }
    assert!(!guest.home.join("new/to/pipe").exists());
    assert_eq!(guest.file("absent", Kind::Pack(Pack::default())).reason(), Reason::FileNotFound);
}

#[test]
fn a_file_that_is_not_as_expected_or_is_open_for_writing_is_kept_when_it_is_replaced_or_removed() {
    let hash = format!("{:x}", Sha256::digest("old\n"));
    let mut guest = Guest::new();
    for (folder, new) in [("replace", "new\n"), ("remove", "")] {
        let script = "for name in same changed open read; do echo old >$name; done; echo late >>changed";
        guest.script("user", &format!("mkdir {folder}; cd {folder}; {script}; echo taken >changed.conflict-1"));
        let folder_path = guest.home.join(folder);
        let mut writer = std::fs::File::options().append(true).open(folder_path.join("open")).unwrap();
        let _reader = std::fs::File::open(folder_path.join("read")).unwrap();
        for name in ["same", "changed", "open", "read"] {
            if new.is_empty() {
                let remove = Remove { recursive: false, expected_sha256: hash.clone() };
                guest.file(&format!("{folder}/{name}"), Kind::Remove(remove)).done();
            } else {
                let mut record = tar::Builder::new(Vec::new());
                record.append_pax_extensions([(sandtree_files::swap::EXPECTED_KEY, hash.as_bytes())]).unwrap();
                let entry = archive(&[(EntryType::Regular, name, new)]);
                guest.upload(folder, UNPACK, &[&record.get_ref()[..], &entry].concat()).done();
            }
        }
        std::io::Write::write_all(&mut writer, b"later\n").unwrap();
    }
    let look = "cd $d; grep -r '' . | cut -c3- | LC_ALL=C sort | xargs";
    let kept = "changed.conflict-1:taken changed.conflict-2:late changed.conflict-2:old";
    let open = "open.conflict-1:later open.conflict-1:old";
    assert_eq!(guest.script("", &format!("d=remove; {look}")).trim(), format!("{kept} {open}"));
    assert_eq!(
        guest.script("", &format!("d=replace; {look}")).trim(),
        format!("{kept} changed:new {open} open:new read:new same:new")
    );
}

#[test]
fn unpacking_never_writes_outside_its_folder() {
    let mut guest = Guest::new();
    guest.script("user", "echo safe >file");
    let (home, file) = (guest.home.to_str().unwrap().to_owned(), guest.home.join("file"));
    for entries in [
        &[(EntryType::Regular, "../file", "x")][..],
        &[(EntryType::Regular, file.to_str().unwrap(), "x")],
        &[(EntryType::Symlink, "up", ".."), (EntryType::Regular, "up/file", "x")],
        &[(EntryType::Symlink, "home", &home), (EntryType::Directory, "home/new", "")],
        &[(EntryType::Link, "hard", "up/file")],
    ] {
        assert_eq!(guest.upload("to", UNPACK, &archive(entries)).reason(), Reason::InvalidArgument, "{entries:?}");
    }
    let through_link = archive(&[(EntryType::Symlink, "link", "../file"), (EntryType::Regular, "link", "x")]);
    guest.upload("to", UNPACK, &through_link).done();
    assert_eq!(guest.script("", "ls -A; cat file"), "file\nto\nsafe\n");
}

#[test]
fn a_broken_archive_is_refused_and_leaves_only_whole_files() {
    let mut guest = Guest::new();
    let two = archive(&[(EntryType::Regular, "whole", "1"), (EntryType::Regular, "cut", "22")]);
    let huge_name = archive(&[(EntryType::GNULongName, "", &"x".repeat(2 << 20)), (EntryType::Regular, "x", "")]);
    for broken in [&two[..3 * 512 + 1], &noise(4096), &huge_name] {
        assert_eq!(guest.upload("", UNPACK, broken).reason(), Reason::InvalidArgument);
    }
    assert_eq!(guest.script("", "ls -A"), "whole\n");
}

struct Watching {
    task: u64,
    offset: usize,
    buffer: BytesMut,
}

impl Watching {
    fn new(guest: &mut Guest, path: &str, recursive: bool) -> Self {
        let task = guest.start_file(path, Kind::Watch(Watch { recursive }));
        assert_eq!(guest.poll(task, 0, 0).stdout, [0; 4][..]);
        Self { task, offset: 4, buffer: BytesMut::new() }
    }

    /// The paths of all events up to the one wanted.
    fn until(&mut self, guest: &mut Guest, kind: Event, path: &str) -> Vec<String> {
        let mut paths = Vec::new();
        loop {
            while let Some(WatchFolderResponse { events }) = take_frame(&mut self.buffer).unwrap() {
                paths.extend(events.iter().map(|event| event.path.clone()));
                if events.iter().any(|event| event.kind() == kind && event.path == path) {
                    return paths;
                }
            }
            let progress = guest.poll(self.task, self.offset, 0);
            assert_eq!(progress.outcome, None);
            self.offset += progress.stdout.len();
            self.buffer.extend(progress.stdout);
        }
    }
}

#[test]
fn a_recursive_watch_follows_new_and_moved_folders() {
    let mut guest = Guest::new();
    guest.script("user", "mkdir -p top ready/deep; touch ready/deep/file; ln -s top link");
    let mut watching = Watching::new(&mut guest, "link", true);
    guest.script("user", "mv ready top/a");
    watching.until(&mut guest, Event::Created, "a/deep/file");
    guest.script("user", "mv top/a top/b");
    watching.until(&mut guest, Event::Created, "b/deep/file");
    guest.upload("top/b/deep/file", Kind::Replace(Replace { mode: None, expected_bytes: 0 }), b"new").info();
    assert_eq!(watching.until(&mut guest, Event::Modified, "b/deep/file"), ["b/deep/file"]);
    guest.script("user", "rm top/b/deep/file");
    watching.until(&mut guest, Event::Removed, "b/deep/file");
    guest.script("user", "rm -r top");
    guest.finish_from(watching.task, watching.offset).done();
}

#[test]
fn a_plain_watch_sees_only_its_own_folder() {
    let mut guest = Guest::new();
    guest.script("user", "mkdir below");
    let mut watching = Watching::new(&mut guest, "", false);
    guest.script("user", "touch below/file; mkdir last");
    assert_eq!(watching.until(&mut guest, Event::Created, "last"), ["last"]);
}

#[test]
fn a_watch_that_is_not_read_reports_an_overflow() {
    let mut guest = Guest::new();
    let mut watching = Watching::new(&mut guest, "", true);
    let queue: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    let mut files = ["a", "b"].map(|letter| fs::File::create(guest.home.join(letter.repeat(250))).unwrap());
    for turn in 0..queue + 10_000 {
        files[turn % 2].write_all(b"x").unwrap();
    }
    watching.until(&mut guest, Event::Overflow, "");
}

#[test]
fn watches_are_limited_and_a_release_frees_one() {
    let mut guest = Guest::new();
    let watches: Vec<_> = (0..64).map(|_| Watching::new(&mut guest, "", false)).collect();
    assert_eq!(guest.file("", Kind::Watch(Watch { recursive: false })).reason(), Reason::LimitReached);
    guest.release(watches[0].task);
    eventually(|| {
        let task = guest.start_file("", Kind::Watch(Watch { recursive: false }));
        guest.poll(task, 0, 0).outcome.is_none()
    });
}
