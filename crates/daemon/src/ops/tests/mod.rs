//! The audit log, events and usage, with no VM.

mod audit;
mod calls;
mod events;
mod usage;

use std::path::Path;

use super::*;

fn open(folder: &Path) -> Arc<Ops> {
    Ops::open_in(AuditSettings::default(), folder).unwrap()
}

/// Starts the writer, and stops it as SIGTERM does.
fn stop(ops: &Arc<Ops>) {
    assert!(futures::FutureExt::now_or_never(ops.run()).is_none());
}

fn flush(ops: &Ops) {
    ops.flush(&mut ops.journal.lock());
}
