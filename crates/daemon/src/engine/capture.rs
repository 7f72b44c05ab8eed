//! The steps of a snapshot: out of the VM, then into the store.

use std::{fs::File, time::SystemTime};

use sandtree_store::{Draft, NewSnapshot, PackStats, Pin};
use sandtree_vm::SnapshotFiles;

use super::{Machine, laps::Laps};
use crate::{
    commands,
    error::{Error, Result, blocking},
    history::History,
    model::{self, SnapshotKind, SnapshotMeta},
    ops::Step,
};

/// A snapshot that is out of the VM, and not yet in the store.
pub struct Capture {
    pub draft: Draft,
    files: SnapshotFiles,
    /// An error if the guest did not sync its files, so that some are in its memory only.
    git_commit: Result<String>,
    captured: SystemTime,
    laps: Laps,
    /// For a verification.
    pub all_memory: Option<File>,
}

/// What the guest had been doing when it was captured.
#[derive(Debug, Default)]
pub struct Past {
    pub running: Vec<commands::Record>,
    pub history: History,
}

impl Machine {
    /// Leaves the VM paused. After it, call [`Self::resume`] or [`Self::destroy`]; after a failure, [`Self::recover`].
    pub async fn capture(&mut self, mut draft: Draft, last_cwd: Option<String>, verify: bool) -> Result<Capture> {
        let folders = last_cwd.into_iter().chain([self.guest.profile.defaults.cwd.clone()]).collect();
        let (mut laps, captured) = (Laps::start(), SystemTime::now());
        // Synced files make the disk usable without the memory. Most of that is done while the workload still runs,
        // and so is the flush that Firecracker and the clone would each make inside the pause.
        self.guest.link.sync().await;
        let disk = self.vm.open_disk()?;
        let disk = blocking(move || disk.sync_data().map(|()| disk)).await?;
        laps.lap("sync ahead");
        let stopped = laps.elapsed();
        let git_commit = self.guest.link.freeze(folders).await;
        laps.lap("freeze");
        self.vm.pause().await?;
        // Only now: the agent must hold a connection in the snapshot, or no reset would make it ring.
        self.disconnect().await;
        laps.lap("pause");
        let packets = self.namespace.delivered_packets()?;
        let files = self.vm.write_snapshot(packets != self.packets_saved).await?;
        self.packets_saved = packets;
        let all_memory = match verify {
            true => Some(self.vm.write_all_memory(self.guest.profile.size.limits()).await?),
            false => None,
        };
        laps.lap("write the Diff");
        // After the snapshot, which finishes the writes in flight, and before the guest can make more.
        let draft = blocking(move || draft.clone_disk(&disk).map(|()| draft)).await?;
        laps.lap("clone the disk");
        self.ops.took(Step::SnapshotPause, laps.elapsed() - stopped);
        Ok(Capture { draft, files, git_commit, captured, laps, all_memory })
    }

    /// Makes a capture durable. `describe` adds what the caller knows. Only a pause may have unsynced files: otherwise
    /// a guest that hangs would keep its host from stopping.
    pub async fn commit(
        &self,
        capture: Capture,
        parent: Option<Pin>,
        kind: SnapshotKind,
        Past { running, history }: Past,
        describe: impl FnOnce(&mut NewSnapshot<'_>) + Send + 'static,
    ) -> Result<(Pin, PackStats)> {
        let Capture { draft, files, git_commit, captured, mut laps, .. } = capture;
        let (git_commit, unsynced) = match git_commit {
            Ok(git_commit) => (git_commit, false),
            Err(_) if kind == SnapshotKind::Pause => (String::new(), true),
            Err(error) => return Err(error.context("no snapshot was taken, since it would lack files")),
        };
        self.let_workload_thaw().await;
        laps.lap("resume");
        let profile = self.guest.profile.clone();
        let (memory_bytes, blobs) =
            (profile.size.memory_bytes(), [&profile.image[..], &[self.vmm.firecracker, self.vmm.jailer]].concat());
        let meta = SnapshotMeta {
            running,
            history,
            git_commit,
            captured,
            unsynced,
            rate_limited: self.guest.caps.has_rates(),
            ..SnapshotMeta::new(kind, profile, Some(self.vmm.clone()))
        };
        let meta = model::encode(&meta)?;
        let (pin, stats, files) = blocking(move || {
            let mut new = NewSnapshot::new(parent.as_ref(), &files.memory, memory_bytes, &files.state);
            (new.implicit, new.blobs, new.meta) = (kind != SnapshotKind::Requested, blobs, meta);
            describe(&mut new);
            let (_, pin, stats) = draft.commit(new)?;
            Ok::<_, Error>((pin, stats, files))
        })
        .await?;
        laps.lap("pack and commit");
        // Only now, since until the commit nothing else says which pages changed. Pages left in it do no harm.
        if let Err(error) = self.vm.forget_changes(files.memory).await {
            tracing::warn!(?error, "could not empty a Diff file");
        }
        laps.lap("empty the Diff");
        let _ = self.clones.try_send(pin.clone());
        self.ops.took(Step::Snapshot, laps.finish("snapshot"));
        Ok((pin, stats))
    }
}
