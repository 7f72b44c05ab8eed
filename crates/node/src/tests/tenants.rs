use sandtree_common::{Error, Reason};
use sandtree_store::Tenant;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_gets_no_handle_to_anothers_sandbox_or_snapshot() {
    let node = TestNode::new().await;
    let (a, b) = (node.user("a"), node.user("b"));
    let (id, own) = (create(&a).await, create(&b).await);
    let taken = snapshot(&a, &id).await.unwrap();
    assert_eq!(b.sandbox(&id).unwrap_err().reason, Reason::SandboxNotFound);
    assert_eq!(b.snapshot(&taken).await.unwrap_err().reason, Reason::SnapshotNotFound);
    // Both started from the shared root, so they are in one tree.
    assert_eq!(b.roll_back("", &own, Some(taken), None).await.unwrap_err().reason, Reason::SnapshotNotFound);
    let refusals = [b.in_tenant(a.caller().tenant.clone()).map(drop), b.tenants().map(drop), b.prune().await.map(drop)];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().reason), [Reason::PermissionDenied; 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_ceiling_applies_to_sandboxes_that_run() {
    let node = TestNode::new().await;
    let (user, network) = (node.user("a"), serde_json::from_str(r#"{"mode": "open"}"#).unwrap());
    let id = user.create_sandbox("", CreateOptions { network, ..from_template("base") }).await.unwrap().id;
    for (quota, in_force) in [(r#"{"network": "a.test:443"}"#, "allow a.test:443"), ("{}", "open")] {
        node.set_quota("a", serde_json::from_str(quota).unwrap()).await;
        assert_eq!(user.get_sandbox(id.as_str()).await.unwrap().network.to_string(), in_force);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_ceiling_applies_to_a_sandbox_that_is_starting() {
    let node = TestNode::new().await;
    let (user, network) = (node.user("a"), serde_json::from_str(r#"{"mode": "open"}"#).unwrap());
    let limits = sandtree_backend::SandboxLimits { processes: backend::HANGS, ..Default::default() };
    let lower_the_ceiling = async {
        until("it hangs", || node.backend.state.hanging.load(std::sync::atomic::Ordering::SeqCst) > 0).await;
        node.set_quota("a", serde_json::from_str(r#"{"network": "a.test:443"}"#).unwrap()).await;
        node.backend.state.unhang.cancel();
    };
    let create = user.create_sandbox("", CreateOptions { network, limits, ..from_template("base") });
    assert_eq!(tokio::join!(create, lower_the_ceiling).0.unwrap().network.to_string(), "allow a.test:443");
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_a_tenant_waits_for_its_calls_and_erases_all_that_it_stored() {
    let node = TestNode::new().await;
    let (user, admin, name) = (node.user("a"), node.admin(), "a".parse::<Tenant>().unwrap());
    let (id, others) = (create(&user).await, create(&node.user("b")).await);
    run(&user, &id).await.unwrap();
    snapshot(&user, &id).await.unwrap();
    node.put_template(&user, "own", 0).await;

    let failed = tokio::spawn({
        let (admin, name) = (admin.clone(), name.clone());
        async move { admin.delete_tenant(name, || Err(Error::internal("the disk failed"))).await }
    });
    user.tenant_deleted().cancelled().await;
    assert_eq!(node.context("a", Role::User).err().unwrap().reason, Reason::TenantNotFound);
    // Calls that were under way.
    user.put_secret("key".parse().unwrap(), vec!["a.test".into()], "x-key".into(), "value".into()).await.unwrap();
    create(&user).await;
    assert!(!failed.is_finished());
    drop(user);
    assert_eq!(failed.await.unwrap().unwrap_err().message, "the disk failed");
    assert!(node.node.tenants.deletions.borrow().is_empty());
    admin.delete_tenant(name.clone(), || Ok(())).await.unwrap();

    assert!(!node.store.tenants().unwrap().contains(&name));
    assert!(admin.totals(true).await.unwrap().iter().all(|(tenant, _)| tenant != "a"));
    assert!(node.node.observer().recorded().iter().all(|entry| entry.tenant != "a"));
    admin.create_tenant(name.clone(), Quota::default()).await.unwrap();
    let again = node.user("a");
    assert!(again.secrets().is_empty() && again.get_template("own").await.is_err());
    assert_eq!(node.store.stored_bytes(&name).unwrap(), 0);
    assert_eq!(admin.next_deletion(0).await.unwrap(), Some((name.clone(), again.tenant_generation())));
    assert!(again.tenant_generation() > 0 && node.user("b").tenant_generation() == 0);
    let reopened = crate::tenants::Tenants::open(node.store.root(), node.node.host.quotas.clone(), false).unwrap();
    assert_eq!(reopened.generation(&name), again.tenant_generation());

    run(&node.user("b"), &others).await.unwrap();
    node.user("b").delete_sandbox(&others).await.unwrap();
    node.assert_nothing_is_left().await;
    assert_eq!(admin.delete_tenant(Tenant::default(), || Ok(())).await.unwrap_err().reason, Reason::InvalidArgument);
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_a_tenant_waits_for_the_background_work_that_holds_its_snapshots() {
    let node = TestNode::new().await;
    let user = node.user("a");
    let (id, busy) = (create(&user).await, (0..4096).map(|_| node.node.host.occupy_cpu()).collect::<Vec<_>>());
    let saved = snapshot(&user, &id).await.unwrap();
    // With no CPU free, the replaced guest is destroyed a second later.
    for _ in 0..2 {
        user.roll_back("", &id, Some(saved.clone()), None).await.unwrap();
    }
    drop(user);
    node.admin().delete_tenant("a".parse().unwrap(), || Ok(())).await.unwrap();
    assert!(node.store.pin(&saved.parse().unwrap()).is_err());
    drop(busy);
}
