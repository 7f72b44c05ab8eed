//! Starting commands, and finding them again.

use std::sync::Arc;

use bytes::Bytes;
use sandtree_common::{Error, Reason, Result};
use sandtree_guest_client::commands::{Command, CommandId, CommandSpec, Follow, Reader};

use super::{RequestContext, SandboxHandle, context::checked_request_id};
use crate::{
    model::{CheckpointMode, SnapshotKind},
    sandbox::{Request, SnapshotOptions},
};

/// A command of a sandbox that its caller may reach.
#[derive(Debug)]
pub struct CommandHandle {
    pub sandbox: SandboxHandle,
    pub command: Arc<Command>,
}

impl CommandHandle {
    /// For a viewer, without credentials.
    pub fn spec(&self) -> CommandSpec {
        let mut spec = (*self.command.spec()).clone();
        if self.sandbox.is_viewer {
            spec.redact();
        }
        spec
    }

    /// For a call that needs the command's guest unless it has ended.
    pub async fn live(self) -> Result<Self> {
        if !self.command.has_ended() {
            if self.sandbox.sandbox.view().is_paused() {
                self.sandbox.woken().await?;
            }
            self.sandbox.awake(self.command.wait_until_started()).await?;
        }
        Ok(self)
    }

    /// Waits until its offset of input is known. After a restart, only the guest knows it.
    pub async fn with_input_offset(self) -> Result<Self> {
        if self.command.short_spec().open_stdin && !self.sandbox.sandbox.view().is_paused() {
            self.sandbox.awake(self.command.wait_until_started()).await?;
        }
        Ok(self)
    }

    /// A viewer can't hold a command back.
    pub fn read(&self, offsets: [u64; 2], follow: Follow) -> Result<Reader> {
        let follow = if follow == Follow::Lossless && self.sandbox.is_viewer { Follow::Yes } else { follow };
        Reader::new(self.command.clone(), offsets, follow)
    }
}

impl RequestContext {
    /// Also returns a reader that was in place before the command could print.
    pub async fn start_command(
        &self,
        request_id: &str,
        handle: SandboxHandle,
        spec: CommandSpec,
        stdin: Bytes,
        follow: Follow,
    ) -> Result<(CommandHandle, Reader)> {
        let id = CommandId::for_request(handle.id().as_str(), checked_request_id(request_id)?);
        self.audit.target(id.to_string());
        let mut view = handle.woken().await?;
        let is_new = !view.commands.knows(id);
        if view.meta.checkpoints.mode == CheckpointMode::BeforeCommand && is_new {
            view.commands.link.check()?;
            let checkpoint =
                handle.sandbox.request(Request::Snapshot(SnapshotOptions::new(SnapshotKind::Automatic))).await;
            view = checkpoint.map_err(|error| error.context("the checkpoint before the command failed"))?.view;
        }
        let (env, read) = (view.meta.profile.defaults.env.clone(), |command| Reader::new(command, [0, 0], follow));
        let reader = view.commands.start(&self.caller.subject, id, spec, env, stdin, read)?;
        let started = handle.awake(reader.command.wait_until_started()).await;
        // Or it would run once the guest can. Clients repeat a call that a stopping daemon has refused.
        if is_new && started.as_ref().is_err_and(|error| error.reason != Reason::ShuttingDown) {
            reader.command.cancel_start();
        }
        started.map(|()| (CommandHandle { sandbox: handle, command: reader.command.clone() }, reader))
    }

    /// By id or by a service's name. The epoch 0 is the present one.
    pub fn command(&self, sandbox: &str, epoch: u64, name: &str) -> Result<CommandHandle> {
        let handle = self.using(sandbox)?;
        self.audit.target(name);
        let commands = handle.sandbox.view().commands;
        if epoch != 0 && epoch != commands.epoch {
            let reason = if epoch < commands.epoch { Reason::EpochEnded } else { Reason::CommandNotFound };
            let message = format!("sandbox {} is in epoch {}, not {epoch}", handle.id(), commands.epoch);
            return Err(Error::new(reason, message));
        }
        Ok(CommandHandle { command: commands.find(name)?, sandbox: handle })
    }

    /// Oldest first.
    pub fn commands(&self, sandbox: &str) -> Result<impl Iterator<Item = CommandHandle> + use<>> {
        let handle = self.using(sandbox)?;
        let all = handle.sandbox.view().commands.all();
        let sandbox = move || SandboxHandle::new(handle.sandbox.clone(), handle.is_viewer);
        Ok(all.into_iter().map(move |command| CommandHandle { sandbox: sandbox(), command }))
    }
}
