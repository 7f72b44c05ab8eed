//! What needs a daemon with other settings: TLS, JWTs, quotas, a full host and JSON logs.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, UNIX_EPOCH},
};

use futures::future::join_all;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use sandtree_client::{
    Client, CommandOptions, Config, CreateOptions,
    ErrorReason::{HostFull, PermissionDenied, QuotaExceeded, RateLimited, Unauthenticated},
    ForkOptions, Network, Role, TokenOptions, UpdateOptions,
};
use sandtree_tests::{
    TIME_LIMIT, TestBox, assert_fails, cli, cli_command, client, eventually, home, on_host, tenant_client,
    with_settings,
};
use serde_json::{Value, json};

fn base() -> CreateOptions {
    CreateOptions::template("base")
}

#[test]
fn up_and_serve_refuse_to_listen_beyond_loopback_without_tls() {
    let home = tempfile::tempdir().unwrap();
    // An address for documentation, which no machine has.
    fs::write(home.path().join("config.toml"), "[host]\nlisten = '192.0.2.1'").unwrap();
    for command in ["up", "serve"] {
        let output = cli_command(&[command]).env("SANDTREE_HOME", home.path()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains("192.0.2.1 without TLS"), "{said}");
    }
}

/// While it lives, the host runs with more in its `config.toml`.
struct Configured {
    file: PathBuf,
    before: String,
}

impl Configured {
    fn with(text: &str) -> Self {
        let file = home().config_file();
        let this = Self { before: fs::read_to_string(&file).unwrap_or_default(), file };
        cli(&["down"]);
        fs::write(&this.file, format!("{}\n{text}", this.before)).unwrap();
        cli(&["up"]);
        this
    }
}

impl Drop for Configured {
    fn drop(&mut self) {
        fs::write(&self.file, &self.before).unwrap();
        // A failure shows in the next test.
        for args in [&["down", "--force"][..], &["up"]] {
            cli_command(args).output().unwrap();
        }
    }
}

#[tokio::test]
async fn a_host_with_tls_and_an_issuer_serves_tls_1_3_takes_jwts_and_logs_json() {
    let (tls, issuer) = (
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
        rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
    );
    for (name, text) in [
        ("cert.pem", tls.cert.pem()),
        ("key.pem", tls.signing_key.serialize_pem()),
        ("issuer.pem", issuer.public_key_pem()),
    ] {
        fs::write(home().root().join(name), text).unwrap();
    }
    let _configured = Configured::with(
        "[host]\nlog_format = 'json'
        [daemon.tls]\ncertificate = 'cert.pem'\nkey = 'key.pem'
        [daemon.jwt]\nissuer = 'issuer'\naudience = 'sandtree'\nkeys = 'issuer.pem'\nallow_default_tenant = true",
    );
    let url = client().url().to_owned();
    assert!(url.starts_with("https://127.0.0.1:") && cli(&["doctor"]).contains(&url));

    let curl = |args: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--max-time", "300", "--write-out", "%{http_code}", "--cacert"]);
        let output = curl.arg(home().root().join("cert.pem")).args(args).stdin(Stdio::null()).output().unwrap();
        String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default().to_owned()
    };
    assert_eq!(curl(&["--tlsv1.3", "--http1.1", &url]), "404");
    assert_eq!(curl(&["--tls-max", "1.2", &url]), "000");
    assert_eq!(curl(&[&url.replace("https", "http")]), "000");

    let with_jwt = |seconds_left: i64| {
        let end = UNIX_EPOCH.elapsed().unwrap().as_secs().saturating_add_signed(seconds_left);
        let claims =
            json!({"iss": "issuer", "aud": "sandtree", "sub": "ada", "exp": end, "tenant": "default", "role": "user"});
        let key = EncodingKey::from_ec_der(&issuer.serialize_der());
        client().with_token(&jsonwebtoken::encode(&Header::new(Algorithm::ES256), &claims, &key).unwrap()).unwrap()
    };
    assert_fails(with_jwt(-600).caller().await, Unauthenticated, "expired");
    let ada = with_jwt(3600);
    assert_eq!(ada.caller().await.unwrap().subject, "jwt:ada");
    let (sandbox, data) = (TestBox(ada.create(base()).await.unwrap()), sandtree_tests::random_bytes(6, 3 << 20));
    sandbox.files().write("data", data.clone()).await.unwrap();
    assert!(sandbox.files().read("data").await.unwrap() == data);

    drop(sandbox);
    cli(&["down"]);
    let log = fs::read_to_string(home().log_file("daemon")).unwrap();
    let lines = log.lines().skip_while(|line| !line.starts_with('{'));
    let lines: Vec<Value> = lines.map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().any(|line| line["fields"]["message"] == "serving" && line["fields"]["tls"] == true), "{log}");
}

mod full {
    use super::*;

    #[tokio::test]
    async fn on_a_full_host_calls_wait_in_order_and_what_runs_is_unharmed() {
        let total_mib: f64 = on_host("awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo").parse().unwrap();
        // Room for three sandboxes.
        let admission = json!({"overcommit": 1800.0 / (total_mib - 512.0), "max_waiting": 2});
        let _settings = with_settings(json!({ "admission": admission })).await;
        let (parent, second, third) = (TestBox::new().await, TestBox::new().await, TestBox::new().await);
        let client = client();
        // A refusal says how many calls wait.
        let await_queue = async |calls: u32| {
            let probe = async || client.create(base().max_wait(Duration::ZERO)).await.unwrap_err().to_string();
            eventually(true, async || probe().await.contains(&format!("with {calls} other calls waiting"))).await;
        };
        assert_fails(client.create(base().max_wait(Duration::from_millis(100))).await, HostFull, "hold 1536 of");
        assert_fails(parent.fork(4).await, HostFull, "can never fit");

        let (forked, creator) = (parent.0.clone(), client.clone());
        let fork = tokio::spawn(async move { forked.fork_with(2, ForkOptions::default().max_wait(TIME_LIMIT)).await });
        await_queue(1).await;
        let create = tokio::spawn(async move { creator.create(base().max_wait(TIME_LIMIT)).await });
        await_queue(2).await;
        assert_fails(client.create(base()).await, HostFull, "queue is full");
        assert_eq!(parent.sh("echo unharmed").await, "unharmed");

        // The create would fit now, but the fork came first.
        second.delete().await.unwrap();
        await_queue(2).await;
        third.delete().await.unwrap();
        let mut forks: Vec<_> = fork.await.unwrap().unwrap().into_iter().map(TestBox).collect();
        await_queue(1).await;

        let creator = client.clone();
        let abandoned = tokio::spawn(async move { creator.create(base().max_wait(TIME_LIMIT)).await });
        await_queue(2).await;
        abandoned.abort();
        await_queue(1).await;
        forks.pop();
        assert_eq!(TestBox(create.await.unwrap().unwrap()).sh("echo admitted").await, "admitted");
    }

    #[tokio::test]
    async fn a_fork_whose_parent_grew_while_it_waited_is_held_to_the_quota() {
        let total_mib: f64 = on_host("awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo").parse().unwrap();
        // Room for two sandboxes, and for a disk of 4 GiB beside one of 2.
        let admission = json!({"overcommit": 1300.0 / (total_mib - 512.0)});
        let quota = json!({"tenants": {"growing": {"stored_mib": 7000}}});
        let _settings = with_settings(json!({"admission": admission, "quota": quota})).await;
        let user = tenant_client("growing", Role::User).await;
        let first = user.create(base()).await.unwrap();
        let small = first.snapshot(Default::default()).await.unwrap().id;
        first.delete().await.unwrap();
        let parent = user.create(CreateOptions::snapshot(&small).cold().disk_mib(4096)).await.unwrap();
        let large = parent.snapshot(Default::default()).await.unwrap().id;
        parent.rollback(&small).await.unwrap();

        let (other, forked) = (TestBox::new().await, parent.clone());
        let fork = tokio::spawn(async move { forked.fork_with(1, ForkOptions::default().max_wait(TIME_LIMIT)).await });
        let probe = async || client().create(base().max_wait(Duration::ZERO)).await.unwrap_err().to_string();
        eventually(true, async || probe().await.contains("with 1 other calls waiting")).await;
        parent.rollback(&large).await.unwrap();
        drop(other);
        assert_fails(fork.await.unwrap(), QuotaExceeded, "7000");
        parent.delete().await.unwrap();
        for snapshot in [small, large] {
            user.delete_snapshot(&snapshot).await.unwrap();
        }
    }

    #[tokio::test]
    async fn a_sandbox_shows_what_its_tenants_ceiling_leaves_of_its_network() {
        let user = tenant_client("capped", Role::User).await;
        let older = user.create(base().network(Network::open())).await.unwrap();
        let shown = async |sandbox: &sandtree_client::Sandbox| sandbox.info().await.unwrap().network.unwrap();
        let settings = with_settings(json!({"quota": {"tenants": {"capped": {"network": "*.a.test:443"}}}})).await;
        let (newer, ceiling) =
            (user.create(base().network(Network::open())).await.unwrap(), Network::allow(["*.a.test:443"]));
        assert_eq!([shown(&older).await, shown(&newer).await], [ceiling.clone().into(), ceiling.into()]);
        assert_fails(newer.set_network(Network::allow(["b.test"])).await, PermissionDenied, "*.a.test:443");
        let changed = newer.set_network(Network::allow(["www.a.test"])).await.unwrap();
        assert_eq!(changed.network, Some(Network::allow(["www.a.test:443"]).into()));
        newer.delete().await.unwrap();

        // A change of secrets must not store the narrowed policy.
        older.update(UpdateOptions::default().secrets([""; 0])).await.unwrap();
        drop(settings);
        assert_eq!(shown(&older).await, Network::open().into());
        older.delete().await.unwrap();
    }

    #[tokio::test]
    async fn each_quota_refuses_just_past_it_and_hinders_no_other_tenant() {
        let tenants = json!({
            "few": {"sandboxes": 1},
            "small": {"memory_mib": 1023},
            "tight": {"stored_mib": 4095},
            "hasty": {"requests_per_second": 2},
        });
        let _settings = with_settings(json!({"quota": {"tenants": tenants}})).await;
        // Each sandbox has 512 MiB of memory and a disk of 2,048 MiB.
        for (tenant, words, pausing_helps) in
            [("few", "quota is 1", false), ("small", "1023", true), ("tight", "4095", false)]
        {
            let user = tenant_client(tenant, Role::User).await;
            let first = user.create(base()).await.unwrap();
            assert_fails(user.create(base()).await, QuotaExceeded, words);
            assert_fails(first.fork(1).await, QuotaExceeded, words);
            if pausing_helps {
                first.pause().await.unwrap();
                let second = user.create(base()).await.unwrap();
                assert_fails(first.resume().await, QuotaExceeded, words);
                second.delete().await.unwrap();
            }
            assert!(first.run(CommandOptions::new(["true"])).await.unwrap().success());
            first.delete().await.unwrap();
        }

        let mut config = Config::from_home(home().root()).unwrap();
        config.token = client().create_token(TokenOptions::default().tenant("hasty")).await.unwrap().secret;
        let patient = Client::new(config.clone()).unwrap();
        config.retry_for = Duration::ZERO;
        let (hasty, other) = (Client::new(config).unwrap(), tenant_client("few", Role::User).await);
        let burst = join_all((0..50).map(|_| hasty.caller())).await;
        assert!(burst.iter().filter(|answer| answer.is_ok()).count() >= 2);
        assert_fails(burst.into_iter().find(Result::is_err).unwrap(), RateLimited, "2 requests a second");
        other.caller().await.unwrap();
        patient.caller().await.unwrap();
    }
}
