use futures::FutureExt;
use sandtree_common::Reason;

use super::*;
use crate::observe::events::{ALL_BYTES, REFUSALS_PER_SECOND, TENANT_BYTES, WATCHERS_PER_TENANT};

fn of(tenant: &str) -> EventFilter {
    EventFilter { tenant: Some(tenant.into()), ..EventFilter::default() }
}

fn publish(observer: &Observer, kind: EventKind, tenant: &str, sandbox: &str, number: usize) {
    observer.event(Event::new(kind, tenant, sandbox).target(&number.to_string()));
}

#[derive(Debug, Default)]
struct Seen {
    numbers: Vec<usize>,
    cursor: String,
    missed: bool,
}

/// All that is there to read.
fn read(watcher: &mut Watcher) -> Seen {
    let mut seen = Seen::default();
    while let Some(response) = watcher.next().now_or_never() {
        assert!(prost::Message::encoded_len(&response) < 1 << 20);
        seen.numbers.extend(response.events.iter().map(|event| event.target.parse::<usize>().unwrap()));
        (seen.cursor, seen.missed) = (response.cursor, seen.missed || response.missed);
    }
    seen
}

/// Gives a sandbox labels that make each of its events take about 64 KiB.
fn make_heavy(observer: &Observer, sandbox: &str) {
    observer.labels(sandbox, &(0..64).map(|key| (key.to_string(), "x".repeat(1024))).collect());
}

#[test]
fn each_filter_selects_its_events_from_now_on() {
    let (observer, labels) = (Observer::in_memory(), StringMap::from([("job".into(), "1".into())]));
    observer.labels("sb-1", &labels);
    observer.labels("sb-3", &labels);
    publish(&observer, EventKind::SandboxCreated, "a", "sb-1", 9);
    let watchers = [
        (EventFilter::default(), &[0, 1, 2, 3][..]),
        (of("a"), &[0, 2, 3]),
        (EventFilter { sandbox: Some("sb-2".into()), ..of("a") }, &[2]),
        (EventFilter { sandbox: Some("sb-3".into()), ..of("a") }, &[]),
        (EventFilter { labels, ..of("a") }, &[0, 3]),
        (EventFilter { kinds: vec![EventKind::SandboxDeleted], ..of("a") }, &[3]),
    ]
    .map(|(filter, expected)| (observer.watch("a", filter, "").unwrap(), expected));
    publish(&observer, EventKind::SandboxPaused, "a", "sb-1", 0);
    publish(&observer, EventKind::SandboxPaused, "b", "sb-3", 1);
    publish(&observer, EventKind::SandboxPaused, "a", "sb-2", 2);
    publish(&observer, EventKind::SandboxDeleted, "a", "sb-1", 3);
    for (mut watcher, expected) in watchers {
        let seen = read(&mut watcher);
        assert_eq!((&seen.numbers[..], seen.missed), (expected, false));
    }
}

#[tokio::test]
async fn a_waiting_watcher_wakes_for_an_event() {
    let observer = Observer::in_memory();
    for filter in [of("a"), EventFilter::default()] {
        let mut watcher = observer.watch("a", filter, "").unwrap();
        assert!(watcher.next().await.events.is_empty());
        let waiting = tokio::spawn(async move { watcher.next().await });
        tokio::task::yield_now().await;
        publish(&observer, EventKind::SandboxPaused, "a", "sb-1", 0);
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), waiting).await.unwrap().unwrap().events.len(), 1);
    }
}

#[test]
fn a_cursor_reads_on_with_nothing_lost_or_repeated_and_tells_of_a_restart() {
    let observer = Observer::in_memory();
    let mut cursor = read(&mut observer.watch("a", EventFilter::default(), "").unwrap()).cursor;
    for numbers in [0..1000, 1000..1000, 1000..1001] {
        numbers
            .clone()
            .for_each(|number| publish(&observer, EventKind::CommandEnded, ["a", "b"][number % 2], "sb-1", number));
        let seen = read(&mut observer.watch("a", EventFilter::default(), &cursor).unwrap());
        assert_eq!((seen.numbers, seen.missed), (numbers.collect(), false));
        cursor = seen.cursor;
    }
    for bad in ["x", "1-", &format!("{cursor}0")] {
        assert_eq!(observer.watch("a", of("a"), bad).err().unwrap().reason, Reason::InvalidArgument);
    }
    let next_daemon = Observer::in_memory();
    publish(&next_daemon, EventKind::SandboxFailed, "a", "sb-1", 5);
    let seen = read(&mut next_daemon.watch("a", of("a"), &cursor).unwrap());
    assert_eq!((seen.numbers, seen.missed), (vec![5], true));
}

#[test]
fn a_reader_that_falls_behind_is_told_and_other_tenants_miss_nothing() {
    let observer = Observer::in_memory();
    make_heavy(&observer, "sb-loud");
    let [mut quiet, mut loud] = ["quiet", "loud"].map(|tenant| observer.watch(tenant, of(tenant), "").unwrap());
    publish(&observer, EventKind::SandboxPaused, "quiet", "sb-1", 7);
    let past = TENANT_BYTES >> 16;
    (0..past).for_each(|number| publish(&observer, EventKind::CommandEnded, "loud", "sb-loud", number));
    let seen = read(&mut loud);
    assert_eq!((seen.numbers, seen.missed), ((1..past).collect(), true));

    let mut all = observer.watch("admin", EventFilter::default(), "").unwrap();
    let past = ALL_BYTES >> 16;
    (0..past)
        .for_each(|number| publish(&observer, EventKind::CommandEnded, &(number % 32).to_string(), "sb-loud", number));
    let seen = read(&mut all);
    assert!(seen.missed && (past / 2..past).contains(&seen.numbers.len()));
    let seen = read(&mut quiet);
    assert_eq!((seen.numbers, seen.missed), (vec![7], false));
}

#[test]
fn a_tenant_has_only_so_many_watchers() {
    let observer = Observer::in_memory();
    let mut watchers: Vec<_> = (0..WATCHERS_PER_TENANT).map(|_| observer.watch("a", of("a"), "").unwrap()).collect();
    assert_eq!(observer.watch("a", of("a"), "").err().unwrap().reason, Reason::LimitReached);
    assert!(observer.watch("b", of("b"), "").is_ok());
    watchers.pop();
    assert!(observer.watch("a", of("a"), "").is_ok());
}

#[test]
fn a_guest_makes_only_so_many_events_of_refusals_and_the_log_has_them_all() {
    let (observer, start) = (Observer::in_memory(), std::time::Instant::now());
    observer.labels("sb-1", &StringMap::new());
    let mut watcher = observer.watch("a", of("a"), "").unwrap();
    (0..2000).for_each(|_| observer.audit(Entry::connection("a", "sb-1", "connect", "1").refused("no")));
    let (told, most) = (read(&mut watcher).numbers.len() as u64, u64::from(REFUSALS_PER_SECOND));
    assert!((most..=most * (1 + start.elapsed().as_secs())).contains(&told), "{told}");
    assert_eq!(observer.recorded().len(), 2000);
}
