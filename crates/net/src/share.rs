//! How many connections and lookups a sandbox may have at once, alone and with the others of its tenant.

use std::sync::Arc;

use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

use crate::{limits, outside::Denial};

/// The default is a tenant's. Its clones share it.
#[derive(Debug, Clone)]
pub struct Share {
    connections: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
}

impl Share {
    fn new(connections: usize, lookups: usize) -> Self {
        Self { connections: Semaphore::new(connections).into(), lookups: Semaphore::new(lookups).into() }
    }
}

impl Default for Share {
    fn default() -> Self {
        Self::new(limits::TENANT_CONNECTIONS, limits::TENANT_LOOKUPS)
    }
}

/// The sandbox's and the tenant's.
pub type Permits = [OwnedSemaphorePermit; 2];

#[derive(Debug)]
pub struct Shares {
    sandbox: Share,
    tenant: Share,
}

impl Shares {
    pub fn within(tenant: Share) -> Self {
        Self { sandbox: Share::new(limits::CONNECTIONS, limits::LOOKUPS), tenant }
    }

    pub fn connection(&self) -> Result<Permits, Denial> {
        let take = |share: &Share, who, most| {
            let permit = share.connections.clone().try_acquire_owned();
            permit.map_err(|_| Denial::refused(format!("the {who} has {most} connections open")))
        };
        Ok([
            take(&self.sandbox, "sandbox", limits::CONNECTIONS)?,
            take(&self.tenant, "tenant", limits::TENANT_CONNECTIONS)?,
        ])
    }

    pub async fn lookup(&self) -> Result<Permits, AcquireError> {
        Ok([self.sandbox.lookups.clone().acquire_owned().await?, self.tenant.lookups.clone().acquire_owned().await?])
    }
}
