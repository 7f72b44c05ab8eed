use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, time::Instant};

use sandtree_common::Reason;

use super::*;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn call(tenant: &str, sandbox: &str, number: usize) -> Entry {
    Entry::call(tenant, sandbox, "Test").target(&number.to_string())
}

fn of(tenant: &str) -> Query {
    Query { tenant: Some(tenant.into()), page_size: 1000, ..Query::default() }
}

/// The target of every entry of every page, or for a gap its count.
async fn listed(observer: &Arc<Observer>, mut query: Query) -> String {
    let mut all = Vec::new();
    loop {
        let page = observer.list(query.clone()).await.unwrap();
        assert!(page.entries.len() <= query.page_size);
        let show = |entry: v1::AuditEntry| match entry.left_out {
            0 => entry.target,
            count => format!("-{count}"),
        };
        all.extend(page.entries.into_iter().map(show));
        let Ok(after) = page.next_page_token.parse() else { return all.join(" ") };
        query.after = Some(after);
    }
}

/// For each tenant and sandbox, how many entries there are, and how many were left out.
fn counts(observer: &Observer) -> BTreeMap<String, (usize, u64)> {
    let mut counts = BTreeMap::<_, (usize, u64)>::new();
    for entry in observer.recorded() {
        let (kept, left_out) = counts.entry(format!("{}/{}", entry.tenant, entry.sandbox_id)).or_default();
        *kept += usize::from(entry.kind() != AuditKind::Gap);
        *left_out += entry.left_out;
    }
    counts
}

#[tokio::test]
async fn each_filter_selects_its_entries_in_either_order_and_at_any_page_size() {
    let observer = Observer::in_memory();
    observer.audit(call("a", "sb-1", 0).by("ann"));
    observer.audit(call("b", "sb-1", 1).refused("no"));
    observer.audit(call("", "", 2).refused("no"));
    let middle = SystemTime::now();
    observer.audit(Entry::connection("a", "sb-1", "connect", "3").refused("no"));
    observer.audit(call("a", "sb-2", 4).by("ann"));
    observer.audit(call("a", "*", 5));

    let sandbox = Some("sb-1".to_owned());
    for (query, expected) in [
        (Query::default(), "0 1 2 3 4 5"),
        (of("a"), "0 3 4 5"),
        (of("a' OR 1 --"), ""),
        (Query { sandbox: sandbox.clone(), ..of("a") }, "0 3"),
        (Query { sandbox, ..Query::default() }, "0 1 3"),
        (Query { kinds: vec![AuditKind::Connection], ..of("a") }, "3"),
        (Query { outcomes: vec![AuditOutcome::Refused], ..Query::default() }, "1 2 3"),
        (Query { subject: Some("ann".into()), ..of("a") }, "0 4"),
        (Query { since: Some(middle), ..Query::default() }, "3 4 5"),
        (Query { until: Some(middle), ..Query::default() }, "0 1 2"),
    ] {
        for page_size in [1, 2, 100] {
            assert_eq!(listed(&observer, Query { page_size, ..query.clone() }).await, expected, "{query:?}");
            let backwards = listed(&observer, Query { page_size, newest_first: true, ..query.clone() }).await;
            assert_eq!(backwards, expected.chars().rev().collect::<String>(), "{query:?}");
        }
    }
}

#[tokio::test]
async fn a_page_passes_over_only_so_many_entries() {
    let observer = Observer::in_memory();
    for number in 0..database::MOST_EXAMINED {
        observer.audit(call("a", "", number));
        if number % 1000 == 0 {
            flush(&observer);
        }
    }
    observer.audit(call("a", "", 7).by("ann"));
    let query = Query { subject: Some("ann".into()), ..of("a") };
    let first = observer.list(query.clone()).await.unwrap();
    assert!(first.entries.is_empty() && !first.next_page_token.is_empty());
    assert_eq!(listed(&observer, query).await, "7");
}

#[tokio::test]
async fn a_flood_leaves_out_only_its_own_entries_and_they_are_counted() {
    let observer = Observer::in_memory();
    (0..=queue::ANONYMOUS).for_each(|number| observer.audit(call("", "", number)));
    (0..queue::PER_SANDBOX + 2).for_each(|_| observer.audit(Entry::connection("a", "sb-loud", "connect", "x")));
    (0..queue::PER_TENANT + 3).for_each(|number| observer.audit(call("b", &format!("sb-{number}"), number)));
    observer.audit(call("a", "sb-loud", 0));
    observer.audit(Entry::connection("a", "sb-quiet", "connect", "x"));

    let found = counts(&observer);
    assert_eq!(found["/"], (queue::ANONYMOUS, 1));
    assert_eq!(found["a/sb-loud"], (queue::PER_SANDBOX + 1, 2));
    assert_eq!(found["a/sb-quiet"], (1, 0));
    assert_eq!(found["b/"], (0, 3));
    assert!(observer.scrape().text().unwrap().contains("\nsandtree_audit_left_out_entries_total 6\n"));
    // A gap of the whole tenant shows under any filter, and to that tenant alone.
    let narrow = |tenant| Query { sandbox: Some("sb-5".into()), kinds: vec![AuditKind::Call], ..of(tenant) };
    assert_eq!(
        (listed(&observer, narrow("b")).await.as_str(), listed(&observer, narrow("a")).await.as_str()),
        ("5 -3", "")
    );
}

#[test]
fn when_many_tenants_flood_at_once_a_quiet_one_still_has_room() {
    let mut queue = queue::Queue::default();
    let mut push = |tenant: usize, sandbox: usize| queue.push(call(&tenant.to_string(), &sandbox.to_string(), 0).0);
    assert!((0..queue::IN_ALL).all(|number| push(number % 10, number % 1000)));
    assert!(!push(0, 0));
    assert!((0..queue::ANONYMOUS).all(|_| push(10, 0)));
    assert!(!push(10, 0));
}

#[tokio::test]
async fn a_full_log_keeps_its_size_and_takes_only_from_whoever_has_the_most() {
    for detail_bytes in [0, 1000] {
        let folder = tempfile::tempdir().unwrap();
        let observer = Observer::open(AuditSettings { max_mib: 1, ..AuditSettings::default() }, folder.path()).unwrap();
        (0..3).for_each(|number| observer.audit(call("quiet", "sb-1", number)));
        observer.audit(call("loud", "sb-2", 0));
        for _ in 0..100 {
            for _ in 0..100 {
                observer.audit(call("", "", 0));
                observer.audit(Entry::connection("loud", "sb-2", "connect", "x").detail(&"x".repeat(detail_bytes)));
            }
            flush(&observer);
        }

        assert_eq!(listed(&observer, of("quiet")).await, "0 1 2");
        assert_eq!(observer.list(of("quiet")).await.unwrap().pushed_out_entries, 0);
        assert_eq!(listed(&observer, Query { kinds: vec![AuditKind::Call], ..of("loud") }).await, "0");
        let found = counts(&observer);
        for (tenant, kept) in [("loud", found["loud/sb-2"].0 - 1), ("", found["/"].0)] {
            let page = observer.list(of(tenant)).await.unwrap();
            assert!(page.pushed_out_entries > 0 && page.pushed_out_time.is_some());
            assert_eq!(page.pushed_out_entries + kept as u64, 10_000);
        }
        drop(observer);
        let bytes = fs::metadata(folder.path().join(FILE)).unwrap().len();
        assert!((600 << 10..1200 << 10).contains(&bytes), "{bytes}");
    }
}

#[test]
fn entries_go_at_their_age_and_give_their_space_back() {
    let folder = tempfile::tempdir().unwrap();
    let observer = Observer::open(AuditSettings { keep_days: 2, max_mib: 1, arguments: true }, folder.path()).unwrap();
    let fill = || (0..2000).for_each(|number| observer.audit(call("a", "", number).detail(&"x".repeat(200))));
    fill();
    observer.maintain(SystemTime::now() + DAY);
    assert_eq!(observer.recorded().len(), 2000);
    observer.maintain(SystemTime::now() + 2 * DAY);
    assert_eq!(observer.recorded().len(), 0);
    assert!(fs::metadata(folder.path().join(FILE)).unwrap().len() < 64 << 10);
    // These would not fit beside the first.
    fill();
    assert_eq!(observer.recorded().len(), 2000);
}

#[tokio::test]
async fn what_a_fault_loses_is_counted_once_the_log_can_be_written_again() {
    let observer = Observer::in_memory();
    let read_only = |on: bool| observer.database.lock().db.pragma_update(None, "query_only", on).unwrap();
    read_only(true);
    for number in 0..2 {
        observer.audit(call("a", "", number));
        assert_eq!(listed(&observer, of("a")).await, "");
    }
    read_only(false);
    observer.audit(call("a", "", 2));
    assert_eq!(listed(&observer, of("a")).await, "2 -2");
}

#[tokio::test]
async fn the_writer_stores_entries_unasked_and_the_rest_when_it_stops() {
    let folder = tempfile::tempdir().unwrap();
    let observer = open(folder.path());
    let (stored, deadline) = (|| open(folder.path()).recorded().len(), Instant::now() + Duration::from_secs(60));
    let mut running = Box::pin(observer.run());
    assert!(futures::poll!(&mut running).is_pending());
    // The first may go in with the chores of the start.
    for number in 1..=2 {
        observer.audit(call("a", "", number));
        while stored() < number {
            assert!(Instant::now() < deadline);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
    observer.audit(call("a", "", 3));
    drop(running);
    assert_eq!(stored(), 3);
    for file in fs::read_dir(folder.path()).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn arguments_can_be_kept_out() {
    let observer =
        Observer::with(AuditSettings { arguments: false, ..AuditSettings::default() }, AuditDatabase::in_memory())
            .unwrap();
    observer.command_started("a", "sb-1", "ann", "c-1", &["echo".into(), "private".into()]);
    assert_eq!(observer.recorded()[0].detail, "echo");
}

#[test]
fn bad_settings_and_a_newer_or_damaged_file_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = |settings| Observer::open(settings, folder.path()).unwrap_err();
    assert!(refusal(AuditSettings { keep_days: 0, ..AuditSettings::default() }).message.contains("keep_days"));
    assert!(refusal(AuditSettings { max_mib: 0, ..AuditSettings::default() }).message.contains("max_mib"));
    open(folder.path()).database.lock().db.pragma_update(None, "user_version", 2).unwrap();
    assert_eq!(refusal(AuditSettings::default()).reason, Reason::Incompatible);
    fs::write(folder.path().join(FILE), "not a database, and longer than nothing").unwrap();
    assert!(refusal(AuditSettings::default()).message.contains(FILE));
}

/// What the first release stored. This file never changes.
#[tokio::test]
async fn a_log_of_format_1_is_read_whole() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(FILE), include_bytes!("../../../fixtures/1/audit.db")).unwrap();
    let observer = open(folder.path());
    observer.audit(call("acme", "sb-1", 7));
    assert_eq!(listed(&observer, Query { sandbox: Some("sb-1".into()), ..of("acme") }).await, "c-1 example.test:443 7");
    let first = observer.recorded().remove(0);
    assert_eq!((first.kind(), &*first.subject, &*first.detail), (AuditKind::Command, "ann", "echo hello"));
    // Its VM had used 3 s.
    drop(observer.meter("acme", "vm-1", 0, Arc::new(|| Some(Duration::from_secs(4)))));
    let (tenant, totals) = observer.totals(None).await.unwrap().remove(0);
    assert_eq!((&*tenant, totals.cpu_seconds, totals.sent_bytes, totals.received_bytes), ("acme", 4.0, 10, 20));
}

#[tokio::test]
async fn credentials_that_an_earlier_release_recorded_are_not_listed() {
    let observer = Observer::in_memory();
    let mut entry = Entry::new(AuditKind::Command, "a", "", "start");
    entry.0.detail = r#"sandtree-code run 'api_key = "hunter2"' -c 'curl -u '\''me:hunter 2'\'' x'"#.into();
    observer.audit(entry);
    let listed = observer.list(of("a")).await.unwrap().entries.remove(0).detail;
    assert_eq!(listed, "sandtree-code run 'api_key = ***' -c 'curl -u *** x'");
}

#[test]
fn nothing_of_an_erased_tenant_stays_in_a_log_that_it_shared() {
    let folder = tempfile::tempdir().unwrap();
    let observer = open(folder.path());
    for number in 0..2000 {
        let tenant = if number * 31 % 101 < 50 { "a" } else { "erased" };
        observer.audit(Entry::call(tenant, "sb-1", "Test").target(&tenant.repeat(number * 17 % 41)));
        if number % 100 == 0 {
            flush(&observer);
        }
    }
    observer.erase("erased").unwrap();
    for file in fs::read_dir(folder.path()).unwrap() {
        assert!(!fs::read(file.unwrap().path()).unwrap().windows(6).any(|bytes| bytes == b"erased"));
    }
    assert_eq!(counts(&observer).into_keys().collect::<Vec<_>>(), ["a/sb-1"]);
}
