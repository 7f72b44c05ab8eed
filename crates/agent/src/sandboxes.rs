//! A job's sandboxes and snapshots. All have its label, so that whatever happens they can be found and removed.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use futures::TryStreamExt;
use parking_lot::Mutex;
use sandtree_client::{
    Client, CommandOptions, CreateOptions, Error, ErrorReason, ExpiryAction, Fault, Files, Network, Sandbox,
    SandboxFilter, SnapshotFilter, SnapshotOptions,
};
use sandtree_service::tools;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use crate::{
    limits::{JOB_LIFETIME, PATCH_BYTES},
    patch,
};

pub const PROJECT: &str = "/home/user/project";
/// By number, since an image may have no name for it.
pub const USER: &str = "1000:1000";
const JOB_LABEL: &str = "sandtree.job";
const PURPOSE_LABEL: &str = "sandtree.purpose";
/// The purpose of a sandbox in which a model works.
pub const WORK: &str = "work";
const CAPACITY_WAIT: Duration = Duration::from_secs(5);

pub struct Sandboxes {
    pub client: Client,
    job: String,
    network: Network,
    /// Ends a sandbox that we can't, as when the job's token is revoked.
    lifetime: Duration,
    /// Calls that create something. They run to their end, or a clean-up could come before what they create.
    creating: TaskTracker,
    deleted_snapshots: Mutex<HashSet<String>>,
}

pub fn work_sandboxes(job: &str) -> SandboxFilter {
    SandboxFilter::default().label(JOB_LABEL, job).label(PURPOSE_LABEL, WORK)
}

pub fn files(sandbox: &Sandbox) -> Files {
    sandbox.files().user(USER)
}

/// As the plain user, in the project's folder.
pub fn in_project(command: CommandOptions) -> CommandOptions {
    command.user(USER).cwd(PROJECT).env("HOME", "/home/user")
}

/// For a command of ours. The inner error is what it said, if it failed.
pub async fn run(sandbox: &Sandbox, command: CommandOptions) -> Result<Result<String, String>, Error> {
    match sandbox.run(command).await {
        Ok(ran) if ran.success() => Ok(Ok(ran.stdout.text().into())),
        Ok(ran) => Ok(Err(tools::cut(&tools::describe_run(&ran), 2000))),
        Err(error) if is_guest_fault(&error) => Ok(Err(error.to_string())),
        Err(error) => Err(error),
    }
}

/// Whether the sandbox is down or hung.
pub fn is_crash(error: &Error) -> bool {
    matches!(error.reason(), ErrorReason::SandboxFailed | ErrorReason::GuestUnresponsive)
}

/// Whether the cause is in the sandbox, or in what a model asked of it.
pub fn is_guest_fault(error: &Error) -> bool {
    let is_malformed = matches!(error, Error::Invalid(_));
    let is_refused = matches!(
        error.reason(),
        ErrorReason::InvalidArgument | ErrorReason::LimitReached | ErrorReason::ContextNotFound
    );
    error.fault() == Fault::Workload || is_crash(error) || is_malformed || is_refused
}

/// Whether going on from the last step, a little later, may work.
pub fn is_outage(error: &anyhow::Error) -> bool {
    use ErrorReason::*;
    error.downcast_ref::<Error>().is_some_and(|error| {
        matches!(error, Error::Unreachable { .. })
            || matches!(
                error.reason(),
                ShuttingDown | HostFull | RateLimited | SandboxNotFound | EpochEnded | WrongState | CommandNotFound
            )
    })
}

fn ignore_not_found(result: Result<(), Error>) -> Result<()> {
    match result {
        Err(error) if !matches!(error.reason(), ErrorReason::SandboxNotFound | ErrorReason::SnapshotNotFound) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

impl Sandboxes {
    pub fn new(client: Client, job: &str, network: Network, lifetime: Duration) -> Self {
        Self {
            client,
            job: job.into(),
            network,
            lifetime,
            creating: TaskTracker::new(),
            deleted_snapshots: Mutex::default(),
        }
    }

    /// Waits while the host is full, or the tenant's quota is used up by sandboxes that can end.
    pub async fn create(&self, options: CreateOptions, purpose: &str) -> Result<Sandbox> {
        let options = options.label(JOB_LABEL, &self.job).label(PURPOSE_LABEL, purpose);
        let options =
            options.lifetime(self.lifetime, ExpiryAction::Delete).idle_time(Duration::ZERO, ExpiryAction::Delete);
        loop {
            let (client, options) = (self.client.clone(), options.clone().max_wait(CAPACITY_WAIT));
            match self.creating.spawn(async move { client.create(options).await }).await? {
                Err(error) if matches!(error.reason(), ErrorReason::HostFull | ErrorReason::LimitReached) => {
                    sleep(CAPACITY_WAIT / 5).await
                }
                Err(error) if error.reason() == ErrorReason::QuotaExceeded && self.any_can_end().await? => {
                    sleep(CAPACITY_WAIT / 2).await
                }
                created => return Ok(created?),
            }
        }
    }

    async fn any_can_end(&self) -> Result<bool> {
        Ok(!self.client.sandboxes(SandboxFilter::default()).await?.is_empty())
    }

    pub async fn restore(&self, snapshot: &str, purpose: &str) -> Result<Sandbox> {
        self.create(CreateOptions::snapshot(snapshot).network(self.network.clone()), purpose).await
    }

    pub async fn snapshot(&self, sandbox: &Sandbox) -> Result<String> {
        let (sandbox, options) = (sandbox.clone(), SnapshotOptions::default().lifetime(JOB_LIFETIME));
        Ok(self.creating.spawn(async move { sandbox.snapshot(options).await }).await??.id)
    }

    /// Without what running a project leaves in it. `from` is the project as it was given, which may have come
    /// without its repository, so each of its files counts as tracked.
    pub async fn patch_between(&self, from: &str, to: &str) -> Result<Vec<u8>, Error> {
        let mut patch = Vec::new();
        if from != to {
            let mut chunks = self.client.patch_tracking_all(from, to, Some(PROJECT)).await?;
            while let Some(chunk) = chunks.try_next().await? {
                patch.extend(chunk);
                if patch.len() > PATCH_BYTES {
                    patch = patch::without_caches(&patch, false);
                }
                if patch.len() > PATCH_BYTES {
                    let advice = "the patch is over 64 MiB; remove what was built";
                    return Err(Error::Invalid(advice.into()));
                }
            }
        }
        Ok(patch::without_caches(&patch, true))
    }

    pub async fn delete(&self, sandbox: &Sandbox) -> Result<()> {
        ignore_not_found(sandbox.delete().await)
    }

    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<()> {
        if !self.deleted_snapshots.lock().contains(snapshot) {
            ignore_not_found(self.client.delete_snapshot(snapshot).await)?;
            self.deleted_snapshots.lock().insert(snapshot.into());
        }
        Ok(())
    }

    /// Nothing of the job's may be running.
    pub async fn delete_sandboxes(&self) -> Result<()> {
        self.creating.close();
        self.creating.wait().await;
        for sandbox in self.client.sandboxes(SandboxFilter::default().label(JOB_LABEL, &self.job)).await? {
            self.delete(&self.client.sandbox(sandbox.id)).await?;
        }
        Ok(())
    }

    pub async fn delete_all(&self) -> Result<()> {
        self.delete_sandboxes().await?;
        for snapshot in self.client.snapshots(SnapshotFilter::default().label(JOB_LABEL, &self.job)).await? {
            self.delete_snapshot(&snapshot.id).await?;
        }
        Ok(())
    }
}
