//! What the end-to-end tests share. They run against the host in `SANDTREE_HOME`, which
//! `scripts/with-host.sh` provides, and fail where there is none.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod events;
mod host;
mod settings;
mod shell;

use std::{
    fmt::Debug,
    io::Write,
    ops::Deref,
    process::{Command, Output, Stdio},
    time::{Duration, Instant},
};

pub use events::Events;
pub use host::*;
use rand::{RngCore, SeedableRng, rngs::StdRng};
use sandtree_client::{
    Client, CommandOptions, CreateOptions, ErrorReason, Role, Sandbox, SnapshotOptions, TokenOptions,
};

pub use settings::*;
use sha2::{Digest, Sha256};
pub use shell::*;

/// For anything in an emulated host on a busy machine.
pub const TIME_LIMIT: Duration = Duration::from_secs(300);

pub fn client() -> Client {
    Client::new(sandtree_client::Config::from_home(home().root()).unwrap()).unwrap()
}

/// A client with a new token, which the operator makes.
pub async fn token_client(options: TokenOptions) -> Client {
    client().with_token(&client().create_token(options).await.unwrap().secret).unwrap()
}

pub async fn tenant_client(tenant: &str, role: Role) -> Client {
    token_client(TokenOptions::default().tenant(tenant).role(role)).await
}

/// The `sandtree` program, with nothing to read.
pub fn cli_command(args: &[&str]) -> Command {
    let mut command = Command::new(std::env::var("SANDTREE_BIN").expect("run the tests through scripts/with-host.sh"));
    command.args(args).stdin(Stdio::null());
    command
}

pub fn cli_with_input(args: &[&str], input: &[u8]) -> Output {
    let mut child =
        cli_command(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// What a `sandtree` call printed, less the last newline. It must succeed.
pub fn cli(args: &[&str]) -> String {
    let output = cli_command(args).output().unwrap();
    assert!(output.status.success(), "sandtree {args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// The exit code and the standard error of a `sandtree` call.
pub fn cli_failure(args: &[&str]) -> (i32, String) {
    let output = cli_command(args).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into())
}

/// Polls until `look` gives `expected`.
pub async fn eventually<T: PartialEq + Debug>(expected: T, mut look: impl AsyncFnMut() -> T) {
    let deadline = Instant::now() + TIME_LIMIT;
    loop {
        let found = look().await;
        if found == expected || Instant::now() > deadline {
            return assert_eq!(found, expected);
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Checks that a call failed for `reason`, with a message that has `words` in it.
#[track_caller]
pub fn assert_fails<T>(result: sandtree_client::Result<T>, reason: ErrorReason, words: &str) {
    let Err(error) = result else { panic!("succeeded, but should have failed with {reason:?}") };
    assert_eq!(error.reason(), reason, "{error}");
    assert!(error.to_string().contains(words), "{error:?} doesn't say {words:?}");
}

pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// A sandbox that is removed, with its snapshots, when the test ends. A test that fails shows its log.
#[derive(Debug)]
pub struct TestBox(pub Sandbox);

impl TestBox {
    pub async fn new() -> Self {
        Self::with(CreateOptions::template("base")).await
    }

    /// With 256 MiB of memory and a 64 MiB disk, which are quick to fill. The first use boots that size.
    pub async fn small() -> Self {
        Self::with(CreateOptions::template("base").memory_mib(256).disk_mib(64)).await
    }

    pub async fn with(options: CreateOptions) -> Self {
        Self(client().create(options).await.unwrap())
    }

    /// What a shell script printed, less the last newline. It must succeed.
    pub async fn sh(&self, script: &str) -> String {
        // Scripts delete and kill, so each first makes sure of where it is.
        let script = &format!("[[ $HOSTNAME == {} ]]; {script}", self.id());
        let result = self
            .run(CommandOptions::new(["bash", "-euo", "pipefail", "-c", script]).timeout(TIME_LIMIT))
            .await
            .unwrap();
        assert!(result.success(), "{script}: {:?}: {}", result.result, result.stderr.text());
        result.stdout.text().trim_end().into()
    }

    pub async fn background(&self, script: &str) -> sandtree_client::Command {
        self.start(CommandOptions::new(["bash", "-c", script]).background()).await.unwrap()
    }

    /// Takes a snapshot, and gives its id.
    pub async fn snap(&self) -> String {
        self.snapshot(SnapshotOptions::default()).await.unwrap().id
    }

    pub async fn forks(&self, count: u32) -> Vec<Self> {
        self.fork(count).await.unwrap().into_iter().map(Self).collect()
    }
}

impl Deref for TestBox {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

impl Drop for TestBox {
    fn drop(&mut self) {
        let id = self.id();
        let printed = |args: &[&str]| cli_command(args).output().map(|output| output.stdout).unwrap_or_default();
        if std::thread::panicking() {
            eprintln!("--- the log of {id}\n{}", String::from_utf8_lossy(&printed(&["logs", id])));
        }
        // The test may have removed it already.
        printed(&["rm", id]);
        let snapshots: Vec<serde_json::Value> =
            serde_json::from_slice(&printed(&["snapshots", "ls", "--json"])).unwrap_or_default();
        let own = snapshots
            .iter()
            .filter(|snapshot| snapshot["sandbox_id"] == id)
            .filter_map(|snapshot| snapshot["id"].as_str());
        printed(&["snapshots", "rm"].into_iter().chain(own).collect::<Vec<_>>());
    }
}
