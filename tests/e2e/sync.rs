//! `sandtree sync` between a local folder and a sandbox.

use std::{
    fs,
    process::{Child, Stdio},
};

use sandtree_tests::{TestBox, cli, cli_command, eventually};
use tempfile::TempDir;

use crate::files::local_sh;

/// Each file's text and each link's target, in order.
const LOOK: &str = "{ grep -r '' .; find . -type l -printf '%p->%l\n'; } | cut -c3- | LC_ALL=C sort | xargs";

/// A local folder, and the sandbox's `work`.
pub struct Pair {
    local: TempDir,
    sandbox: TestBox,
}

impl Pair {
    pub async fn new() -> Self {
        Self { local: tempfile::tempdir().unwrap(), sandbox: TestBox::new().await }
    }

    pub fn here(&self, script: &str) -> String {
        local_sh(self.local.path(), script)
    }

    pub async fn there(&self, script: &str) -> String {
        self.sandbox.sh(&format!("cd work; {script}")).await
    }

    pub fn sync(&self) -> String {
        cli(&["sync", self.local.path().to_str().unwrap(), &format!("{}:work", self.sandbox.id())])
    }

    pub fn watch(&self) -> Watch {
        let remote = format!("{}:work", self.sandbox.id());
        let mut command = cli_command(&["sync", self.local.path().to_str().unwrap(), &remote, "--watch"]);
        Watch(command.stdout(Stdio::null()).spawn().unwrap())
    }

    async fn both_have(&self, files: &str) {
        assert_eq!([self.here(LOOK), self.there(LOOK).await], [files, files]);
    }
}

#[tokio::test]
async fn edits_and_removals_go_both_ways_and_a_conflict_keeps_both_versions() {
    let pair = Pair::new().await;
    pair.here("mkdir -p d/e; for name in a b both d/e/c gone; do echo 0 > $name; done; ln -s a link; chmod 755 a");
    pair.sync();
    pair.both_have("a:0 b:0 both:0 d/e/c:0 gone:0 link->a").await;
    assert_eq!(pair.there("stat -c '%a %U' a").await, "755 user");
    assert_eq!(pair.sync(), "");

    pair.here("echo 1 > a; echo mine > both; rm gone");
    pair.there("echo 2 > b; chmod 700 b; echo theirs > both; rm -r d; mkdir n; echo 3 > n/new").await;
    let said = pair.sync();
    assert!(said.contains("conflict both: ") && said.contains("both.conflict-1"), "{said}");
    pair.both_have("a:1 b:2 both.conflict-1:theirs both:mine link->a n/new:3").await;
    assert_eq!(pair.here("stat -c %a b; test ! -e d"), "700");
    assert_eq!(pair.sync(), "");
}

#[tokio::test]
async fn ignored_files_stay_on_their_side_and_a_rollback_undoes_only_the_sandboxes_work() {
    let pair = Pair::new().await;
    pair.here(
        "mkdir .git build; printf '*.log\nbuild/\n!keep.log\n' > .gitignore; touch .git/HEAD build/o {my,keep}.log",
    );
    pair.sync();
    let snapshot = pair.sandbox.snap().await;
    pair.there("mkdir build; touch build/theirs their.log made").await;
    pair.sync();
    let names = "find . -type f | cut -c3- | LC_ALL=C sort | xargs";
    assert_eq!(pair.here(names), ".git/HEAD .gitignore build/o keep.log made my.log");
    assert_eq!(pair.there(names).await, ".gitignore build/theirs keep.log made their.log");

    pair.here("touch mine");
    pair.sync();
    pair.sandbox.rollback(&snapshot).await.unwrap();
    pair.sync();
    assert_eq!(pair.here(names), ".git/HEAD .gitignore build/o keep.log mine my.log");
    assert_eq!(pair.there(names).await, ".gitignore keep.log mine");
}

#[tokio::test]
async fn a_rollback_keeps_the_users_later_edit_of_a_file_that_the_sandbox_changed_last() {
    let pair = Pair::new().await;
    pair.here("echo 0 | tee early late");
    pair.sync();
    pair.here("echo mine > early");
    pair.sync();
    // Sync never sees this version.
    pair.there("echo good >> early").await;
    let snapshot = pair.sandbox.snap().await;
    pair.there("echo bad >> early").await;
    pair.here("echo mine > late");
    pair.sync();
    pair.there("echo theirs >> late").await;
    pair.sync();

    pair.sandbox.rollback(&snapshot).await.unwrap();
    assert!(pair.sync().contains("conflict late: "));
    pair.both_have("early:good early:mine late.conflict-1:0 late:mine late:theirs").await;
}

#[tokio::test]
async fn no_write_in_the_sandbox_is_lost_to_an_open_file_or_an_unchanged_time() {
    let pair = Pair::new().await;
    pair.here("echo 0 | tee replaced removed disguised");
    pair.sync();
    let writer = "exec 3>>replaced 4>>removed; mkfifo ../go; (read _ <../go; echo late >&3; echo late >&4; rm ../go)";
    pair.there(&format!("{writer} >/dev/null 2>&1 &")).await;
    pair.there("touch -r disguised ../time; echo 1 > disguised; touch -r ../time disguised").await;
    pair.here("echo 2 > replaced; rm removed");
    let said = pair.sync();
    assert!(said.contains("the sandbox's version is kept as replaced.conflict-1"), "{said}");
    pair.there("echo > ../go; while test -e ../go; do sleep 0.05; done").await;
    pair.sync();
    let kept = "removed.conflict-1:0 removed.conflict-1:late replaced.conflict-1:0 replaced.conflict-1:late";
    pair.both_have(&format!("disguised:1 {kept} replaced:2")).await;
}

/// Ends a watch that a failed test would leave running.
pub struct Watch(Child);

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
async fn a_watch_follows_both_sides_through_a_rollback_until_ctrl_c() {
    let pair = Pair::new().await;
    let here = async |name: &str| fs::read_to_string(pair.local.path().join(name)).ok();
    let there = async |name: &str| pair.sandbox.files().read(&format!("work/{name}")).await.ok();
    pair.here("echo 0 | tee first stays");
    let mut watch = pair.watch();
    eventually(Some(b"0\n".into()), async || there("stays").await).await;
    let snapshot = pair.sandbox.snap().await;

    pair.there("mkdir -p new/deep; echo 1 | tee undone new/deep/file; rm first").await;
    eventually((Some("1\n".into()), None), async || (here("new/deep/file").await, here("first").await)).await;
    pair.here("echo 2 > new/deep/file");
    eventually(Some(b"2\n".into()), async || there("new/deep/file").await).await;

    pair.sandbox.rollback(&snapshot).await.unwrap();
    eventually(Some(b"2\n".into()), async || there("new/deep/file").await).await;
    pair.there("echo 3 > last").await;
    eventually(Some("3\n".into()), async || here("last").await).await;

    pair.here(&format!("kill -INT {}", watch.0.id()));
    eventually(true, async || watch.0.try_wait().unwrap().is_some()).await;
    pair.both_have("first:0 last:3 new/deep/file:2 stays:0").await;
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn a_crash_takes_no_file_from_the_local_folder() {
        let pair = Pair::new().await;
        pair.sync();
        pair.there("echo 1 | tee kept lost").await;
        pair.sync();
        // As if the file had not reached the disk.
        let crash = "rm work/lost; sync; echo b | sudo tee /proc/sysrq-trigger";
        pair.sandbox.run(sandtree_client::CommandOptions::shell(crash)).await.unwrap_err();
        pair.sandbox.resume().await.unwrap();
        pair.sync();
        pair.both_have("kept:1 lost:1").await;
    }
}
