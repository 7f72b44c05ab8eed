//! Lifetimes and idle times.

use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use sandtree_common::Result;
use sandtree_net::PolicyChange;
use sandtree_store::Durability;

use super::{Request, SandboxActor};
use crate::{
    model::{CheckpointPolicy, Expiry, Lifecycle, SandboxMeta, SandboxState},
    observe::EventKind,
};

/// Nobody could renew a lifetime while the daemon was down, so one that ran out then gets up to this much more.
const GRACE: Duration = Duration::from_secs(60);
/// How long [`Expiry::PauseThenDelete`] keeps a paused sandbox.
const KEPT_PAUSED: Duration = Duration::from_secs(24 * 3600);
/// After an expiry has failed, as a pause does on a full disk.
pub(super) const RETRY: Duration = Duration::from_secs(30);

/// The calls that are using a sandbox, and when the last one ended.
#[derive(Debug)]
pub struct Activity(Mutex<(usize, Instant)>);

impl Default for Activity {
    fn default() -> Self {
        Self(Mutex::new((0, Instant::now())))
    }
}

impl Activity {
    pub fn begin_use(&self) {
        self.0.lock().0 += 1;
    }

    pub fn end_use(&self) {
        let mut activity = self.0.lock();
        *activity = (activity.0 - 1, Instant::now());
    }

    pub fn is_in_use(&self) -> bool {
        self.0.lock().0 > 0
    }

    fn idle_for(&self) -> Duration {
        match *self.0.lock() {
            (0, since) => since.elapsed(),
            _ => Duration::ZERO,
        }
    }
}

/// What an update or a renewal replaces.
#[derive(Debug, Default)]
pub struct SandboxUpdate {
    pub lifecycle: Option<Lifecycle>,
    pub checkpoints: Option<CheckpointPolicy>,
    pub network: Option<PolicyChange>,
    /// Starts the lifetime again, and may replace it.
    pub renew: Option<Option<Duration>>,
}

impl SandboxMeta {
    pub fn renew(&mut self) {
        self.expires = self.lifecycle.lifetime.map(|(lifetime, _)| SystemTime::now() + lifetime);
    }

    pub fn allow_for_downtime(&mut self) {
        let earliest =
            |(lifetime, action): (Duration, _)| SystemTime::now() + lifetime.min(GRACE) - self.delay_of(action);
        self.expires = self.expires.max(self.lifecycle.lifetime.map(earliest));
    }

    /// A sandbox that was paused for lack of memory counts, because it would be resumed by itself.
    fn is_running(&self) -> bool {
        matches!(self.state, SandboxState::Running(_)) || self.paused_for_memory
    }

    /// How long after its limit has passed the next step of `action` comes.
    fn delay_of(&self, action: Expiry) -> Duration {
        if action == Expiry::PauseThenDelete && !self.is_running() { KEPT_PAUSED } else { Duration::ZERO }
    }

    /// Gives how soon, whether it is a pause or a deletion, and why. `saved` is when its last snapshot was taken.
    fn next_expiry(
        &self,
        now: SystemTime,
        saved: SystemTime,
        idle_for: Duration,
    ) -> Option<(Duration, Expiry, &'static str)> {
        let until = |time: SystemTime| time.duration_since(now).unwrap_or_default();
        let over = |(expires, (_, action))| (until(expires + self.delay_of(action)), action, "its lifetime is over");
        let lifetime = self.expires.zip(self.lifecycle.lifetime).map(over);
        let left = |limit: Duration, action| (limit + self.delay_of(action)).saturating_sub(idle_for);
        let idle = self.lifecycle.idle_time.map(|(limit, action)| (left(limit, action), action, "it is idle"));
        let steps = lifetime.into_iter().chain(idle).filter_map(|(left, action, why)| match action {
            Expiry::Delete => Some((left, Expiry::Delete, why)),
            _ if self.is_running() => Some((left, Expiry::Pause, why)),
            Expiry::Pause => None,
            // A host that has slept for days pauses the sandbox late, and its client still gets the whole day.
            Expiry::PauseThenDelete => Some((left.max(until(saved + KEPT_PAUSED)), Expiry::Delete, why)),
        });
        steps.min_by_key(|(left, ..)| *left)
    }
}

impl SandboxActor {
    /// What would next end by itself, and how soon, if nothing happened meanwhile.
    pub(super) fn next_expiry(&self) -> Option<(Duration, Request, &'static str)> {
        let (left, action, why) =
            self.meta.next_expiry(SystemTime::now(), self.head.snapshot().created, self.sandbox.activity.idle_for())?;
        let request = if action == Expiry::Delete { Request::Delete } else { Request::Pause };
        Some((left.max(self.expiry_retry.saturating_duration_since(Instant::now())), request, why))
    }

    /// Whether it is paused only because its client stopped renewing it, and was to be kept for that client's return.
    fn awaits_renewal(&self) -> bool {
        let SandboxMeta { state, lifecycle, expires, .. } = &self.meta;
        *state == SandboxState::Paused
            && !lifecycle.no_wake
            && matches!(lifecycle.lifetime, Some((_, Expiry::PauseThenDelete)))
            && expires.is_some_and(|expires| expires <= self.head.snapshot().created)
    }

    pub(super) async fn update(&mut self, update: SandboxUpdate) -> Result<()> {
        let mut meta = self.meta.clone();
        // The client may still be waiting for a command, and waiting wakes nothing.
        let wakes = update.renew.is_some() && self.awaits_renewal();
        // If the host has no room now, this has it woken later.
        meta.paused_for_memory |= wakes;
        meta.lifecycle = update.lifecycle.unwrap_or(meta.lifecycle);
        if let Some(Some(lifetime)) = update.renew {
            let action = meta.lifecycle.lifetime.map_or(Expiry::Delete, |(_, action)| action);
            meta.lifecycle.lifetime = Some((lifetime, action)).filter(|_| !lifetime.is_zero());
        }
        if update.lifecycle.is_some() || update.renew.is_some() {
            meta.renew();
        }
        meta.checkpoints = update.checkpoints.unwrap_or(meta.checkpoints);
        let network = update.network.as_ref().map(|change| change.applied_to(&meta.network));
        meta.network = network.clone().unwrap_or(meta.network);
        // A power cut can lose a plain renewal, which the grace makes up for.
        self.save(meta, if update.renew == Some(None) { Durability::Lazy } else { Durability::Synced }).await?;
        if wakes && let Err(error) = self.wake().await {
            self.sandbox.log_event(format!("it was renewed, but can't run yet: {error}"));
        }

        let changed = |policy| self.event(EventKind::PolicyChanged).target(policy);
        if let Some(policy) = network {
            self.sandbox.egress.set_policy(policy);
            let text = self.sandbox.egress.policy().to_string();
            self.announce(format!("its network policy is now {text}"), EventKind::PolicyChanged, "network", &text);
        }
        if update.lifecycle.is_some() || matches!(update.renew, Some(Some(_))) {
            self.host.observer.event(changed("lifecycle"));
        }
        if update.checkpoints.is_some() {
            self.host.observer.event(changed("checkpoints"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model;

    const HOUR: Duration = Duration::from_secs(3600);

    /// A running sandbox and a paused one.
    fn sandboxes(lifecycle: Lifecycle, expires: Option<SystemTime>) -> [SandboxMeta; 2] {
        let stored = model::decode::<Vec<SandboxMeta>>(include_str!("../../fixtures/1/sandboxes.json")).unwrap();
        let running = SandboxMeta { lifecycle, expires, ..stored.into_iter().find(SandboxMeta::is_running).unwrap() };
        [running.clone(), SandboxMeta { state: SandboxState::Paused, ..running }]
    }

    #[test]
    fn an_expired_sandbox_is_paused_and_deleted_a_whole_day_later() {
        let (now, limit) = (SystemTime::now(), Some((HOUR, Expiry::PauseThenDelete)));
        let next = |meta: &SandboxMeta, saved_hours: u32, idle_hours: u32| {
            let (left, action, _) = meta.next_expiry(now, now - HOUR * saved_hours, HOUR * idle_hours).unwrap();
            (left.as_secs() / 3600, action)
        };
        let lifetime = Lifecycle { lifetime: limit, ..Default::default() };
        let [running, paused] = sandboxes(lifetime, Some(now + HOUR));
        assert_eq!([next(&running, 50, 0), next(&paused, 50, 0)], [(1, Expiry::Pause), (25, Expiry::Delete)]);

        let [running, mut paused] = sandboxes(lifetime, Some(now - HOUR * 72));
        assert_eq!(next(&running, 80, 0), (0, Expiry::Pause));
        assert_eq!([0, 23, 24].map(|hours| next(&paused, hours, 0)), [24, 1, 0].map(|hours| (hours, Expiry::Delete)));
        // A restart of the daemon doesn't begin the day again.
        paused.allow_for_downtime();
        assert_eq!(next(&paused, 72, 0), (0, Expiry::Delete));

        let [running, paused] = sandboxes(Lifecycle { idle_time: limit, ..Default::default() }, None);
        assert_eq!([next(&running, 50, 1), next(&paused, 50, 2)], [(0, Expiry::Pause), (23, Expiry::Delete)]);
    }
}
