//! All of a node's sandboxes: making them, finding them, and taking them over at start-up.

mod create;
mod pressure;
mod recovery;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

pub use create::CreateSpec;
use parking_lot::Mutex;
pub use recovery::all_rows;
use sandtree_common::{Error, Reason, Result};
use sandtree_store::{SandboxId, Tenant};

use crate::{
    host::Host,
    model::SandboxState,
    pool::Pools,
    sandbox::{Request, Sandbox, SandboxActor},
};

pub struct SandboxManager {
    host: Arc<Host>,
    pub pools: Pools,
    sandboxes: Mutex<HashMap<SandboxId, Arc<Sandbox>>>,
    /// Read while sandboxes are made, so that draining can wait for them.
    creating: tokio::sync::RwLock<()>,
}

pub fn no_sandbox(id: &str) -> Error {
    Error::new(Reason::SandboxNotFound, format!("there is no sandbox {id:?}"))
}

impl SandboxManager {
    fn list(self: &Arc<Self>, actor: SandboxActor) -> Arc<Sandbox> {
        let (this, id, sandbox) = (self.clone(), actor.sandbox.id.clone(), actor.sandbox.clone());
        // Under the lock, so that nobody finds it before its state is visible, and it can't be unlisted first.
        let mut sandboxes = self.sandboxes.lock();
        // The tenant's ceiling may have changed while its guest was starting.
        sandbox.egress.set_ceiling(self.host.networks.ceiling(&sandbox.tenant));
        actor.spawn(move || drop(this.sandboxes.lock().remove(&id)));
        sandboxes.insert(sandbox.id.clone(), sandbox.clone());
        sandbox
    }

    /// Of any tenant.
    pub fn get_unchecked(&self, id: &str) -> Result<Arc<Sandbox>> {
        let found = id.parse().ok().and_then(|id: SandboxId| self.sandboxes.lock().get(&id).cloned());
        found.ok_or_else(|| no_sandbox(id))
    }

    /// Every tenant's.
    pub fn all_unchecked(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.lock().values().cloned().collect()
    }

    pub fn of(&self, tenant: &Tenant) -> Vec<Arc<Sandbox>> {
        self.sandboxes.lock().values().filter(|sandbox| sandbox.tenant == *tenant).cloned().collect()
    }

    /// Pauses every running sandbox, and returns how many. It must not be cancelled.
    pub async fn drain(&self) -> Result<usize> {
        let _no_new_ones = self.creating.write().await;
        self.host.draining.store(true, Ordering::SeqCst);
        self.pools.empty().await;
        let (mut paused, mut failure) = (0, None);
        // One at a time, since each needs the disk, and none can start again meanwhile.
        for sandbox in self.all_unchecked() {
            let was_running = matches!(sandbox.view().meta.state, SandboxState::Running(_));
            match sandbox.request(Request::Pause).await {
                Ok(_) => paused += usize::from(was_running),
                Err(error) if matches!(error.reason, Reason::SandboxNotFound | Reason::SandboxFailed) => {}
                // The host may stop all the same, so the others must still be saved.
                Err(error) => failure = Some(error.context(format!("could not pause {}", sandbox.id))),
            }
        }
        self.host.draining.store(failure.is_none(), Ordering::SeqCst);
        failure.map_or(Ok(paused), Err)
    }
}
