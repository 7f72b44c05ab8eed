//! Tells the audit log and the event stream of each command's start and end.

use std::sync::Arc;

use sandtree_proto::v1::ERROR_REASON_PREFIX;
use sandtree_store::{SandboxId, Tenant};

use super::{Cause, Command, command::Phase};
use crate::{error::Reason, ops::Ops};

#[derive(Debug)]
pub struct Witness {
    pub ops: Arc<Ops>,
    pub tenant: Tenant,
    pub sandbox: SandboxId,
}

impl Witness {
    pub fn started(&self, subject: &str, command: &Command) {
        let id = command.id.to_string();
        self.ops.command_started(self.tenant.as_str(), self.sandbox.as_str(), subject, &id, &command.spec.argv);
    }

    /// For a command that has ended, was refused, or has lost its epoch.
    pub fn ended(&self, command: &Command) {
        let progress = command.progress();
        let result = match (&progress.phase, command.task.link.ended()) {
            (Phase::Ended(ending), _) => match ending.cause {
                Cause::Exited => format!("exit {}", ending.exit_code),
                Cause::TimedOut => "timed out".into(),
                Cause::Killed => "killed".into(),
                Cause::OutOfMemory => "out of memory".into(),
            },
            // Not the message, which the guest chooses.
            (Phase::Refused(error), _) => error.reason.as_str_name().trim_start_matches(ERROR_REASON_PREFIX).into(),
            (_, Some(why)) if why.reason == Reason::EpochEnded => "rolled back".into(),
            _ => "ended with its sandbox".into(),
        };
        let ending = progress.ending();
        let ok = ending.is_some_and(|ending| ending.cause == Cause::Exited && ending.exit_code == 0);
        let (id, took) = (command.id.to_string(), ending.map_or_else(|| command.ran(), |ending| ending.duration));
        self.ops.command_ended(self.tenant.as_str(), self.sandbox.as_str(), &id, ok, &result, took);
    }
}
