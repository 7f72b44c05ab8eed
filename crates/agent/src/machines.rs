//! A job's sandboxes and snapshots. All bear its label, so that whatever happens they can be found and removed.

use std::time::Duration;

use anyhow::Result;
use sandtree_client::{
    Client, CommandOptions, CreateOptions, Error, ErrorReason, ExpiryAction, Fault, Files, Network, Sandbox,
    SandboxFilter, SnapshotFilter, SnapshotOptions,
};
use sandtree_service::tools;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use crate::limits::JOB_LIFETIME;

pub const PROJECT: &str = "/home/user/project";
/// By number, since an image may have no name for it.
pub const USER: &str = "1000:1000";
const JOB_LABEL: &str = "sandtree.job";
const PURPOSE_LABEL: &str = "sandtree.purpose";
/// The purpose of a sandbox in which a model works.
pub const WORK: &str = "work";
const ROOM_WAIT: Duration = Duration::from_secs(5);

pub struct Machines {
    pub client: Client,
    job: String,
    network: Network,
    /// Ends a sandbox that we can't, as when the job's token is revoked.
    lifetime: Duration,
    /// Calls that make something. They run to their end, or a sweep could come before what they make.
    making: TaskTracker,
}

pub fn at_work(job: &str) -> SandboxFilter {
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
        Err(error) if is_the_guests(&error) => Ok(Err(error.to_string())),
        Err(error) => Err(error),
    }
}

pub fn is_wreck(error: &Error) -> bool {
    matches!(error.reason(), ErrorReason::SandboxFailed | ErrorReason::GuestUnresponsive)
}

/// Whether the cause is in the sandbox, or in what a model asked of it.
pub fn is_the_guests(error: &Error) -> bool {
    let is_malformed = matches!(error, Error::Invalid(_));
    let is_refused = matches!(
        error.reason(),
        ErrorReason::InvalidArgument | ErrorReason::LimitReached | ErrorReason::ContextNotFound
    );
    error.fault() == Fault::Workload || is_wreck(error) || is_malformed || is_refused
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

fn done_unless_failed(result: Result<(), Error>) -> Result<()> {
    match result {
        Err(error) if !matches!(error.reason(), ErrorReason::SandboxNotFound | ErrorReason::SnapshotNotFound) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

impl Machines {
    pub fn new(client: Client, job: &str, network: Network, lifetime: Duration) -> Self {
        Self { client, job: job.into(), network, lifetime, making: TaskTracker::new() }
    }

    /// Waits while the host is full, or the tenant's quota is used up by sandboxes that can end.
    pub async fn create(&self, options: CreateOptions, purpose: &str) -> Result<Sandbox> {
        let options = options.label(JOB_LABEL, &self.job).label(PURPOSE_LABEL, purpose);
        let options =
            options.lifetime(self.lifetime, ExpiryAction::Delete).idle_time(Duration::ZERO, ExpiryAction::Delete);
        loop {
            let (client, options) = (self.client.clone(), options.clone().max_wait(ROOM_WAIT));
            match self.making.spawn(async move { client.create(options).await }).await? {
                Err(error) if matches!(error.reason(), ErrorReason::HostFull | ErrorReason::LimitReached) => {
                    sleep(ROOM_WAIT / 5).await
                }
                Err(error) if error.reason() == ErrorReason::QuotaExceeded && self.any_can_end().await? => {
                    sleep(ROOM_WAIT / 2).await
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
        Ok(self.making.spawn(async move { sandbox.snapshot(options).await }).await??.id)
    }

    pub async fn remove(&self, sandbox: &Sandbox) -> Result<()> {
        done_unless_failed(sandbox.delete().await)
    }

    pub async fn forget(&self, snapshot: &str) -> Result<()> {
        done_unless_failed(self.client.delete_snapshot(snapshot).await)
    }

    /// Nothing of the job's may be running.
    pub async fn remove_sandboxes(&self) -> Result<()> {
        self.making.close();
        self.making.wait().await;
        for sandbox in self.client.sandboxes(SandboxFilter::default().label(JOB_LABEL, &self.job)).await? {
            self.remove(&self.client.sandbox(sandbox.id)).await?;
        }
        Ok(())
    }

    pub async fn remove_all(&self) -> Result<()> {
        self.remove_sandboxes().await?;
        for snapshot in self.client.snapshots(SnapshotFilter::default().label(JOB_LABEL, &self.job)).await? {
            self.forget(&snapshot.id).await?;
        }
        Ok(())
    }
}
