//! A sandbox reaches what its policy names and nothing else, through every change of its VM.

pub mod internet;

use internet::{Internet, TestSecret, assert_audited, reached, sandbox_with};
use sandtree_client::{CreateOptions, ErrorReason, Network, UpdateOptions, proto::SideEffects};
use sandtree_home::emulated::LISTEN;
use sandtree_tests::{TestBox, assert_fails, client, is_emulated, restart_daemon, sha256, with_settings};
use serde_json::json;

const PUBLIC: &str = "198.51.100.2/7000 198.51.100.2/80 www.test/7000 www.test/80 a.b.wild.test/7000 public6.test/7000";

#[tokio::test]
async fn a_policy_opens_what_it_names_and_only_the_operator_opens_what_is_forbidden() {
    let internet = Internet::start().await;
    let sandbox = sandbox_with(Network::none()).await;
    assert_eq!(reached(&sandbox, PUBLIC).await, "");
    assert_eq!(internet.seen(), "");
    assert_audited(&sandbox, "connect", "198.51.100.2:7000", "policy is none").await;
    sandbox.set_network(Network::open()).await.unwrap();
    assert_eq!(reached(&sandbox, &format!("{PUBLIC} www.test/9")).await, PUBLIC);
    assert_audited(&sandbox, "connect", "www.test:7000", "").await;

    let other_site = "curl -sS -o /dev/null -w '%{http_code}' -H 'Host: other.test' http://www.test/";
    assert_eq!(sandbox.sh(other_site).await, "200");
    sandbox.set_network(Network::allow(["www.test:80", "*.wild.test", "198.51.100.0/24:7000"])).await.unwrap();
    assert_eq!(
        reached(&sandbox, &format!("{PUBLIC} leak.test/80")).await,
        "198.51.100.2/7000 www.test/80 a.b.wild.test/7000"
    );
    assert_eq!(sandbox.sh(other_site).await, "403");

    // The name server answers the host, but hears nothing of a name that is not allowed, by either way.
    let query = r"\0\1\1\0\0\1\0\0\0\0\0\0\4leak\4test\0\0\1\0\1";
    sandbox.sh(&format!("exec 3<> /dev/udp/198.51.100.2/53; printf '{query}' >&3; ! read -rn1 <&3")).await;
    assert_audited(&sandbox, "send", "198.51.100.2:53", "UDP").await;
    let seen = internet.seen();
    assert!(seen.contains("dns www.test") && !seen.contains("leak"), "{seen}");

    // The daemon's own address. Outside an emulated host it has only loopback, which leads nowhere from a guest.
    let (host, daemon) = if is_emulated() { (LISTEN.ip(), LISTEN.port()) } else { ([198, 51, 100, 1].into(), 7000) };
    let forbidden = format!(
        "10.99.0.2/7000 169.254.99.2/7000 169.254.169.254/7000 198.51.100.1/7000 {host}/{daemon} \
        private.test/7000 metadata.test/7000 loopback.test/7000 private6.test/7000 mapped.test/7000"
    );
    let ranges =
        "10.99.0.0/16 169.254.99.0/24 169.254.169.254/32 198.51.100.1/32 10.0.2.15/32 127.0.0.1/32 fd00:99::/64";
    let settings = with_settings(json!({"network": {"allow_ranges": ranges.split(' ').collect::<Vec<_>>()}})).await;
    let policies = [Network::allow(["0.0.0.0/0", "*.test"]), Network::open()];
    for policy in policies.clone() {
        sandbox.set_network(policy).await.unwrap();
        assert_eq!(reached(&sandbox, &forbidden).await, forbidden);
    }
    drop(settings);
    for policy in policies {
        sandbox.set_network(policy).await.unwrap();
        let tried = format!("www.test/7000 {forbidden} 169.254.0.1/7000 169.254.0.1/{daemon} 169.254.0.1/1");
        assert_eq!(reached(&sandbox, &tried).await, "www.test/7000");
    }
    assert_audited(&sandbox, "resolve", "metadata.test", "metadata address").await;
    assert_audited(&sandbox, "connect", "198.51.100.1:7000", "of the host").await;
}

#[tokio::test]
async fn a_guests_name_is_looked_up_as_it_is_spelled() {
    let internet = Internet::start().await;
    let sandbox = sandbox_with(Network::allow(["short"])).await;
    assert_eq!(reached(&sandbox, "short/7000").await, "short/7000");
    let seen = internet.seen();
    assert!(seen.contains("dns short\n") && !seen.contains("searched.test"), "{seen}");
}

fn listed(effects: &SideEffects) -> Vec<String> {
    effects.connections.iter().map(|effect| format!("{}:{} {}", effect.host, effect.port, effect.count)).collect()
}

/// Opens a connection that waits to read. The file NAME gets what it hears, and then "ended".
async fn hold(sandbox: &TestBox, name: &str) {
    sandbox.sh(&format!("mkfifo {name}.in")).await;
    let script =
        format!("exec 3<> /dev/tcp/{name}.wild.test/7000 > {name}; cat <> {name}.in >&3 & cat <&3 || echo ended");
    sandbox.background(&script).await;
    hears(sandbox, name, "hello").await;
}

async fn hears(sandbox: &TestBox, name: &str, word: &str) {
    sandbox.sh(&format!("until grep -qs {word} {name}; do sleep 0.1; done")).await;
}

#[tokio::test]
async fn a_secret_reaches_its_host_and_never_the_guest() {
    const VALUE: &str = "Bearer 7b1d0c-kept-from-the-guest";
    let (internet, _secret) = (Internet::start().await, TestSecret::put(&["api.test", "unsigned.test"], VALUE).await);
    let sandbox = sandbox_with(Network::allow(["*.test"]).secret("key")).await;
    assert_fails(sandbox.set_network(Network::open().secret("missing")).await, ErrorReason::SecretNotFound, "missing");
    sandbox.files().write("authority.pem", internet.authority()).await.unwrap();
    // Only the secret's hosts show the daemon's certificate, which the guest trusts with no set-up.
    let script = "curl -sS -w '\\n' https://api.test/key http://api.test/key https://unsigned.test/key \
        --next -sS --cacert authority.pem https://www.test/key";
    let (printed, with, without) = (sandbox.sh(script).await, sha256(VALUE.as_bytes()), sha256(b""));
    let [api, plain, unsigned, "", other] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert_eq!([api, plain, other], [&with, &without, &without]);
    assert!(unsigned.contains("could not be verified"), "{unsigned}");
    assert_audited(&sandbox, "intercept", "api.test:443", "").await;

    let listed = client().secrets().await.unwrap();
    assert_eq!(listed.iter().map(|secret| secret.name.as_str()).collect::<Vec<_>>(), ["key"]);
    let audit = client().audit(Default::default()).await.unwrap();
    let log = std::fs::read(sandtree_tests::home().root().join("logs/daemon.log")).unwrap();
    assert!(!format!("{listed:?} {audit:?} {}", String::from_utf8_lossy(&log)).contains("7b1d0c-kept"));
    client().delete_secret("key").await.unwrap();
    assert_eq!(sandbox.sh("curl -sS --cacert authority.pem https://api.test/key").await, without);
}

#[tokio::test]
async fn a_policys_rules_and_its_secrets_change_apart() {
    let _secret = TestSecret::put(&["api.test"], "Bearer a").await;
    let sandbox = TestBox::with(CreateOptions::template("base").network(Network::allow(["api.test"]))).await;
    let change = UpdateOptions::default;
    for (options, expected) in [
        (change().secrets(["key"]), Network::allow(["api.test"]).secret("key")),
        (change().network_rules(Network::none()), Network::none().secret("key")),
        (change().secrets([""; 0]), Network::none()),
        (change().secrets(["key"]).network_rules(Network::allow(["b.test"])), Network::allow(["b.test"]).secret("key")),
    ] {
        assert_eq!(sandbox.update(options).await.unwrap().network, Some(expected.into()));
    }
}

mod full {
    use super::*;

    #[tokio::test]
    async fn a_restore_ends_every_outside_connection_though_one_has_data_to_send() {
        let _internet = Internet::start().await;
        let sandbox = sandbox_with(Network::allow(["*.wild.test"])).await;
        hold(&sandbox, "idle").await;
        // That server never reads.
        sandbox.background("cat /dev/zero > /dev/tcp/full.wild.test/7001; echo ended > full").await;
        sandbox.sh("until ss -Htoe dport = 7001 | grep -q persist; do sleep 0.1; done").await;
        let snapshot = sandbox.snap().await;
        sandbox.sh("echo unharmed > idle.in").await;
        hears(&sandbox, "idle", "unharmed").await;

        sandbox.rollback(&snapshot).await.unwrap();
        hears(&sandbox, "idle", "ended").await;
        hears(&sandbox, "full", "ended").await;
        assert_eq!(reached(&sandbox, "a.wild.test/7000").await, "a.wild.test/7000");
    }

    #[tokio::test]
    async fn a_rollback_keeps_the_policy_and_the_network_and_lists_what_it_cannot_undo() {
        let _internet = Internet::start().await;
        let sandbox = sandbox_with(Network::allow(["*.wild.test", "www.test"])).await;
        hold(&sandbox, "idle").await;
        hold(&sandbox, "busy").await;
        let snapshot = sandbox.snap().await;

        sandbox.sh("echo afterwards > busy.in").await;
        hears(&sandbox, "busy", "afterwards").await;
        assert_eq!(reached(&sandbox, "www.test/80 refused.test/80 www.test/80").await, "www.test/80 www.test/80");
        sandbox.set_network(Network::allow(["*.wild.test"])).await.unwrap();
        restart_daemon(
            "KILL",
            "[ $(cat $STORE/logs/*/connections-1 | grep www.test | cut -d' ' -f1 | sort -u | wc -l) = 2 ]".into(),
        )
        .await;
        hears(&sandbox, "idle", "ended").await;
        assert_eq!(reached(&sandbox, "restarted.wild.test/80").await, "restarted.wild.test/80");

        let effects = sandbox.rollback(&snapshot).await.unwrap().side_effects;
        assert_eq!(listed(&effects), ["busy.wild.test:7000 1", "www.test:80 2", "restarted.wild.test:80 1"]);
        assert_eq!(reached(&sandbox, "a.wild.test/7000 www.test/80").await, "a.wild.test/7000");
        // The snapshot's connections are dead, and even a program that only reads is told.
        hears(&sandbox, "idle", "ended").await;
    }
}

mod vm {
    use super::*;

    /// A container's root user can't change its network.
    #[tokio::test]
    async fn a_guest_cannot_forge_its_address() {
        let (internet, sandbox) = (Internet::start().await, sandbox_with(Network::open()).await);
        assert_eq!(reached(&sandbox, "198.51.100.2/7000").await, "198.51.100.2/7000");
        // The guest's own address gets through, as above. One that it makes up doesn't, in IPv4 or IPv6.
        let before = internet.seen();
        sandbox
        .sh("sudo sh -ec 'ip address add 198.51.100.9 dev eth0; ip route add 198.51.100.2 via 169.254.0.1 src 198.51.100.9
            echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip address add 2001:db8::9/64 dev eth0 nodad
            ip neighbour add 2001:db8::2 lladdr 06:00:00:00:00:01 dev eth0'")
        .await;
        let forged =
            "for to in 2001:db8::2 198.51.100.2; do timeout 1 bash -c \": <> /dev/tcp/$to/7000\" || echo $?; done";
        assert_eq!(sandbox.sh(forged).await, "124\n124");
        sandbox.background(": <> /dev/tcp/198.51.100.2/7000").await;
        assert_audited(&sandbox, "send", "198.51.100.2:7000", "forged").await;
        assert_eq!(internet.seen(), before);
    }
}
