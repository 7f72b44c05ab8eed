//! The kind of host that the tests run against, and scripts on it.

use std::{
    fs,
    process::{Command, Stdio},
};

use sandtree_home::{Home, emulated};

pub fn home() -> Home {
    Home::at(std::env::var("SANDTREE_HOME").expect("run the tests through scripts/with-host.sh")).unwrap()
}

fn kind_of_host() -> String {
    std::env::var("SANDTREE_TEST_HOST").expect("run the tests through scripts/with-host.sh")
}

pub fn is_emulated() -> bool {
    kind_of_host().starts_with("emulated")
}

pub fn has_containers() -> bool {
    kind_of_host().ends_with("container")
}

/// What a busybox script printed, as root on the daemon's host. It must succeed.
///
/// It gets the store's folder as `$STORE`, one for its own files as `$SCRATCH`, what the daemon was told as the file
/// `$LAUNCH`, the cgroup of the sandboxes as `$CGROUP`, and the function `daemon_pid`.
pub fn on_host(script: &str) -> String {
    let (code, stdout, stderr) = if is_emulated() { in_emulated_host(script) } else { in_own_namespaces(script) };
    assert_eq!(code, 0, "{script}: {stderr}");
    stdout.trim_end().into()
}

const COMMON: &str = r#"daemon_pid() { cut -d' ' -f1 "$PID_FILE"; }
    CGROUP=/sys/fs/cgroup; [ ! -d $CGROUP/unified ] || CGROUP=$CGROUP/unified
    CGROUP=$CGROUP/sandtree-$(printf %x-%x $(stat -c '%d %i' "$STORE"))
    export STORE SCRATCH"#;

fn in_emulated_host(script: &str) -> (i32, String, String) {
    let (store, launch, pid) = (emulated::DATA_DIR, emulated::LAUNCH_FILE, emulated::DAEMON_PID_FILE);
    let script = format!("STORE={store} SCRATCH=/tmp LAUNCH={launch} PID_FILE={pid}; {COMMON}\n{script}");
    let output = emulated::shell(&home(), &script).unwrap();
    (output.exit_code, output.stdout, output.stderr)
}

fn in_own_namespaces(script: &str) -> (i32, String, String) {
    // Scripts change routes and /etc, which only the namespaces of with-host.sh make harmless.
    let outer = std::env::var("SANDTREE_OUTER_NETWORK").unwrap();
    for kind in ["net", "mnt"] {
        let theirs = std::path::Path::new(&outer).with_file_name(kind);
        assert_ne!(fs::read_link(theirs).unwrap(), fs::read_link(format!("/proc/self/ns/{kind}")).unwrap());
    }
    let (home, mut shell) = (home(), Command::new("timeout"));
    let store = Some(home.data_dir().join("pool")).filter(|pool| pool.exists()).unwrap_or(home.data_dir());
    shell.env("STORE", store).env("SCRATCH", home.root()).env("LAUNCH", home.run_file("launch.json"));
    shell.env("PID_FILE", home.run_file("daemon.pid")).env("SCRIPT", format!("{COMMON}\n{script}"));
    // Files and not pipes, so that what the script leaves in the background doesn't delay the answer.
    let outputs = [tempfile::NamedTempFile::new().unwrap(), tempfile::NamedTempFile::new().unwrap()];
    shell.stdin(Stdio::null()).stdout(outputs[0].reopen().unwrap()).stderr(outputs[1].reopen().unwrap());
    let status = shell.args(["300", "busybox", "sh", "-c", r#"eval "unset SCRIPT; $SCRIPT""#]).status().unwrap();
    let [stdout, stderr] = outputs.map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned());
    (status.code().unwrap_or(-1), stdout, stderr)
}
