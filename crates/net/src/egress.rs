//! One sandbox's access to the network: its policy, its limits, and the answers to its DNS queries.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddrV4},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{
    Ceiling, ConcurrencyLimits, Connector, Policy, Secret, SideEffects,
    concurrency::SandboxLimits,
    connection_log::{ConnectionLog, Entry},
    connector::Addresses,
    dns::{Answer, Kind, Query},
    error::Denial,
    limits,
    names::{self, NameTable},
    rule::{Domain, Host, Target},
};

/// A guest connects just after it has asked for the name, and one lookup serves both.
const LOOKUP_TTL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Resolve,
    Connect,
    /// A packet that is not TCP.
    Send,
    /// An HTTP request that was not passed on.
    Request,
    /// Ending a connection's TLS, to add secrets.
    Intercept,
    Close,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome<'a> {
    /// With the address that was dialled, or the names of the secrets.
    Allowed(&'a str),
    Refused(&'a str),
    Failed(&'a str),
    Closed {
        sent: u64,
        received: u64,
        took: Duration,
    },
}

/// What the proxy needs from whoever owns the sandbox. No call may block.
pub trait Owner: fmt::Debug + Send + Sync {
    fn tenant_limits(&self) -> ConcurrencyLimits;
    /// The one to start with. [`Egress::set_ceiling`] replaces it.
    fn ceiling(&self) -> &Ceiling;
    fn secret(&self, name: &str) -> Option<Arc<Secret>>;
    fn record(&self, action: Action, target: &str, outcome: Outcome<'_>);
}

/// A connection among a sandbox's side effects.
#[derive(Debug)]
pub struct Tracked(Arc<ConnectionLog>, Entry);

impl Tracked {
    pub fn sent(&self) {
        self.0.sent(&self.1);
    }
}

/// Lives as long as its sandbox, through every rollback and pause.
#[derive(Debug)]
pub struct Egress {
    pub(crate) connector: Arc<Connector>,
    pub(crate) policy: watch::Sender<Policy>,
    pub(crate) log: Arc<ConnectionLog>,
    pub(crate) sent: AtomicU64,
    pub(crate) received: AtomicU64,
    /// What `policy` was made from. Held while that is replaced.
    requested: Mutex<(Policy, Ceiling)>,
    owner: Box<dyn Owner>,
    names: Mutex<NameTable>,
    pub(crate) concurrency: SandboxLimits,
    /// The rate limit: each attempt moves this on, and the guest waits while it is too far ahead of the clock.
    busy_until: Mutex<Instant>,
}

impl Egress {
    /// It keeps one file in `folder`.
    pub fn new(connector: Arc<Connector>, owner: impl Owner + 'static, folder: &Path, policy: Policy) -> Arc<Self> {
        Arc::new(Self {
            connector,
            policy: watch::Sender::new(owner.ceiling().narrow(policy.clone())),
            requested: Mutex::new((policy, owner.ceiling().clone())),
            log: ConnectionLog::open(folder),
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
            concurrency: SandboxLimits::new(owner.tenant_limits()),
            owner: Box::new(owner),
            names: Mutex::default(),
            busy_until: Mutex::new(Instant::now()),
        })
    }

    /// Resets the connections that it doesn't allow.
    pub fn set_policy(&self, policy: Policy) {
        let (requested, ceiling) = &mut *self.requested.lock();
        *requested = policy;
        self.policy.send_replace(ceiling.narrow(requested.clone()));
    }

    /// Resets the connections that it doesn't allow. A wider one gives back what the last one took from the policy.
    pub fn set_ceiling(&self, new: Ceiling) {
        let (requested, ceiling) = &mut *self.requested.lock();
        *ceiling = new;
        self.policy.send_replace(ceiling.narrow(requested.clone()));
    }

    /// The one in force: what the owner's ceiling leaves of the one that was set.
    pub fn policy(&self) -> Policy {
        self.policy.borrow().clone()
    }

    /// Lists a connection that leaves the sandbox by another way among its side effects.
    pub fn track(&self, host: &str, port: u16) -> Tracked {
        Tracked(self.log.clone(), self.log.opened(host, port))
    }

    /// The connections that were opened, or sent data, at this time or later.
    pub fn since(&self, time: SystemTime) -> SideEffects {
        self.log.since(time)
    }

    /// Sent and received, under this daemon.
    pub fn bytes(&self) -> (u64, u64) {
        (self.sent.load(Relaxed), self.received.load(Relaxed))
    }

    pub(crate) fn record(&self, action: Action, target: &dyn fmt::Display, outcome: Outcome<'_>) {
        self.owner.record(action, &target.to_string(), outcome);
    }

    pub(crate) fn deny(&self, action: Action, target: &dyn fmt::Display, denial: &Denial) {
        self.count_against_rate(limits::REFUSAL_COST);
        let outcome = match denial {
            Denial::Refused(why) => Outcome::Refused(why),
            Denial::NoSuchName => Outcome::Failed("there is no such name"),
            Denial::Failed(why) => Outcome::Failed(why),
        };
        self.record(action, target, outcome);
    }

    pub(crate) fn count_against_rate(&self, cost: Duration) {
        let mut busy_until = self.busy_until.lock();
        *busy_until = Instant::now().max(*busy_until) + cost;
    }

    /// Waits while the guest is past its rate.
    pub(crate) async fn wait_for_rate_limit(&self) {
        loop {
            let busy_until = *self.busy_until.lock();
            if busy_until <= Instant::now() + limits::BURST {
                return;
            }
            sleep_until(busy_until - limits::BURST).await;
        }
    }

    /// The secrets for a request to `target`, as of now, with their names.
    pub(crate) fn secrets(&self, target: &Target) -> Vec<(String, Arc<Secret>)> {
        let policy = self.policy.borrow();
        let found = policy.secrets().iter().filter_map(|name| Some((name, self.owner.secret(name)?)));
        found.filter(|(_, secret)| secret.is_for(target)).map(|(name, secret)| (name.clone(), secret)).collect()
    }

    pub(crate) async fn answer(&self, query: &Query) -> Answer {
        let Some(name) = &query.name else {
            self.deny(Action::Resolve, &"(not a host name)", &Denial::refused("only host names are looked up"));
            return Answer::NoSuchName;
        };
        let allowed = self.policy.borrow().check_name(name).map_err(Denial::refused);
        let answer = match (allowed, query.kind) {
            (Ok(()), Kind::Ipv4) => {
                self.look_up(name).await.map(|(virtual_address, _)| Answer::Address(virtual_address))
            }
            (Ok(()), _) => Ok(Answer::Nothing),
            // It comes with a query for IPv4, and one entry in the audit log will do.
            (Err(_), Kind::Ipv6) => Ok(Answer::NoSuchName),
            (Err(denial), _) => Err(denial),
        };
        answer.unwrap_or_else(|denial| {
            self.deny(Action::Resolve, &name.as_str(), &denial);
            if matches!(denial, Denial::Failed(_)) { Answer::Failure } else { Answer::NoSuchName }
        })
    }

    pub(crate) async fn look_up(&self, name: &Domain) -> Result<(Ipv4Addr, Addresses), Denial> {
        if let Some((virtual_address, known)) = self.names.lock().find(name)
            && known.time.elapsed() < LOOKUP_TTL
        {
            return Ok((virtual_address, known.addresses.clone()));
        }
        let addresses = self.connector.resolve(name, &self.concurrency).await?;
        // Even a lookup can carry data out.
        self.record(Action::Resolve, &name.as_str(), Outcome::Allowed(""));
        let virtual_address = self.names.lock().insert(name.clone(), addresses.clone());
        Ok((virtual_address.ok_or_else(|| Denial::failed("other names hold all of its addresses"))?, addresses))
    }

    /// None for an address that stands for a name which only the guest remembers.
    pub(crate) fn host_at(&self, to: SocketAddrV4) -> Option<Host> {
        if !names::is_virtual(*to.ip()) {
            return Some(Host::Address(*to.ip()));
        }
        let known = self.names.lock().get(*to.ip()).map(|known| known.name.clone());
        let listed = || self.policy.borrow().listed_names().find(|name| names::is_address_of(*to.ip(), name)).cloned();
        known.or_else(listed).map(Host::Name)
    }

    /// Returns, with the reason, as soon as the policy doesn't allow `target`.
    pub(crate) async fn until_forbidden(&self, target: &Target) -> &'static str {
        let mut policy = self.policy.subscribe();
        loop {
            if let Err(why) = policy.borrow_and_update().check_target(target) {
                return why;
            }
            // The sender is ours, and so outlives this.
            let _ = policy.changed().await;
        }
    }
}
