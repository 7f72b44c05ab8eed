//! What one sandbox, or one tenant, can make the daemon hold.

use std::time::Duration;

use tokio::{net::UdpSocket, time::Instant};

use super::*;
use crate::{
    concurrency::SandboxLimits,
    connector::Addresses,
    first_message::FirstMessage,
    limits,
    names::{NameTable, is_address_of},
    rule::Domain,
};

#[tokio::test]
async fn the_oldest_name_past_the_limit_is_forgotten_and_addresses_never_change() {
    let (mut names, name) = (NameTable::default(), |number| Domain::parse(&format!("n{number}.test")).unwrap());
    let addresses: Vec<_> =
        (0..=limits::NAMES).map(|number| names.insert(name(number), Addresses::Unknown).unwrap()).collect();
    assert_eq!(addresses.iter().filter(|&&address| names.get(address).is_some()).count(), limits::NAMES);
    assert!(names.find(&name(limits::NAMES)).is_some());
    assert!(is_address_of([247, 7, 86, 126].into(), &Domain::parse("www.a.test").unwrap()));
}

#[tokio::test]
async fn a_connection_past_the_limit_is_refused_until_one_ends() {
    // Under a wildcard an unknown address takes a place, and no descriptor.
    let (sandbox, to) = (Sandbox::new(allow(&["*.test"])), "240.0.0.1:80".parse().unwrap());
    let mut held = Vec::new();
    for _ in 0..limits::CONNECTIONS {
        held.push(sandbox.egress.admit(to).await.unwrap());
    }
    assert!(sandbox.egress.admit(to).await.is_none());
    sandbox.assert_audited("has 512 connections open");
    held.pop();
    assert!(sandbox.egress.admit(to).await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_flood_past_the_burst_is_slowed_to_the_rate() {
    for (refused, burst, each_second) in [(false, 2000, 200), (true, 200, 20)] {
        let (sandbox, start) = (Sandbox::new(Policy::default()), Instant::now());
        for attempt in 0..=burst + each_second {
            sandbox.egress.wait_for_rate_limit().await;
            assert_eq!(start.elapsed().is_zero(), attempt <= burst);
            sandbox.egress.count_against_rate(limits::ATTEMPT_COST);
            if refused {
                sandbox.ask("a.test", TYPE::A).await.unwrap_err();
            }
        }
        assert_eq!(start.elapsed(), Duration::from_secs(1));
    }
}

/// Every lookup stalls while the lock is held for writing. The list has the names that have begun.
fn stalling() -> (Arc<Connector>, Arc<tokio::sync::RwLock<()>>, Arc<TestOwner>) {
    let (mut connector, gate, owner) =
        (connector(&[PUBLIC]), Arc::<tokio::sync::RwLock<()>>::default(), Arc::<TestOwner>::default());
    let (waits, seen) = (gate.clone(), owner.clone());
    connector.resolver = Arc::new(move |name| {
        seen.lookups.lock().push(name.into());
        let waits = waits.clone();
        Box::pin(async move {
            drop(waits.read().await);
            Ok(vec![PUBLIC.into()])
        })
    });
    (connector.into(), gate, owner)
}

/// Lets every task that can run do so, on this runtime of one thread.
async fn settle() {
    for _ in 0..1000 {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn lookups_past_the_limit_of_a_sandbox_a_tenant_or_the_daemon_wait() {
    for (tenants, sandboxes, expected) in
        [(1, 1, limits::LOOKUPS), (1, 5, limits::TENANT_LOOKUPS), (5, 4, limits::DAEMON_LOOKUPS)]
    {
        let ((connector, gate, owner), folder) = (stalling(), tempfile::tempdir().unwrap());
        let (closed, mut answers) = (gate.write().await, tokio::task::JoinSet::new());
        for tenant in (0..tenants).flat_map(|_| vec![Arc::<TestOwner>::default(); sandboxes]) {
            let egress = Egress::new(connector.clone(), tenant, folder.path(), open());
            for number in 0..=limits::LOOKUPS {
                let (egress, query) =
                    (egress.clone(), Query::parse(&question(&format!("n{number}.test"), TYPE::A)).unwrap());
                answers.spawn(async move { egress.answer(&query).await });
            }
        }
        while owner.lookups.lock().len() < expected {
            settle().await;
        }
        settle().await;
        assert_eq!(owner.lookups.lock().len(), expected);
        drop(closed);
        assert!(answers.join_all().await.iter().all(|answer| matches!(answer, crate::dns::Answer::Address(_))));
    }
}

#[tokio::test]
async fn a_query_past_the_limit_waits_for_an_earlier_one() {
    let ((connector, gate, owner), folder) = (stalling(), tempfile::tempdir().unwrap());
    let (closed, egress) =
        (gate.write().await, Egress::new(connector, owner.clone(), folder.path(), allow(&["a.test"])));
    let (guest, daemon) = (UdpSocket::bind((PUBLIC, 0)).await.unwrap(), UdpSocket::bind((PUBLIC, 0)).await.unwrap());
    guest.connect(daemon.local_addr().unwrap()).await.unwrap();
    tokio::spawn(async move { crate::attachment::answer_queries(&egress, daemon, PUBLIC).await });
    // A refusal needs no lookup, so it shows whether a query was read.
    for stalled in [limits::QUERIES - 1, 1] {
        for name in std::iter::repeat_n("a.test", stalled).chain(["refused.test"]) {
            guest.send(&question(name, TYPE::A)).await.unwrap();
        }
        settle().await;
        assert_eq!(owner.audit.lock().len(), 1);
    }
    drop(closed);
    while owner.audit.lock().iter().filter(|entry| entry.contains("refused.test")).count() < 2 {
        guest.recv(&mut [0; 512]).await.unwrap();
    }
}

#[test]
fn a_connection_past_a_tenants_limit_is_refused() {
    let (tenant, mut held) = (ConcurrencyLimits::default(), Vec::new());
    for _ in 0..limits::TENANT_CONNECTIONS {
        held.push(SandboxLimits::new(tenant.clone()).connection().unwrap());
    }
    assert_eq!(
        SandboxLimits::new(tenant).connection().unwrap_err(),
        Denial::refused("the tenant has 8192 connections open")
    );
}

#[tokio::test]
async fn a_head_in_too_many_pieces_is_refused() {
    for pieces in [limits::HEAD_PIECES, limits::HEAD_PIECES + 1] {
        let listener = TcpListener::bind((PUBLIC, 0)).await.unwrap();
        let mut guest = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        guest.set_nodelay(true).unwrap();
        let mut stream = GuestStream::new(listener.accept().await.unwrap().0).unwrap();
        let read = tokio::spawn(async move { FirstMessage::read(&mut stream, true).await });
        for piece in ["GET /"].into_iter().chain(std::iter::repeat_n("x", pieces - 2)).chain([" HTTP/1.1\r\n\r\n"]) {
            let _ = guest.write_all(piece.as_bytes()).await;
            settle().await;
        }
        assert_eq!(read.await.unwrap().is_ok(), pieces == limits::HEAD_PIECES);
    }
}
