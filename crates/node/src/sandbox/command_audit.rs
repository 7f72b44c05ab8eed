//! Tells the audit log and the event stream of each command's start and end, and charges its output.

use std::sync::Arc;

use parking_lot::Mutex;
use sandtree_common::{Reason, limits};
use sandtree_guest_client::commands::{Cause, Command, CommandOwner, Phase};
use sandtree_store::{SandboxId, Tenant};

use crate::{
    observe::Observer,
    quota::{Quotas, Reservation},
};

#[derive(Debug)]
pub struct CommandAudit {
    pub observer: Arc<Observer>,
    pub tenant: Tenant,
    pub sandbox: SandboxId,
    pub quotas: Arc<Quotas>,
    pub output: Mutex<Reservation>,
}

impl CommandOwner for CommandAudit {
    fn started(&self, subject: &str, command: &Command) {
        let id = command.id.to_string();
        self.observer.command_started(self.tenant.as_str(), self.sandbox.as_str(), subject, &id, &command.spec().argv);
    }

    fn ended(&self, command: &Command) {
        let progress = command.progress();
        let result = match (&progress.phase, command.task.link.ended()) {
            (Phase::Ended(ending), _) => match ending.cause {
                Cause::Exited => format!("exit {}", ending.exit_code),
                Cause::TimedOut => "timed out".into(),
                Cause::Killed => "killed".into(),
                Cause::OutOfMemory => "out of memory".into(),
            },
            // Not the message, which the guest chooses.
            (Phase::Refused(error), _) => error.reason_name().into(),
            (_, Some(why)) if why.reason == Reason::EpochEnded => "rolled back".into(),
            _ => "ended with its sandbox".into(),
        };
        let ending = progress.ending();
        let ok = ending.is_some_and(|ending| ending.cause == Cause::Exited && ending.exit_code == 0);
        let (id, took) = (command.id.to_string(), ending.map_or_else(|| command.ran(), |ending| ending.duration));
        self.observer.command_ended(self.tenant.as_str(), self.sandbox.as_str(), &id, ok, &result, took);
    }

    fn charge_output(&self, before: u64, after: u64) {
        let mut output = self.output.lock();
        let bytes = output.amount() + after - before;

        // The accounts refuse no output: `output_is_full` bounds it.
        let _ = output.resize(bytes);
    }

    fn output_is_full(&self) -> bool {
        let bytes = self.output.lock().amount();
        bytes >= limits::SANDBOX_OUTPUT_BYTES
            || bytes >= limits::OVER_QUOTA_OUTPUT_BYTES && self.quotas.accounts().storage_left(&self.tenant).is_err()
    }
}
