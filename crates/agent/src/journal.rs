//! A running job's tree. Each change to it is stored, and reported as an event.

use anyhow::Result;
use futures::future::join;
use parking_lot::{Mutex, MutexGuard};
use sandtree_service::tools::{TOOL_TEXT_BYTES, cut};
use tokio::sync::mpsc;

use crate::{
    events::Event,
    limits::STORED_OUTPUT_BYTES,
    search::{Attempt, AttemptEnd, Score, Step, Tree},
    store::{Field, Store},
    text::one_line,
    tools::Output,
};

pub struct Journal {
    pub store: Store,
    /// The job's number in the store.
    pub job: i64,
    tree: Mutex<Tree>,
    /// Held from a change to the tree until it is stored, so that the store's numbers have no gaps.
    writing: tokio::sync::Mutex<()>,
}

impl Journal {
    /// Attempts that were interrupted are open again.
    pub async fn load(store: Store, job: i64, baseline: Option<Score>) -> Result<Self> {
        let (mut attempts, steps) = store.tree(job).await?;
        for attempt in &mut attempts {
            attempt.end.take_if(|end| end.is_interrupted);
        }
        let mut tree = Tree { attempts, steps: Vec::new(), baseline };
        for step in steps {
            tree.push(step);
        }
        Ok(Self { store, job, tree: tree.into(), writing: Default::default() })
    }

    pub fn tree(&self) -> MutexGuard<'_, Tree> {
        self.tree.lock()
    }

    /// The number of an attempt's latest step.
    pub fn head(&self, attempt: usize) -> usize {
        self.tree().attempts[attempt].head
    }

    pub fn head_snapshot(&self, attempt: usize) -> String {
        let tree = self.tree();
        tree.steps[tree.attempts[attempt].head].snapshot.clone()
    }

    pub async fn set(&self, field: Field<'_>) -> Result<()> {
        self.store.set(self.job, field).await
    }

    pub async fn note(&self, text: impl ToString) -> Result<()> {
        self.store.add_event(self.job, Event::Note { text: text.to_string() }).await
    }

    /// Runs `work`, and meanwhile makes a note of each line that it sends.
    pub async fn with_notes<F: Future>(
        &self,
        work: impl FnOnce(mpsc::UnboundedSender<String>) -> F,
    ) -> Result<F::Output> {
        let (sender, mut notes) = mpsc::unbounded_channel();
        let relay = async move {
            while let Some(note) = notes.recv().await {
                self.note(note).await?;
            }
            anyhow::Ok(())
        };
        let (done, relayed) = join(work(sender), relay).await;
        relayed.map(|()| done)
    }

    /// With no attempt, it is the baseline.
    pub async fn report_score(&self, attempt: Option<usize>, score: Option<&Score>, is_final: bool) -> Result<()> {
        let Some(score) = score else { return Ok(()) };
        let event = Event::Check { attempt, score: score.value(), summary: score.to_string(), is_final };
        self.store.add_event(self.job, event).await
    }

    pub async fn add_step(&self, step: Step, output: Output) -> Result<()> {
        let arguments = step.call.as_ref().map(|call| format!("{} {}", call.name, call.arguments)).unwrap_or_default();
        let full_text = [&step.reply, &arguments, &output.text].map(|text| cut(text, STORED_OUTPUT_BYTES)).join("\n");
        // An attempt's last reply can be the whole result, as a review is.
        let reply_bytes = if step.call.is_none() { STORED_OUTPUT_BYTES } else { TOOL_TEXT_BYTES };
        let (reply, text) = (cut(&step.reply, reply_bytes), cut(&output.text, TOOL_TEXT_BYTES));
        let step = Step { reply, output: text, failed: output.failed, ..step };

        let _writing = self.writing.lock().await;
        let number = self.tree().push(step.clone());
        self.store.add_step(self.job, number, &step, full_text, output.picture.as_ref()).await?;
        let (Some(attempt), Some(parent)) = (step.attempt, step.parent) else { return Ok(()) };
        let (tool, output) = (step.call.as_ref().map(|call| one_line(&call.name, 40)), cut(&step.output, 1000));
        let event =
            Event::Step { attempt, step: number, parent, tool, summary: step.summary(), output, failed: step.failed };
        self.store.add_event(self.job, event).await
    }

    /// Returns its number.
    pub async fn begin_attempt(&self, attempt: Attempt) -> Result<usize> {
        let _writing = self.writing.lock().await;
        let number = {
            let attempts = &mut self.tree().attempts;
            attempts.push(attempt.clone());
            attempts.len() - 1
        };
        self.store.put_attempt(self.job, number, &attempt).await?;
        let role = attempt.subtask.map(|subtask| subtask.role);
        self.store.add_event(self.job, Event::Attempt { attempt: number, from_step: attempt.start, role }).await?;
        Ok(number)
    }

    /// It is called again when an attempt gets its patch, or its final score.
    pub async fn end_attempt(&self, number: usize, end: AttemptEnd) -> Result<()> {
        let (attempt, before) = {
            let attempt = &mut self.tree().attempts[number];
            let before = attempt.end.replace(end.clone());
            (attempt.clone(), before)
        };
        self.store.put_attempt(self.job, number, &attempt).await?;
        let is_new = before.is_none_or(|before| before.is_final != end.is_final);
        self.report_score(Some(number), end.score.as_ref().filter(|_| is_new), end.is_final).await
    }
}
