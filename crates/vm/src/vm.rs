//! One VM: booting or loading it, and ending it.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, fchown},
    path::{Path, PathBuf},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::net::unix::pipe;

use crate::{
    Ending, Error, Host, Limits, PageSource, Release, Result, Step, VmId, Vsock, WorkingSet,
    api::{self, Api, models},
    blocking,
    jail::{self, IoFolder},
    pager,
    process::Process,
    readahead::ReadAhead,
    snapshot, vsock,
};

// A snapshot reopens its drives at their saved paths, so these never change.
const IMAGE: &str = "image";
pub(crate) const DISK: &str = "disk";
pub(crate) const MEMORY: &str = "memory";
const SECOND_DISK: &str = "second_disk";
const STATE: &str = "restored.state";
/// The pages that a guest touches this soon after a restore are its working set.
const EARLY: Duration = Duration::from_millis(150);

/// A cold boot. The files must be on the host folder's file system, and readable by all.
#[derive(Debug)]
pub struct Boot {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub args: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub tap: &'static str,
    pub mac: &'static str,
    /// Adds the file at [`Vm::second_disk_path`] as a drive. No snapshot of such a VM can be restored.
    pub second_disk: bool,
}

/// Where a restored VM's memory comes from.
pub enum Memory {
    /// Mapped privately, so that all who map this file share its page cache.
    Flat(PathBuf),
    /// Brought in as the guest touches it, and the working set ahead of that.
    Paged(Arc<dyn PageSource>, WorkingSet),
}

#[derive(Debug)]
pub struct Vm {
    pub(crate) host: Arc<Host>,
    pub(crate) id: VmId,
    uid: u32,
    pub(crate) release: Release,
    pub(crate) api: Api,
    process: Arc<Process>,
    pager: Mutex<Option<JoinHandle<()>>>,
    keeps_disk: bool,
    destroyed: bool,
}

impl Vm {
    pub(crate) fn attach(host: &Arc<Host>, id: VmId, uid: u32, release: Release, pid: Pid) -> Result<Self> {
        let process = Arc::new(Process::open(pid).step("watch the Firecracker process")?);
        let io = Arc::new(IoFolder::open(&host.run_folder(id).join("io"), uid).step("open the jail's folder")?);
        let api = Api { io, pace: host.pace };
        let (host, pager) = (host.clone(), Mutex::default());
        Ok(Self { host, id, uid, release, api, process, pager, keeps_disk: false, destroyed: false })
    }

    pub(crate) async fn wait_for_api(&self) -> Result<()> {
        let limit = self.host.pace.scale(Duration::from_secs(20));
        let listening = async {
            while self.api.io.connect(api::SOCKET).await.is_err() {
                tokio::time::sleep(self.host.pace.scale(Duration::from_millis(1))).await;
            }
        };
        // Held open meanwhile, because a FIFO forgets its contents when its last user goes.
        let mut options = fs::OpenOptions::new();
        let console = options.read(true).custom_flags(libc::O_NONBLOCK).open(self.console_path());
        tokio::select! {
            () = listening => Ok(()),
            () = tokio::time::sleep(limit) => Err(Error::TimedOut { step: "start".into(), limit }),
            how = self.ended() => {
                let mut said = Vec::new();
                console.and_then(|console| console.take(4096).read_to_end(&mut said)).step("read the jailer's error")?;
                Err(Error::Jailer(format!("{how}: {}", String::from_utf8_lossy(&said).trim())))
            }
        }
    }

    fn regions_path(&self) -> PathBuf {
        self.host.run_folder(self.id).join("regions.json")
    }

    fn console_path(&self) -> PathBuf {
        self.host.run_folder(self.id).join("console")
    }

    pub(crate) fn revive_pager(&self, pages: Arc<dyn PageSource>) -> Result<()> {
        *self.pager.lock() =
            pager::revive(&self.regions_path(), self.process.clone(), pages).step("revive the pager")?;
        Ok(())
    }

    pub fn id(&self) -> VmId {
        self.id
    }

    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    pub fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    pub fn vsock(&self) -> Vsock {
        Vsock(self.api.io.clone())
    }

    /// The guest's serial console and Firecracker's own log. The guest can write to it without bound.
    pub fn console(&self) -> Result<pipe::Receiver> {
        pipe::OpenOptions::new().open_receiver(self.console_path()).step("open the console")
    }

    /// Where the caller puts the overlay disk, before [`Self::add_drives`].
    pub fn disk_path(&self) -> PathBuf {
        self.host.chroot(self.id).join(DISK)
    }

    pub fn open_disk(&self) -> Result<File> {
        self.host.open_disk(self.id)
    }

    pub fn second_disk_path(&self) -> PathBuf {
        self.host.chroot(self.id).join(SECOND_DISK)
    }

    pub fn open_second_disk(&self) -> Result<File> {
        jail::open_regular(&self.second_disk_path()).step("open the second disk")
    }

    /// Links the image in, hands the disk to Firecracker's user, and applies the limits.
    pub async fn add_drives(&self, image: PathBuf, limits: Limits) -> Result<()> {
        let (disk, uid, cgroup, io) = (self.open_disk()?, self.uid, self.host.cgroup(self.id), self.api.io.clone());
        let link = self.host.chroot(self.id).join(IMAGE);
        blocking(move || {
            fs::hard_link(image, link).step("link the image into the jail")?;
            fchown(&disk, Some(uid), Some(uid)).step("hand over the overlay disk")?;
            disk.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))
                .step("hand over the overlay disk")?;
            io.create(snapshot::DIFF).step("make the Diff file")?;
            cgroup.limit(limits, 1).step("set the VM's limits")
        })
        .await
    }

    /// Replaces the limits that [`Self::add_drives`] applied.
    pub fn limit(&self, limits: Limits) -> Result<()> {
        self.host.cgroup(self.id).limit(limits, 1).step("set the VM's limits")
    }

    /// Returns the path that Firecracker sees.
    async fn link(&self, source: PathBuf, name: &str) -> Result<PathBuf> {
        let link = self.host.chroot(self.id).join(name);
        blocking(move || fs::hard_link(source, link).step("link a file into the jail")).await?;
        Ok(Path::new("/").join(name))
    }

    pub async fn boot(&self, boot: Boot) -> Result<()> {
        let machine = models::MachineConfiguration {
            vcpu_count: boot.vcpus.into(),
            mem_size_mib: isize::try_from(boot.memory_mib).map_err(io::Error::other).step("size the VM")?,
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        self.api.put("/machine-config", &machine).await?;
        let source = models::BootSource {
            kernel_image_path: self.link(boot.kernel, "vmlinux").await?,
            initrd_path: Some(self.link(boot.initramfs, "initramfs").await?),
            boot_args: Some(boot.args),
        };
        self.api.put("/boot-source", &source).await?;
        if boot.second_disk {
            fchown(self.open_second_disk()?, Some(self.uid), Some(self.uid)).step("hand over the second disk")?;
        }
        // In this order they are vda, vdb and vdc.
        for name in [IMAGE, DISK].into_iter().chain(boot.second_disk.then_some(SECOND_DISK)) {
            // With the default cache type a guest's fsync does nothing. The SDK's model misspells the other one.
            let drive = serde_json::json!({
                "drive_id": name,
                "path_on_host": Path::new("/").join(name),
                "is_read_only": name == IMAGE,
                "is_root_device": false,
                "cache_type": if name == DISK { "Writeback" } else { "Unsafe" },
            });
            self.api.put(&format!("/drives/{name}"), &drive).await?;
        }
        let card = models::NetworkInterface {
            iface_id: "eth0".into(),
            host_dev_name: boot.tap.into(),
            guest_mac: Some(boot.mac.into()),
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        };
        self.api.put("/network-interfaces/eth0", &card).await?;
        self.api
            .put("/vsock", &models::Vsock { guest_cid: 3, uds_path: jail::inside(vsock::SOCKET), vsock_id: None })
            .await?;
        self.api.put("/actions", &models::InstanceActionInfo { action_type: models::ActionType::InstanceStart }).await
    }

    /// Restores a snapshot and runs it. Firecracker trusts `state`, so it must be one that we saved.
    pub async fn load(&self, state: &[u8], memory: Memory) -> Result<()> {
        let io = &self.api.io;
        io.create(STATE).and_then(|mut file| file.write_all(state)).step("write the VM's state")?;
        let backend = match memory {
            Memory::Flat(path) => models::MemoryBackend {
                backend_type: models::BackendType::File,
                backend_path: self.link(path, MEMORY).await?,
            },
            Memory::Paged(pages, working_set) => {
                let ahead = ReadAhead::new(working_set, self.host.pace.scale(EARLY));
                let listener = io.listen(pager::SOCKET).step("listen for the userfaultfd")?;
                let thread = pager::start(listener, self.regions_path(), self.process.clone(), pages, ahead);
                *self.pager.lock() = Some(thread.step("start the pager")?);
                models::MemoryBackend {
                    backend_type: models::BackendType::Uffd,
                    backend_path: jail::inside(pager::SOCKET),
                }
            }
        };
        // Dirty tracking is not part of a snapshot, and the SDK's model knows only the field's old name.
        let request = serde_json::json!({
            "snapshot_path": jail::inside(STATE),
            "mem_backend": backend,
            "resume_vm": true,
            self.release.dirty_tracking_field(): true,
        });
        self.api.put("/snapshot/load", &request).await?;
        fs::remove_file(io.path(STATE)).step("remove the VM's state")
    }

    /// Stops or continues the whole process. Unlike a pause, this needs no snapshot before the VM runs again.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.host.cgroup(self.id).set_frozen(frozen).step("freeze or thaw the VM")
    }

    /// Waits until the process ends, and says why it did.
    pub async fn ended(&self) -> Ending {
        self.process.ended().await
    }

    /// Makes [`Self::destroy`] leave the overlay disk, for [`Host::open_disk`].
    pub fn keep_disk(&mut self) {
        self.keeps_disk = true;
    }

    /// Ends the process, and removes all that the VM had on the host.
    pub async fn destroy(mut self) {
        self.destroyed = true;
        self.release_resources().await;
    }

    fn release_resources(&mut self) -> impl Future<Output = ()> + use<> {
        self.process.kill("it was destroyed".into());
        let (host, id, process, pager) =
            (self.host.clone(), self.id, self.process.clone(), self.pager.get_mut().take());
        let remove = if self.keeps_disk { Host::remove_all_but_disk } else { Host::remove };
        async move {
            let ended = tokio::time::timeout(host.pace.scale(Duration::from_secs(30)), process.ended()).await.is_ok();
            let removed = tokio::task::spawn_blocking(move || {
                // The pager holds its snapshot until it has seen the process end.
                if ended && pager.is_some_and(|thread| thread.join().is_err()) {
                    tracing::error!(vm = %id, "the pager panicked");
                }
                remove(&host, id);
            });
            if let Err(error) = removed.await {
                tracing::error!(vm = %id, %error, "could not remove a jail");
            }
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if !self.destroyed
            && !self.host.is_leaving()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.release_resources());
        }
    }
}
