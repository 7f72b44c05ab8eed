//! An operator makes tenants, changes their quotas, and erases them.

use futures::TryStreamExt;
use sandtree_client::{
    AuditFilter, CommandOptions, CreateOptions, ErrorReason, Fault, Role, SnapshotOptions, TokenFilter, UsageFilter,
    proto,
};
use sandtree_tests::{
    TIME_LIMIT, assert_fails, cli, cli_command, cli_failure, client, eventually, on_host, settle, stored_files,
    tenant_client,
};
use serde_json::Value;

use super::TestTenant;

fn is_listed(name: &str) -> bool {
    let tenants: Vec<Value> = serde_json::from_str(&cli(&["tenants", "ls", "--json"])).unwrap();
    tenants.iter().any(|tenant| tenant["name"] == name)
}

#[tokio::test]
async fn a_misspelt_tenant_is_refused_and_none_is_made() {
    let output = cli_command(&["create"]).env("SANDTREE_TENANT", "misspelt").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && said.contains("no tenant misspelt") && said.contains("SANDTREE_TENANT"),
        "{said}"
    );
    let error = client().with_tenant("misspelt").unwrap().templates().await.unwrap_err();
    assert_eq!((error.reason(), error.fault()), (ErrorReason::TenantNotFound, Fault::Caller));
    for args in [["tenants", "update", "misspelt", "--reset"], ["tenants", "rm", "misspelt", "--yes"]] {
        assert!(cli_failure(&args).1.contains("no tenant misspelt"), "{args:?}");
    }
    let usage = client().usage(UsageFilter::default().all_tenants()).await.unwrap();
    assert!(is_listed("default") && !is_listed("misspelt") && usage.iter().all(|usage| usage.tenant != "misspelt"));
}

#[tokio::test]
async fn a_changed_quota_applies_to_the_next_call() {
    cli(&["tenants", "create", "changing", "--sandboxes", "1", "--network", "none"]);
    assert!(cli_failure(&["tenants", "create", "changing"]).1.contains("exists already"));
    let tenant = TestTenant::new("changing").await;
    let _first = tenant.sandbox().await;
    assert_fails(tenant.user.create(CreateOptions::template("base")).await, ErrorReason::QuotaExceeded, "quota is 1");
    cli(&["tenants", "update", "changing", "--sandboxes", "2"]);
    let _second = tenant.sandbox().await;

    let bad = proto::Quota { sandboxes: Some(3), network: Some("no host".into()), ..Default::default() };
    assert_fails(client().update_tenant("changing", bad).await, ErrorReason::InvalidArgument, "no host");
    let quota = tenant.user.tenant().await.unwrap().quota.unwrap();
    assert_eq!((quota.sandboxes, quota.network.as_deref()), (Some(2), Some("none")));
}

#[tokio::test]
async fn an_erased_tenant_leaves_nothing_on_the_host_or_for_a_new_tenant_of_its_name() {
    const NAME: &str = "erased";
    const MARK: &str = "known-to-the-erased-alone";
    let (inventory, files) = (settle().await, stored_files());
    let user = tenant_client(NAME, Role::User).await;
    let secret = proto::Secret { name: MARK.into(), hosts: vec!["a.test".into()], ..Default::default() };
    user.put_secret(proto::Secret { header: "x-key".into(), ..secret }, "key").await.unwrap();
    let running = user.create(CreateOptions::template("base").label("mark", MARK)).await.unwrap();
    let script = format!("head -c 16M /dev/urandom > data; sync data; echo {MARK}");
    assert!(running.run(CommandOptions::shell(script).timeout(TIME_LIMIT)).await.unwrap().success());
    let snapshot = running.snapshot(SnapshotOptions::named(MARK)).await.unwrap().id;
    user.put_template(proto::Template { name: MARK.into(), snapshot, ..Default::default() }).await.unwrap();
    user.create(CreateOptions::template(MARK)).await.unwrap().pause().await.unwrap();
    let events = user.events(Default::default()).await.unwrap();
    let records = async || format!("{:?}", client().audit(AuditFilter::default().all_tenants()).await.unwrap());
    let files_with_mark = || on_host(&format!("cd $STORE; grep -rls {MARK} *.db* secrets logs || true"));
    assert!(records().await.contains(MARK) && !files_with_mark().is_empty());
    let free = client().disk_usage().await.unwrap().free_bytes;

    assert!(cli_failure(&["tenants", "rm", NAME]).1.contains("--yes") && is_listed(NAME));
    assert!(cli_failure(&["tenants", "rm", "--yes", "default"]).1.contains("can't be deleted"));
    cli(&["tenants", "rm", "--yes", NAME]);

    assert!(tokio::time::timeout(TIME_LIMIT, events.try_collect::<Vec<_>>()).await.unwrap().is_err());
    assert!(!is_listed(NAME) && !records().await.contains(MARK));
    assert_eq!(files_with_mark(), "");
    assert_eq!((settle().await, stored_files()), (inventory, files));
    eventually(true, async || client().disk_usage().await.unwrap().free_bytes > free + (16 << 20)).await;

    cli(&["tenants", "create", NAME]);
    assert_fails(user.caller().await, ErrorReason::Unauthenticated, "");
    let new = client().with_tenant(NAME).unwrap();
    assert_eq!(new.audit(AuditFilter::default()).await.unwrap(), []);
    assert_eq!(new.sandboxes(Default::default()).await.unwrap(), []);
    assert_eq!(new.snapshots(Default::default()).await.unwrap(), []);
    assert_eq!(new.secrets().await.unwrap(), []);
    assert_eq!(new.tokens(TokenFilter::default().tenant(NAME)).await.unwrap(), []);
    assert!(new.templates().await.unwrap().iter().all(|template| template.tenant != NAME));
    let usage = new.usage(UsageFilter::default()).await.unwrap().remove(0);
    assert_eq!((usage.stored_bytes.unwrap().used, usage.running_seconds), (0, 0.0));
}
