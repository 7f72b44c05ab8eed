use futures::future::join_all;
use sandtree_common::{Reason, StringMap};
use sandtree_proto::v1::SandboxState::{Failed, Paused, Running};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_or_pause_that_fails_at_any_step_leaves_the_sandbox_running_as_it_was() {
    let node = TestNode::new().await;
    let (user, id) = (node.user("a"), create(&node.user("a")).await);
    let head = user.get_sandbox(&id).await.unwrap().view.head;
    for step in ["flush_disk", "pause", "capture", "resume", "commit"] {
        node.fail_next(&[step]);
        assert_eq!(snapshot(&user, &id).await.unwrap_err().message, format!("{step} failed"));
        if step != "resume" {
            node.fail_next(&[step]);
            assert_eq!(user.pause(&id).await.unwrap_err().message, format!("{step} failed"));
        }
        run(&user, &id).await.unwrap();
        let view = user.get_sandbox(&id).await.unwrap().view;
        assert_eq!((view.state(), &view.head, node.instances()), (Running, &head, 1), "{step}");
    }
    snapshot(&user, &id).await.unwrap();
    user.delete_sandbox(&id).await.unwrap();
    node.assert_nothing_is_left().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rollback_or_wake_that_fails_changes_nothing() {
    let node = TestNode::new().await;
    let (user, id) = (node.user("a"), create(&node.user("a")).await);
    let target = snapshot(&user, &id).await.unwrap();
    for step in ["freeze", "restore"] {
        node.fail_next(&[step]);
        user.roll_back("", &id, Some(target.clone()), None).await.unwrap_err();
        run(&user, &id).await.unwrap();
        assert_eq!((user.get_sandbox(&id).await.unwrap().view.meta.epoch, node.instances()), (1, 1));
    }
    user.pause(&id).await.unwrap();
    node.fail_next(&["restore"]);
    run(&user, &id).await.unwrap_err();
    assert_eq!((state(&user, &id).await, node.instances()), (Paused, 0));
    until("its memory is given back", || node.total(Resource::MemoryMib) == 0).await;
    assert_eq!(user.roll_back("", &id, Some(target), None).await.unwrap().sandbox.view.meta.epoch, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fork_makes_all_of_its_sandboxes_or_none() {
    let node = TestNode::new().await;
    let (user, id) = (node.user("a"), create(&node.user("a")).await);
    node.fail_next(&["restore"]);
    user.fork("once", &id, 5, StringMap::new()).await.unwrap_err();
    assert_eq!((node.instances(), node.total(Resource::Sandboxes)), (1, 1));

    let ids = async || {
        user.fork("once", &id, 5, StringMap::new())
            .await
            .unwrap()
            .into_iter()
            .map(|fork| fork.id.to_string())
            .collect::<Vec<_>>()
    };
    let forks = ids().await;
    assert_eq!((ids().await, node.instances()), (forks.clone(), 6));
    for id in forks.iter().chain([&id]) {
        user.delete_sandbox(id).await.unwrap();
    }
    node.assert_nothing_is_left().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_that_does_not_recover_fails_its_sandbox_whose_disk_lasts_until_a_resume_works() {
    let node = TestNode::new().await;
    let (user, id) = (node.user("a"), create(&node.user("a")).await);
    node.fail_next(&["capture", "recover"]);
    assert_eq!(snapshot(&user, &id).await.unwrap_err().reason, Reason::SandboxFailed);
    assert_eq!(run(&user, &id).await.unwrap_err().reason, Reason::SandboxFailed);
    for step in ["boot", "commit", "restore"] {
        node.fail_next(&[step]);
        user.resume(&id).await.unwrap_err();
        assert_eq!((state(&user, &id).await, node.instances(), node.backend.state.disks()), (Failed, 0, 1), "{step}");
    }
    let resumed = user.resume(&id).await.unwrap();
    assert_eq!(
        (resumed.view.state(), resumed.failure.unwrap().0, node.backend.state.disks()),
        (Running, "it crashed".into(), 1)
    );
    user.delete_sandbox(&id).await.unwrap();
    node.assert_nothing_is_left().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_of_a_warm_pool_that_fails_is_passed_over() {
    let node = TestNode::new().await;
    node.put_template(&node.admin(), "warm", 1).await;
    until("the pool is full", || node.node.sandboxes.pools.ready() == 1).await;
    node.fail_next(&["limit"]);
    let id = node.user("a").create_sandbox("", from_template("warm")).await.unwrap().id;
    run(&node.user("a"), id.as_str()).await.unwrap();
    assert!(node.backend.state.faults.lock().is_empty());
}

#[test]
fn the_next_node_adopts_what_runs_and_fails_what_was_lost() {
    let first = tokio::runtime::Runtime::new().unwrap();
    let (node, ids, lost) = first.block_on(async {
        let node = TestNode::new().await;
        let user = node.user("a");
        let lost = create(&user).await;
        let instance = node.backend.state.running.lock().values().next().unwrap().clone();
        let ids = [create(&user).await, create(&user).await, lost];
        user.pause(&ids[1]).await.unwrap();
        node.set_quota("a", Quota { sandboxes: Some(3), ..Default::default() }).await;
        (node, ids, instance)
    });
    drop(first);
    lost.cancel();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let node = node.reopen().await;
        let user = node.user("a");
        assert_eq!(join_all(ids.iter().map(|id| state(&user, id))).await, [Running, Paused, Failed]);
        assert_eq!((node.total(Resource::MemoryMib), node.instances(), node.backend.state.disks()), (128, 1, 2));
        run(&user, &ids[0]).await.unwrap();
        assert_eq!(user.create_sandbox("", from_template("base")).await.unwrap_err().reason, Reason::QuotaExceeded);
        for id in &ids {
            user.delete_sandbox(id).await.unwrap();
        }
        node.assert_nothing_is_left().await;
    });
}
