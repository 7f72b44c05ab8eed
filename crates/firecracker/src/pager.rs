//! Serves a restored VM's page faults, on a thread of its own: Firecracker touches guest memory while it
//! answers API calls, so a pager that shared a thread with its caller would deadlock.

use sandtree_store::PAGE_SIZE;
use std::{
    fs,
    io::{self, IoSliceMut},
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixListener,
    },
    path::{Path, PathBuf},
    sync::Arc,
    thread::{self, JoinHandle},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{ControlMessageOwned, MsgFlags, recvmsg},
};
use serde::{Deserialize, Serialize};
use vm_memory::{Address, GuestAddress};

use crate::{
    process::Process,
    readahead::{self, CLUSTER_BYTES, ReadAhead},
    uffd::{Fault, Uffd},
};

pub const SOCKET: &str = "pager.sock";
/// One write to a protected page frees the aligned run of this many clusters around it.
const UNPROTECT_CLUSTERS: u64 = 4;
const MAX_HANDSHAKE_BYTES: usize = 16 << 10;

/// A snapshot's memory.
pub trait PageSource: Send + Sync {
    fn bytes(&self) -> u64;

    /// Fills `pages` from the page numbered `first_page`. An error ends the VM.
    fn read_pages(&self, first_page: u64, pages: &mut [u8]) -> io::Result<()>;
}

/// A stretch of guest memory, as Firecracker's handshake describes it.
#[derive(Debug, Serialize, Deserialize)]
struct Region {
    base_host_virt_addr: u64,
    size: u64,
    /// Where it starts in the snapshot's memory.
    offset: u64,
}

impl Region {
    /// The clusters that it has a part of.
    fn clusters(&self) -> Range<u64> {
        self.offset / CLUSTER_BYTES..self.offset.saturating_add(self.size).div_ceil(CLUSTER_BYTES)
    }

    fn position_of(&self, host_address: u64) -> Option<GuestAddress> {
        let within = host_address.checked_sub(self.base_host_virt_addr).filter(|&within| within < self.size)?;
        GuestAddress(self.offset).checked_add(within)
    }

    /// Its part of some of the snapshot's bytes: the address in Firecracker, the position in the snapshot, and the length.
    fn part_of(&self, bytes: Range<u64>) -> (u64, u64, u64) {
        let inside = |position: u64| position.clamp(self.offset, self.offset.saturating_add(self.size));
        let (start, end) = (inside(bytes.start), inside(bytes.end));
        (self.base_host_virt_addr.wrapping_add(start - self.offset), start, end - start)
    }
}

/// Serves the Firecracker that is about to connect, and records its regions at `record` for the next daemon.
pub fn start(
    listener: UnixListener,
    record: PathBuf,
    process: Arc<Process>,
    pages: Arc<dyn PageSource>,
    ahead: ReadAhead,
) -> io::Result<JoinHandle<()>> {
    spawn(process, move |process| {
        let Some((uffd, regions)) = handshake(&listener, process)? else { return Ok(()) };
        fs::write(record, serde_json::to_vec(&regions)?)?;
        serve(&uffd, &regions, process, &*pages, ahead)
    })
}

/// Takes the userfaultfd back from a running Firecracker. `None` means that this VM never had a pager.
pub fn reattach(path: &Path, process: Arc<Process>, pages: Arc<dyn PageSource>) -> io::Result<Option<JoinHandle<()>>> {
    let regions: Vec<Region> = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => serde_json::from_slice(&other?)?,
    };
    let number = fs::read_dir(format!("/proc/{}/fd", process.pid))?
        .flatten()
        .filter(|entry| fs::read_link(entry.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[userfaultfd]"))
        .find_map(|entry| entry.file_name().to_str()?.parse().ok())
        .ok_or_else(|| io::Error::other("Firecracker holds no userfaultfd"))?;
    let uffd = Uffd(process.take_descriptor(number)?);
    // The last pager may have read a fault and died before it answered. Woken, such a thread faults again.
    for region in &regions {
        uffd.wake(region.base_host_virt_addr, region.size)?;
    }
    let ahead = ReadAhead::new(Default::default(), Default::default());
    spawn(process, move |process| serve(&uffd, &regions, process, &*pages, ahead)).map(Some)
}

fn spawn(
    process: Arc<Process>,
    work: impl FnOnce(&Process) -> io::Result<()> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("pager".into()).spawn(move || {
        if let Err(error) = work(&process) {
            process.kill(format!("its memory could not be read: {error}"));
        }
    })
}

/// Whether `fd` is readable within `limit`. `None` means that the process has ended.
fn readable(fd: &impl AsFd, process: &Process, limit: PollTimeout) -> io::Result<Option<bool>> {
    let mut fds = [fd.as_fd(), process.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    while let Err(error) = poll(&mut fds, limit) {
        if error != Errno::EINTR {
            return Err(error.into());
        }
    }
    let [readable, ended] = fds.map(|fd| fd.any() == Some(true));
    Ok((!ended).then_some(readable))
}

fn handshake(listener: &UnixListener, process: &Process) -> io::Result<Option<(Uffd, Vec<Region>)>> {
    if readable(listener, process, PollTimeout::NONE)?.is_none() {
        return Ok(None);
    }
    let (stream, _) = listener.accept()?;
    let mut text = vec![0; MAX_HANDSHAKE_BYTES];
    let mut control = nix::cmsg_space!([RawFd; 1]);
    let mut buffers = [IoSliceMut::new(&mut text)];
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let mut received = Vec::new();
    for part in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(fds) = part {
            // SAFETY: the kernel has just made these descriptors for us.
            received.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    let length = message.bytes;
    let uffd = received.pop().ok_or_else(|| io::Error::other("Firecracker sent no userfaultfd"))?;
    Ok(Some((Uffd(uffd), serde_json::from_slice(&text[..length])?)))
}

fn serve(
    uffd: &Uffd,
    regions: &[Region],
    process: &Process,
    pages: &dyn PageSource,
    mut ahead: ReadAhead,
) -> io::Result<()> {
    let end = regions.iter().map(|region| region.offset.saturating_add(region.size)).max();
    if end > Some(pages.bytes()) {
        return Err(io::Error::other("Firecracker asks for more memory than the snapshot has"));
    }
    // KVM counts a writable page as changed once the guest has read it, so what a scan brings in is protected until
    // it is written. Otherwise the next snapshot would cost all that the guest had read.
    let can_protect = regions.iter().all(|it| uffd.allow_protection(it.base_host_virt_addr, it.size).is_ok());
    let mut filler = Filler { uffd, pages, buffer: Vec::new(), filled_bytes: 0 };
    let bytes_of = |clusters: Range<u64>| clusters.start * CLUSTER_BYTES..clusters.end * CLUSTER_BYTES;
    let (mut missing_faults, mut protection_faults) = (0u64, 0u64);
    loop {
        let limit = if ahead.has_unasked() { PollTimeout::ZERO } else { PollTimeout::NONE };
        let Some(faulted) = readable(uffd, process, limit)? else {
            tracing::debug!(missing_faults, protection_faults, filled_bytes = filler.filled_bytes, "a pager has ended");
            return Ok(());
        };
        let served = if !faulted {
            let Some(bytes) = ahead.next_unasked() else { continue };
            regions.iter().try_for_each(|region| filler.fill(region, bytes.clone(), false))
        } else if let Some(Fault { address, protected }) = uffd.next_fault()? {
            let found = regions.iter().find_map(|region| Some((region, region.position_of(address)?.raw_value())));
            let (region, position) = found.ok_or_else(|| io::Error::other("a fault is outside the guest's memory"))?;
            let cluster = position / CLUSTER_BYTES;
            if protected {
                protection_faults += 1;
                let first = cluster - cluster % UNPROTECT_CLUSTERS;
                let (address, _, bytes) = region.part_of(bytes_of(first..first + UNPROTECT_CLUSTERS));
                uffd.unprotect(address, bytes).map_err(io::Error::from)
            } else {
                missing_faults += 1;
                let clusters = ahead.around(position, region.clusters());
                if can_protect && readahead::is_scan(&clusters) {
                    // The page that faulted is asked for as writable, even for a read.
                    let rest =
                        if cluster == clusters.start { cluster + 1..clusters.end } else { clusters.start..cluster };
                    let filled = filler.fill(region, bytes_of(rest), true);
                    filled.and_then(|()| filler.fill(region, bytes_of(cluster..cluster + 1), false))
                } else {
                    filler.fill(region, bytes_of(clusters), false)
                }
            }
        } else {
            continue;
        };
        match served {
            // The process is on its way out, and its exit status will say why.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)) => return Ok(()),
            other => other?,
        }
    }
}

struct Filler<'a> {
    uffd: &'a Uffd,
    pages: &'a dyn PageSource,
    buffer: Vec<u8>,
    filled_bytes: u64,
}

impl Filler<'_> {
    fn fill(&mut self, region: &Region, bytes: Range<u64>, protect: bool) -> io::Result<()> {
        let (address, position, bytes) = region.part_of(bytes);
        self.filled_bytes += bytes;
        let bytes = usize::try_from(bytes).map_err(io::Error::other)?;
        if bytes == 0 {
            return Ok(());
        }
        if self.buffer.len() < bytes {
            self.buffer = vec![0; bytes];
        }
        let buffer = &mut self.buffer[..bytes];
        self.pages.read_pages(position / PAGE_SIZE as u64, buffer)?;
        // Memory that was never used is about to be written.
        let protect = protect && buffer.iter().step_by(509).any(|&byte| byte != 0);
        let mut done = 0;
        while let Some(rest) = buffer.get(done..).filter(|rest| !rest.is_empty()) {
            match self.uffd.copy(address.wrapping_add(done as u64), rest, protect) {
                Ok(copied) => done += copied,
                // Whatever brought this page in woke all who waited for it.
                Err(Errno::EEXIST) => done += PAGE_SIZE,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_filled_is_cut_to_its_region() {
        let start = 3 << 30;
        let region = Region { base_host_virt_addr: 0x7000_1000, size: 0x1_3000, offset: start };
        assert_eq!(region.clusters(), start / CLUSTER_BYTES..start / CLUSTER_BYTES + 2);
        assert_eq!([0x7000_0fff, 0x7001_4000].map(|address| region.position_of(address)), [None, None]);
        assert_eq!(region.position_of(0x7000_2001), Some(GuestAddress(start + 0x1001)));
        assert_eq!(region.part_of(start - 0x8000..start + 0x4000), (0x7000_1000, start, 0x4000));
        assert_eq!(region.part_of(start + 0x1_0000..start + 0x2_0000), (0x7001_1000, start + 0x1_0000, 0x3000));
        assert_eq!(region.part_of(0..0x4000).2, 0);
    }
}
