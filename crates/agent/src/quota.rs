//! What a tenant may spend on the operator's models in a day.

use anyhow::{Result, ensure};

use crate::store::{self, Store};

const DAY_SECONDS: i64 = 24 * 3600;

/// Gives a tenant's tokens for a day, or None for no limit.
pub type Quota = Box<dyn Fn(&str) -> Option<u64> + Send + Sync>;

pub struct Allowance {
    store: Store,
    tenant: String,
    tokens_per_day: u64,
}

/// A request is charged with an estimate before it is sent. So requests that run side by side can't all pass the
/// quota, and one that is cancelled is not free.
pub struct Charge<'a> {
    allowance: &'a Allowance,
    day: i64,
    estimate: i64,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the tenant has used its quota of {0} model tokens a day, which is renewed at 00:00 UTC; the operator sets it as `model_tokens_per_day`"
)]
pub struct UsedUp(u64);

/// Far enough below SQLite's largest number that no sum overflows.
fn stored(tokens: u64) -> i64 {
    tokens.min(1 << 50).cast_signed()
}

impl Allowance {
    pub fn new(store: &Store, tenant: &str, tokens_per_day: u64) -> Self {
        Self { store: store.clone(), tenant: tenant.into(), tokens_per_day }
    }

    /// Fails with [`UsedUp`] if nothing is left.
    pub async fn charge(&self, estimate: u64) -> Result<Charge<'_>> {
        self.charge_on(store::now() / DAY_SECONDS, stored(estimate)).await
    }

    async fn charge_on(&self, day: i64, estimate: i64) -> Result<Charge<'_>> {
        let has_room = self.store.spend(&self.tenant, day, estimate, stored(self.tokens_per_day)).await?;
        ensure!(has_room, UsedUp(self.tokens_per_day));
        Ok(Charge { allowance: self, day, estimate })
    }
}

impl Charge<'_> {
    /// Replaces the estimate.
    pub async fn settle(self, tokens: u64) -> Result<()> {
        let Allowance { store, tenant, .. } = self.allowance;
        store.spend(tenant, self.day, stored(tokens) - self.estimate, i64::MAX).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_tenants_requests_count_from_when_they_are_sent_until_the_next_day() {
        let store = Store::open(":memory:".as_ref()).unwrap();
        let [own, other, barred] =
            [("a", 100), ("b", 100), ("c", 0)].map(|(name, most)| Allowance::new(&store, name, most));
        let unanswered = own.charge_on(1, 100).await.unwrap();
        assert!(own.charge_on(1, 0).await.err().unwrap().is::<UsedUp>());
        unanswered.settle(99).await.unwrap();
        own.charge_on(1, 1).await.unwrap();
        for (allowance, day, has_room) in [(&own, 1, false), (&other, 1, true), (&barred, 1, false), (&own, 2, true)] {
            assert_eq!(allowance.charge_on(day, 1).await.is_ok(), has_room);
        }
    }
}
