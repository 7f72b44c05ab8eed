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
use sandtree_backend::{InstanceId, InstanceRecord, InstanceSpec, Lease, wait_within};
use sandtree_common::{Error, Reason, Result, Step};
use sandtree_net::{Namespace, Veth};
use sandtree_proto::guest::v1::container::{BOOT, RESUME};
use tracing::debug_span;

use crate::{
    disk,
    host::Host,
    images::Part,
    init::Init,
    last_pid,
    mounts::{self, COVERS, Root},
    oci, proc_files,
    programs::Programs,
    restore,
    saved::Saved,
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

enum Starting {
    Agent(std::process::Child),
    Processes(crate::criu::Criu),
}

impl Running {
    /// The spare's disk must be in place. It boots, unless it has a snapshot's state and files. A failure leaves nothing.
    pub fn start(
        spare: Spare,
        spec: &InstanceSpec,
        programs: Programs,
        from: Option<(&Saved, &Scratch)>,
    ) -> Result<Self> {
        let Spare { owner, namespace, ids } = spare;
        let (host, id, root) = (owner.host.clone(), owner.id, owner.lease.uid);
        let (cgroups, memory, parts) = (host.cgroups(id), host.memory(id), host.images.open(&spec.image)?);
        debug_span!("mount_disk").in_scope(|| disk::mount(&host.disk_file(id), &host.disk(id)))?;
        let mut binds = mounts::binds(&cgroups);
        let make_files = || {
            tmpfs::mount(&memory, spec.size.memory_bytes())?;
            let mount_points =
                binds.iter().filter_map(|bind| bind.target.strip_prefix('/').filter(|it| it.starts_with("sys")));
            proc_files::create(&memory, spec.size, mount_points)?;
            from.map_or(Ok(()), |(_, files)| tmpfs::restore(&memory, &files.path(), root))
        };
        debug_span!("tmpfs").in_scope(make_files).step("make the container's files in memory")?;

        let (reader, writer) = console(root).step("make the container's console")?;
        let processes = from.and_then(|(saved, images)| Some((saved.processes.as_ref()?, images)));
        let uptime = from.map_or(Duration::ZERO, |(saved, _)| saved.uptime);
        let namespaces =
            processes.is_none().then(|| Namespaces::new(root, uptime)).transpose().step("make a user namespace")?;
        let spawn = |stage: Stage| {
            mounts::assemble(&stage, &parts, &host.disk(id), &ids)?;
            mounts::bind_sources(&stage, &cgroups, &memory, &programs.agent.folder)
                .step("gather the container's mounts")?;
            let Some(namespaces) = &namespaces else {
                return restore::spawn(stage, &Root::open()?, &writer, &cgroups).map(Starting::Processes);
            };
            let found =
                mounts::prepare_mount_points(&stage, root, from.is_none()).step("prepare the root's mount points")?;
            match from {
                None => tmpfs::populate(&memory, found.run.as_deref(), root),
                Some(_) => tmpfs::ensure_null(&memory, root),
            }
            .step("make the container's devices")?;
            let is_covered = |path: &str| {
                found.covers.contains(&path) && from.is_none_or(|(saved, _)| saved.covers.iter().any(|it| it == path))
            };
            binds.retain(|bind| bind.source.exists() && (!COVERS.contains(&&*bind.target) || is_covered(&bind.target)));
            let launch =
                oci::Launch { id, root, mode: if from.is_none() { BOOT } else { RESUME }, binds: &binds, namespaces };
            let crun = oci::spawn(stage, &launch, &Root::open()?, &writer, &cgroups);
            crun.map(Starting::Agent).step("start crun")
        };
        let starting = debug_span!("stage").in_scope(|| Stage::enter(&host, &programs, spawn))?;
        drop(writer);
        let (init, veth) = match (starting, processes) {
            (Starting::Processes(criu), Some(saved)) => debug_span!("criu_restore").in_scope(|| {
                let set_up = |init: &Init| {
                    let veth = connect(init, &namespace)?;
                    veth.drop_packets(true, saved.0.is_sending).step("stop the container's packets").map(|()| veth)
                };
                let (init, veth) = restore::restore(criu, saved, (&cgroups, root), host.time_scale, set_up)?;
                veth.drop_packets(false, saved.0.is_sending)
                    .step("let the container's packets through")
                    .map(|()| (init, veth))
            })?,
            (Starting::Agent(mut crun), _) => {
                let ended = debug_span!("crun").in_scope(|| wait_within(&mut crun, host.time_scale.scale(START_LIMIT)));
                let init = ended.step("wait for crun")?.success().then(|| Init::find(&cgroups)).flatten();
                let init = init.ok_or_else(|| start_failure(&reader))?;
                let veth = debug_span!("connect").in_scope(|| connect(&init, &namespace))?;
                (init, veth)
            }
            (Starting::Processes(_), None) => return Err(Error::internal("there are no processes to restore")),
        };
        if let Some((saved, _)) = from {
            last_pid::set(&init, saved.last_pid).step("restore the container's last process id")?;
        }
        let restorable = Mutex::new(processes.map(|(saved, _)| saved.shape.clone()).unwrap_or_default());
        let running = Self {
            host,
            id,
            init: init.into(),
            namespace,
            veth,
            programs,
            console: Some(reader),
            restorable,
            _parts: parts,
            owner,
        };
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
