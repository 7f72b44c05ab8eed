//! What `df` shows and what a tenant is charged for, beside the real file system.

use sandtree_client::{
    Client, CommandOptions, CreateOptions, ErrorReason, Sandbox, UsageFilter,
    proto::{self, Quota, SandboxState, TenantDiskUsage},
};
use sandtree_tests::{TIME_LIMIT, assert_fails, cli, client, eventually, on_host, settle};
use serde_json::Value;

use crate::tenants::TestTenant;

const MIB: u64 = 1 << 20;

async fn sh(sandbox: &Sandbox, script: &str) {
    let result = sandbox.run(CommandOptions::shell(script).timeout(TIME_LIMIT).allow_cut()).await.unwrap();
    assert!(result.success(), "{script}: {}", result.stderr.text());
}

async fn disk_usage_of(tenant: &TestTenant) -> TenantDiskUsage {
    client().disk_usage().await.unwrap().tenants.into_iter().find(|usage| usage.tenant == tenant.name).unwrap()
}

/// What counts against the quota, less what is only reserved; and that.
async fn stored_and_reserved(user: &Client) -> (u64, u64) {
    let usage = user.usage(UsageFilter::default()).await.unwrap().remove(0);
    (usage.stored_bytes.unwrap().used - usage.reserved_bytes, usage.reserved_bytes)
}

async fn set_stored_quota(tenant: &TestTenant, bytes: u64) {
    client().update_tenant(tenant.name, Quota { stored_mib: Some(bytes / MIB), ..Default::default() }).await.unwrap();
}

/// Checks `sandtree df` against the kernel's own count, and gives `other_bytes`.
async fn other_bytes() -> u64 {
    let mut other = 0;
    // Files are made and freed in the background, so two readings can differ for a moment.
    eventually(Ok(()), async || {
        let df: Value = serde_json::from_str(&cli(&["df", "--json"])).unwrap();
        let real = on_host("df -k $STORE | awk 'END { print $2 - $4 }'").parse::<u64>().unwrap() << 10;
        let of_tenants = df["tenants"].as_array().unwrap().iter().flat_map(|it| it.as_object().unwrap().values());
        let shared = ["runtime_bytes", "cache_bytes", "catalog_bytes", "other_bytes"].map(|key| &df[key]);
        let counted: u64 = of_tenants.chain(shared).filter_map(Value::as_u64).sum();
        other = df["other_bytes"].as_u64().unwrap();
        if counted.abs_diff(real) <= MIB { Ok(()) } else { Err(format!("{real} bytes are used, but: {df}")) }
    })
    .await;
    other
}

#[tokio::test]
async fn df_agrees_with_the_file_system_through_a_write_a_snapshot_and_a_deletion() {
    let (tenant, written) = (TestTenant::new("measured").await, 32 * MIB);
    settle().await;
    let sandbox = tenant.sandbox().await;
    let other = other_bytes().await;
    // An empty XFS has its journal, and reserves for its trees, which grow with its size.
    let total = client().disk_usage().await.unwrap().total_bytes;
    assert!(other < total / 20, "{other} of {total} bytes are not accounted for");
    let assert_accounted_for = async || eventually(true, async || other_bytes().await.abs_diff(other) < 8 * MIB).await;
    let about_written = written..written + 8 * MIB;

    sh(&sandbox, "dd if=/dev/zero of=data bs=1M count=32 oflag=direct conv=fsync").await;
    let usage = disk_usage_of(&tenant).await;
    assert!(about_written.contains(&usage.live_disk_bytes) && usage.disk_bytes == 0, "{usage:?}");
    assert_accounted_for().await;

    let snapshot = sandbox.snapshot(Default::default()).await.unwrap();
    let usage = disk_usage_of(&tenant).await;
    assert!(about_written.contains(&usage.disk_bytes) && usage.live_disk_bytes < 8 * MIB, "{usage:?}");
    assert!(usage.memory_bytes >= snapshot.memory_bytes && snapshot.memory_bytes > 0, "{usage:?}");
    assert_accounted_for().await;

    sandbox.delete().await.unwrap();
    tenant.user.delete_snapshot(&snapshot.id).await.unwrap();
    let nothing = TenantDiskUsage { tenant: tenant.name.into(), ..Default::default() };
    eventually(nothing, async || disk_usage_of(&tenant).await).await;
    assert_accounted_for().await;
}

#[tokio::test]
async fn output_is_charged_and_a_sandbox_past_the_quota_does_not_wake() {
    let tenant = TestTenant::new("talkative").await;
    let sandbox = tenant.sandbox().await;
    let (before, reserved) = stored_and_reserved(&tenant.user).await;
    assert_eq!(reserved, u64::from(sandbox.info().await.unwrap().size.unwrap().disk_mib) * MIB);
    sh(&sandbox, "head -c 4M /dev/zero").await;
    let charged = stored_and_reserved(&tenant.user).await.0 - before;
    assert!((4 * MIB..5 * MIB).contains(&charged), "{charged}");
    assert!(disk_usage_of(&tenant).await.output_bytes >= charged);

    // The output alone is past this, and a pause is allowed all the same.
    set_stored_quota(&tenant, reserved + 2 * MIB).await;
    assert_fails(sandbox.snapshot(Default::default()).await, ErrorReason::QuotaExceeded, "talkative");
    sandbox.pause().await.unwrap();
    assert_fails(sandbox.resume().await, ErrorReason::QuotaExceeded, "talkative");
    assert_fails(sandbox.run(CommandOptions::new(["true"])).await, ErrorReason::QuotaExceeded, "talkative");
    assert_eq!(sandbox.info().await.unwrap().state(), SandboxState::Paused);
    set_stored_quota(&tenant, 2 * reserved).await;
    sh(&sandbox, "true").await;
}

mod full {
    use super::*;

    #[tokio::test]
    async fn zeros_written_over_one_file_are_charged_each_time_until_the_quota_refuses() {
        let tenant = TestTenant::new("zeroing").await;
        let sandbox = tenant.sandbox().await;
        let (mut stored, reserved) = stored_and_reserved(&tenant.user).await;
        set_stored_quota(&tenant, reserved + 400 * MIB).await;
        for round in 1..=2 {
            sh(&sandbox, "dd if=/dev/zero of=zeros bs=1M count=250 oflag=direct conv=notrunc,fsync").await;
            sandbox.snapshot(Default::default()).await.unwrap();
            let before = std::mem::replace(&mut stored, stored_and_reserved(&tenant.user).await.0);
            assert!((250 * MIB..290 * MIB).contains(&(stored - before)), "round {round}: from {before} to {stored}");
        }
        let real = disk_usage_of(&tenant).await;
        assert!(stored.abs_diff(real.memory_bytes + real.disk_bytes) < 4 * MIB, "{stored} are charged for {real:?}");
        assert_fails(sandbox.snapshot(Default::default()).await, ErrorReason::QuotaExceeded, "zeroing");
    }

    #[tokio::test]
    async fn prune_frees_an_unused_cached_template_and_keeps_what_users_made_or_use() {
        let tenant = TestTenant::new("pruned").await;
        let (user, image_digests) = (&tenant.user, client().template("base").await.unwrap().image_digests);
        let size = Some(proto::Size { cpus: 1.0, memory_mib: 128, disk_mib: 64 });
        let template = proto::Template { image_digests, size, ..Default::default() };
        // The unused one comes last, so that when it is old enough to go, the others are too.
        for (name, cached) in [("own", false), ("used", true), ("unused", true)] {
            user.put_template(proto::Template { name: name.into(), cached, ..template.clone() }).await.unwrap();
        }
        let sandbox = user.create(CreateOptions::template("used")).await.unwrap();
        sandbox.files().write("note", "kept").await.unwrap();
        let snapshot = sandbox.snapshot(Default::default()).await.unwrap().id;
        let passing = user.create(CreateOptions::template("unused")).await.unwrap();
        let root = user.snapshot(&passing.info().await.unwrap().snapshot_id).await.unwrap();
        passing.delete().await.unwrap();

        // A template that was used in the last half minute stays.
        let (before, mut freed) = (disk_usage_of(&tenant).await.memory_bytes, 0);
        eventually(true, async || {
            freed = serde_json::from_str::<Value>(&cli(&["prune", "--json"])).unwrap()["freed_bytes"].as_u64().unwrap();
            user.template("unused").await.is_err_and(|error| error.reason() == ErrorReason::TemplateNotFound)
        })
        .await;
        assert!(freed > root.memory_bytes / 2 && root.memory_bytes > 0, "{freed} of {root:?}");
        assert!(disk_usage_of(&tenant).await.memory_bytes + root.memory_bytes <= before);
        for kept in ["own", "used", "base"] {
            user.template(kept).await.unwrap();
        }
        sandbox.rollback(&snapshot).await.unwrap();
        assert_eq!(sandbox.files().read("note").await.unwrap(), b"kept");
    }
}
