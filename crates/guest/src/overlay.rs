//! The root file system: an overlay of the image and the disk.

use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, openat};

/// Views of the root overlay that no path reaches any more.
pub struct Overlay {
    /// What has been written over the image.
    pub upper: OwnedFd,
    /// A folder, and the name in it of [`Self::merged`]. CRIU would take the overlay's own folder for the root.
    pub merged_at: (OwnedFd, &'static str),
}

impl Overlay {
    /// The whole overlay, with nothing mounted on it.
    pub fn merged(&self) -> rustix::io::Result<OwnedFd> {
        openat(&self.merged_at.0, self.merged_at.1, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }
}
