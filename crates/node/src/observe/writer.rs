//! The thread that takes the queue to the database.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use super::{Observer, database::AuditDatabase};

/// How long the first entry of a batch waits for others.
const BATCH_DELAY: Duration = Duration::from_millis(500);
/// How often meters are read, old entries removed, and the log synced.
const MAINTENANCE: Duration = Duration::from_secs(60);
/// With no VM running and nothing written, only age has anything to remove.
const IDLE_MAINTENANCE: Duration = Duration::from_secs(3600);

struct Running(Arc<Observer>, Option<JoinHandle<()>>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.end_open_calls();
        self.0.queue.lock().stopping = true;
        self.0.wake.notify_one();
        if self.1.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the audit log's writer had failed");
        }
    }
}

impl Observer {
    /// Writes the audit log, and never returns unless it can't start to. Dropping it writes and syncs all that is left.
    /// VMs of an earlier daemon must have their meters by now.
    pub async fn run(self: &Arc<Self>) {
        self.usage.forget_unclaimed();
        let observer = self.clone();
        match thread::Builder::new().name("audit".into()).spawn(move || observer.write_until_stopped()) {
            Ok(thread) => {
                let _running = Running(self.clone(), Some(thread));
                std::future::pending().await
            }
            Err(error) => tracing::error!(%error, "could not start the audit log's writer"),
        }
    }

    fn write_until_stopped(&self) {
        self.maintain(SystemTime::now());
        let (mut maintained, mut written) = (Instant::now(), false);
        loop {
            let due = maintained + if written || self.usage.is_busy() { MAINTENANCE } else { IDLE_MAINTENANCE };
            let mut queue = self.queue.lock();
            self.wake.wait_while_until(&mut queue, |queue| queue.is_empty() && !queue.stopping, due);
            self.wake.wait_while_for(&mut queue, |queue| !queue.is_empty() && !queue.stopping, BATCH_DELAY);
            let stopping = queue.stopping;
            drop(queue);
            if stopping || Instant::now() >= due {
                self.maintain(SystemTime::now());
                (maintained, written) = (Instant::now(), false);
            } else {
                self.flush(&mut self.database.lock());
                written = true;
            }
            if stopping {
                return;
            }
        }
    }

    pub(super) fn maintain(&self, now: SystemTime) {
        self.usage.read_meters(None, now);
        let mut database = self.database.lock();
        self.flush(&mut database);
        let kept = Duration::from_secs(u64::from(self.settings.keep_days) * 24 * 3600);
        if let Err(error) = database.remove_expired(now.checked_sub(kept).unwrap_or(SystemTime::UNIX_EPOCH)) {
            tracing::error!(%error, "could not remove old entries from the audit log");
        }
    }

    pub(super) fn flush(&self, database: &mut AuditDatabase) {
        let batch = self.queue.lock().take();
        let changes = self.usage.take_changes();
        match database.write(&batch, &changes, u64::from(self.settings.max_mib) << 20) {
            Ok(pushed_out) => {
                self.metrics.pushed_out.inc_by(pushed_out);
            }
            Err(error) => {
                self.usage.not_saved(&changes);
                let lost = self.queue.lock().lost(batch);
                self.wake.notify_one();
                self.metrics.left_out.inc_by(lost);
                if lost > 0 {
                    tracing::error!(%error, lost, "could not write the audit log");
                }
            }
        }
    }
}
