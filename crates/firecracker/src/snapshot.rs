//! Getting a VM's state and changed memory out of Firecracker.
//!
//! Firecracker forgets which pages were dirty once it has written them, so the Diff file is their only record until
//! the caller has stored them. It therefore stays, through failures and daemon restarts, and later Diffs merge into
//! it. While Firecracker writes, it has another name. So a file under the name `DIFF` is always complete, and
//! where there is none, only a Full snapshot is safe.

use std::{
    fs::{self, File},
    io::{self, Read},
};

use sandtree_backend::Size;
use sandtree_common::{Result, Step, ignore_missing};

use crate::{
    api::models::{self, InstanceState, SnapshotCreateParams, SnapshotType, VmState},
    jail::{self, DIFF},
    vm::Vm,
};

const UNFINISHED: &str = "memory.unfinished";
const FULL: &str = "memory.full";
const STATE: &str = "saved.state";
/// Firecracker refuses to load a larger one.
const MAX_STATE_BYTES: u64 = 10_000_000;

#[derive(Debug)]
pub struct SnapshotFiles {
    pub state: Vec<u8>,
    /// As long as the guest's memory. A hole is a page that has not changed since the file was last emptied.
    pub memory: File,
}

impl Vm {
    /// Stops the vCPUs. Call [`Self::write_snapshot`] before [`Self::resume`], even if only for its side effect:
    /// on Firecracker 1.16.1, vsock never works again after a pause with no snapshot in it.
    pub async fn pause(&self) -> Result<()> {
        self.api.patch("/vm", &models::Vm { state: VmState::Paused }).await
    }

    pub async fn resume(&self) -> Result<()> {
        self.api.patch("/vm", &models::Vm { state: VmState::Resumed }).await
    }

    /// Needs a paused VM. Succeed or fail, it cuts every vsock connection.
    /// `received` says whether the guest may have received a packet since its last snapshot.
    pub async fn write_snapshot(&self, received: bool) -> Result<SnapshotFiles> {
        let io = &self.api.io;
        let kind = match fs::rename(io.path(DIFF), io.path(UNFINISHED)) {
            Ok(()) if !(received && self.release.diffs_miss_packets()) => SnapshotType::Diff,
            _ => SnapshotType::Full,
        };
        if let Err(error) = self.create(kind, UNFINISHED).await {
            let _ = fs::remove_file(io.path(UNFINISHED));
            return Err(error);
        }
        let collect = || {
            fs::rename(io.path(UNFINISHED), io.path(DIFF))?;
            let mut state = Vec::new();
            jail::open_regular(&io.path(STATE))?.take(MAX_STATE_BYTES).read_to_end(&mut state)?;
            fs::remove_file(io.path(STATE))?;
            io::Result::Ok(SnapshotFiles { state, memory: jail::open_regular(&io.path(DIFF))? })
        };
        collect().step("read the snapshot's files")
    }

    /// All of a paused VM's memory, for comparing with what [`Self::write_snapshot`] has just written.
    pub async fn write_all_memory(&self, size: Size) -> Result<File> {
        self.jails.cgroup(self.id).limit(size, 2).step("raise the VM's memory limit")?;
        let path = self.api.io.path(FULL);
        let written = self.create(SnapshotType::Full, FULL).await;
        let file = written.and_then(|()| jail::open_regular(&path).step("open the Full snapshot"));
        ignore_missing(fs::remove_file(&path)).step("remove the Full snapshot")?;
        file
    }

    /// Makes a VM run, wherever in a snapshot or a rollback a failure or the last daemon left it.
    /// Returns whether it was paused, and so has had its vsock connections cut.
    pub async fn recover(&self) -> Result<bool> {
        self.jails.cgroup(self.id).set_frozen(false).step("thaw the VM")?;
        let paused = self.api.state().await? == InstanceState::Paused;
        ignore_missing(fs::remove_file(self.api.io.path(FULL))).step("remove the Full snapshot")?;
        if paused {
            // The next snapshot covers any packets that this one misses.
            if let Err(error) = self.write_snapshot(false).await {
                tracing::warn!(vm = %self.id, ?error, "the snapshot before resuming failed");
            }
            self.resume().await?;
        }
        Ok(paused)
    }

    async fn create(&self, kind: SnapshotType, memory: &str) -> Result<()> {
        let (mem_file_path, snapshot_path) = (jail::inside(memory), jail::inside(STATE));
        let request = SnapshotCreateParams { mem_file_path, snapshot_path, snapshot_type: Some(kind), version: None };
        self.api.put("/snapshot/create", &request).await
    }
}
