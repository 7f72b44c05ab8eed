//! Starting instances, and finding them again.

use std::{collections::HashSet, fmt, fs::File, time::Duration};

use async_trait::async_trait;
use sandtree_common::Result;
use sandtree_store::{Digest, Pin};

use crate::{
    instance::{Instance, InstanceSpec},
    records::{InstanceId, InstanceRecord, Runtime},
};

#[derive(Debug, Clone)]
pub struct Capabilities {
    /// What new instances run on.
    pub runtime: Runtime,
    pub version: String,
    /// The blobs that a snapshot of that runtime must hold.
    pub programs: Vec<Digest>,
    /// Changes whenever a template would boot differently.
    pub fingerprint: String,
    pub features: Features,
}

/// The ways in which backends differ for their users.
#[derive(Debug, Clone, Copy, Default)]
pub struct Features {
    /// Instances run on the host's kernel, which mounts their images and disks.
    pub shares_kernel: bool,
    /// Otherwise a capture can fail because of what a process holds, and can be asked to leave the processes out.
    pub saves_every_process: bool,
    /// The limit on a disk's bandwidth covers writes that go through the page cache.
    pub limits_buffered_writes: bool,
}

/// What a booted instance's disk holds. A copy is grown to the instance's size.
#[derive(Debug, Clone, Copy)]
pub enum BootDisk<'a> {
    Empty,
    Snapshot(&'a Pin),
    /// With an empty second disk of the same size. Such an instance can't be captured.
    SnapshotAndEmpty(&'a Pin),
    /// A copy of the disk that this instance left when it crashed.
    LeftBy(InstanceId),
}

#[derive(Debug, Clone)]
pub struct RestoreOptions {
    /// From [`Backend::runtime_for`].
    pub runtime: Runtime,
    /// The saved state may hold rate limits, which must be replaced.
    pub had_rate_limits: bool,
    /// Many instances will restore this snapshot, so sharing their memory is worth some preparation.
    pub shared: bool,
}

/// All of it is 0 once the instance is gone.
#[derive(Debug, Clone, Copy, Default)]
pub struct InstanceUsage {
    pub cpu: Duration,
    /// With the page cache that it has filled.
    pub memory_bytes: u64,
    /// The memory that is its alone, which the host can't take back while it runs.
    pub private_memory_bytes: u64,
    /// The data on its disk, whether or not snapshots share it.
    pub disk_bytes: u64,
}

/// A start that fails leaves nothing behind, and must not be cancelled.
#[async_trait]
pub trait Backend: fmt::Debug + Send + Sync {
    fn capabilities(&self) -> &Capabilities;

    /// The runtime that restores the memory which `saved` wrote, or why none here can. Programs that an `imported`
    /// snapshot names are never run.
    fn runtime_for(&self, saved: &Runtime, imported: bool) -> Result<Runtime>;

    async fn boot(&self, spec: &InstanceSpec, disk: BootDisk<'_>) -> Result<Box<dyn Instance>>;

    async fn restore(&self, spec: &InstanceSpec, snapshot: &Pin, options: RestoreOptions) -> Result<Box<dyn Instance>>;

    /// A new disk with the files of a snapshot's disk and nothing else, if the host may read that disk. Otherwise
    /// a guest has to make the copy: see [`BootDisk::SnapshotAndEmpty`]. Blocks.
    fn copy_files(&self, _snapshot: &Pin) -> Result<Option<File>> {
        Ok(None)
    }

    /// Does now what the first shared restore of this snapshot would have to. Blocks.
    fn prepare_shared(&self, snapshot: &Pin) -> Result<()>;

    /// Takes over an instance that an earlier daemon restored from `base`, unless it is gone. Adopt all of them
    /// before the first [`Instance::recover`].
    async fn adopt(&self, spec: &InstanceSpec, record: &InstanceRecord, base: Pin)
    -> Result<Option<Box<dyn Instance>>>;

    /// Removes every instance but those of `running`, and every disk but theirs and those of `crashed`. From then on,
    /// dropping an instance destroys it. Blocks.
    fn sweep(&self, running: &HashSet<InstanceId>, crashed: &HashSet<InstanceId>);

    /// From now on, a dropped instance keeps running, for the next daemon to adopt.
    fn detach(&self);

    /// Asks no guest. Blocks.
    fn usage(&self, id: InstanceId) -> InstanceUsage;

    /// The disk of an instance that runs, or that has left its disk. Only its backend may parse or mount it.
    fn open_disk(&self, id: InstanceId) -> Result<File>;

    /// Removes the disk that an instance has left. Blocks.
    fn remove_disk(&self, id: InstanceId);

    /// Prepares one thing that makes a later start quicker. Returns false if nothing is missing.
    async fn add_spare(&self) -> Result<bool>;

    async fn discard_spares(&self);
}
