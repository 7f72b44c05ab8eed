//! A guest that has ended by itself: keeping its disk, and booting the sandbox on that disk again.
//!
//! Only a resume boots it. So every caller learns that the processes are gone, and a guest that keeps crashing causes
//! no loop.

use std::time::Duration;

use sandtree_backend::{BootDisk, CrashCause, InstanceId, InstanceRecord};
use sandtree_common::{Error, Reason, Result};
use sandtree_store::{Durability, NewSnapshot, Pin};

use super::{Reply, RollbackReport, Sandbox, SandboxActor};
use crate::{
    guest::{Origin, Scratch},
    model::{Crash, SandboxState, SnapshotKind, SnapshotMeta},
    observe::EventKind,
};

/// How long a resume waits for a guest that has stopped answering, before it ends the guest.
const LAST_PING: Duration = Duration::from_secs(2);

fn cause_name(cause: CrashCause) -> &'static str {
    if cause == CrashCause::Guest { "guest" } else { "host" }
}

fn with_cause(cause: CrashCause, error: Error) -> Error {
    Error { metadata: Some(("cause", cause_name(cause).into())), ..error }
}

impl SandboxActor {
    /// What a call that needs a running sandbox fails with.
    pub(super) fn refusal(&self) -> Error {
        let id = &self.sandbox.id;
        let Some((why, crash)) = self.meta.failure() else {
            return Error::new(Reason::WrongState, format!("sandbox {id} is not running"));
        };
        let advice = match crash.disk {
            Some(_) => "its processes are lost and its files are kept: resume it to boot on them, or roll it back",
            None if self.is_from_another_engine() => "resume it to boot on the files of its last snapshot",
            None => "its changes since its last snapshot are lost: resume it from that snapshot, or roll it back",
        };
        with_cause(crash.cause, Error::new(Reason::SandboxFailed, format!("sandbox {id} has failed: {why}; {advice}")))
    }

    pub(super) async fn guest_ended(&mut self) {
        if let Some(guest) = &mut self.guest {
            let (cause, error) = guest.diagnose().await;
            self.fail(cause, error.message).await;
        }
    }

    /// Ends the guest but keeps its disk, records the failure, and tells all who wait on the sandbox or watch it.
    pub(super) async fn fail(&mut self, cause: CrashCause, why: String) {
        let SandboxState::Running(InstanceRecord { id, .. }) = self.meta.state else { return };
        if let Some(guest) = self.guest.take() {
            guest.end(true).await;
        }
        self.release_surplus();
        self.commands.link.set_stalled(None);
        // After a power cut, a disk that was never flushed may be missing.
        let bytes = self.host.backend.open_disk(id).ok().and_then(|disk| Some(disk.metadata().ok()?.len()));
        let disk = (bytes == Some(self.meta.profile.size.disk_bytes())).then_some(id);
        self.fail_without_guest(cause, disk, why).await;
    }

    /// Whether only the files of its last snapshot can be used here.
    pub(super) fn is_from_another_engine(&self) -> bool {
        let saved = SnapshotMeta::of(&self.head).ok().and_then(|meta| meta.runtime);
        saved.is_some_and(|saved| saved.backend != self.host.backend.capabilities().runtime.backend)
    }

    /// `disk` is the instance that has left its files, if one has.
    pub(super) async fn fail_without_guest(&mut self, cause: CrashCause, disk: Option<InstanceId>, why: String) {
        (self.meta.state, self.meta.crash) = (SandboxState::Failed(why.clone()), Crash { cause, disk });
        // If this fails, the next daemon finds the guest gone and its disk there, and comes to the same state.
        if let Err(error) = self.save(self.meta.clone(), Durability::Synced).await {
            tracing::error!(sandbox = %self.sandbox.id, %error, "could not record a failure");
        }
        // First, so that a caller who gets the error finds the state that goes with it.
        self.publish();
        self.announce(format!("failed: {why}"), EventKind::SandboxFailed, cause_name(cause), &why);
        self.commands.end(self.refusal()).await;
    }

    /// A guest that has hung or powered off never ends by itself, and this is the only way back to its files.
    pub(super) async fn fail_if_hung(&mut self) {
        let link = self.commands.link.clone();
        if self.guest.is_some()
            && link.is_silent()
            && link.stalled().is_none()
            && tokio::time::timeout(self.host.scale(LAST_PING), link.ping()).await.is_err()
        {
            self.fail(CrashCause::Guest, "the guest stopped answering".into()).await;
        }
    }

    /// Gets the guest running again after `error` cut a snapshot or a rollback short. Returns what to tell the caller.
    pub(super) async fn recover_after(&mut self, error: Error) -> Error {
        let Some(guest) = &mut self.guest else { return error };
        // If the disk is still full, the next check stalls the sandbox again.
        self.commands.link.set_stalled(None);
        self.space.mark_changed();
        let Err(worse) = guest.recover().await else { return error };
        match guest.ends_soon().await {
            true => self.guest_ended().await,
            false => self.fail(CrashCause::Host, format!("{error}; then {worse}")).await,
        }
        self.refusal()
    }

    /// Starts a new epoch of a failed sandbox. If that fails, the disk is as the crash left it.
    pub(super) async fn resume_failed(&mut self) -> Result<Reply> {
        let recovered_from = self.meta.failure();
        let (from, how) = match self.snapshot_crashed_disk().await? {
            Some(booted) => (booted, "booted on its files, without its processes"),
            None => (self.head.clone(), "went back to its last snapshot"),
        };
        self.begin_epoch(&from, None, RollbackReport::default(), true).await?;
        let line = format!("{how}, starting epoch {}", self.meta.epoch);
        self.announce(line, EventKind::SandboxResumed, from.id().as_str(), how);
        Ok(Reply { recovered_from, ..self.reply() })
    }

    /// Boots a copy of the disk that a crash or another engine left, if there is one, and gives a snapshot of that.
    pub(super) async fn snapshot_crashed_disk(&mut self) -> Result<Option<Pin>> {
        let head = self.head.clone();
        let disk = match self.meta.crashed_disk() {
            Some(disk) => BootDisk::LeftBy(disk),
            None if self.is_from_another_engine() => BootDisk::Snapshot(&head),
            None => return Ok(None),
        };
        self.reserve_for(self.meta.profile.size).await?;
        let history = self.history_of_head()?.then(self.commands.started_after(self.meta.commands_counted).0);
        let Sandbox { id, tenant, .. } = &*self.sandbox;
        let (parent, described) =
            (self.head.clone(), (tenant.clone(), Some(id.clone()), self.meta.labels.clone(), true));
        let finish = async |scratch: &mut Scratch| {
            let describe =
                move |new: &mut NewSnapshot<'_>| (new.tenant, new.sandbox, new.labels, new.booted) = described;
            scratch.snapshot(Some(parent), SnapshotKind::Boot, history, describe).await
        };
        let booted = Scratch::run(&self.host, tenant, self.meta.profile.clone(), Origin::Boot(disk), finish).await;
        booted.map(Some).map_err(|error| {
            // A workload can destroy its own file system.
            let error =
                if error.reason == Reason::SandboxFailed { with_cause(self.meta.crash.cause, error) } else { error };
            error.context(format!("sandbox {id} did not boot on its files"))
        })
    }

    pub(super) async fn remove_crashed_disk(&self, disk: Option<InstanceId>) {
        if let Some((id, backend)) = disk.map(|id| (id, self.host.backend.clone())) {
            // It logs its own failure.
            let _ = tokio::task::spawn_blocking(move || backend.remove_disk(id)).await;
        }
    }
}
