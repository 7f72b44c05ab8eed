//! `sandtree sync` as a process, against file calls that are answered from a temporary folder.
#![allow(clippy::unwrap_used)]

#[path = "../../client/tests/scripted/mod.rs"]
mod scripted;

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use futures::{StreamExt, stream};
use sandtree_client::proto::{self, upload_folder_request::Part, *};
use scripted::{Script, Server, failure, wait_until};
use tokio::sync::mpsc;
use tonic::{Code, Status};

/// The sandbox refuses an upload that says it is larger.
const FREE_BYTES: u64 = 8 << 20;

/// What a test can do to the sandbox, and learn from it.
#[derive(Default)]
struct Guest {
    rollbacks: AtomicU64,
    reads: AtomicU64,
    /// Runs once, after the next read.
    after_read: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    events: Mutex<Option<mpsc::UnboundedSender<WatchFolderResponse>>>,
}

fn refusal(error: io::Error) -> Status {
    match error.kind() {
        io::ErrorKind::NotFound => failure(Code::NotFound, "FILE_NOT_FOUND"),
        io::ErrorKind::DirectoryNotEmpty => failure(Code::FailedPrecondition, "FOLDER_NOT_EMPTY"),
        _ => failure(Code::FailedPrecondition, "FILE_ERROR"),
    }
}

fn info(path: &str) -> Result<Option<FileInfo>, Status> {
    let file = fs::symlink_metadata(path).map_err(refusal)?;
    let link_target = fs::read_link(path).unwrap_or_default().display().to_string();
    let kind = if file.is_dir() {
        FileKind::Folder
    } else if file.is_file() {
        FileKind::File
    } else {
        FileKind::Link
    };
    let (size, mode, modify_time) = (file.len(), file.mode() & 0o7777, Some(file.modified().unwrap().into()));
    Ok(Some(FileInfo {
        path: path.into(),
        kind: kind.into(),
        size,
        mode,
        modify_time,
        change_time: Some(prost_types::Timestamp {
            seconds: file.ctime(),
            nanos: file.ctime_nsec().try_into().unwrap(),
        }),
        link_target,
        ..Default::default()
    }))
}

fn serve(guest: &Arc<Guest>) -> Server {
    let (for_epoch, for_reads, for_watch) = (guest.clone(), guest.clone(), guest.clone());
    Script::default()
        .unary("GetSandbox", move |_: GetSandboxRequest| {
            let sandbox = proto::Sandbox { epoch: 1 + for_epoch.rollbacks.load(SeqCst), ..Default::default() };
            Ok(GetSandboxResponse { sandbox: Some(sandbox) })
        })
        .unary("StatFile", |request: StatFileRequest| Ok(StatFileResponse { info: info(&request.file.unwrap().path)? }))
        .unary("ListFolder", |request: ListFolderRequest| {
            let entries = fs::read_dir(request.folder.unwrap().path).map_err(refusal)?;
            let entries = entries.filter_map(|entry| info(entry.ok()?.path().to_str()?).ok()?).collect();
            Ok(ListFolderResponse { entries, ..Default::default() })
        })
        .unary("ReadFile", move |request: ReadFileRequest| {
            let path = request.file.unwrap().path;
            let data = fs::read(&path).map_err(refusal)?;
            if data == b"unreadable" {
                return Err(failure(Code::PermissionDenied, "FILE_PERMISSION"));
            }
            for_reads.reads.fetch_add(1, SeqCst);
            for_reads.after_read.lock().unwrap().take().into_iter().for_each(|action| action());
            Ok(ReadFileResponse { data: data.into() })
        })
        .unary("MakeFolder", |request: MakeFolderRequest| {
            let path = request.folder.unwrap().path;
            fs::create_dir_all(&path).map_err(refusal)?;
            Ok(MakeFolderResponse { info: info(&path)? })
        })
        .unary("RemoveFile", |request: RemoveFileRequest| {
            let path = request.file.unwrap().path;
            fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)).map_err(refusal)
        })
        .unary("SetFileAttributes", |request: SetFileAttributesRequest| {
            let path = request.file.unwrap().path;
            fs::set_permissions(&path, fs::Permissions::from_mode(request.mode.unwrap())).map_err(refusal)?;
            Ok(SetFileAttributesResponse { info: info(&path)? })
        })
        .duplex("UploadFolder", |parts: tonic::Streaming<UploadFolderRequest>| {
            stream::once(async {
                let (mut folder, mut archive) = (String::new(), Vec::new());
                for part in parts.collect::<Vec<_>>().await {
                    let part = part?;
                    if part.expected_bytes > FREE_BYTES {
                        return Err(failure(Code::ResourceExhausted, "NO_SPACE"));
                    }
                    match part.part.unwrap() {
                        Part::Folder(at) => folder = at.path,
                        Part::Data(data) => archive.extend(data),
                        Part::TotalBytes(total) => assert_eq!(total, archive.len() as u64),
                    }
                }
                tar::Archive::new(&archive[..]).unpack(folder).map_err(refusal)
            })
        })
        .stream("WatchFolder", move |_: WatchFolderRequest| {
            let (sender, receiver) = mpsc::unbounded_channel();
            sender.send(WatchFolderResponse::default()).unwrap();
            *for_watch.events.lock().unwrap() = Some(sender);
            tokio_stream::wrappers::UnboundedReceiverStream::new(receiver).map(Ok)
        })
        .serve()
}

/// The folders `here`, `there` and `home`.
struct Scene {
    folder: tempfile::TempDir,
    guest: Arc<Guest>,
    server: Server,
}

impl Scene {
    fn empty() -> Self {
        let guest = Arc::default();
        Self { folder: tempfile::tempdir().unwrap(), server: serve(&guest), guest }
    }

    /// With these files synced from here.
    fn new(files: &[(&str, &str)]) -> Self {
        let scene = Self::empty();
        files.iter().for_each(|(name, text)| scene.write(&format!("here/{name}"), text));
        scene.sync();
        scene
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// Git's global configuration is the scene's `gitconfig` and `git/ignore`.
    fn git_settings(&self) -> [(&str, PathBuf); 2] {
        [("GIT_CONFIG_GLOBAL", self.path("gitconfig")), ("XDG_CONFIG_HOME", self.path(""))]
    }

    fn sh(&self, script: &str) -> String {
        let script = format!("commit() {{ git -c user.name=a -c user.email=a@a.test commit -qm a; }}; {script}");
        let mut sh = Command::new("sh");
        let output = sh.args(["-ec", &script]).current_dir(self.path("")).envs(self.git_settings()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// The names of the files in the sandbox.
    fn sent(&self) -> String {
        self.sh("cd there; find . -type f | cut -c3- | LC_ALL=C sort | xargs")
    }

    fn command(&self) -> Command {
        let mut sync = Command::new(env!("CARGO_BIN_EXE_sandtree"));
        sync.env("SANDTREE_URL", self.server.url())
            .env("SANDTREE_TOKEN", "token")
            .env("SANDTREE_HOME", self.path("home"))
            .envs(self.git_settings());
        sync.arg("sync").arg(self.path("here")).arg(format!("sb-1:{}", self.path("there").display()));
        sync
    }

    /// Whether it succeeded, and all that it said.
    fn try_sync(&self) -> (bool, String) {
        let output = self.command().output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    fn sync(&self) -> String {
        let (succeeded, said) = self.try_sync();
        assert!(succeeded, "{said}");
        said
    }

    /// Each file's text and each link's target, as `name=text`, in order.
    fn files(&self, side: &str) -> String {
        fn walk(folder: &Path, root: &Path, found: &mut BTreeMap<String, String>) {
            for path in fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()) {
                let name = path.strip_prefix(root).unwrap().display().to_string();
                match fs::read_link(&path) {
                    Ok(target) => drop(found.insert(name, format!("->{}", target.display()))),
                    Err(_) if path.is_dir() => walk(&path, root, found),
                    Err(_) => drop(found.insert(name, fs::read_to_string(path).unwrap_or_default())),
                }
            }
        }
        let mut found = BTreeMap::new();
        walk(&self.path(side), &self.path(side), &mut found);
        found.iter().map(|(name, text)| format!("{name}={text}")).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn both_have(&self, files: &str) {
        assert_eq!([self.files("here"), self.files("there")], [files, files]);
    }
}

#[test]
fn edits_removals_modes_and_links_go_both_ways_and_then_all_is_quiet() {
    let scene = Scene::new(&[("a", "1"), ("b", "2"), ("d/c", "3"), ("e/f", "4")]);
    assert_eq!((scene.sync(), scene.guest.reads.load(SeqCst)), (String::new(), 0));
    scene.write("there/a", "5");
    fs::remove_dir_all(scene.path("there/d")).unwrap();
    fs::remove_dir_all(scene.path("here/e")).unwrap();
    scene.write("here/e", "6");
    symlink("./x//y/", scene.path("here/link")).unwrap();
    fs::set_permissions(scene.path("here/a"), fs::Permissions::from_mode(0o700)).unwrap();
    fs::set_permissions(scene.path("there/b"), fs::Permissions::from_mode(0o4750)).unwrap();
    scene.sync();
    scene.both_have("a=5 b=2 e=6 link=->./x//y/");
    assert_eq!(["there/a", "here/b"].map(|name| scene.path(name).metadata().unwrap().mode() & 0o7777), [0o700, 0o750]);
    let home = scene.files("home");
    assert!(home.contains("/d/c=3") && home.contains("/a=1"), "a removed or replaced local file goes to the trash");
    assert_eq!(scene.sync(), "");
}

#[test]
fn a_conflict_is_named_and_both_versions_are_on_both_sides() {
    let scene = Scene::new(&[("a", "old")]);
    scene.write("here/a", "mine");
    scene.write("there/a", "theirs");
    assert!(scene.sync().contains("conflict a: "));
    scene.both_have("a=mine a.conflict-1=theirs");
}

#[test]
fn what_either_side_ignores_stays_where_it_is() {
    let scene =
        Scene::new(&[("sub/.gitignore", "*.o"), ("sub/mine.o", "1"), (".git/info/exclude", "key"), ("key", "2")]);
    ["sub/theirs.o", "top.o", ".git/hooks/x"].iter().for_each(|name| scene.write(&format!("there/{name}"), "3"));
    scene.write("there/.gitignore", "!key");
    scene.sync();
    assert_eq!(scene.files("here"), ".git/info/exclude=key key=2 sub/.gitignore=*.o sub/mine.o=1 top.o=3");
    assert_eq!(scene.files("there"), ".git/hooks/x=3 .gitignore=!key sub/.gitignore=*.o sub/theirs.o=3 top.o=3");
}

#[test]
fn all_of_gits_rules_count_in_a_folder_of_a_repository_a_worktree_and_a_submodule() {
    let app = "mkdir -p repo/app/out; cd repo; git init -q; printf 'parent\nout/\n*.lock\n' > .gitignore
        touch app/a.lock app/out/tracked; git add -f .; commit; echo /app/private > .git/info/exclude";
    for (layout, global) in [
        ("ln -s repo/app ../here", "mkdir git; echo global > git/ignore"),
        (
            "git worktree add -q ../tree; ln -s tree/app ../here",
            r"echo global > 'my rules'; git config -f included core.excludesFile $PWD/my\ rules
            git config --global include.path included",
        ),
        (
            "git init -q ../outer; cd ../outer; git -c protocol.file.allow=always submodule -q add $PWD/../repo inner
            echo /app/private > .git/modules/inner/info/exclude; ln -s outer/inner/app ../here",
            "echo global > rules; git -C here config core.excludesFile $PWD/rules",
        ),
    ] {
        let scene = Scene::empty();
        scene.sh(&format!("({app}; {layout}); {global}; cd here; touch parent private global b.lock out/built new"));
        scene.sync();
        assert_eq!(scene.sent(), "a.lock new out/tracked", "{layout}");
    }
}

#[test]
fn a_repository_inside_the_folder_has_its_own_rules_and_tracked_files_go_both_ways() {
    let scene = Scene::empty();
    scene.sh("git init -q here/inner; cd here; echo '*.lock' > .gitignore; cd inner; echo private > .git/info/exclude
        touch private a.lock b.lock; git add a.lock");
    scene.sync();
    assert_eq!(scene.sent(), ".gitignore inner/a.lock");
    scene.write("there/inner/a.lock", "theirs");
    assert!(scene.sync().contains("received inner/a.lock"));
}

#[test]
fn an_ignore_file_means_what_it_does_to_git() {
    let names = "a b 'a b' {a,b} 1.key x.key '#c' '!d' café sub/a sub/deep/a '[e'";
    for text in [
        r"\357\273\277a\r\nb\r",
        r"# caf\351\na\ncaf\303\251",
        r"a  \n b\n\\#c\n\\!d",
        r"{a,b}\n[[:digit:]].key\n[e",
        r"*\n!*/\n!.gitignore\n!sub/a",
        r"/a\nsub/**/a",
        r"\377\376a\0\n\0",
    ] {
        let scene = Scene::empty();
        let by_git = scene.sh(&format!(
            "git init -q here; cd here; mkdir -p sub/deep; touch {names}; printf '{text}' > .gitignore
            git ls-files -z --others --exclude-standard | xargs -0"
        ));
        scene.sync();
        assert_eq!(scene.sent(), by_git, "{text}");
    }
}

#[test]
fn a_folder_that_is_all_ignored_is_not_passed_over_in_silence() {
    let scene = Scene::empty();
    scene.sh("git init -q; echo '*' > .gitignore; mkdir here; touch here/a");
    assert!(scene.sync().contains("git ignores all that is in"));
}

#[test]
fn the_sandbox_may_make_git_ignore_more_and_never_less() {
    for change in [
        ": > .gitignore",
        "rm .gitignore",
        "ln -sf a .gitignore",
        "rm .gitignore; mkdir .gitignore; touch .gitignore/x",
        "echo '!.env' >> .gitignore",
        "echo '!*' > sub/.gitignore",
        ": > excludes",
        ": > settings",
    ] {
        let scene = Scene::empty();
        scene.sh("git init -q here; cd here; git config include.path ../settings; mkdir sub; echo .env > .gitignore
            git config -f settings core.excludesFile excludes; echo key > excludes; touch a .env sub/.env key");
        scene.sync();
        let before = scene.files("here");
        scene.sh(&format!("cd there; {change}"));
        for _ in 0..2 {
            assert!(scene.sync().contains("could make git ignore less"), "{change}");
        }
        assert_eq!(scene.files("here"), before, "{change}");
        assert!(!scene.sent().contains(".env") && !scene.sent().contains("key"), "{change}");
    }

    let scene =
        Scene::new(&[(".gitignore", "a\n"), ("gone/.gitignore", "b"), ("stays/.gitignore", "c"), ("stays/c", "")]);
    scene.sh("cd there; echo more >> .gitignore; rm -r gone stays");
    assert!(!scene.sync().contains("ignore less"));
    assert_eq!(scene.files("here"), ".gitignore=a\nmore\n stays/.gitignore=c stays/c=");
    // The user takes a change by making it too.
    scene.sh("echo other > there/.gitignore");
    scene.sync();
    scene.sh("cp there/.gitignore here; touch here/a");
    assert_eq!(scene.sync(), "sent a\n");
}

#[test]
fn a_change_that_keeps_the_size_and_the_time_is_seen() {
    let scene = Scene::new(&[("a", "1")]);
    for (side, text) in [("there", "2"), ("there", "3"), ("here", "4")] {
        scene.sh(&format!("touch -r {side}/a time; printf {text} > {side}/a; touch -r time {side}/a"));
        scene.sync();
        scene.both_have(&format!("a={text}"));
    }
}

#[test]
fn new_files_that_cannot_all_fit_are_not_sent_and_edits_still_are() {
    let scene = Scene::new(&[("edited", "1")]);
    scene.sh(&format!("cd here; printf 2 > edited; mkdir d; truncate -s {} a b d/c", FREE_BYTES / 2));
    let output = scene.command().output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("can't send the new files"), "{output:?}");
    assert_eq!(
        (output.status.code(), scene.sent(), scene.sh("cat there/edited")),
        (Some(1), "edited".into(), "2".into())
    );
}

#[test]
fn a_local_program_that_holds_a_file_open_loses_no_write() {
    let scene = Scene::new(&[("replaced", "1"), ("removed", "2"), ("stays", "")]);
    let open = ["here/replaced", "here/removed"].map(|name| fs::File::options().append(true).open(scene.path(name)));
    scene.sh("printf 3 > there/replaced; rm there/removed");
    assert!(scene.sync().contains("the local version is kept as replaced.conflict-1"));
    open.into_iter().for_each(|file| io::Write::write_all(&mut file.unwrap(), b"late").unwrap());
    scene.sync();
    scene.both_have("removed.conflict-1=2late replaced=3 replaced.conflict-1=1late stays=");
}

#[test]
fn a_rollback_undoes_the_sandboxes_changes_here_too_and_keeps_the_users() {
    let scene = Scene::new(&[("edited", "1"), ("removed", "2")]);
    scene.sh(
        "cp -a there snapshot; cd there; printf bad > edited; rm removed; mkdir d e; printf 3 | tee d/a e/a adopted",
    );
    scene.sync();
    scene.sh("cd here; printf mine | tee adopted e/mine touched");
    scene.sync();
    scene.write("there/touched", "tidied");
    scene.sync();

    scene.sh("rm -r there; mv snapshot there");
    scene.guest.rollbacks.store(1, SeqCst);
    assert!(scene.sync().contains("rolled back"));
    scene.both_have("adopted=mine e/mine=mine edited=1 removed=2 touched=tidied");
    assert!(!scene.path("here/d").exists());
    assert!(["/edited=bad", "/d/a=3"].iter().all(|kept| scene.files("home").contains(kept)));

    // To before the first sync.
    scene.sh("rm -r there");
    scene.guest.rollbacks.store(2, SeqCst);
    scene.sync();
    scene.both_have("adopted=mine e/mine=mine edited=1 removed=2 touched=tidied");
}

#[test]
fn a_rollback_destroys_no_local_work_even_in_the_middle_of_a_scan() {
    let scene = Scene::new(&[("a", "work"), ("b", "more"), ("c", "same")]);
    scene.write("there/a", "older");
    fs::remove_file(scene.path("there/b")).unwrap();
    let guest = scene.guest.clone();
    *scene.guest.after_read.lock().unwrap() = Some(Box::new(move || guest.rollbacks.store(1, SeqCst)));
    assert!(scene.sync().contains("rolled back"));
    scene.both_have("a=work a.conflict-1=older b=more c=same");
}

#[test]
fn a_root_that_vanished_or_was_emptied_is_filled_again() {
    for (side, made_again) in [("here", false), ("here", true), ("there", false), ("there", true)] {
        let scene = Scene::new(&[("a", "1"), ("d/b", "2")]);
        fs::remove_dir_all(scene.path(side)).unwrap();
        if made_again {
            fs::create_dir(scene.path(side)).unwrap();
        }
        assert!(scene.sync().contains("removes nothing"));
        scene.both_have("a=1 d/b=2");
    }
}

#[test]
fn an_edit_made_during_a_round_is_not_overwritten() {
    let scene = Scene::new(&[("a", "old"), ("b", "old")]);
    scene.write("there/a", "theirs");
    scene.write("here/b", "mine");
    let late = [scene.path("here/a"), scene.path("there/b")];
    *scene.guest.after_read.lock().unwrap() =
        Some(Box::new(move || late.iter().for_each(|path| fs::write(path, "late").unwrap())));
    scene.sync();
    scene.both_have("a=late a.conflict-1=theirs b=mine b.conflict-1=late");
}

#[test]
fn a_file_that_cannot_be_read_is_reported_and_does_not_look_removed() {
    let scene = Scene::new(&[("a", "1"), ("b", "2")]);
    scene.write("there/a", "unreadable");
    scene.write("there/b", "3");
    let (succeeded, said) = scene.try_sync();
    assert!(!succeeded && said.contains("left out a"), "{said}");
    assert_eq!(scene.files("here"), "a=1 b=3");
}

#[test]
fn a_link_that_becomes_a_folder_leads_no_write_outside() {
    let scene = Scene::new(&[("a", "1")]);
    scene.write("outside/x", "safe");
    symlink("../outside", scene.path("there/d")).unwrap();
    scene.sync();
    fs::remove_file(scene.path("there/d")).unwrap();
    scene.write("there/d/x", "theirs");
    scene.sync();
    scene.both_have("a=1 d/x=theirs");
    assert_eq!(scene.files("outside"), "x=safe");
}

#[test]
fn a_watch_follows_both_sides_and_stops_when_the_local_folder_goes() {
    let scene = Scene::new(&[("d/a", "1")]);
    let mut watch = scene.command().arg("--watch").stdout(Stdio::null()).spawn().unwrap();
    scene.write("here/d/b", "2");
    wait_until("the local file arrives", || scene.files("there") == "d/a=1 d/b=2");
    let (succeeded, said) = scene.try_sync();
    assert!(!succeeded && said.contains("another `sandtree sync`"), "{said}");

    scene.write("there/d/a", "3");
    let report = || {
        let events = vec![FileEvent { kind: FileEventKind::Modified.into(), path: "d/a".into(), is_folder: false }];
        scene.guest.events.lock().unwrap().as_ref().unwrap().send(WatchFolderResponse { events }).unwrap();
    };
    report();
    wait_until("the sandbox's edit arrives", || scene.files("here") == "d/a=3 d/b=2");
    for text in ["4", "5", "6", "3"] {
        scene.write("there/d/a", text);
        report();
        wait_until("the next edit arrives", || scene.files("here") == format!("d/a={text} d/b=2"));
    }
    scene.write("here/d/b", "4");
    wait_until("the local edit arrives", || scene.files("there") == "d/a=3 d/b=4");

    fs::rename(scene.path("here"), scene.path("moved")).unwrap();
    wait_until("it stops", || watch.try_wait().unwrap().is_some());
    assert_eq!((watch.wait().unwrap().code(), scene.files("there")), (Some(1), "d/a=3 d/b=4".into()));
    // The user's version, and the sandbox's last in each hour.
    let home = scene.files("home");
    assert!(home.contains("/d/a=1") && home.contains("/d/a=6") && home.matches("/d/a=").count() <= 3, "{home}");
}

#[test]
fn what_is_too_deep_or_too_large_is_named_and_the_rest_goes_on() {
    let (deepest, rules) = (format!("{}f", "d/".repeat(99)), "#".repeat(1 << 20));
    let scene = Scene::new(&[(&deepest, "1"), ("fits/.gitignore", &rules)]);
    assert!([&deepest, "fits/.gitignore"].iter().all(|name| scene.path("there").join(name).exists()));
    let past = [&format!("{}f", "d/".repeat(100)), "over/.gitignore", "large"];
    scene.write(&format!("here/{}", past[0]), "2");
    scene.write("here/over/.gitignore", &(rules + "#"));
    fs::File::create(scene.path("here/large")).unwrap().set_len((1 << 30) + 1).unwrap();
    scene.write("here/small", "3");
    let (succeeded, said) = scene.try_sync();
    assert!(["100 folders deep", "1 MiB", "1 GiB"].iter().all(|words| said.contains(words)), "{said}");
    assert!(!succeeded && scene.path("there/small").exists());
    assert!(past.iter().all(|name| !scene.path("there").join(name).exists()));
}
