//! Runs one job: sets its project up, starts attempts until its strategy or a budget says stop, and writes its results.

mod report;
mod results;
mod setup;
mod zip;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use parking_lot::Mutex;
use sandtree_client::{Client, proto::BuildProgress};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    attempt::{self, JobContext},
    budget::BudgetTracker,
    job_files::{self, ARCHIVE, PATCH, REPORT, ZIP},
    journal::Journal,
    limits::CANDIDATES,
    model::Models,
    outcome::{self, Outcome, StopReason},
    roles::Role,
    sandboxes::{self, Sandboxes},
    search::{Attempt, Step, lessons},
    spec::Spec,
    store::{Field, Record, Store},
    workspace::Workspace,
};

const TEMPLATE_TIMEOUT: Duration = Duration::from_secs(3600);
const OUTAGE_PAUSE: Duration = Duration::from_secs(2);
/// For the patches of a job that was cancelled.
const SAVE_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Job {
    spec: Spec,
    /// Unset until the project has been set up.
    workspace: Mutex<Option<Workspace>>,
    folder: PathBuf,
    models: Arc<Models>,
    tenant: Option<String>,
    store: Store,
    pub budget: BudgetTracker,
    pub journal: Journal,
    pub sandboxes: Sandboxes,
}

/// Each candidate may be patched, set up and checked, and all that twice.
fn final_checks_timeout(spec: &Spec) -> Duration {
    Duration::from_secs((6 * spec.budgets.check_seconds + 300) * (CANDIDATES as u64 + 1))
}

impl Job {
    pub async fn load(
        record: Record,
        client: Client,
        store: Store,
        models: Arc<Models>,
        folder: PathBuf,
    ) -> Result<Self> {
        let Record { number, id, tenant, spec, spent, workspace, .. } = record;
        let lifetime = Duration::from_secs(spec.budgets.seconds) + final_checks_timeout(&spec);
        Ok(Self {
            sandboxes: Sandboxes::new(client, &id, spec.policy()?, lifetime),
            tenant: Some(tenant).filter(|tenant| !tenant.is_empty()),
            journal: Journal::load(store.clone(), number, workspace.as_ref().and_then(|it| it.baseline.clone()))
                .await?,
            budget: BudgetTracker::new(spec.budgets, spent),
            workspace: workspace.into(),
            store,
            spec,
            folder,
            models,
        })
    }

    /// Whatever stops the search, what it found is kept.
    pub async fn run(&self, wants_zip: bool, cancel: CancellationToken) -> Outcome {
        let whole = async { self.finish(self.search_in_time().await.err().map(StopReason::from), wants_zip).await };
        match cancel.run_until_cancelled(whole).await {
            Some(outcome) => outcome,
            None => self.finish(Some(StopReason::Cancelled), false).await,
        }
    }

    /// Deletes its sandboxes, and perhaps its snapshots. Those that it can't delete expire.
    pub async fn clean_up(&self, limit: Duration, keeps_snapshots: bool) -> Result<()> {
        let delete = || async {
            if keeps_snapshots { self.sandboxes.delete_sandboxes().await } else { self.sandboxes.delete_all().await }
        };
        timeout(limit, self.retry_outages(delete)).await.context("the daemon did not answer")?
    }

    fn context<'a>(&'a self, workspace: &'a Workspace) -> JobContext<'a> {
        let Self { spec, folder, models, tenant, store, budget, journal, sandboxes, .. } = self;
        JobContext { spec, workspace, folder, models, budget, tenant: tenant.as_deref(), store, journal, sandboxes }
    }

    /// Starts `work` again, from what is stored, whenever the daemon has been away or a sandbox has gone.
    async fn retry_outages<T, F: Future<Output = Result<T>>>(&self, work: impl Fn() -> F) -> Result<T> {
        let mut last_error = String::new();
        loop {
            let restart = async {
                self.sandboxes.delete_sandboxes().await?;
                self.budget.resume_clock();
                work().await
            };
            match restart.await {
                Err(error) if sandboxes::is_outage(&error) => {
                    if matches!(error.downcast_ref(), Some(sandtree_client::Error::Unreachable { .. })) {
                        self.budget.pause_clock();
                    }
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        self.journal.note(format!("going on from the last step when that works: {last_error}")).await?;
                    }
                    sleep(OUTAGE_PAUSE).await;
                }
                done => return done,
            }
        }
    }

    /// Building the template costs none of the budget of time.
    async fn search_in_time(&self) -> Result<()> {
        if self.workspace.lock().is_none() {
            timeout(TEMPLATE_TIMEOUT, self.retry_outages(|| self.prepare_template()))
                .await
                .context("the template took over an hour")??;
            self.budget.reset();
        } else {
            self.journal.note("going on from the last step").await?;
        }
        tokio::select! {
            searched = self.retry_outages(|| self.search()) => searched,
            reason = self.budget.timed_out() => bail!(reason),
        }
    }

    async fn prepare_template(&self) -> Result<()> {
        let prepared = self.journal.with_notes(|notes| async move {
            let progress = |progress: BuildProgress| {
                if !progress.step.is_empty() {
                    drop(notes.send(progress.step));
                }
            };
            self.sandboxes.client.prepare_template(&self.spec.template, progress).await
        });
        Ok(prepared.await?.map(drop)?)
    }

    /// Makes the workspace and the tree's root, unless they are stored.
    async fn prepare_workspace(&self) -> Result<Workspace> {
        let stored = self.workspace.lock().clone();
        let workspace = match stored {
            Some(workspace) => workspace,
            None => {
                let archive = self.folder.join(ARCHIVE);
                let workspace = setup::prepare(&self.spec, &self.models.roles, &self.sandboxes, &archive).await?;
                self.journal.set(Field::Workspace(&workspace)).await?;
                *self.workspace.lock() = Some(workspace.clone());
                self.journal.report_score(None, workspace.baseline.as_ref(), false).await?;
                workspace
            }
        };
        self.journal.tree().baseline.clone_from(&workspace.baseline);
        if self.journal.tree().steps.is_empty() {
            let root = Step { snapshot: workspace.root_snapshot.clone(), ..Step::default() };
            self.journal.add_step(root, self.spec.task.clone().into()).await?;
        }
        Ok(workspace)
    }

    async fn search(&self) -> Result<()> {
        let workspace = self.prepare_workspace().await?;
        let (context, journal) = (self.context(&workspace), &self.journal);
        let strategy = self.spec.strategy.with_width(self.spec.width);
        loop {
            let open: Vec<_> =
                journal.tree().main_attempts().filter(|(_, it)| it.end.is_none()).map(|(number, _)| number).collect();
            try_join_all(open.into_iter().map(|number| attempt::run(&context, number))).await?;

            let starts = strategy.next(&journal.tree());
            if starts.is_empty() {
                break;
            }
            for (place, &start) in (1..).zip(&starts) {
                let mut advice = lessons::advice(&journal.tree(), start);
                if starts.len() > 1 {
                    advice += &format!(
                        "Yours is attempt {place} of {}, which are made apart. Think of as many ways, best first, and take way {place}.",
                        starts.len()
                    );
                }
                journal.begin_attempt(Attempt { start, head: start, advice, ..Attempt::default() }).await?;
            }
            context.delete_unused_snapshots().await?;
        }
        let is_stuck = |(_, attempt): (usize, &Attempt)| attempt.end.as_ref().is_some_and(|end| end.stuck);
        ensure!(
            !journal.tree().main_attempts().next_back().is_some_and(is_stuck),
            StopReason::Final("the model got stuck: it kept taking the same step".into())
        );
        Ok(())
    }

    async fn finish(&self, stop: Option<StopReason>, wants_zip: bool) -> Outcome {
        let workspace = self.workspace.lock().clone();
        let Some(workspace) = workspace else {
            return Outcome::failure(stop.map(|it| it.to_string()).unwrap_or_default());
        };
        self.write_results(&self.context(&workspace), stop, wants_zip).await.unwrap_or_else(|error| Outcome {
            is_interrupted: true,
            ..Outcome::failure(format!("the result can't be saved: {error:#}"))
        })
    }

    /// Whatever fails here, the patches that have been saved are kept. A job that was cancelled runs no more checks.
    async fn write_results(
        &self,
        context: &JobContext<'_>,
        stop: Option<StopReason>,
        wants_zip: bool,
    ) -> Result<Outcome> {
        let may_check = !matches!(stop, Some(StopReason::Cancelled));
        let limit = if may_check { final_checks_timeout(&self.spec) } else { SAVE_TIMEOUT };
        let evaluated = self.retry_within(limit, || results::evaluate_candidates(context, may_check)).await;
        let stop = match (stop, evaluated) {
            (None, Err(error)) => Some(StopReason::from(error)),
            (Some(StopReason::Final(why)), Err(error)) => Some(StopReason::from(error.context(why))),
            (stop, _) => stop,
        };
        let must_change_files = self.models.roles.get(&self.spec.role).is_ok_and(Role::must_change_files);
        let mut outcome = outcome::from_tree(&self.journal.tree(), stop.as_ref(), must_change_files);
        if let Some(best) = outcome.candidates.first() {
            job_files::write(self.folder.join(PATCH), tokio::fs::read(self.folder.join(&best.patch)).await?).await?;
            outcome.files.push(PATCH.into());
            if wants_zip {
                match self.retry_within(limit, || results::zip_project(context, best.attempt)).await {
                    Ok(()) => outcome.files.push(ZIP.into()),
                    Err(error) => drop(outcome.error.get_or_insert(format!("the project can't be zipped: {error:#}"))),
                }
            }
        }
        let report = report::render(&self.spec.task, &self.journal.tree(), &outcome, self.budget.spent())?;
        job_files::write(self.folder.join(REPORT), report.into()).await?;
        outcome.files.push(REPORT.into());
        Ok(outcome)
    }

    async fn retry_within<F: Future<Output = Result<()>>>(&self, limit: Duration, work: impl Fn() -> F) -> Result<()> {
        timeout(limit, self.retry_outages(work)).await.context("the final checks took too long")?
    }
}

#[cfg(test)]
mod tests {
    use sandtree_client::Config;

    use super::*;
    use crate::settings::Settings;

    #[tokio::test(start_paused = true)]
    async fn a_daemon_that_cannot_be_reached_costs_none_of_the_budget_of_time() {
        let folder = tempfile::tempdir().unwrap();
        let mut config = Config::new(format!("unix://{}/absent", folder.path().display()), "");
        config.retry_for = Duration::ZERO;
        let (store, mut spec) = (Store::open(":memory:".as_ref()).unwrap(), Spec::default());
        spec.budgets.seconds = 60;
        store.add("a", "", None, &spec, 1).await.unwrap();
        let record = Record { workspace: Some(Workspace::default()), ..store.job("a").await.unwrap().unwrap() };
        let models = Models::new(&Settings::default(), folder.path()).unwrap();
        let job = Job::load(record, Client::new(config).unwrap(), store, models.into(), folder.path().into());
        let job = job.await.unwrap();
        timeout(Duration::from_secs(600), job.search_in_time()).await.unwrap_err();
        assert!(job.budget.spent().seconds < 60);
    }
}
