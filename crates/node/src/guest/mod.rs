//! A guest is a backend's instance, with the connection to its guest agent and the log of its console.

mod capture;
mod scratch;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
pub use capture::{CommandHistory, PendingSnapshot};
use sandtree_backend::{
    BootDisk, CrashCause, Instance, InstanceId, InstanceRecord, InstanceSpec, RestoreOptions, SandboxLimits, Stream,
};
use sandtree_common::{Error, Reason, Result, limits};
use sandtree_guest_client::{Capacity, Connection, Handshake, Link, Log, exec_internal, wire};
use sandtree_net::Egress;
use sandtree_store::{Pin, SnapshotId, Tenant};
pub use scratch::{Origin, Scratch};
use tokio::io::AsyncReadExt;
use tokio_util::task::{AbortOnDropHandle, task_tracker::TaskTrackerToken};

use crate::{
    host::{BusyCpu, Host},
    model::{Defaults, Profile, SnapshotMeta},
    observe::Meter,
    quota::{Deadline, Reservation, Resource},
};

pub const CONSOLE: Capacity = Capacity { head_bytes: 64 << 10, tail_bytes: 1 << 20 };
/// A serial port delivers a byte at a time, and a guest can flood it. A pause between reads bounds the cost.
const CONSOLE_READ_GAP: Duration = Duration::from_millis(50);
/// A dying process closes its sockets before it has ended, and its console after.
const ENDING_LIMIT: Duration = Duration::from_secs(5);
const BOOT_LIMIT: Duration = Duration::from_secs(60);
const RESTORE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct GuestSpec {
    pub host_name: String,
    /// Whose starts it counts among. None for a warm pool.
    pub tenant: Option<Tenant>,
    pub profile: Profile,
    pub link: Arc<Link>,
    pub console: Arc<Log>,
    pub limits: SandboxLimits,
    /// Only a sandbox has a network, and counts in its tenant's usage.
    pub egress: Option<Arc<Egress>>,
    /// It is only read, so its files must stay as its snapshot has them.
    pub read_only: bool,
}

impl GuestSpec {
    /// For a guest that is no sandbox.
    pub fn new(tenant: Option<Tenant>, profile: Profile, link: Arc<Link>, console: Arc<Log>) -> Self {
        let (host_name, limits) = ("sandtree".into(), SandboxLimits::default());
        Self { host_name, tenant, profile, link, console, limits, egress: None, read_only: false }
    }

    fn instance(&self) -> InstanceSpec {
        let Profile { image, size, .. } = &self.profile;
        let (host_name, egress) = (self.host_name.clone(), self.egress.clone());
        InstanceSpec { host_name, image: image.clone(), size: *size, limits: self.limits, egress }
    }
}

pub struct Guest {
    /// Before the instance, whose usage it reads when it is dropped.
    meter: Option<Meter>,
    pub instance: Box<dyn Instance>,
    host: Arc<Host>,
    spec: GuestSpec,
    /// The snapshot that it was restored from, and may still read memory of.
    pub base: Option<SnapshotId>,
    /// What the guest agent said when it first answered.
    pub welcome: wire::Welcome,
    connection: Option<Connection>,
    /// For the next connection, which then has nothing to wait for.
    dialed: Option<Box<dyn Stream>>,
    console: Option<AbortOnDropHandle<()>>,
    _counted: TaskTrackerToken,
}

impl Guest {
    fn new(host: &Arc<Host>, spec: GuestSpec, instance: Box<dyn Instance>, base: Option<&Pin>) -> Self {
        let (meter, welcome, connection, dialed, console) = Default::default();
        let (host, base, _counted) = (host.clone(), base.map(|base| base.id().clone()), host.guests.token());
        Self { meter, instance, host, spec, base, welcome, connection, dialed, console, _counted }
    }

    /// Like every start, it must not be cancelled, and a failure leaves nothing.
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn boot(host: &Arc<Host>, spec: GuestSpec, disk: BootDisk<'_>) -> Result<Self> {
        if let BootDisk::Snapshot(files) | BootDisk::SnapshotAndEmpty(files) = disk {
            host.check_disk_is_whole(&SnapshotMeta::of(files)?)?;
        }
        let (_turn, started) = (wait_to_start(host, &spec).await?, Instant::now());
        let instance = host.backend.boot(&spec.instance(), disk).await?;
        let guest = Self::new(host, spec, instance, None).greet(BOOT_LIMIT).await?;
        host.observer.took("boot", started.elapsed());
        Ok(guest)
    }

    /// The guest is exactly as the snapshot has it. `shared` is for a snapshot that many will restore.
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn restore(host: &Arc<Host>, spec: GuestSpec, snapshot: &Pin, shared: bool) -> Result<Self> {
        let meta = SnapshotMeta::of(snapshot)?;
        let runtime = host.runtime_for(&meta).map_err(|error| {
            error.context(format!("only a cold boot can open {}, whose memory can't be restored here", snapshot.id()))
        })?;
        // What an export says of its state may be false.
        let options = RestoreOptions { runtime, had_rate_limits: meta.rate_limited || meta.imported, shared };
        let (_turn, started) = (wait_to_start(host, &spec).await?, Instant::now());
        let instance = host.backend.restore(&spec.instance(), snapshot, options).await?;
        let guest = Self::new(host, spec, instance, Some(snapshot)).greet(RESTORE_LIMIT).await?;
        host.observer.took("restore", started.elapsed());
        host.prepare_clone(snapshot);
        Ok(guest)
    }

    /// Takes over an earlier daemon's instance, unless it is gone. [`Self::recover`] comes next.
    pub async fn adopt(host: &Arc<Host>, spec: GuestSpec, record: &InstanceRecord, base: Pin) -> Result<Option<Self>> {
        let Some(instance) = host.backend.adopt(&spec.instance(), record, base.clone()).await? else { return Ok(None) };
        let mut guest = Self::new(host, spec, instance, Some(&base));
        guest.attach().map(|()| Some(guest))
    }

    /// Readies it for a warm pool. A command brings in the pages that the next one will need.
    pub async fn stand_by(&mut self) -> Result<()> {
        let (link, Defaults { user, env, cwd, .. }) = (self.spec.link.clone(), self.spec.profile.defaults.clone());
        let exec = wire::Exec { argv: vec!["true".into()], env, cwd, ..Default::default() };
        // An image need not have the program, and looking for it does nearly as well.
        let _ = exec_internal(link.clone(), user, exec, RESTORE_LIMIT, 0).await;
        // Requests are answered in order, so the command has been released after this.
        link.answered(link.ping()).await?;
        self.dialed = Some(link.answered(async { Ok(self.instance.dialer().dial().await?) }).await?);
        self.disconnect().await;
        Ok(())
    }

    /// Gives a guest of a warm pool to a new sandbox.
    pub async fn assign(mut self, spec: GuestSpec) -> Result<Self> {
        let _busy = self.host.occupy_cpu();
        self.spec = spec;
        if let Err(error) = self.instance.limit(&self.spec.instance()).await {
            self.destroy().await;
            return Err(error);
        }
        self.greet(RESTORE_LIMIT).await
    }

    /// Starts to copy its console and to count its usage.
    fn attach(&mut self) -> Result<()> {
        let (mut console, log) = (self.instance.console()?, self.spec.console.clone());
        self.console = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut buffer = BytesMut::with_capacity(64 << 10);
            while let Ok(1..) = console.read_buf(&mut buffer).await {
                log.append(Bytes::copy_from_slice(&buffer)).await;
                buffer.clear();
                tokio::time::sleep(CONSOLE_READ_GAP).await;
            }
        })));
        if let GuestSpec { tenant: Some(tenant), egress: Some(_), profile, .. } = &self.spec {
            let (backend, id, memory_bytes) = (self.host.backend.clone(), self.id(), profile.size.memory_bytes());
            let cpu = Arc::new(move || Some(backend.usage(id).cpu));
            self.meter = Some(self.host.observer.meter(tenant.as_str(), &id.to_string(), memory_bytes, cpu));
        }
        Ok(())
    }

    /// Gives the guest agent its identity, and waits for its answer. A failure destroys the guest.
    #[tracing::instrument(level = "debug", skip_all)]
    async fn greet(mut self, limit: Duration) -> Result<Self> {
        let (link, limit) = (self.spec.link.clone(), self.host.scale(limit));
        let greeted = async {
            self.attach()?;
            self.connect(Handshake::New(wire::Identity {
                host_name: self.spec.host_name.clone(),
                trusted_certificate: if self.spec.read_only { "" } else { self.host.networks.certificate() }.into(),
                max_processes: self.spec.limits.processes,
                ..Default::default()
            }));
            tokio::select! {
                Some(welcome) = link.welcome() => Ok(welcome),
                () = self.instance.ended() => Err(self.diagnose().await.1.context("the guest ended as it started")),
                () = tokio::time::sleep(limit) => {
                    Err(Error::new(Reason::GuestUnresponsive, format!("the new guest did not answer within {} s", limit.as_secs())))
                }
            }
        };
        match greeted.await {
            Ok(welcome) => Ok(Self { welcome, ..self }),
            Err(error) => {
                self.destroy().await;
                Err(error)
            }
        }
    }

    pub fn id(&self) -> InstanceId {
        self.instance.record().id
    }

    fn connect(&mut self, handshake: Handshake) {
        let (link, dialer) = (self.spec.link.clone(), self.instance.dialer());
        self.connection = Some(Connection::open(link, dialer, handshake, self.dialed.take()));
    }

    async fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }

    /// For after a call to the instance has failed, which may be because it is ending.
    pub async fn ends_soon(&self) -> bool {
        tokio::time::timeout(ENDING_LIMIT, self.instance.ended()).await.is_ok()
    }

    /// For a guest that has ended: who is to blame, and why.
    pub async fn diagnose(&mut self) -> (CrashCause, Error) {
        finish_copy(self.console.take()).await;
        self.instance.diagnose(&self.spec.console.last_text(16 << 10).await).await
    }

    pub async fn resume(&mut self) -> Result<()> {
        self.instance.resume().await?;
        self.connect(Handshake::AfterCut);
        Ok(())
    }

    /// Makes it run, from whatever state it is in.
    pub async fn recover(&mut self) -> Result<()> {
        self.disconnect().await;
        let cut = self.instance.recover().await?;
        self.connect(if cut { Handshake::AfterCut } else { Handshake::Again });
        Ok(())
    }

    /// Moves the guest agent from the link that greeted it to another.
    pub async fn relink(&mut self, link: Arc<Link>) {
        self.disconnect().await;
        self.spec.link = link;
        self.connect(Handshake::AfterCut);
    }

    pub fn wrote_within(&self, period: Duration) -> bool {
        let modified = self.host.backend.open_disk(self.id()).and_then(|disk| Ok(disk.metadata()?.modified()?));
        modified.is_ok_and(|modified| modified.elapsed().unwrap_or_default() < period)
    }

    /// Stops it, as while its replacement starts. [`Self::recover`] undoes that.
    pub async fn freeze(&mut self) -> Result<()> {
        self.instance.freeze()?;
        self.disconnect().await;
        Ok(())
    }

    /// For a guest that is frozen, or that nobody has used. Its connections to other hosts end now.
    pub fn destroy_later(mut self) {
        self.meter = None;
        self.instance.disconnect_network();
        self.host.destroying.clone().spawn(async move {
            self.host.wait_for_free_cpu().await;
            self.destroy().await;
        });
    }

    pub async fn destroy(self) {
        self.end(false).await;
    }

    pub async fn end(mut self, keep_disk: bool) {
        self.meter = None;
        self.disconnect().await;
        self.instance.destroy(keep_disk).await;
        // Aborting it could leave a write to the log in flight, in a folder that is about to be removed.
        finish_copy(self.console).await;
    }
}

async fn wait_to_start(host: &Host, spec: &GuestSpec) -> Result<(Reservation, Option<BusyCpu>)> {
    let turn = host.quotas.reserve(spec.tenant.as_ref(), Resource::Starts, 1, &Deadline::after(limits::WAIT)).await?;
    host.check_not_draining().map(|()| (turn, spec.tenant.is_some().then(|| host.occupy_cpu())))
}

async fn finish_copy(console: Option<AbortOnDropHandle<()>>) {
    if let Some(copying) = console {
        let _ = tokio::time::timeout(ENDING_LIMIT, copying).await;
    }
}
