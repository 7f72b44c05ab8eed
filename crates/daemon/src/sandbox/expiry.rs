//! Lifetimes and idle times.

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

use super::{Driver, Order, Sandbox, View};
use crate::{
    error::{Error, Reason, Result},
    model::{CheckpointPolicy, Expiry, Lifecycle, SandboxMeta, SandboxState},
    network::PolicyChange,
    ops::EventKind,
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
    fn is_in_use(&self) -> bool {
        self.0.lock().0 > 0
    }

    fn idle_for(&self) -> Duration {
        match *self.0.lock() {
            (0, since) => since.elapsed(),
            _ => Duration::ZERO,
        }
    }
}

impl Sandbox {
    pub fn is_in_use(&self) -> bool {
        self.activity.is_in_use()
    }
}

/// Keeps a sandbox from being idle, unless it is passive.
#[derive(Debug)]
pub struct InUse {
    sandbox: Arc<Sandbox>,
    passive: bool,
}

impl InUse {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        sandbox.activity.0.lock().0 += 1;
        Self { sandbox, passive: false }
    }

    /// For a caller who only looks: it neither keeps the sandbox awake nor wakes it.
    pub fn passive(sandbox: Arc<Sandbox>) -> Self {
        Self { sandbox, passive: true }
    }

    /// As [`Sandbox::awake`].
    pub async fn awake<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if !self.passive {
            return self.sandbox.awake(work).await;
        }
        let mut views = self.views();
        let paused = async { views.wait_for(|view| view.meta.state == SandboxState::Paused).await.is_ok() };
        tokio::select! {
            biased;
            result = work => result,
            true = paused => Err(self.asleep()),
        }
    }

    /// As [`Sandbox::woken`].
    pub async fn woken(&self) -> Result<View> {
        match self.view() {
            _ if !self.passive => self.sandbox.woken().await,
            view if view.meta.state == SandboxState::Paused => Err(self.asleep()),
            view => Ok(view),
        }
    }

    fn asleep(&self) -> Error {
        Error::new(Reason::WrongState, format!("sandbox {} is paused, and a viewer's call doesn't wake it", self.id))
    }
}

impl Deref for InUse {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        if !self.passive {
            let mut activity = self.activity.0.lock();
            *activity = (activity.0 - 1, Instant::now());
        }
    }
}

/// What an update or a renewal replaces.
#[derive(Debug, Default)]
pub struct Update {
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
        let running = self.is_running() || meta.paused_for_memory;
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
        let network = update.network.as_ref().map(|change| change.applied_to(&meta.network));
        meta.network = network.clone().unwrap_or(meta.network);
        // A power cut can lose a plain renewal, which the grace makes up for.
        self.save(meta, update.renew != Some(None)).await?;

        let changed = |policy| self.parts.event(EventKind::PolicyChanged).target(policy);
        if let Some(policy) = network {
            self.parts.egress.set_policy(policy);
            let text = self.parts.egress.policy().to_string();
            self.parts.note(format!("its network policy is now {text}"));
            self.engine.ops.event(changed("network").detail(&text));
        }
        if update.lifecycle.is_some() || matches!(update.renew, Some(Some(_))) {
            self.engine.ops.event(changed("lifecycle"));
        }
        if update.checkpoints.is_some() {
            self.engine.ops.event(changed("checkpoints"));
        }
        Ok(())
    }
}
