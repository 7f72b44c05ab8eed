//! One sandbox's way out: its policy, its bounds, and the verdicts on its queries and connections.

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
    Ceiling, Outside, Policy, Secret, Share, SideEffects,
    connection::{Admitted, Server},
    dns::{Answer, Kind, Query},
    ledger::{Entry, Ledger},
    limits,
    names::{self, Names},
    outside::{Addresses, Denial},
    rule::{Domain, Host, Target},
    share::Shares,
    stream::ServerStream,
};

/// A guest connects just after it has asked for the name, and one lookup serves both.
const LOOKUP_LASTS: Duration = Duration::from_secs(10);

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
    fn share(&self) -> Share;
    fn ceiling(&self) -> &Ceiling;
    fn secret(&self, name: &str) -> Option<Arc<Secret>>;
    fn record(&self, action: Action, target: &str, outcome: Outcome<'_>);
}

/// A connection among a sandbox's side effects.
#[derive(Debug)]
pub struct Tracked(Arc<Ledger>, Entry);

impl Tracked {
    pub fn sent(&self) {
        self.0.sent(&self.1);
    }
}

/// Lives as long as its sandbox, through every rollback and pause.
#[derive(Debug)]
pub struct Egress {
    pub(crate) outside: Arc<Outside>,
    pub(crate) policy: watch::Sender<Policy>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) sent: AtomicU64,
    pub(crate) received: AtomicU64,
    owner: Box<dyn Owner>,
    names: Mutex<Names>,
    shares: Shares,
    /// When what the guest has asked for so far will have been paid for.
    busy_until: Mutex<Instant>,
}

impl Egress {
    /// It keeps one file in `folder`.
    pub fn new(outside: Arc<Outside>, owner: impl Owner + 'static, folder: &Path, policy: Policy) -> Arc<Self> {
        Arc::new(Self {
            outside,
            policy: watch::Sender::new(owner.ceiling().narrow(policy)),
            ledger: Ledger::open(folder),
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
            shares: Shares::within(owner.share()),
            owner: Box::new(owner),
            names: Mutex::default(),
            busy_until: Mutex::new(Instant::now()),
        })
    }

    /// Resets the connections that it doesn't allow.
    pub fn set_policy(&self, policy: Policy) {
        self.policy.send_replace(self.owner.ceiling().narrow(policy));
    }

    /// The one in force: what the owner's ceiling leaves of the one that was set.
    pub fn policy(&self) -> Policy {
        self.policy.borrow().clone()
    }

    /// Lists a connection that leaves the sandbox by another way among its side effects.
    pub fn track(&self, host: &str, port: u16) -> Tracked {
        Tracked(self.ledger.clone(), self.ledger.opened(host, port))
    }

    /// The connections that were opened, or sent data, at this time or later.
    pub fn since(&self, time: SystemTime) -> SideEffects {
        self.ledger.since(time)
    }

    /// Sent and received, under this daemon.
    pub fn bytes(&self) -> (u64, u64) {
        (self.sent.load(Relaxed), self.received.load(Relaxed))
    }

    pub(crate) fn record(&self, action: Action, target: &dyn fmt::Display, outcome: Outcome<'_>) {
        self.owner.record(action, &target.to_string(), outcome);
    }

    pub(crate) fn deny(&self, action: Action, target: &dyn fmt::Display, denial: &Denial) {
        self.charge(limits::REFUSAL_COST);
        let outcome = match denial {
            Denial::Refused(why) => Outcome::Refused(why),
            Denial::NoSuchName => Outcome::Failed("there is no such name"),
            Denial::Failed(why) => Outcome::Failed(why),
        };
        self.record(action, target, outcome);
    }

    pub(crate) fn charge(&self, cost: Duration) {
        let mut busy_until = self.busy_until.lock();
        *busy_until = Instant::now().max(*busy_until) + cost;
    }

    /// Waits while the guest is past its rate.
    pub(crate) async fn turn(&self) {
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
            (Ok(()), Kind::Ipv4) => self.look_up(name).await.map(|(stand_in, _)| Answer::Address(stand_in)),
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

    async fn look_up(&self, name: &Domain) -> Result<(Ipv4Addr, Addresses), Denial> {
        if let Some((stand_in, known)) = self.names.lock().find(name)
            && known.time.elapsed() < LOOKUP_LASTS
        {
            return Ok((stand_in, known.addresses.clone()));
        }
        let addresses = self.outside.resolve(name, &self.shares).await?;
        // Even a lookup carries the guest's words out.
        self.record(Action::Resolve, &name.as_str(), Outcome::Allowed(""));
        let stand_in = self.names.lock().insert(name.clone(), addresses.clone());
        Ok((stand_in.ok_or_else(|| Denial::failed("other names hold all of its addresses"))?, addresses))
    }

    /// None for an address that stands for a name which only the guest remembers.
    fn host_at(&self, to: SocketAddrV4) -> Option<Host> {
        if !names::is_stand_in(*to.ip()) {
            return Some(Host::Address(*to.ip()));
        }
        let known = self.names.lock().get(*to.ip()).map(|known| known.name.clone());
        let listed = || self.policy.borrow().listed_names().find(|name| names::may_stand_for(*to.ip(), name)).cloned();
        known.or_else(listed).map(Host::Name)
    }

    /// Judges a connection, and makes its outer half. A refusal is in the audit log when this returns.
    pub(crate) async fn admit(self: &Arc<Self>, to: SocketAddrV4) -> Option<Admitted> {
        let target = self.host_at(to).map(|host| Target { host, port: to.port() });
        let place = self.shares.connection().inspect_err(|denial| {
            self.deny(Action::Connect, &target.as_ref().map_or(to.to_string(), Target::to_string), denial);
        });
        let place = place.ok()?;
        let server = match target {
            Some(target) => Server::Connected(self.connect(target).await?),
            None => {
                let allowed = self.policy.borrow().check_unlisted_names(to.port());
                allowed.inspect_err(|why| self.deny(Action::Connect, &to, &Denial::refused(*why))).ok()?;
                Server::Unnamed(to)
            }
        };
        Some(Admitted { egress: self.clone(), server, _place: place })
    }

    pub(crate) async fn connect(self: &Arc<Self>, target: Target) -> Option<ServerStream> {
        let dial = async {
            let addresses = match &target.host {
                Host::Name(name) => self.look_up(name).await?.1,
                Host::Address(address) => Addresses::These([(*address).into()].into()),
            };
            self.outside.dial(&target, &addresses).await
        };
        let dialled = tokio::select! {
            biased;
            why = self.forbids(&target) => Err(Denial::refused(why)),
            dialled = dial => dialled,
        };
        let (socket, address) = dialled.inspect_err(|denial| self.deny(Action::Connect, &target, denial)).ok()?;
        self.record(Action::Connect, &target, Outcome::Allowed(&address));
        Some(ServerStream::new(socket, target, self.clone()))
    }

    /// Returns, with the reason, as soon as the policy doesn't allow `target`.
    pub(crate) async fn forbids(&self, target: &Target) -> &'static str {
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
