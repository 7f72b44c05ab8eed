//! Walks and patches of two folders on this machine, held against real git.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sandtree_common::{Error, Reason, Result};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{
    index::Index,
    side::{Entry, Source},
    walk::{Ancestry, Purpose},
};
use crate::wire::{self, Survey, survey::Kind as Ask};

const UNRELATED: Ancestry = Ancestry { same_image: false, diverged: None };
const PATCH: Purpose = Purpose::Patch { track_all: false };

/// Answers surveys about a folder, as if it were a root.
struct Local {
    root: PathBuf,
    /// Has the last word on each entry.
    adjust: fn(&mut Entry),
    /// The paths that were scanned, hashed or gathered.
    asked: Mutex<Vec<String>>,
}

impl Local {
    fn both(top: &TempDir, adjust: fn(&mut Entry)) -> [Self; 2] {
        ["from", "to"].map(|name| Self { root: top.path().join(name), adjust, asked: Mutex::default() })
    }

    fn entry(&self, folder: u32, path: &Path) -> Entry {
        let metadata = path.symlink_metadata().unwrap();
        let mut entry = Entry {
            folder,
            name: Bytes::copy_from_slice(path.file_name().unwrap().as_bytes()),
            mode: metadata.mode(),
            size: metadata.len(),
            link_target: Bytes::copy_from_slice(path.read_link().unwrap_or_default().as_os_str().as_bytes()),
            written: true,
            ..Entry::default()
        };
        (self.adjust)(&mut entry);
        entry
    }
}

impl Source for &Local {
    async fn ask(&self, folder: &str, survey: Survey, _: usize) -> Result<Bytes> {
        if let Some(Ask::Locate(_)) = survey.kind {
            let found = self.root.join(&folder[1..]).canonicalize().ok().filter(|path| path.is_dir());
            let root = self.root.canonicalize().unwrap();
            let found = found.and_then(|path| Some(format!("/{}", path.strip_prefix(root).ok()?.display()).into()));
            return found.ok_or_else(|| Error::new(Reason::FileNotFound, "no such folder"));
        }
        let mut output = Vec::new();
        for (index, path) in (0..).zip(&survey.paths) {
            self.asked.lock().push(String::from_utf8_lossy(path).into());
            let path = self.root.join(OsStr::from_bytes(&path[1..]));
            match survey.kind {
                Some(Ask::Scan(_)) => {
                    for found in path.read_dir().unwrap() {
                        output.extend(self.entry(index, &found.unwrap().path()).encode_length_delimited_to_vec());
                    }
                }
                Some(Ask::Hash(_)) => output.extend(&Sha256::digest(fs::read(path).unwrap())[..16]),
                _ => output.extend(fs::read(path).unwrap()),
            }
        }
        Ok(output.into())
    }
}

async fn patch(sides: &[Local; 2], folder: &str) -> Result<Vec<u8>> {
    Ok(super::patch::patch(super::locate(sides.each_ref(), folder).await?, UNRELATED, false).await?.concat())
}

async fn changed(sides: &[Local; 2], folder: &str, ancestry: Ancestry, purpose: Purpose) -> Vec<String> {
    let mut sides = super::locate(sides.each_ref(), folder).await.unwrap();
    let changes = super::walk::changes(&mut sides, ancestry, purpose).await.unwrap();
    changes.iter().map(|change| String::from_utf8_lossy(&change.path[1..]).into()).collect()
}

fn sh(top: &TempDir, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(top).env("GIT_CEILING_DIRECTORIES", top.path());
    let output = shell.env("GIT_CONFIG_GLOBAL", "/dev/null").env("XDG_CONFIG_HOME", top.path()).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn made(script: &str) -> TempDir {
    let top = tempfile::tempdir().unwrap();
    sh(&top, &format!("mkdir from to; {script}"));
    top
}

/// Git's mode and the bytes, by path.
type Tree = BTreeMap<PathBuf, (u32, Vec<u8>)>;

fn read_tree(root: &Path) -> Tree {
    let (mut tree, mut folders) = (Tree::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let (name, metadata) = (path.strip_prefix(root).unwrap().to_owned(), path.symlink_metadata().unwrap());
            if metadata.is_dir() {
                folders.push(path);
            } else if let Ok(target) = path.read_link() {
                tree.insert(name, (0, target.as_os_str().as_bytes().into()));
            } else {
                tree.insert(name, (if metadata.mode() & 0o100 == 0 { 0o644 } else { 0o755 }, fs::read(path).unwrap()));
            }
        }
    }
    tree
}

fn write_tree(root: &Path, tree: &Tree) {
    for (name, (mode, bytes)) in tree {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if *mode == 0 {
            symlink(OsStr::from_bytes(bytes), path).unwrap();
        } else {
            fs::write(&path, bytes).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(*mode)).unwrap();
        }
    }
}

fn edit(random: &mut StdRng, bytes: &[u8]) -> Vec<u8> {
    const LINES: [&[u8]; 10] =
        [b"a\n", b"b\n", b"\n", b"c\r\n", b"-- x\n", b"\\ y\n", b"@@ -1 +1 @@\n", b" \t\n", b"\xff\r", b"no end"];
    let mut lines: Vec<_> = bytes.split_inclusive(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
    for _ in 0..if lines.is_empty() { random.random_range(0..60) } else { random.random_range(1..5) } {
        let at = random.random_range(0..=lines.len());
        match random.random_range(0..4) {
            0 if at < lines.len() => drop(lines.remove(at)),
            1 => lines.insert(at, format!("{}\n", random.random::<u16>()).into()),
            _ => lines.insert(at, LINES.choose(random).unwrap().to_vec()),
        }
    }
    lines.concat()
}

fn mutate(random: &mut StdRng, tree: &mut Tree) {
    const NAMES: [&[u8]; 9] = [b"a", b"b", b"a b", b" e ", b"q\"\\", b"\xff\xc3\xa9", b"t\tn\n", b"-x", b"a.b"];
    let known: Vec<_> = tree.keys().cloned().collect();
    let name = |random: &mut StdRng| PathBuf::from(OsStr::from_bytes(NAMES.choose(random).unwrap()));
    let path = match known.choose(random) {
        Some(path) if random.random_bool(0.6) => path.clone(),
        _ => (0..random.random_range(1..4)).map(|_| name(random)).collect(),
    };
    let (mode, bytes) = tree.remove(&path).filter(|(mode, _)| *mode != 0).unwrap_or((0o644, Vec::new()));
    tree.retain(|other, _| !other.starts_with(&path) && !path.starts_with(other));
    let version = match random.random_range(0..12) {
        0 => return,
        1 => (0, name(random).as_os_str().as_bytes().into()),
        2 => (mode ^ 0o111, bytes),
        3 => (mode ^ 0o111, edit(random, &bytes)),
        4 => (mode, Vec::new()),
        5 => (mode, (0..random.random_range(0..200)).map(|_| random.random()).chain([0]).collect()),
        6 => (mode, bytes.into_iter().rev().collect()),
        _ => (mode, edit(random, &bytes)),
    };
    tree.insert(path, version);
}

#[tokio::test]
async fn git_applies_any_patch_in_both_directions() {
    for seed in 0..150 {
        let (mut random, top) = (StdRng::seed_from_u64(seed), made("mkdir copy"));
        let mut from = Tree::new();
        (0..25).for_each(|_| mutate(&mut random, &mut from));
        let mut to = from.clone();
        (0..15).for_each(|_| mutate(&mut random, &mut to));
        for (name, tree) in [("from", &from), ("to", &to), ("copy", &from)] {
            write_tree(&top.path().join(name), tree);
        }
        let patch = patch(&Local::both(&top, |_| {}), "/").await.unwrap();
        fs::write(top.path().join("patch"), &patch).unwrap();
        let apply = |flag: &str| {
            sh(&top, &format!("cd copy; git apply --whitespace=nowarn {flag} ../patch # seed {seed}"));
            read_tree(&top.path().join("copy"))
        };
        let shown = String::from_utf8_lossy(&patch);
        assert!(apply("") == to, "seed {seed}:\n{shown}");
        let mut back = apply("-R");
        // Some versions of git bring back whatever a patch deleted as a plain file, from their own patches too.
        for (path, (mode, _)) in &from {
            let deleted = to.get(path).is_none_or(|(new_mode, _)| (*mode == 0) != (*new_mode == 0));
            if let Some((restored @ 0o644, _)) = back.get_mut(path).filter(|_| deleted) {
                *restored = *mode;
            }
        }
        assert!(back == from, "seed {seed}, reversed:\n{shown}");
    }
}

#[tokio::test]
async fn a_text_patch_reads_as_gits_own() {
    let top = made("seq 30 > from/f; seq 30 | sed '2d; 9s/9/x/; 20a y' | head -c -1 > to/f; echo new > to/g");
    let gits =
        sh(&top, "mv from a; mv to b; git diff --no-index --no-prefix --full-index a b || true; mv a from; mv b to");
    let ours = String::from_utf8(patch(&Local::both(&top, |_| {}), "/").await.unwrap()).unwrap();
    assert_eq!(ours, gits.replace("--git b/g", "--git a/g"));
}

#[tokio::test]
async fn a_patch_leaves_out_what_git_ignores_and_never_looks_into_it() {
    let top = made(
        r"cd to; echo '*' > .gitignore; git init -q repo; cd repo
        printf '*.log\r\n/app/top\nnode_modules/\n{x,y}\n[\n' > .gitignore
        mkdir -p app/node_modules/p app/sub/build app/other; cd app
        printf '!keep.log\nbuild/*\n!build/yes\n/only\n' > sub/.gitignore
        cp -a ../../. ../../../from
        touch a.log top x '{x,y}' node_modules/p/f other/node_modules other/keep.log other/only
        cd sub; touch top keep.log b.log only build/no build/yes",
    );
    let expected = sh(&top, "cd to/repo/app; git ls-files --others --exclude-standard | grep -v gitignore");
    let sides = Local::both(&top, |_| {});
    assert_eq!(changed(&sides, "/repo/app", UNRELATED, PATCH).await, expected.lines().collect::<Vec<_>>());
    let expected = sh(&top, "cd to/repo; git ls-files --others --exclude-standard | grep -v gitignore");
    assert_eq!(changed(&sides, "/repo", UNRELATED, PATCH).await, expected.lines().collect::<Vec<_>>());
    assert!(!sides[1].asked.lock().iter().any(|path| path.contains("node_modules") || path.contains(".git/objects")));
}

#[tokio::test]
async fn a_change_to_the_ignore_rules_hides_nothing() {
    let top = made(
        r"cd from; git init -q; printf '*.log\nout/\n' > .gitignore; mkdir out; touch edited out/gone; cp -a . ../to
        cd ../to; printf '*.log\nedited\nadded\n' > .gitignore; echo x > edited; rm out/gone; touch added a.log out/new
        mkdir new; echo '*' > new/.gitignore; touch new/f new/b.log",
    );
    let sides = Local::both(&top, |_| {});
    let expected = [".gitignore", "added", "edited", "new/.gitignore", "new/f", "out/new"];
    assert_eq!(changed(&sides, "/", UNRELATED, PATCH).await, expected);
    assert_eq!(changed(&sides, "/new", UNRELATED, PATCH).await, [".gitignore", "f"]);
}

/// In a repository that `init` makes in the current folder, changes ignored files, of which some are tracked.
fn with_ignored_changes(init: &str) -> TempDir {
    made(&format!(
        r"mkdir from/repo; cd from/repo; {init}; printf '*.log\ndist/\n' > .gitignore; long=$(printf %0200d 0)
        mkdir -p dist/deep dist/other; touch a.log a.log.log gone.log dist/$long dist/deep/b dist/deep/c dist/other/d
        git add -f a.log gone.log dist/$long dist/deep/b; git add -N .gitignore; cp -a ../. ../../to; cd ../../to/repo
        for file in a.log a.log.log dist/deep/* dist/other/d; do echo x > $file; done; rm gone.log
        touch forced.log new.log dist/new; git rm -qf --cached a.log; git add -f forced.log"
    ))
}

#[tokio::test]
async fn a_patch_has_the_ignored_files_that_git_tracks_in_either_snapshot() {
    let inits = [
        "git init -q",
        "git init -q; git config index.version 4",
        "git init -q --object-format=sha256",
        "git init -q --separate-git-dir ../kept; echo 'gitdir: ../kept' > .git",
    ];
    for init in inits {
        let top = with_ignored_changes(init);
        let sides = Local::both(&top, |_| {});
        let expected = ["a.log", "dist/deep/b", "forced.log", "gone.log"];
        assert_eq!(changed(&sides, "/repo", UNRELATED, PATCH).await, expected, "{init}");
        assert!(!sides[1].asked.lock().iter().any(|path| path.contains("dist/other")), "{init}");
    }
}

#[tokio::test]
async fn every_file_of_the_first_snapshot_is_tracked_if_asked_or_if_its_index_is_unreadable_or_too_large() {
    let cases = [
        ("rm -r .git", Purpose::Patch { track_all: true }),
        ("git update-index --split-index", PATCH),
        ("truncate -s 100 .git/index", PATCH),
        ("truncate -s 67108865 .git/index", PATCH),
        ("rm -r .git; echo 'gitdir: /missing' > .git", PATCH),
    ];
    for (script, purpose) in cases {
        let top = with_ignored_changes("git init -q");
        sh(&top, &format!("cd from/repo; {script}"));
        let sides = Local::both(&top, |_| {});
        let expected = ["a.log", "a.log.log", "dist/deep/b", "dist/deep/c", "dist/other/d", "forced.log", "gone.log"];
        assert_eq!(changed(&sides, "/repo", UNRELATED, purpose).await, expected, "{script}");
        assert!(!script.contains("67108865") || !sides[0].asked.lock().contains(&"/repo/.git/index".into()));
    }
}

#[test]
fn a_damaged_index_causes_no_panic_and_its_paths_are_limited() {
    for version in [3, 4] {
        let top = with_ignored_changes(&format!("git init -q; git config index.version {version}"));
        let whole = fs::read(top.path().join("from/repo/.git/index")).unwrap();
        let room = Index::parse(&whole, usize::MAX).unwrap().path_bytes();
        assert!(Index::parse(&whole, room).is_some() && Index::parse(&whole, room - 1).is_none());
        for at in 0..whole.len() {
            assert!(Index::parse(&whole[..at], room).is_none());
            let altered = [&whole[..at], &[0xff], &whole[at + 1..]].concat();
            assert!(Index::parse(&altered, room).is_none_or(|index| index.path_bytes() <= room));
        }
    }
}

#[tokio::test]
async fn a_removed_folder_keeps_its_own_ignore_rules() {
    let top = made("mkdir -p from/gone/out; echo out > from/gone/.gitignore; touch from/gone/out/f from/gone/g");
    assert_eq!(changed(&Local::both(&top, |_| {}), "/", UNRELATED, PATCH).await, ["gone/.gitignore", "gone/g"]);
}

#[tokio::test]
async fn a_file_over_the_limit_is_named_unless_only_its_mode_changed() {
    let top = made("truncate -s 33M from/big to/big; chmod +x to/big");
    let sides = Local::both(&top, |_| {});
    assert_eq!(patch(&sides, "/").await.unwrap(), b"diff --git a/big b/big\nold mode 100644\nnew mode 100755\n");
    sh(&top, "truncate -s 32M */big; echo >> to/big");
    let error = patch(&sides, "/").await.unwrap_err();
    assert!(error.reason == Reason::LimitReached && error.message.starts_with("\"big\" has 33554433 bytes"), "{error}");
    sh(&top, "rm */big; for n in $(seq 8); do truncate -s 32M to/$n; done; echo > to/9");
    assert!(patch(&sides, "/").await.unwrap_err().message.contains("256 MiB"));
}

#[tokio::test]
async fn ignore_files_just_too_large_or_too_deep_are_refused() {
    let top = made(r"head -c 2M /dev/zero | tr '\0' '#' > to/.gitignore");
    let sides = Local::both(&top, |_| {});
    patch(&sides, "/").await.unwrap();
    sh(&top, "echo >> to/.gitignore");
    assert!(patch(&sides, "/").await.unwrap_err().message.contains("over 2 MiB"));

    sh(&top, "cd to; for n in $(seq 64); do echo x > .gitignore; mkdir d; cd d; done");
    patch(&sides, "/").await.unwrap();
    sh(&top, &format!("echo x > to/{}.gitignore", "d/".repeat(64)));
    assert!(patch(&sides, "/").await.unwrap_err().message.contains("over 64 .gitignore files"));
}

#[tokio::test]
async fn a_file_with_a_line_too_many_is_patched_as_a_binary_one() {
    let top = made("yes | head -n 250000 > to/text; yes | head -n 250001 > to/long");
    let patch = String::from_utf8(patch(&Local::both(&top, |_| {}), "/").await.unwrap()).unwrap();
    let (long, text) = patch.split_once("diff --git a/text").unwrap();
    assert_eq!([long, text].map(|part| part.contains("GIT binary patch")), [true, false]);
}

#[tokio::test]
async fn a_process_too_many_is_refused() {
    struct Running(u32);
    impl Source for Running {
        async fn ask(&self, _: &str, _: Survey, _: usize) -> Result<Bytes> {
            let process = |pid| wire::survey::Process { pid, ..Default::default() };
            Ok((0..self.0).flat_map(|pid| process(pid).encode_length_delimited_to_vec()).collect())
        }
    }
    assert_eq!(super::processes::changes(&[Running(0), Running(32_768)]).await.unwrap().len(), 32_768);
    let refusal = super::processes::changes(&[Running(0), Running(32_769)]).await.err().unwrap();
    assert_eq!(refusal.reason, Reason::LimitReached);
}

#[tokio::test]
async fn an_equal_ctime_proves_a_file_unchanged_only_from_before_the_snapshots_parted() {
    let top = made("echo 1 > from/f; echo 2 > to/f");
    let sides = Local::both(&top, |entry| entry.change_time = Some(prost_types::Timestamp { seconds: 100, nanos: 0 }));
    for (diverged, count) in [(None, 1), (Some(99), 1), (Some(100), 1), (Some(101), 0)] {
        let ancestry =
            Ancestry { same_image: true, diverged: diverged.map(|time| UNIX_EPOCH + Duration::from_secs(time)) };
        assert_eq!(changed(&sides, "/", ancestry, Purpose::List).await.len(), count, "{diverged:?}");
    }
}

#[tokio::test]
async fn what_neither_has_written_is_looked_into_only_if_the_images_differ() {
    let top = made("mkdir from/usr to/usr; echo 1 > from/usr/f; echo 2 > to/usr/f");
    let sides = Local::both(&top, |entry| entry.written = false);
    assert!(changed(&sides, "/", Ancestry { same_image: true, diverged: None }, Purpose::List).await.is_empty());
    assert_eq!(*sides[0].asked.lock(), ["/"]);
    assert_eq!(changed(&sides, "/", UNRELATED, Purpose::List).await, ["usr/f"]);
}

#[tokio::test]
async fn a_folder_must_be_in_one_of_the_snapshots() {
    let top = made("mkdir to/new; touch to/new/f");
    let sides = Local::both(&top, |_| {});
    assert_eq!(changed(&sides, "/new", UNRELATED, Purpose::List).await, ["f"]);
    assert_eq!(patch(&sides, "/missing").await.unwrap_err().reason, Reason::FileNotFound);
}
