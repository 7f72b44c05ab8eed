//! The steps of a snapshot: out of the guest, then into the store.

use std::time::{Duration, Instant, SystemTime};

use sandtree_backend::{Capture, CaptureOptions, Committed, Describe};
use sandtree_common::{Result, blocking};
use sandtree_guest_client::{commands::CommandRecord, history::History};
use sandtree_store::{Draft, NewSnapshot, Pin, SnapshotId};
use tracing::{Instrument, debug_span};

use super::Guest;
use crate::model::{self, SnapshotKind, SnapshotMeta};

const THAW_LIMIT: Duration = Duration::from_millis(40);

/// A snapshot that is out of its guest, and not yet in the store.
pub struct PendingSnapshot {
    pub id: SnapshotId,
    capture: Box<dyn Capture>,
    /// An error if the guest did not sync its files, so that some are in its memory only.
    git_commit: Result<String>,
    captured: SystemTime,
}

/// What the guest had been doing when it was captured.
#[derive(Debug, Default)]
pub struct CommandHistory {
    pub running: Vec<CommandRecord>,
    pub history: History,
}

impl Guest {
    /// Leaves the guest paused. After it, resume or destroy it; after a failure, call [`Self::recover`].
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn capture(
        &mut self,
        draft: Draft,
        last_cwd: Option<String>,
        options: CaptureOptions,
    ) -> Result<PendingSnapshot> {
        let folders = last_cwd.into_iter().chain([self.spec.profile.defaults.cwd.clone()]).collect();
        let (id, captured) = (draft.id().clone(), SystemTime::now());
        // Synced files make the disk usable without the memory. Most of that is done while the workload still runs.
        self.spec.link.sync().instrument(debug_span!("sync")).await;
        self.instance.flush_disk().instrument(debug_span!("flush_disk")).await?;
        let stopped = Instant::now();
        let frozen = self.spec.link.freeze(folders).instrument(debug_span!("freeze")).await;
        let options = CaptureOptions { idle: frozen.as_ref().is_ok_and(|frozen| frozen.idle), ..options };
        let git_commit = frozen.map(|frozen| frozen.git_commit);
        self.instance.pause().await?;
        // Only now: the guest agent must hold a connection in the snapshot, or it would not ask for a new one.
        self.disconnect().await;
        let capture = self.instance.capture(draft, options).await?;
        self.host.observer.took("snapshot_pause", stopped.elapsed());
        Ok(PendingSnapshot { id, capture, git_commit, captured })
    }

    /// Makes a capture durable. `describe` adds what the caller knows. Only a pause may have unsynced files: otherwise
    /// a guest that hangs would keep its host from stopping.
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn commit(
        &self,
        PendingSnapshot { capture, git_commit, captured, .. }: PendingSnapshot,
        parent: Option<Pin>,
        kind: SnapshotKind,
        CommandHistory { running, history }: CommandHistory,
        describe: impl FnOnce(&mut NewSnapshot<'_>) + Send + 'static,
    ) -> Result<Committed> {
        let (git_commit, unsynced) = match git_commit {
            Ok(git_commit) => (git_commit, false),
            Err(_) if kind == SnapshotKind::Pause => (String::new(), true),
            Err(error) => return Err(error.context("no snapshot was taken, since it would lack files")),
        };
        let (image, rate_limited) = (self.spec.profile.image.clone(), self.spec.limits.has_rates());
        let plain = SnapshotMeta::new(kind, self.spec.profile.clone(), Some(capture.runtime()));
        let meta =
            model::encode(&SnapshotMeta { running, history, git_commit, captured, unsynced, rate_limited, ..plain })?;
        let describe: Describe = Box::new(move |new| {
            (new.implicit, new.blobs, new.meta) = (kind != SnapshotKind::Requested, image, meta);
            describe(new);
        });
        let _busy = self.host.occupy_cpu();
        // Packing would compete with the thaw, for which the workload is waiting.
        if self.connection.is_some() && !self.host.has_free_cpu() {
            let _ = tokio::time::timeout(self.host.scale(THAW_LIMIT), self.spec.link.ping()).await;
        }
        let committed = blocking(move || capture.commit(parent.as_ref(), describe)).await?;
        self.host.prepare_clone(&committed.snapshot);
        self.host.observer.took("snapshot", captured.elapsed().unwrap_or_default());
        Ok(committed)
    }
}
