//! All of the daemon's sandboxes: making them, finding them, and taking them over at start-up.

mod making;
mod pressure;
mod recovery;
mod slots;
mod storage;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

pub use making::{Brood, Maker};
use parking_lot::Mutex;
use sandtree_store::{SandboxId, Tenant};
pub use slots::{Slot, Slots};
pub use storage::{Claim, Storage};
use tokio::sync::RwLock;

use crate::{
    admission::Admission,
    engine::Engine,
    error::{Error, Reason, Result},
    model::SandboxState,
    sandbox::{Driver, Order, Sandbox},
};

type ById = HashMap<SandboxId, Arc<Sandbox>>;

#[derive(Debug, Default)]
struct Listed {
    all: ById,
    by_tenant: HashMap<Tenant, ById>,
}

#[derive(Debug)]
pub struct Sandboxes {
    engine: Arc<Engine>,
    pub admission: Arc<Admission>,
    pub storage: Arc<Storage>,
    listed: Mutex<Listed>,
    /// Read while sandboxes are made, so that draining can wait for them.
    making: RwLock<()>,
}

pub fn no_sandbox(id: &str) -> Error {
    Error::new(Reason::SandboxNotFound, format!("there is no sandbox {id:?}"))
}

impl Listed {
    fn insert(&mut self, sandbox: &Arc<Sandbox>) {
        self.all.insert(sandbox.id.clone(), sandbox.clone());
        self.by_tenant.entry(sandbox.tenant.clone()).or_default().insert(sandbox.id.clone(), sandbox.clone());
    }

    fn remove(&mut self, id: &SandboxId) {
        if let Some(sandbox) = self.all.remove(id)
            && let Some(its_tenants) = self.by_tenant.get_mut(&sandbox.tenant)
        {
            its_tenants.remove(id);
            if its_tenants.is_empty() {
                self.by_tenant.remove(&sandbox.tenant);
            }
        }
    }
}

impl Sandboxes {
    fn list(self: &Arc<Self>, driver: Driver, sandbox: Sandbox) -> Arc<Sandbox> {
        let (this, id, sandbox) = (self.clone(), sandbox.id.clone(), Arc::new(sandbox));
        self.listed.lock().insert(&sandbox);
        tokio::spawn(driver.run(move || this.listed.lock().remove(&id)));
        sandbox
    }

    /// Of any tenant. A handler asks its call instead.
    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>> {
        let found = id.parse().ok().and_then(|id: SandboxId| self.listed.lock().all.get(&id).cloned());
        found.ok_or_else(|| no_sandbox(id))
    }

    /// Every tenant's.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.listed.lock().all.values().cloned().collect()
    }

    pub fn of(&self, tenant: &Tenant) -> Vec<Arc<Sandbox>> {
        self.listed.lock().by_tenant.get(tenant).into_iter().flat_map(HashMap::values).cloned().collect()
    }

    /// What counts against the tenant's quota of stored bytes.
    pub async fn stored_bytes(&self, tenant: &Tenant) -> Result<u64> {
        self.storage.stored_bytes(tenant).await
    }

    /// Pauses every running sandbox, and returns how many. It must not be cancelled.
    pub async fn drain(&self) -> Result<usize> {
        let _no_new_ones = self.making.write().await;
        self.engine.draining.store(true, Ordering::SeqCst);
        self.engine.stand_down().await;
        let (mut paused, mut failure) = (0, None);
        // One at a time, since each needs the disk, and none can start again meanwhile.
        for sandbox in self.all() {
            let was_running = matches!(sandbox.view().meta.state, SandboxState::Running(_));
            match sandbox.order(Order::Pause).await {
                Ok(_) => paused += usize::from(was_running),
                Err(error) if matches!(error.reason, Reason::SandboxNotFound | Reason::SandboxFailed) => {}
                // The host may stop all the same, so the others must still be saved.
                Err(error) => failure = Some(error.context(format!("could not pause {}", sandbox.id))),
            }
        }
        self.engine.draining.store(failure.is_none(), Ordering::SeqCst);
        failure.map_or(Ok(paused), Err)
    }
}
