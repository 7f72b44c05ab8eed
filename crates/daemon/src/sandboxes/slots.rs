//! Turns at something scarce, so that no one tenant can take them all.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use sandtree_store::Tenant;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Reason, Result};

/// The host has room for this many tenants that each take all they may.
const GREEDY_TENANTS: usize = 8;

#[derive(Debug)]
pub struct Slots {
    /// What is going on in them, for a message.
    what: &'static str,
    per_tenant: usize,
    tenants: Mutex<HashMap<Tenant, Weak<Semaphore>>>,
    host: Arc<Semaphore>,
}

#[derive(Debug)]
pub struct Slot(#[expect(dead_code, reason = "held, not read")] [OwnedSemaphorePermit; 2]);

impl Slots {
    pub fn new(per_tenant: usize, what: &'static str) -> Self {
        let host = Arc::new(Semaphore::new(per_tenant * GREEDY_TENANTS));
        Self { what, per_tenant, tenants: Mutex::default(), host }
    }

    fn of(&self, tenant: &Tenant) -> Arc<Semaphore> {
        let mut tenants = self.tenants.lock();
        tenants.retain(|_, slots| slots.strong_count() > 0);
        let slots = tenants.get(tenant).and_then(Weak::upgrade);
        let slots = slots.unwrap_or_else(|| Arc::new(Semaphore::new(self.per_tenant)));
        tenants.insert(tenant.clone(), Arc::downgrade(&slots));
        slots
    }

    /// Waits for a slot until `giving_up` is ready.
    pub async fn take(&self, tenant: &Tenant, giving_up: impl Future<Output = ()>) -> Result<Slot> {
        let mut giving_up = std::pin::pin!(giving_up);
        let mut take = async |slots: Arc<Semaphore>, most: usize, whose: &str| {
            // Unconstrained, or a busy task would be told to wait for a slot that is free.
            tokio::select! {
                biased;
                Ok(permit) = tokio::task::unconstrained(slots.acquire_owned()) => Ok(permit),
                () = &mut giving_up => Err(Error::new(Reason::LimitReached, format!("{most} {} already, {whose}", self.what))),
            }
        };
        let own = take(self.of(tenant), self.per_tenant, "for this tenant").await?;
        Ok(Slot([own, take(self.host.clone(), self.per_tenant * GREEDY_TENANTS, "on this host").await?]))
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;
    use crate::limits;

    #[tokio::test]
    async fn a_tenant_that_has_all_its_slots_leaves_others_theirs() {
        let (slots, mut held) = (Slots::new(limits::INSPECTORS, "are busy"), Vec::new());
        let take = async |tenant: usize| slots.take(&format!("t{tenant}").parse().unwrap(), ready(())).await;
        for tenant in 0..GREEDY_TENANTS {
            for _ in 0..limits::INSPECTORS {
                held.push(take(tenant).await.unwrap());
            }
            assert_eq!(take(tenant).await.unwrap_err().message, "16 are busy already, for this tenant");
        }
        assert_eq!(take(GREEDY_TENANTS).await.unwrap_err().message, "128 are busy already, on this host");
        held.pop();
        take(GREEDY_TENANTS).await.unwrap();
    }
}
