//! Copies the disk's files to the VM's empty disk.

use std::{fs, path::Path};

use nix::mount::MsFlags;

use super::{context::FileContext, error::PathContext, staged::fd_path};
use crate::{failure::Result, overlay::Overlay};

const EMPTY_DISK: &str = "/dev/vdc";
/// In memory, so it is not among the files.
const MOUNT_POINT: &str = "/dev/.sandtree/copy";

pub fn copy_disk(context: &FileContext, overlay: &Overlay) -> Result<()> {
    let (disk, top) = (Path::new(EMPTY_DISK), Path::new(MOUNT_POINT));
    fs::create_dir_all(top).at("make", top)?;
    nix::mount::mount(Some(disk), top, Some("ext4"), MsFlags::MS_NOATIME, Some("noinit_itable")).at("mount", disk)?;
    let upper = Path::new(&fd_path(&overlay.upper)).join(".");
    sandtree_rootfs::copy_disk(&upper, top, || context.check_stopped()).at("copy the files to", disk)?;
    nix::mount::umount(top).at("unmount", disk)
}
