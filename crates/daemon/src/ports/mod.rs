//! TCP into and out of sandboxes: tunnels, reverse ports and previews.
//!
//! Each connection is a task in the guest, on the same link as commands. So it needs no network, outlives snapshots
//! and pauses, and ends with its epoch.

mod listing;
mod pipe;
pub mod preview;
mod reverse;
mod settings;
mod tunnel;

use std::{collections::HashMap, num::NonZeroU16, path::Path, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
pub use listing::list;
use parking_lot::Mutex;
pub use pipe::Pipe;
use preview::Previews;
pub use reverse::{ReversePort, ReversePorts};
use sandtree_net::Tracked;
use sandtree_store::SandboxId;
pub use settings::PreviewSettings;
pub use tunnel::{GuestTask, Holder, Receiver, Sender, Tunnel};

use crate::{
    Config,
    access::Access,
    error::{Error, Reason, Result},
    sandbox::InUse,
    sandboxes::Sandboxes,
};

/// Tunnels and previews' requests together, for one sandbox.
pub const MAX_CONNECTIONS: usize = 256;
/// How many of those may be previews'. Their visitors have no token, and must leave room for those who have.
pub const MAX_VISITS: usize = 192;
/// What a reverse port is on, as the guest sees it.
const REVERSE_HOST: &str = "localhost";

pub type Port = NonZeroU16;

pub fn port(number: u32) -> Result<Port> {
    let port = u16::try_from(number).ok().and_then(Port::new);
    port.ok_or_else(|| Error::invalid(format!("a port is from 1 to 65535, and {number} is not")))
}

pub struct Ports {
    previews: Previews,
    sandboxes: Arc<Sandboxes>,
    access: Arc<Access>,
    counts: Arc<Counts>,
    visits: Arc<Counts>,
}

impl Ports {
    /// It blocks.
    pub fn open(
        config: &Config,
        store_root: &Path,
        sandboxes: Arc<Sandboxes>,
        access: Arc<Access>,
    ) -> anyhow::Result<Arc<Self>> {
        let (settings, port) = (&config.settings, config.exposed.port());
        let previews = Previews::open(&settings.previews, store_root, port, settings.tls.is_some())?;
        Ok(Arc::new(Self { previews, sandboxes, access, counts: Arc::default(), visits: Arc::default() }))
    }

    /// Wakes the sandbox.
    pub async fn connect(&self, sandbox: InUse, port: Port) -> Result<Tunnel> {
        self.connect_holding(sandbox, port, None).await
    }

    async fn connect_visitor(&self, sandbox: InUse, port: Port) -> Result<Tunnel> {
        let visit = self.visits.take(&sandbox.id, MAX_VISITS, "preview requests")?;
        self.connect_holding(sandbox, port, Some(visit)).await
    }

    async fn connect_holding(&self, sandbox: InUse, port: Port, visit: Option<Place>) -> Result<Tunnel> {
        let lease = self.lease(sandbox, visit)?;
        let link = lease.sandbox.woken().await?.commands.link.clone();
        Tunnel::connect(link, port, lease).await
    }

    fn lease(&self, sandbox: InUse, visit: Option<Place>) -> Result<Lease> {
        let place = self.counts.take(&sandbox.id, MAX_CONNECTIONS, "tunnels and preview requests")?;
        Ok(Lease { sandbox, outward: None, _places: (place, visit) })
    }

    /// Takes a connection that one of the sandbox's reverse ports has announced.
    pub fn take(&self, sandbox: InUse, connection_id: &str) -> Result<(Port, Tunnel)> {
        let (port, task) = sandbox.reverse_ports.take(connection_id)?;
        let mut lease = self.lease(sandbox, None)?;
        lease.outward = Some(lease.sandbox.egress.track(REVERSE_HOST, port.get()));
        Ok((port, Tunnel::new(task, lease)))
    }
}

/// A sandbox with an open connection is not idle.
struct Lease {
    sandbox: InUse,
    /// For a connection that the guest opened, which a rollback lists as a side effect.
    outward: Option<Tracked>,
    _places: (Place, Option<Place>),
}

impl Holder for Lease {
    fn awake<'a>(&'a self, work: BoxFuture<'a, Result<()>>) -> BoxFuture<'a, Result<()>> {
        self.sandbox.awake(work).boxed()
    }

    fn guest_sent(&self) {
        self.outward.iter().for_each(Tracked::sent);
    }
}

#[derive(Default)]
struct Counts(Mutex<HashMap<SandboxId, usize>>);

struct Place(Arc<Counts>, SandboxId);

impl Counts {
    fn take(self: &Arc<Self>, id: &SandboxId, most: usize, what: &str) -> Result<Place> {
        let mut counts = self.0.lock();
        let count = counts.entry(id.clone()).or_default();
        if *count == most {
            let message = format!("sandbox {id} has {most} {what} open already");
            return Err(Error::new(Reason::LimitReached, message));
        }
        *count += 1;
        Ok(Place(self.clone(), id.clone()))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(count @ 2..) = counts.remove(&self.1) {
            counts.insert(self.1.clone(), count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_has_only_so_many_connections_and_takes_none_from_another() {
        let (counts, id) = (Arc::<Counts>::default(), SandboxId::random());
        let take = |id: &SandboxId| counts.take(id, MAX_CONNECTIONS, "tunnels");
        let mut places: Vec<_> = (0..MAX_CONNECTIONS).map(|_| take(&id).unwrap()).collect();
        assert_eq!(take(&id).err().unwrap().reason, Reason::LimitReached);
        take(&SandboxId::random()).unwrap();
        places.pop();
        take(&id).unwrap();
        drop(places);
        assert!(counts.0.lock().is_empty());
    }

    #[test]
    fn a_port_is_from_1_to_65535() {
        assert_eq!([0, 1, 65535, 65536].map(|number| port(number).is_ok()), [false, true, true, false]);
    }
}
