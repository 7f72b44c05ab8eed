//! One job that is running: its search, its budgets, and the record of both.

use std::{collections::HashSet, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::future::{join, try_join_all};
use parking_lot::Mutex;
use sandtree_client::Client;
use sandtree_service::tools::{TOOL_TEXT_BYTES, cut};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    attempt,
    context::Conversation,
    events::Event,
    ground::{self, Ground},
    judge, lessons,
    limits::{CANDIDATES, STORED_OUTPUT_BYTES},
    machines::{self, Machines},
    model::{Reply, Spent},
    queue::Staff,
    quota::Allowance,
    report::{self, Outcome},
    roles::Role,
    score::Score,
    spec::Spec,
    store::{Field, Record, Store},
    strategy::Strategy,
    tools::Output,
    tree::{Attempt, End, ROOT, Step, Tree, one_line},
};

const TEMPLATE_WAIT: Duration = Duration::from_secs(3600);
const OUTAGE_PAUSE: Duration = Duration::from_secs(2);
/// For the patches of a job that was cancelled.
const SAVING_TIME: Duration = Duration::from_secs(300);

/// Why a search stopped early.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("cancelled")]
    Cancelled,
    /// It would stop again at once if it went on, as when a budget has run out.
    #[error("{0}")]
    Ended(String),
    #[error("{0}")]
    Failed(String),
}

impl From<anyhow::Error> for Stop {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Failed(format!("{error:#}")))
    }
}

fn ran_out(most: u64, unit: &str) -> Stop {
    Stop::Ended(format!("the budget of {most} {unit} ran out"))
}

pub struct Job {
    pub number: i64,
    pub spec: Spec,
    pub folder: PathBuf,
    pub store: Store,
    pub staff: Arc<Staff>,
    pub machines: Machines,
    pub tree: Mutex<Tree>,
    allowance: Option<Allowance>,
    strategy: Box<dyn Strategy>,
    ground: Mutex<Option<Ground>>,
    /// What was spent, whose seconds are those before the instant. There is none while the daemon can't be reached.
    spent: Mutex<(Spent, Option<Instant>)>,
    /// Held from a change to the tree until it is stored, so that the store's numbers have no gaps.
    writing: tokio::sync::Mutex<()>,
    forgotten: Mutex<HashSet<String>>,
}

/// Each candidate may be patched, set up and checked, and all that twice.
fn concluding_time(spec: &Spec) -> Duration {
    Duration::from_secs((6 * spec.budgets.check_seconds + 300) * (CANDIDATES as u64 + 1))
}

impl Job {
    pub async fn load(
        record: Record,
        client: Client,
        store: Store,
        staff: Arc<Staff>,
        folder: PathBuf,
    ) -> Result<Self> {
        let Record { number, id, tenant, spec, spent, ground, .. } = record;
        let (mut attempts, steps) = store.tree(number).await?;
        for attempt in &mut attempts {
            attempt.end.take_if(|end| end.is_cut_short);
        }
        let mut tree =
            Tree { attempts, steps: Vec::new(), baseline: ground.as_ref().and_then(|it| it.baseline.clone()) };
        for step in steps {
            tree.push(step);
        }
        let lifetime = Duration::from_secs(spec.budgets.seconds) + concluding_time(&spec);
        Ok(Self {
            machines: Machines::new(client, &id, spec.policy()?, lifetime),
            allowance: staff.allowance(&store, &tenant),
            strategy: spec.strategy.with_width(spec.width),
            tree: tree.into(),
            ground: ground.into(),
            spent: (spent, Some(Instant::now())).into(),
            writing: Default::default(),
            forgotten: Default::default(),
            number,
            spec,
            folder,
            store,
            staff,
        })
    }

    pub fn role(&self) -> Result<&Role> {
        self.staff.roles.get(&self.spec.role)
    }

    pub fn check_time(&self) -> Duration {
        Duration::from_secs(self.spec.budgets.check_seconds)
    }

    pub fn snapshot_of(&self, attempt: usize) -> String {
        let tree = self.tree.lock();
        tree.steps[tree.attempts[attempt].head].snapshot.clone()
    }

    pub fn spent(&self) -> Spent {
        let (spent, since) = *self.spent.lock();
        Spent { seconds: spent.seconds + since.map_or(0, |it| it.elapsed().as_secs()), ..spent }
    }

    fn stop_clock(&self) {
        let (spent, since) = &mut *self.spent.lock();
        spent.seconds += since.take().map_or(0, |it| it.elapsed().as_secs());
    }

    async fn end_of_time_budget(&self) {
        while let left @ 1.. = self.spec.budgets.seconds.saturating_sub(self.spent().seconds) {
            sleep(Duration::from_secs(left)).await;
        }
    }

    pub async fn note(&self, text: impl ToString) -> Result<()> {
        self.store.tell(self.number, Event::Note { text: text.to_string() }).await
    }

    async fn tell_score(&self, attempt: Option<usize>, score: Option<&Score>, is_final: bool) -> Result<()> {
        let Some(score) = score else { return Ok(()) };
        self.store
            .tell(self.number, Event::Check { attempt, score: score.value(), summary: score.to_string(), is_final })
            .await
    }

    /// Runs `work`, and meanwhile notes what it sends.
    async fn noting<T>(&self, mut notes: mpsc::UnboundedReceiver<String>, work: impl Future<Output = T>) -> Result<T> {
        let relay = async {
            while let Some(note) = notes.recv().await {
                self.note(note).await?;
            }
            anyhow::Ok(())
        };
        let (done, relayed) = join(work, relay).await;
        relayed.map(|()| done)
    }

    pub fn take_step(&self) -> Result<()> {
        let (spent, most) = (&mut self.spent.lock().0, self.spec.budgets.steps);
        ensure!(spent.steps < most, ran_out(most, "steps"));
        spent.steps += 1;
        Ok(())
    }

    /// Takes one step of the budget.
    pub async fn ask(&self, role: &str, conversation: &Conversation) -> Result<Reply> {
        let budgets = self.spec.budgets;
        ensure!(self.spent().tokens() < budgets.tokens, ran_out(budgets.tokens, "tokens"));
        self.take_step()?;
        let estimate = || self.staff.models.prompt_tokens(role, conversation, budgets.prompt_tokens);
        let charge = match &self.allowance {
            Some(allowance) => Some(allowance.charge(estimate()? as u64).await?),
            None => None,
        };
        let (sender, notes) = mpsc::unbounded_channel();
        let ask = async move {
            let (note, mut spent) = (|note| drop(sender.send(note)), Spent::default());
            (self.staff.models.ask(role, conversation, budgets.prompt_tokens, &note, &mut spent).await, spent)
        };
        let (reply, spent) = self.noting(notes, ask).await?;
        self.spent.lock().0 += spent;
        if let Some(charge) = charge.filter(|_| spent.tokens() > 0) {
            charge.settle(spent.tokens()).await?;
        }
        self.store.set(self.number, Field::Spent(self.spent())).await?;
        reply
    }

    pub async fn record(&self, step: Step, output: Output) -> Result<()> {
        let arguments = step.call.as_ref().map(|call| format!("{} {}", call.name, call.arguments)).unwrap_or_default();
        let whole = [&step.said, &arguments, &output.text].map(|text| cut(text, STORED_OUTPUT_BYTES)).join("\n");
        // An attempt's last words can be the whole result, as a review is.
        let said_bytes = if step.call.is_none() { STORED_OUTPUT_BYTES } else { TOOL_TEXT_BYTES };
        let (said, text) = (cut(&step.said, said_bytes), cut(&output.text, TOOL_TEXT_BYTES));
        let step = Step { said, output: text, failed: output.failed, ..step };

        let _writing = self.writing.lock().await;
        let number = self.tree.lock().push(step.clone());
        self.store.add_step(self.number, number, &step, whole, output.picture.as_ref()).await?;
        let (Some(attempt), Some(parent)) = (step.attempt, step.parent) else { return Ok(()) };
        let (tool, output) = (step.call.as_ref().map(|call| one_line(&call.name, 40)), cut(&step.output, 1000));
        let event =
            Event::Step { attempt, step: number, parent, tool, summary: step.deed(), output, failed: step.failed };
        self.store.tell(self.number, event).await
    }

    pub async fn begin(&self, attempt: Attempt) -> Result<usize> {
        let _writing = self.writing.lock().await;
        let number = {
            let attempts = &mut self.tree.lock().attempts;
            attempts.push(attempt.clone());
            attempts.len() - 1
        };
        self.store.put_attempt(self.number, number, &attempt).await?;
        let role = attempt.subtask.map(|subtask| subtask.role);
        self.store.tell(self.number, Event::Attempt { attempt: number, from_step: attempt.start, role }).await?;
        Ok(number)
    }

    pub async fn end(&self, number: usize, end: End) -> Result<()> {
        let (attempt, before) = {
            let attempt = &mut self.tree.lock().attempts[number];
            let before = attempt.end.replace(end.clone());
            (attempt.clone(), before)
        };
        self.store.put_attempt(self.number, number, &attempt).await?;
        let is_news = before.is_none_or(|before| before.is_final != end.is_final);
        self.tell_score(Some(number), end.score.as_ref().filter(|_| is_news), end.is_final).await
    }

    /// Deletes the snapshots that nothing can go back to.
    pub async fn collect(&self) -> Result<()> {
        let dead: HashSet<String> = {
            let (tree, forgotten) = (self.tree.lock(), self.forgotten.lock());
            let open = tree.attempts.iter().filter(|attempt| attempt.end.is_none()).map(|attempt| attempt.head);
            let starts: HashSet<_> = open.chain(self.strategy.keeps(&tree)).collect();
            let mut live: Vec<_> = (0..tree.steps.len()).map(|step| step == ROOT || starts.contains(&step)).collect();
            for (number, step) in tree.steps.iter().enumerate().rev() {
                live[step.parent.unwrap_or(ROOT)] |= live[number];
            }
            for attempt in report::shortlist(&tree) {
                live[tree.attempts[attempt].head] = true;
            }
            let live: HashSet<_> =
                tree.steps.iter().zip(live).filter(|(_, is_live)| *is_live).map(|(step, _)| &step.snapshot).collect();
            tree.steps
                .iter()
                .map(|step| &step.snapshot)
                .filter(|id| !live.contains(id) && !forgotten.contains(*id))
                .cloned()
                .collect()
        };
        for snapshot in dead {
            self.machines.forget(&snapshot).await?;
            self.forgotten.lock().insert(snapshot);
        }
        Ok(())
    }

    async fn ground(&self) -> Result<Ground> {
        let stored = self.ground.lock().clone();
        let ground = match stored {
            Some(ground) => ground,
            None => {
                let ground = ground::prepare(self).await?;
                self.store.set(self.number, Field::Ground(&ground)).await?;
                *self.ground.lock() = Some(ground.clone());
                self.tell_score(None, ground.baseline.as_ref(), false).await?;
                ground
            }
        };
        self.tree.lock().baseline.clone_from(&ground.baseline);
        if self.tree.lock().steps.is_empty() {
            self.record(Step { snapshot: ground.root.clone(), ..Step::default() }, self.spec.task.clone().into())
                .await?;
        }
        Ok(ground)
    }

    async fn search(&self) -> Result<()> {
        let ground = &self.ground().await?;
        loop {
            let open: Vec<_> =
                self.tree.lock().main_attempts().filter(|(_, it)| it.end.is_none()).map(|(number, _)| number).collect();
            let run = |&attempt: &usize| async move {
                let stuck = attempt::work(self, ground, attempt).await?;
                self.end(attempt, judge::judge(self, ground, attempt, stuck).await?).await
            };
            try_join_all(open.iter().map(run)).await?;

            let starts = self.strategy.next(&self.tree.lock());
            if starts.is_empty() {
                break;
            }
            for (lane, &start) in (1..).zip(&starts) {
                let mut advice = lessons::advice(&self.tree.lock(), start);
                if starts.len() > 1 {
                    advice += &format!(
                        "Yours is attempt {lane} of {}, which are made apart. Think of as many ways, best first, and take way {lane}.",
                        starts.len()
                    );
                }
                self.begin(Attempt { start, head: start, advice, ..Attempt::default() }).await?;
            }
            self.collect().await?;
        }
        let tree = self.tree.lock();
        let is_stuck = |(_, attempt): (usize, &Attempt)| attempt.end.as_ref().is_some_and(|end| end.stuck);
        ensure!(
            !tree.main_attempts().next_back().is_some_and(is_stuck),
            Stop::Ended("the model got stuck: it kept taking the same step".into())
        );
        Ok(())
    }

    /// Goes on from what is stored whenever the daemon has been away, or a sandbox has gone.
    async fn through_outages<T, F: Future<Output = Result<T>>>(&self, work: impl Fn() -> F) -> Result<T> {
        let mut said = String::new();
        loop {
            let go_on = async {
                self.machines.remove_sandboxes().await?;
                self.spent.lock().1.get_or_insert_with(Instant::now);
                work().await
            };
            match go_on.await {
                Err(error) if machines::is_outage(&error) => {
                    if matches!(error.downcast_ref(), Some(sandtree_client::Error::Unreachable { .. })) {
                        self.stop_clock();
                    }
                    if std::mem::replace(&mut said, error.to_string()) != said {
                        self.note(format!("going on from the last step when that works: {said}")).await?;
                    }
                    sleep(OUTAGE_PAUSE).await;
                }
                done => return done,
            }
        }
    }

    async fn prepare_template(&self) -> Result<()> {
        let (sender, notes) = mpsc::unbounded_channel();
        let prepare = async move {
            let progress = |progress: sandtree_client::proto::BuildProgress| {
                if !progress.step.is_empty() {
                    drop(sender.send(progress.step));
                }
            };
            self.machines.client.prepare_template(&self.spec.template, progress).await
        };
        Ok(self.noting(notes, prepare).await?.map(drop)?)
    }

    async fn search_in_time(&self) -> Result<()> {
        if self.ground.lock().is_none() {
            timeout(TEMPLATE_WAIT, self.through_outages(|| self.prepare_template()))
                .await
                .context("the template took over an hour")??;
            *self.spent.lock() = (Spent::default(), Some(Instant::now()));
        } else {
            self.note("going on from the last step").await?;
        }
        tokio::select! {
            searched = self.through_outages(|| self.search()) => searched,
            () = self.end_of_time_budget() => bail!(ran_out(self.spec.budgets.seconds, "seconds")),
        }
    }

    /// Whatever stops the search, what it found is kept.
    pub async fn run(&self, wants_zip: bool, cancel: CancellationToken) -> Outcome {
        let whole = async { self.conclude(self.search_in_time().await.err().map(Stop::from), wants_zip).await };
        match cancel.run_until_cancelled(whole).await {
            Some(outcome) => outcome,
            None => self.conclude(Some(Stop::Cancelled), false).await,
        }
    }

    async fn conclude(&self, stop: Option<Stop>, wants_zip: bool) -> Outcome {
        let ground = self.ground.lock().clone();
        let Some(ground) = ground else { return Outcome::failure(stop.map(|it| it.to_string()).unwrap_or_default()) };
        report::conclude(self, &ground, stop, wants_zip).await.unwrap_or_else(|error| Outcome {
            is_interrupted: true,
            ..Outcome::failure(format!("the result can't be saved: {error:#}"))
        })
    }

    pub async fn concluding<F: Future<Output = Result<()>>>(
        &self,
        may_check: bool,
        work: impl Fn() -> F,
    ) -> Result<()> {
        let most = if may_check { concluding_time(&self.spec) } else { SAVING_TIME };
        timeout(most, self.through_outages(work)).await.context("the final checks took too long")?
    }

    /// Removes its sandboxes, and perhaps its snapshots. Those that it can't end by themselves.
    pub async fn clear(&self, patience: Duration, keeps_snapshots: bool) -> Result<()> {
        let remove = || async {
            if keeps_snapshots { self.machines.remove_sandboxes().await } else { self.machines.remove_all().await }
        };
        timeout(patience, self.through_outages(remove)).await.context("the daemon did not answer")?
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
        let record = Record { ground: Some(Ground::default()), ..store.job("a").await.unwrap().unwrap() };
        let staff = Staff::new(&Settings::default(), folder.path()).unwrap();
        let job = Job::load(record, Client::new(config).unwrap(), store, staff.into(), folder.path().into());
        let job = job.await.unwrap();
        timeout(Duration::from_secs(600), job.search_in_time()).await.unwrap_err();
        assert!(job.spent().seconds < 60);
    }
}
