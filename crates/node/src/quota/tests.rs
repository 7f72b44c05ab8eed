use std::{sync::Arc, time::Duration};

use futures::poll;
use proptest::{prelude::*, test_runner::RngSeed};
use sandtree_common::{Reason, Result};
use sandtree_store::Tenant;

use super::{
    Accounts, Deadline, HostLimits, Quotas, Reservation, Resource,
    Resource::*,
    accounts::{Charge, Ticket},
};

const CAPACITY: u64 = 16;
/// With one CPU.
const STARTS: (u64, u64) = (4, 16);
const TENANTS: usize = 6;

fn tenant(number: usize) -> Tenant {
    format!("t{number}").parse().unwrap()
}

/// Tenant 0 has a quota, and the others have none.
fn accounts() -> Accounts {
    let quota =
        serde_json::from_str(r#"{"tenants": {"t0": {"sandboxes": 3, "memory_mib": 8, "stored_mib": 5}}}"#).unwrap();
    Accounts::new(HostLimits { memory_mib: CAPACITY, sandboxes: 12, waiting_calls: 3, cpus: 1 }, quota)
}

fn quotas() -> Arc<Quotas> {
    Quotas::new(accounts(), Duration::from_secs(600))
}

async fn reserve(quotas: &Arc<Quotas>, who: usize, resource: Resource, amount: u64) -> Result<Reservation> {
    quotas.reserve(Some(&tenant(who)), resource, amount, &Deadline::default()).await
}

fn assert_nothing_is_held(quotas: &Quotas) {
    let accounts = quotas.accounts();
    assert_eq!(
        [Sandboxes, MemoryMib].map(|resource| accounts.total(resource) + accounts.waiting(resource).count() as u64),
        [0, 0]
    );
}

#[derive(Debug, Clone)]
enum Step {
    Ask(usize, Resource, u64, bool),
    /// Ends the call with this index, whether it waits or not.
    End(usize),
    Short(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let wanted = prop_oneof![
        (Just(Sandboxes), 1..4u64),
        (Just(MemoryMib), 1..=CAPACITY + 1),
        (Just(WarmMemoryMib), 1..4u64),
        (Just(DiskBytes), 1..3u64 << 20),
        (Just(Starts), Just(1)),
        (Just(Starts), Just(1)),
    ];
    prop_oneof![
        8 => (0..TENANTS, wanted, prop::bool::weighted(0.8)).prop_map(|(who, (resource, amount), can_wait)| {
            Step::Ask(who, resource, amount, can_wait && resource != WarmMemoryMib)
        }),
        4 => (0..100usize).prop_map(Step::End),
        1 => prop::bool::weighted(0.3).prop_map(Step::Short),
    ]
}

#[derive(Clone)]
struct Call {
    who: usize,
    charge: Charge,
    ticket: Option<Ticket>,
    waits: bool,
}

fn sum(calls: &[Call], resource: Resource, wanted: impl Fn(&Call) -> bool) -> u64 {
    calls.iter().filter(|call| call.charge.resource == resource && wanted(call)).map(|call| call.charge.amount).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, cases: 128, ..Default::default() })]

    #[test]
    fn no_limit_is_passed_nobody_is_overtaken_and_nobody_waits_for_nothing(steps in prop::collection::vec(step(), 1..160)) {
        let (mut accounts, mut calls, mut short) = (accounts(), Vec::<Call>::new(), false);
        for step in steps {
            let (memory_before, warm_before) = (accounts.total(MemoryMib), accounts.total(WarmMemoryMib));
            match step {
                Step::Ask(who, resource, amount, can_wait) => {
                    let charge = Charge { tenant: Some(tenant(who)), resource, amount };
                    match accounts.ask(&charge, can_wait) {
                        Ok(ticket) => calls.push(Call { who, charge, ticket, waits: false }),
                        Err(error) => {
                            let own = sum(&calls, resource, |call| call.who == who) + amount;
                            let waiting: Vec<_> = calls.iter().filter(|call| call.waits && call.charge.resource == resource).collect();
                            let justified = match (resource, error.reason) {
                                (Sandboxes, Reason::QuotaExceeded) => who == 0 && own > 3,
                                (MemoryMib, Reason::QuotaExceeded) => who == 0 && own > 8,
                                (Sandboxes, _) => sum(&calls, Sandboxes, |_| true) + amount > 12,
                                (MemoryMib, _) if amount > CAPACITY => true,
                                (MemoryMib, _) if can_wait => waiting.len() >= 3 && waiting.iter().any(|call| call.who == who),
                                (MemoryMib, _) => short || !waiting.is_empty() || memory_before + amount > CAPACITY,
                                (WarmMemoryMib, _) => short || memory_before + warm_before + amount > CAPACITY,
                                (Starts, _) => !can_wait && (own > STARTS.0 || accounts.total(Starts) == STARTS.1),
                                _ => false,
                            };
                            prop_assert!(justified, "{error}");
                        }
                    }
                }
                Step::End(_) if calls.is_empty() => {}
                Step::End(index) => {
                    let call = calls.remove(index % calls.len());
                    accounts.release(&call.charge, call.ticket);
                }
                Step::Short(now) => {
                    short = now;
                    accounts.set_memory_short(now);
                }
            }
            calls.iter_mut().for_each(|call| call.waits = call.ticket.is_some_and(|ticket| accounts.obstacle(ticket).is_some()));

            for resource in [Sandboxes, MemoryMib, WarmMemoryMib, DiskBytes, Starts] {
                prop_assert_eq!(accounts.total(resource), sum(&calls, resource, |call| !call.waits));
                // For each tenant that waits: what it would hold with its first call granted, and what that asks for.
                let mut firsts = Vec::new();
                for who in 0..TENANTS {
                    prop_assert_eq!(accounts.used(resource, &tenant(who)), sum(&calls, resource, |call| call.who == who));
                    let own = calls.iter().filter(|call| call.who == who && call.charge.resource == resource);
                    let from_first_waiting: Vec<_> = own.skip_while(|call| !call.waits).collect();
                    prop_assert!(from_first_waiting.iter().all(|call| call.waits), "a call was overtaken by its own tenant");
                    let held = sum(&calls, resource, |call| call.who == who && !call.waits);
                    prop_assert!(resource != Starts || held <= STARTS.0);
                    firsts.extend(from_first_waiting.first().map(|call| (held + call.charge.amount, call.ticket, call.charge.amount)));
                }
                if let Some((would_hold, _, amount)) = firsts.into_iter().min() {
                    let total = accounts.total(resource) + amount;
                    let is_blocked = match resource {
                        MemoryMib => short || total > CAPACITY,
                        Starts => would_hold > STARTS.0 || total > STARTS.1,
                        _ => false,
                    };
                    prop_assert!(is_blocked, "the tenant with the least waits for nothing");
                }
            }
            let (memory, warm) = (accounts.total(MemoryMib), accounts.total(WarmMemoryMib));
            prop_assert!(memory <= CAPACITY && accounts.total(Sandboxes) <= 12 && accounts.total(Starts) <= STARTS.1);
            prop_assert!(!short || memory <= memory_before);
            prop_assert!(warm <= warm_before || memory + warm <= CAPACITY);
            prop_assert!(accounts.waiting(MemoryMib).count() < 3 + TENANTS);
            prop_assert!(accounts.used(Sandboxes, &tenant(0)) <= 3 && accounts.used(MemoryMib, &tenant(0)) <= 8);
            let left = (5u64 << 20).checked_sub(sum(&calls, DiskBytes, |call| call.who == 0));
            prop_assert_eq!(accounts.storage_left(&tenant(0)).ok(), left);
        }
    }
}

#[tokio::test]
async fn each_limit_of_admission_refuses_just_past_it() {
    for (who, resource, most, reason, words) in [
        (0, Sandboxes, 3, Reason::QuotaExceeded, "its quota is 3"),
        (0, MemoryMib, 8, Reason::QuotaExceeded, "its quota is 8"),
        (1, Sandboxes, 12, Reason::LimitReached, "`max_sandboxes` is 12"),
        (1, MemoryMib, 16, Reason::HostFull, "can never fit"),
    ] {
        let quotas = quotas();
        let error = reserve(&quotas, who, resource, most + 1).await.unwrap_err();
        assert!(error.reason == reason && error.message.contains(words), "{error}");
        assert_eq!(reserve(&quotas, who, resource, most).await.unwrap().amount(), most);
        assert_nothing_is_held(&quotas);
    }
}

#[tokio::test]
async fn calls_wait_in_order_until_the_queue_is_full() {
    let quotas = quotas();
    let mut running = reserve(&quotas, 1, MemoryMib, 16).await.unwrap();
    let [mut fork, mut second, mut third] = [8, 4, 4].map(|mib| Box::pin(reserve(&quotas, 1, MemoryMib, mib)));
    assert!(poll!(&mut fork).is_pending() && poll!(&mut second).is_pending() && poll!(&mut third).is_pending());
    assert!(reserve(&quotas, 1, MemoryMib, 1).await.unwrap_err().message.contains("`max_waiting` is 3"));
    assert!(poll!(Box::pin(reserve(&quotas, 2, MemoryMib, 1))).is_pending(), "another tenant still gets a place");

    running.shrink_to(12);
    assert!(poll!(&mut second).is_pending(), "it would fit, but the fork was first");
    running.shrink_to(8);
    let forks = fork.await.unwrap();
    assert!(poll!(&mut second).is_pending());
    // Both are granted, and neither is there to take it.
    drop((forks, second, third, running));
    assert_nothing_is_held(&quotas);
}

#[tokio::test]
async fn a_wide_fork_that_waits_holds_up_only_tenants_that_would_have_more() {
    let quotas = quotas();
    let mut large = reserve(&quotas, 1, MemoryMib, 10).await.unwrap();
    let mut fork = Box::pin(reserve(&quotas, 2, MemoryMib, 8));
    assert!(poll!(&mut fork).is_pending());
    assert!(poll!(Box::pin(reserve(&quotas, 3, MemoryMib, 2))).is_ready());
    assert!(poll!(Box::pin(reserve(&quotas, 1, MemoryMib, 2))).is_pending());
    large.shrink_to(8);
    fork.await.unwrap();
}

#[tokio::test]
async fn a_wait_ends_at_its_deadline_or_when_the_caller_hangs_up() {
    let (quotas, who) = (quotas(), tenant(1));
    let running = quotas.charge(&who, MemoryMib, 20);
    let error =
        quotas.reserve(Some(&who), MemoryMib, 1, &Deadline::after(Duration::from_millis(20))).await.unwrap_err();
    assert!(error.reason == Reason::HostFull && error.message.contains("hold 20 of the 16 MiB"), "{error}");

    let deadline = Deadline::default();
    let mut waiting = Box::pin(quotas.reserve(Some(&who), MemoryMib, 1, &deadline));
    assert!(poll!(&mut waiting).is_pending());
    deadline.hung_up.cancel();
    assert!(matches!(poll!(&mut waiting), std::task::Poll::Ready(Err(_))));
    drop(running);
    assert_nothing_is_held(&quotas);
}

#[tokio::test]
async fn nothing_starts_while_the_host_is_out_of_free_memory() {
    let quotas = quotas();
    quotas.set_memory_short(true);
    let error = quotas.reserve(None, MemoryMib, 1, &Deadline::now()).await.unwrap_err();
    assert!(error.message.contains("out of free memory"), "{error}");
    let mut waiting = Box::pin(reserve(&quotas, 1, MemoryMib, 1));
    assert!(poll!(&mut waiting).is_pending());
    quotas.set_memory_short(false);
    waiting.await.unwrap();
}

#[tokio::test]
async fn a_reservation_grows_only_into_room_that_is_there() {
    let quotas = quotas();
    let mut own = reserve(&quotas, 0, MemoryMib, 4).await.unwrap();
    assert_eq!(own.resize(9).unwrap_err().reason, Reason::QuotaExceeded);
    let hosts = quotas.reserve(None, MemoryMib, 10, &Deadline::now()).await.unwrap();
    assert_eq!(own.resize(7).unwrap_err().reason, Reason::HostFull);
    for mib in [6, 1] {
        own.resize(mib).unwrap();
        let accounts = quotas.accounts();
        assert_eq!((accounts.total(MemoryMib) - 10, accounts.used(MemoryMib, &tenant(0))), (mib, mib));
    }
    drop((own, hosts));
    assert_nothing_is_held(&quotas);
}

#[tokio::test]
async fn a_tenant_that_has_all_its_slots_leaves_others_theirs() {
    for (resource, each, tenants, doing) in [(Inspectors, 16, 8, "read"), (Diffs, 2, 2, "compared")] {
        let (quotas, mut held) = (quotas(), Vec::new());
        let take = async |who| quotas.reserve(Some(&tenant(who)), resource, 1, &Deadline::now()).await;
        let refusal = |most, whose| format!("{most} snapshots are being {doing} already, {whose}");
        for who in 0..tenants {
            for _ in 0..each {
                held.push(take(who).await.unwrap());
            }
            assert_eq!(take(who).await.unwrap_err().message, refusal(each, "for this tenant"));
        }
        assert_eq!(take(tenants).await.unwrap_err().message, refusal(each * tenants, "on this host"));
        held.pop();
        take(tenants).await.unwrap();
    }
}
