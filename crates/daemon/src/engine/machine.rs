//! A VM with its agent's connection and its console, and the steps of a snapshot.

use std::{fs::File, sync::Arc, time::Duration};

use sandtree_store::{Draft, NewSnapshot, PackStats, Pin};
use sandtree_vm::{Pace, SnapshotFiles, Vm};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{Engine, Guest, console, jail::Jail, laps::Laps, turns::Turns, uids::Lease};
use crate::{
    commands,
    error::{Error, Reason, Result, blocking},
    guest::{
        Connection, Dialer, Greeting, Link, Task,
        wire::{self, Welcome},
    },
    history::History,
    model::{self, SnapshotKind, SnapshotMeta, VmRecord, Vmm},
};

/// The console ends with the VM, so this much is needed only if something else holds its FIFO open.
const CONSOLE_LIMIT: Duration = Duration::from_secs(5);
/// A dying process closes its sockets before it has ended.
const ENDING_LIMIT: Duration = Duration::from_secs(5);
/// Time for a new VM's first command, on a host whose one CPU the old VM's end would take from it.
const YIELD: Duration = Duration::from_millis(40);

#[derive(Debug)]
pub struct Machine {
    pub(super) vm: Vm,
    guest: Guest,
    vmm: Vmm,
    dialer: Arc<Dialer>,
    connection: Option<Connection>,
    console: AbortOnDropHandle<()>,
    lease: Lease,
    pace: Pace,
    turns: Arc<Turns>,
    leaving: TaskTracker,
}

/// A snapshot that is out of the VM, and not yet in the store.
pub struct Capture {
    pub draft: Draft,
    files: SnapshotFiles,
    git_commit: String,
    laps: Laps,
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
    pub(super) fn new(engine: &Engine, Jail { vm, vmm, lease, dialer }: Jail, guest: Guest) -> Result<Self> {
        let console = copy_console(&vm, &guest)?;
        let (pace, turns, leaving) = (engine.pace, engine.starts.clone(), engine.leaving.clone());
        Ok(Self { vm, guest, vmm, dialer, connection: None, console, lease, pace, turns, leaving })
    }

    /// Readies the machine for a warm pool. A command brings in the pages that the next one will need.
    pub(super) async fn stand_by(&mut self) -> Result<()> {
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

    /// Gives a machine of a warm pool to its guest.
    pub(super) async fn assign(&mut self, guest: Guest, limit: Duration) -> Result<Welcome> {
        self.vm.limit(guest.profile.size.limits())?;
        self.console = copy_console(&self.vm, &guest)?;
        self.guest = guest;
        self.greet(Greeting::New(self.guest.host_name.clone()), limit).await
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
        let mut laps = Laps::start();
        let git_commit = self.guest.link.freeze(folders).await;
        laps.lap("freeze and sync");
        // Firecracker and the clone would each flush the disk inside the pause.
        let disk = self.vm.open_disk()?;
        let disk = blocking(move || disk.sync_data().map(|()| disk)).await?;
        laps.lap("flush the disk");
        self.vm.pause().await?;
        // Only now: the agent must hold a connection in the snapshot, or no reset would make it ring.
        self.disconnect().await;
        laps.lap("pause");
        let files = self.vm.write_snapshot(false).await?;
        let all_memory = match verify {
            true => Some(self.vm.write_all_memory(self.guest.profile.size.limits()).await?),
            false => None,
        };
        laps.lap("write the Diff");
        // After the snapshot, which finishes the writes in flight, and before the guest can make more.
        let draft = blocking(move || draft.clone_disk(&disk).map(|()| draft)).await?;
        laps.lap("clone the disk");
        Ok(Capture { draft, files, git_commit, laps, all_memory })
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
        let Capture { draft, files, git_commit, mut laps, .. } = capture;
        laps.lap("resume");
        let profile = self.guest.profile.clone();
        let (memory_bytes, blobs) =
            (profile.size.memory_bytes(), vec![profile.image, self.vmm.firecracker, self.vmm.jailer]);
        let meta =
            SnapshotMeta { running, history, git_commit, ..SnapshotMeta::new(kind, profile, Some(self.vmm.clone())) };
        let meta = model::encode(&meta)?;
        let (pin, stats, files) = blocking(move || {
            let mut new = NewSnapshot::new(parent.as_ref(), &files.memory, memory_bytes, &files.state);
            (new.implicit, new.blobs, new.meta) = (kind != SnapshotKind::Requested, blobs, meta);
            describe(&mut new);
            let (_, pin, stats) = draft.commit(new)?;
            Ok::<_, Error>((pin, stats, files))
        })
        .await?;
        laps.lap("pack and commit");
        // Only now, since until the commit nothing else says which pages changed. Pages left in it do no harm.
        if let Err(error) = self.vm.forget_changes(files.memory).await {
            tracing::warn!(?error, "could not empty a Diff file");
        }
        laps.lap("empty the Diff");
        laps.finish("snapshot");
        Ok((pin, stats))
    }

    /// As [`Self::destroy`], in the background, for a VM that is frozen or that nobody has used.
    pub fn destroy_later(self) {
        self.leaving.clone().spawn(async move {
            if let Some(wait) = self.turns.until_quiet(self.pace.scale(YIELD)) {
                tokio::time::sleep(wait).await;
            }
            self.destroy().await;
        });
    }

    pub async fn destroy(mut self) {
        self.disconnect().await;
        self.vm.destroy().await;
        // Aborting it could leave a write to the log in flight, in a folder that is about to be removed.
        finish(&mut self.console).await;
    }
}

fn copy_console(vm: &Vm, guest: &Guest) -> Result<AbortOnDropHandle<()>> {
    Ok(AbortOnDropHandle::new(tokio::spawn(console::copy(vm.console()?, guest.console.clone()))))
}

async fn finish(console: &mut AbortOnDropHandle<()>) {
    if !console.is_finished() {
        let _ = tokio::time::timeout(CONSOLE_LIMIT, console).await;
    }
}
