//! Recipes that are being built on first use. Whoever asks for one watches the same build, which outlasts them all.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use sandtree_proto::{
    builder::v1::{Order, order, report},
    v1::{BuildProgress, build_template_response::Event},
};
use sandtree_vm::Pace;
use tokio::sync::watch;

use crate::{
    builders::Builders,
    error::{Error, Reason, Result},
    limits,
};

#[derive(Debug, Default)]
pub struct Recipes {
    pub builders: Builders,
    building: Mutex<HashMap<String, watch::Receiver<State>>>,
}

#[derive(Debug, Clone, Default)]
struct State {
    steps: Vec<String>,
    /// Of the last step.
    news: Option<BuildProgress>,
    ended: Option<Result<()>>,
}

/// One caller's view of a build.
pub struct Watcher {
    state: watch::Receiver<State>,
    steps_told: usize,
}

impl Recipes {
    pub fn build(self: &Arc<Self>, name: &str, pace: Pace) -> Watcher {
        let start = || {
            let (this, name, (state, watched)) = (self.clone(), name.to_owned(), watch::channel(State::default()));
            tokio::spawn(async move {
                let late = || Error::new(Reason::BuildFailed, format!("it took over {} s", limits::BUILD.as_secs()));
                let ended = tokio::time::timeout(limits::BUILD, this.order(&name, pace, &state)).await;
                let ended = ended.unwrap_or_else(|_| Err(late()));
                this.building.lock().remove(&name);
                let ended = ended.map_err(|error| error.context(format!("the recipe {name} was not built")));
                state.send_modify(|state| state.ended = Some(ended));
            });
            watched
        };
        Watcher { state: self.building.lock().entry(name.into()).or_insert_with(start).clone(), steps_told: 0 }
    }

    async fn order(&self, name: &str, pace: Pace, state: &watch::Sender<State>) -> Result<()> {
        let mut builder = self.builders.take(pace).await?;
        // If the builder has gone, its reports say so.
        let _ = builder.orders.send(Order { kind: Some(order::Kind::Recipe(name.into())) }).await;
        loop {
            match builder.reports.message().await.ok().flatten().and_then(|report| report.kind) {
                Some(report::Kind::Response(response)) => match response.event {
                    Some(Event::Progress(news)) => state.send_modify(|state| match news.step.is_empty() {
                        true => state.news = Some(news),
                        false => {
                            state.news = None;
                            state.steps.push(news.step);
                        }
                    }),
                    _ => return Ok(()),
                },
                Some(report::Kind::Failure(failure)) => return Err(Error::new(failure.reason(), failure.message)),
                None => return Err(Error::internal("its builder ended in the middle")),
            }
        }
    }
}

impl Watcher {
    /// Every step, and the latest news of the current one. `None` once the template is there.
    pub async fn next(&mut self) -> Result<Option<BuildProgress>> {
        let mut changed = false;
        loop {
            let State { steps, news, ended } = self.state.borrow_and_update().clone();
            if let Some(step) = steps.into_iter().nth(self.steps_told) {
                self.steps_told += 1;
                return Ok(Some(BuildProgress { step, ..Default::default() }));
            }
            if let Some(ended) = ended {
                return ended.map(|()| None);
            }
            if changed && news.is_some() {
                return Ok(news);
            }
            self.state.changed().await.map_err(|_| Error::new(Reason::ShuttingDown, "the daemon is stopping"))?;
            changed = true;
        }
    }
}
