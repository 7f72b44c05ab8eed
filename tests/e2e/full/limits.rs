//! Limits through forks, pauses and restarts, and none where a sandbox has none.

use sandtree_client::{CreateOptions, Network};
use sandtree_tests::{TestBox, restart_daemon};

use crate::{
    limits::{PROCESSES, RATE, WRITE, assert_paced, children},
    network::internet::Internet,
};

/// From the server that floods.
fn download(bytes: u64) -> String {
    format!("head -c {bytes} < /dev/tcp/198.51.100.2/7001 > /dev/null")
}

#[tokio::test]
async fn forks_inherit_limits_and_a_sandbox_from_their_snapshot_does_not() {
    let _internet = Internet::start().await;
    let options = CreateOptions::template("base").network(Network::open()).processes(PROCESSES);
    let parent = TestBox::with(options.disk_bytes_per_second(RATE).network_bytes_per_second(RATE)).await;
    let snapshot = parent.snap().await;
    let fork = parent.forks(1).await.remove(0);
    fork.pause().await.unwrap();
    restart_daemon("KILL", "true".into()).await;
    for sandbox in [&parent, &fork] {
        assert_eq!(children(sandbox).await, PROCESSES - 1);
        assert_paced(sandbox, WRITE).await;
        assert_paced(sandbox, &download(4 * RATE)).await;
    }
    // The card counts one only when the limiter has let it out. They are refused, which can fail a later write.
    let send = format!(
        r#"sent() {{ while read -r card _ _ _ _ _ _ _ _ bytes _ && [[ $card != eth0: ]]; do :; done < /proc/net/dev; }}; sent; end=$((bytes + {}))
        while sent; ((bytes < end)); do printf %32000s > /dev/udp/198.51.100.2/9 || true; done"#,
        4 * RATE
    );
    assert_paced(&fork, &send).await;

    let free = TestBox::with(CreateOptions::snapshot(&snapshot)).await;
    let described = free.info().await.unwrap();
    assert_eq!((described.limits, described.network), (Some(Default::default()), Some(Network::none().into())));
    assert_eq!(children(&free).await, 2 * PROCESSES);
    // At the limited rate, each of these would outlast the command's time-out.
    free.sh("dd if=/dev/zero of=written bs=1M count=96 oflag=direct status=none").await;
    free.set_network(Network::open()).await.unwrap();
    free.sh(&download(96 << 20)).await;
}
