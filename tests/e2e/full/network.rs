//! Real programs, an upstream proxy, other sandboxes, and what snapshots hold, with the network in use.

use std::{fs, path::Path, process::Command};

use sandtree_client::{CommandOptions, CreateOptions, Network};
use sandtree_tests::{
    TIME_LIMIT, TestBox, cli, client, config_file, eventually, has_containers, on_host, sha256, with_settings,
};
use serde_json::json;

use crate::network::internet::{Internet, TestSecret, reached, sandbox_with};

/// A template "node", from Debian's packages. Unpacking them is enough, and takes a fraction of the time.
fn put_node_template() {
    let tarball = Path::new(env!("CARGO_TARGET_TMPDIR")).join("node.tar");
    if !tarball.exists() {
        let script = r#"
            mmdebstrap --quiet --mode=chrootless --variant=extract --format=directory trixie root \
                --include=base-files,bash,coreutils,dash,npm --aptopt='Acquire::Retries "3"'
            echo root:x:0:0:root:/root:/bin/sh > root/etc/passwd && echo root:x:0: > root/etc/group
            tar -C root --owner=0 --group=0 -cf "$1.new" . && mv "$1.new" "$1""#;
        let temp = tempfile::tempdir().unwrap();
        let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/online.sh")); build.args(["sh", "-ec", &format!("chmod 755 .{script}"), "build"]).arg(&tarball).current_dir(&temp);
        assert!(build.status().unwrap().success());
    }
    cli(&["up", "--template", "node", "--rootfs", tarball.to_str().unwrap()]);
}

/// Runs `script` for two hosts. The first has a secret, and needs no set-up. For the second the guest sees the server's
/// own certificate, so it is told of the authority that stands in for a public one.
async fn works_for_both_hosts(template: &str, script: &str, expected: &str) -> String {
    let (internet, _secret) = (Internet::start().await, TestSecret::put(&["api.test"], "Bearer value").await);
    let network = Network::allow(["api.test:443", "www.test:443"]).secret("key");
    let sandbox = TestBox::with(CreateOptions::template(template).network(network)).await;
    sandbox.files().write("/tmp/authority.pem", internet.authority()).await.unwrap();
    let trust = "for name in CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS; do
        export $name=/tmp/authority.pem; done";
    for (host, set_up) in [("api.test", ""), ("www.test", trust)] {
        assert_eq!(sandbox.sh(&format!("host={host}; cd $(mktemp -d); {set_up}\n{script}")).await, expected, "{host}");
    }
    internet.seen()
}

#[tokio::test]
async fn pip_git_and_curl_work_under_an_allow_list() {
    let script = r#"
        [ "$(curl -sSf https://$host/)" = $host ]
        git clone -q https://$host/git clone && cat clone/greeting
        pip install -q --no-cache-dir --disable-pip-version-check --index-url https://$host/pip --target here greeting
        python here/greeting.py
        curl -s https://other.test/ || echo $?"#;
    let seen = works_for_both_hosts("base", script, "hello from git\nhello from pip\n6").await;
    for line in ["api.test git with a", "api.test pip with a", "www.test git without", "www.test pip without"] {
        assert!(seen.contains(line), "{line} is not in {seen}");
    }
}

#[tokio::test]
async fn npm_works_under_an_allow_list() {
    put_node_template();
    let script = "npm install --registry https://$host/npm --no-audit --no-fund --no-update-notifier greeting >&2
        node node_modules/greeting";
    let seen = works_for_both_hosts("node", script, "hello from npm").await;
    assert!(seen.contains("api.test npm with a") && seen.contains("www.test npm without"), "{seen}");
    client().delete_template("node").await.unwrap();
}

#[tokio::test]
async fn connections_go_through_a_configured_proxy_and_trust_a_configured_authority() {
    let (internet, _secret) = (Internet::start().await, TestSecret::put(&["api.test"], "value").await);
    on_host("rm /etc/ssl/certs/ca-certificates.crt");
    let network = json!({
        "upstream_proxy": "http://me:word@198.51.100.2:3128",
        "upstream_resolves": true,
        "trusted_certificates": config_file(&internet.authority()),
    });
    let _settings = with_settings(json!({ "network": network })).await;
    let sandbox = sandbox_with(Network::allow(["api.test"]).secret("key")).await;
    assert_eq!(sandbox.sh("curl -sS https://api.test/key").await, sha256(b"value"));
    assert_eq!(internet.seen(), "proxy api.test:443 Basic bWU6d29yZA==\nweb api.test key with a key");
}

#[tokio::test]
async fn the_network_works_straight_after_a_resume_and_a_fork_even_by_an_address_from_before() {
    let _internet = Internet::start().await;
    let sandbox = sandbox_with(Network::allow(["*.wild.test"])).await;
    let old_address = sandbox.sh("getent ahostsv4 old.wild.test | awk 'NR == 1 { print $1 }'").await;
    sandbox.pause().await.unwrap();
    let fork = sandbox.forks(1).await.remove(0);
    for restored in [&fork, &sandbox] {
        let cached = format!("curl -sS --resolve old.wild.test:80:{old_address} http://old.wild.test/");
        assert_eq!(restored.sh(&cached).await, "old.wild.test");
        assert_eq!(reached(restored, "a.wild.test/7000 www.test/80").await, "a.wild.test/7000");
    }
}

#[tokio::test]
async fn no_address_leads_to_another_sandbox() {
    let _internet = Internet::start().await;
    let (server, other) = (sandbox_with(Network::open()).await, sandbox_with(Network::open()).await);
    server.background("python -m http.server 8000").await;
    eventually("169.254.0.2/8000".to_owned(), async || reached(&server, "169.254.0.2/8000").await).await;
    let everywhere = "www.test/7000 169.254.0.2/8000 169.254.0.1/8000 198.51.100.1/8000 10.0.2.15/8000";
    assert_eq!(reached(&other, everywhere).await, "www.test/7000");
    let (init, link) = if has_containers() { ("$CGROUP/*/agent", "eth0") } else { ("$CGROUP/vm-*", "tap0") };
    let links = format!(
        "for cgroup in {init}; do for pid in $(cat $cgroup/cgroup.procs); do
        echo $(awk -F: 'NR > 2 {{ print $1 }}' /proc/$pid/net/dev); done; done | sort -u"
    );
    assert_eq!(on_host(&links), format!("lo {link}"));
}

#[tokio::test]
async fn an_export_holds_what_the_guest_sent_and_not_the_secret() {
    const VALUE: &str = "added-by-the-proxy-91f3";
    let (_internet, _secret) = (Internet::start().await, TestSecret::put(&["api.test"], VALUE).await);
    let sandbox = sandbox_with(Network::allow(["api.test"]).secret("key")).await;
    let script = "curl -sS -H 'Authorization: sent-by-the-guest-91f3' https://api.test/key | tee /dev/shm/reply";
    assert_eq!(sandbox.sh(script).await, sha256(VALUE.as_bytes()));
if sandtree_tests::has_containers() {
// Unlike a VM's, its snapshot has no memory of a process that has ended.
sandbox.background("bash -c 'sleep 1000; : sent-by-the-guest-91f3'").await;
}
let temp = tempfile::tempdir().unwrap();
    let (export, plain) = (temp.path().join("export"), temp.path().join("plain"));
    client().export_snapshot(&sandbox.snap().await, &export).await.unwrap();

    let export = fs::read(export).unwrap();
    let frame = export.windows(4).position(|bytes| bytes == b"\x28\xb5\x2f\xfd").unwrap();
    let mut decoder = zstd::Decoder::new(&export[frame..]).unwrap().single_frame();
    std::io::copy(&mut decoder, &mut fs::File::create(&plain).unwrap()).unwrap();
    let holds = |text: &str| Command::new("grep").args(["-qaF", text]).arg(&plain).status().unwrap().code();
    assert_eq!([holds("sent-by-the-guest-91f3"), holds(VALUE)], [Some(0), Some(1)]);
    assert_eq!(on_host(&format!("cd $STORE; grep -rlF {VALUE} secrets logs *.db*; true")), "");
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn memory_rebuilt_from_layers_equals_a_full_snapshot_under_network_load() {
        let _internet = Internet::start().await;
        let sandbox = sandbox_with(Network::allow(["www.test"])).await;
        let script = "exec 3< /dev/tcp/www.test/7001; while head -c 256K <&3 | wc -c | grep -x 262144; do :; done";
        let download = sandbox
            .start(CommandOptions::new(["bash", "-c", script]).background().timeout(TIME_LIMIT * 4))
            .await
            .unwrap();
        let goes_on = async || {
            let before = download.info().await.unwrap().stdout_bytes;
            eventually(true, async || download.info().await.unwrap().stdout_bytes > before).await;
        };
        // Firecracker 1.12 would miss the buffers that it had parsed before one snapshot, and filled before the next.
        for _ in 0..3 {
            goes_on().await;
            sandbox.snap().await;
        }
        goes_on().await;
        let verification = sandbox.verify_snapshot().await.unwrap();
        assert_eq!(verification.compared_pages, 256 * 256);
        assert!(verification.differing_pages <= 3 && verification.differing_bytes <= 18, "{verification:?}");
        goes_on().await;
    }
}
