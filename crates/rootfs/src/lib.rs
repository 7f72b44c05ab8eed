//! A sandbox's root file system: an overlay of its image's parts and its disk. In a VM the guest agent mounts it, and
//! for a container the host does. Both use this crate, so that either can boot on the other's disk.

pub mod attributes;
mod copy;
mod folders;
mod overlay;

pub use copy::{copy_content, copy_disk};
pub use folders::{Folder, ensure_folder, folders_for_run};
pub use overlay::{image_type, overlay_options, prepare_disk};
