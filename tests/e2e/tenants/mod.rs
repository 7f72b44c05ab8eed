//! Tenants neither see nor touch what is another's, by any call of the protocol.

mod manage;
mod requests;
mod walk;

use std::{process::Stdio, time::Duration};

use sandtree_client::{
    Client, CreateOptions, ErrorReason, Role, SandboxFilter, SnapshotFilter, SnapshotOptions, TokenOptions, proto,
};
use sandtree_tests::{assert_fails, cli_command, client, tenant_client};

/// A tenant whose sandboxes, snapshots, templates and secrets are removed when the test ends.
pub struct TestTenant {
    pub name: &'static str,
    pub user: Client,
}

impl TestTenant {
    pub async fn new(name: &'static str) -> Self {
        Self { name, user: tenant_client(name, Role::User).await }
    }

    pub async fn sandbox(&self) -> sandtree_client::Sandbox {
        self.user.create(CreateOptions::template("base")).await.unwrap()
    }
}

impl Drop for TestTenant {
    fn drop(&mut self) {
        let run = |args: &[&str]| {
            cli_command(args).env("SANDTREE_TENANT", self.name).stderr(Stdio::null()).output().unwrap().stdout
        };
        for (group, key) in [(&[][..], "id"), (&["snapshots"], "id"), (&["templates"], "name"), (&["secrets"], "name")]
        {
            let listed: Vec<serde_json::Value> =
                serde_json::from_slice(&run(&[group, &["ls", "--json"]].concat())).unwrap_or_default();
            // A root goes with its template, and `base` is not this tenant's.
            let own = listed.iter().filter(|item| item["kind"] != "template").filter_map(|item| item[key].as_str());
            for item in own.filter(|item| *item != "base") {
                run(&[group, &["rm", item]].concat());
            }
        }
    }
}

#[tokio::test]
async fn two_tenants_share_a_templates_root_and_nothing_that_grows_from_it() {
    let (ann, bob) = (TestTenant::new("ann").await, TestTenant::new("bob").await);
    let base = ann.user.template("base").await.unwrap();
    assert!(base.shared && base.tenant == "default", "{base:?}");

    // Request ids and names are each tenant's own.
    let create = || CreateOptions::template("base").request_id(format!("the-same-{}", std::process::id()));
    let (hers, his) = (ann.user.create(create()).await.unwrap(), bob.user.create(create()).await.unwrap());
    assert_ne!(hers.id(), his.id());
    assert_eq!(ann.user.create(create()).await.unwrap().id(), hers.id());
    let root = hers.info().await.unwrap().snapshot_id;
    assert_eq!(his.info().await.unwrap().snapshot_id, root);
    let her_step = hers.snapshot(SnapshotOptions::named("step")).await.unwrap().id;
    assert_fails(his.rollback("step").await, ErrorReason::SnapshotNotFound, "step");
    let his_step = his.snapshot(SnapshotOptions::named("step")).await.unwrap().id;
    assert_eq!(ann.user.snapshot("step").await.unwrap().id, her_step);

    let tree = async |client: &Client| {
        let listed = client.snapshots(SnapshotFilter::default().tree(&root)).await.unwrap();
        listed.into_iter().map(|snapshot| snapshot.id).collect::<Vec<_>>()
    };
    assert_eq!(tree(&ann.user).await, [root.clone(), her_step.clone()]);
    assert_eq!(tree(&bob.user).await, [root.clone(), his_step]);
    assert_eq!(tree(&tenant_client("eve", Role::User).await).await, [""; 0]);
    assert_eq!(his.rollback(&root).await.unwrap().sandbox.tenant, "bob");

    // An admin is in one tenant at a time too.
    assert!(!tree(&client()).await.contains(&her_step));
    let as_ann = client().with_tenant("ann").unwrap();
    assert_eq!(as_ann.sandboxes(SandboxFilter::default()).await.unwrap(), [hers.info().await.unwrap()]);

    // What is shared is an admin's to change, even in its owner's tenant.
    for user in [&bob.user, &tenant_client("default", Role::User).await] {
        assert_fails(user.delete_snapshot(&root).await, ErrorReason::PermissionDenied, "shared template's root");
        assert_fails(user.delete_template("base").await, ErrorReason::PermissionDenied, "is shared");
        assert_fails(user.put_template(base.clone()).await, ErrorReason::PermissionDenied, "is shared");
    }
    let pooled = proto::Template { shared: false, warm_pool: 1, ..base.clone() };
    assert_fails(bob.user.put_template(pooled).await, ErrorReason::PermissionDenied, "warm pool");
    let too_many = proto::Template { warm_pool: 65, ..base };
    assert_fails(client().put_template(too_many).await, ErrorReason::InvalidArgument, "the most is 64");
    assert_fails(as_ann.delete_template("base").await, ErrorReason::PermissionDenied, "belongs to tenant default");

    let limited = ann.user.create_token(TokenOptions::default().role(Role::User).sandbox(hers.id())).await.unwrap();
    let inside = client().with_token(&limited.secret).unwrap().sandbox(hers.id());
    inside.renew(None).await.unwrap();
    assert_fails(inside.renew(Some(Duration::ZERO)).await, ErrorReason::PermissionDenied, "not replace it");
    assert_fails(inside.rollback(&root).await, ErrorReason::SnapshotNotFound, &root);
    assert_fails(inside.fork(1).await, ErrorReason::PermissionDenied, "");
    inside.rollback("step").await.unwrap();

    hers.pause().await.unwrap();
    let looked_at = tenant_client("ann", Role::Viewer).await.sandbox(hers.id());
    assert_fails(looked_at.files().stat("/").await, ErrorReason::WrongState, "doesn't wake it");
    assert_eq!(looked_at.info().await.unwrap().state(), proto::SandboxState::Paused);
}
