//! Runs steps in a sandbox, and keeps each result as a snapshot whose name says what it was made from.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandtree_client::{
    CreateOptions, ErrorReason, ExpiryAction, Sandbox, SnapshotOptions,
    proto::{self, STEP_LABEL, STEP_PREFIX},
};

use crate::{
    hash::hashed_name,
    image::{BuiltImage, ImageConfig, Rootfs},
    job::{Job, Progress},
    template,
};

/// Changes whenever the same step would give other files.
const VERSION: u32 = 2;
const CACHED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long a sandbox outlasts a builder that has died.
const IDLE: Duration = Duration::from_secs(600);
const WAIT_FOR_ROOM: Duration = Duration::from_secs(3600);

/// Changes with all that a template gives its sandboxes, and not with its name.
pub fn content_hash(template: proto::Template) -> String {
    let proto::Template { image_digests, snapshot, size, defaults, warm_script, start, .. } = template;
    hashed_name("template", &(image_digests, snapshot, size, defaults, warm_script, start))
}

pub struct StepRunner<'a> {
    job: &'a Job,
    pub files: Rootfs,
    /// Runs steps again even if they are cached.
    pub no_cache: bool,
    /// It has what `files` says.
    sandbox: Option<Sandbox>,
}

impl<'a> StepRunner<'a> {
    pub fn new(job: &'a Job, files: Rootfs) -> Self {
        Self { job, files, no_cache: job.spec.no_cache, sandbox: None }
    }

    fn size(&self) -> Option<proto::Size> {
        self.job.spec.template.as_ref().and_then(|template| template.size)
    }

    fn sandbox(&mut self) -> Result<Sandbox> {
        let job = self.job;
        if let Some(sandbox) = &self.sandbox
            && job.call_or_none(&[ErrorReason::SandboxNotFound], sandbox.info())?.is_some()
        {
            return Ok(sandbox.clone());
        }
        let options = match &self.files {
            Rootfs::Snapshot(id) => CreateOptions::snapshot(id),
            Rootfs::Template { name, .. } => {
                let proto::Size { cpus, memory_mib, disk_mib } = self.size().unwrap_or_default();
                CreateOptions::template(name).cpus(cpus).memory_mib(memory_mib).disk_mib(disk_mib)
            }
            Rootfs::Parts(_) => {
                let bare = BuiltImage {
                    files: self.files.clone(),
                    config: ImageConfig::default(),
                    description: "for builds".into(),
                };
                let template =
                    template::describe(bare, proto::Template { size: self.size(), ..Default::default() }, false)?;
                CreateOptions::template(job.call(job.client.put_template(template))?.name)
            }
        };
        let options =
            options.label(STEP_LABEL.0, STEP_LABEL.1).idle_time(IDLE, ExpiryAction::Delete).max_wait(WAIT_FOR_ROOM);
        let sandbox = job.call(job.client.create(options.network(job.spec.network.clone().unwrap_or_default())))?;
        self.sandbox = Some(sandbox.clone());
        // Or the steps would be cached as those of the template that it replaced.
        if let Rootfs::Template { name, content_hash: expected } = &self.files {
            let is_unchanged = content_hash(job.call(job.client.template(name))?) == *expected;
            ensure!(is_unchanged, "the template {name} was replaced during the build");
        }
        Ok(sandbox)
    }

    /// One whose files can be read.
    pub fn snapshot(&mut self) -> Result<String> {
        match &self.files {
            Rootfs::Snapshot(id) => Ok(id.clone()),
            _ => Ok(self.job.call(self.sandbox()?.info())?.snapshot_id),
        }
    }

    /// Has `work` change the files, unless it has been done to these very files with the same `inputs`.
    pub fn step(
        &mut self,
        title: String,
        inputs: &impl std::fmt::Debug,
        work: impl FnOnce(&Sandbox) -> Result<()>,
    ) -> Result<()> {
        let parent: &dyn std::fmt::Debug = match &self.files {
            Rootfs::Template { content_hash, .. } => content_hash,
            files => files,
        };
        let (job, name) = (self.job, hashed_name(STEP_PREFIX, &(VERSION, parent, self.size(), inputs)));
        let _lock = job.lock(&name)?;
        let is_first = job.steps.borrow_mut().insert(name.clone());
        match job.find(job.client.snapshot(&name))? {
            Some(old) if self.no_cache && is_first => drop(job.find(job.client.delete_snapshot(&old.id))?),
            Some(done) => {
                self.stop();
                self.files = Rootfs::Snapshot(done.id);
                return job.step(format!("{title} (cached)"));
            }
            None => {}
        }
        job.step(title)?;
        let sandbox = self.sandbox()?;
        work(&sandbox)?;
        self.files =
            Rootfs::Snapshot(job.call(sandbox.snapshot(SnapshotOptions::named(name).lifetime(CACHED_FOR)))?.id);
        Ok(())
    }

    /// The next step starts another sandbox.
    pub fn stop(&mut self) {
        if let Some(sandbox) = self.sandbox.take() {
            self.job.clean_up(sandbox.delete());
        }
    }
}

impl Drop for StepRunner<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}
