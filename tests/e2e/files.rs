//! File calls: contents, users, whole writes, odd kinds of file, folders and watches.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use futures::TryStreamExt;
use sandtree_client::{
    ErrorReason::*,
    ReadOptions, Stream, WriteOptions,
    proto::{FileEvent, FileEventKind, FileKind},
};
use sandtree_tests::{TIME_LIMIT, TestBox, assert_fails, eventually, random_bytes, sha256};
use tokio::{io::AsyncWriteExt, time::timeout};

/// What a script printed in a local folder, less the last newline. It must succeed.
pub fn local_sh(folder: &Path, script: &str) -> String {
    let output = Command::new("bash").args(["-euc", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

/// The sizes of the files that the guest's agent is writing, which have no name yet.
pub async fn staged_bytes(sandbox: &TestBox) -> u64 {
    let sizes = sandbox
        .sh("sudo find -L /proc/1/fd -maxdepth 1 -type f '(' -links 0 -o -perm 600 ')' -printf '%s\n' || true")
        .await;
    sizes.lines().map(|size| size.parse::<u64>().unwrap()).sum()
}

#[tokio::test]
async fn a_file_is_written_and_read_exactly_whole_or_in_ranges() {
    let sandbox = TestBox::new().await;
    let (files, content) = (sandbox.files(), random_bytes(5, (3 << 20) + 17));
    let path = "new/folders/ä $(x) 'y'\n.bin";
    let info = files.write(path, content.clone()).await.unwrap();
    assert_eq!((info.path, info.size, info.mode), (format!("/home/user/{path}"), content.len() as u64, 0o644));
    assert_eq!(sandbox.sh("cat new/folders/* | sha256sum").await, format!("{}  -", sha256(&content)));
    assert!(files.read(path).await.unwrap() == content);

    let end = content.len();
    for (offset, length) in [(0, 0), (7, 1), (1 << 20, (1 << 20) + 1), (end - 3, 100), (end, 1), (usize::MAX, 1)] {
        let range = ReadOptions::default().offset(offset as u64).length(length as u64);
        let chunks: Vec<_> = files.read_stream(path, range).await.unwrap().try_collect().await.unwrap();
        assert!(chunks.concat() == content[offset.min(end)..offset.saturating_add(length).min(end)], "{offset}");
    }
    files.write(path, "").await.unwrap();
    assert_eq!(files.read(path).await.unwrap(), b"");
    assert_eq!(files.read("/proc/sys/kernel/ostype").await.unwrap(), b"Linux\n", "its size is 0");
}

#[tokio::test]
async fn files_are_described_listed_moved_changed_and_removed() {
    let sandbox = TestBox::new().await;
    let (files, root) = (sandbox.files(), sandbox.files().user("root"));
    assert_eq!(files.make_folder("a/b", Some(0o750)).await.unwrap().mode, 0o750);
    assert_eq!(files.make_folder("a/b", None).await.unwrap().mode, 0o750);
    sandbox.sh("cd a; echo hello > file; touch -d @1700000000 file; ln -s file link; cd b; touch {001..250}").await;

    let file = files.stat_target("a/link").await.unwrap();
    assert_eq!(
        (file.kind(), file.size, file.uid, &*file.owner, &*file.group),
        (FileKind::File, 6, 1000, "user", "user")
    );
    assert_eq!(file.modify_time.unwrap().seconds, 1_700_000_000);
    assert_eq!(files.stat("a/link").await.unwrap().link_target, "file");
    let kinds: Vec<_> = files.list("a").await.unwrap().iter().map(|entry| entry.kind()).collect();
    assert_eq!(kinds, [FileKind::Folder, FileKind::File, FileKind::Link]);
    let paged: Vec<_> = files.list("a/b").await.unwrap().into_iter().map(|entry| entry.path).collect();
    assert_eq!(paged, (1..=250).map(|number| format!("/home/user/a/b/{number:03}")).collect::<Vec<_>>());

    files.set_mode("a/file", 0o640).await.unwrap();
    root.set_owner("a/file", "daemon:100").await.unwrap();
    files.rename("a/file", "a/b/001").await.unwrap();
    root.rename("a", "/dev/shm/a").await.unwrap();
    let moved = sandbox.sh("ls; cd /dev/shm/a; stat -c '%a %U %g %s %Y' b/001; readlink link").await;
    assert_eq!(moved, "640 daemon 100 6 1700000000\nfile");
    // A folder that is in the image, which the overlay can't rename.
    root.rename("/etc/skel", "/etc/moved").await.unwrap();
    assert_fails(files.stat("/etc/skel").await, FileNotFound, "/etc/skel");
    files.stat("/etc/moved/.bashrc").await.unwrap();

    sandbox.sh("ln -s /dev/shm/a door").await;
    files.remove_all("door/").await.unwrap();
    files.remove("/dev/shm/a/link").await.unwrap();
    files.remove_all("/dev/shm/a").await.unwrap();
    assert_eq!(sandbox.sh("ls; ls /dev/shm").await, "");
}

#[tokio::test]
async fn calls_obey_their_users_permissions_and_errors_keep_their_kind() {
    let sandbox = TestBox::new().await;
    let (files, root) = (sandbox.files(), sandbox.files().user("root"));
    let local = tempfile::tempdir().unwrap();
    root.write_with("/srv/secret", "root's", WriteOptions::default().mode(0o600)).await.unwrap();
    sandbox.sh("mkdir full; touch full/file frozen; chmod 444 frozen; ln -s loop loop; ln -s /srv/secret spy").await;

    for path in ["/srv/secret", "spy"] {
        assert_fails(files.read(path).await, FilePermission, path);
    }
    for path in ["/srv/secret", "spy", "/srv/new", "/srv/new/deep", "frozen"] {
        assert_fails(files.write(path, "mine").await, FilePermission, path);
    }
    assert_fails(files.list("/root").await, FilePermission, "/root");
    assert_fails(files.stat("/root/.bashrc").await, FilePermission, "/root");
    assert_fails(files.watch("/root", false).await, FilePermission, "/root");
    assert_fails(files.make_folder("/srv/new", None).await, FilePermission, "/srv/new");
    assert_fails(files.remove("/srv/secret").await, FilePermission, "secret");
    assert_fails(files.rename("/srv/secret", "/dev/shm/taken").await, FilePermission, "secret");
    assert_fails(files.set_mode("/srv/secret", 0o666).await, FilePermission, "secret");
    assert_fails(files.set_owner("frozen", "root").await, FilePermission, "frozen");
    assert_fails(files.download_folder("/srv", local.path()).await, FilePermission, "secret");
    assert_fails(files.upload_folder(local.path(), "/srv/new").await, FilePermission, "/srv/new");
    assert_eq!((root.read("spy").await.unwrap(), root.list("/srv").await.unwrap().len()), (b"root's".into(), 1));
    assert_eq!(sandbox.files().user("nobody").write("/tmp/theirs", "").await.unwrap().owner, "nobody");

    assert_fails(sandbox.files().user("nemo").stat(".").await, UserNotFound, "nemo");
    assert_fails(files.read("missing").await, FileNotFound, "/home/user/missing");
    assert_fails(files.remove_all("missing").await, FileNotFound, "missing");
    assert_fails(files.rename("frozen", "missing/file").await, FileNotFound, "missing/file");
    assert_fails(files.read("full").await, IsAFolder, "full");
    assert_fails(files.write("full", "").await, IsAFolder, "full");
    assert_fails(files.list("frozen").await, NotAFolder, "frozen");
    assert_fails(files.write("frozen/below", "").await, NotAFolder, "frozen/below");
    assert_fails(files.make_folder("frozen", None).await, FileExists, "frozen");
    assert_fails(files.remove("full").await, FolderNotEmpty, "full");
    assert_fails(files.stat("").await, InvalidArgument, "empty");
    assert_fails(files.set_mode("frozen", 0o10000).await, InvalidArgument, "0o7777");
    let looped = files.read("loop").await.unwrap_err();
    assert_eq!((looped.reason(), looped.metadata("errno")), (FileError, Some("40".into())));
}

#[tokio::test]
async fn a_write_follows_links_and_keeps_the_mode_the_owner_and_other_names() {
    let sandbox = TestBox::new().await;
    let root = sandbox.files().user("root");
    sandbox.sh("echo old | tee tool one; chmod 751 tool; ln -s tool link; ln -s later/made dangling; ln one two").await;
    root.write("link", "through ").await.unwrap();
    root.write("one", "both ").await.unwrap();
    sandbox.files().write("dangling", "made ").await.unwrap();
    // A mount point.
    root.write("/etc/hosts", "127.0.0.1 localhost").await.unwrap();
    assert_eq!(sandbox.sh("cat tool two later/made /etc/hosts").await, "through both made 127.0.0.1 localhost");
    assert_eq!(sandbox.sh("stat -c '%a %U' tool one; readlink link").await, "751 user\n644 user\ntool");
}

#[tokio::test]
async fn a_write_whose_client_hangs_up_leaves_no_trace() {
    let sandbox = TestBox::new().await;
    let files = sandbox.files();
    files.write("kept", "old").await.unwrap();
    for path in ["kept", "new/file"] {
        let (mut feed, source) = tokio::io::duplex(4 << 20);
        feed.write_all(&[7; 2 << 20]).await.unwrap();
        let halfway = async {
            eventually(true, async || staged_bytes(&sandbox).await >= 1 << 20).await;
            assert_eq!(files.read("kept").await.unwrap(), b"old");
        };
        tokio::select! {
            written = files.write_from(path, source, WriteOptions::default()) => panic!("{written:?}"),
            () = halfway => {}
        }
        eventually(0, async || staged_bytes(&sandbox).await).await;
    }
    assert_eq!(sandbox.sh("ls -A | grep -v '^.bash\\|^.profile\\|^.sudo'; cat kept").await, "kept\nold");
}

#[tokio::test]
async fn no_pipe_socket_or_device_makes_a_call_hang() {
    let sandbox = TestBox::new().await;
    let root = sandbox.files().user("root");
    sandbox.sh("mkdir odd; cd odd; touch plain; mkfifo pipe; ln -s /dev/zero zero; ln -s pipe link").await;
    let bind = "import socket; socket.socket(socket.AF_UNIX).bind('odd/socket')";
    sandbox.sh(&format!("python3 -Sc \"{bind}\"")).await;
    let local = tempfile::tempdir().unwrap();
    let calls = async {
        for path in [
            "odd/pipe",
            "odd/link",
            "odd/socket",
            "odd/zero",
            "/dev/ptmx",
            if sandtree_tests::has_containers() { "/dev/tty" } else { "/dev/vda" },
        ] {
            assert_eq!(root.stat_target(path).await.unwrap().kind(), FileKind::Other);
            assert_fails(root.read(path).await, NotARegularFile, path);
            assert_fails(root.write(path, "x").await, NotARegularFile, path);
            assert_fails(root.list(path).await, NotAFolder, path);
            assert_fails(root.watch(path, true).await, NotAFolder, path);
            assert_fails(root.download_folder(path, local.path()).await, NotAFolder, path);
        }
        // A regular file, whose plain read waits for the kernel's next message.
        if !sandtree_tests::has_containers() {
            root.read("/proc/kmsg").await.unwrap();
        }
        root.rename("odd/pipe", "/dev/shm/pipe").await.unwrap();
        root.rename("/dev/shm/pipe", "odd/pipe").await.unwrap();
        root.download_folder("odd", local.path()).await.unwrap();
        root.remove_all("odd").await.unwrap();
    };
    timeout(TIME_LIMIT, calls).await.unwrap();
    assert_eq!(local_sh(local.path(), "ls"), "link\nplain\nzero");
}

#[tokio::test]
async fn a_folder_goes_in_and_comes_back_with_its_links_modes_and_times() {
    const LOOK: &str = "export LC_ALL=C; find . -mindepth 1 -printf '%p %y %m %l\n' | sort
        find . -mindepth 1 ! -type l -printf '%p %Ts\n' | sort; find . -type f -print0 | sort -z | xargs -0 cksum";
    let sandbox = TestBox::new().await;
    let (files, local) = (sandbox.files(), tempfile::tempdir().unwrap());
    let make = "mkdir -p in/{empty,locked,a/b}; cd in; seq 200000 > a/b/data; echo x | tee run locked/ro 'ä b' $'\\xff'
        touch a/$(printf 'long%.0s' {1..50}); ln -s a/b/data near; ln -s /no/where far; ln -s a folder
        chmod 755 run; chmod 400 locked/ro; chmod 500 locked; touch -d @1600000000 run a/b";
    local_sh(local.path(), make);
    let original = local_sh(&local.path().join("in"), LOOK);

    // The second time, over what is there.
    for _ in 0..2 {
        files.upload_folder(&local.path().join("in"), "deep/copy").await.unwrap();
    }
    assert_eq!(sandbox.sh(&format!("cd deep/copy; find ! -user user; {LOOK}")).await, original);
    files.download_folder("deep/copy", &local.path().join("out")).await.unwrap();
    assert_eq!(local_sh(&local.path().join("out"), LOOK), original);
    local_sh(local.path(), "chmod -R u+w .");
}

#[tokio::test]
async fn no_link_or_name_leads_a_download_or_an_upload_outside_its_folder() {
    let sandbox = TestBox::new().await;
    let (files, local) = (sandbox.files(), tempfile::tempdir().unwrap());
    let (target, outside) = (local.path().join("target"), local.path().join("outside"));
    local_sh(local.path(), "mkdir target outside; echo safe > outside/file; ln outside/file target/hard");
    let links = format!("ln -s {} folder; ln -s ../outside/file file", outside.display());
    sandbox.sh(&format!("mkdir out; cd out; {links}; echo guest | tee hard setuid; chmod 4755 setuid")).await;
    files.download_folder("out", &target).await.unwrap();
    assert_eq!(fs::read_link(target.join("folder")).unwrap(), outside);
    assert_eq!(local_sh(&target, "stat -c %a setuid; cat hard"), "755\nguest");

    // The links of the first download lie in wait for the second.
    sandbox.sh("cd out; rm file; echo guest > file").await;
    files.download_folder("out", &target).await.unwrap();
    sandbox.sh("cd out; rm folder; mkdir folder; echo guest | tee folder/{file,new}").await;
    let refused = files.download_folder("out", &target).await.unwrap_err();
    assert!(refused.to_string().contains("target/folder"), "{refused}");
    symlink(outside.join("file"), target.join("single")).unwrap();
    files.download_file("out/file", &target.join("single")).await.unwrap();
    assert_eq!(local_sh(local.path(), "ls outside; cat outside/file target/{file,single}"), "file\nsafe\nguest\nguest");

    sandbox.sh("mkdir -p box/in; ln -s .. box/in/up").await;
    for name in ["../escaped", "/home/user/box/escaped", "up/escaped"] {
        local_sh(&outside, &format!("tar -cPf ../archive --transform 's,file,{name},' file"));
        let archive = fs::read(local.path().join("archive")).unwrap();
        assert_fails(files.upload_archive(&archive[..], "box/in").await, InvalidArgument, "outside");
    }
    assert_eq!(sandbox.sh("find box | sort | xargs").await, "box box/in box/in/up");
}

/// The events up to and including this one.
async fn events_until(watch: &mut Stream<Vec<FileEvent>>, kind: FileEventKind, path: &str) -> Vec<FileEvent> {
    let mut seen: Vec<FileEvent> = Vec::new();
    while !seen.iter().any(|event| event.kind() == kind && event.path == path) {
        let next = timeout(TIME_LIMIT, watch.try_next()).await;
        seen.extend(next.unwrap_or_else(|_| panic!("no {kind:?} {path} after {seen:?}")).unwrap().unwrap());
    }
    seen
}

#[tokio::test]
async fn a_watch_reports_changes_across_a_snapshot_and_ends_with_its_folder() {
    use FileEventKind::{Created, Modified, Removed};
    let sandbox = TestBox::new().await;
    let files = sandbox.files();
    files.make_folder("w", None).await.unwrap();
    let (mut deep, mut flat) = (files.watch("w", true).await.unwrap(), files.watch("w", false).await.unwrap());

    sandbox.sh("mkdir -p w/a/b; echo 1 > w/a/b/file").await;
    let seen = events_until(&mut deep, Created, "a/b/file").await;
    assert_eq!((seen[0].kind(), &*seen[0].path, seen[0].is_folder), (Created, "a", true));
    files.write("w/top", "new").await.unwrap();
    events_until(&mut deep, Created, "top").await;
    sandbox.snap().await;
    files.write("w/top", "changed").await.unwrap();
    events_until(&mut deep, Modified, "top").await;
    sandbox.sh("mv w/a w/c").await;
    let seen = events_until(&mut deep, Created, "c/b/file").await;
    assert!(seen.iter().any(|event| event.kind() == Removed && event.path == "a"), "{seen:?}");
    sandbox.sh("rm w/c/b/file").await;
    events_until(&mut deep, Removed, "c/b/file").await;

    files.remove_all("w").await.unwrap();
    let all = timeout(TIME_LIMIT, (&mut flat).try_concat()).await.unwrap().unwrap();
    let mut paths: Vec<_> = all.iter().map(|event| &event.path).collect();
    paths.sort();
    paths.dedup();
    assert_eq!(paths, ["a", "c", "top"]);
}

mod full {
    use super::*;

    #[tokio::test]
    async fn a_rollback_aborts_transfers_and_watches_and_a_fork_inherits_no_half_written_file() {
        let sandbox = TestBox::new().await;
        let files = sandbox.files();
        sandbox.sh("echo old > kept; truncate -s 1G large").await;
        let (mut feed, source) = tokio::io::duplex(4 << 20);
        feed.write_all(&[7; 2 << 20]).await.unwrap();
        let watch = files.watch(".", false).await.unwrap();
        let mut read = files.read_stream("large", ReadOptions::default()).await.unwrap();
        read.try_next().await.unwrap();

        let fork_and_roll_back = async {
            eventually(true, async || staged_bytes(&sandbox).await >= 1 << 20).await;
            let snapshot = sandbox.snap().await;
            let fork = sandbox.forks(1).await.remove(0);
            sandbox.rollback(&snapshot).await.unwrap();
            fork
        };
        // The writer has nothing to send, and must be told all the same.
        let write = timeout(TIME_LIMIT, files.write_from("kept", source, WriteOptions::default()));
        let (written, fork) = tokio::join!(write, fork_and_roll_back);
        assert_fails(written.unwrap(), EpochEnded, "");
        assert_fails(read.try_for_each(async |_| Ok(())).await, EpochEnded, "");
        assert_fails(watch.try_concat().await, EpochEnded, "");
        for heir in [&sandbox, &fork] {
            eventually(0, async || staged_bytes(heir).await).await;
            assert_eq!(heir.sh("cat kept").await, "old");
        }
    }
}
