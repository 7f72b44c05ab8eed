//! Pauses sandboxes before the host runs out of memory, since its kernel would then kill some.
//!
//! A pause itself takes memory: until the snapshot is stored, the host holds a copy of the pages that the guest has
//! changed. So a sandbox must be paused while there is still room for that copy.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::seq::IteratorRandom;
use sandtree_backend::InstanceId;
use sandtree_common::{Error, Result, blocking};

use super::SandboxManager;
use crate::{
    host::host_memory,
    model::SandboxState,
    quota::Deadline,
    sandbox::{Request, Sandbox},
};

/// How often the memory is looked at while it is nearly used up, and while it is not.
const CHECK_OFTEN: Duration = Duration::from_millis(100);
const CHECK_SELDOM: Duration = Duration::from_secs(2);
/// How fast guests are taken to fill the memory, which says how soon it could next be short.
const MIB_PER_MILLISECOND: u64 = 8;
/// A sandbox that has taken this much since the last look could use up the room for another's pause.
const GROWING_MIB: u64 = 8;
/// Pausing a sandbox that uses less frees little.
const SMALL_MIB: u64 = 64;
/// At most one sandbox is woken in this time, so that each shows how much it takes before the next.
const WAKE_EVERY: Duration = Duration::from_secs(1);
/// After a pause has failed, as one does on a full disk.
const RETRY: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy)]
struct HostMemory {
    total_mib: u64,
    available_mib: u64,
    /// Sandboxes are paused to keep this much available.
    floor_mib: u64,
}

#[derive(Debug, Clone, Copy)]
struct GuestMemory {
    /// What a pause frees, and at most what it copies.
    used_mib: u64,
    size_mib: u64,
/// How many copies a pause may hold at once. A container's trial restore is a second.
copies: u64,
/// A call is using the sandbox, so it would soon be woken again.
    busy: bool,
    /// Its last pause failed a moment ago.
    stuck: bool,
}

impl HostMemory {
    fn can_pause(self, guest: &GuestMemory) -> bool {
        !guest.stuck && guest.copies * guest.used_mib + self.floor_mib / 4 <= self.available_mib
    }

    /// A call that waits for a command doesn't wake its sandbox, and must not wait for ever, so such sandboxes take
    /// turns. Others wait until all of their memory would fit twice, or most of the host's is available.
    fn can_wake(self, size_mib: u64, busy: bool) -> bool {
        let needed_mib = self.floor_mib + if busy { SMALL_MIB } else { 2 * size_mib };
        self.available_mib > needed_mib.min(self.total_mib / 4 * 3)
    }

    /// The largest users may fill their memory, as far as the host has that much. The others must stay able to pause.
    fn is_short(self, guests: &[GuestMemory]) -> bool {
        let used_mib: u64 = guests.iter().map(|guest| guest.used_mib).sum();
        let mut left_mib = (self.available_mib + used_mib).saturating_sub(self.floor_mib);
        let mut largest_first = guests.to_vec();
        largest_first.sort_by_key(|guest| Reverse(guest.used_mib));
        for guest in largest_first {
            match left_mib.checked_sub(guest.size_mib.max(guest.used_mib)) {
                Some(rest_mib) => left_mib = rest_mib,
                None if self.can_pause(&guest) => return self.available_mib < self.floor_mib + guest.used_mib,
                None => {}
            }
        }
        self.available_mib < self.floor_mib
    }

    /// Which of `guests` to pause now, if any: idle ones before busy ones, and the largest first.
    fn next_to_pause(self, guests: &[GuestMemory]) -> Option<usize> {
        let is_large = |guest: &GuestMemory| guest.used_mib >= SMALL_MIB;
        let worth_it = |(_, guest): &(_, &GuestMemory)| self.can_pause(guest) && (is_large(guest) || !guest.busy);
        let candidates = guests.iter().enumerate().filter(worth_it);
        let best = candidates.max_by_key(|(_, guest)| (is_large(guest), !guest.busy, guest.used_mib));
        best.filter(|_| self.is_short(guests)).map(|(place, _)| place)
    }
}

struct Running {
    sandbox: Arc<Sandbox>,
    instance: InstanceId,
    memory: GuestMemory,
}

impl SandboxManager {
    /// The host's memory, the running sandboxes unless it is far from short, and how soon to look again.
    async fn check_memory(&self) -> Result<(HostMemory, Vec<Running>, Duration)> {
        let (total_mib, available_mib) = host_memory().map(|(total, available)| (total, u64::from(available)))?;
        self.host.quotas.set_memory_short(available_mib < u64::from(self.host.config.admission.reserved_mib / 2));
        let floor_mib = (self.host.config.admission.reserved_mib / 2).max(total_mib / 16).into();
        let copies = if self.host.backend.capabilities().features.saves_every_process { 1 } else { 2 };
let describe = |sandbox: Arc<Sandbox>| {
            let meta = sandbox.view().meta;
            let SandboxState::Running(record) = &meta.state else { return None };
            let (size_mib, busy) = (meta.profile.size.memory_mib.into(), sandbox.activity.is_in_use());
            let memory = GuestMemory { used_mib: 0, size_mib, copies, busy, stuck: false };
            Some(Running { sandbox, instance: record.id, memory })
        };
        let mut running: Vec<_> = self.all_unchecked().into_iter().filter_map(describe).collect();
        let largest_mib = running.iter().map(|one| one.memory.size_mib).max().unwrap_or(0);
        let spare_mib = u64::saturating_sub(available_mib, floor_mib + largest_mib);
        let rest = Duration::from_millis(spare_mib / MIB_PER_MILLISECOND).min(CHECK_SELDOM);
        let memory = HostMemory { total_mib: total_mib.into(), available_mib, floor_mib };
        let rest = rest.max(self.host.scale(CHECK_OFTEN));
        if spare_mib > 0 || running.is_empty() {
            return Ok((memory, Vec::new(), rest));
        }
        let backend = self.host.backend.clone();
        blocking(move || {
            running
                .iter_mut()
                .for_each(|one| one.memory.used_mib = backend.usage(one.instance).private_memory_bytes >> 20);
            Ok::<_, Error>((memory, running, rest))
        })
        .await
    }

    /// Wakes one of the sandboxes that were paused for memory, if any is `ready`. Returns whether there was one.
    fn wake_one(&self, ready: impl Fn(&Sandbox) -> bool) -> bool {
        let paused =
            self.all_unchecked().into_iter().filter(|sandbox| sandbox.view().meta.paused_for_memory && ready(sandbox));
        // At random, so that one that can't wake keeps no other waiting.
        let Some(sandbox) = paused.choose(&mut rand::rng()) else { return false };
        tokio::spawn(async move { drop(sandbox.request_within(Request::WakeAfterShortage, &Deadline::now()).await) });
        true
    }

    /// Pauses one sandbox at a time, and freezes those that grow meanwhile. Never returns.
    pub async fn watch_memory(&self) {
        let (mut used_before, mut failed) = (HashMap::<InstanceId, u64>::new(), HashMap::<InstanceId, Instant>::new());
        let (mut frozen, mut pausing, mut woke) = (HashMap::new(), None, Instant::now());
        loop {
            let (host, running, rest) = match self.check_memory().await {
                Ok(look) => look,
                Err(error) => {
                    tracing::error!(%error, "could not look at the host's memory");
                    frozen.clear();
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
            };
            if pausing.is_none() {
                failed.retain(|_, when| when.elapsed() < RETRY);
                let memory = |one: &Running| GuestMemory { stuck: failed.contains_key(&one.instance), ..one.memory };
                if let Some(place) = host.next_to_pause(&running.iter().map(memory).collect::<Vec<_>>()) {
                    let (sandbox, instance) = (running[place].sandbox.clone(), running[place].instance);
                    tracing::warn!(sandbox = %sandbox.id, host.available_mib, "memory is short; pausing a sandbox");
                    frozen.remove(&instance);
                    pausing = Some((instance, Box::pin(async move { sandbox.request(Request::PauseForMemory).await })));
                }
            }
            let used_now = running.iter().map(|one| (one.instance, one.memory.used_mib)).collect();
            let before = std::mem::replace(&mut used_before, used_now);
            let Some((instance, pause)) = &mut pausing else {
                frozen.clear();
                let fits = |it: &Sandbox| {
                    host.can_wake(it.view().meta.profile.size.memory_mib.into(), it.activity.is_in_use())
                };
                if woke.elapsed() >= WAKE_EVERY && self.wake_one(fits) {
                    woke = Instant::now();
                }
                tokio::time::sleep(rest).await;
                continue;
            };
            let grows =
                |one: &Running| before.get(&one.instance).is_some_and(|mib| one.memory.used_mib >= mib + GROWING_MIB);
            for one in running.iter().filter(|one| one.instance != *instance && grows(one)) {
                frozen.entry(one.instance).or_insert_with(|| one.sandbox.freeze());
            }
            if let Ok(paused) = tokio::time::timeout(rest, pause).await {
                if let Err(error) = paused {
                    tracing::error!(%error, "could not pause a sandbox to free memory");
                    failed.insert(*instance, Instant::now());
                }
                pausing = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOTAL_MIB: u64 = 16_384;
    const FLOOR_MIB: u64 = 1024;

    fn idle(used_mib: u64, size_mib: u64) -> GuestMemory {
        GuestMemory { used_mib, size_mib, copies: 1, busy: false, stuck: false }
    }

    fn busy(used_mib: u64, size_mib: u64) -> GuestMemory {
        GuestMemory { busy: true, ..idle(used_mib, size_mib) }
    }

    fn host(available_mib: u64) -> HostMemory {
        HostMemory { total_mib: TOTAL_MIB, available_mib, floor_mib: FLOOR_MIB }
    }

    fn next_with(available_mib: u64, guests: &[GuestMemory]) -> Option<usize> {
        host(available_mib).next_to_pause(guests)
    }

    /// Has guests of these sizes fill their memory again and again, and counts the pauses.
    fn pauses_while_filling(sizes: &[u64]) -> usize {
        let mut guests: Vec<_> = sizes.iter().map(|&size_mib| busy(0, size_mib)).collect();
        let available = |guests: &[GuestMemory]| {
            TOTAL_MIB.checked_sub(guests.iter().map(|guest| guest.used_mib).sum()).expect("the host ran out")
        };
        let mut pauses = 0;
        for _ in 0..2000 {
            for (place, guest) in guests.iter_mut().enumerate() {
                guest.used_mib = guest.size_mib.min(guest.used_mib + 4 + 4 * (place as u64 % 3));
            }
            while let Some(place) = next_with(available(&guests), &guests) {
                assert!(guests[place].used_mib < available(&guests), "{sizes:?}: no room for the pause");
                (guests[place].used_mib, pauses) = (0, pauses + 1);
            }
        }
        pauses
    }

    #[test]
    fn guests_that_fill_twice_the_hosts_memory_are_paused_while_there_is_room_for_it() {
        for sizes in [&[512; 62][..], &[4096; 8], &[10_240; 3], &[14_336, 14_336], &[12_288, 8192, 4096, 512, 512]] {
            assert!(pauses_while_filling(sizes) > 0, "{sizes:?}");
        }
    }

    #[test]
    fn a_guest_of_any_size_wakes_on_an_empty_host_and_only_a_busy_one_on_a_nearly_full_host() {
        for size_mib in [512, 8192, 15_360] {
            let wakes =
                [(15_000, false), (1500, false), (1500, true)].map(|(mib, busy)| host(mib).can_wake(size_mib, busy));
            assert_eq!(wakes, [true, false, true], "{size_mib}");
        }
    }

    #[test]
    fn guests_that_all_fit_are_never_paused() {
        for sizes in [&[512; 30][..], &[15_360], &[12_288, 2048, 1024]] {
            assert_eq!(pauses_while_filling(sizes), 0, "{sizes:?}");
        }
    }

    #[test]
    fn idle_guests_go_before_busy_ones_and_large_before_small() {
        let guests = [idle(200, 512), idle(100, 512), busy(500, 512), busy(300, 512), idle(10, 512), busy(10, 512)];
        let next = |first: usize| next_with(1000, &guests[first..]).map(|place| first + place);
        assert_eq!([0, 1, 2, 3, 4, 5].map(next), [Some(0), Some(1), Some(2), Some(3), Some(4), None]);
        assert_eq!(next_with(2000, &guests), None);
    }

    #[test]
    fn a_guest_whose_pause_has_no_room_or_has_just_failed_is_passed_over() {
        let stuck = GuestMemory { stuck: true, ..idle(400, 512) };
        assert_eq!(next_with(1000, &[idle(900, 1024), stuck, busy(100, 512)]), Some(2));
    }
}
