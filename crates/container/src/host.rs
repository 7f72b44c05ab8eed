//! What all the containers of one daemon share, where each one's files are, and how one is removed.
//!
//! ```text
//! containers/ID      its disk, on the store's file system so that it can be cloned
//! run/               a tmpfs, which outlives the daemon
//! run/ID/disk        the disk, mounted
//! run/ID/memory      its tmpfs
//! run/ID/lock        held by CRIU while it saves the processes
//! run/programs/      the unpacked archives
//! run/shared/        what crun and CRIU see as /run, and keep their caches in
//! ```

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
};
use sandtree_backend::{InstanceId, InstanceUsage, Uids};
use sandtree_common::{Result, Step, TimeScale, ignore_missing};
use sandtree_store::Store;

use crate::{
    cgroups::{Cgroups, Hierarchies, Parent},
    disk,
    images::Images,
    monitor::Monitor,
    programs::Archives,
    user_namespace::IDS,
};

const REMOVE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Host {
    disks: PathBuf,
    run: PathBuf,
    parent: Parent,
    pub hierarchies: Hierarchies,
    pub archives: Archives,
    pub images: Images,
    pub monitor: Monitor,
    pub uids: Arc<Uids>,
    pub time_scale: TimeScale,
    /// Whether a dropped container runs on. It does until the sweep, so that a start-up that fails ends none.
    pub detached: AtomicBool,
}

impl Host {
    pub fn prepare(store: Store, first_uid: u32, time_scale: TimeScale) -> Result<Self> {
        let (disks, run) = (store.root().join("containers"), store.root().join("run"));
        [&disks, &run].into_iter().try_for_each(fs::create_dir_all).step("make the containers' folders")?;
        let outer = store.root().metadata().step("examine the data folder")?;
        let is_mounted = run.metadata().step("examine the run folder")?.dev() != outer.dev();
        let flags =
            MsFlags::MS_NOSUID | MsFlags::MS_NODEV | if is_mounted { MsFlags::MS_REMOUNT } else { MsFlags::empty() };
        mount(Some("sandtree"), &run, Some("tmpfs"), flags, Some("mode=0700"))
            .step("mount a tmpfs (the daemon needs root)")?;
        // Or each container's mounts would be copied into every service that has a mount namespace of its own.
        mount(None::<&str>, &run, None::<&str>, MsFlags::MS_PRIVATE, None::<&str>)
            .step("make the run folder private")?;
        for folder in ["programs", "shared", "shared/stage"].map(|name| run.join(name)) {
            let made = fs::create_dir_all(&folder)
                .and_then(|()| fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)));
            made.step("make the run folder's contents")?;
        }
        let hierarchies = Hierarchies::find().step("find the host's cgroups")?;
        // Several daemons may share a machine, and each must find its own containers again.
        let parent = Parent::create(&hierarchies, &format!("sandtree-{:x}-{:x}", outer.dev(), outer.ino()));
        Ok(Self {
            parent: parent.step("make the containers' cgroup")?,
            archives: Archives::new(store.clone(), run.join("programs")),
            images: Images::new(store),
            monitor: Monitor::new(),
            uids: Uids::new(first_uid, IDS)?,
            detached: AtomicBool::new(true),
            disks,
            run,
            hierarchies,
            time_scale,
        })
    }

    pub fn shared(&self) -> PathBuf {
        self.run.join("shared")
    }

    pub fn folder(&self, id: InstanceId) -> PathBuf {
        self.run.join(id.to_string())
    }

    pub fn disk_file(&self, id: InstanceId) -> PathBuf {
        self.disks.join(id.to_string())
    }

    pub fn disk(&self, id: InstanceId) -> PathBuf {
        self.folder(id).join("disk")
    }

    pub fn memory(&self, id: InstanceId) -> PathBuf {
        self.folder(id).join("memory")
    }

    pub fn cgroups(&self, id: InstanceId) -> Cgroups {
        self.parent.of(id)
    }

    pub fn open_disk(&self, id: InstanceId) -> Result<File> {
        File::open(self.disk_file(id)).step("open the disk")
    }

    pub fn usage(&self, id: InstanceId) -> InstanceUsage {
        let disk_bytes = fs::metadata(self.disk_file(id)).map_or(0, |disk| disk.blocks() * 512);
        InstanceUsage { disk_bytes, ..self.cgroups(id).usage() }
    }

    fn found(&self) -> HashSet<InstanceId> {
        let folders = [&*self.disks, &self.run].into_iter().chain(self.parent.folders());
        let names = folders.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| InstanceId::parse(name.to_str()?)).collect()
    }

    /// Ends every container but those of `running`, and removes all that they had but the disks of `crashed`.
    pub fn sweep(&self, running: &HashSet<InstanceId>, crashed: &HashSet<InstanceId>) {
        self.found().difference(running).for_each(|id| self.remove(*id, crashed.contains(id)));
        self.archives.sweep();
        self.detached.store(false, Ordering::SeqCst);
    }

    /// From now on a dropped container runs on, for the next daemon to adopt. With none, nothing is left on the host.
    pub fn detach(&self) {
        self.detached.store(true, Ordering::SeqCst);
        if self.found().into_iter().all(|id| !self.folder(id).exists()) {
            let removed = self.parent.folders().into_iter().try_for_each(fs::remove_dir);
            if let Err(error) = umount2(&self.run, MntFlags::MNT_DETACH).map_err(io::Error::from).and(removed) {
                tracing::warn!(%error, "could not remove the run folder and the containers' cgroup");
            }
        }
    }

    /// What can't be removed now is logged, and swept at the next start.
    pub fn remove(&self, id: InstanceId, keep_disk: bool) {
        let remove = || {
            self.monitor.remove(id);
            // A process that writes to a frozen disk can't be killed.
            ignore_missing(disk::thaw(&self.disk(id)))?;
            self.cgroups(id).remove(self.time_scale.scale(REMOVE_LIMIT))?;
            // A start that is under way has a copy of the mount, so unmounting need not write it out.
            if keep_disk && let Err(error) = ignore_missing(disk::sync(&self.disk(id))) {
                tracing::warn!(%id, %error, "could not write out the disk of a container that has ended");
            }
            for target in [self.disk(id), self.memory(id)] {
                match umount2(&target, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
                    Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            ignore_missing(fs::remove_dir_all(self.folder(id)))?;
            ignore_missing(fs::remove_dir_all(self.shared().join("crun").join(id.to_string())))?;
            if keep_disk { Ok(()) } else { ignore_missing(fs::remove_file(self.disk_file(id))) }
        };
        if let Err(error) = remove() {
            tracing::error!(%id, %error, "could not remove a container");
        }
    }
}
