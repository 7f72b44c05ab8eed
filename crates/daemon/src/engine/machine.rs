//! A VM with its agent's connection and its console, and the steps of a snapshot.

use std::{fs::File, sync::Arc, time::Duration};

use sandtree_store::{Draft, NewSnapshot, PackStats, Pin};
use sandtree_vm::{SnapshotFiles, Vm};
use tokio_util::task::AbortOnDropHandle;

use super::{Engine, Guest, console, uids::Lease};
use crate::{
    commands,
    error::{Error, Reason, Result, blocking},
    guest::{Connection, Dialer, Greeting, Link, wire::Welcome},
    history::History,
    model::{self, SnapshotKind, SnapshotMeta, VmRecord, Vmm},
};

/// The console ends with the VM, so this much is needed only if something else holds its FIFO open.
const CONSOLE_LIMIT: Duration = Duration::from_secs(5);
/// A dying process closes its sockets before it has ended.
const ENDING_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Machine {
    pub(super) vm: Vm,
    guest: Guest,
    vmm: Vmm,
    dialer: Arc<Dialer>,
    connection: Option<Connection>,
    console: AbortOnDropHandle<()>,
    lease: Lease,
}

/// A snapshot that is out of the VM, and not yet in the store.
pub struct Capture {
    pub draft: Draft,
    files: SnapshotFiles,
    git_commit: String,
    /// For a verification.
    pub all_memory: Option<File>,
}

/// What the guest had been doing when it was captured.
#[derive(Debug, Default)]
pub struct Past {
    pub running: Vec<commands::Record>,
    pub history: History,
}

impl Machine {
    pub(super) fn new(vm: Vm, lease: Lease, vmm: Vmm, guest: Guest) -> Result<Self> {
        let console = AbortOnDropHandle::new(tokio::spawn(console::copy(vm.console()?, guest.console.clone())));
        Ok(Self { dialer: Dialer::new(vm.vsock())?, vm, guest, vmm, connection: None, console, lease })
    }

    pub fn record(&self) -> VmRecord {
        VmRecord { id: self.vm.id(), uid: self.lease.uid, vmm: self.vmm.clone() }
    }

    pub(super) async fn add_drives(&self, engine: &Engine) -> Result<()> {
        let profile = &self.guest.profile;
        Ok(self.vm.add_drives(engine.store.blob_path(&profile.image), profile.size.limits()).await?)
    }

    fn connect(&mut self, greeting: Greeting) {
        self.connection = Some(Connection::open(self.guest.link.clone(), self.dialer.clone(), greeting));
    }

    async fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }

    pub(super) async fn greet(&mut self, greeting: Greeting, limit: Duration) -> Result<Welcome> {
        self.connect(greeting);
        let link = self.guest.link.clone();
        tokio::select! {
            Some(welcome) = link.welcome() => Ok(welcome),
            how = self.vm.ended() => Err(Error::new(Reason::SandboxFailed, self.explain(how).await).context("the VM ended as it started")),
            () = tokio::time::sleep(limit) => {
                Err(Error::new(Reason::GuestUnresponsive, format!("the new guest did not answer within {} s", limit.as_secs())))
            }
        }
    }

    /// Waits until the VM ends by itself. Safe to cancel.
    pub async fn ended(&self) -> String {
        self.vm.ended().await
    }

    /// For after a call to the VM has failed: if that is because it has ended, says how.
    pub async fn ended_soon(&mut self) -> Option<String> {
        let how = tokio::time::timeout(ENDING_LIMIT, self.ended()).await.ok()?;
        Some(self.explain(how).await)
    }

    /// Adds the guest's last words to what [`Self::ended`] said.
    pub async fn explain(&mut self, how: String) -> String {
        finish(&mut self.console).await;
        how + &console::last_words(&self.guest.console).await
    }

    /// Leaves the VM paused. After it, call [`Self::resume`] or [`Self::destroy`]; after a failure, [`Self::recover`].
    pub async fn capture(&mut self, mut draft: Draft, last_cwd: Option<String>, verify: bool) -> Result<Capture> {
        // Synced files make the disk usable without the memory. Freezing comes first, or a busy writer would
        // keep the sync from ending.
        let folders = last_cwd.into_iter().chain([self.guest.profile.defaults.cwd.clone()]).collect();
        let git_commit = self.guest.link.freeze(folders).await;
        // Firecracker and the clone would each flush the disk inside the pause.
        let disk = self.vm.open_disk()?;
        let disk = blocking(move || disk.sync_data().map(|()| disk)).await?;
        self.vm.pause().await?;
        // Only now: the agent must hold a connection in the snapshot, or no reset would make it ring.
        self.disconnect().await;
        let files = self.vm.write_snapshot().await?;
        let all_memory = match verify {
            true => Some(self.vm.write_all_memory(self.guest.profile.size.limits()).await?),
            false => None,
        };
        // After the snapshot, which finishes the writes in flight, and before the guest can make more.
        let draft = blocking(move || draft.clone_disk(&disk).map(|()| draft)).await?;
        Ok(Capture { draft, files, git_commit, all_memory })
    }

    pub async fn resume(&mut self) -> Result<()> {
        self.vm.resume().await?;
        self.connect(Greeting::AfterCut);
        Ok(())
    }

    /// Makes the VM run, from whatever state it is in.
    pub async fn recover(&mut self) -> Result<()> {
        self.disconnect().await;
        let cut = self.vm.recover().await?;
        self.connect(if cut { Greeting::AfterCut } else { Greeting::Again });
        Ok(())
    }

    /// Hands the guest over from the link that greeted it.
    pub async fn relink(&mut self, link: Arc<Link>) {
        self.disconnect().await;
        self.guest.link = link;
        self.connect(Greeting::AfterCut);
    }

    pub fn wrote_within(&self, period: Duration) -> bool {
        let modified = std::fs::symlink_metadata(self.vm.disk_path()).and_then(|disk| disk.modified());
        modified.is_ok_and(|modified| modified.elapsed().unwrap_or_default() < period)
    }

    /// Holds the VM still, as while its replacement starts. [`Self::recover`] undoes it.
    pub async fn freeze(&mut self) -> Result<()> {
        self.vm.set_frozen(true)?;
        self.disconnect().await;
        Ok(())
    }

    /// Makes a capture durable. `describe` adds what the caller knows.
    pub async fn commit(
        &self,
        capture: Capture,
        parent: Option<Pin>,
        kind: SnapshotKind,
        Past { running, history }: Past,
        describe: impl FnOnce(&mut NewSnapshot<'_>) + Send + 'static,
    ) -> Result<(Pin, PackStats)> {
        let Capture { draft, files, git_commit, .. } = capture;
        let profile = self.guest.profile.clone();
        let (memory_bytes, blobs) =
            (profile.size.memory_bytes(), vec![profile.image, self.vmm.firecracker, self.vmm.jailer]);
        let meta = model::encode(&SnapshotMeta {
            kind,
            profile,
            vmm: Some(self.vmm.clone()),
            foreign: false,
            running,
            history,
            git_commit,
        })?;
        let (pin, stats, files) = blocking(move || {
            let mut new = NewSnapshot::new(parent.as_ref(), &files.memory, memory_bytes, &files.state);
            (new.implicit, new.blobs, new.meta) = (kind != SnapshotKind::Requested, blobs, meta);
            describe(&mut new);
            let (_, pin, stats) = draft.commit(new)?;
            Ok::<_, Error>((pin, stats, files))
        })
        .await?;
        // Only now, since until the commit nothing else says which pages changed. Pages left in it do no harm.
        if let Err(error) = self.vm.forget_changes(files.memory).await {
            tracing::warn!(?error, "could not empty a Diff file");
        }
        Ok((pin, stats))
    }

    pub async fn destroy(mut self) {
        self.disconnect().await;
        self.vm.destroy().await;
        // Aborting it could leave a write to the log in flight, in a folder that is about to be removed.
        finish(&mut self.console).await;
    }
}

async fn finish(console: &mut AbortOnDropHandle<()>) {
    if !console.is_finished() {
        let _ = tokio::time::timeout(CONSOLE_LIMIT, console).await;
    }
}
