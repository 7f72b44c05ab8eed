//! A guest that is no sandbox: a template or a cold boot on its way to a snapshot, or an inspector.
//! No row names it, so the next daemon removes it.

use std::sync::Arc;

use sandtree_backend::BootDisk;
use sandtree_common::{Error, Result};
use sandtree_guest_client::{
    Link, Log,
    commands::{CommandRecord, Commands},
    history::History,
};
use sandtree_store::{NewSnapshot, Pin, Tenant};

use super::{CONSOLE, CommandHistory, Guest, GuestSpec};
use crate::{
    host::Host,
    model::{Profile, SnapshotKind},
};

#[derive(Debug, Clone, Copy)]
pub enum Origin<'a> {
    Boot(BootDisk<'a>),
    /// To be read, and not changed.
    Memory(&'a Pin),
    /// To run on, with the commands that the snapshot caught.
    Running(&'a Pin, &'a [CommandRecord]),
}

pub struct Scratch {
    pub guest: Guest,
    pub commands: Arc<Commands>,
    folder: String,
}

impl Scratch {
    /// It must not be cancelled.
    pub async fn start(
        host: &Arc<Host>,
        tenant: &Tenant,
        mut profile: Profile,
        link: Arc<Link>,
        origin: Origin<'_>,
    ) -> Result<Self> {
        let folder = format!("scratch-{:016x}", rand::random::<u64>());
        let logs = host.logs.join(&folder);
        // A fraction of a CPU would only slow it.
        profile.size.cpus = profile.size.vcpus().into();
        let spec = GuestSpec::new(Some(tenant.clone()), profile, link.clone(), Log::new(logs.join("console"), CONSOLE));
        let commands = Commands::open(logs, 1, link, Arc::new(()), false).await;
        let started = match origin {
            Origin::Boot(disk) => Guest::boot(host, spec, disk).await,
            Origin::Memory(snapshot) => {
                Guest::restore(host, GuestSpec { read_only: true, ..spec }, snapshot, false).await
            }
            Origin::Running(snapshot, caught) => Guest::restore(host, spec, snapshot, false)
                .await
                .inspect(|guest| commands.reconcile(caught, &guest.welcome)),
        };
        if started.is_err() {
            host.remove_logs(&folder).await;
        }
        Ok(Self { guest: started?, commands, folder })
    }

    /// Starts one, has `finish` make a snapshot with it, and destroys it. The caller has reserved its memory.
    pub async fn run(
        host: &Arc<Host>,
        tenant: &Tenant,
        profile: Profile,
        origin: Origin<'_>,
        finish: impl AsyncFnOnce(&mut Self) -> Result<Pin>,
    ) -> Result<Pin> {
        host.check_room().await?;
        let mut scratch = Self::start(host, tenant, profile, Link::new(host.config.time_scale), origin).await?;
        let finished = finish(&mut scratch).await;
        scratch.destroy(Error::internal("the boot is over")).await;
        finished
    }

    /// Runs `work`, unless the guest ends first.
    pub async fn while_running<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            () = self.guest.instance.ended() => Err(Error::invalid(self.guest.diagnose().await.1.message)),
        }
    }

    /// Takes its last snapshot.
    pub async fn snapshot(
        &mut self,
        parent: Option<Pin>,
        kind: SnapshotKind,
        history: History,
        describe: impl FnOnce(&mut NewSnapshot<'_>) + Send + 'static,
    ) -> Result<Pin> {
        let pending = self.guest.capture(self.guest.host.begin_snapshot().await?, None, Default::default()).await?;
        let history = CommandHistory { running: self.commands.running(), history };
        Ok(self.guest.commit(pending, parent, kind, history, describe).await?.snapshot)
    }

    /// Calls that still wait on it fail with `why`.
    pub async fn destroy(self, why: Error) {
        let host = self.guest.host.clone();
        self.commands.end(why).await;
        self.guest.destroy().await;
        host.remove_logs(&self.folder).await;
    }
}
