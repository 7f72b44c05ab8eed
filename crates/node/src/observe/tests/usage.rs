use super::*;

/// A VM of 2 GiB whose cgroup always says the same.
fn meter(observer: &Observer, vm: &str, cpu_seconds: u64, now: SystemTime) -> Meter {
    observer.usage.meter("a", vm, 2 << 30, Arc::new(move || Some(Duration::from_secs(cpu_seconds))), now)
}

fn seconds(observer: &Observer) -> [f64; 3] {
    let (_, totals) = observer.usage.totals()[0];
    [totals.running_seconds, totals.memory_gib_seconds, totals.cpu_seconds]
}

/// Later than the clock, so that dropping a meter adds no time.
fn at() -> impl Fn(u64) -> SystemTime {
    let start = SystemTime::now() + Duration::from_secs(3600);
    move |seconds| start + Duration::from_secs(seconds)
}

#[test]
fn a_vm_that_ends_between_two_readings_is_counted_once() {
    let (observer, at) = (Observer::in_memory(), at());
    drop(meter(&observer, "vm-1", 3, at(0)));
    let second = meter(&observer, "vm-2", 4, at(0));
    observer.usage.read_meters(None, at(10));
    drop(second);
    observer.usage.read_meters(None, at(20));
    assert_eq!(seconds(&observer), [10.0, 20.0, 7.0]);
}

#[test]
fn the_next_daemon_counts_an_adopted_vm_on_from_the_last_saved_reading() {
    let (folder, at) = (tempfile::tempdir().unwrap(), at());
    let crashed = open(folder.path());
    let _meter = meter(&crashed, "vm-1", 3, at(0));
    crashed.audit(Entry::connection("a", "sb-1", "close", "x").bytes(10, 20));
    crashed.maintain(at(10));
    crashed.usage.read_meters(None, at(15));

    let next = open(folder.path());
    assert_eq!(seconds(&next), [10.0, 20.0, 3.0]);
    let _meter = meter(&next, "vm-1", 5, at(90));
    next.usage.read_meters(None, at(100));
    stop(&next);

    let last = open(folder.path());
    let (_, totals) = last.usage.totals()[0];
    assert_eq!((seconds(&last), totals.sent_bytes, totals.received_bytes), ([100.0, 200.0, 5.0], 10, 20));
}
