//! Giving a sandbox a new VM: a rollback, or waking it.

use std::sync::Arc;

use sandtree_store::{Pin, SandboxChange};

use super::{Condition, Driver};
use crate::{
    commands::Commands,
    engine::{Guest, Started},
    error::{Error, Reason, Result},
    guest::Link,
    model::{self, SandboxMeta, SandboxState, SnapshotMeta},
};

impl Driver {
    /// Restores `from` and commits the row that names the new VM. A failure changes nothing.
    async fn replace_vm(
        &mut self,
        from: &Pin,
        epoch: u64,
        link: Arc<Link>,
        request: Option<String>,
    ) -> Result<Started> {
        let parts = &self.parts;
        let guest = Guest {
            host_name: parts.id.to_string(),
            profile: parts.meta.profile.clone(),
            link,
            console: parts.log.clone(),
        };
        let started = self.engine.restore(guest, from, false).await?;
        let meta = SandboxMeta { epoch, state: SandboxState::Running(started.machine.record()), ..parts.meta.clone() };
        let row = parts.row(&meta, from.id(), Some(from.id()));
        if let Err(error) = async { self.commit(SandboxChange::Update(row?), request).await }.await {
            started.machine.destroy().await;
            return Err(error);
        }
        (self.parts.meta, self.parts.head) = (meta, from.clone());
        Ok(started)
    }

    /// The epoch goes on, and with it every command and transfer.
    pub(super) async fn wake(&mut self) -> Result<()> {
        let (head, commands) = (self.parts.head.clone(), self.parts.commands.clone());
        let snapshot: SnapshotMeta = model::decode(&head.snapshot().meta)?;
        let Started { machine, welcome } = self.replace_vm(&head, commands.epoch, commands.link.clone(), None).await?;
        commands.reconcile(&snapshot.running, &welcome);
        self.enter(Condition::Running { machine, base: head.id().clone() }).await;
        self.publish();
        commands.note_running_times().await;
        self.parts.note("resumed").await;
        Ok(())
    }

    pub(super) async fn roll_back(&mut self, to: Pin, request: Option<String>) -> Result<()> {
        let id = self.parts.id.clone();
        let snapshot: SnapshotMeta = model::decode(&to.snapshot().meta)?;
        if to.snapshot().tree != self.parts.head.snapshot().tree {
            let message = format!("{} is not in the tree of {id}; create a sandbox from it instead", to.id());
            return Err(Error::invalid(message));
        }
        // The old VM stays until the new one has answered, so that a failure loses nothing.
        if let Condition::Running { machine, .. } = &mut self.parts.condition
            && let Err(error) = machine.freeze().await
        {
            return Err(self.run_on_after(error).await);
        }
        let (epoch, link) = (self.parts.meta.epoch + 1, Link::new(self.engine.pace));
        let Started { machine, welcome } = match self.replace_vm(&to, epoch, link.clone(), request).await {
            Ok(started) => started,
            Err(error) => return Err(self.run_on_after(error).await),
        };

        let message = format!("sandbox {id} was rolled back to {}, which ended epoch {}", to.id(), epoch - 1);
        self.parts.commands.end(Error::new(Reason::EpochEnded, message)).await;
        self.parts.commands = Commands::open(self.engine.logs.join(id.as_str()), epoch, link, false).await;
        self.parts.commands.reconcile(&snapshot.running, &welcome);
        self.publish();
        self.enter(Condition::Running { machine, base: to.id().clone() }).await;
        self.parts.note(format!("rolled back to {}, starting epoch {epoch}", to.id())).await;
        Ok(())
    }
}
