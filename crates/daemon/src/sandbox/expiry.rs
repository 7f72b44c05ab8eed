//! Lifetimes and idle times.

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

use super::{Condition, Driver, Order, Sandbox};
use crate::{
    error::Result,
    model::{CheckpointPolicy, Expiry, Lifecycle, SandboxMeta},
};

/// Nobody could renew a lifetime while the daemon was down, so one that ran out then gets up to this much more.
const GRACE: Duration = Duration::from_secs(60);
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
    fn idle_for(&self) -> Duration {
        match *self.0.lock() {
            (0, since) => since.elapsed(),
            _ => Duration::ZERO,
        }
    }
}

/// Keeps a sandbox from being idle.
#[derive(Debug)]
pub struct InUse(Arc<Sandbox>);

impl InUse {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        sandbox.activity.0.lock().0 += 1;
        Self(sandbox)
    }
}

impl Deref for InUse {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut activity = self.0.activity.0.lock();
        *activity = (activity.0 - 1, Instant::now());
    }
}

/// What an update or a renewal replaces.
#[derive(Debug, Default)]
pub struct Update {
    pub lifecycle: Option<Lifecycle>,
    pub checkpoints: Option<CheckpointPolicy>,
    /// Starts the lifetime again, and may replace it.
    pub renew: Option<Option<Duration>>,
}

impl SandboxMeta {
    pub fn renew(&mut self) {
        self.expires = self.lifecycle.lifetime.map(|(lifetime, _)| SystemTime::now() + lifetime);
    }

    pub fn allow_for_downtime(&mut self) {
        let earliest = self.lifecycle.lifetime.map(|(lifetime, _)| SystemTime::now() + lifetime.min(GRACE));
        self.expires = self.expires.max(earliest);
    }
}

impl Driver {
    /// What would next end by itself, and how soon, if nothing happened meanwhile.
    pub(super) fn next_expiry(&self) -> Option<(Duration, Order, &'static str)> {
        let meta = &self.parts.meta;
        let lifetime = meta.expires.zip(meta.lifecycle.lifetime).map(|(expires, (_, action))| {
            (expires.duration_since(SystemTime::now()).unwrap_or_default(), action, "its lifetime is over")
        });
        let idle = meta
            .lifecycle
            .idle_time
            .map(|(limit, action)| (limit.saturating_sub(self.activity.idle_for()), action, "it is idle"));
        let running = matches!(self.parts.condition, Condition::Running { .. });
        let due = lifetime.into_iter().chain(idle).filter(|(_, action, _)| running || *action == Expiry::Delete);
        let (left, action, why) = due.min_by_key(|(left, ..)| *left)?;
        let order = if action == Expiry::Delete { Order::Delete } else { Order::Pause };
        Some((left.max(self.expiry_retry.saturating_duration_since(Instant::now())), order, why))
    }

    pub(super) async fn update(&mut self, update: Update) -> Result<()> {
        let mut meta = self.parts.meta.clone();
        meta.lifecycle = update.lifecycle.unwrap_or(meta.lifecycle);
        if let Some(Some(lifetime)) = update.renew {
            let action = meta.lifecycle.lifetime.map_or(Expiry::Delete, |(_, action)| action);
            meta.lifecycle.lifetime = Some((lifetime, action)).filter(|_| !lifetime.is_zero());
        }
        if update.lifecycle.is_some() || update.renew.is_some() {
            meta.renew();
        }
        meta.checkpoints = update.checkpoints.unwrap_or(meta.checkpoints);
        // A power cut can lose a plain renewal, which the grace makes up for.
        self.save(meta, update.renew != Some(None)).await
    }
}
