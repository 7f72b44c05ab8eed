//! Takes a stage's steps in a sandbox, and keeps each result as a snapshot whose name says what it was made from.

use std::time::Duration;

use anyhow::{Result, bail};
use sandtree_client::{
    AuditFilter, AuditKind, AuditOutcome, CommandOptions, CreateOptions, ErrorReason, Event, ExpiryAction, Sandbox,
    SnapshotOptions,
    proto::{self, EndReason, STEP_LABEL, STEP_PREFIX},
};

use crate::{
    job::{Job, Watcher},
    oci::Config,
    template::{self, Built, Files, name_for},
};

/// Changes whenever the same step would give other files.
const VERSION: u32 = 2;
const CACHED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long a sandbox outlasts a builder that has died.
const IDLE: Duration = Duration::from_secs(600);
const WAIT_FOR_ROOM: Duration = Duration::from_secs(3600);
const SAID_BYTES: usize = 500;

pub struct Machine<'a> {
    job: &'a Job,
    pub files: Files,
    /// It is where `files` says.
    sandbox: Option<Sandbox>,
}

impl<'a> Machine<'a> {
    pub fn new(job: &'a Job, files: Files) -> Self {
        Self { job, files, sandbox: None }
    }

    fn size(&self) -> Option<proto::Size> {
        self.job.spec.template.as_ref().and_then(|template| template.size)
    }

    pub fn sandbox(&mut self) -> Result<Sandbox> {
        let job = self.job;
        if let Some(sandbox) = &self.sandbox
            && job.unless(&[ErrorReason::SandboxNotFound], sandbox.info())?.is_some()
        {
            return Ok(sandbox.clone());
        }
        let options = match &self.files {
            Files::Snapshot(id) => CreateOptions::snapshot(id),
            Files::Parts(_) => {
                let bare =
                    Built { files: self.files.clone(), config: Config::default(), description: "for builds".into() };
                let template =
                    template::describe(bare, proto::Template { size: self.size(), ..Default::default() }, false)?;
                CreateOptions::template(job.call(job.client.put_template(template))?.name)
            }
        };
        let options =
            options.label(STEP_LABEL.0, STEP_LABEL.1).idle_time(IDLE, ExpiryAction::Delete).max_wait(WAIT_FOR_ROOM);
        let sandbox = job.call(job.client.create(options.network(job.spec.network.clone().unwrap_or_default())))?;
        Ok(self.sandbox.insert(sandbox).clone())
    }

    /// One whose files can be read.
    pub fn snapshot(&mut self) -> Result<String> {
        match &self.files {
            Files::Snapshot(id) => Ok(id.clone()),
            Files::Parts(_) => Ok(self.job.call(self.sandbox()?.info())?.snapshot_id),
        }
    }

    /// Has `work` change the files, unless it has been done to these very files with the same `inputs`.
    pub fn step(
        &mut self,
        title: String,
        inputs: &impl std::fmt::Debug,
        work: impl FnOnce(&Sandbox) -> Result<()>,
    ) -> Result<()> {
        let (job, name) = (self.job, name_for(STEP_PREFIX, &(VERSION, &self.files, self.size(), inputs)));
        let _turn = job.lock(&name)?;
        let is_first = job.steps.borrow_mut().insert(name.clone());
        match job.find(job.client.snapshot(&name))? {
            Some(old) if job.spec.no_cache && is_first => drop(job.find(job.client.delete_snapshot(&old.id))?),
            Some(done) => {
                self.stop();
                self.files = Files::Snapshot(done.id);
                return job.step(format!("{title} (cached)"));
            }
            None => {}
        }
        job.step(title)?;
        let sandbox = self.sandbox()?;
        work(&sandbox)?;
        self.files = Files::Snapshot(job.call(sandbox.snapshot(SnapshotOptions::named(name).lifetime(CACHED_FOR)))?.id);
        Ok(())
    }

    /// The next step starts another sandbox.
    pub fn stop(&mut self) {
        if let Some(sandbox) = self.sandbox.take() {
            self.job.clean_up(sandbox.delete());
        }
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Runs a command to its end, shows its output, and ends whatever it leaves running.
///
/// With no `network` it must not try to connect: many a script carries on after a failed download, and then its files
/// differ from those under Docker. A network of none says that the command is meant to do without.
pub fn run(
    job: &Job,
    sandbox: &Sandbox,
    command: CommandOptions,
    network: &Option<proto::NetworkPolicy>,
) -> Result<()> {
    let [policy, usual] = [network, &job.spec.network].map(|policy| policy.clone().unwrap_or_default());
    if policy != usual {
        job.call(sandbox.set_network(policy.clone()))?;
    }
    let refusal = || if network.is_none() { last_refusal(job, sandbox) } else { Ok(None) };
    let earlier = refusal()?;
    let (_, mut events) = job.call(sandbox.stream(command.timeout(Duration::ZERO).lossless()))?;
    let (mut said, mut result) = (Vec::new(), proto::CommandResult::default());
    while let Some(event) = job.call(events.next())? {
        match event {
            Event::Stdout(output) | Event::Stderr(output) => {
                said.extend_from_slice(&output.data);
                said.drain(..said.len().saturating_sub(SAID_BYTES));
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
        bail!("exit code {}, after {:?}{hint}", result.exit_code, String::from_utf8_lossy(&said).trim());
    }
    if let Some(refused) = refusal()?.filter(|refused| Some(refused) != earlier.as_ref()) {
        bail!(
            "it tried to reach {}, and the build was given no network; give it one, or write `RUN --network=none` if \
             the step needs none",
            refused.target
        );
    }
    let end_all = CommandOptions::shell("kill -KILL -1").user("0").cwd("/");
    job.unless(&[ErrorReason::ProgramNotFound], sandbox.run(end_all))?;
    if policy != usual {
        job.call(sandbox.set_network(usual))?;
    }
    Ok(())
}

fn last_refusal(job: &Job, sandbox: &Sandbox) -> Result<Option<proto::AuditEntry>> {
    let filter = AuditFilter::default().sandbox(sandbox.id()).kind(AuditKind::Connection);
    Ok(job.call(job.client.audit(filter.outcome(AuditOutcome::Refused).newest_first().limit(1)))?.pop())
}
