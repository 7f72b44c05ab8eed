//! Builds Sandtree's images, kernel and initramfs.
