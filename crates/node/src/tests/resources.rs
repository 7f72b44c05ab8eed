use std::{path::Path, sync::atomic::Ordering};

use futures::future::join_all;
use sandtree_backend::SandboxLimits;
use sandtree_common::{Reason, StringMap, limits};
use sandtree_guest_client::commands::Event;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_tenants_hung_fork_holds_up_no_other_tenants_create_or_rollback() {
    let node = TestNode::new().await;
    let (a, b, state) = (node.user("a"), node.user("b"), node.backend.state.clone());
    let limits = SandboxLimits { processes: backend::HANGS, ..Default::default() };
    let hung: Vec<_> = (0..CAPACITY - 1)
        .map(|_| (a.clone(), CreateOptions { limits, ..from_template("base") }))
        .map(|(a, options)| tokio::spawn(async move { a.create_sandbox("", options).await }))
        .collect();
    let tenant = a.caller().tenant.clone();
    until("all have asked to start", || {
        node.node.host.quotas.accounts().used(Resource::Starts, &tenant) == hung.len() as u64
    })
    .await;

    let others = async {
        let id = create(&b).await;
        b.roll_back("", &id, Some(snapshot(&b, &id).await.unwrap()), None).await.unwrap();
    };
    tokio::time::timeout(Duration::from_secs(60), others).await.unwrap();
    assert!(state.hanging.load(Ordering::SeqCst) > 0 && hung.iter().all(|create| !create.is_finished()));
    state.unhang.cancel();
    assert!(join_all(hung).await.into_iter().all(|created| created.unwrap().is_ok()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_is_paused_past_its_tenants_quota_of_storage_but_not_woken() {
    let node = TestNode::new().await;
    let (user, id) = (node.user("a"), create(&node.user("a")).await);
    let target = snapshot(&user, &id).await.unwrap();
    // Its disk and that snapshot fit, and a second snapshot does not.
    node.set_quota("a", Quota { stored_mib: Some(66), ..Default::default() }).await;
    user.pause(&id).await.unwrap();
    let refusals = [
        run(&user, &id).await,
        user.resume(&id).await.map(drop),
        user.roll_back("", &id, Some(target), None).await.map(drop),
    ];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().reason), [Reason::QuotaExceeded; 3]);
    assert_eq!(node.instances(), 0);

    node.set_quota("a", Quota { stored_mib: Some(67), ..Default::default() }).await;
    run(&user, &id).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_that_the_host_paused_wakes_past_its_tenants_quota() {
    let node = TestNode::new().await;
    let (user, id) = (node.user("a"), create(&node.user("a")).await);
    node.set_quota("a", Quota { stored_mib: Some(1), ..Default::default() }).await;
    node.node.sandboxes.get_unchecked(&id).unwrap().request(crate::sandbox::Request::PauseForMemory).await.unwrap();
    run(&user, &id).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_warm_pool_has_only_the_memory_that_sandboxes_leave() {
    let node = TestNode::new().await;
    let (mut user, pools) = (node.user("a"), &node.node.sandboxes.pools);
    let parent = create(&user).await;
    user.fork("", &parent, CAPACITY - 4, StringMap::new()).await.unwrap();
    node.put_template(&node.admin(), "warm", 5).await;
    until("the pool has the rest", || pools.ready() == 3).await;
    assert_eq!(node.total(Resource::WarmMemoryMib), 3 * 128);

    user.deadline = Deadline::now();
    let last = user.fork("", &parent, 2, StringMap::new()).await.unwrap();
    until("the pool has shrunk", || pools.ready() == 1 && node.instances() == CAPACITY as usize).await;
    user.delete_sandbox(last[0].id.as_str()).await.unwrap();
    until("the pool has grown", || pools.ready() == 2).await;
}

fn bytes_in(folder: &Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let entries =
        fs::read_dir(folder).unwrap().flatten().filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    entries.map(|(path, found)| if found.is_dir() { bytes_in(&path) } else { found.blocks() * 512 }).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn output_counts_against_the_quota_of_storage_and_stops_growing_past_it() {
    let node = TestNode::new().await;
    let (user, id) = (node.user("a"), create(&node.user("a")).await);
    node.set_quota("a", Quota { stored_mib: Some(70), ..Default::default() }).await;
    for count in 1..=20 {
        let (handle, _) = start(&user, &id, &["hold", "10"], Follow::No).await.unwrap();
        until("it has printed all", || handle.command.logs[0].end() == 10 * MIB).await;
        if count == 1 {
            until("that is charged", || node.total(Resource::OutputBytes) >= 10 * MIB).await;
            assert_eq!(snapshot(&user, &id).await.unwrap_err().reason, Reason::QuotaExceeded);
        }
    }
    // Past the limit, each command keeps little more than its last poll.
    let (charged, on_disk) = (node.total(Resource::OutputBytes), bytes_in(&node.node.host.logs));
    assert!(
        on_disk < limits::OVER_QUOTA_OUTPUT_BYTES + 20 * MIB && charged.abs_diff(on_disk) < 2 * MIB,
        "{charged} {on_disk}"
    );

    let (handle, mut reader) = start(&user, &id, &["print", "10"], Follow::Lossless).await.unwrap();
    let mut read = 0;
    while let Some(Event::Output { data, dropped_bytes, .. }) = reader.next().await.unwrap() {
        assert_eq!(dropped_bytes, 0);
        read += data.len() as u64;
    }
    assert_eq!(read, 10 * MIB);
    drop((handle, reader));
    user.delete_sandbox(&id).await.unwrap();
    node.assert_nothing_is_left().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_ended_command_keeps_long_arguments_on_the_disk_and_not_in_memory() {
    let node = TestNode::new().await;
    let (user, id, long) = (node.user("a"), create(&node.user("a")).await, "x".repeat(100_000));
    let (handle, _) = start(&user, &id, &["print", "0", &long], Follow::No).await.unwrap();
    until("it has let go of them", || handle.command.short_spec().text_bytes() < 300).await;
    assert_eq!(handle.spec().argv, ["print", "0", &long]);
    assert!(node.total(Resource::OutputBytes) > 100_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_has_only_so_many_connections_and_takes_none_from_another() {
    let node = TestNode::new().await;
    let (user, mut open) = (node.user("a"), Vec::new());
    let (id, other) = (create(&user).await, create(&user).await);
    let connect = async |id| user.sandbox(id).unwrap().connect(std::num::NonZero::<u16>::MIN, false).await;
    for _ in 0..limits::TUNNELS {
        open.push(connect(&id).await.unwrap());
    }
    assert_eq!(connect(&id).await.err().unwrap().reason, Reason::LimitReached);
    connect(&other).await.unwrap();
    open.pop();
    connect(&id).await.unwrap();
}
