//! One VM: booting or loading it, and ending it.

use std::sync::{Arc, atomic::Ordering};
use std::{
    fs::{self},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, fchown},
    path::{Path, PathBuf},
    thread::JoinHandle,
    time::Duration,
};

use nix::unistd::Pid;
use parking_lot::Mutex;
use sandtree_backend::{InstanceId, InstanceRecord, Size};
use sandtree_common::{Error, Result, Step, blocking};

use crate::{
    api::{self, Api, models},
    jail::{self, DIFF, DISK, IMAGE, IoFolder, MEMORY},
    jails::{Jails, Launch},
    pager::{self, PageSource},
    process::Process,
    readahead::{ReadAhead, WorkingSet},
    release::Release,
    timeout::timed_out,
    vsock,
};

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
    pub size: Size,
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
    pub jails: Arc<Jails>,
    pub id: InstanceId,
    uid: u32,
    pub release: Release,
    pub api: Api,
    pub process: Arc<Process>,
    pager: Mutex<Option<JoinHandle<()>>>,
    destroyed: bool,
}

impl Vm {
    /// Starts a jailed Firecracker, and waits until it takes requests.
    pub async fn start(jails: Arc<Jails>, launch: Launch) -> Result<Self> {
        let vm = blocking(move || {
            let started =
                jails.spawn(&launch).and_then(|pid| Self::attach(&jails, launch.id, launch.uid, launch.release, pid));
            started.inspect_err(|_| jails.remove(launch.id))
        })
        .await?;
        if let Err(error) = vm.wait_for_api().await {
            vm.destroy(false).await;
            return Err(error);
        }
        Ok(vm)
    }

    /// Takes over a VM that an earlier daemon left, and gives it its pager back. Calls no Firecracker, which
    /// may be waiting for a page: [`Self::recover`] comes next. `None` means that the VM is gone. Blocks.
    pub fn adopt(
        jails: &Arc<Jails>,
        record: &InstanceRecord,
        release: Release,
        pages: Arc<dyn PageSource>,
    ) -> Result<Option<Self>> {
        let Some(&pid) = jails.cgroup(record.id).pids().unwrap_or_default().first() else { return Ok(None) };
        let vm = Self::attach(jails, record.id, record.uid, release, pid)?;
        *vm.pager.lock() = pager::reattach(&vm.regions_path(), vm.process.clone(), pages).step("restart the pager")?;
        Ok(Some(vm))
    }

    fn attach(jails: &Arc<Jails>, id: InstanceId, uid: u32, release: Release, pid: Pid) -> Result<Self> {
        let process = Arc::new(Process::open(pid).step("watch the Firecracker process")?);
        let io = Arc::new(IoFolder::open(&jails.run_folder(id).join("io"), uid).step("open the jail's folder")?);
        let api = Api { io, time_scale: jails.time_scale };
        let (jails, pager) = (jails.clone(), Mutex::default());
        Ok(Self { jails, id, uid, release, api, process, pager, destroyed: false })
    }

    async fn wait_for_api(&self) -> Result<()> {
        let limit = self.jails.time_scale.scale(Duration::from_secs(20));
        let listening = async {
            while self.api.io.connect(api::SOCKET).await.is_err() {
                tokio::time::sleep(self.jails.time_scale.scale(Duration::from_millis(1))).await;
            }
        };
        // Held open meanwhile, because a FIFO forgets its contents when its last user goes.
        let mut options = fs::OpenOptions::new();
        let console = options.read(true).custom_flags(libc::O_NONBLOCK).open(self.console_path());
        tokio::select! {
            () = listening => Ok(()),
            () = tokio::time::sleep(limit) => Err(timed_out("start", limit)),
            how = self.process.ended() => {
                let mut said = Vec::new();
                console.and_then(|console| console.take(4096).read_to_end(&mut said)).step("read the jailer's error")?;
                Err(Error::internal(format!("the jailer failed: {how}: {}", String::from_utf8_lossy(&said).trim())))
            }
        }
    }

    fn regions_path(&self) -> PathBuf {
        self.jails.run_folder(self.id).join("regions.json")
    }

    pub fn console_path(&self) -> PathBuf {
        self.jails.run_folder(self.id).join("console")
    }

    /// Where the caller puts the overlay disk, before [`Self::add_drives`].
    pub fn disk_path(&self) -> PathBuf {
        self.jails.chroot(self.id).join(DISK)
    }

    pub fn second_disk_path(&self) -> PathBuf {
        self.jails.chroot(self.id).join(SECOND_DISK)
    }

    /// Links the image in, hands the disk to Firecracker's user, and applies the limits.
    pub async fn add_drives(&self, image: PathBuf, size: Size) -> Result<()> {
        let (disk, uid, cgroup, io) =
            (self.jails.open_disk(self.id)?, self.uid, self.jails.cgroup(self.id), self.api.io.clone());
        let link = self.jails.chroot(self.id).join(IMAGE);
        blocking(move || {
            fs::hard_link(image, link).step("link the image into the jail")?;
            fchown(&disk, Some(uid), Some(uid)).step("hand over the overlay disk")?;
            disk.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))
                .step("hand over the overlay disk")?;
            io.create(DIFF).step("make the Diff file")?;
            cgroup.limit(size, 1).step("set the VM's limits")
        })
        .await
    }

    /// Returns the path that Firecracker sees.
    async fn link(&self, source: PathBuf, name: &str) -> Result<PathBuf> {
        let link = self.jails.chroot(self.id).join(name);
        blocking(move || fs::hard_link(source, link).step("link a file into the jail")).await?;
        Ok(Path::new("/").join(name))
    }

    pub async fn boot(&self, boot: Boot) -> Result<()> {
        let machine = models::MachineConfiguration {
            vcpu_count: boot.size.vcpus().into(),
            mem_size_mib: isize::try_from(boot.size.memory_mib).map_err(io::Error::other).step("size the VM")?,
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
            fchown(jail::open_regular(&self.second_disk_path())?, Some(self.uid), Some(self.uid))
                .step("hand over the second disk")?;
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
            host_dev_name: sandtree_net::TAP_NAME.into(),
            guest_mac: Some(sandtree_net::GUEST_MAC.into()),
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        };
        self.api.put("/network-interfaces/eth0", &card).await?;
        let vsock = models::Vsock { guest_cid: 3, uds_path: jail::inside(vsock::SOCKET), vsock_id: None };
        self.api.put("/vsock", &vsock).await?;
        self.api.put("/actions", &models::InstanceActionInfo { action_type: models::ActionType::InstanceStart }).await
    }

    /// Restores a snapshot and runs it. Firecracker trusts `state`, so it must be one that we saved.
    pub async fn load(&self, state: &[u8], memory: Memory) -> Result<()> {
        let io = &self.api.io;
        io.create(STATE).and_then(|mut file| file.write_all(state)).step("write the VM's state")?;
        let (backend_type, backend_path) = match memory {
            Memory::Flat(path) => (models::BackendType::File, self.link(path, MEMORY).await?),
            Memory::Paged(pages, working_set) => {
                let ahead = ReadAhead::new(working_set, self.jails.time_scale.scale(EARLY));
                let listener = io.listen(pager::SOCKET).step("listen for the userfaultfd")?;
                let thread = pager::start(listener, self.regions_path(), self.process.clone(), pages, ahead);
                *self.pager.lock() = Some(thread.step("start the pager")?);
                (models::BackendType::Uffd, jail::inside(pager::SOCKET))
            }
        };
        // Dirty tracking is not part of a snapshot, and the SDK's model knows only the field's old name.
        let request = serde_json::json!({
            "snapshot_path": jail::inside(STATE),
            "mem_backend": models::MemoryBackend { backend_type, backend_path },
            "resume_vm": true,
            self.release.dirty_tracking_field(): true,
        });
        self.api.put("/snapshot/load", &request).await?;
        fs::remove_file(io.path(STATE)).step("remove the VM's state")
    }

    /// Ends the process, and removes all that the VM had on the host.
    pub async fn destroy(mut self, keep_disk: bool) {
        self.destroyed = true;
        self.release_resources(keep_disk).await;
    }

    fn release_resources(&mut self, keep_disk: bool) -> impl Future<Output = ()> + use<> {
        self.process.kill("it was destroyed".into());
        let (jails, id, process, pager) =
            (self.jails.clone(), self.id, self.process.clone(), self.pager.get_mut().take());
        let remove = if keep_disk { Jails::remove_all_but_disk } else { Jails::remove };
        async move {
            let ended =
                tokio::time::timeout(jails.time_scale.scale(Duration::from_secs(30)), process.ended()).await.is_ok();
            let removed = tokio::task::spawn_blocking(move || {
                // The pager holds its snapshot until it has seen the process end.
                if ended && pager.is_some_and(|thread| thread.join().is_err()) {
                    tracing::error!(vm = %id, "the pager panicked");
                }
                remove(&jails, id);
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
            && !self.jails.detached.load(Ordering::SeqCst)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.release_resources(false));
        }
    }
}
