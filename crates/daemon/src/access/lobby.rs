//! Counts connections. Each is a stranger until it has carried a good token, and then it is that token's tenant's.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use sandtree_store::Tenant;
use tokio_util::sync::CancellationToken;

use super::{
    Caller,
    caller::{Account, Class},
};
use crate::error::{Error, Reason, Result};

const STRANGERS: usize = 512;
const CONNECTIONS_PER_TENANT: usize = 1024;

#[derive(Debug, Default)]
pub struct Lobby(Mutex<Counts>);

#[derive(Debug, Default)]
struct Counts {
    arrivals: u64,
    strangers: BTreeMap<u64, CancellationToken>,
    accounts: HashMap<Account, usize>,
}

/// One connection. It is in the extensions of each of its requests.
#[derive(Debug, Clone)]
pub struct Visitor(Arc<Visit>);

#[derive(Debug)]
struct Visit {
    lobby: Arc<Lobby>,
    number: u64,
    pushed_out: CancellationToken,
    /// Set once it is no stranger, with what it counts against.
    known: OnceLock<Option<Account>>,
}

impl Lobby {
    /// One stranger too many pushes the oldest out. Refusing the newest would let idle connections shut everybody out.
    pub fn enter(self: &Arc<Self>) -> Visitor {
        let (counts, pushed_out) = (&mut *self.0.lock(), CancellationToken::new());
        if counts.strangers.len() >= STRANGERS
            && let Some((_, oldest)) = counts.strangers.pop_first()
        {
            oldest.cancel();
        }
        counts.arrivals += 1;
        counts.strangers.insert(counts.arrivals, pushed_out.clone());
        Visitor(Arc::new(Visit { lobby: self.clone(), number: counts.arrivals, pushed_out, known: Default::default() }))
    }
}

impl Visitor {
    /// Lets a connection stay that has shown a preview URL. With no tenant it is not counted.
    pub fn welcome(&self, tenant: Option<&Tenant>) -> Result<()> {
        self.stay(|| tenant.map(|tenant| Account { tenant: tenant.clone(), class: Class::Preview }))
    }

    /// Lets a connection stay that has shown a token.
    pub fn welcome_caller(&self, caller: &Caller) -> Result<()> {
        self.stay(|| caller.account())
    }

    fn stay(&self, account: impl FnOnce() -> Option<Account>) -> Result<()> {
        let Visit { lobby, number, known, .. } = &*self.0;
        let counts = &mut *lobby.0.lock();
        if known.get().is_some() {
            return Ok(());
        }
        let account = account();
        if let Some(account) = &account {
            let open = counts.accounts.entry(account.clone()).or_default();
            if *open >= CONNECTIONS_PER_TENANT {
                let message = format!("tenant {} has {open} connections open, which is the most", account.tenant);
                return Err(Error::new(Reason::LimitReached, message));
            }
            *open += 1;
        }
        counts.strangers.remove(number);
        known.get_or_init(|| account);
        Ok(())
    }

    /// Returns when the connection has to go: it was pushed out, or is still a stranger after `patience`.
    pub async fn unwelcome(&self, patience: Duration) {
        let _ = tokio::time::timeout(patience, self.0.pushed_out.cancelled()).await;
        if self.0.known.get().is_some() {
            std::future::pending().await
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let counts = &mut *self.lobby.0.lock();
        counts.strangers.remove(&self.number);
        if let Some(Some(account)) = self.known.get()
            && let Some(open) = counts.accounts.remove(account).filter(|&open| open > 1)
        {
            counts.accounts.insert(account.clone(), open - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn must_go(visitor: &Visitor) -> bool {
        visitor.unwelcome(Duration::MAX).now_or_never().is_some()
    }

    #[tokio::test]
    async fn one_stranger_too_many_pushes_out_the_oldest_stranger() {
        let lobby = Arc::new(Lobby::default());
        let known = lobby.enter();
        known.welcome(None).unwrap();
        let strangers: Vec<_> = (0..STRANGERS).map(|_| lobby.enter()).collect();
        assert!(!must_go(&strangers[0]));
        let newest = lobby.enter();
        assert_eq!([&known, &strangers[0], &strangers[1], &newest].map(must_go), [false, true, false, false]);
    }

    #[test]
    fn a_tenants_connection_past_its_limit_is_refused_until_another_closes() {
        let (lobby, tenant) = (Arc::new(Lobby::default()), Tenant::default());
        let connect =
            |tenant| Ok::<_, Error>(lobby.enter()).and_then(|visitor| visitor.welcome(tenant).map(|()| visitor));
        let mut open: Vec<_> = (0..CONNECTIONS_PER_TENANT).map(|_| connect(Some(&tenant)).unwrap()).collect();
        assert_eq!(connect(Some(&tenant)).unwrap_err().reason, Reason::LimitReached);
        assert!(open[0].welcome(Some(&tenant)).is_ok() && connect(None).is_ok());
        lobby.enter().welcome_caller(&Caller::new(tenant.clone(), crate::access::Role::User, "")).unwrap();
        open.pop();
        connect(Some(&tenant)).unwrap();
        drop(open);
        assert!(lobby.0.lock().accounts.is_empty() && lobby.0.lock().strangers.is_empty());
    }
}
