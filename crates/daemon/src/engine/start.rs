//! The three ways to get a running machine: boot it, restore it, or adopt it.

use std::{
    io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, OnceLock},
    time::Duration,
};

use sandtree_net::Namespace;
use sandtree_store::Pin;
use sandtree_vm::{Boot, Memory, PageSource, VmId};
use tokio::{process::Command, time::timeout};

use super::{Engine, Guest, Machine, jail::Jail, laps::Laps};
use crate::{
    error::{Error, Result, blocking},
    guest::wire::Welcome,
    model::{self, SnapshotMeta, VmRecord, Vmm},
    ops::Step,
};

const BOOT_LIMIT: Duration = Duration::from_secs(60);
const RESTORE_LIMIT: Duration = Duration::from_secs(30);
const FORMAT_LIMIT: Duration = Duration::from_secs(60);

/// A machine whose agent has answered.
#[derive(Debug)]
pub struct Started {
    pub machine: Machine,
    pub welcome: Welcome,
}

/// What a new guest's disk holds.
#[derive(Debug, Clone, Copy)]
pub(super) enum Disk<'a> {
    Empty,
    Snapshot(&'a Pin),
    /// A copy of the disk that this VM left when it crashed.
    Kept(VmId),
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

impl Engine {
    pub(super) async fn boot(&self, guest: Guest, disk: Disk<'_>) -> Result<Started> {
        let (size, runtime) = (guest.profile.size, &self.runtime);
        if let Disk::Snapshot(files) = disk {
            runtime.check_disk_is_whole(&model::decode(&files.snapshot().meta)?)?;
        }
        let _turn = self.starts.take().await;
        self.start(guest, runtime.vmm.clone(), Step::Boot, BOOT_LIMIT, async |machine, drive, _| {
            let (path, bytes) = (machine.vm.disk_path(), u64::from(size.disk_mib) << 20);
            match disk {
                Disk::Empty => self.format_disk(&path, bytes).await?,
                Disk::Snapshot(files) => {
                    let files = files.clone();
                    // The agent grows the file system into the new space.
                    blocking(move || Ok::<_, Error>(files.clone_disk_to(&path)?.set_len(bytes)?)).await?;
                }
                Disk::Kept(vm) => {
                    let kept = self.host.open_disk(vm)?;
                    blocking(move || sandtree_store::clone_disk(&kept, &path)).await?;
                }
            }
            let second_disk = machine.guest.second_disk;
            if second_disk {
                self.format_disk(&machine.vm.second_disk_path(), size.disk_bytes()).await?;
            }
            machine.add_drives(drive).await?;
            let boot = Boot {
                kernel: runtime.kernel.path(),
                initramfs: runtime.initramfs.path(),
                args: runtime.boot_args.clone(),
                vcpus: size.vcpus(),
                memory_mib: size.memory_mib,
                tap: sandtree_net::TAP_NAME,
                mac: sandtree_net::GUEST_MAC,
                second_disk,
            };
            Ok(machine.vm.boot(boot).await?)
        })
        .await
    }

    /// The guest is exactly as the snapshot has it.
    pub async fn restore(&self, guest: Guest, snapshot: &Pin) -> Result<Started> {
        let _turn = self.starts.take().await;
        self.load(guest, snapshot, false).await
    }

    /// For a new sandbox only: it may take a machine of a warm pool, whose processes have run on since the snapshot.
    /// With `shared`, memory comes from a flat file: dear to build once, and then in the host's memory only once.
    pub async fn restore_new(&self, guest: Guest, snapshot: &Pin, shared: bool) -> Result<Started> {
        let _turn = self.starts.take().await;
        self.check_not_draining()?;
        while let Some(mut machine) = self.take_warm(snapshot.id()) {
            match machine.assign(self, guest.clone(), self.pace.scale(RESTORE_LIMIT)).await {
                Ok(welcome) => return Ok(Started { machine, welcome }),
                Err(error) => {
                    tracing::warn!(%error, "a machine of a warm pool had failed");
                    machine.destroy().await;
                }
            }
        }
        self.load(guest, snapshot, shared).await
    }

    pub(super) async fn load(&self, guest: Guest, snapshot: &Pin, shared: bool) -> Result<Started> {
        let meta: SnapshotMeta = model::decode(&snapshot.snapshot().meta)?;
        let vmm = self.runtime.to_restore(&meta).map_err(|error| {
            error.context(format!("only a cold boot can open {}, whose memory can't be restored here", snapshot.id()))
        })?;
        let pages = Pages::of(snapshot.clone());
        let started = self.start(guest, vmm, Step::Restore, RESTORE_LIMIT, async |machine, drive, laps| {
            let (pin, disk) = (snapshot.clone(), machine.vm.disk_path());
            let (store, reserve) = (self.store.clone(), self.reserve_bytes());
            let (state, flat) = blocking(move || {
                pin.clone_disk_to(&disk)?;
                let flat = pin.has_flat_file() || shared && store.check_space(reserve + pin.memory_len()).is_ok();
                Ok::<_, Error>((pin.state()?, flat.then(|| pin.flat_file()).transpose()?))
            })
            .await?;
            let paged = || Memory::Paged(pages.clone(), self.working_sets.for_restore(&snapshot.snapshot().tree));
            laps.lap("clone the disk");
            machine.add_drives(drive).await?;
            laps.lap("furnish the jail");
            machine.vm.load(&state, flat.map_or_else(paged, Memory::Flat)).await?;
            // What an export says of its state file may be false.
            machine.limit_rates(meta.rate_limited || meta.foreign).await
        });
        // A bad page ends the VM, which from outside looks like any other failure.
        let started = started.await.map_err(|error| pages.failure.get().cloned().unwrap_or(error))?;
        let _ = self.clones.wanted.try_send(snapshot.clone());
        Ok(started)
    }

    /// Takes a jail, has `run` boot or load a VM in it, and waits for the agent. A failure leaves nothing.
    async fn start(
        &self,
        guest: Guest,
        vmm: Vmm,
        step: Step,
        limit: Duration,
        run: impl AsyncFnOnce(&Machine, PathBuf, &mut Laps) -> Result<()>,
    ) -> Result<Started> {
        self.check_not_draining()?;
        let (mut laps, image) = (Laps::start(), guest.profile.image.clone());
        // Only the first use of a part since it changed reads it.
        let drive = self.with_store(move |store| store.image_drive(&image)).await?;
        let mut machine = Machine::new(self, self.take_jail(&vmm).await?, guest)?;
        laps.lap("take a jail");
        let welcome = async {
            run(&machine, drive, &mut laps).await?;
            laps.lap("load");
            machine.greet(self, self.pace.scale(limit)).await
        };
        match welcome.await {
            Ok(welcome) => {
                laps.lap("greet");
                self.ops.took(step, laps.finish("start"));
                Ok(Started { machine, welcome })
            }
            Err(error) => {
                machine.destroy().await;
                Err(error)
            }
        }
    }

    /// Takes over a VM from an earlier daemon, unless it is gone. `base` is what it was restored from.
    /// Its pager runs when this returns, and [`Machine::recover`] comes next.
    pub async fn adopt(&self, guest: Guest, record: VmRecord, base: Pin) -> Result<Option<Machine>> {
        let (host, VmRecord { id, uid, vmm }) = (self.host.clone(), record.clone());
        let adopted = blocking(move || {
            let Some(vm) = host.adopt(id, uid, vmm.release, Pages::of(base))? else { return Ok(None) };
            let namespace = Namespace::of_process(vm.pid().as_raw().cast_unsigned())?;
            Ok::<_, Error>(Some((vm, namespace)))
        });
        let Some((vm, namespace)) = adopted.await? else { return Ok(None) };
        Machine::new(self, Jail::new(vm, record.vmm, self.uids.reclaim(uid), namespace)?, guest).map(Some)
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
