//! Following one sandbox's events.

use std::collections::VecDeque;

use futures::TryStreamExt;
use sandtree_client::{
    EventFilter, Sandbox, Stream,
    proto::{Event, EventKind, WatchEventsResponse},
};

use crate::{TIME_LIMIT, client};

pub struct Events {
    stream: Stream<WatchEventsResponse>,
    ready: VecDeque<Event>,
}

impl Events {
    /// Those of these kinds that come after this has returned.
    pub async fn of(sandbox: &Sandbox, kinds: &[EventKind]) -> Self {
        let filter = kinds.iter().fold(EventFilter::default().sandbox(sandbox.id()), |filter, kind| filter.kind(*kind));
        Self { stream: client().events(filter).await.unwrap(), ready: VecDeque::new() }
    }

    pub async fn next(&mut self) -> Event {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return event;
            }
            let response = tokio::time::timeout(TIME_LIMIT, self.stream.try_next()).await.expect("no event came");
            self.ready.extend(response.unwrap().unwrap().events);
        }
    }
}
