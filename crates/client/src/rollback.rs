//! Going back.

use crate::{
    Result, Sandbox,
    connection::{call, request_id},
    error::required,
    proto,
};

/// What a rollback or an undo did, and what it couldn't take back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RolledBack {
    /// As it is now.
    pub sandbox: proto::Sandbox,
    /// The outside connections that carried the sandbox's data since the snapshot. The guest chose the hosts.
    pub side_effects: proto::SideEffects,
    /// From [`Sandbox::rollback_keeping`] and [`Sandbox::undo`]: the state that was left.
    pub kept: Option<proto::Snapshot>,
    /// From [`Sandbox::undo`], oldest first.
    pub undone_commands: Vec<String>,
}

impl RolledBack {
    fn new(sandbox: Option<proto::Sandbox>, side_effects: Option<proto::SideEffects>) -> Result<Self> {
        let side_effects = side_effects.unwrap_or_default();
        Ok(Self { sandbox: required(sandbox)?, side_effects, kept: None, undone_commands: Vec::new() })
    }
}

impl Sandbox {
    /// Goes back to a snapshot, by id or name. Calls in flight end with [`crate::ErrorReason::EpochEnded`].
    pub async fn rollback(&self, snapshot: &str) -> Result<RolledBack> {
        self.send_rollback(snapshot, false, "").await
    }

    /// As [`rollback`](Self::rollback), but first takes a snapshot of the state that it leaves.
    pub async fn rollback_keeping(&self, snapshot: &str, name: Option<&str>) -> Result<RolledBack> {
        self.send_rollback(snapshot, true, name.unwrap_or_default()).await
    }

    async fn send_rollback(&self, snapshot: &str, keep: bool, name: &str) -> Result<RolledBack> {
        let request = proto::RollbackSandboxRequest {
            request_id: request_id(),
            sandbox_id: self.id().into(),
            snapshot: snapshot.into(),
            keep,
            keep_name: name.into(),
        };
        let response = call!(self.connection, Idempotent, sandboxes.rollback_sandbox(request)).await?;
        Ok(RolledBack { kept: response.kept, ..RolledBack::new(response.sandbox, response.side_effects)? })
    }

    /// Rolls back to before the last command. That needs a checkpoint policy, or a snapshot taken just before it.
    /// It first takes a snapshot of the state that it leaves.
    pub async fn undo(&self) -> Result<RolledBack> {
        let request = proto::UndoCommandRequest { request_id: request_id(), sandbox_id: self.id().into() };
        let response = call!(self.connection, Idempotent, sandboxes.undo_command(request)).await?;
        let (undone_commands, kept) = (response.undone_commands, response.kept);
        Ok(RolledBack { undone_commands, kept, ..RolledBack::new(response.sandbox, response.side_effects)? })
    }
}
