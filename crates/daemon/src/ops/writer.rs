//! The thread that takes the queue to the journal.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use super::{Ops, journal::Journal};

/// How long the first entry of a batch waits for others.
const GATHER: Duration = Duration::from_millis(500);
/// How often meters are read, old entries removed, and the log synced.
const CHORES: Duration = Duration::from_secs(60);
/// With no VM running and nothing written, only age has anything to remove.
const IDLE_CHORES: Duration = Duration::from_secs(3600);

struct Running(Arc<Ops>, Option<JoinHandle<()>>);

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

impl Ops {
    /// Writes the audit log, and never returns unless it can't start to. Dropping it writes and syncs all that is left.
    /// VMs of an earlier daemon must have their meters by now.
    pub async fn run(self: &Arc<Self>) {
        self.ledger.forget_unclaimed();
        let ops = self.clone();
        match thread::Builder::new().name("audit".into()).spawn(move || ops.write_until_stopped()) {
            Ok(thread) => {
                let _running = Running(self.clone(), Some(thread));
                std::future::pending().await
            }
            Err(error) => tracing::error!(%error, "could not start the audit log's writer"),
        }
    }

    fn write_until_stopped(&self) {
        self.do_chores(SystemTime::now());
        let (mut chores_done, mut written) = (Instant::now(), false);
        loop {
            let due = chores_done + if written || self.ledger.is_busy() { CHORES } else { IDLE_CHORES };
            let mut queue = self.queue.lock();
            self.wake.wait_while_until(&mut queue, |queue| queue.is_empty() && !queue.stopping, due);
            self.wake.wait_while_for(&mut queue, |queue| !queue.is_empty() && !queue.stopping, GATHER);
            let stopping = queue.stopping;
            drop(queue);
            if stopping || Instant::now() >= due {
                self.do_chores(SystemTime::now());
                (chores_done, written) = (Instant::now(), false);
            } else {
                self.flush(&mut self.journal.lock());
                written = true;
            }
            if stopping {
                return;
            }
        }
    }

    pub(super) fn do_chores(&self, now: SystemTime) {
        self.ledger.read_meters(None, now);
        let mut journal = self.journal.lock();
        self.flush(&mut journal);
        let kept = Duration::from_secs(u64::from(self.settings.keep_days) * 24 * 3600);
        if let Err(error) = journal.tidy(now.checked_sub(kept).unwrap_or(SystemTime::UNIX_EPOCH)) {
            tracing::error!(%error, "could not tidy the audit log");
        }
    }

    pub(super) fn flush(&self, journal: &mut Journal) {
        let batch = self.queue.lock().take();
        let changes = self.ledger.take_changes();
        match journal.write(&batch, &changes, u64::from(self.settings.max_mib) << 20) {
            Ok(pushed_out) => {
                self.metrics.pushed_out.inc_by(pushed_out);
            }
            Err(error) => {
                self.ledger.not_saved(&changes);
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
