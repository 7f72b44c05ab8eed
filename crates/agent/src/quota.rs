//! What a tenant may spend on the operator's models in a day.

use anyhow::{Result, ensure};
use sandtree_client::Client;

use crate::store::{self, Store};

const DAY_SECONDS: i64 = 24 * 3600;

pub struct TenantQuota {
    store: Store,
    tenant: String,
    tokens_per_day: u64,
}

/// A request is charged with an estimate before it is sent. So requests that run side by side can't all pass the
/// quota, and one that is cancelled is not free.
pub struct Charge<'a> {
    quota: &'a TenantQuota,
    day: i64,
    estimate: i64,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the tenant has used its quota of {0} model tokens a day, which is renewed at 00:00 UTC; the operator sets it as `model_tokens_per_day`"
)]
pub struct QuotaExceeded(u64);

/// Far enough below SQLite's largest number that no sum overflows.
fn to_sql_integer(tokens: u64) -> i64 {
    tokens.min(1 << 50).cast_signed()
}

impl TenantQuota {
    /// As the daemon has it now, for the tenant that `client` acts in. A tenant with no limit is counted too, since it may
    /// get one later in the day.
    pub async fn current(client: &Client, store: &Store, tenant: &str) -> Result<Self, sandtree_client::Error> {
        Ok(Self::new(
            store,
            tenant,
            client.tenant().await?.quota.unwrap_or_default().model_tokens_per_day.unwrap_or(u64::MAX),
        ))
    }

    fn new(store: &Store, tenant: &str, tokens_per_day: u64) -> Self {
        Self { store: store.clone(), tenant: tenant.into(), tokens_per_day }
    }

    /// Fails with [`QuotaExceeded`] if nothing is left.
    pub async fn charge(&self, estimate: u64) -> Result<Charge<'_>> {
        self.charge_on(store::now() / DAY_SECONDS, to_sql_integer(estimate)).await
    }

    async fn charge_on(&self, day: i64, estimate: i64) -> Result<Charge<'_>> {
        let has_room = self.store.spend(&self.tenant, day, estimate, to_sql_integer(self.tokens_per_day)).await?;
        ensure!(has_room, QuotaExceeded(self.tokens_per_day));
        Ok(Charge { quota: self, day, estimate })
    }
}

impl Charge<'_> {
    /// Replaces the estimate.
    pub async fn settle(self, tokens: u64) -> Result<()> {
        let TenantQuota { store, tenant, .. } = self.quota;
        store.spend(tenant, self.day, to_sql_integer(tokens) - self.estimate, i64::MAX).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_tenants_requests_count_from_when_they_are_sent_until_the_next_day() {
        let store = Store::open(":memory:".as_ref()).unwrap();
        let [own, other, barred] =
            [("a", 100), ("b", 100), ("c", 0)].map(|(name, max)| TenantQuota::new(&store, name, max));
        let unanswered = own.charge_on(1, 100).await.unwrap();
        assert!(own.charge_on(1, 0).await.err().unwrap().is::<QuotaExceeded>());
        unanswered.settle(99).await.unwrap();
        own.charge_on(1, 1).await.unwrap();
        for (quota, day, has_room) in [(&own, 1, false), (&other, 1, true), (&barred, 1, false), (&own, 2, true)] {
            assert_eq!(quota.charge_on(day, 1).await.is_ok(), has_room);
        }
    }
}
