//! The userfaultfd operations that the pager needs. The `userfaultfd` crate would make every build need libclang.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::{errno::Errno, unistd::read};

const MESSAGE_BYTES: usize = 32;
const EVENT_PAGEFAULT: u8 = 0x12;
const FAULT_FLAG_PROTECTED: u8 = 1 << 1;
const REGISTER_MISSING_AND_PROTECTED: u64 = 0b11;
const COPY_PROTECTED: u64 = 1 << 1;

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

#[repr(C)]
struct Register {
    range: Range,
    mode: u64,
    ioctls: u64,
}

#[repr(C)]
struct Protect {
    range: Range,
    mode: u64,
}

mod ioctl {
    nix::ioctl_readwrite!(register, 0xaa, 0x00, super::Register);
    nix::ioctl_readwrite!(protect, 0xaa, 0x06, super::Protect);
    nix::ioctl_read!(wake, 0xaa, 0x02, super::Range);
    nix::ioctl_readwrite!(copy, 0xaa, 0x03, super::Copy);
}

#[derive(Debug, Clone, Copy)]
pub struct Fault {
    pub address: u64,
    /// It is a write to a protected page, and not a touch of a missing one.
    pub protected: bool,
}

#[derive(Debug)]
pub struct Uffd(pub OwnedFd);

impl Uffd {
    /// The next page fault, if one is waiting.
    pub fn next_fault(&self) -> nix::Result<Option<Fault>> {
        let mut message = [0; MESSAGE_BYTES];
        match read(&self.0, &mut message) {
            Ok(MESSAGE_BYTES) if message[0] == EVENT_PAGEFAULT => {
                let protected = message[8] & FAULT_FLAG_PROTECTED != 0;
                Ok(message[16..]
                    .first_chunk()
                    .map(|&address| Fault { address: u64::from_ne_bytes(address), protected }))
            }
            // Other events come only from a balloon, and our VMs have none.
            Ok(_) => Err(Errno::EPROTO),
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fills missing pages and wakes their waiters. Returns how many bytes it filled: it stops at a page that is there.
    pub fn copy(&self, address: u64, pages: &[u8], protected: bool) -> nix::Result<usize> {
        let mut copy = Copy {
            destination: address,
            source: pages.as_ptr() as u64,
            length: pages.len() as u64,
            mode: if protected { COPY_PROTECTED } else { 0 },
            copied: 0,
        };
        // SAFETY: the kernel reads `pages`, and writes only to `copy` and to the other process's memory.
        match unsafe { ioctl::copy(self.0.as_raw_fd(), &mut copy) } {
            Ok(_) => Ok(pages.len()),
            Err(error) => usize::try_from(copy.copied).ok().filter(|&copied| copied > 0).ok_or(error),
        }
    }

    /// Lets [`Self::copy`] protect pages of a range that Firecracker has registered. Linux can since 5.7.
    pub fn allow_protection(&self, start: u64, length: u64) -> nix::Result<()> {
        let mut register = Register { range: Range { start, length }, mode: REGISTER_MISSING_AND_PROTECTED, ioctls: 0 };
        // SAFETY: the kernel writes only to `register`.
        unsafe { ioctl::register(self.0.as_raw_fd(), &mut register) }.map(drop)
    }

    /// Also wakes those who wait to write.
    pub fn unprotect(&self, start: u64, length: u64) -> nix::Result<()> {
        // SAFETY: the kernel only reads the range.
        unsafe { ioctl::protect(self.0.as_raw_fd(), &mut Protect { range: Range { start, length }, mode: 0 }) }
            .map(drop)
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
