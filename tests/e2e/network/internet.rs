//! A namespace in the emulated host that plays the internet, and ways to try it from a guest.

use sandtree_client::{AuditFilter, AuditKind, CreateOptions, Network, proto};
use sandtree_tests::{TestBox, client, eventually, on_host};

/// While it lives, the emulated host has a name server and servers to reach. `servers.py` lists them.
pub struct Internet;

impl Internet {
    pub async fn start() -> Self {
        let image = client().template("base").await.unwrap().image_digests[0].replace("sha256:", "");
        let files = [
            ("internet.sh", include_str!("internet.sh")),
            ("servers.py", include_str!("servers.py")),
            ("registries.py", include_str!("registries.py")),
        ];
        let files = files.map(|(name, text)| format!("cat > {name} <<'END'\n{text}END\n")).concat();
        let internet = Self;
        on_host(&format!(
            "mkdir -p $SCRATCH/internet; cd $SCRATCH/internet\n{files}sh internet.sh $STORE/blobs/{image}"
        ));
        internet
    }

    /// What the servers have been asked, one thing a line.
    pub fn seen(&self) -> String {
        on_host("cat $SCRATCH/internet/seen")
    }

    /// It has signed for the servers, and only the emulated host trusts it.
    pub fn authority(&self) -> String {
        on_host("cat $SCRATCH/internet/authority.pem")
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the servers\n{}", on_host("tail -n 40 $SCRATCH/internet/log $SCRATCH/internet/seen; true"));
        }
        on_host(
            "rm -f /etc/resolv.conf; ip link delete internet
            for pid in $(cat $SCRATCH/internet/pids); do kill -KILL $pid; while [ -e /proc/$pid/ns/net ]; do sleep 0.05; done; done
            rm -f $SCRATCH/internet/pids",
        );
    }
}

pub async fn sandbox_with(network: Network) -> TestBox {
    TestBox::with(CreateOptions::template("base").memory_mib(256).disk_mib(64).network(network)).await
}

/// Those of `targets`, each HOST/PORT, that a guest can connect to. The proxy lets it only once a server has answered.
pub async fn reached(sandbox: &TestBox, targets: &str) -> String {
    let script = format!("for to in {targets}; do if (: <> /dev/tcp/$to) 2> /dev/null; then echo $to; fi; done");
    sandbox.sh(&script).await.replace('\n', " ")
}

/// Waits until the audit log has this action on this target, with `words` in its result.
pub async fn assert_audited(sandbox: &TestBox, action: &str, target: &str, words: &str) {
    eventually(Ok(()), async || {
        let entries =
            client().audit(AuditFilter::default().sandbox(sandbox.id()).kind(AuditKind::Connection)).await.unwrap();
        let entries: Vec<_> = entries.into_iter().map(|entry| (entry.action, entry.target, entry.result)).collect();
        let found = entries.iter().any(|entry| entry.0 == action && entry.1 == target && entry.2.contains(words));
        if found { Ok(()) } else { Err(entries) }
    })
    .await;
}

/// While it lives, requests for these hosts get `value` as their authorization, under the name "key".
pub struct TestSecret;

impl TestSecret {
    pub async fn put(hosts: &[&str], value: &str) -> Self {
        let hosts = hosts.iter().map(|&host| host.into()).collect();
        let secret = proto::Secret { name: "key".into(), hosts, header: "authorization".into(), update_time: None };
        client().put_secret(secret, value).await.unwrap();
        Self
    }
}

impl Drop for TestSecret {
    fn drop(&mut self) {
        // The test may have removed it already.
        sandtree_tests::cli_command(&["secrets", "rm", "key"]).output().unwrap();
    }
}
