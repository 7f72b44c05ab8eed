//! What a sandbox keeps through every VM and epoch, and shares between its driver and its handlers.

use std::{fmt::Display, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use sandtree_store::{SandboxId, Tenant};

use crate::{
    commands::Commands,
    engine::{Engine, Guest},
    guest::Link,
    log::Log,
    model::SandboxMeta,
    network::{Egress, Policy},
    ops::{Event, EventKind},
    ports::ReversePorts,
};

#[derive(Debug)]
pub struct Identity {
    pub id: SandboxId,
    pub tenant: Tenant,
    pub log: Arc<Log>,
    pub egress: Arc<Egress>,
    pub reverse_ports: Arc<ReversePorts>,
    /// Lines on their way to the log.
    notes: Mutex<String>,
    noting: tokio::sync::Mutex<()>,
}

impl Identity {
    pub fn new(engine: &Engine, id: SandboxId, tenant: Tenant, log: Arc<Log>, policy: Policy) -> Arc<Self> {
        let egress = engine.networks.egress(&tenant, id.as_str(), &engine.logs.join(id.as_str()), policy);
        let (reverse_ports, notes, noting) = Default::default();
        Arc::new(Self { id, tenant, log, egress, reverse_ports, notes, noting })
    }

    /// Its policy and its limits come from the sandbox, and never from the snapshot that is restored.
    pub fn guest(&self, meta: &SandboxMeta, link: Arc<Link>) -> Guest {
        let guest = Guest::new(self.id.to_string(), meta.profile.clone(), link, self.log.clone());
        guest.owned_by(&self.tenant, meta.caps, self.egress.clone())
    }

    /// As [`Commands::open`].
    pub async fn open_commands(&self, engine: &Engine, epoch: u64, link: Arc<Link>, vm_ran_on: bool) -> Arc<Commands> {
        let commands = Commands::open(engine.logs.join(self.id.as_str()), epoch, link, vm_ran_on).await;
        commands.report_to(engine.ops.clone(), &self.tenant, &self.id);
        commands
    }

    pub fn event(&self, kind: EventKind) -> Event {
        Event::new(kind, self.tenant.as_str(), self.id.as_str())
    }

    /// Puts a line in the daemon's log, and soon in the sandbox's.
    pub fn note(self: &Arc<Self>, event: impl Display) {
        let event = event.to_string();
        tracing::info!(sandbox = %self.id, tenant = %self.tenant, event = event.as_str());
        let now = prost_types::Timestamp { nanos: 0, ..SystemTime::now().into() };
        self.notes.lock().push_str(&format!("sandtree: {now} {event}\n"));
        let this = self.clone();
        tokio::spawn(async move { this.write_notes().await });
    }

    /// Returns when every line noted so far is in the log.
    pub async fn write_notes(&self) {
        let _in_order = self.noting.lock().await;
        let lines = std::mem::take(&mut *self.notes.lock());
        self.log.append(lines.into()).await;
    }
}
