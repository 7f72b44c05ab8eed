use futures::poll;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const CAPACITY: u64 = 16;

fn tenant(number: usize) -> Tenant {
    format!("t{number}").parse().unwrap()
}

/// Tenant 0 has a quota, and the others have none.
fn limits() -> Limits {
    let quota = serde_json::from_str(r#"{"tenants": {"t0": {"sandboxes": 3, "memory_mib": 8}}}"#).unwrap();
    Limits { capacity_mib: CAPACITY, sandboxes: 12, waiting: 3, quota }
}

fn admission() -> Arc<Admission> {
    Admission::new(limits(), Duration::from_secs(600), 0)
}

#[derive(Debug, Clone)]
enum Step {
    Ask(usize, Held),
    /// Ends the call with this index, whether it waits or not.
    End(usize),
    Short(bool),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => (0..3usize, 0..4u64, 1..=CAPACITY + 1)
            .prop_map(|(who, sandboxes, memory_mib)| Step::Ask(who, Held { sandboxes, memory_mib })),
        4 => (0..100usize).prop_map(Step::End),
        1 => prop::bool::weighted(0.3).prop_map(Step::Short),
    ]
}

struct Call {
    who: usize,
    wanted: Held,
    ticket: Option<Ticket>,
}

fn sum<'a>(calls: impl IntoIterator<Item = &'a Call>) -> Held {
    calls.into_iter().fold(Held::default(), |sum, call| Held {
        sandboxes: sum.sandboxes + call.wanted.sandboxes,
        memory_mib: sum.memory_mib + call.wanted.memory_mib,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_limit_is_passed_nobody_is_overtaken_and_nobody_waits_for_nothing(
        steps in prop::collection::vec(step(), 1..120),
    ) {
        let (mut ledger, mut calls, mut short) = (Ledger::new(limits()), Vec::<Call>::new(), false);
        for step in steps {
            let (before, were_waiting) = (ledger.load(), ledger.load().waiting_calls);
            match step {
                Step::Ask(who, wanted) => match ledger.ask(Some(&tenant(who)), wanted, true) {
                    Ok(ticket) => calls.push(Call { who, wanted, ticket }),
                    Err(error) => {
                        prop_assert_eq!(&ledger.load(), &before);
                        let own = sum(calls.iter().filter(|call| call.who == who));
                        let justified = match error.reason {
                            Reason::QuotaExceeded => {
                                who == 0 && (own.sandboxes + wanted.sandboxes > 3 || own.memory_mib + wanted.memory_mib > 8)
                            }
                            Reason::LimitReached => sum(&calls).sandboxes + wanted.sandboxes > 12,
                            _ => wanted.memory_mib > CAPACITY || were_waiting == 3,
                        };
                        prop_assert!(justified, "{error}");
                    }
                },
                Step::End(_) if calls.is_empty() => {}
                Step::End(index) => match calls.remove(index % calls.len()) {
                    Call { who, wanted, ticket: Some(ticket) } => ledger.withdraw(ticket, Some(&tenant(who)), wanted),
                    Call { who, wanted, ticket: None } => ledger.release(Some(&tenant(who)), wanted),
                },
                Step::Short(now) => {
                    short = now;
                    ledger.set_short(now);
                }
            }
            let waits = |call: &Call| call.ticket.is_some_and(|ticket| ledger.obstacle(ticket).is_some());
            let (granted, waiting) = calls.split_at(calls.iter().position(waits).unwrap_or(calls.len()));
            prop_assert!(waiting.iter().all(waits), "a call was overtaken");
            let load = ledger.load();
            prop_assert_eq!((load.admitted_mib, load.waiting_calls), (sum(granted).memory_mib, waiting.len()));
            prop_assert!(load.admitted_mib <= CAPACITY && waiting.len() <= 3 && sum(&calls).sandboxes <= 12);
            prop_assert!(!short || load.admitted_mib <= before.admitted_mib);
            prop_assert!(short || waiting.first().is_none_or(|next| load.admitted_mib + next.wanted.memory_mib > CAPACITY));
            for who in 0..3 {
                let own = sum(calls.iter().filter(|call| call.who == who));
                prop_assert_eq!(load.tenants.get(&tenant(who)).copied().unwrap_or_default(), own);
                prop_assert!(who != 0 || (own.sandboxes <= 3 && own.memory_mib <= 8));
            }
        }
    }
}

#[tokio::test]
async fn each_limit_of_admission_refuses_just_past_it() {
    for (who, fits, past, reason, words) in [
        (0, (3, 1), (4, 1), Reason::QuotaExceeded, "its quota is 3"),
        (0, (1, 8), (1, 9), Reason::QuotaExceeded, "its quota is 8"),
        (1, (12, 1), (13, 1), Reason::LimitReached, "`max_sandboxes` is 12"),
        (1, (1, 16), (1, 17), Reason::HostFull, "can never fit"),
    ] {
        let admission = admission();
        let admit = async |(count, mib)| admission.admit(&tenant(who), count, mib, &Patience::default()).await;
        let error = admit(past).await.unwrap_err();
        assert!(error.reason == reason && error.message.contains(words), "{error}");
        assert_eq!(admit(fits).await.unwrap().len(), fits.0);
        assert_eq!(admission.load(), Load { capacity_mib: CAPACITY, ..Default::default() });
    }
}

#[tokio::test]
async fn calls_wait_in_order_until_the_queue_is_full() {
    let (admission, who, patience) = (admission(), tenant(1), Patience::default());
    let mut running = admission.admit(&who, 4, 4, &patience).await.unwrap();
    let [mut fork, mut second, mut third] = [2, 1, 1].map(|count| Box::pin(admission.admit(&who, count, 4, &patience)));
    assert!(poll!(&mut fork).is_pending() && poll!(&mut second).is_pending() && poll!(&mut third).is_pending());
    assert!(admission.wake(&who, 1, &patience).await.unwrap_err().message.contains("`max_waiting` is 3"));

    running.pop();
    assert!(poll!(&mut second).is_pending(), "it would fit, but the fork was first");
    running.pop();
    let forks = fork.await.unwrap();
    assert!(poll!(&mut second).is_pending());
    // Both are granted, and neither is there to take it.
    drop((forks, second, third, running));
    assert_eq!(admission.load(), Load { capacity_mib: CAPACITY, ..Default::default() });
}

#[tokio::test]
async fn a_wait_ends_at_its_deadline_or_when_the_caller_hangs_up() {
    let (admission, who) = (admission(), tenant(1));
    let _running = admission.adopt(&who, Some(20));
    let before = admission.load();
    let soon = Patience { until: Some(Instant::now() + Duration::from_millis(20)), hung_up: None };
    let error = admission.wake(&who, 1, &soon).await.unwrap_err();
    assert!(error.reason == Reason::HostFull && error.message.contains("hold 20 of the 16 MiB"), "{error}");

    let hung_up = CancellationToken::new();
    let patience = Patience { until: None, hung_up: Some(hung_up.clone()) };
    let mut waiting = Box::pin(admission.wake(&who, 1, &patience));
    assert!(poll!(&mut waiting).is_pending());
    hung_up.cancel();
    assert!(poll!(&mut waiting).is_ready());
    assert_eq!(admission.load(), before);
}

#[tokio::test]
async fn nothing_starts_while_the_host_is_out_of_free_memory() {
    let admission = Admission::new(limits(), Duration::ZERO, u64::MAX);
    let error = admission.wake(&tenant(1), 1, &Patience::default()).await.unwrap_err();
    assert!(error.message.contains("out of free memory"), "{error}");
}

#[tokio::test]
async fn a_share_grows_only_into_room_that_is_there() {
    let (admission, patience) = (admission(), Patience::default());
    let mut share = admission.wake(&tenant(0), 4, &patience).await.unwrap();
    assert_eq!(share.resize(9).unwrap_err().reason, Reason::QuotaExceeded);
    let lent = admission.lend(10, &patience).await.unwrap();
    assert_eq!(share.resize(7).unwrap_err().reason, Reason::HostFull);
    for mib in [6, 1] {
        share.resize(mib).unwrap();
        let load = admission.load();
        assert_eq!((load.admitted_mib - 10, load.tenants[&tenant(0)].memory_mib), (mib.into(), mib.into()));
    }
    drop((share, lent));
    assert_eq!(admission.load(), Load { capacity_mib: CAPACITY, ..Default::default() });
}
