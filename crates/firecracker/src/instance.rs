//! A VM with its user id, its network namespace and the way to its guest agent. A spare jail is one that has not booted.

use std::{
    fs::File,
    io,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use sandtree_backend::{
    Capture, CaptureOptions, CrashCause, Dialer, Instance, InstanceRecord, InstanceSpec, Lease, Runtime, Size,
};
use sandtree_common::{Error, Reason, Result, Step, blocking};
use sandtree_net::{Attachment, Namespace};
use sandtree_store::{Digest, Draft, Pin};
use tokio::{io::AsyncRead, net::unix::pipe};
use tracing::{Instrument, debug_span};

use crate::{capture::VmCapture, console, jail, pager::PageSource, runtime::Programs, vm::Vm, vsock::VsockDialer};

/// A snapshot's memory, for the pager.
#[derive(Debug)]
pub struct Pages {
    snapshot: Pin,
    failure: OnceLock<Error>,
}

impl Pages {
    pub fn of(snapshot: Pin) -> Arc<Self> {
        Arc::new(Self { snapshot, failure: OnceLock::new() })
    }
}

impl PageSource for Pages {
    fn bytes(&self) -> u64 {
        self.snapshot.memory_len()
    }

    fn read_pages(&self, first_page: u64, pages: &mut [u8]) -> io::Result<()> {
        let read = self.snapshot.read_pages(first_page, pages);
        read.map_err(|error| {
            io::Error::other(self.failure.get_or_init(|| Error::from(error).context(self.snapshot.id())).clone())
        })
    }
}

#[derive(Debug)]
pub struct MicroVm {
    network: Option<Attachment>,
    pub vm: Vm,
    pub runtime: Runtime,
    programs: [Digest; 2],
    lease: Lease,
    namespace: Namespace,
    dialer: Arc<VsockDialer>,
    size: Size,
    pub pages: Option<Arc<Pages>>,
    /// How many packets the guest had received at its last snapshot, as far as this daemon knows.
    packets_saved: u64,
}

impl MicroVm {
    pub fn new(vm: Vm, runtime: Runtime, lease: Lease, namespace: Namespace) -> Result<Self> {
        let (Programs { firecracker, jailer, .. }, dialer) =
            (Programs::of(&runtime)?, Arc::new(VsockDialer::new(vm.api.io.clone())?));
        let (programs, size) = ([firecracker, jailer], Size::default());
        Ok(Self { network: None, vm, runtime, programs, lease, namespace, dialer, size, pages: None, packets_saved: 0 })
    }

    /// Must come before the guest runs, or its first packets are lost.
    pub fn assign(&mut self, spec: &InstanceSpec) -> Result<()> {
        self.size = spec.size;
        self.network = spec.egress.as_ref().map(|egress| egress.attach(&self.namespace)).transpose()?;
        Ok(())
    }

    /// A page that can't be read ends the VM, which from outside looks like any other failure.
    pub fn page_failure(&self) -> Option<Error> {
        self.pages.as_ref()?.failure.get().cloned()
    }
}

#[async_trait]
impl Instance for MicroVm {
    fn record(&self) -> InstanceRecord {
        InstanceRecord { id: self.vm.id, uid: self.lease.uid, runtime: self.runtime.clone() }
    }

    fn dialer(&self) -> Arc<dyn Dialer> {
        self.dialer.clone()
    }

    fn console(&self) -> Result<Box<dyn AsyncRead + Unpin + Send>> {
        Ok(Box::new(pipe::OpenOptions::new().open_receiver(self.vm.console_path()).step("open the console")?))
    }

    async fn limit(&mut self, spec: &InstanceSpec) -> Result<()> {
        self.vm.jails.cgroup(self.vm.id).limit(spec.size, 1).step("set the VM's limits")?;
        self.assign(spec)?;
        self.vm.limit_rates(spec.limits, false).await
    }

    fn disconnect_network(&mut self) {
        self.network = None;
    }

    fn freeze(&self) -> Result<()> {
        // Unlike a pause, this needs no snapshot before the VM runs again.
        self.vm.jails.cgroup(self.vm.id).set_frozen(true).step("freeze the VM")
    }

    async fn flush_disk(&self) -> Result<()> {
        let disk = self.vm.jails.open_disk(self.vm.id)?;
        blocking(move || disk.sync_data()).await
    }

    async fn pause(&self) -> Result<()> {
        self.vm.pause().await
    }

    async fn capture(
        &mut self,
        mut draft: Draft,
        CaptureOptions { verify, .. }: CaptureOptions,
    ) -> Result<Box<dyn Capture>> {
        let (packets, disk) = (self.namespace.delivered_packets()?, self.vm.jails.open_disk(self.vm.id)?);
        let files = self.vm.write_snapshot(packets != self.packets_saved).instrument(debug_span!("write_diff")).await?;
        self.packets_saved = packets;
        let all_memory = if verify { Some(self.vm.write_all_memory(self.size).await?) } else { None };
        // After the snapshot, which finishes the writes in flight, and before the guest can make more.
        let draft =
            blocking(move || draft.clone_disk(&disk).map(|()| draft)).instrument(debug_span!("clone_disk")).await?;
        let (memory_bytes, programs) = (self.size.memory_bytes(), self.programs);
        let runtime = self.runtime.clone();
        Ok(Box::new(VmCapture { draft, runtime, files, memory_bytes, programs, all_memory }))
    }

    async fn resume(&self) -> Result<()> {
        self.vm.resume().await
    }

    async fn recover(&self) -> Result<bool> {
        self.vm.recover().await
    }

    fn open_second_disk(&self) -> Result<File> {
        jail::open_regular(&self.vm.second_disk_path()).step("open the second disk")
    }

    async fn ended(&self) {
        self.vm.process.ended().await;
    }

    async fn diagnose(&self, console: &str) -> (CrashCause, Error) {
        let (cause, why) = console::diagnose(&self.vm.process.ended().await, console);
        (cause, self.page_failure().unwrap_or_else(|| Error::new(Reason::SandboxFailed, why)))
    }

    async fn destroy(mut self: Box<Self>, keep_disk: bool) {
        self.network = None;
        self.vm.destroy(keep_disk).await;
    }
}
