//! A VM with its agent's connection, its console and its network.

use std::{path::PathBuf, sync::Arc, time::Duration};

use sandtree_net::Namespace;
use sandtree_store::Pin;
use sandtree_vm::{Ending, Pace, Vm};
use tokio::sync::mpsc;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{Engine, Guest, console, jail::Jail, turns::Turns, uids::Lease};
use crate::{
    error::{Error, Reason, Result},
    guest::{
        Connection, Dialer, Greeting, Link,
        wire::{Identity, Welcome},
    },
    model::{CrashCause, VmRecord, Vmm},
    network::Attachment,
    ops::{Meter, Ops},
};

/// The console ends with the VM, so this much is needed only if something else holds its FIFO open.
const CONSOLE_LIMIT: Duration = Duration::from_secs(5);
/// A dying process closes its sockets before it has ended.
const ENDING_LIMIT: Duration = Duration::from_secs(5);
/// Time for a new VM's first command, on a host whose one CPU the work that can wait would take from it.
pub(super) const YIELD: Duration = Duration::from_millis(40);

#[derive(Debug)]
pub struct Machine {
    /// Before the VM, since the meter reads its cgroup when it is dropped.
    service: Option<(Attachment, Meter)>,
    pub(super) vm: Vm,
    pub(super) guest: Guest,
    pub(super) vmm: Vmm,
    pub(super) namespace: Namespace,
    /// How many packets the guest had received at its last snapshot, as far as this daemon knows.
    pub(super) packets_saved: u64,
    pub(super) dialer: Arc<Dialer>,
    connection: Option<Connection>,
    console: AbortOnDropHandle<()>,
    lease: Lease,
    pub(super) ops: Arc<Ops>,
    pub(super) clones: mpsc::Sender<Pin>,
    pace: Pace,
    turns: Arc<Turns>,
    leaving: TaskTracker,
}

impl Machine {
    pub(super) fn new(engine: &Engine, jail: Jail, guest: Guest) -> Result<Self> {
        let Jail { vm, vmm, lease, namespace, dialer } = jail;
        let mut machine = Self {
            service: None,
            console: copy_console(&vm, &guest)?,
            vm,
            guest,
            vmm,
            namespace,
            packets_saved: 0,
            dialer,
            connection: None,
            lease,
            ops: engine.ops.clone(),
            clones: engine.clones.wanted.clone(),
            pace: engine.pace,
            turns: engine.starts.clone(),
            leaving: engine.leaving.clone(),
        };
        machine.serve_owner(engine)?;
        Ok(machine)
    }

    /// Gives a sandbox's machine its network, and counts it in its tenant's usage.
    fn serve_owner(&mut self, engine: &Engine) -> Result<()> {
        let Some((tenant, egress)) = &self.guest.owner else { return Ok(()) };
        let (host, id) = (engine.host.clone(), self.vm.id());
        let memory_bytes = self.guest.profile.size.memory_bytes();
        let meter = self.ops.meter(tenant.as_str(), &id.to_string(), memory_bytes, move || host.cpu_time(id));
        self.service = Some((egress.attach(&self.namespace)?, meter));
        Ok(())
    }

    /// `had_rates` says whether the VM may have brought limits from its snapshot.
    pub(super) async fn limit_rates(&self, had_rates: bool) -> Result<()> {
        let caps = self.guest.caps;
        if had_rates || caps.has_rates() {
            self.vm.limit_rates(caps.disk_bytes_per_second, caps.network_bytes_per_second).await?;
        }
        Ok(())
    }

    /// Gives a machine of a warm pool to its guest.
    pub(super) async fn assign(&mut self, engine: &Engine, guest: Guest, limit: Duration) -> Result<Welcome> {
        self.vm.limit(guest.profile.size.limits())?;
        self.console = copy_console(&self.vm, &guest)?;
        self.guest = guest;
        self.serve_owner(engine)?;
        self.limit_rates(false).await?;
        self.greet(engine, limit).await
    }

    pub fn record(&self) -> VmRecord {
        VmRecord { id: self.vm.id(), uid: self.lease.uid, vmm: self.vmm.clone() }
    }

    pub(super) async fn add_drives(&self, image: PathBuf) -> Result<()> {
        Ok(self.vm.add_drives(image, self.guest.profile.size.limits()).await?)
    }

    fn connect(&mut self, greeting: Greeting) {
        self.connection = Some(Connection::open(self.guest.link.clone(), self.dialer.clone(), greeting));
    }

    pub(super) async fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }

    pub(super) async fn greet(&mut self, engine: &Engine, limit: Duration) -> Result<Welcome> {
        let guest = &self.guest;
        self.connect(Greeting::New(Identity {
            host_name: guest.host_name.clone(),
            trusted_certificate: if guest.inspected { "" } else { engine.networks.certificate() }.into(),
            max_processes: guest.caps.processes,
            ..Default::default()
        }));
        let link = self.guest.link.clone();
        tokio::select! {
            Some(welcome) = link.welcome() => Ok(welcome),
            how = self.vm.ended() => Err(Error::new(Reason::SandboxFailed, self.explain(how).await).context("the VM ended as it started")),
            () = tokio::time::sleep(limit) => {
                Err(Error::new(Reason::GuestUnresponsive, format!("the new guest did not answer within {} s", limit.as_secs())))
            }
        }
    }

    /// Waits until the VM ends by itself. Safe to cancel.
    pub async fn ended(&self) -> Ending {
        self.vm.ended().await
    }

    /// For after a call to the VM has failed: if that is because it has ended, says how.
    pub async fn ended_soon(&mut self) -> Option<(CrashCause, String)> {
        let how = tokio::time::timeout(ENDING_LIMIT, self.ended()).await.ok()?;
        Some(self.diagnose(how).await)
    }

    /// Adds what the console says to what [`Self::ended`] said.
    pub async fn diagnose(&mut self, how: Ending) -> (CrashCause, String) {
        finish(&mut self.console).await;
        console::diagnose(&how, &self.guest.console.last_text(16 << 10).await)
    }

    /// The message of [`Self::diagnose`].
    pub async fn explain(&mut self, how: Ending) -> String {
        self.diagnose(how).await.1
    }

    pub async fn resume(&mut self) -> Result<()> {
        self.vm.resume().await?;
        self.connect(Greeting::AfterCut);
        Ok(())
    }

    /// On a host with one CPU, packing a snapshot would keep the workload frozen for longer.
    pub(super) async fn let_workload_thaw(&self) {
        if self.connection.is_some() && self.turns.has_one_cpu() {
            let _ = tokio::time::timeout(self.pace.scale(YIELD), self.guest.link.ping()).await;
        }
    }

    /// Makes the VM run, from whatever state it is in.
    pub async fn recover(&mut self) -> Result<()> {
        self.disconnect().await;
        let cut = self.vm.recover().await?;
        self.connect(if cut { Greeting::AfterCut } else { Greeting::Again });
        Ok(())
    }

    /// Hands the guest over from the link that greeted it.
    pub async fn relink(&mut self, link: Arc<Link>) {
        self.disconnect().await;
        self.guest.link = link;
        self.connect(Greeting::AfterCut);
    }

    pub fn wrote_within(&self, period: Duration) -> bool {
        let modified = std::fs::symlink_metadata(self.vm.disk_path()).and_then(|disk| disk.modified());
        modified.is_ok_and(|modified| modified.elapsed().unwrap_or_default() < period)
    }

    /// Holds the VM still, as while its replacement starts. [`Self::recover`] undoes it.
    pub async fn freeze(&mut self) -> Result<()> {
        self.vm.set_frozen(true)?;
        self.disconnect().await;
        Ok(())
    }

    /// Makes [`Self::destroy`] leave the disk, for [`super::Origin::KeptDisk`].
    pub fn keep_disk(&mut self) {
        self.vm.keep_disk();
    }

    /// As [`Self::destroy`], in the background, for a VM that is frozen or that nobody has used.
    /// Its outside connections end now.
    pub fn destroy_later(mut self) {
        self.service = None;
        self.leaving.clone().spawn(async move {
            if let Some(wait) = self.turns.until_quiet(self.pace.scale(YIELD)) {
                tokio::time::sleep(wait).await;
            }
            self.destroy().await;
        });
    }

    pub async fn destroy(mut self) {
        self.service = None;
        self.disconnect().await;
        self.vm.destroy().await;
        // Aborting it could leave a write to the log in flight, in a folder that is about to be removed.
        finish(&mut self.console).await;
    }
}

fn copy_console(vm: &Vm, guest: &Guest) -> Result<AbortOnDropHandle<()>> {
    Ok(AbortOnDropHandle::new(tokio::spawn(console::copy(vm.console()?, guest.console.clone()))))
}

async fn finish(console: &mut AbortOnDropHandle<()>) {
    if !console.is_finished() {
        let _ = tokio::time::timeout(CONSOLE_LIMIT, console).await;
    }
}
