//! Each tenant's request rate. A tenant that has been quiet can send one second's worth at once.

use std::{
    collections::HashMap,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use super::caller::Account;

const BURST: Duration = Duration::from_secs(1);

/// When each tenant's calls so far will have been paid for.
#[derive(Debug, Default)]
pub struct Rates(HashMap<Account, Instant>);

impl Rates {
    /// Counts a call, or says how soon there is room for one.
    pub fn spend(&mut self, account: Account, per_second: NonZeroU32, now: Instant) -> Result<(), Duration> {
        // An issuer of JWTs can name any number of tenants.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, paid| *paid > now);
        }
        let paid = self.0.entry(account).or_insert(now);
        let next = (*paid).max(now) + BURST / per_second.get();
        if next > now + BURST {
            return Err(next - (now + BURST));
        }
        *paid = next;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::caller::Class;

    #[test]
    fn a_tenant_gets_its_rate_and_no_more_whatever_others_do() {
        let (mut rates, start, ten) = (Rates::default(), Instant::now(), NonZeroU32::new(10).unwrap());
        let account = |tenant: &str| Account { tenant: tenant.parse().unwrap(), class: Class::User };
        let mut spend = |tenant: &str, millis| rates.spend(account(tenant), ten, start + Duration::from_millis(millis));
        assert!((0..10).all(|_| spend("busy", 0).is_ok()));
        assert!((0..100).all(|other| spend(&format!("t{other}"), 0).is_ok()));
        assert_eq!(spend("busy", 30), Err(Duration::from_millis(70)));
        assert_eq!((31..=5000).filter(|&millis| spend("busy", millis).is_ok()).count(), 50);
        assert_eq!((0..20).filter(|_| spend("busy", 60_000).is_ok()).count(), 10);
    }
}
