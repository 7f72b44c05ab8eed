use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use tar::{EntryType::*, Header};
use tempfile::TempDir;

use super::*;

/// One entry, with names that the tar crate would refuse to write. `body` is a file's content or a link's target.
fn entry(kind: EntryType, name: &str, mode: u32, body: &str) -> Vec<u8> {
    let (link, data) = if matches!(kind, Symlink | Link) { (body, "") } else { ("", body) };
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_mtime(1000);
    header.set_size(data.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), data.as_bytes()].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

/// `target`, beside `outside/secret`.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        let fixture = Self(TempDir::new().unwrap());
        fs::create_dir(fixture.path("target")).unwrap();
        fs::create_dir(fixture.path("outside")).unwrap();
        fs::write(fixture.path("outside/secret"), "secret").unwrap();
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn mode(&self, name: &str) -> u32 {
        fs::symlink_metadata(self.path(name)).unwrap().permissions().mode() & 0o7777
    }

    fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.path(folder)).unwrap().count()
    }

    /// Unpacks, and checks that nothing outside has changed.
    fn unpack(&self, entries: &[Vec<u8>]) -> Result<()> {
        let outside = || {
            let facts = ["", "outside", "outside/secret"].map(|name| fs::metadata(self.path(name)).unwrap());
            let facts = facts.map(|file| (file.mode(), file.modified().unwrap()));
            (facts, self.count(""), self.count("outside"), fs::read(self.path("outside/secret")).unwrap())
        };
        let links = || fs::metadata(self.path("outside/secret")).unwrap().nlink();
        let before = (outside(), links());
        let result = unpack(&[entries.concat(), vec![0; 1024]].concat()[..], &self.path("target"));
        assert_eq!(outside(), before.0);
        assert!(links() <= before.1);
        result
    }
}

#[test]
fn modes_times_and_both_kinds_of_link_are_kept() {
    let fixture = Fixture::new();
    let entries = [
        entry(Directory, "./sealed/", 0o555, ""),
        entry(Regular, "sealed/run", 0o750, "x"),
        entry(Link, "again", 0, "sealed/run"),
        entry(Link, "again", 0, "sealed/run"),
        entry(Symlink, "away", 0, "../outside//secret"),
    ];
    fixture.unpack(&entries).unwrap();
    assert_eq!((fixture.mode("target/sealed"), fixture.mode("target/sealed/run")), (0o555, 0o750));
    let (folder, again) =
        (fixture.path("target/sealed").metadata().unwrap(), fixture.path("target/again").metadata().unwrap());
    assert_eq!((folder.mtime(), again.mtime(), again.nlink()), (1000, 1000, 2));
    assert_eq!(fs::read_link(fixture.path("target/away")).unwrap().as_os_str(), "../outside//secret");
    fs::set_permissions(fixture.path("target/sealed"), fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn names_that_lead_outside_are_refused() {
    let fixture = Fixture::new();
    let absolute = fixture.path("outside/new");
    for name in ["../outside/secret", "a/../../outside/new", "..", absolute.to_str().unwrap()] {
        for kind in [Regular, Directory, Symlink] {
            let body = if kind == Directory { "" } else { "x" };
            assert!(matches!(fixture.unpack(&[entry(kind, name, 0o777, body)]), Err(Error::Refused(_))), "{name}");
        }
    }
}

#[test]
fn no_link_is_followed_whether_sent_or_already_there() {
    for already_there in [false, true] {
        let fixture = Fixture::new();
        let mut links = [("folder", "../outside"), ("file", "../outside/secret")].to_vec();
        if already_there {
            links.drain(..).for_each(|(name, to)| symlink(to, fixture.path("target").join(name)).unwrap());
        }
        let after_links = |last: Vec<u8>| {
            let sent = links.iter().map(|(name, to)| entry(Symlink, name, 0, to));
            fixture.unpack(&sent.chain([entry(Regular, "mine", 0o644, ""), last]).collect::<Vec<_>>())
        };
        after_links(entry(Regular, "folder/secret", 0o777, "x")).unwrap_err();
        after_links(entry(Directory, "folder/", 0o777, "")).unwrap_err();
        after_links(entry(Directory, "folder/new", 0o777, "")).unwrap_err();
        after_links(entry(Symlink, "folder/new", 0, "x")).unwrap_err();
        after_links(entry(Link, "folder/new", 0, "mine")).unwrap_err();
        after_links(entry(Link, "stolen", 0, "folder/secret")).unwrap_err();
        after_links(entry(Link, "stolen", 0, "file")).unwrap_err();
        after_links(entry(Regular, "file", 0o777, "x")).unwrap();
        assert!(fixture.path("target/file").symlink_metadata().unwrap().is_file());
    }
}

#[test]
fn a_folder_cannot_become_a_link_before_its_mode_is_set() {
    Fixture::new().unpack(&[entry(Directory, "d", 0o777, ""), entry(Symlink, "d", 0, "../outside")]).unwrap_err();
}

#[test]
fn a_hard_link_reaches_no_file_outside() {
    let fixture = Fixture::new();
    fs::hard_link(fixture.path("outside/secret"), fixture.path("target/shared")).unwrap();
    for existing in ["../outside/secret", fixture.path("outside/secret").to_str().unwrap(), "shared"] {
        assert!(matches!(fixture.unpack(&[entry(Link, "stolen", 0o777, existing)]), Err(Error::Refused(_))));
    }
    fixture.unpack(&[entry(Regular, "shared", 0o777, "new")]).unwrap();
    assert_eq!(fs::read(fixture.path("target/shared")).unwrap(), b"new");
}

#[test]
fn no_setuid_bit_device_or_pipe_is_made() {
    let fixture = Fixture::new();
    let mut entries = vec![entry(Regular, "f", 0o6755, "x"), entry(Directory, "d", 0o3755, "")];
    entries.extend([Char, Block, Fifo].map(|kind| entry(kind, "special", 0o666, "")));
    fixture.unpack(&entries).unwrap();
    assert_eq!((fixture.mode("target/f"), fixture.mode("target/d"), fixture.count("target")), (0o755, 0o755, 2));
}

#[test]
fn a_file_that_is_cut_short_leaves_the_old_one() {
    let fixture = Fixture::new();
    fs::write(fixture.path("target/f"), "old").unwrap();
    unpack(&entry(Regular, "f", 0o644, "a new text")[..515], &fixture.path("target")).unwrap_err();
    assert_eq!((fs::read(fixture.path("target/f")).unwrap(), fixture.count("target")), (b"old".into(), 1));
}

#[test]
fn an_endless_name_is_not_read_into_memory() {
    let fixture = Fixture::new();
    let mut header = Header::new_gnu();
    header.set_entry_type(GNULongName);
    header.set_size(1 << 32);
    header.set_cksum();
    let mut name = io::repeat(b'a').take(8 << 20);
    unpack(header.as_bytes().chain(&mut name), &fixture.path("target")).unwrap_err();
    assert!(name.limit() > 4 << 20);
}

/// The folder `d`, under a name of this many bytes.
fn long_name(length: usize) -> Vec<u8> {
    [entry(GNULongName, "", 0, &format!("d{}", "/".repeat(length - 1))), entry(Directory, "d", 0o755, "")].concat()
}

#[test]
fn an_archive_past_a_limit_is_refused() {
    let refusal = |entries: &[Vec<u8>]| Fixture::new().unpack(entries).err().map(|error| error.to_string());
    let assert_limit = |limit: usize, words: &str, archive: fn(usize) -> Vec<Vec<u8>>| {
        assert_eq!(refusal(&archive(limit)), None);
        assert!(refusal(&archive(limit + 1)).unwrap().contains(words), "{words}");
    };
    assert_limit(MAX_ENTRIES, "files", |count| vec![entry(Directory, "d", 0o755, ""); count]);
    assert_limit(MAX_PATH_BYTES, "too long", |length| vec![long_name(length)]);
    assert_limit(MAX_NAMES_BYTES, "too long", |all| [4000, 4000, all - 8000].map(long_name).into());
    // An extension's own header counts, and so does the entry's.
    assert_limit(MAX_HEADER_BYTES.try_into().unwrap(), "headers", |all| {
        let start = format!("{} comment=", all - 1024);
        let record = format!("{start}{}\n", "x".repeat(all - 1024 - start.len() - 1));
        vec![entry(XHeader, "", 0, &record), entry(Directory, "d", 0o755, "")]
    });
}
