//! Runs a step's command.

use std::time::Duration;

use anyhow::{Result, bail};
use sandtree_client::{
    AuditFilter, AuditKind, AuditOutcome, CommandOptions, ErrorReason, Event, Sandbox,
    proto::{self, EndReason},
};

use crate::job::Job;

const OUTPUT_TAIL_BYTES: usize = 500;

#[derive(Debug, thiserror::Error)]
#[error("exit code {exit_code}, after {output_tail:?}{hint}")]
pub struct CommandFailed {
    pub exit_code: i32,
    pub output_tail: String,
    pub hint: &'static str,
}

/// What becomes of the processes that are running when the command has ended.
#[derive(PartialEq)]
pub enum LeftoverProcesses {
    Kill,
    Keep,
}

/// Runs a command to its end, and shows its output.
///
/// With no `network` it must not try to connect: many a script carries on after a failed download, and then its files
/// differ from those under Docker. A network of none says that the command is meant to do without.
pub fn run(
    job: &Job,
    sandbox: &Sandbox,
    command: CommandOptions,
    network: &Option<proto::NetworkPolicy>,
    leftovers: LeftoverProcesses,
) -> Result<()> {
    let [policy, usual] = [network, &job.spec.network].map(|policy| policy.clone().unwrap_or_default());
    if policy != usual {
        job.call(sandbox.set_network(policy.clone()))?;
    }
    let refusal = || if network.is_none() { last_refusal(job, sandbox) } else { Ok(None) };
    let earlier = refusal()?;
    let (_, mut events) = job.call(sandbox.stream(command.timeout(Duration::ZERO).lossless()))?;
    let (mut tail, mut result) = (Vec::new(), proto::CommandResult::default());
    while let Some(event) = job.call(events.next())? {
        match event {
            Event::Stdout(output) | Event::Stderr(output) => {
                tail.extend_from_slice(&output.data);
                tail.drain(..tail.len().saturating_sub(OUTPUT_TAIL_BYTES));
                job.output(output.data)?;
            }
            Event::Ended(command) => result = command.result.unwrap_or_default(),
            _ => {}
        }
    }
    if (result.reason(), result.exit_code) != (EndReason::Exited, 0) {
        let hint = match (result.reason(), policy.mode()) {
            (EndReason::OutOfMemory, _) => "; it ran out of memory",
            (_, proto::NetworkMode::None | proto::NetworkMode::Unspecified) => "; the build was given no network",
            _ => "",
        };
        bail!(CommandFailed {
            exit_code: result.exit_code,
            output_tail: String::from_utf8_lossy(&tail).trim().into(),
            hint
        });
    }
    if let Some(refused) = refusal()?.filter(|refused| Some(refused) != earlier.as_ref()) {
        bail!(
            "it tried to reach {}, and the build was given no network; give it one, or write `RUN --network=none` if \
             the step needs none",
            refused.target
        );
    }
    if leftovers == LeftoverProcesses::Kill {
        let kill_all = CommandOptions::shell("kill -KILL -1").user("0").cwd("/");
        job.call_or_none(&[ErrorReason::ProgramNotFound], sandbox.run(kill_all))?;
    }
    if policy != usual {
        job.call(sandbox.set_network(usual))?;
    }
    Ok(())
}

fn last_refusal(job: &Job, sandbox: &Sandbox) -> Result<Option<proto::AuditEntry>> {
    let filter = AuditFilter::default().sandbox(sandbox.id()).kind(AuditKind::Connection);
    Ok(job.call(job.client.audit(filter.outcome(AuditOutcome::Refused).newest_first().limit(1)))?.pop())
}
