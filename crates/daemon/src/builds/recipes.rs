//! Recipes that are being built on first use. Whoever asks for one watches the same build, which outlasts them all.

use std::{collections::HashMap, sync::Arc};

use futures::StreamExt;
use parking_lot::Mutex;
use sandtree_common::{Error, Reason, Result, TimeScale, bail, limits};
use sandtree_proto::{
    builder::v1::{Order, order, report},
    v1::{BuildProgress, build_template_response::Event},
};
use tokio::sync::watch;

use super::Builders;

#[derive(Default)]
pub struct Recipes {
    pub builders: Builders,
    building: Mutex<HashMap<String, watch::Receiver<State>>>,
}

#[derive(Debug, Clone, Default)]
struct State {
    steps: Vec<String>,
    /// Of the last step.
    latest: Option<BuildProgress>,
    ended: Option<Result<()>>,
}

/// One caller's view of a build.
pub struct RecipeBuild {
    state: watch::Receiver<State>,
    steps_sent: usize,
}

impl Recipes {
    pub fn build(self: &Arc<Self>, name: &str, time_scale: TimeScale) -> RecipeBuild {
        let start = || {
            let (this, name, (state, watched)) = (self.clone(), name.to_owned(), watch::channel(State::default()));
            tokio::spawn(async move {
                let late = || Error::new(Reason::BuildFailed, format!("it took over {} s", limits::BUILD.as_secs()));
                let ended = tokio::time::timeout(limits::BUILD, this.order(&name, time_scale, &state)).await;
                let ended = ended.unwrap_or_else(|_| Err(late()));
                this.building.lock().remove(&name);
                let ended = ended.map_err(|error| error.context(format!("the recipe {name} was not built")));
                state.send_modify(|state| state.ended = Some(ended));
            });
            watched
        };
        RecipeBuild { state: self.building.lock().entry(name.into()).or_insert_with(start).clone(), steps_sent: 0 }
    }

    async fn order(&self, name: &str, time_scale: TimeScale, state: &watch::Sender<State>) -> Result<()> {
        let mut builder = self.builders.take(time_scale).await?;
        // If the builder has gone, its reports say so.
        let _ = builder.orders.send(Order { kind: Some(order::Kind::Recipe(name.into())) }).await;
        loop {
            match builder.reports.next().await {
                Some(report::Kind::Response(response)) => match response.event {
                    Some(Event::Progress(latest)) => state.send_modify(|state| {
                        state.steps.extend(Some(latest.step.clone()).filter(|step| !step.is_empty()));
                        state.latest = Some(latest).filter(|latest| latest.step.is_empty());
                    }),
                    _ => return Ok(()),
                },
                Some(report::Kind::Failure(failure)) => return Err(Error::new(failure.reason(), failure.message)),
                None => bail!(Internal, "its builder ended in the middle"),
            }
        }
    }
}

impl RecipeBuild {
    /// Every step, and the latest progress of the current one. `None` once the template is there.
    pub async fn next(&mut self) -> Result<Option<BuildProgress>> {
        let mut changed = false;
        loop {
            let State { steps, latest, ended } = self.state.borrow_and_update().clone();
            if let Some(step) = steps.into_iter().nth(self.steps_sent) {
                self.steps_sent += 1;
                return Ok(Some(BuildProgress { step, ..Default::default() }));
            }
            if let Some(ended) = ended {
                return ended.map(|()| None);
            }
            if changed && latest.is_some() {
                return Ok(latest);
            }
            self.state.changed().await.map_err(|_| Error::new(Reason::ShuttingDown, "the daemon is stopping"))?;
            changed = true;
        }
    }
}
