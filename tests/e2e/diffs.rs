//! A diff names exactly what differs between two snapshots, and a patch carries it to git.

use std::{fs, process::Command};

use sandtree_client::{
    ErrorReason,
    proto::{ChangeKind, DiffSnapshotsResponse},
};
use sandtree_tests::{TestBox, assert_fails, cli_command, client, eventually, random_bytes};

fn sign(kind: ChangeKind) -> char {
    match kind {
        ChangeKind::Added => '+',
        ChangeKind::Removed => '-',
        _ => '~',
    }
}

pub fn files(diff: &DiffSnapshotsResponse) -> Vec<String> {
    diff.files.iter().map(|change| format!("{} {}", sign(change.kind()), change.file.as_ref().unwrap().path)).collect()
}

fn processes(diff: &DiffSnapshotsResponse) -> Vec<String> {
    diff.processes.iter().map(|change| format!("{} {}", sign(change.kind()), change.argv.join("|"))).collect()
}

/// The same changes, seen from the other snapshot.
pub fn reversed(lines: &[impl AsRef<str>]) -> Vec<String> {
    let flip = |line: &str| match line.split_at(1) {
        ("+", rest) => format!("-{rest}"),
        ("-", rest) => format!("+{rest}"),
        _ => line.into(),
    };
    lines.iter().map(|line| flip(line.as_ref())).collect()
}

async fn start_sleep(sandbox: &TestBox, seconds: u32) {
    sandbox.background(&format!("exec sleep {seconds}")).await;
    eventually("1".into(), async || sandbox.sh(&format!("pgrep -cfx 'sleep {seconds}' || true")).await).await;
}

#[tokio::test]
async fn a_diff_names_the_files_and_processes_that_changed_and_disturbs_nothing() {
    let (client, sandbox) = (client(), TestBox::new().await);
    sandbox.sh("for name in edited removed touched mode kept kind; do echo old > $name; done; ln -s a link").await;
    start_sleep(&sandbox, 1001).await;
    start_sleep(&sandbox, 1002).await;
    let from = sandbox.snap().await;
    let script = "echo new > edited; rm removed kind; touch touched .profile; chmod 600 mode; ln -sf b link
        mkdir kind; echo added > kind/added; echo >> .bashrc; rm .bash_logout; touch /dev/shm/memory
        kill $(pgrep -fx 'sleep 1001')";
    sandbox.sh(script).await;
    start_sleep(&sandbox, 1003).await;
    let to = sandbox.snap().await;
    sandbox.sh("echo later > kept").await;

    let expected =
        ["- .bash_logout", "~ .bashrc", "~ edited", "~ kind", "+ kind/added", "~ link", "~ mode", "- removed"]
            .map(|line| line.replace(' ', " /home/user/"));
    let diff = client.diff(&from, &to, None).await.unwrap();
    assert_eq!(files(&diff), expected);
    assert_eq!(processes(&diff), ["- sleep|1001", "+ sleep|1003"]);
    let added = diff.files[4].file.as_ref().unwrap();
    assert_eq!((added.size, added.mode, added.owner.as_str()), (6, 0o644, "user"));
    let back = client.diff(&to, &from, None).await.unwrap();
    assert_eq!((files(&back), processes(&back)), (reversed(&expected), reversed(&processes(&diff))));

    let folder = client.diff(&from, &to, Some("kind")).await.unwrap();
    assert_eq!((files(&folder), folder.processes), (vec!["+ /home/user/kind/added".into()], vec![]));
    assert_eq!(client.diff(&to, &to, None).await.unwrap(), DiffSnapshotsResponse::default());
    assert_fails(client.diff(&from, &to, Some("missing")).await, ErrorReason::FileNotFound, "/home/user/missing");
    assert_fails(client.diff(&from, &to, Some("edited")).await, ErrorReason::NotAFolder, "/home/user/edited");
    assert_fails(client.diff(&from, &to, Some("/dev/shm")).await, ErrorReason::InvalidArgument, "another file system");
    assert_fails(client.diff(&from, "missing", None).await, ErrorReason::SnapshotNotFound, "missing");

    assert_eq!(sandbox.sh("cat kept; pgrep -c sleep").await, "later\n2");
    assert_eq!(sandbox.info().await.unwrap().epoch, 1);
}

#[tokio::test]
async fn git_applies_a_patch_and_takes_it_back() {
    let before = "seq 100 > text; echo x > 'a name'; echo x > script; echo x > kind; printf 'a\\0b' > binary
        echo x > tracked.log";
    let after = "sed -i s/50/fifty/ text; printf end >> text; rm 'a name' kind; chmod +x script; ln -s text kind
        printf c >> binary; mkdir sub; touch sub/empty sub/local; echo '/local' > sub/.gitignore; echo y > tracked.log";
    let sandbox = TestBox::new().await;
    sandbox.sh(&format!("mkdir -p repo/app; cd repo; git init -q; echo '*.log' > .gitignore; cd app; {before}; git add -f tracked.log")).await;
    let from = sandbox.snap().await;
    sandbox.sh(&format!("cd repo/app; {after}; mkdir sub/.git; touch sub/.git/HEAD a.log ../outside")).await;
    let large = random_bytes(1, 1 << 20);
    sandbox.files().write("repo/app/large", large.clone()).await.unwrap();
    let to = sandbox.snap().await;

    let patch = cli_command(&["diff", &from, &to, "--patch", "--path", "repo/app"]).output().unwrap();
    assert!(patch.status.success(), "{}", String::from_utf8_lossy(&patch.stderr));
    let temp = tempfile::tempdir().unwrap();
    fs::write(temp.path().join("patch"), patch.stdout).unwrap();
    fs::write(temp.path().join("large"), large).unwrap();
    let script = format!(
        "mkdir from; (cd from; {before}); cp -a from to; cp -a from copy; mv large to; (cd to; {after})
        cd copy; git apply ../patch; git diff --no-index --stat . ../to --exit-code
        git apply -R ../patch; git diff --no-index --stat . ../from --exit-code"
    );
    let mut shell = Command::new("bash");
    shell.args(["-ec", &script]).current_dir(&temp).env("GIT_CEILING_DIRECTORIES", temp.path());
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

mod full {
    use super::*;

    #[tokio::test]
    async fn siblings_differ_by_what_they_did_and_not_by_their_names() {
        let parent = TestBox::new().await;
        parent.sh("echo parent > shared").await;
        start_sleep(&parent, 1000).await;
        let mut snapshots = Vec::new();
        let forks = parent.forks(2).await;
        for (number, fork) in (1..).zip(&forks) {
            fork.sh(&format!("echo {number} > differs; echo both > equal; touch only-{number}")).await;
            start_sleep(fork, 1000 + number).await;
            snapshots.push(fork.snap().await);
        }
        let diff = client().diff(&snapshots[0], &snapshots[1], None).await.unwrap();
        assert_eq!(files(&diff), ["~ /home/user/differs", "- /home/user/only-1", "+ /home/user/only-2"]);
        let mut processes = processes(&diff);
        processes.sort();
        assert_eq!(processes, ["+ sleep|1002", "- sleep|1001"]);
    }
}
