//! What is started ahead of need: empty jails, and the warm pools of templates.
//!
//! No catalog row names either, so the next daemon sweeps them away.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::Ordering,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use sandtree_store::{Pin, SnapshotId};
use tokio::sync::Notify;

use super::{Engine, Guest, Machine, Space, jail::Jail};
use crate::{
    error::Result,
    guest::{Link, Task, wire},
    log::Log,
    model::{Profile, Vmm},
};

pub const MOST_JAILS: u32 = 256;
/// On a host with one CPU, replacing a spare would slow the restore that took it, and that restore's first command.
const QUIET: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(500);
const RETRY_AT_MOST: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Spares {
    jails: Mutex<VecDeque<Jail>>,
    pools: Mutex<BTreeMap<String, Pool>>,
    /// Told when a spare may be missing.
    wanted: Notify,
    /// Held while one is being started.
    starting: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
struct Pool {
    root: Pin,
    profile: Profile,
    size: usize,
    ready: VecDeque<Machine>,
}

impl Machine {
    /// Readies the machine for a warm pool. A command brings in the pages that the next one will need.
    async fn stand_by(&mut self) -> Result<()> {
        let (link, defaults) = (self.guest.link.clone(), self.guest.profile.defaults.clone());
        let task = Task::claim(link.clone(), rand::random::<u64>().max(1));
        let exec = wire::Exec { argv: vec!["true".into()], env: defaults.env, cwd: defaults.cwd, ..Default::default() };
        let _started = task.start(defaults.user, wire::start::Work::Exec(exec));
        // An image need not have the program, and looking for it does nearly as well.
        let _ = link.promptly(task.poll([0, 0], 0)).await;
        link.promptly(link.call(wire::request::Body::Release(wire::Release { task: task.id }))).await?;
        link.promptly(async { Ok(self.dialer.dial_ahead().await?) }).await?;
        self.disconnect().await;
        Ok(())
    }
}

impl Engine {
    /// A spare jail for this Firecracker, or else a new one.
    pub(super) async fn take_jail(&self, vmm: &Vmm) -> Result<Jail> {
        let spare = || self.spares.jails.lock().pop_front();
        while let Some(jail) = (*vmm == self.runtime.vmm).then(spare).flatten() {
            self.spares.wanted.notify_one();
            if !jail.vm.has_ended() {
                return Ok(jail);
            }
            jail.vm.destroy().await;
        }
        // There may be none because the disk was full, or because a drain failed.
        self.spares.wanted.notify_one();
        self.start_jail(vmm.clone()).await
    }

    /// A machine that has been restored from this snapshot, and used by nobody.
    pub(super) fn take_warm(&self, snapshot: &SnapshotId) -> Option<Machine> {
        let mut pools = self.spares.pools.lock();
        let machine =
            pools.values_mut().filter(|pool| pool.root.id() == snapshot).find_map(|pool| pool.ready.pop_front());
        machine.inspect(|_| self.spares.wanted.notify_one())
    }

    /// Keeps so many machines restored from a template's root, in place of those kept under `key` before.
    pub fn keep_warm(&self, key: String, wish: Option<(Pin, Profile, usize)>) {
        let mut pools = self.spares.pools.lock();
        let mut old = pools.remove(&key);
        if let Some((root, profile, size)) = wish.filter(|(_, _, size)| *size > 0) {
            let same = old.as_mut().filter(|old| old.root.id() == root.id());
            let ready = same.map(|old| old.ready.drain(..size.min(old.ready.len())).collect()).unwrap_or_default();
            pools.insert(key, Pool { root, profile, size, ready });
        }
        old.into_iter().flat_map(|old| old.ready).for_each(Machine::destroy_later);
        self.spares.wanted.notify_one();
    }

    /// Starts spares as they are used up. Never returns.
    pub async fn keep_spares(&self) {
        let mut retry = self.pace.scale(RETRY);
        loop {
            match self.add_spare().await {
                Ok(true) => retry = self.pace.scale(RETRY),
                Ok(false) => self.spares.wanted.notified().await,
                Err(error) => {
                    tracing::warn!(%error, "could not start a spare");
                    tokio::time::sleep(retry).await;
                    retry = (retry * 2).min(RETRY_AT_MOST);
                }
            }
            while let Some(wait) = self.starts.until_quiet(self.pace.scale(QUIET)) {
                tokio::time::sleep(wait).await;
            }
        }
    }

    /// False if none is missing.
    async fn add_spare(&self) -> Result<bool> {
        let _starting = self.spares.starting.lock().await;
        let lacking = |(key, pool): (&String, &Pool)| {
            (pool.ready.len() < pool.size).then(|| (key.clone(), pool.root.clone(), pool.profile.clone()))
        };
        let pool = self.spares.pools.lock().iter().find_map(lacking);
        if self.draining.load(Ordering::SeqCst) {
            return Ok(false);
        } else if self.spares.jails.lock().len() < self.spare_jails() {
            let jail = self.start_jail(self.runtime.vmm.clone()).await?;
            self.spares.jails.lock().push_back(jail);
        } else if let Some((key, root, profile)) = pool {
            let machine = self.warm_machine(&root, profile).await?;
            let mut pools = self.spares.pools.lock();
            match pools.get_mut(&key).filter(|pool| pool.root.id() == root.id() && pool.ready.len() < pool.size) {
                Some(pool) => pool.ready.push_back(machine),
                None => machine.destroy_later(),
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn spare_jails(&self) -> usize {
        if *self.space.borrow() == Space::Enough { self.settings.spare_jails as usize } else { 0 }
    }

    async fn warm_machine(&self, root: &Pin, profile: Profile) -> Result<Machine> {
        self.check_room().await?;
        let guest = Guest::new("sandtree".into(), profile, Link::new(self.pace), Log::discarding());
        let mut machine = self.load(guest, root, true).await?.machine;
        match machine.stand_by().await {
            Ok(()) => Ok(machine),
            Err(error) => {
                machine.destroy().await;
                Err(error)
            }
        }
    }

    /// Ends the spares, and waits for the VMs that are on their way out. Unless the daemon is draining, or nobody
    /// runs [`Self::keep_spares`] any more, new spares follow.
    pub async fn stand_down(&self) {
        let _starting = self.spares.starting.lock().await;
        let jails = std::mem::take(&mut *self.spares.jails.lock());
        let warm: Vec<_> = self.spares.pools.lock().values_mut().flat_map(|pool| pool.ready.drain(..)).collect();
        tokio::join!(
            join_all(jails.into_iter().map(|jail| jail.vm.destroy())),
            join_all(warm.into_iter().map(Machine::destroy))
        );
        self.leaving.close();
        self.leaving.wait().await;
        self.spares.wanted.notify_one();
    }
}
