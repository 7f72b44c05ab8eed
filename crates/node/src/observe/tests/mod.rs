//! The audit log, events and usage, with no VM.

mod audit;

mod events;
mod usage;

use std::path::Path;

use super::*;

fn open(folder: &Path) -> Arc<Observer> {
    Observer::open(AuditSettings::default(), folder).unwrap()
}

/// Starts the writer, and stops it as SIGTERM does.
fn stop(observer: &Arc<Observer>) {
    assert!(futures::FutureExt::now_or_never(observer.run()).is_none());
}

fn flush(observer: &Observer) {
    observer.flush(&mut observer.database.lock());
}
