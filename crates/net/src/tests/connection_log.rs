//! What a rollback is told.

use std::{
    fs,
    time::{SystemTime, UNIX_EPOCH},
};

use super::*;
use crate::{SideEffects, connection_log::ConnectionLog, limits};

fn listed(effects: &SideEffects) -> Vec<(&str, u32)> {
    effects.connections.iter().map(|effect| (effect.host.as_str(), effect.count)).collect()
}

/// What the next daemon finds, once the file has caught up.
async fn reopened(log: &ConnectionLog, folder: &std::path::Path) -> Arc<ConnectionLog> {
    let caught_up = async {
        loop {
            let again = ConnectionLog::open(folder);
            if again.since(UNIX_EPOCH) == log.since(UNIX_EPOCH) {
                return again;
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(limits::SETUP_TIMEOUT, caught_up).await.unwrap()
}

#[tokio::test]
async fn side_effects_are_new_connections_and_old_ones_that_sent_again() {
    let (port, sandbox) = (server(PUBLIC, echo).await, Sandbox::new(allow(&["*.test"])));
    let (mut idle, mut busy) =
        (sandbox.connect("idle.test", port).await.unwrap(), sandbox.connect("busy.test", port).await.unwrap());
    assert!(echoes(&mut idle).await && echoes(&mut busy).await);
    let snapshot = SystemTime::now();
    assert!(
        sandbox.reaches("new.test", port).await && sandbox.reaches("new.test", port).await && echoes(&mut busy).await
    );
    assert!(!sandbox.reaches("refused.example", port).await);
    assert_eq!(listed(&sandbox.egress.since(snapshot)), [("busy.test", 1), ("new.test", 2)]);
    assert_eq!(sandbox.egress.since(SystemTime::now()), SideEffects::default());
}

#[tokio::test]
async fn a_connection_log_past_its_limit_says_so_to_this_daemon_and_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let log = ConnectionLog::open(folder.path());
    log.opened("first.test", 1);
    for _ in 1..limits::LOGGED_CONNECTIONS {
        log.opened("many.test", 1);
    }
    assert!(!reopened(&log, folder.path()).await.since(UNIX_EPOCH).truncated);
    let snapshot = SystemTime::now();
    log.opened("last.test", 1);
    let log = reopened(&log, folder.path()).await;
    let all = log.since(UNIX_EPOCH);
    assert_eq!((listed(&all), all.truncated), (vec![("many.test", 4095), ("last.test", 1)], true));
    assert!(!log.since(snapshot).truncated);
}

#[tokio::test]
async fn a_first_format_file_with_a_torn_end_is_read_and_continued() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("connections-1"), "1 5 443 a.test\n1 9 443 a.test\n2 9 443 b.te").unwrap();
    let log = ConnectionLog::open(folder.path());
    log.opened("c.test", 80);
    let since = UNIX_EPOCH + std::time::Duration::from_nanos(7);
    assert_eq!(listed(&reopened(&log, folder.path()).await.since(since)), [("a.test", 1), ("c.test", 1)]);
}
