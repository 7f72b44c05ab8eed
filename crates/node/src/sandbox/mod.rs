//! One sandbox. Its [`SandboxActor`] is the only task that changes its state. Others hold a [`Sandbox`], send it
//! [`Request`]s, and watch its [`SandboxView`].
//!
//! ```text
//!              pause                      guest ends, or is gone after a restart
//!   Paused ◀────────── Running ─────────────────────────────────────────────▶ Failed
//!      └─────────────▶ ▲  │  ▲ ◀──────────────────────────────────────────────────┘
//!   resume, any call,  └──┘  rollback, or resume: a boot on its files
//!   or rollback        snapshot, rollback
//! ```
//!
//! Every change commits one catalog row, after the new guest has answered and before the old one goes. So a failure
//! leaves the sandbox as it was, and after a crash each instance either is named by a row or is removed.

mod actor;
mod checkpoint;
mod command_audit;
mod crash;
mod expiry;
mod freeze;
mod report;
mod request;
mod reservations;
mod restore;
mod snapshot;
mod state;
mod undo;

use std::{fmt, sync::Arc, time::SystemTime};

pub use actor::{SandboxActor, SandboxRecord};
pub use expiry::{Activity, SandboxUpdate};
use parking_lot::Mutex;
pub use report::RollbackReport;
pub use request::{Reply, Request, SnapshotOptions};
pub use reservations::Reservations;
use sandtree_common::{Error, Reason, Result};
use sandtree_guest_client::{Log, commands::Commands, ports::ReversePorts};
use sandtree_net::Egress;
use sandtree_store::{SandboxId, SnapshotId, Tenant};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::{
    model::{SandboxMeta, SandboxState},
    quota::{Deadline, Quotas, Reservation, Resource},
};

#[derive(Debug, Clone)]
pub struct SandboxView {
    pub meta: Arc<SandboxMeta>,
    pub head: SnapshotId,
    pub tree: SnapshotId,
    pub commands: Arc<Commands>,
}

impl SandboxView {
    pub fn is_paused(&self) -> bool {
        self.meta.state == SandboxState::Paused
    }
}

/// With the memory that the request needs, if it needs any.
type Envelope = (Request, Option<Reservation>, oneshot::Sender<Result<Reply>>);

/// What a sandbox keeps through every guest and epoch.
#[derive(Debug)]
pub struct Sandbox {
    pub id: SandboxId,
    pub tenant: Tenant,
    pub log: Arc<Log>,
    pub egress: Arc<Egress>,
    pub reverse_ports: Arc<ReversePorts>,
    pub connections: Arc<Semaphore>,
    pub previews: Arc<Semaphore>,
    pub activity: Activity,
    pub views: watch::Receiver<SandboxView>,
    requests: mpsc::Sender<Envelope>,
    quotas: Arc<Quotas>,
    /// Callers who would all start its guest take turns, so that only one asks for the memory.
    starting: tokio::sync::Mutex<()>,
    /// Lines on their way to the log.
    unwritten: Mutex<String>,
    writing: tokio::sync::Mutex<()>,
}

pub fn deleted(id: &SandboxId) -> Error {
    Error::new(Reason::SandboxNotFound, format!("sandbox {id} was deleted"))
}

impl Sandbox {
    pub fn view(&self) -> SandboxView {
        self.views.borrow().clone()
    }

    /// Once queued, a request is carried out even if the caller goes away.
    pub async fn request(&self, request: Request) -> Result<Reply> {
        self.request_within(request, &Deadline::default()).await
    }

    /// A request that starts a guest on a full host first waits for room, until the deadline.
    pub async fn request_within(&self, request: Request, deadline: &Deadline) -> Result<Reply> {
        let needed_mib = || request.memory_mib(&self.view().meta);
        let _turn = if needed_mib().is_some() { Some(self.starting.lock().await) } else { None };
        let memory = match needed_mib() {
            Some(mib) => tokio::select! {
                biased;
                memory = self.quotas.reserve(Some(&self.tenant), Resource::MemoryMib, mib, deadline) => Some(memory?),
                () = self.until_deleted() => None,
            },
            None => None,
        };
        let (sender, reply) = oneshot::channel();
        self.requests.send((request, memory, sender)).await.map_err(|_| deleted(&self.id))?;
        reply.await.map_err(|_| deleted(&self.id))?
    }

    pub async fn until_deleted(&self) {
        self.requests.closed().await;
    }

    /// Puts a line in the daemon's log, and soon in the sandbox's.
    fn log_event(self: &Arc<Self>, event: impl fmt::Display) {
        let event = event.to_string();
        tracing::info!(sandbox = %self.id, tenant = %self.tenant, event = event.as_str());
        let now = prost_types::Timestamp { nanos: 0, ..SystemTime::now().into() };
        self.unwritten.lock().push_str(&format!("sandtree: {now} {event}\n"));
        let this = self.clone();
        tokio::spawn(async move { this.flush_log().await });
    }

    /// Returns when every event so far is in the log.
    pub async fn flush_log(&self) {
        let _in_order = self.writing.lock().await;
        let lines = std::mem::take(&mut *self.unwritten.lock());
        self.log.append(lines.into()).await;
    }
}
