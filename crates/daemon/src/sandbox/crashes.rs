//! A VM that has ended by itself: keeping its disk, and booting the sandbox on that disk again.
//!
//! Only a resume boots it. So every caller learns that the processes are gone, and a guest that keeps crashing causes
//! no loop.

use std::time::Duration;

use sandtree_store::{Pin, SandboxId};
use sandtree_vm::Ending;

use super::{Condition, Driver, Outcome, Receipt};
use crate::{
    engine::{Origin, Past},
    error::{Error, Reason, Result},
    guest::Link,
    model::{Crash, CrashCause, SandboxState, SnapshotKind},
    ops::EventKind,
};

/// How long a resume waits for a guest that has stopped answering, before it ends the VM.
const LAST_PING: Duration = Duration::from_secs(2);

/// Why a sandbox has failed, and what is left of it.
#[derive(Debug, Clone)]
pub struct Failure {
    pub why: String,
    pub crash: Crash,
}

impl Failure {
    /// What a call that needs the sandbox fails with.
    pub(super) fn error(&self, id: &SandboxId) -> Error {
        let advice = match self.crash.disk {
            Some(_) => "its processes are lost and its files are kept: resume it to boot on them, or roll it back",
            None => "its changes since its last snapshot are lost: resume it from that snapshot, or roll it back",
        };
        self.blame(Error::new(Reason::SandboxFailed, format!("sandbox {id} has failed: {}; {advice}", self.why)))
    }

    fn blame(&self, error: Error) -> Error {
        Error { metadata: Some(("cause", self.crash.cause.name().into())), ..error }
    }
}

impl CrashCause {
    fn name(self) -> &'static str {
        match self {
            Self::Guest => "guest",
            Self::Host => "host",
        }
    }
}

impl Driver {
    pub(super) async fn vm_ended(&mut self, ending: Ending) {
        if let Condition::Running { machine, .. } = &mut self.parts.condition {
            let (cause, why) = machine.diagnose(ending).await;
            self.fail(cause, why).await;
        }
    }

    /// Ends the running VM, and keeps its disk.
    pub(super) async fn fail(&mut self, cause: CrashCause, why: String) {
        let Condition::Running { machine, .. } = &mut self.parts.condition else { return };
        machine.keep_disk();
        let crash = Crash { cause, disk: Some(machine.record().id) };
        self.enter(Condition::Failed(Failure { why, crash })).await;
        self.report_failure().await;
    }

    /// Records a new failure, and tells all who wait on the sandbox or watch it.
    pub(super) async fn report_failure(&mut self) {
        let Condition::Failed(failure) = &self.parts.condition else { return };
        let Failure { why, crash } = failure.clone();
        self.parts.commands.link.set_stalled(None);
        (self.parts.meta.state, self.parts.meta.crash) = (SandboxState::Failed(why.clone()), crash);
        // If this fails, the next daemon finds the VM gone and its disk there, and comes to the same state.
        if let Err(error) = self.save(self.parts.meta.clone(), true).await {
            tracing::error!(sandbox = %self.parts.id, %error, "could not record a failure");
        }
        self.parts.note(format!("failed: {why}"));
        // First, so that a caller who gets the error finds the state that goes with it.
        self.publish();
        self.engine.ops.event(self.parts.event(EventKind::SandboxFailed).target(crash.cause.name()).detail(&why));
        self.parts.commands.end(self.refusal()).await;
    }

    /// A guest that has hung or powered off never ends its VM, and this is the only way back to its files.
    pub(super) async fn fail_if_hung(&mut self) {
        let link = self.parts.commands.link.clone();
        if self.is_running()
            && link.is_silent()
            && link.stalled().is_none()
            && tokio::time::timeout(self.engine.pace.scale(LAST_PING), link.ping()).await.is_err()
        {
            self.fail(CrashCause::Guest, "the guest stopped answering".into()).await;
        }
    }

    /// Starts a new epoch of a failed sandbox. If that fails, the disk is as the crash left it.
    pub(super) async fn revive(&mut self) -> Result<Outcome> {
        let Condition::Failed(failure) = &self.parts.condition else { return Ok(self.outcome()) };
        let failure = failure.clone();
        let (from, how) = match self.snapshot_kept_disk().await? {
            Some(booted) => (booted, "booted on its files, without its processes"),
            None => (self.parts.head.clone(), "went back to its last snapshot"),
        };
        self.begin_epoch(&from, None, Receipt::default(), true).await?;
        self.parts.note(format!("{how}, starting epoch {}", self.parts.meta.epoch));
        self.engine.ops.event(self.parts.event(EventKind::SandboxResumed).target(from.id().as_str()).detail(how));
        Ok(Outcome { recovered_from: Some(failure), ..self.outcome() })
    }

    /// Boots a copy of the disk that a crash left, if there is one, and gives a snapshot of that.
    pub(super) async fn snapshot_kept_disk(&mut self) -> Result<Option<Pin>> {
        let Condition::Failed(failure) = &self.parts.condition else { return Ok(None) };
        let (failure, Some(vm)) = (failure.clone(), failure.crash.disk) else { return Ok(None) };
        self.hold_enough_for(self.parts.meta.profile.size).await?;
        self.engine.check_room().await?;
        let (engine, parts) = (&self.engine, &self.parts);
        let (recent, _) = parts.commands.started_after(parts.meta.commands_counted);
        let past = Past { history: self.history_of_head()?.then(recent), ..Past::default() };
        let booted = engine.scratch(parts.meta.profile.clone(), Link::new(engine.pace), Origin::KeptDisk(vm)).await;
        let mut scratch = booted.map_err(|error| {
            // A workload can destroy its own file system.
            let error = if error.reason == Reason::SandboxFailed { failure.blame(error) } else { error };
            error.context(format!("sandbox {} did not boot on its files", parts.id))
        })?;
        let (tenant, sandbox, labels) = (parts.tenant.clone(), Some(parts.id.clone()), parts.meta.labels.clone());
        let snapshot = async {
            let capture = scratch.machine.capture(engine.begin_snapshot().await?, None, false).await?;
            let committed =
                scratch.machine.commit(capture, Some(parts.head.clone()), SnapshotKind::Boot, past, |new| {
                    (new.tenant, new.sandbox, new.labels, new.booted) = (tenant, sandbox, labels, true);
                });
            Ok(Some(committed.await?.0))
        };
        let snapshot = snapshot.await;
        scratch.destroy(engine, Error::internal("the boot is over")).await;
        snapshot
    }
}
