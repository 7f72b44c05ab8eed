//! The root file system: an overlay of the image and the disk.

use std::os::fd::OwnedFd;

/// Views of the root overlay that no path reaches any more.
pub struct Overlay {
    /// What has been written over the image.
    pub upper: OwnedFd,
    /// The whole overlay, with nothing mounted on it.
    pub merged: OwnedFd,
}
