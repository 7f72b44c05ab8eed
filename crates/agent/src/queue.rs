//! Takes jobs, and runs some at a time. What is stored and has not ended is the queue, so a restart loses none.

use std::{collections::HashMap, convert::Infallible, fs, io::ErrorKind, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::http::StatusCode;
use futures::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use sandtree_client::{Client, Role, TokenOptions};
use sandtree_service::{caller::Caller, failure::Failure, tenants::Deletions};
use tempfile::{NamedTempFile, TempPath};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    events::Event,
    job::Job,
    job_files::ARCHIVE,
    limits::{JOB_LIFETIME, OPEN_JOBS},
    model::{Models, Spent},
    outcome::Outcome,
    quota::{QuotaExceeded, TenantQuota},
    settings::Settings,
    spec::Spec,
    store::{self, Field, Record, Store, Token},
};

const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(600);
const PRUNE_EVERY: Duration = Duration::from_secs(3600);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// With whose rights a job runs.
pub enum Owner<'a> {
    /// Those of the agent's own client. Such a job keeps its snapshots if it is interrupted, and can be resumed.
    Agent,
    /// Those of a token that is made with this caller's.
    Caller(&'a Caller),
}

pub struct Agent {
    pub(crate) daemon: Client,
    pub(crate) store: Store,
    models: Arc<Models>,
    folder: PathBuf,
    at_once: usize,
    keep_seconds: i64,
    wants_zip: bool,
    /// None are ever reported for the command line's jobs.
    pub(crate) deletions: Deletions,
    /// By the job's number, with its tenant.
    running: Mutex<HashMap<i64, (String, CancellationToken)>>,
    /// Wakes [`Self::run`] when the queue may have changed.
    wake: Notify,
}

pub fn new_job_id() -> String {
    sandtree_service::new_id("job")
}

pub(crate) fn internal(error: impl Into<anyhow::Error>) -> Failure {
    Failure::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{:#}", error.into()))
}

impl Agent {
    /// No job runs before [`Self::run`].
    pub fn open(daemon: Client, settings: &Settings, models: Models, folder: PathBuf, wants_zip: bool) -> Result<Self> {
        Ok(Self {
            store: Store::open(&folder.join("jobs.db")).context("can't open the jobs' database")?,
            at_once: settings.at_once.get().into(),
            keep_seconds: i64::from(settings.keep_days.get()) * 24 * 3600,
            models: models.into(),
            running: Mutex::default(),
            wake: Notify::new(),
            deletions: Deletions::default(),
            daemon,
            folder,
            wants_zip,
        })
    }

    pub fn folder_of(&self, job: &str) -> PathBuf {
        self.folder.join(job)
    }

    /// A temporary file for a project's archive.
    pub fn draft(&self) -> std::io::Result<NamedTempFile> {
        NamedTempFile::new_in(&self.folder)
    }

    pub(crate) fn is_running(&self, job: i64) -> bool {
        self.running.lock().contains_key(&job)
    }

    /// Answers once the job is durable. Its id comes from [`new_job_id`].
    pub async fn schedule(
        &self,
        id: &str,
        owner: Owner<'_>,
        spec: &Spec,
        archive: Option<TempPath>,
    ) -> Result<(), Failure> {
        spec.validate(&self.models.roles, archive.is_some()).map_err(|error| Failure::invalid(format!("{error:#}")))?;
        self.models
            .require_model_for(&spec.role)
            .map_err(|error| Failure::new(StatusCode::SERVICE_UNAVAILABLE, error))?;
        let (folder, parent) = (self.folder_of(id), self.folder.clone());
        let prepare = move || {
            fs::create_dir(&folder)?;
            if let Some(archive) = archive {
                fs::File::open(&archive)?.sync_all()?;
                archive.persist(folder.join(ARCHIVE))?;
            }
            [folder, parent].iter().try_for_each(|folder| fs::File::open(folder)?.sync_all())
        };
        tokio::task::spawn_blocking(prepare).await.map_err(internal)??;
        let added = self.add(id, owner, spec).await;
        if added.is_err() {
            tokio::fs::remove_dir_all(self.folder_of(id)).await?;
        }
        self.wake.notify_one();
        added
    }

    async fn add(&self, id: &str, owner: Owner<'_>, spec: &Spec) -> Result<(), Failure> {
        let Owner::Caller(caller) = owner else {
            return self.store.add(id, "", None, spec, usize::from(u16::MAX)).await.map(drop).map_err(internal);
        };
        let (client, tenant) = (&caller.client, &caller.tenant_key());
        let refusal = |error: anyhow::Error| error.downcast::<QuotaExceeded>().map_or_else(internal, Failure::too_many);
        TenantQuota::current(client, &self.store, tenant).await?.charge(0).await.map_err(refusal)?;
        let options = TokenOptions::default().role(Role::User).lifetime(JOB_LIFETIME).description(format!("for {id}"));
        let made = client.create_token(options).await?;
        let token = Token { id: made.token.id, secret: made.secret };
        let added = self.store.add(id, tenant, Some(&token), spec, OPEN_JOBS).await.map_err(internal);
        if !matches!(added, Ok(true)) {
            client.revoke_token(&token.id).await?;
        }
        added?
            .then_some(())
            .ok_or_else(|| Failure::too_many(format!("the tenant has {OPEN_JOBS} jobs that have not ended")))
    }

    async fn record(&self, job: &str) -> Result<Record> {
        self.store.job(job).await?.context("the job has been removed")
    }

    pub async fn cancel(&self, job: &str) -> Result<()> {
        let number = self.record(job).await?.number;
        self.store.cancel(number).await?;
        self.wake.notify_one();
        Ok(())
    }

    /// Lets a job of [`Owner::Agent`] go on from its last step, unless it has its final result. Call it before
    /// [`Self::run`]. Returns how many of its events are old.
    pub async fn resume(&self, job: &str) -> Result<i64> {
        let record = self.record(job).await?;
        if record.outcome.is_some_and(|outcome| !outcome.is_interrupted) {
            return Ok(0);
        }
        if let Some(workspace) = record.workspace {
            let found = self.daemon.snapshot(&workspace.original_snapshot).await;
            found.context(
                "can't find the job's snapshots, which last a week, on the daemon and in the tenant that ran it",
            )?;
        }
        self.store.reopen(record.number).await
    }

    /// Removes the sandboxes and snapshots of a job of [`Owner::Agent`] that is not running.
    pub async fn discard(&self, job: &str) -> Result<()> {
        self.load(self.record(job).await?, self.daemon.clone()).await?.sandboxes.delete_all().await
    }

    async fn load(&self, record: Record, client: Client) -> Result<Job> {
        let folder = self.folder_of(&record.id);
        Job::load(record, client, self.store.clone(), self.models.clone(), folder).await
    }

    /// Of a job that has ended.
    pub async fn outcome(&self, job: &str) -> Result<(Outcome, Spent)> {
        let record = self.record(job).await?;
        Ok((record.outcome.context("the job has not ended")?, record.spent))
    }

    /// The job's events after the first `seen`, each with its number, up to its end.
    pub fn follow(self: Arc<Self>, job: String, seen: i64) -> impl Stream<Item = Result<(i64, Event)>> {
        let pages = stream::try_unfold((self, job, seen), |(agent, job, seen)| async move {
            let mut changes = agent.store.changes.subscribe();
            loop {
                let record = agent.record(&job).await?;
                let page: Vec<_> =
                    (seen.saturating_add(1)..=i64::MAX).zip(agent.store.events(record.number, seen).await?).collect();
                match page.last() {
                    Some(&(last, _)) => {
                        return anyhow::Ok(Some((stream::iter(page.into_iter().map(Ok)), (agent, job, last))));
                    }
                    None if record.ended.is_some() => return Ok(None),
                    None => changes.changed().await?,
                }
            }
        });
        pages.try_flatten()
    }

    /// The files go first, so that after a failure the row still says whose they are.
    pub(crate) async fn remove(&self, job: &str) -> Result<()> {
        match tokio::fs::remove_dir_all(self.folder_of(job)).await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => self.store.remove(job).await,
        }
    }

    /// Removes what a process that was killed left half made. Call it before anything is scheduled.
    pub(crate) async fn tidy(&self) -> Result<()> {
        let mut entries = tokio::fs::read_dir(&self.folder).await?;
        while let Some(entry) = entries.next_entry().await? {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(".tmp") {
                tokio::fs::remove_file(entry.path()).await?;
            } else if name.starts_with("job-") && self.store.job(&name).await?.is_none() {
                tokio::fs::remove_dir_all(entry.path()).await?;
            }
        }
        Ok(())
    }

    /// Runs jobs for as long as it is polled. `log_error` gets the failures that no job's record could.
    pub async fn run(self: Arc<Self>, log_error: fn(anyhow::Error)) -> Infallible {
        let (mut deleted, mut needs_scrub) = (self.deletions.changes(), false);
        loop {
            let erased = self.erase_deleted_tenants(&mut needs_scrub).await;
            match self.start_jobs(log_error).await.and(erased) {
                Ok(()) => tokio::select! {
                    // Even with no rows, the tenant may have left text of jobs that it removed itself.
                    _ = deleted.changed() => needs_scrub = true,
                    _ = timeout(PRUNE_EVERY, self.wake.notified()) => {}
                },
                Err(error) => {
                    log_error(error);
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// A tenant whose jobs still run is left for the next call, which their ending brings about.
    async fn erase_deleted_tenants(&self, needs_scrub: &mut bool) -> Result<()> {
        for tenant in self.store.tenants().await? {
            if !self.deletions.contains(&tenant) || self.running.lock().values().any(|(own, _)| *own == tenant) {
                continue;
            }
            *needs_scrub = true;
            for id in self.store.job_ids(&tenant).await? {
                self.remove(&id).await?;
            }
            self.store.remove_spending(&tenant).await?;
        }
        if *needs_scrub {
            self.store.scrub().await?;
            *needs_scrub = false;
        }
        Ok(())
    }

    async fn start_jobs(self: &Arc<Self>, log_error: fn(anyhow::Error)) -> Result<()> {
        let mut waiting = self.store.open_jobs().await?;
        waiting.retain(|record| !self.deletions.contains(&record.tenant));
        loop {
            let mut running = self.running.lock();
            for record in
                waiting.extract_if(.., |record| running.contains_key(&record.number)).filter(|record| record.cancelled)
            {
                running[&record.number].1.cancel();
            }
            // A job that was cancelled only has to save its patches. Of the rest, the least busy tenant's oldest is
            // next.
            let busy = |tenant: &str| running.values().filter(|(own, _)| own == tenant).count();
            let ready =
                waiting.iter().enumerate().filter(|(_, record)| record.cancelled || running.len() < self.at_once);
            let Some((at, _)) = ready.min_by_key(|(_, record)| (record.workspace.is_none(), busy(&record.tenant)))
            else {
                break;
            };
            let (Record { number, id, tenant, .. }, cancel) = (waiting.remove(at), CancellationToken::new());
            running.insert(number, (tenant.clone(), cancel.clone()));
            let agent = self.clone();
            tokio::spawn(async move {
                let ran = tokio::select! {
                    ran = agent.run_job(&id, cancel) => ran,
                    // The daemon has deleted its sandboxes and its token, and nobody is left to want its patches.
                    () = agent.deletions.wait_for(&tenant) => Ok(()),
                };
                if let Err(error) = ran {
                    log_error(error.context(id));
                    sleep(RETRY_PAUSE).await;
                }
                agent.running.lock().remove(&number);
                agent.wake.notify_one();
            });
        }
        for old in self.store.ended_before(store::now() - self.keep_seconds).await? {
            self.remove(&old.id).await?;
        }
        Ok(())
    }

    async fn run_job(&self, id: &str, cancel: CancellationToken) -> Result<()> {
        let Some(mut record) = self.store.job(id).await?.filter(|record| record.ended.is_none()) else { return Ok(()) };
        let (token, stored) = (record.token.take(), record.outcome.take());
        if record.cancelled {
            cancel.cancel();
        }
        let client = token.as_ref().map_or(Ok(self.daemon.clone()), |token| self.daemon.with_token(&token.secret))?;
        let job = Arc::new(self.load(record, client.clone()).await?);

        let outcome = match stored {
            Some(outcome) => outcome,
            None => {
                // In a task of its own, so that a panic ends this job as any other failure would.
                let (own, wants_zip) = (job.clone(), self.wants_zip);
                let ran = AbortOnDropHandle::new(tokio::spawn(async move { own.run(wants_zip, cancel).await })).await;
                job.journal.set(Field::Spent(job.budget.spent())).await?;
                ran.unwrap_or_else(|error| Outcome::failure(error.to_string()))
            }
        };
        job.journal.set(Field::Outcome(&outcome)).await?;
        if let Err(error) = job.clean_up(CLEAN_UP_TIMEOUT, outcome.is_interrupted && token.is_none()).await {
            job.journal.note(format!("its sandboxes and snapshots are left to expire: {error:#}")).await?;
        }
        // If these fail, the archive goes with the job's folder, and the token expires.
        let _ = tokio::fs::remove_file(self.folder_of(id).join(ARCHIVE)).await;
        if let Some(token) = token {
            let _ = client.revoke_token(&token.id).await;
        }
        self.store.end(job.journal.job, outcome.status()).await
    }
}
