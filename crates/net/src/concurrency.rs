//! How many connections and lookups a sandbox may have at once, alone and with the others of its tenant.

use std::sync::Arc;

use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

use crate::{error::Denial, limits};

/// The default is a tenant's. Its clones share it.
#[derive(Debug, Clone)]
pub struct ConcurrencyLimits {
    connections: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
}

impl ConcurrencyLimits {
    fn new(connections: usize, lookups: usize) -> Self {
        Self { connections: Semaphore::new(connections).into(), lookups: Semaphore::new(lookups).into() }
    }
}

impl Default for ConcurrencyLimits {
    fn default() -> Self {
        Self::new(limits::TENANT_CONNECTIONS, limits::TENANT_LOOKUPS)
    }
}

/// The sandbox's and the tenant's.
pub type Permits = [OwnedSemaphorePermit; 2];

#[derive(Debug)]
pub struct SandboxLimits {
    sandbox: ConcurrencyLimits,
    tenant: ConcurrencyLimits,
}

impl SandboxLimits {
    pub fn new(tenant: ConcurrencyLimits) -> Self {
        Self { sandbox: ConcurrencyLimits::new(limits::CONNECTIONS, limits::LOOKUPS), tenant }
    }

    pub fn connection(&self) -> Result<Permits, Denial> {
        let take = |of: &ConcurrencyLimits, who, limit| {
            let permit = of.connections.clone().try_acquire_owned();
            permit.map_err(|_| Denial::refused(format!("the {who} has {limit} connections open")))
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
