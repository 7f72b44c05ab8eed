//! Serves a restored VM's page faults, on a thread of its own: Firecracker touches guest memory while it
//! answers API calls, so a pager that shared a thread with its caller would deadlock.

use std::{
    fs,
    io::{self, IoSliceMut},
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

use crate::{PAGE_BYTES, process::Process, uffd::Uffd};

pub const SOCKET: &str = "pager.sock";
/// A fault brings in the aligned run of this many bytes around it. Guests touch neighbouring pages together.
const CLUSTER_BYTES: usize = 16 * PAGE_BYTES;
const MAX_HANDSHAKE_BYTES: usize = 16 << 10;

/// A snapshot's memory.
pub trait PageSource: Send + Sync {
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

#[derive(Debug, PartialEq)]
struct Cluster {
    host_address: u64,
    position: GuestAddress,
    bytes: usize,
}

impl Region {
    fn cluster_around(&self, host_address: u64) -> Option<Cluster> {
        let within = host_address.checked_sub(self.base_host_virt_addr).filter(|&within| within < self.size)?;
        let start = within - within % CLUSTER_BYTES as u64;
        Some(Cluster {
            host_address: self.base_host_virt_addr + start,
            position: GuestAddress(self.offset).checked_add(start)?,
            bytes: usize::try_from(self.size - start).ok()?.min(CLUSTER_BYTES),
        })
    }
}

/// Serves the Firecracker that is about to connect, and records its regions at `record` for the next daemon.
pub fn start(
    listener: UnixListener,
    record: PathBuf,
    process: Arc<Process>,
    pages: Arc<dyn PageSource>,
) -> io::Result<JoinHandle<()>> {
    spawn(process, move |process| {
        let Some((uffd, regions)) = handshake(&listener, process)? else { return Ok(()) };
        fs::write(record, serde_json::to_vec(&regions)?)?;
        serve(&uffd, &regions, process, &*pages)
    })
}

/// Takes the userfaultfd back from a running Firecracker. `None` means that this VM never had a pager.
pub fn revive(record: &Path, process: Arc<Process>, pages: Arc<dyn PageSource>) -> io::Result<Option<JoinHandle<()>>> {
    let regions: Vec<Region> = match fs::read(record) {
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
    spawn(process, move |process| serve(&uffd, &regions, process, &*pages)).map(Some)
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

/// Waits for `fd`. False means that the process has ended instead.
fn readable(fd: &impl AsFd, process: &Process) -> io::Result<bool> {
    let mut fds = [fd.as_fd(), process.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    while let Err(error) = poll(&mut fds, PollTimeout::NONE) {
        if error != Errno::EINTR {
            return Err(error.into());
        }
    }
    Ok(fds[1].any() != Some(true))
}

fn handshake(listener: &UnixListener, process: &Process) -> io::Result<Option<(Uffd, Vec<Region>)>> {
    if !readable(listener, process)? {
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

fn serve(uffd: &Uffd, regions: &[Region], process: &Process, pages: &dyn PageSource) -> io::Result<()> {
    let mut buffer = vec![0; CLUSTER_BYTES];
    while readable(uffd, process)? {
        let Some(address) = uffd.next_fault()? else { continue };
        let cluster = regions.iter().find_map(|region| region.cluster_around(address));
        let cluster = cluster.ok_or_else(|| io::Error::other("a fault is outside the guest's memory"))?;
        let buffer = &mut buffer[..cluster.bytes];
        pages.read_pages(cluster.position.raw_value() / PAGE_BYTES as u64, buffer)?;
        let mut done = 0;
        while let Some(rest) = buffer.get(done..).filter(|rest| !rest.is_empty()) {
            match uffd.copy(cluster.host_address.wrapping_add(done as u64), rest) {
                Ok(copied) => done += copied,
                // Another thread's fault brought this page in, and woke all who waited for it.
                Err(Errno::EEXIST) => done += PAGE_BYTES,
                // The process is on its way out, and its exit status will say why.
                Err(Errno::ESRCH | Errno::ENOENT) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_stays_inside_its_region() {
        let region = Region { base_host_virt_addr: 0x7000_1000, size: 0x1_3000, offset: 3 << 30 };
        let cluster =
            |host_address, position, bytes| Some(Cluster { host_address, position: GuestAddress(position), bytes });
        assert_eq!(region.cluster_around(0x7000_0fff), None);
        assert_eq!(region.cluster_around(0x7001_0fff), cluster(0x7000_1000, 3 << 30, 0x1_0000));
        assert_eq!(region.cluster_around(0x7001_3fff), cluster(0x7001_1000, (3 << 30) + 0x1_0000, 0x3000));
        assert_eq!(region.cluster_around(0x7001_4000), None);
    }
}
