//! Request rates. A caller that has been quiet can send one second's worth at once.

use std::{convert::Infallible, num::NonZeroU32, sync::Arc, time::Duration};

use governor::{
    RateLimiter,
    clock::{Clock, DefaultClock},
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use quick_cache::sync::Cache;
use sandtree_node::{Caller, Role};
use sandtree_store::{SandboxId, Tenant};

/// An issuer of JWTs can name any number of tenants.
const COUNTED_GROUPS: usize = 16_384;

/// All the tokens for single sandboxes of one tenant get this many times what one sandbox's get.
const BUSY_SANDBOXES: NonZeroU32 = NonZeroU32::new(4).unwrap();

/// Callers whose requests and connections count together. What a tenant hands to others is counted apart, so that its
/// holder can lock out neither the tenant nor the holders of other sandboxes' tokens.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Group {
    Role(Tenant, Role),
    Sandbox(SandboxId, Role),
    AllSandboxes(Tenant),
    Previews(Tenant),
}

impl Group {
    /// An admin has none, since the operator must get through to a tenant that is flooding the daemon.
    pub fn of(Caller { tenant, role, sandbox, .. }: &Caller) -> Vec<Self> {
        match sandbox {
            _ if *role == Role::Admin => Vec::new(),
            None => vec![Self::Role(tenant.clone(), *role)],
            Some(id) => vec![Self::Sandbox(id.clone(), *role), Self::AllSandboxes(tenant.clone())],
        }
    }
}

type Limiter<C> = RateLimiter<NotKeyed, InMemoryState, C, NoOpMiddleware<<C as Clock>::Instant>>;

pub struct Rates<C: Clock = DefaultClock>(Cache<(Group, NonZeroU32), Arc<Limiter<C>>>, C);

impl<C: Clock + Clone> Rates<C> {
    pub fn new(clock: C) -> Self {
        Self(Cache::new(COUNTED_GROUPS), clock)
    }

    /// Counts a call, or says how soon there is room for one.
    pub fn count(&self, caller: &Caller, per_second: NonZeroU32) -> Result<(), Duration> {
        Group::of(caller).into_iter().try_for_each(|group| {
            let is_shared = matches!(group, Group::AllSandboxes(_));
            let rate = if is_shared { per_second.saturating_mul(BUSY_SANDBOXES) } else { per_second };
            let new = || Limiter::direct_with_clock(governor::Quota::per_second(rate), self.1.clone());
            let Ok(limiter) = self.0.get_or_insert_with(&(group, rate), || Ok::<_, Infallible>(new().into()));
            limiter.check().map_err(|until| until.wait_time_from(self.1.now()))
        })
    }
}

#[cfg(test)]
mod tests {
    use governor::clock::FakeRelativeClock;

    use super::*;

    #[test]
    fn one_sandboxs_token_takes_no_more_than_its_own_rate_and_all_of_them_four_times_that() {
        let (rates, ten) = (Rates::new(FakeRelativeClock::default()), NonZeroU32::new(10).unwrap());
        let user = Caller::new(Tenant::default(), Role::User, "test");
        let admitted = |caller: &Caller| (0..100).filter(|_| rates.count(caller, ten).is_ok()).count();
        let each = [(); 5].map(|()| admitted(&Caller { sandbox: Some(SandboxId::random()), ..user.clone() }));
        assert_eq!((each, admitted(&user)), ([10, 10, 10, 10, 0], 10));
    }

    #[test]
    fn a_tenant_gets_its_rate_and_no_more_whatever_others_do() {
        let (clock, ten) = (FakeRelativeClock::default(), NonZeroU32::new(10).unwrap());
        let rates = Rates::new(clock.clone());
        let count_after = |millis, tenant: &str| {
            clock.advance(Duration::from_millis(millis));
            rates.count(&Caller::new(tenant.parse().unwrap(), Role::User, "test"), ten)
        };
        assert!((0..10).all(|_| count_after(0, "busy").is_ok()));
        assert!((0..100).all(|other| count_after(0, &format!("t{other}")).is_ok()));
        assert_eq!(count_after(30, "busy"), Err(Duration::from_millis(70)));
        assert_eq!((31..=5000).filter(|_| count_after(1, "busy").is_ok()).count(), 50);
        clock.advance(Duration::from_secs(55));
        assert_eq!((0..20).filter(|_| count_after(0, "busy").is_ok()).count(), 10);
    }
}
