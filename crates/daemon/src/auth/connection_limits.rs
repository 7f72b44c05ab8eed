//! Counts connections. Each is unauthenticated until it has carried a good token, and then it is that token's tenant's.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use sandtree_common::{Result, ensure};
use tokio_util::sync::CancellationToken;

use super::Group;

const UNAUTHENTICATED: usize = 512;
const CONNECTIONS_PER_TENANT: usize = 1024;
const CONNECTIONS_PER_SANDBOX: usize = 256;

#[derive(Debug, Default)]
pub struct ConnectionLimits(Mutex<Counts>);

#[derive(Debug, Default)]
struct Counts {
    arrivals: u64,
    unauthenticated: BTreeMap<u64, CancellationToken>,
    groups: HashMap<Group, usize>,
}

/// One connection. It is in the extensions of each of its requests.
#[derive(Debug, Clone)]
pub struct Connection(Arc<State>);

#[derive(Debug)]
struct State {
    limits: Arc<ConnectionLimits>,
    number: u64,
    evicted: CancellationToken,
    /// Set once it is authenticated, with what it counts against.
    known: OnceLock<Vec<Group>>,
}

impl ConnectionLimits {
    /// One too many evicts the oldest. Refusing the newest would let idle connections shut everybody out.
    pub fn enter(self: &Arc<Self>) -> Connection {
        let (counts, evicted) = (&mut *self.0.lock(), CancellationToken::new());
        if counts.unauthenticated.len() >= UNAUTHENTICATED
            && let Some((_, oldest)) = counts.unauthenticated.pop_first()
        {
            oldest.cancel();
        }
        counts.arrivals += 1;
        counts.unauthenticated.insert(counts.arrivals, evicted.clone());
        let state = State { limits: self.clone(), number: counts.arrivals, evicted, known: OnceLock::new() };
        Connection(Arc::new(state))
    }
}

impl Connection {
    /// Lets a connection stay that has shown a token or a preview URL. With no group it is not counted.
    pub fn authenticated(&self, groups: &[Group]) -> Result<()> {
        let State { limits, number, known, .. } = &*self.0;
        let counts = &mut *limits.0.lock();
        if known.get().is_some() {
            return Ok(());
        }

        for group in groups {
            let is_one = matches!(group, Group::Sandbox(..));
            let most = if is_one { CONNECTIONS_PER_SANDBOX } else { CONNECTIONS_PER_TENANT };
            let open = counts.groups.get(group).copied().unwrap_or(0);
            ensure!(open < most, LimitReached, "callers like this one have {open} connections open, which is the most");
        }
        groups.iter().for_each(|group| *counts.groups.entry(group.clone()).or_default() += 1);
        counts.unauthenticated.remove(number);
        known.get_or_init(|| groups.into());
        Ok(())
    }

    /// Returns when the connection has to go: it was evicted, or is still unauthenticated after `deadline`.
    pub async fn until_evicted(&self, deadline: Duration) {
        let _ = tokio::time::timeout(deadline, self.0.evicted.cancelled()).await;
        if self.0.known.get().is_some() {
            std::future::pending().await
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let counts = &mut *self.limits.0.lock();
        counts.unauthenticated.remove(&self.number);
        for group in self.known.take().into_iter().flatten() {
            if let Some(open) = counts.groups.remove(&group).filter(|&open| open > 1) {
                counts.groups.insert(group, open - 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use sandtree_common::Reason;
    use sandtree_node::{Caller, Role};
    use sandtree_store::{SandboxId, Tenant};

    use super::*;

    fn previews(tenant: Option<&Tenant>) -> Vec<Group> {
        tenant.cloned().map(Group::Previews).into_iter().collect()
    }

    #[test]
    fn one_sandboxs_connections_leave_room_for_anothers() {
        let limits = Arc::new(ConnectionLimits::default());
        let connect = |sandbox: &SandboxId| {
            let (connection, sandbox) = (limits.enter(), Some(sandbox.clone()));
            connection
                .authenticated(&Group::of(&Caller { sandbox, ..Caller::new(Tenant::default(), Role::User, "") }))
                .map(|()| connection)
        };
        let busy = SandboxId::random();
        let _open: Vec<_> = (0..CONNECTIONS_PER_SANDBOX).map(|_| connect(&busy).unwrap()).collect();
        assert_eq!(connect(&busy).unwrap_err().reason, Reason::LimitReached);
        let others = (CONNECTIONS_PER_SANDBOX..CONNECTIONS_PER_TENANT).map(|_| connect(&SandboxId::random()).unwrap());
        let _others: Vec<_> = others.collect();
        assert_eq!(connect(&SandboxId::random()).unwrap_err().reason, Reason::LimitReached);
    }

    fn is_evicted(connection: &Connection) -> bool {
        connection.until_evicted(Duration::MAX).now_or_never().is_some()
    }

    #[tokio::test]
    async fn one_unauthenticated_connection_too_many_evicts_the_oldest() {
        let limits = Arc::new(ConnectionLimits::default());
        let known = limits.enter();
        known.authenticated(&[]).unwrap();
        let unauthenticated: Vec<_> = (0..UNAUTHENTICATED).map(|_| limits.enter()).collect();
        assert!(!is_evicted(&unauthenticated[0]));
        let newest = limits.enter();
        assert_eq!(
            [&known, &unauthenticated[0], &unauthenticated[1], &newest].map(is_evicted),
            [false, true, false, false]
        );
    }

    #[test]
    fn a_tenants_connection_past_its_limit_is_refused_until_another_closes() {
        let (limits, tenant) = (Arc::new(ConnectionLimits::default()), Tenant::default());
        let connect = |tenant| {
            Ok::<_, sandtree_common::Error>(limits.enter())
                .and_then(|connection| connection.authenticated(&previews(tenant)).map(|()| connection))
        };
        let mut open: Vec<_> = (0..CONNECTIONS_PER_TENANT).map(|_| connect(Some(&tenant)).unwrap()).collect();
        assert_eq!(connect(Some(&tenant)).unwrap_err().reason, Reason::LimitReached);
        assert!(open[0].authenticated(&previews(Some(&tenant))).is_ok() && connect(None).is_ok());
        limits.enter().authenticated(&Group::of(&Caller::new(tenant.clone(), Role::User, ""))).unwrap();
        open.pop();
        connect(Some(&tenant)).unwrap();
        drop(open);
        assert!(limits.0.lock().groups.is_empty() && limits.0.lock().unauthenticated.is_empty());
    }
}
