//! One sandbox. Its driver task is the only thing that changes its state; handlers hold a [`Sandbox`], send it
//! orders, and watch its [`View`].
//!
//! ```text
//!              pause                         VM ends, or is gone after a restart
//!   Paused ◀────────── Running ─────────────────────────────────────────────▶ Failed
//!      └─────────────▶ ▲  │  ▲ ◀──────────────────────────────────────────────────┘
//!   resume, any call,  └──┘  rollback, or resume: a boot on its files
//!   or rollback        snapshot, rollback
//! ```
//!
//! Every change commits one catalog row, after the new VM has answered and before the old one goes. So a failure
//! leaves the sandbox as it was, and after a crash each VM either is named by a row or is swept away.

mod checkpoints;
mod crashes;
mod driver;
mod expiry;
mod holdings;
mod identity;
mod lifecycle;
mod pressure;
mod receipt;
mod restoring;
mod snapshotting;
mod stalling;
mod undoing;

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use crashes::Failure;
pub use driver::{Condition, Driver, Parts};
pub use expiry::{InUse, Update};
pub use holdings::Holdings;
pub use identity::Identity;
pub use receipt::Receipt;
use sandtree_store::{Name, Pin, SandboxId, SnapshotId};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    access::Sight,
    admission::{Admission, Patience, Share},
    commands::Commands,
    engine::Verification,
    error::{Error, Reason, Result},
    guest,
    limits::Pairs,
    model::{Defaults, SandboxMeta, SandboxState, SnapshotKind},
};

#[derive(Debug, Clone)]
pub struct View {
    pub meta: Arc<SandboxMeta>,
    pub head: SnapshotId,
    pub tree: SnapshotId,
    pub commands: Arc<Commands>,
}

#[derive(Debug)]
pub struct SnapshotWish {
    pub kind: SnapshotKind,
    pub name: Option<Name>,
    pub labels: Pairs,
    pub expires: Option<SystemTime>,
    /// The key under which the snapshot's id is recorded.
    pub request: Option<String>,
    pub verify: bool,
    /// A pause that the host needs, and that the owner did not ask for.
    pub for_memory: bool,
}

impl SnapshotWish {
    pub fn new(kind: SnapshotKind) -> Self {
        Self { kind, name: None, labels: Pairs::new(), expires: None, request: None, verify: false, for_memory: false }
    }
}

#[derive(Debug)]
pub enum Order {
    Snapshot(SnapshotWish),
    /// A snapshot of the present for forks, which a paused sandbox has already.
    ForkPoint,
    /// With `keep`, that snapshot is taken first. Its [`Receipt`] is recorded under `request`.
    Rollback {
        to: Pin,
        keep: Option<SnapshotWish>,
        request: Option<String>,
    },
    /// Keeps the state that it leaves. Its [`Receipt`] is recorded under `request`.
    Undo {
        /// It goes back only to a snapshot that its caller sees.
        sight: Sight,
        request: Option<String>,
    },
    Update(Update),
    /// Stop holding a snapshot that has been deleted.
    LetGo(SnapshotId),
    Pause,
    /// The host is short of memory.
    PauseForMemory,
    /// Keeps the VM from running until this is cancelled.
    HoldStill(CancellationToken),
    Resume,
    /// Resumes a paused sandbox, but not a failed one: its caller would not learn that the processes are gone.
    Wake,
    /// Undoes [`Order::PauseForMemory`], unless the owner has asked for a pause since.
    WakeAfterShortage,
    Delete,
}

/// What an order left.
#[derive(Debug)]
pub struct Outcome {
    pub view: View,
    pub head: Pin,
    pub zeroed_pages: u64,
    pub verification: Option<Verification>,
    pub receipt: Receipt,
    /// Set by a resume of a failed sandbox.
    pub recovered_from: Option<Failure>,
}

/// With the memory that the order needs, if it needs any.
type Envelope = (Order, Option<Share>, oneshot::Sender<Result<Outcome>>);

#[derive(Debug)]
pub struct Sandbox {
    pub identity: Arc<Identity>,
    view: watch::Receiver<View>,
    orders: mpsc::Sender<Envelope>,
    activity: Arc<expiry::Activity>,
    admission: Arc<Admission>,
    /// Callers who would all start its VM take turns, so that only one asks for the memory.
    starting: tokio::sync::Mutex<()>,
}

impl Deref for Sandbox {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.identity
    }
}

pub fn deleted(id: &SandboxId) -> Error {
    Error::new(Reason::SandboxNotFound, format!("sandbox {id} was deleted"))
}

impl Sandbox {
    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub fn views(&self) -> watch::Receiver<View> {
        self.view.clone()
    }

    pub fn is_paused(&self) -> bool {
        self.view.borrow().meta.state == SandboxState::Paused
    }

    /// Once queued, an order is carried out even if the caller goes away.
    pub async fn order(&self, order: Order) -> Result<Outcome> {
        self.order_within(order, &Patience::default()).await
    }

    /// An order that starts a VM on a full host first waits for room, as long as `patience` lasts.
    pub async fn order_within(&self, order: Order, patience: &Patience) -> Result<Outcome> {
        let _turn = match self.memory_for(&order) {
            Some(_) => Some(self.starting.lock().await),
            None => None,
        };
        let share = match self.memory_for(&order) {
            Some(memory_mib) => tokio::select! {
                biased;
                share = self.admission.wake(&self.tenant, memory_mib, patience) => Some(share?),
                () = self.until_deleted() => None,
            },
            None => None,
        };
        let (reply, outcome) = oneshot::channel();
        self.orders.send((order, share, reply)).await.map_err(|_| deleted(&self.id))?;
        outcome.await.map_err(|_| deleted(&self.id))?
    }

    pub async fn until_deleted(&self) {
        self.orders.closed().await;
    }

    /// Runs `work`, which needs the guest, and wakes the sandbox whenever it is paused meanwhile.
    pub async fn awake<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let keep_awake = async {
            let mut view = self.view.clone();
            while view.wait_for(|view| view.meta.state == SandboxState::Paused).await.is_ok() {
                self.order(Order::Wake).await?;
            }
            Err(deleted(&self.id))
        };
        tokio::select! {
            biased;
            result = work => result,
            result = keep_awake => result,
        }
    }

    /// Runs a program for its answer, as the default user and with the sandbox's environment. See [`guest::errand`].
    pub async fn errand(
        &self,
        argv: &[&str],
        input: Vec<u8>,
        limit: Duration,
        most_bytes: usize,
    ) -> Result<guest::Done> {
        let view = self.woken().await?;
        let Defaults { user, env, cwd, .. } = view.meta.profile.defaults.clone();
        let argv = argv.iter().map(|&word| word.into()).collect();
        let exec = guest::wire::Exec { argv, env, cwd, input: input.into(), ..Default::default() };
        self.awake(guest::errand(view.commands.link.clone(), user, exec, limit, most_bytes)).await
    }

    /// The view of a sandbox that runs, or did a moment ago.
    pub async fn woken(&self) -> Result<View> {
        let view = self.view();
        match view.meta.state {
            SandboxState::Running(_) if view.commands.link.ended().is_none() => Ok(view),
            // If a rollback has just ended that epoch, this waits for the next.
            _ => Ok(self.order(Order::Wake).await?.view),
        }
    }
}
