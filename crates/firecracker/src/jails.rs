//! What all the VMs of one daemon share, and how a jail is started and removed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{
    collections::HashSet,
    ffi::CString,
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, OpenOptionsExt, chown},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, setns, unshare},
    sys::stat::Mode,
    unistd::{Pid, mkfifo, setsid},
};
use parking_lot::Mutex;
use sandtree_backend::{InstanceId, InstanceUsage};
use sandtree_common::{Result, Step, TimeScale, ignore_missing};

use crate::{
    api,
    cgroup::{self, Cgroup},
    jail::{self, DISK, MEMORY},
    release::Release,
};

/// The jailer names a folder after the binary, and requires this word in its name.
const PROGRAM: &str = "firecracker";

/// How to start one jail.
#[derive(Debug)]
pub struct Launch {
    pub id: InstanceId,
    /// The user and the group that Firecracker runs as.
    pub uid: u32,
    /// On the same file system as the host's folder.
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
    pub release: Release,
    pub network_namespace: OwnedFd,
}

#[derive(Debug)]
pub struct Jails {
    jails: PathBuf,
    /// The tmpfs that Diffs are written to.
    pub run: PathBuf,
    /// The lock keeps the removal of the last VM's cgroup from taking the parent away under a new one.
    cgroup: Mutex<PathBuf>,
    pub time_scale: TimeScale,
    /// Whether a dropped VM runs on. It does until the sweep, so that a start-up that fails ends no VM.
    pub detached: AtomicBool,
}

impl Jails {
    /// Takes over `jails` and `run` in `folder`. Blocks.
    pub fn prepare(folder: &Path, time_scale: TimeScale) -> Result<Arc<Self>> {
        let (jails, run) = (folder.join("jails"), folder.join("run"));
        for path in [&jails.join(PROGRAM), &run] {
            fs::create_dir_all(path).step("make the jails' folders")?;
        }
        let outer = folder.metadata().step("examine the data folder")?;
        if run.metadata().step("examine the run folder")?.dev() == outer.dev() {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            // Each VM's cgroup bounds its share, so the tmpfs needs no bound of its own.
            mount(Some("sandtree"), &run, Some("tmpfs"), flags, Some("huge=never,size=100%,mode=0700"))
                .or_else(|_| mount(Some("sandtree"), &run, Some("tmpfs"), flags, Some("size=100%,mode=0700")))
                .step("mount a tmpfs (the daemon needs root)")?;
        }
        cgroup::enable_controllers(Path::new(cgroup::ROOT))
            .step("enable the cpu and memory controllers of cgroup v2")?;
        // Several daemons may share a machine, and each must find its own VMs again.
        let cgroup = Path::new(cgroup::ROOT).join(format!("sandtree-{:x}-{:x}", outer.dev(), outer.ino()));
        Ok(Arc::new(Self { jails, run, cgroup: Mutex::new(cgroup), time_scale, detached: AtomicBool::new(true) }))
    }

    /// From now on a dropped VM runs on, for the next daemon to adopt. With no VMs, this unmounts the tmpfs.
    pub fn detach(&self) {
        self.detached.store(true, Ordering::SeqCst);
        if fs::read_dir(&self.run).is_ok_and(|mut entries| entries.next().is_none())
            && let Err(error) = umount2(&self.run, MntFlags::MNT_DETACH)
        {
            tracing::warn!(%error, "could not unmount the run folder");
        }
    }

    fn jail_folder(&self, id: InstanceId) -> PathBuf {
        self.jails.join(PROGRAM).join(id.to_string())
    }

    pub fn chroot(&self, id: InstanceId) -> PathBuf {
        self.jail_folder(id).join("root")
    }

    pub fn run_folder(&self, id: InstanceId) -> PathBuf {
        self.run.join(id.to_string())
    }

    pub fn cgroup(&self, id: InstanceId) -> Cgroup {
        Cgroup(self.cgroup.lock().join(id.to_string()))
    }

    /// The overlay disk of a VM that runs, or that has left its disk.
    pub fn open_disk(&self, id: InstanceId) -> Result<File> {
        jail::open_regular(&self.chroot(id).join(DISK)).step("open the overlay disk")
    }

    /// Asks no Firecracker and no guest. Blocks.
    pub fn usage(&self, id: InstanceId) -> InstanceUsage {
        let disk = fs::symlink_metadata(self.chroot(id).join(DISK));
        InstanceUsage { disk_bytes: disk.map_or(0, |disk| disk.blocks() * 512), ..self.cgroup(id).usage() }
    }

    /// Ends every VM but those of `running`, and removes all that they had but the disks of `crashed`. Blocks.
    pub fn sweep(&self, running: &HashSet<InstanceId>, crashed: &HashSet<InstanceId>) {
        let folders = [self.jails.join(PROGRAM), self.run.clone(), self.cgroup.lock().clone()];
        let names = folders.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.file_name());
        let found: HashSet<_> = names.filter_map(|name| InstanceId::parse(name.to_str()?)).collect();
        for &id in found.difference(running) {
            if crashed.contains(&id) { self.remove_all_but_disk(id) } else { self.remove(id) }
        }
        self.detached.store(false, Ordering::SeqCst);
    }

    /// Blocks. What can't be removed now is logged, and swept at the next start.
    pub fn remove(&self, id: InstanceId) {
        self.end_and(id, || fs::remove_dir_all(self.jail_folder(id)));
    }

    /// The disk stays where it is, since a full file system can refuse to move it. Of the jail's other files, only the
    /// link to a flat memory file would hold much space. Blocks.
    pub fn remove_all_but_disk(&self, id: InstanceId) {
        self.end_and(id, || fs::remove_file(self.chroot(id).join(MEMORY)));
    }

    fn end_and(&self, id: InstanceId, remove_files: impl FnOnce() -> io::Result<()>) {
        let removed = self.cgroup(id).remove(self.time_scale.scale(Duration::from_secs(30))).and_then(|()| {
            // This fails, as it should, while another VM is in it.
            let _ = fs::remove_dir(&*self.cgroup.lock());
            ignore_missing(fs::remove_dir_all(self.run_folder(id)))?;
            ignore_missing(remove_files())
        });
        if let Err(error) = removed {
            tracing::error!(vm = %id, %error, "could not remove a jail");
        }
    }

    pub fn spawn(&self, launch: &Launch) -> Result<Pid> {
        let Launch { id, uid, .. } = *launch;
        let (io, mount_point) = (self.run_folder(id).join("io"), self.chroot(id).join("io"));
        let (program, console) = (self.jail_folder(id).join(PROGRAM), self.run_folder(id).join("console"));
        let make_files = || {
            fs::create_dir_all(&mount_point)?;
            fs::create_dir_all(&io)?;
            chown(&io, Some(uid), Some(uid))?;
            fs::hard_link(&launch.firecracker, &program)?;
            mkfifo(&console, Mode::S_IRUSR | Mode::S_IWUSR)?;
            // Open for reading too, and never blocking, so that the VM runs on while no daemon reads its console.
            let console = OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&console)?;
            io::Result::Ok((console.try_clone()?, console))
        };
        let (stdout, stderr) = make_files().step("make the jail's folders")?;

        let cgroup = self.cgroup(id);
        let created = {
            let _parent = self.cgroup.lock();
            cgroup.create()
        };
        let mut procs_file = created.and_then(|()| cgroup.procs_file()).step("make the VM's cgroup")?;
        let namespace = launch.network_namespace.try_clone().step("duplicate the network namespace")?;
        let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes()).step("name the jail's folders");
        let (io, mount_point) = (c_path(&io)?, c_path(&mount_point)?);

        let mut command = Command::new(&launch.jailer);
        command.args(["--id", &id.to_string(), "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
        command.args(["--cgroup-version", "2", "--exec-file"]).arg(&program).arg("--chroot-base-dir").arg(&self.jails);
        // Otherwise the jailer moves itself out of the VM's cgroup, into /sys/fs/cgroup/firecracker if that exists.
        command.arg("--parent-cgroup").arg(cgroup.0.strip_prefix(cgroup::ROOT).unwrap_or(&cgroup.0));
        command.args(["--", "--level", "Error", "--api-sock"]).arg(jail::inside(api::SOCKET));
        command.env_clear().stdin(Stdio::null()).stdout(stdout).stderr(stderr);
        let enter = move || {
            setsid()?;
            procs_file.write_all(b"0")?;
            setns(&namespace, CloneFlags::CLONE_NEWNET)?;
            // In a mount namespace of its own, so that the host's mount table, which slows the jailer, stays short.
            unshare(CloneFlags::CLONE_NEWNS)?;
            let none = None::<&std::ffi::CStr>;
            mount(none, c"/", none, MsFlags::MS_SLAVE | MsFlags::MS_REC, none)?;
            Ok(mount(Some(&*io), &*mount_point, none, MsFlags::MS_BIND, none)?)
        };
        // SAFETY: the closure makes only system calls, on values that were allocated before the fork.
        unsafe { command.pre_exec(enter) };
        // The jailer becomes Firecracker without forking, and the `Vm` reaps it through a pidfd.
        Ok(Pid::from_raw(command.spawn().step("start the jailer")?.id().cast_signed()))
    }
}
