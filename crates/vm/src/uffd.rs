//! The three userfaultfd operations that the pager needs. The `userfaultfd` crate would make every build need libclang.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::{errno::Errno, unistd::read};

const MESSAGE_BYTES: usize = 32;
const EVENT_PAGEFAULT: u8 = 0x12;

#[repr(C)]
struct Copy {
    destination: u64,
    source: u64,
    length: u64,
    mode: u64,
    copied: i64,
}

#[repr(C)]
struct Range {
    start: u64,
    length: u64,
}

mod ioctl {
    nix::ioctl_read!(wake, 0xaa, 0x02, super::Range);
    nix::ioctl_readwrite!(copy, 0xaa, 0x03, super::Copy);
}

#[derive(Debug)]
pub struct Uffd(pub OwnedFd);

impl Uffd {
    /// The address of the next page fault, if one is waiting.
    pub fn next_fault(&self) -> nix::Result<Option<u64>> {
        let mut message = [0; MESSAGE_BYTES];
        match read(&self.0, &mut message) {
            Ok(MESSAGE_BYTES) if message[0] == EVENT_PAGEFAULT => {
                Ok(message[16..].first_chunk().copied().map(u64::from_ne_bytes))
            }
            // Other events come only from a balloon, and our VMs have none.
            Ok(_) => Err(Errno::EPROTO),
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fills missing pages and wakes their waiters. Returns how many bytes it filled: it stops at a page that is there.
    pub fn copy(&self, address: u64, pages: &[u8]) -> nix::Result<usize> {
        let mut copy = Copy {
            destination: address,
            source: pages.as_ptr() as u64,
            length: pages.len() as u64,
            mode: 0,
            copied: 0,
        };
        // SAFETY: the kernel reads `pages`, and writes only to `copy` and to the other process's memory.
        match unsafe { ioctl::copy(self.0.as_raw_fd(), &mut copy) } {
            Ok(_) => Ok(pages.len()),
            Err(error) => usize::try_from(copy.copied).ok().filter(|&copied| copied > 0).ok_or(error),
        }
    }

    pub fn wake(&self, start: u64, length: u64) -> nix::Result<()> {
        // SAFETY: the kernel only reads the range.
        unsafe { ioctl::wake(self.0.as_raw_fd(), &mut Range { start, length }) }.map(drop)
    }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
