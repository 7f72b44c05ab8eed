//! Images that umoci made, in Debian's registry on loopback.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
};

use sandtree_client::{BuildOptions, CommandOptions, CreateOptions, proto};
use sandtree_tests::{TIME_LIMIT, TestBox, cli, cli_command, client, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The password is "secret".
const USERS: &str = "user:$2b$04$sandtreesandtreesandturefzRSQrAoaOyOU7xHwbdnuq8X8/Sj2";

/// With it go the templates and the snapshots that were made while it lived.
pub struct Registry {
    pub host: String,
    folder: TempDir,
    server: Child,
    before: [Vec<String>; 2],
}

/// The templates' names, and the ids of the snapshots that are no template's root.
fn stored() -> [Vec<String>; 2] {
    [("templates", "name"), ("snapshots", "id")].map(|(noun, key)| {
        let rows: Vec<Value> = serde_json::from_str(&cli(&[noun, "ls", "--json"])).unwrap();
        rows.iter().filter(|row| row["kind"] != "template").map(|row| row[key].as_str().unwrap().into()).collect()
    })
}

impl Registry {
    /// `images.sh` gets the arguments.
    pub async fn start(arguments: &[&str]) -> Self {
        let (folder, here) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
        let path = |name| folder.path().join(name);
        let made = Command::new(here.join("e2e/builds/images.sh")).args(arguments).current_dir(&folder).status();
        assert!(made.unwrap().success());
        let config = json!({
            "version": 0.1,
            "http": {"addr": "127.0.0.1:0"},
            "storage": {"filesystem": {"rootdirectory": path("storage")}},
            "auth": {"htpasswd": {"realm": "tests", "path": path("users")}},
        });
        fs::write(path("config.yml"), config.to_string()).unwrap();
        fs::write(path("users"), USERS).unwrap();
        let mut serve = Command::new(here.join("../scripts/tool.sh"));
        serve.args(["docker-registry", "serve"]).arg(path("config.yml"));
        serve.stdout(File::create(path("requests")).unwrap()).stderr(File::create(path("log")).unwrap());
        let mut registry = Self { host: String::new(), before: stored(), server: serve.spawn().unwrap(), folder };
        eventually(Ok(()), async || {
            let log = fs::read_to_string(registry.path("log")).unwrap();
            let host = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"'));
            host.map(|(host, _)| registry.host = host.into()).ok_or_else(|| log.clone())
        })
        .await;
        let logins = json!({"auths": {&registry.host: {"auth": "dXNlcjpzZWNyZXQ="}}});
        fs::write(registry.path("logins.json"), logins.to_string()).unwrap();
        registry
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Has skopeo copy one of the layout's images.
    pub fn copy(&self, tag: &str, to: &str) {
        let mut skopeo = Command::new("skopeo");
        skopeo.args(["--insecure-policy", "copy", "-q", "--dest-tls-verify=false", "--dest-creds=user:secret"]);
        assert!(skopeo.args([&format!("oci:layout:{tag}"), to]).current_dir(&self.folder).status().unwrap().success());
    }

    /// Gives its reference.
    pub fn push(&self, tag: &str) -> String {
        let reference = format!("{}/tests/images:{tag}", self.host);
        self.copy(tag, &format!("docker://{reference}"));
        reference
    }

    /// The paths that Sandtree has been sent, sorted.
    pub fn downloads(&self) -> Vec<String> {
        let log = fs::read_to_string(self.path("requests")).unwrap();
        let sent = log.lines().filter(|line| line.contains("\" 200 ") && line.contains("sandtree"));
        let mut paths: Vec<String> =
            sent.filter_map(|line| Some(line.split_once("\"GET ")?.1.split_once(' ')?.0.into())).collect();
        paths.sort();
        paths
    }

    pub async fn build(&self, options: BuildOptions) -> sandtree_client::Result<proto::Template> {
        client().build_template(options.login(&self.host, "user", "secret"), |_| ()).await
    }

    /// What `sandtree` printed to each stream, with the login and in the registry's folder, and whether it succeeded.
    pub fn cli(&self, args: &[&str]) -> (String, String, bool) {
        let mut command = cli_command(args);
        let output = command.env("SANDTREE_REGISTRY_AUTH", "logins.json").current_dir(&self.folder).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap().trim_end().into());
        (out, err, output.status.success())
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).unwrap();
        for ((noun, now), before) in ["templates", "snapshots"].into_iter().zip(stored()).zip(&self.before) {
            for new in now.iter().rev().filter(|name| !before.contains(name)) {
                cli_command(&[noun, "rm", new]).output().unwrap();
            }
        }
    }
}

pub async fn sandbox_of(template: &str) -> TestBox {
    TestBox::with(CreateOptions::template(template)).await
}

/// As [`TestBox::sh`], for an image with no bash.
pub async fn sh(sandbox: &TestBox, script: &str) -> String {
    let result = sandbox.run(CommandOptions::new(["sh", "-euc", script]).timeout(TIME_LIMIT)).await.unwrap();
    assert!(result.success(), "{script}: {:?}: {}", result.result, result.stderr.text());
    result.stdout.text().trim_end().into()
}
