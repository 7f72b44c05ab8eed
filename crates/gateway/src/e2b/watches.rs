//! A folder's events, as a stream, or kept for a client that polls.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use sandtree_client::{Files, proto::FileEventKind};
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::filesystem::{FilesystemRequest, entry};
use crate::{
    failure::{Failure, Result},
    limits::{WATCHER_EVENTS, WATCHER_IDLE, WATCHERS},
};

type Events = BoxStream<'static, Result<Value>>;

pub async fn events(files: Files, asked: &FilesystemRequest) -> Result<Events> {
    let batches = files.watch(&asked.path, asked.recursive).await?.map_err(Failure::from);
    let (folder, with_entry) = (asked.path.clone(), asked.include_entry);
    let events =
        batches.map_ok(|batch| stream::iter(batch).map(Ok::<_, Failure>)).try_flatten().and_then(move |event| {
            let (files, path) = (files.clone(), format!("{folder}/{}", event.path));
            async move {
                let kind = match event.kind() {
                    FileEventKind::Created => "EVENT_TYPE_CREATE",
                    FileEventKind::Modified => "EVENT_TYPE_WRITE",
                    FileEventKind::Removed => "EVENT_TYPE_REMOVE",
                    _ => return Err(lost()),
                };
                let mut shown = json!({"name": event.path, "type": kind});
                if with_entry
                    && event.kind() != FileEventKind::Removed
                    && let Ok(info) = files.stat(&path).await
                {
                    shown["entry"] = entry(&files, &info).await;
                }
                Ok(shown)
            }
        });
    Ok(events.boxed())
}

fn lost() -> Failure {
    Failure::too_many("events were lost, as there were too many; watch the folder again")
}

struct Watcher {
    unread: Vec<Value>,
    ended: Option<Failure>,
    polled: Instant,
    _task: AbortOnDropHandle<()>,
}

/// By sandbox and id.
#[derive(Default)]
pub struct Watchers(Arc<Mutex<HashMap<(String, String), Watcher>>>);

impl Watchers {
    pub fn add(&self, sandbox: &str, mut events: Events) -> Result<String> {
        let (mut all, id) = (self.0.lock(), crate::new_id("watcher"));
        if all.keys().filter(|(owner, _)| owner == sandbox).count() >= WATCHERS {
            return Err(Failure::too_many(format!("a sandbox can have {WATCHERS} watchers; stop one")));
        }
        let (shared, key) = (self.0.clone(), (sandbox.to_owned(), id.clone()));
        let collect = async move {
            loop {
                let event = tokio::time::timeout(Duration::from_secs(60), events.next()).await;
                let mut all = shared.lock();
                let Some(watcher) = all.get_mut(&key).filter(|watcher| watcher.polled.elapsed() < WATCHER_IDLE) else {
                    return drop(all.remove(&key));
                };
                watcher.ended = Some(match event {
                    Err(_) => continue,
                    Ok(Some(Ok(event))) if watcher.unread.len() < WATCHER_EVENTS => {
                        watcher.unread.push(event);
                        continue;
                    }
                    Ok(Some(Ok(_))) => lost(),
                    Ok(Some(Err(failure))) => failure,
                    Ok(None) => Failure::not_found("the watch has ended"),
                });
                events = stream::pending().boxed();
            }
        };
        let watcher = Watcher {
            unread: Vec::new(),
            ended: None,
            polled: Instant::now(),
            _task: AbortOnDropHandle::new(tokio::spawn(collect)),
        };
        all.insert((sandbox.into(), id.clone()), watcher);
        Ok(id)
    }

    pub fn forget(&self, sandboxes: &HashSet<String>) {
        self.0.lock().retain(|(sandbox, _), _| !sandboxes.contains(sandbox));
    }

    /// The events since the last call. After them comes the reason why there are no more, if there is one.
    pub fn take(&self, sandbox: &str, id: &str, remove: bool) -> Result<Vec<Value>> {
        let (mut all, key) = (self.0.lock(), (sandbox.to_owned(), id.to_owned()));
        let watcher = all.get_mut(&key).ok_or_else(|| Failure::not_found("there is no such watcher"))?;
        watcher.polled = Instant::now();
        match (std::mem::take(&mut watcher.unread), watcher.ended.clone()) {
            _ if remove => Ok(all.remove(&key).map(|_| Vec::new()).unwrap_or_default()),
            (unread, Some(ended)) if unread.is_empty() => Err(ended),
            (unread, _) => Ok(unread),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn watchers_are_limited_in_number_events_and_idle_time() {
        let watchers = Watchers::default();
        let flood = watchers.add("a", stream::repeat(json!(1)).map(Ok).boxed()).unwrap();
        let quiet: Vec<_> = (0..WATCHERS).map(|_| watchers.add("a", stream::pending().boxed()).is_ok()).collect();
        assert_eq!(quiet.iter().position(|added| !added), Some(WATCHERS - 1));
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(watchers.take("b", &flood, false).is_err());
        assert_eq!(watchers.take("a", &flood, false).unwrap().len(), WATCHER_EVENTS);
        assert!(watchers.take("a", &flood, false).unwrap_err().message.contains("lost"));
        watchers.add("b", stream::pending().boxed()).unwrap();
        watchers.forget(&["a".into()].into());
        assert_eq!(watchers.0.lock().len(), 1);
        tokio::time::sleep(WATCHER_IDLE * 2).await;
        assert!(watchers.0.lock().is_empty());
    }
}
