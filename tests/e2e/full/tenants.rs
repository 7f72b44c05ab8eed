//! What a tenant boots and imports is its own, and damage to its sandbox is no other's trouble.

use sandtree_client::{CommandOptions, CreateOptions, ErrorReason, ImportOptions, Network, SnapshotOptions, proto};
use sandtree_tests::{TestBox, assert_fails, client, eventually, on_host, restart_daemon};

use crate::tenants::TestTenant;

#[tokio::test]
async fn a_tenants_own_sizes_and_templates_are_hidden_and_win_over_the_shared_one() {
    let (ann, bob) = (TestTenant::new("ann").await, TestTenant::new("bob").await);
    let base = ann.user.template("base").await.unwrap();
    let shared = proto::Template { name: "common".into(), warm_script: String::new(), ..base };
    client().put_template(shared.clone()).await.unwrap();

    let sandbox = ann.user.create(CreateOptions::template("common").memory_mib(128).disk_mib(64)).await.unwrap();
    let root = sandbox.info().await.unwrap().snapshot_id;
    ann.user.snapshot(&root).await.unwrap();
    for other in [&bob.user, &client()] {
        assert_fails(other.snapshot(&root).await, ErrorReason::SnapshotNotFound, &root);
    }

    let size = Some(proto::Size { cpus: 1.0, memory_mib: 128, disk_mib: 64 });
    bob.user.put_template(proto::Template { shared: false, size, ..shared }).await.unwrap();
    let his = bob.user.create(CreateOptions::template("common")).await.unwrap().info().await.unwrap();
    assert!(his.size == size && his.snapshot_id != root, "{his:?}");
    assert_eq!(ann.user.template("common").await.unwrap().tenant, "default");

    client().share_template("common", false).await.unwrap();
    assert_fails(ann.user.template("common").await, ErrorReason::TemplateNotFound, "common");
    sandbox.rollback(&root).await.unwrap();
    client().delete_template("common").await.unwrap();
}

#[tokio::test]
async fn nothing_leads_past_a_shared_templates_root_to_the_snapshots_of_its_build() {
    let (ann, build) = (TestTenant::new("ann").await, TestBox::new().await);
    build.sh("echo KEY > key").await;
    build.snap().await;
    build.sh("rm key").await;
    let template =
        proto::Template { name: "built".into(), snapshot: build.snap().await, shared: true, ..Default::default() };
    client().put_template(template).await.unwrap();

    for user in [&ann.user, &client()] {
        let sandbox = user.create(CreateOptions::template("built")).await.unwrap();
        let root = user.snapshot(&sandbox.info().await.unwrap().snapshot_id).await.unwrap();
        assert_eq!(root.parent_id.is_empty(), sandbox.info().await.unwrap().tenant == "ann");
        sandbox
            .set_checkpoints(proto::CheckpointPolicy { mode: proto::CheckpointMode::AfterSuccess.into(), keep: 0 })
            .await
            .unwrap();
        // By the counts alone, the snapshot with the key now lacks just one command.
        for _ in 0..2 {
            sandbox.run(CommandOptions::new(["false"])).await.unwrap();
        }
        assert_fails(sandbox.undo().await, ErrorReason::WrongState, "nothing can be undone");
        sandbox.delete().await.unwrap();
    }
    client().delete_template("built").await.unwrap();
}


#[tokio::test]
async fn an_unreadable_row_fails_its_own_sandbox_and_no_other() {
    let (ann, bob) = (TestTenant::new("ann").await, TestTenant::new("bob").await);
    let hers = ann.user.create(CreateOptions::template("base").network(Network::open()).label("damage", "me")).await;
    let (hers, his) = (hers.unwrap(), bob.sandbox().await);
    hers.files().write("note", "kept").await.unwrap();
    hers.pause().await.unwrap();
    // A new daemon moves the catalog's log into its file.
    restart_daemon("TERM", "true".into()).await;
    on_host(
        r#"pid=$(daemon_pid); kill -STOP $pid
        sed -i 's/"damage":"me"/"damage":?me?/g' $STORE/catalog.db
        kill -KILL $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done"#,
    );
    eventually(true, async || client().health().await.unwrap_or(false)).await;

    assert_eq!(his.info().await.unwrap().state(), proto::SandboxState::Running);
    let failed = hers.info().await.unwrap();
    assert!(failed.failure.contains("unreadable"), "{failed:?}");
    assert_eq!(hers.resume().await.unwrap().network, Some(Network::none().into()));
    assert_eq!(hers.files().read("note").await.unwrap(), b"kept");
}

mod vm {
    use super::*;

#[tokio::test]
async fn only_an_admin_imports_memory() {
    let (ann, bob, temp) = (TestTenant::new("ann").await, TestTenant::new("bob").await, tempfile::tempdir().unwrap());
    let (sandbox, file) = (ann.sandbox().await, temp.path().join("export"));
    sandbox.files().write("note", "kept").await.unwrap();
    let snapshot = sandbox.snapshot(SnapshotOptions::default()).await.unwrap();
    ann.user.export_snapshot(&snapshot.id, &file).await.unwrap();

    let files = bob.user.import_snapshot(&file, ImportOptions::default()).await.unwrap();
    assert_fails(bob.user.create(CreateOptions::snapshot(&files.id)).await, ErrorReason::Incompatible, "cold boot");
    assert_eq!(bob.user.snapshot_files(&files.id).read("note").await.unwrap(), b"kept");
    assert_fails(ann.user.snapshot(&files.id).await, ErrorReason::SnapshotNotFound, &files.id);

    let whole = client().with_tenant("bob").unwrap().import_snapshot(&file, ImportOptions::default()).await.unwrap();
    let restored = bob.user.create(CreateOptions::snapshot(&whole.id)).await.unwrap();
    assert_eq!(restored.files().read("note").await.unwrap(), b"kept");
}

}
