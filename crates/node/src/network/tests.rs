use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use sandtree_common::Reason;

use super::*;
use crate::quota::{Accounts, HostLimits, QuotaSettings};

const VALUE: &str = "Bearer kept-from-everyone";

fn put(vault: &Vault, tenant: &str, name: &str) -> Result<StoredSecret> {
    vault.put(&tenant.parse().unwrap(), &name.parse().unwrap(), &["API.test".into()], "Authorization", VALUE.into())
}

fn names(vault: &Vault, tenant: &str) -> Vec<String> {
    vault.list(&tenant.parse().unwrap()).into_iter().map(|kept| kept.name).collect()
}

fn quotas(settings: QuotaSettings) -> Arc<Quotas> {
    let limits = HostLimits { memory_mib: 0, sandboxes: 0, waiting_calls: 0, cpus: 1 };
    Quotas::new(Accounts::new(limits, settings), Duration::ZERO)
}

fn refusal(folder: &Path) -> Error {
    Vault::open(folder).map(drop).unwrap_err()
}

#[test]
fn secrets_and_the_authority_outlive_the_daemon_and_no_file_shows_them() {
    let folder = tempfile::tempdir().unwrap();
    let (vault, keys) = Vault::open(folder.path()).unwrap();
    for (tenant, name) in [("a", "second"), ("a", "gone"), ("a", "first"), ("a", "second"), ("b", "theirs")] {
        assert!(!format!("{:?} {vault:?}", put(&vault, tenant, name).unwrap()).contains(VALUE));
    }
    vault.delete(&"a".parse().unwrap(), "gone").unwrap();
    assert_eq!(vault.delete(&"a".parse().unwrap(), "theirs").unwrap_err().reason, Reason::SecretNotFound);

    let (vault, again) = Vault::open(folder.path()).unwrap();
    assert_eq!(
        (names(&vault, "a"), names(&vault, "b")),
        (vec!["second".into(), "first".into()], vec!["theirs".into()])
    );
    assert_eq!((again.certificate, again.private_key), (keys.certificate, keys.private_key));
    for file in ["key", "secrets.db"].map(|name| folder.path().join(name)) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        assert!(!text.contains(VALUE) && !text.contains("PRIVATE KEY"));
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_moved_row_a_lost_key_or_a_newer_file_stops_the_start_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    put(&Vault::open(folder.path()).unwrap().0, "a", "key").unwrap();
    let db = rusqlite::Connection::open(folder.path().join("secrets.db")).unwrap();
    db.execute("UPDATE sealed SET tenant = 'b' WHERE tenant = 'a'", []).unwrap();
    assert!(refusal(folder.path()).message.contains("does not open b/key"));
    fs::remove_file(folder.path().join("key")).unwrap();
    assert!(refusal(folder.path()).message.contains("key can't be read"));
    db.pragma_update(None, "user_version", 2).unwrap();
    assert_eq!(refusal(folder.path()).reason, Reason::Incompatible);
}

#[test]
fn a_first_format_vault_and_policy_open() {
    let (folder, fixture) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/1"));
    fs::write(folder.path().join("key"), [7; 32]).unwrap();
    let db = rusqlite::Connection::open(folder.path().join("secrets.db")).unwrap();
    db.execute_batch(&fs::read_to_string(fixture.join("secrets.sql")).unwrap()).unwrap();
    let secret = Vault::open(folder.path()).unwrap().0.get(&"a".parse().unwrap(), "key").unwrap();
    assert_eq!((secret.hosts(), secret.header()), (vec!["api.test".into()], "authorization"));

    let policy: Policy =
        serde_json::from_str(r#"{"mode": "allow_list", "allow": ["*.a.test:443"], "secrets": ["key"]}"#).unwrap();
    assert_eq!(policy.to_string(), "allow *.a.test:443; secrets key");
}

#[test]
fn a_secret_past_a_tenants_limit_is_refused() {
    // Each put syncs, which costs nothing in memory.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (vault, _) = Vault::open(folder.path()).unwrap();
    for number in 0..vault::SECRETS_PER_TENANT {
        put(&vault, "a", &format!("key{number}")).unwrap();
    }
    assert_eq!(put(&vault, "a", "more").unwrap_err().reason, Reason::LimitReached);
    assert!(put(&vault, "a", "key0").is_ok() && put(&vault, "b", "more").is_ok());
}

#[test]
fn a_policy_can_name_only_its_own_tenants_secrets() {
    let folder = tempfile::tempdir().unwrap();
    let networks =
        Networks::open(&NetworkSettings::default(), quotas(Default::default()), folder.path(), Observer::in_memory())
            .unwrap();
    put(&networks.vault, "a", "key").unwrap();
    let policy = serde_json::from_str(r#"{"mode": "open", "secrets": ["key"]}"#).unwrap();
    assert_eq!(networks.check(&"a".parse().unwrap(), &policy, &[]), Ok(()));
    assert_eq!(networks.check(&"b".parse().unwrap(), &policy, &[]).unwrap_err().reason, Reason::SecretNotFound);
}

#[test]
fn a_new_rule_outside_its_tenants_ceiling_is_refused_and_an_old_one_has_no_effect() {
    let quota = serde_json::from_str(r#"{"network": "none", "tenants": {"a": {"network": "a.test:443"}}}"#).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let networks =
        Networks::open(&NetworkSettings::default(), quotas(quota), folder.path(), Observer::in_memory()).unwrap();
    let policy: Policy = serde_json::from_str(r#"{"mode": "allow_list", "allow": ["a.test"]}"#).unwrap();
    let (a, b) = ("a".parse().unwrap(), "b".parse().unwrap());
    assert_eq!(networks.check(&a, &policy, &[]), Ok(()));
    let refusal = networks.check(&b, &policy, &[]).unwrap_err();
    assert!(refusal.reason == Reason::PermissionDenied && refusal.message.contains("a.test"), "{refusal}");
    let in_force = |tenant| networks.egress(tenant, "sb", folder.path(), policy.clone()).policy().to_string();
    assert_eq!([&a, &b].map(in_force), ["allow a.test:443", "none"]);
}

#[test]
fn settings_that_would_stop_the_daemon_are_found_beforehand() {
    let check = |settings: NetworkSettings| settings.check().unwrap_err().to_string();
    assert!(
        check(NetworkSettings { upstream_resolves: true, ..Default::default() }).contains("needs an upstream_proxy")
    );
    let trusted_certificates = Some(ConfigFile::new("roots.pem", "text"));
    assert!(check(NetworkSettings { trusted_certificates, ..Default::default() }).contains("roots.pem: it holds no"));
}
