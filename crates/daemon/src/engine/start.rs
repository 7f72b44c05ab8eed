//! The three ways to get a running machine: boot it, restore it, or adopt it.

use std::{
    io,
    path::Path,
    process::Stdio,
    sync::{Arc, OnceLock},
    time::Duration,
};

use sandtree_store::Pin;
use sandtree_vm::{Boot, Launch, Memory, PageSource, VmId};
use tokio::{process::Command, time::timeout};

use super::{Engine, Machine};
use crate::{
    error::{Error, Result, blocking},
    guest::{Greeting, Link, wire::Welcome},
    log::Log,
    model::{self, Profile, SnapshotMeta, VmRecord, Vmm},
};

const BOOT_LIMIT: Duration = Duration::from_secs(60);
const RESTORE_LIMIT: Duration = Duration::from_secs(30);
const FORMAT_LIMIT: Duration = Duration::from_secs(60);

/// Who a machine is to be.
#[derive(Debug, Clone)]
pub struct Guest {
    pub host_name: String,
    pub profile: Profile,
    pub link: Arc<Link>,
    pub console: Arc<Log>,
}

/// A machine whose agent has answered.
#[derive(Debug)]
pub struct Started {
    pub machine: Machine,
    pub welcome: Welcome,
}

struct Pages {
    snapshot: Pin,
    failure: OnceLock<Error>,
}

impl Pages {
    fn of(snapshot: Pin) -> Arc<Self> {
        Arc::new(Self { snapshot, failure: OnceLock::new() })
    }
}

impl PageSource for Pages {
    fn read_pages(&self, first_page: u64, pages: &mut [u8]) -> io::Result<()> {
        let read = self.snapshot.read_pages(first_page, pages);
        read.map_err(|error| {
            io::Error::other(self.failure.get_or_init(|| Error::from(error).context(self.snapshot.id())).clone())
        })
    }
}

impl Engine {
    /// Boots the image on a snapshot's disk, or on an empty one.
    pub async fn boot(&self, guest: Guest, files: Option<&Pin>) -> Result<Started> {
        let (size, runtime) = (guest.profile.size, &self.runtime);
        self.start(guest, runtime.vmm.clone(), BOOT_LIMIT, async |machine| {
            let (path, bytes) = (machine.vm.disk_path(), u64::from(size.disk_mib) << 20);
            match files.cloned() {
                // The agent grows the file system into the new space.
                Some(files) => blocking(move || Ok::<_, Error>(files.clone_disk_to(&path)?.set_len(bytes)?)).await?,
                None => self.format_disk(&path, bytes).await?,
            }
            machine.add_drives(self).await?;
            let boot = Boot {
                kernel: runtime.kernel.path(),
                initramfs: runtime.initramfs.path(),
                args: runtime.boot_args.clone(),
                vcpus: size.vcpus(),
                memory_mib: size.memory_mib,
                tap: sandtree_net::TAP_NAME,
                mac: sandtree_net::GUEST_MAC,
            };
            Ok(machine.vm.boot(boot).await?)
        })
        .await
    }

    /// With `shared`, memory comes from a flat file: dear to build once, and then in the host's memory only once.
    pub async fn restore(&self, guest: Guest, snapshot: &Pin, shared: bool) -> Result<Started> {
        let meta: SnapshotMeta = model::decode(&snapshot.snapshot().meta)?;
        let vmm = self.runtime.to_restore(&meta).map_err(|error| {
            error.context(format!("only a cold boot can open {}, whose memory can't be restored here", snapshot.id()))
        })?;
        let pages = Pages::of(snapshot.clone());
        let started = self.start(guest, vmm, RESTORE_LIMIT, async |machine| {
            let (pin, disk, pages) = (snapshot.clone(), machine.vm.disk_path(), pages.clone());
            let (store, reserve) = (self.store.clone(), self.reserve_bytes());
            let (state, memory) = blocking(move || {
                pin.clone_disk_to(&disk)?;
                let state = pin.state()?;
                let flat = pin.has_flat_file() || shared && store.check_space(reserve + pin.memory_len()).is_ok();
                Ok::<_, Error>((state, if flat { Memory::Flat(pin.flat_file()?) } else { Memory::Paged(pages) }))
            })
            .await?;
            machine.add_drives(self).await?;
            Ok(machine.vm.load(&state, memory).await?)
        });
        // A bad page ends the VM, which from outside looks like any other failure.
        started.await.map_err(|error| pages.failure.get().cloned().unwrap_or(error))
    }

    /// Starts a jail, has `run` boot or load a VM in it, and waits for the agent. A failure leaves nothing.
    async fn start(
        &self,
        guest: Guest,
        vmm: Vmm,
        limit: Duration,
        run: impl AsyncFnOnce(&Machine) -> Result<()>,
    ) -> Result<Started> {
        let _turn = self.starts.acquire().await;
        self.check_not_draining()?;
        let lease = self.uids.lease()?;
        let (store, uid, blobs) = (self.store.clone(), lease.uid, [vmm.firecracker, vmm.jailer, guest.profile.image]);
        let network_namespace = blocking(move || {
            blobs.iter().try_for_each(|blob| store.verify_blob(blob))?;
            Ok::<_, Error>(sandtree_net::isolated_namespace(uid)?)
        });
        let launch = Launch {
            id: VmId(rand::random()),
            uid,
            firecracker: self.store.blob_path(&vmm.firecracker),
            jailer: self.store.blob_path(&vmm.jailer),
            release: vmm.release,
            network_namespace: network_namespace.await?,
        };
        let greeting = Greeting::New(guest.host_name.clone());
        let mut machine = Machine::new(self.host.start(launch).await?, lease, vmm, guest)?;
        let welcome = match run(&machine).await {
            Ok(()) => machine.greet(greeting, self.pace.scale(limit)).await,
            Err(error) => Err(error),
        };
        match welcome {
            Ok(welcome) => Ok(Started { machine, welcome }),
            Err(error) => {
                machine.destroy().await;
                Err(error)
            }
        }
    }

    /// Takes over a VM from an earlier daemon, unless it is gone. `base` is what it was restored from.
    /// Its pager runs when this returns, and [`Machine::recover`] comes next.
    pub async fn adopt(&self, guest: Guest, record: VmRecord, base: Pin) -> Result<Option<Machine>> {
        let (host, VmRecord { id, uid, vmm }) = (self.host.clone(), record);
        let vm = blocking(move || host.adopt(id, uid, vmm.release, Pages::of(base))).await?;
        vm.map(|vm| Machine::new(vm, self.uids.reclaim(uid), vmm, guest)).transpose()
    }

    async fn format_disk(&self, path: &Path, bytes: u64) -> Result<()> {
        tokio::fs::File::create(path).await?.set_len(bytes).await?;
        let mut mkfs = Command::new("mkfs.ext4");
        // The file is one hole, so nothing needs zeroing. Package folders need many inodes.
        mkfs.args(["-q", "-F", "-m", "0", "-b", "4096", "-I", "256", "-i", "8192", "-E", "lazy_journal_init=1"]);
        let output =
            timeout(self.pace.scale(FORMAT_LIMIT), mkfs.arg(path).stdin(Stdio::null()).kill_on_drop(true).output());
        let output = output.await.map_err(io::Error::from).flatten();
        let output = output.map_err(|error| Error::from(error).context("could not run mkfs.ext4"))?;
        if !output.status.success() {
            return Err(Error::internal(String::from_utf8_lossy(&output.stderr).trim()).context("mkfs.ext4 failed"));
        }
        Ok(())
    }
}
