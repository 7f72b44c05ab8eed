//! One running instance, and the steps of its snapshot: `flush_disk`, `pause`, `capture`, `resume`, then `commit`.

use std::{fs::File, io, sync::Arc};

use async_trait::async_trait;
use sandtree_common::{Error, Result};
use sandtree_net::Egress;
use sandtree_store::{Digest, Draft, NewSnapshot, Pin};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    records::{CrashCause, InstanceRecord, Runtime},
    size::Size,
};

/// A sandbox's limits beside its size. 0 is the guest agent's default for processes, and no limit for the others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct SandboxLimits {
    pub processes: u32,
    pub disk_bytes_per_second: u64,
    pub network_bytes_per_second: u64,
}

impl SandboxLimits {
    pub fn has_rates(self) -> bool {
        self.disk_bytes_per_second != 0 || self.network_bytes_per_second != 0
    }
}

#[derive(Debug, Clone)]
pub struct InstanceSpec {
    pub host_name: String,
    /// Its parts, the lowest first.
    pub image: Vec<Digest>,
    pub size: Size,
    pub limits: SandboxLimits,
    /// Without one, it has no network.
    pub egress: Option<Arc<Egress>>,
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static> Stream for T {}

/// Makes streams to an instance's guest agent. A snapshot may cut a stream with no sign of that on it.
#[async_trait]
pub trait Dialer: Send + Sync {
    /// A snapshot can swallow the attempt, so give it a deadline.
    async fn dial(&self) -> io::Result<Box<dyn Stream>>;

    /// Whether a dial may come at once after a start or a snapshot, without [`Self::reconnect_requested`].
    fn is_always_ready(&self) -> bool {
        false
    }

    /// Returns when the guest agent says that it has no connection. Any process in the guest can say so.
    async fn reconnect_requested(&self);

    /// Closes the streams that the caller has dropped, which a dialer may keep open until then.
    fn close_dropped(&self);
}

#[async_trait]
pub trait Instance: Send + Sync {
    fn record(&self) -> InstanceRecord;

    fn dialer(&self) -> Arc<dyn Dialer>;

    /// The guest can write to it without bound. It ends with the instance.
    fn console(&self) -> Result<Box<dyn AsyncRead + Unpin + Send>>;

    /// Applies another spec's host name, limits and network.
    async fn limit(&mut self, spec: &InstanceSpec) -> Result<()>;

    /// Ends its connections to other hosts at once.
    fn disconnect_network(&mut self);

    /// Stops it from running until [`Self::recover`], with no snapshot.
    fn freeze(&self) -> Result<()>;

    /// Writes the disk out while the instance runs, which shortens the pause.
    async fn flush_disk(&self) -> Result<()>;

    /// Stops it for [`Self::capture`], which must follow.
    async fn pause(&self) -> Result<()>;

    /// Takes the state, memory and disk of a paused instance. Until a capture is committed, the next one covers its
    /// changes too.
    async fn capture(&mut self, draft: Draft, options: CaptureOptions) -> Result<Box<dyn Capture>>;

    async fn resume(&self) -> Result<()>;

    /// Makes it run, from whatever state it is in. Returns whether its streams may have been cut.
    async fn recover(&self) -> Result<bool>;

    /// The second disk of [`crate::BootDisk::SnapshotAndEmpty`].
    fn open_second_disk(&self) -> Result<File>;

    /// Waits until it ends by itself. Safe to cancel.
    async fn ended(&self);

    /// For an instance that has ended: who is to blame, and why, given the end of its console.
    async fn diagnose(&self, console: &str) -> (CrashCause, Error);

    /// Ends it, and removes all that it had on the host. A disk that is kept is for [`crate::BootDisk::LeftBy`].
    async fn destroy(self: Box<Self>, keep_disk: bool);
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CaptureOptions {
    /// The commit compares what it stored with all of the memory.
    pub verify: bool,
    /// The guest agent has said that it has no process and no task, so a new agent could take its place.
    pub idle: bool,
    /// Leaves the processes out. Only for a backend that doesn't save every process.
    pub files_only: bool,
}

/// Adds what the node knows to a new snapshot.
pub type Describe = Box<dyn FnOnce(&mut NewSnapshot<'_>) + Send>;

/// A snapshot that is out of its instance, and not yet in the store.
pub trait Capture: Send + Sync {
    /// What a restore of it will need.
    fn runtime(&self) -> Runtime;

    /// Makes it durable. Blocks.
    fn commit(self: Box<Self>, parent: Option<&Pin>, describe: Describe) -> Result<Committed>;
}

#[derive(Debug)]
pub struct Committed {
    pub snapshot: Pin,
    /// The snapshot is stored even if its verification could not be made.
    pub verification: Option<Result<Verification>>,
}

#[derive(Debug, Default)]
pub struct Verification {
    pub compared_pages: u64,
    /// Zero now, and not in the parent.
    pub zeroed_pages: u64,
    pub differing_pages: u64,
    pub differing_bytes: u64,
}
