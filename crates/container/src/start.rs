//! The ways to get a running container: boot it, restore it, or adopt it. Everything here blocks.

use std::{
    fs::File,
    io::{self, Read},
    os::{fd::OwnedFd, unix::fs::fchown},
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use nix::sched::CloneFlags;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use sandtree_backend::{InstanceId, InstanceRecord, InstanceSpec, Lease, Size, wait_within};
use sandtree_common::{Error, Reason, Result, Step};
use sandtree_net::{Namespace, Veth};
use sandtree_proto::guest::v1::container::{BOOT, RESUME};
use tracing::debug_span;

use crate::{
    cgroups::Cgroups,
    disk,
    host::Host,
    images::Part,
    init::Init,
    last_pid,
    mounts::{self, COVERS, Root},
    oci, proc_files,
    programs::Programs,
    restore,
    saved::{Saved, SavedProcesses},
    stage::Stage,
    tmpfs::{self, Scratch},
    user_namespace::{self, Namespaces},
};

const START_LIMIT: Duration = Duration::from_secs(60);

/// Owns all that a container has on the host, and removes it when it is dropped. That blocks.
#[derive(Debug)]
pub struct Owner {
    pub host: Arc<Host>,
    pub id: InstanceId,
    pub lease: Lease,
    /// Set for one that is to go even after the daemon has detached: whether its disk stays.
    pub destroy: Mutex<Option<bool>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let attached = (!self.host.detached.load(Ordering::SeqCst)).then_some(false);
        if let Some(keep_disk) = self.destroy.get_mut().or(attached) {
            self.host.remove(self.id, keep_disk);
        }
    }
}

/// What a container needs whatever it is to run, and can so be made ahead.
#[derive(Debug)]
pub struct Spare {
    pub owner: Owner,
    namespace: Namespace,
    ids: File,
}

impl Spare {
    #[tracing::instrument(level = "debug", name = "spare", skip_all)]
    pub fn new(host: &Arc<Host>) -> Result<Self> {
        let (id, lease) = (InstanceId(rand::random()), host.uids.lease()?);
        let owner = Owner { host: host.clone(), id, lease, destroy: Mutex::new(Some(false)) };
        host.cgroups(id).create(owner.lease.uid).step("make the container's cgroups")?;
        let ids = user_namespace::for_mounts(owner.lease.uid).step("make a user namespace")?;
        Ok(Self { namespace: Namespace::without_link()?, ids, owner })
    }
}

#[derive(Debug)]
pub struct Running {
    pub host: Arc<Host>,
    pub id: InstanceId,
    pub init: Arc<Init>,
    pub namespace: Namespace,
    pub veth: Veth,
    pub programs: Programs,
    pub console: Option<File>,
    /// The shape of the processes that were last restored from a snapshot of it, or into it.
    pub restorable: Mutex<String>,
    _parts: Vec<Arc<Part>>,
    pub owner: Owner,
}

/// A pipe whose writing end belongs to the container's root user, and never holds the guest agent up.
fn console(root: u32) -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    let ends = (File::from(OwnedFd::from(reader)), File::from(OwnedFd::from(writer)));
    fchown(&ends.1, Some(root), Some(root))?;
    [&ends.0, &ends.1].into_iter().try_for_each(|end| rustix::fs::fcntl_setfl(end, OFlags::NONBLOCK))?;
    Ok(ends)
}

/// Must come before the workload runs.
fn connect(init: &Init, namespace: &Namespace) -> Result<Veth> {
    user_namespace::restrict(init).step("restrict the container's user namespace")?;
    Ok(Veth::connect(namespace, &File::open(init.path("ns/net")).step("open the container's network")?)?)
}

/// A container whose disk and files in memory are mounted, and that has no process yet.
struct Prepared<'a> {
    spare: &'a Spare,
    programs: &'a Programs,
    parts: &'a [Arc<Part>],
    cgroups: &'a Cgroups,
}

impl Prepared<'_> {
    /// Calls `spawn` in a mount namespace that has the container's root, and all that is to be mounted in it.
    fn on_stage<T: Send>(&self, spawn: impl FnOnce(Stage) -> Result<T> + Send) -> Result<T> {
        let Owner { host, id, .. } = &self.spare.owner;
        let _span = debug_span!("stage").entered();
        Stage::enter(host, self.programs, |stage| {
            mounts::assemble(&stage, self.parts, &host.disk(*id), &self.spare.ids)?;
            mounts::bind_sources(&stage, self.cgroups, &host.memory(*id), &self.programs.agent.folder)
                .step("gather the container's mounts")?;
            spawn(stage)
        })
    }

    /// Has crun start a new guest agent, on the files of `saved` if there is one.
    fn start_agent(&self, saved: Option<&Saved>, (reader, writer): (&File, File)) -> Result<(Init, Veth)> {
        let Owner { host, id, lease, .. } = &self.spare.owner;
        let (root, memory) = (lease.uid, host.memory(*id));
        let uptime = saved.map_or(Duration::ZERO, |saved| saved.uptime);
        let namespaces = Namespaces::new(root, uptime).step("make a user namespace")?;
        let mut crun = self.on_stage(|stage| {
            let found =
                mounts::prepare_mount_points(&stage, root, saved.is_none()).step("prepare the root's mount points")?;
            match saved {
                None => tmpfs::populate(&memory, found.run.as_deref(), root),
                Some(_) => tmpfs::ensure_null(&memory, root),
            }
            .step("make the container's devices")?;
            let is_covered = |path: &str| {
                found.covers.contains(&path) && saved.is_none_or(|saved| saved.covers.iter().any(|it| it == path))
            };
            let mut binds = mounts::binds(self.cgroups);
            binds.retain(|bind| bind.source.exists() && (!COVERS.contains(&&*bind.target) || is_covered(&bind.target)));
            let mode = if saved.is_none() { BOOT } else { RESUME };
            let launch = oci::Launch { id: *id, root, mode, binds: &binds, namespaces: &namespaces };
            oci::spawn(stage, &launch, &Root::open()?, &writer, self.cgroups).step("start crun")
        })?;
        drop(writer);
        let ended = debug_span!("crun").in_scope(|| wait_within(&mut crun, host.time_scale.scale(START_LIMIT)));
        let init = ended.step("wait for crun")?.success().then(|| Init::find(self.cgroups)).flatten();
        let init = init.ok_or_else(|| start_failure(reader))?;
        let veth = debug_span!("connect").in_scope(|| connect(&init, &self.spare.namespace))?;
        Ok((init, veth))
    }

    fn restore_processes(&self, saved: (&SavedProcesses, &Scratch), console: File) -> Result<(Init, Veth)> {
        let Owner { host, lease, .. } = &self.spare.owner;
        let criu = self.on_stage(|stage| restore::spawn(stage, &Root::open()?, &console, self.cgroups))?;
        drop(console);
        let _span = debug_span!("criu_restore").entered();
        let set_up = |init: &Init| {
            let veth = connect(init, &self.spare.namespace)?;
            veth.drop_packets(true).step("stop the container's packets").map(|()| veth)
        };
        let (init, veth) = restore::restore(criu, saved, (self.cgroups, lease.uid), host.time_scale, set_up)?;
        if let Err(error) = init.within(CloneFlags::CLONE_NEWNET, sandtree_guest::abort_stale_connections) {
            tracing::warn!(%error, "could not end a snapshot's outside connections, which needs CONFIG_INET_DIAG_DESTROY");
        }
        veth.drop_packets(false).step("let the container's packets through")?;
        Ok((init, veth))
    }
}

/// Mounts the tmpfs of `/dev`, `/run` and the stand-ins for `/proc` and `/sys`, with the files of a snapshot if given.
#[tracing::instrument(level = "debug", name = "tmpfs", skip_all)]
fn make_files_in_memory(owner: &Owner, cgroups: &Cgroups, size: Size, saved: Option<&Scratch>) -> io::Result<()> {
    let (memory, binds) = (owner.host.memory(owner.id), mounts::binds(cgroups));
    tmpfs::mount(&memory, size.memory_bytes())?;
    let mount_points = binds.iter().filter_map(|bind| bind.target.strip_prefix('/').filter(|it| it.starts_with("sys")));
    proc_files::create(&memory, size, mount_points)?;
    saved.map_or(Ok(()), |files| tmpfs::restore(&memory, &files.path(), owner.lease.uid))
}

impl Running {
    /// The spare's disk must be in place. It boots, unless it has a snapshot's state and files. A failure leaves nothing.
    pub fn start(
        spare: Spare,
        spec: &InstanceSpec,
        programs: Programs,
        from: Option<(&Saved, &Scratch)>,
    ) -> Result<Self> {
        let (host, id, (saved, files)) = (spare.owner.host.clone(), spare.owner.id, from.unzip());
        let (cgroups, parts) = (host.cgroups(id), host.images.open(&spec.image)?);
        debug_span!("mount_disk").in_scope(|| disk::mount(&host.disk_file(id), &host.disk(id)))?;
        make_files_in_memory(&spare.owner, &cgroups, spec.size, files).step("make the container's files in memory")?;
        let (reader, writer) = console(spare.owner.lease.uid).step("make the container's console")?;

        let prepared = Prepared { spare: &spare, programs: &programs, parts: &parts, cgroups: &cgroups };
        let processes = saved.and_then(|saved| saved.processes.as_ref());
        let (init, veth) = match processes.zip(files) {
            Some(processes) => prepared.restore_processes(processes, writer)?,
            None => prepared.start_agent(saved, (&reader, writer))?,
        };
        if let Some(saved) = saved {
            last_pid::set(&init, saved.last_pid).step("restore the container's last process id")?;
        }

        let Spare { owner, namespace, .. } = spare;
        let restorable = Mutex::new(processes.map(|saved| saved.shape.clone()).unwrap_or_default());
        let (init, console) = (init.into(), Some(reader));
        let running = Self { host, id, init, namespace, veth, programs, console, restorable, _parts: parts, owner };
        let running = debug_span!("limit").in_scope(|| running.take_charge(spec))?;
        // Where there is more than a new limit allows, the kernel kills a process.
        if processes.is_some() && cgroups.has_run_out_of_memory() {
            *running.owner.destroy.lock() = Some(false);
            return Err(Error::new(Reason::ProcessNotSaved, "restored, they need more memory than the sandbox has"));
        }
        Ok(running)
    }

    /// Takes over an earlier daemon's container, unless it is gone.
    pub fn adopt(
        host: &Arc<Host>,
        spec: &InstanceSpec,
        record: &InstanceRecord,
        programs: Programs,
    ) -> Result<Option<Self>> {
        let (id, lease) = (record.id, host.uids.reclaim(record.uid));
        let Some(init) = Init::find(&host.cgroups(id)) else { return Ok(None) };
        if !Path::exists(&host.memory(id)) {
            return Err(Error::internal("its mounts are in another mount namespace"));
        }
        let (namespace, console) = (Namespace::without_link()?, init.reopen_console());
        let veth = Veth::connect(&namespace, &File::open(init.path("ns/net")).step("open the container's network")?)?;
        let (host, restorable, _parts) = (host.clone(), Mutex::default(), Vec::new());
        let owner = Owner { host: host.clone(), id, lease, destroy: Mutex::default() };
        Self { host, id, init: init.into(), namespace, veth, programs, console, restorable, _parts, owner }
            .take_charge(spec)
            .map(Some)
    }

    fn take_charge(self, spec: &InstanceSpec) -> Result<Self> {
        let (cgroups, memory) = (self.host.cgroups(self.id), self.host.memory(self.id));
        self.apply(spec)?;
        let watched =
            self.init.uptime().and_then(|uptime| self.host.monitor.add(self.id, cgroups, spec.size, &memory, uptime));
        watched.step("give the container its CPUs")?;
        *self.owner.destroy.lock() = None;
        Ok(self)
    }

    /// Sets its name and its limits.
    pub fn apply(&self, spec: &InstanceSpec) -> Result<()> {
        let limited =
            disk::device(&self.host.disk(self.id)).and_then(|disk| self.host.cgroups(self.id).limit(spec, disk));
        limited.step("set the container's limits")?;
        self.veth
            .limit(spec.limits.network_bytes_per_second)
            .step("limit the network, which needs the kernel's sch_tbf")?;
        let name = || Ok(nix::unistd::sethostname(&spec.host_name)?);
        self.init.within(CloneFlags::CLONE_NEWUTS, name).step("set the container's host name")
    }
}

fn start_failure(mut console: &File) -> Error {
    let mut said = Vec::new();
    let _ = console.by_ref().take(4096).read_to_end(&mut said);
    Error::internal(format!("the container did not start: {}", String::from_utf8_lossy(&said).trim()))
}
